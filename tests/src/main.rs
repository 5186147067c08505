#[global_allocator]
static ALLOCATOR: denforge::ExitOnExhaustion = denforge::ExitOnExhaustion;

fn main() -> std::process::ExitCode {
    denforge::main()
}

fn main() -> std::process::ExitCode {
    denforge::main()
}

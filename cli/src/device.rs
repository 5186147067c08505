//! Chooses the device and the threads, and runs work there.

use denforge_formats::{Error, Result, ensure};
use denforge_kernels::{Activations, Backend, Cpu, Cuda, InputRules, Isa};
use denforge_runtime::Progress;

use crate::text::activations_text;

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Device {
    /// The first NVIDIA card if it will do, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The card with this index.
    Cuda(usize),
}

/// `None` leaves each choice to denforge.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    pub device: Device,
    pub threads: Option<usize>,
    pub activations: Option<Activations>,
    pub isa: Option<Isa>,
}

/// One device, with the activations that the user chose or else with these and FP4 where a file marks it.
pub struct Backends<B> {
    /// F32, for measuring.
    pub exact: B,
    /// The device's fastest, for generating.
    pub fast: B,
    /// The CPU's, if that is the device.
    pub isa: Option<Isa>,
}

/// Work for any device. A closure cannot be generic.
pub trait Work: Sync {
    type Output: Send;

    fn run<B: Backend>(&self, backends: &Backends<B>) -> Result<Self::Output>;
}

impl Machine {
    pub fn cpu(&self) -> Cpu {
        Cpu::new(self.isa.unwrap_or_else(Isa::best), Activations::F32)
    }

    /// Running on a worker makes each parallel step a cheap fork, not a hand-over to the pool.
    pub fn with_threads<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0)).build();
        pool.map_err(|error| Error::environment(format!("cannot start threads ({error}); lower --threads")))?
            .install(work)
    }

    pub fn run<W: Work>(&self, work: &W, progress: &dyn Progress) -> Result<W::Output> {
        self.with_threads(|| self.choose(work, progress))
    }

    fn choose<W: Work>(&self, work: &W, progress: &dyn Progress) -> Result<W::Output> {
        let on_card = |cuda: &Cuda| {
            let fastest = if cuda.has_fp4() { Activations::Fp4Experts } else { Activations::Half };
            work.run(&self.backends(cuda, fastest, None))
        };
        let obstacle = match self.device {
            Device::Cuda(index) => {
                return on_card(&Cuda::open(index).map_err(|unavailable| unavailable.error)?);
            }
            Device::Cpu => None,
            Device::Auto => match Cuda::open(0) {
                Ok(cuda) => match on_card(&cuda) {
                    Err(error) if cuda.cannot_take_the_model() => Some(error),
                    outcome => return outcome,
                },
                Err(unavailable) => (!unavailable.absent).then_some(unavailable.error),
            },
        };
        if let Some(error) = obstacle {
            progress.warn(&format!("falling back to the CPU: {error}"));
        }
        ensure!(
            self.activations != Some(Activations::Half),
            "--activations half is for a GPU's tensor cores; on the CPU, use f32, int8, fp4 or fp4-experts"
        );
        work.run(&self.backends(&self.cpu(), Activations::Int8, Some(self.isa.unwrap_or_else(Isa::best))))
    }

    fn backends<B: Backend>(&self, device: &B, fastest: Activations, isa: Option<Isa>) -> Backends<B> {
        let with_default = |activations| {
            let by_default = InputRules { follows_marks: true, ..InputRules::fixed(activations) };
            device.with_input_rules(self.activations.map_or(by_default, InputRules::fixed))
        };
        let exact = with_default(Activations::F32);
        let exact = exact.with_input_rules(InputRules { has_long_blocks: true, ..exact.input_rules() });
        let fast = with_default(fastest);
        Backends { exact, fast, isa }
    }
}

pub fn measured_on(backend: &impl Backend, fp4_share: f64) -> String {
    format!("{}, {}", backend.name(), activations_text(&backend.activations().to_string(), fp4_share))
}

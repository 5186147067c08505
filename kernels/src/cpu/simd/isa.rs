//! The choice of an instruction set at run time, and the way into code that is compiled for it.

use std::fmt;
use std::sync::OnceLock;

#[cfg(target_arch = "aarch64")]
use super::neon::{Dotprod, I8mm, Neon};
use super::portable::Portable;
use super::{ByteKernel, IntKernel, Kernel, Simd};
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

const LIMIT_VARIABLE: &str = "DENFORGE_ISA";

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true>),
    /// With the extensions that it has for products of bytes.
    #[cfg(target_arch = "aarch64")]
    Neon(Option<Dotprod>, Option<I8mm>),
}

/// Evaluates `$work` with `$simd` bound to the instruction set, in a function compiled for it.
macro_rules! with_simd {
    ($isa:expr, $simd:pat => $work:expr, portable => $portable:expr, neon $dotprod:pat => $neon:expr) => {
        match $isa.0 {
            Level::Portable => $portable,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(simd) => simd.enter(
                #[inline(always)]
                |$simd| $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(simd) => simd.enter(
                #[inline(always)]
                |$simd| $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Vnni(simd) => simd.enter(
                #[inline(always)]
                |$simd| $work,
            ),
            #[cfg(target_arch = "aarch64")]
            Level::Neon($dotprod, _) => $neon,
        }
    };
}

impl Isa {
    /// Every instruction set that can run here, slowest first. If `DENFORGE_ISA` names one of them, the list
    /// ends there, as it would on an older processor.
    pub fn available() -> Vec<Self> {
        let mut all = Self::detected();
        let last = std::env::var(LIMIT_VARIABLE).unwrap_or_default();
        if let Some(index) = all.iter().position(|isa| isa.to_string() == last) {
            all.truncate(index + 1);
        }
        all
    }

    fn detected() -> Vec<Self> {
        let levels = [
            Some(Level::Portable),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Level::Avx512Vnni),
            #[cfg(target_arch = "aarch64")]
            Some(Level::Neon(None, None)),
            #[cfg(target_arch = "aarch64")]
            Dotprod::detect().map(|dotprod| Level::Neon(Some(dotprod), None)),
            #[cfg(target_arch = "aarch64")]
            I8mm::detect().map(|i8mm| Level::Neon(Dotprod::detect(), Some(i8mm))),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    pub fn best() -> Self {
        static BEST: OnceLock<Isa> = OnceLock::new();
        *BEST.get_or_init(|| Self::available().pop().unwrap_or(Self(Level::Portable)))
    }

    /// Runs an `#[inline(always)]` closure compiled for this instruction set, so that plain loops use it.
    #[inline(always)]
    pub fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // All code for Arm is compiled for NEON, so a second copy would be the same.
        if cfg!(target_arch = "aarch64") {
            return work();
        }
        with_simd!(self, _ => work(), portable => work(), neon _ => work())
    }

    /// Whether `mul_add` is one instruction within [`vectorize`](Self::vectorize), and not a slow call.
    #[inline(always)]
    pub fn has_fused_multiply_add(self) -> bool {
        !matches!(self.0, Level::Portable)
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        with_simd!(self, simd => kernel.run(simd), portable => kernel.run(Portable), neon _ => kernel.run(Neon::PLAIN));
    }

    pub(crate) fn lanes(self) -> usize {
        fn lanes_of<S: Simd>(_: S) -> usize {
            S::LANES
        }
        with_simd!(self, simd => lanes_of(simd), portable => lanes_of(Portable), neon _ => lanes_of(Neon::PLAIN))
    }

    pub(crate) fn has_int_kernels(self) -> bool {
        with_simd!(self, _ => true, portable => false, neon dotprod => dotprod.is_some())
    }

    /// Whether products of `i16`s outrun those of floats. NEON takes four terms of either at a time.
    pub(crate) fn gains_from_int16(self) -> bool {
        with_simd!(self, _ => true, portable => false, neon _ => false)
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn is_avx2(self) -> bool {
        matches!(self.0, Level::Avx2(_))
    }

    #[cfg(target_arch = "aarch64")]
    pub(crate) fn byte_products(self) -> (Option<Dotprod>, Option<I8mm>) {
        if let Level::Neon(dotprod, i8mm) = self.0 { (dotprod, i8mm) } else { (None, None) }
    }

    /// Whether `dot_bytes` sums in 32 bits, and so takes any bytes.
    pub(crate) fn has_wide_byte_sums(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self.0, Level::Avx512Vnni(_));
        #[cfg(not(target_arch = "x86_64"))]
        self.has_int_kernels()
    }

    pub(crate) fn run_int(self, kernel: impl IntKernel) {
        const ASKED: &str = "callers ask has_int_kernels";
        with_simd!(
            self,
            simd => kernel.run(simd),
            portable => unreachable!("{ASKED}"),
            neon dotprod => kernel.run(dotprod.expect(ASKED))
        );
    }

    /// AVX-512 runs these as AVX2 does: its wider vectors would span two blocks with different scales.
    pub(crate) fn run_bytes(self, kernel: impl ByteKernel) {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = Avx2::detect() {
            // The vectors are no wider there, but twice the registers and three-input logic save instructions.
            if let Level::Avx512Vnni(wide) = self.0 {
                return wide.enter(
                    #[inline(always)]
                    |_| kernel.run(simd),
                );
            }
            return simd.enter(
                #[inline(always)]
                |simd| kernel.run(simd),
            );
        }
        #[cfg(target_arch = "aarch64")]
        if let Level::Neon(Some(simd), _) = self.0 {
            return kernel.run(simd);
        }
        unreachable!("callers ask has_int_kernels")
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(None, _) => "neon",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_, None) => "neon-dotprod",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(..) => "neon-i8mm",
        })
    }
}

//! The embedded PTX, and the kernels in it. The driver compiles a module when it is first needed.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;
use denforge_formats::{Error, Result};

use super::driver::{Card, Handle};
use super::lock;

/// The cards that a special build of a module is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    /// 9.0 alone, for its warpgroup instructions and its large shared memory.
    Hopper,
    /// 12.0 and 12.1, for their FP4 instruction.
    Blackwell,
}

/// The same code serves both, but names one card, and 12.1 needs a version of PTX that older drivers lack.
const FOR_12_0: &str = ".version 8.7\n.target sm_120a";
const FOR_12_1: &str = ".version 8.8\n.target sm_121a";

/// One source file: its build for any card, and perhaps another for one kind of card.
struct Module {
    portable: &'static str,
    special: Option<(Target, &'static str)>,
}

macro_rules! ptx {
    ($folder:literal, $name:literal) => {
        include_str!(concat!("../../cuda/ptx/", $folder, "/", $name, ".ptx"))
    };
}

macro_rules! module {
    ($name:literal) => {
        Module { portable: ptx!("compute_80", $name), special: None }
    };
    ($name:literal, $target:expr, $folder:literal) => {
        Module { portable: ptx!("compute_80", $name), special: Some(($target, ptx!($folder, $name))) }
    };
}

static MODULES: [Module; 19] = [
    module!("activations"),
    module!("attention"),
    module!("delta"),
    module!("divergence"),
    module!("entries"),
    module!("factoring"),
    module!("gemm_f32"),
    module!("gemm_fp4", Target::Blackwell, "compute_120a"),
    module!("gemm_half", Target::Hopper, "compute_90a"),
    module!("matvec", Target::Hopper, "compute_90a"),
    module!("matvec_packed"),
    module!("packed_attention"),
    module!("packing"),
    module!("recurrent"),
    module!("routing"),
    module!("rows"),
    module!("solver"),
    module!("solver_rows"),
    module!("streams"),
];

/// Every kernel's name, with the index of its module.
pub fn kernel_names() -> impl Iterator<Item = (&'static str, usize)> {
    MODULES.iter().enumerate().flat_map(|(index, module)| {
        let rests = module.portable.split(".entry ").skip(1);
        rests.filter_map(move |rest| Some((rest.split_once('(')?.0, index)))
    })
}

/// `Shape` in device.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Shape {
    threads: u32,
    shared_bytes: u32,
    rows: u32,
    tokens: u32,
    resident: u32,
}

pub struct Kernel {
    pub name: &'static str,
    pub function: Handle<sys::CUfunc_st>,
    /// Whether it waits for its inputs itself, and so may be started early. Only special builds do.
    pub overlaps: bool,
    pub threads: usize,
    pub shared_bytes: usize,
    /// What one block covers.
    pub rows: usize,
    pub tokens: usize,
    /// How many blocks share a multiprocessor of this card, up to the number that it was built for.
    pub resident: usize,
    pub launches: AtomicUsize,
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<usize, Handle<sys::CUmod_st>>,
    kernels: HashMap<&'static str, Arc<Kernel>>,
}

/// Modules stay loaded as long as the context.
pub struct Kernels {
    card: Arc<Card>,
    /// Whether to pass over the builds for this card, to test those that older cards get.
    portable: bool,
    homes: HashMap<&'static str, usize>,
    loaded: Mutex<Loaded>,
}

impl Kernels {
    pub fn new(card: &Arc<Card>, portable: bool) -> Self {
        Self { card: card.clone(), portable, homes: kernel_names().collect(), loaded: Mutex::default() }
    }

    pub fn uses(&self, target: Target) -> bool {
        let is_for_card = match target {
            Target::Hopper => self.card.capability == (9, 0),
            Target::Blackwell => matches!(self.card.capability, (12, 0 | 1)),
        };
        !self.portable && is_for_card
    }

    pub fn loaded(&self) -> Vec<Arc<Kernel>> {
        lock(&self.loaded).kernels.values().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Result<Arc<Kernel>> {
        let mut loaded = lock(&self.loaded);
        if let Some(kernel) = loaded.kernels.get(name) {
            return Ok(kernel.clone());
        }
        let missing = || Error::environment(format!("this build lacks the kernel {name}; use --device cpu"));
        let (&name, &home) = self.homes.get_key_value(name).ok_or_else(missing)?;
        let special = MODULES[home].special.filter(|&(target, _)| self.uses(target));
        let module = match loaded.modules.get(&home) {
            Some(module) => module.0,
            None => self.load_module(special.map_or(MODULES[home].portable, |(_, ptx)| ptx))?,
        };
        loaded.modules.insert(home, Handle(module));
        let kernel = Arc::new(self.load_kernel(module, name, special.is_some())?);
        loaded.kernels.insert(name, kernel.clone());
        Ok(kernel)
    }

    fn load_module(&self, ptx: &str) -> Result<sys::CUmodule> {
        let mut module = ptr::null_mut();
        let ptx = if self.card.capability == (12, 1) {
            ptx.replacen(FOR_12_0, FOR_12_1, 1)
        } else {
            ptx.to_owned()
        };
        let ptx = CString::new(ptx).unwrap_or_default();
        // SAFETY: the text ends in a zero and outlives the call.
        let load = || unsafe { sys::cuModuleLoadData(&mut module, ptx.as_ptr().cast()) };
        self.card.call("compiling the kernels", load).map(|()| module)
    }

    fn load_kernel(&self, module: sys::CUmodule, name: &'static str, overlaps: bool) -> Result<Kernel> {
        let [entry, global] =
            ["", "_shape"].map(|suffix| CString::new([name, suffix].concat()).unwrap_or_default());
        let mut function = ptr::null_mut();
        let mut address = 0;
        let mut bytes = 0;
        let mut shape = Shape::zeroed();
        let mut fitting = 0;
        let card = &self.card;
        let doing = "loading a kernel";
        // SAFETY: the module stays loaded, the names end in a zero, and the copy is no larger than `shape`.
        unsafe {
            card.call(doing, || sys::cuModuleGetFunction(&mut function, module, entry.as_ptr()))?;
            card.call(doing, || {
                sys::cuModuleGetGlobal_v2(&mut address, &mut bytes, module, global.as_ptr())
            })?;
            card.call(doing, || sys::cuMemcpyDtoH_v2((&raw mut shape).cast(), address, size_of::<Shape>()))?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            card.call(doing, || sys::cuFuncSetAttribute(function, limit, shape.shared_bytes as i32))?;
            let (threads, shared) = (shape.threads as i32, shape.shared_bytes as usize);
            card.call(doing, || {
                sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut fitting, function, threads, shared)
            })?;
        }
        Ok(Kernel {
            name,
            function: Handle(function),
            overlaps,
            threads: shape.threads as usize,
            shared_bytes: shape.shared_bytes as usize,
            rows: shape.rows as usize,
            tokens: shape.tokens as usize,
            resident: (fitting as usize).clamp(1, shape.resident.max(1) as usize),
            launches: AtomicUsize::new(0),
        })
    }
}

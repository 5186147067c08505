//! Finding a card, and turning the driver's failures into errors that name a remedy.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::AtomicUsize;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use denforge_formats::{Error, Result};

use crate::counts::Counters;

/// The PTX comes from CUDA 12.8, which older drivers cannot compile.
const MIN_DRIVER: i32 = 12080;
const MIN_CAPABILITY: (i32, i32) = (8, 0);

/// Why no card can be used.
#[derive(Debug)]
pub struct Unavailable {
    pub error: Error,
    /// Whether the machine has no driver or no card at all, which is nothing to warn about.
    pub absent: bool,
}

impl From<Error> for Unavailable {
    fn from(error: Error) -> Self {
        Self { error, absent: false }
    }
}

pub fn check(result: CUresult, doing: &str) -> Result<()> {
    let remedy = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "close other programs that use the GPU, or use --device cpu",
        _ => "run `denforge selftest` to test the card and its driver, or use --device cpu",
    };
    let mut text = ptr::null();
    // SAFETY: the driver either leaves `text` null or points it at a static C string.
    let cause = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    Err(Error::environment(format!("CUDA failed while {doing}: {cause}; {remedy}")))
}

/// A driver's handle, which any thread may use.
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver API is thread-safe, and the pointer is never dereferenced here.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// A card and its primary context, which lasts as long as the process.
pub struct Card {
    pub index: usize,
    pub name: String,
    pub capability: (i32, i32),
    pub multiprocessors: usize,
    /// All the memory that denforge has on it.
    pub held_bytes: AtomicUsize,
    pub counters: Counters,
    context: Handle<sys::CUctx_st>,
}

impl Card {
    pub fn open(index: usize) -> Result<Self, Unavailable> {
        let count = start_driver()?;
        if index >= count {
            let last = count - 1;
            let problem =
                format!("there is no cuda:{index}; the last card is cuda:{last}, so choose one up to that");
            return Err(Error::environment(problem).into());
        }
        let mut device = 0;
        let mut context = ptr::null_mut();
        let mut name = [0_u8; 256];
        // SAFETY: the driver has started, and each pointer is to a local of the size that it expects.
        unsafe {
            check(sys::cuDeviceGet(&mut device, index as i32), "opening the card")?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device), "opening the card")?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `device` came from the driver.
            let result = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
            check(result, "opening the card").map(|()| value)
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = (major, minor);
        if capability < MIN_CAPABILITY {
            return Err(Error::environment(format!(
                "{name} has compute capability {major}.{minor}, and denforge needs 8.0 (Ampere) or later; \
                 choose another card with --device cuda:N, or use --device cpu"
            ))
            .into());
        }
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // SAFETY: as above.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) }, "opening the card")?;
        let held_bytes = AtomicUsize::new(0);
        Ok(Self {
            index,
            name,
            capability,
            multiprocessors,
            held_bytes,
            counters: Counters::default(),
            context: Handle(context),
        })
    }

    /// Its free bytes, and all of them.
    pub fn memory(&self) -> Result<[usize; 2]> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        self.call("measuring memory", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok([free, total])
    }

    /// Makes a driver call on this card, from whichever thread this is.
    pub fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: the context is never released.
        check(unsafe { sys::cuCtxSetCurrent(self.context.0) }, doing)?;
        check(call(), doing)
    }
}

/// Returns the number of cards, which is not zero.
fn start_driver() -> Result<usize, Unavailable> {
    let absent = |problem: &str| Unavailable { error: Error::environment(problem), absent: true };
    // SAFETY: loading the driver runs only its own initialisers. cudarc panics on any other call without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(absent("no NVIDIA driver was found; install version 570 or later, or use --device cpu"));
    }
    let mut version = 0;
    let mut count = 0;
    // SAFETY: every driver has these three functions, and the pointers are to locals.
    unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => {}
            result => {
                check(result, "starting the driver")?;
                check(sys::cuDriverGetVersion(&mut version), "starting the driver")?;
                check(sys::cuDeviceGetCount(&mut count), "starting the driver")?;
            }
        }
    }
    if count <= 0 {
        return Err(absent(
            "the NVIDIA driver sees no card; check CUDA_VISIBLE_DEVICES, or use --device cpu",
        ));
    }
    if version < MIN_DRIVER {
        let major = version / 1000;
        let minor = version % 1000 / 10;
        return Err(Error::environment(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}, and denforge needs 12.8; \
             update it to version 570 or later, or use --device cpu"
        ))
        .into());
    }
    Ok(count as usize)
}

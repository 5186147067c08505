//! Starting kernels. Arguments are laid out as C lays them out, and the driver checks their total size.

use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use cudarc::driver::sys;
use denforge_formats::Result;

use super::modules::Kernel;
use super::{Buffer, Cuda};

const MAX_GRID: [usize; 3] = [i32::MAX as usize, 65535, 65535];

#[derive(Default)]
pub struct Arguments {
    bytes: Vec<u8>,
    /// Of the sizes, which have to fit an `int`.
    largest: usize,
}

impl Arguments {
    fn align(&mut self, alignment: usize) {
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
    }

    fn scalar<const N: usize>(&mut self, bytes: [u8; N]) {
        self.align(N);
        self.bytes.extend(bytes);
    }

    /// A struct that is aligned to eight bytes, as any with a pointer is.
    pub fn structure(&mut self, fields: &[&dyn Argument]) {
        self.align(8);
        fields.iter().for_each(|field| field.push(self));
        self.align(8);
    }
}

pub trait Argument {
    fn push(&self, arguments: &mut Arguments);
}

/// A device address, or zero for null.
impl Argument for u64 {
    fn push(&self, arguments: &mut Arguments) {
        arguments.scalar(self.to_le_bytes());
    }
}

/// An `int`.
impl Argument for usize {
    fn push(&self, arguments: &mut Arguments) {
        arguments.largest = arguments.largest.max(*self);
        arguments.scalar((*self as i32).to_le_bytes());
    }
}

impl Argument for bool {
    fn push(&self, arguments: &mut Arguments) {
        usize::from(*self).push(arguments);
    }
}

impl Argument for f32 {
    fn push(&self, arguments: &mut Arguments) {
        arguments.scalar(self.to_le_bytes());
    }
}

impl Argument for Buffer {
    fn push(&self, arguments: &mut Arguments) {
        self.address.push(arguments);
    }
}

impl Argument for Option<&Buffer> {
    fn push(&self, arguments: &mut Arguments) {
        self.map_or(0, |buffer| buffer.address).push(arguments);
    }
}

impl<T: Argument, const N: usize> Argument for [T; N] {
    fn push(&self, arguments: &mut Arguments) {
        self.iter().for_each(|item| item.push(arguments));
    }
}

/// The fields of a struct, for [`Arguments::structure`].
pub struct Fields<'a>(pub &'a [&'a dyn Argument]);

impl Argument for Fields<'_> {
    fn push(&self, arguments: &mut Arguments) {
        arguments.structure(self.0);
    }
}

impl Cuda {
    /// Starts a kernel with a block for each of `count` things.
    pub(super) fn for_each(&self, name: &str, count: usize, arguments: &[&dyn Argument]) -> Result<()> {
        self.launch(&*self.kernel(name)?, [count, 1, 1], arguments)
    }

    /// Starts a kernel whose blocks each take a span of one row of a rectangle.
    pub(super) fn by_rows(&self, name: &str, size: [usize; 2], arguments: &[&dyn Argument]) -> Result<()> {
        let [rows, columns] = size;
        let kernel = self.kernel(name)?;
        self.launch(&kernel, [rows, columns.div_ceil(kernel.rows), 1], arguments)
    }

    /// The same for all of `x`.
    pub(super) fn elementwise(&self, name: &str, x: &Buffer, arguments: &[&dyn Argument]) -> Result<()> {
        self.by_rows(name, [x.rows, x.columns], arguments)
    }

    pub(super) fn launch(
        &self,
        kernel: &Kernel,
        grid: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        self.launch_warps(kernel, grid, kernel.threads / 32, arguments)
    }

    /// Fewer warps than the kernel allows get their share of its shared memory.
    pub(super) fn launch_warps(
        &self,
        kernel: &Kernel,
        grid: [usize; 3],
        warps: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        let mut packed = Arguments::default();
        arguments.iter().for_each(|argument| argument.push(&mut packed));
        self.check_limit("a tensor dimension", packed.largest, i32::MAX as usize)?;
        grid.iter().zip(MAX_GRID).try_for_each(|(&size, limit)| self.check_limit("a grid", size, limit))?;
        // SAFETY: zeros are a valid attribute: one that is ignored.
        let mut overlap: sys::CUlaunchAttribute = unsafe { mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: 32 * warps as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: (kernel.shared_bytes * 32 * warps / kernel.threads) as u32,
            hStream: self.device.stream.handle.0,
            attrs: &raw mut overlap,
            numAttrs: u32::from(kernel.overlaps),
        };
        let mut size = packed.bytes.len();
        let mut extra: [*mut c_void; 5] = [
            ptr::without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
            packed.bytes.as_mut_ptr().cast(),
            ptr::without_provenance_mut(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
            (&raw mut size).cast(),
            ptr::null_mut(),
        ];
        kernel.launches.fetch_add(1, Ordering::Relaxed);
        self.device.card.counters.launches.add(1);
        // SAFETY: the driver copies the arguments during the call, and they point at no host memory.
        self.device.card.call("starting a kernel", || unsafe {
            sys::cuLaunchKernelEx(&config, kernel.function.0, ptr::null_mut(), extra.as_mut_ptr())
        })
    }
}

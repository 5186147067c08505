//! Copies between the host and buffers, in the order of the stream that computes.

use bytemuck::Pod;
use cudarc::driver::sys;
use denforge_formats::{Error, Result};

use super::{Buffer, Cuda, lock};
use crate::Batch;

/// The last batch that was sent: its tokens, then its positions.
pub struct SentBatch {
    values: Vec<u32>,
    /// For one token. It never moves, so that captured steps can read it.
    single: Buffer,
    several: Option<Buffer>,
}

impl SentBatch {
    pub fn new(single: Buffer) -> Self {
        Self { values: Vec::new(), single, several: None }
    }
}

/// Device addresses, good until another batch is sent.
pub struct BatchAddresses {
    pub tokens: u64,
    pub positions: u64,
}

impl Cuda {
    pub(super) fn send<T: Pod>(&self, values: &[T], columns: usize) -> Result<Buffer> {
        let buffer = self.buffer(values.len() / columns, columns)?;
        self.overwrite(&buffer, values)?;
        Ok(buffer)
    }

    fn overwrite<T: Pod>(&self, buffer: &Buffer, values: &[T]) -> Result<()> {
        assert_eq!(size_of_val(values), buffer.len() * size_of::<f32>());
        if values.is_empty() {
            return Ok(());
        }
        if self.device.pool.is_capturing() {
            return Err(Error::environment(
                "this model's step cannot be captured for CUDA; use --device cpu",
            ));
        }
        self.device.card.counters.bytes_to_card.add(size_of_val(values));
        // SAFETY: the values fit, and the driver has read pageable memory by the time that it returns.
        self.device.card.call("uploading", || unsafe {
            let stream = self.device.stream.handle.0;
            sys::cuMemcpyHtoDAsync_v2(buffer.address, values.as_ptr().cast(), size_of_val(values), stream)
        })
    }

    pub(super) fn receive<T: Pod>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); buffer.len() * size_of::<f32>() / size_of::<T>()];
        let bytes = size_of_val(&*values);
        let stream = &self.device.stream;
        self.device.card.counters.bytes_from_card.add(bytes);
        self.device.card.counters.waits.add(1);
        if bytes > 0 {
            // SAFETY: `values` has room for `bytes`, and a copy to pageable memory ends within the call.
            self.device.card.call("computing", || unsafe {
                sys::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), buffer.address, bytes, stream.handle.0)
            })?;
        }
        stream.finish().map(|()| values)
    }

    /// Zeroes the rows from `first` on.
    pub(super) fn clear(&self, buffer: &Buffer, first: usize) -> Result<()> {
        let start = first * buffer.columns;
        let stream = self.device.stream.handle.0;
        if start >= buffer.len() {
            return Ok(());
        }
        // SAFETY: the buffer holds that many words.
        let clear = || unsafe { sys::cuMemsetD32Async(buffer.at(start), 0, buffer.len() - start, stream) };
        self.device.card.call("clearing memory", clear)
    }

    /// Sends the batch, unless it is the one that is there already.
    pub(super) fn send_batch(&self, batch: &Batch) -> Result<BatchAddresses> {
        let sent = &mut *lock(&self.device.batch);
        let rows = batch.tokens.len();
        if sent.values.split_at(sent.values.len() / 2) != (&batch.tokens, &batch.positions) {
            sent.values.clear();
            let values = [&batch.tokens[..], &batch.positions].concat();
            sent.several = (rows != 1).then(|| self.buffer(2, rows)).transpose()?;
            self.overwrite(sent.several.as_ref().unwrap_or(&sent.single), &values)?;
            sent.values = values;
        }
        let buffer = sent.several.as_ref().unwrap_or(&sent.single);
        Ok(BatchAddresses { tokens: buffer.address, positions: buffer.at(rows) })
    }
}

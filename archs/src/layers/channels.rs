//! Where a scale for each channel can move from some tensors into others without changing the model.

use denforge_kernels::Backend;

use super::{LoadedLayer, Table};

/// Dividing a channel in the producer, and multiplying its columns in every reader, cancels.
#[derive(Clone, Debug)]
pub struct Channels {
    /// A norm's weight with an entry for each channel, or a matrix with a row. Its bias goes with it.
    pub producer: String,
    pub readers: Vec<String>,
    /// The readers see each run of so many channels `repeats` times in a row, as heads share values.
    pub run: usize,
    pub repeats: usize,
}

impl Channels {
    pub(crate) fn new(producer: &str, readers: &[&str]) -> Self {
        let readers = readers.iter().map(|&name| name.to_owned()).collect();
        Self { producer: producer.to_owned(), readers, run: 1, repeats: 1 }
    }

    pub fn of_column(&self, column: usize) -> usize {
        column / (self.run * self.repeats) * self.run + column % self.run
    }
}

impl Table {
    /// Takes a norm's weight, and all the layers that read its output.
    pub fn declare_channels<B: Backend>(&mut self, norm: &str, layers: &[&dyn LoadedLayer<B>]) {
        let readers: Vec<_> = layers.iter().map(|layer| layer.readers()).collect();
        if !readers.iter().any(Vec::is_empty) {
            self.channels.push(Channels::new(norm, &readers.concat()));
        }
        self.channels.extend(layers.iter().filter_map(|layer| layer.inner_channels()));
    }
}

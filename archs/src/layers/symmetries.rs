//! What may change in a model's tensors without changing what it computes. Each layer declares its own.
//!
//! Tensors go by their GGUF names, and a bias goes with the rows of its matrix.

use std::collections::BTreeSet;

use denforge_kernels::Backend;

use super::{LoadedLayer, Table};
use crate::tensors::Place;

#[derive(Clone, Debug, Default)]
pub struct Symmetries {
    pub channels: Vec<Channels>,
    /// An order comes before those that lie within its units.
    pub orders: Vec<Order>,
    /// Channels in which each run, a head of values, may also be rotated.
    pub value_heads: Vec<Channels>,
    /// `None` if the architecture does not let it be rotated.
    pub stream: Option<Stream>,
}

/// Dividing a channel in the producer, and multiplying it in every reader, cancels.
#[derive(Clone, Debug, Default)]
pub struct Channels {
    /// A norm's weight with an entry for each channel, or a matrix with a row.
    pub producer: String,
    /// These have a column for each channel.
    pub readers: Vec<String>,
    /// These have a row for each.
    pub row_readers: Vec<String>,
    /// The readers see each run of so many channels `repeats` times in a row, as heads share values.
    pub run: usize,
    pub repeats: usize,
    /// Places in each run that must have one scale, because RoPE mixes them.
    pub pairs: Vec<[usize; 2]>,
    /// Whether evening them out is known to help FP4 activations.
    pub is_smoothed: bool,
}

/// Units, such as neurons, heads or experts, that may stand in any order if all members share it.
#[derive(Clone, Debug)]
pub struct Order {
    pub units: usize,
    /// Runs of so many units must stay together.
    pub group: usize,
    /// The first is a matrix whose rows tell the units apart.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub tensor: String,
    pub side: Side,
    /// Whether it has a slice for each group, and not for each unit.
    pub is_by_group: bool,
}

/// A direction in a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    /// The matrices of a stack.
    Parts,
    Rows,
    /// Also the entries of a vector.
    Columns,
}

/// All that touches the residual stream. RMS norms let a rotation pass, but for their weights.
#[derive(Clone, Debug, Default)]
pub struct Stream {
    pub norms: BTreeSet<String>,
    /// These have a column for each of its channels, or for several streams side by side.
    pub readers: BTreeSet<String>,
    /// These have a row for each.
    pub writers: BTreeSet<String>,
}

impl Symmetries {
    pub(crate) fn extend(&mut self, table: &mut Table) {
        self.channels.append(&mut table.channels);
        self.orders.append(&mut table.orders);
        self.value_heads.append(&mut table.value_heads);
        if let Some(stream) = &mut self.stream {
            stream.norms.append(&mut table.stream.norms);
            stream.readers.append(&mut table.stream.readers);
            stream.writers.append(&mut table.stream.writers);
        }
    }
}

fn owned(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

impl Channels {
    pub(crate) fn new(producer: &str, readers: &[&str]) -> Self {
        let producer = producer.to_owned();
        Self { producer, readers: owned(readers), run: 1, repeats: 1, is_smoothed: true, ..Self::default() }
    }

    pub(crate) fn unsmoothed(self) -> Self {
        Self { is_smoothed: false, ..self }
    }

    /// The channel of a reader's column, or of its row.
    pub fn of_column(&self, column: usize) -> usize {
        column / (self.run * self.repeats) * self.run + column % self.run
    }

    pub fn sided_readers(&self) -> impl Iterator<Item = (&str, Side)> {
        let by_column = self.readers.iter().map(|name| (name.as_str(), Side::Columns));
        by_column.chain(self.row_readers.iter().map(|name| (name.as_str(), Side::Rows)))
    }
}

impl Order {
    pub(crate) fn new(units: usize, group: usize) -> Self {
        Self { units, group, members: Vec::new() }
    }

    pub(crate) fn of_units(self, side: Side, tensors: &[&str]) -> Self {
        self.with(side, tensors, false)
    }

    pub(crate) fn of_groups(self, side: Side, tensors: &[&str]) -> Self {
        self.with(side, tensors, true)
    }

    fn with(mut self, side: Side, tensors: &[&str], is_by_group: bool) -> Self {
        self.members.extend(owned(tensors).into_iter().map(|tensor| Member { tensor, side, is_by_group }));
        self
    }

    /// A network's hidden neurons, which `firsts` compute and `down` reads.
    pub(crate) fn of_neurons(neurons: usize, firsts: &[&str], down: &str) -> Self {
        Self::new(neurons, neurons).of_units(Side::Rows, firsts).of_units(Side::Columns, &[down])
    }
}

impl Table {
    /// The tensors with this place that were declared after `norm`, a norm's weight.
    fn placed_after(&self, norm: &str, place: Place) -> Vec<String> {
        let after = self.specs.iter().skip_while(|spec| spec.name != norm);
        after.filter(|spec| spec.place == place).map(|spec| spec.name.clone()).collect()
    }

    /// Those of a norm of the stream, once all that reads it is declared.
    pub fn channels_of_norm(&self, norm: &str) -> Channels {
        Channels { readers: self.placed_after(norm, Place::ReadsStream), ..Channels::new(norm, &[]) }
    }

    /// Takes a norm's weight, and all the layers that read its output, which were the last to be declared.
    pub fn declare_channels<B: Backend>(&mut self, norm: &str, layers: &[&dyn LoadedLayer<B>]) {
        let is_smoothed = layers.iter().all(|layer| layer.is_smoothed());
        let channels = Channels { is_smoothed, ..self.channels_of_norm(norm) };
        self.stream.norms.insert(norm.to_owned());
        self.stream.readers.extend(channels.readers.iter().cloned());
        self.stream.writers.extend(self.placed_after(norm, Place::WritesStream));
        self.channels.push(channels);
        self.channels.extend(layers.iter().filter_map(|layer| layer.inner_channels()));
    }
}

//! The changes that an adapter makes to a checkpoint.

use std::ops::Range;

use denforge_formats::{Encoding, Result, Tensor, ensure};

use super::checkpoint::{Checkpoint, Entry};
use super::spec::check_shape;
use super::stacks::{Stacking, unfuse};
use crate::adapter::{Merge, Update};

const RUN_VALUES: usize = 1 << 20;

impl Checkpoint {
    pub(crate) fn is_merged(&self, name: &str) -> bool {
        self.updates.contains_key(name)
    }

    /// Whether transformers too has its experts' gates and ups in turn, and transposed.
    pub(crate) fn has_interleaved_experts(&self) -> bool {
        self.stacking == Stacking::Interleaved
    }

    pub(crate) fn is_replaced(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.replacement.is_some())
    }

    /// Makes `name` another name of the same tensor.
    pub(crate) fn share(&mut self, name: &str, other: &str) {
        self.entries.extend(self.entries.get(other).cloned().map(|entry| (name.to_owned(), entry)));
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.entries.remove(name);
        self.updates.remove(name);
    }

    /// `stored` is the adapter's name for the tensor. Only the `tables` may change their number of rows.
    pub(crate) fn replace(&mut self, stored: &str, tensor: &Tensor, tables: &[String]) -> Result<()> {
        for (name, part) in unfuse(stored, self.stacking, || Ok(tensor))? {
            let name = self.usual_name(&name);
            ensure!(
                self.has(&name),
                "the base has no such tensor; name the model that the adapter was trained on with --base"
            );
            let mut expected = self.info(&name)?.shape;
            self.scale_names(&name).iter().for_each(|scales| self.remove(scales));
            let entry = Entry { stored: stored.to_owned(), part, replacement: Some(tensor.clone()) };
            self.entries.insert(name.clone(), entry);
            let found = self.info(&name)?.shape;
            if tables.contains(&name) {
                expected[0] = found[0];
            }
            check_shape("it", &found, &expected)?;
        }
        Ok(())
    }

    pub(crate) fn update(&mut self, name: String, update: Update) {
        // The matrices of a stack must have one type, so those of the other experts are widened too.
        if let Some((stack, rest)) = name.split_once(".experts.").filter(|_| !self.is_merged(&name)) {
            let projection = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
            let names = (0..).map(|expert| format!("{stack}.experts.{expert}{projection}"));
            for name in names.take_while(|name| self.entries.contains_key(name)) {
                self.updates.entry(name).or_default();
            }
        }
        self.updates.entry(name).or_default().push(update);
    }

    pub(super) fn merged_rows(&self, name: &str, rows: Option<Range<usize>>) -> Result<Tensor> {
        let info = self.stored_info(name)?;
        let columns = info.columns();
        let base = |rows: Range<usize>| {
            let stored = self.stored_rows(name, Some(rows))?;
            let values = stored.to_f32();
            stored.release();
            Ok(values)
        };
        let merge =
            Merge { base: &base, rows: info.elements() / columns, columns, updates: &self.updates[name] };
        let shape = rows.as_ref().map_or(info.shape, |rows| vec![rows.len(), columns]);
        let rows = rows.unwrap_or(0..merge.rows);
        // In runs, so that a large table is never held twice.
        let mut data = Vec::with_capacity(4 * rows.len() * columns);
        let step = RUN_VALUES.div_ceil(columns);
        for first in rows.clone().step_by(step) {
            let values = merge.rows(first..rows.end.min(first + step))?;
            data.extend(values.into_iter().flat_map(f32::to_le_bytes));
        }
        Tensor::new(Encoding::F32, shape, data)
    }
}

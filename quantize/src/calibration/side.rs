//! One model's residual stream, for each batch, at the start of a stage. It lies on disk.

use denforge_archs::{Batch, Pass, Probes, Stage, Tapped};
use denforge_formats::{Result, Tensor, invalid};
use denforge_kernels::Backend;
use denforge_runtime::sweep;

use crate::Shelf;

pub struct Side<'a, B: Backend> {
    pub backend: &'a B,
    pub shelf: &'a Shelf,
    pub batches: &'a [Batch],
    pub name: &'static str,
}

/// The numbers of a stage and of a batch.
type Place = (usize, usize);

fn last_tap_names(batch: usize) -> [String; 2] {
    ["input", "stream"].map(|part| format!("last-{part}-{batch}"))
}

impl<B: Backend> Side<'_, B> {
    fn file(&self, (stage, batch): Place) -> String {
        format!("{}-{stage}-{batch}", self.name)
    }

    fn places(&self, stage: usize) -> impl Iterator<Item = Place> {
        (0..self.batches.len()).map(move |batch| (stage, batch))
    }

    fn stream(&self, place: Place) -> Result<B::Buf> {
        if place.0 == 0 {
            sweep::no_input(self.backend)
        } else {
            self.shelf.rows(&self.file(place), self.backend)
        }
    }

    fn put_after(&self, (stage, batch): Place, stream: &B::Buf) -> Result<()> {
        self.shelf.put_rows(&self.file((stage + 1, batch)), self.backend, stream)
    }

    fn through(&self, place: Place, stage: &dyn Stage<B>) -> Result<B::Buf> {
        sweep::forward(self.backend, stage, &self.batches[place.1], self.stream(place)?)
    }

    pub fn has(&self, stage: usize) -> bool {
        self.places(stage).all(|place| self.shelf.is_intact(&self.file(place)))
    }

    pub fn discard(&self, stage: usize) {
        self.places(stage).for_each(|place| self.shelf.discard(&self.file(place)));
    }

    pub fn copy(&self, other: &Self, stage: usize) -> Result<()> {
        self.places(stage)
            .try_for_each(|place| self.shelf.put_rows(&self.file(place), self.backend, &other.stream(place)?))
    }

    /// What the layer with this weight is given. With `advance`, the stream also moves past the stage.
    pub fn tap(&self, place: Place, stage: &dyn Stage<B>, weight: &str, advance: bool) -> Result<Tapped<B>> {
        let mut pass = Pass::new(self.backend, &self.batches[place.1]).tapping(weight, !advance);
        if let Some(out) = pass.run_fresh(stage, self.stream(place)?)? {
            self.put_after(place, &out)?;
        }
        pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {weight}"))
    }

    /// The probes of the layer with this weight and of those that share its input.
    pub fn probes(&self, place: Place, stage: &dyn Stage<B>, weight: &str) -> Result<Vec<Probes>> {
        let mut pass = Pass::new(self.backend, &self.batches[place.1]).tapping(weight, true);
        pass.probes = Some(Vec::new());
        pass.run_fresh(stage, self.stream(place)?)?;
        Ok(pass.probes.unwrap_or_default())
    }

    pub fn advance(&self, index: usize, stage: &dyn Stage<B>) -> Result<()> {
        self.places(index).try_for_each(|place| self.put_after(place, &self.through(place, stage)?))
    }

    /// Keeps what a stage's last layer was given, if it adds to the stream.
    pub fn keep_last_tap(&self, batch: usize, tapped: &Tapped<B>) -> Result<bool> {
        let Some(stream) = &tapped.stream else { return Ok(false) };
        for (name, rows) in last_tap_names(batch).iter().zip([&tapped.input, stream]) {
            self.shelf.put_rows(name, self.backend, rows)?;
        }
        Ok(true)
    }

    /// Advances without running the stage again. That works if the stage ends by adding its last layer's
    /// product to the stream, which the first batch shows.
    pub fn advance_from_last_taps(&self, index: usize, stage: &dyn Stage<B>, weight: Tensor) -> Result<()> {
        let (backend, weight) = (self.backend, self.backend.matrix(weight)?);
        for place @ (_, batch) in self.places(index) {
            let [input, stream] = last_tap_names(batch).map(|name| {
                let rows = self.shelf.rows(&name, backend);
                self.shelf.discard(&name);
                rows
            });
            let mut stream = stream?;
            backend.add(&mut stream, &backend.matmul(&input?, [&weight])?[0], 1.0)?;
            if batch == 0 && backend.download(&self.through(place, stage)?)? != backend.download(&stream)? {
                return self.advance(index, stage);
            }
            self.put_after(place, &stream)?;
        }
        Ok(())
    }
}

//! Takes the calibration text through one model, a stage at a time.

use std::sync::Arc;

use denforge_archs::{Batch, Joins, Pass, Stage, Tapped, TensorSpec};
use denforge_formats::{Result, invalid};
use denforge_kernels::{Backend, InputRules};
use denforge_runtime::sweep;

use super::last_layer::{LastLayer, LastTap};
use super::store::{Kept, Store};
use crate::overlay::Overlay;

/// A residual stream, with a part for each batch.
pub type Stream<B> = Vec<Arc<Kept<B>>>;

pub struct Runner<'a, B: Backend> {
    pub backend: B,
    /// With the tensors of the current stage that are rounded so far.
    pub weights: Overlay<'a>,
    pub store: Arc<Store<B>>,
    pub batches: &'a [Batch],
    /// The current stage.
    pub index: usize,
    pub last_stage: usize,
    /// As it was last loaded.
    stage: Option<Box<dyn Stage<B>>>,
    /// One for each batch.
    places: Vec<Place<B>>,
    /// The layer that the stage was found to end with.
    last_layer: Option<&'a TensorSpec>,
}

/// How far a batch has come in the current stage.
enum Place<B: Backend> {
    /// Before the first stage, which reads only tokens.
    Nowhere,
    Start(Arc<Kept<B>>),
    LastLayer(LastTap<B>),
    End(Arc<Kept<B>>),
}

impl<'a, B: Backend> Runner<'a, B> {
    pub fn new(backend: B, weights: Overlay<'a>, store: Arc<Store<B>>, batches: &'a [Batch]) -> Self {
        let places = batches.iter().map(|_| Place::Nowhere).collect();
        Self {
            backend,
            weights,
            store,
            batches,
            index: 0,
            last_stage: 0,
            stage: None,
            places,
            last_layer: None,
        }
    }

    pub fn goes_on(&self) -> bool {
        self.index < self.last_stage
    }

    /// Loads the stage with the weights as they now are. A card keeps those that have not changed.
    pub fn load(&mut self) -> Result<()> {
        if !B::HAS_OWN_MEMORY {
            self.stage = None;
        }
        self.stage = Some(sweep::load_stage(&self.backend, &self.weights, self.index)?);
        Ok(())
    }

    pub fn stage(&self) -> &dyn Stage<B> {
        self.stage.as_deref().expect("the stage is loaded before it is used")
    }

    /// What the current stage is given.
    pub fn input(&self, batch: usize) -> Result<B::Buf> {
        match &self.places[batch] {
            Place::Nowhere => sweep::no_input(&self.backend),
            Place::Start(input) => input.fetch(),
            Place::LastLayer(_) | Place::End(_) => unreachable!("only a stage's last tap moves a batch on"),
        }
    }

    /// The input of a stage that has not begun. It is empty if the model has not run.
    pub fn stream(&self) -> Stream<B> {
        let start =
            |place: &Place<B>| if let Place::Start(input) = place { Some(input.clone()) } else { None };
        self.places.iter().filter_map(start).collect()
    }

    pub fn set_stream(&mut self, stream: Stream<B>) {
        self.places = stream.into_iter().map(Place::Start).collect();
    }

    /// With one seed, rough products would stand for other weights than the model's, and layers would learn those.
    fn backend_for(&self, batch: usize) -> B {
        self.backend.with_input_rules(InputRules { seed: batch as u64, ..self.backend.input_rules() })
    }

    /// The batch's older rows leave the store first, so that these get their room.
    fn keep_in_place(&mut self, batch: usize, rows: B::Buf) -> Result<Arc<Kept<B>>> {
        self.places[batch] = Place::Nowhere;
        self.store.keep(rows)
    }

    /// What the layer with this weight is given. Unless it `halts` there, the batch goes on to the stage's end.
    pub fn tap(&mut self, batch: usize, weight: &str, halts: bool) -> Result<Tapped<B>> {
        let backend = self.backend_for(batch);
        let mut pass = Pass::new(&backend, &self.batches[batch]).tapping(weight, halts);
        let output = pass.run_fresh(self.stage(), self.input(batch)?)?;
        let tapped = pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {weight}"))?;
        if let Some(output) = output {
            self.places[batch] = Place::End(self.keep_in_place(batch, output)?);
        }
        Ok(tapped)
    }

    /// Finds out whether batches can wait at this layer, which is the last to be rounded.
    pub fn try_as_last_layer(&mut self, spec: &'a TensorSpec) -> Result<()> {
        if spec.place == denforge_archs::Place::WritesStream && self.goes_on() {
            let layer = LastLayer::load(&self.backend, &self.weights, spec)?;
            let ends =
                layer.ends(&self.backend, self.stage(), &spec.name, &self.batches[0], &self.input(0)?)?;
            self.last_layer = ends.then_some(spec);
        }
        Ok(())
    }

    /// Has the batch wait at the last layer, if it can. The tap's input, with its gates, may be `kept` already.
    pub fn wait_at(&mut self, batch: usize, tapped: Tapped<B>, kept: Option<Arc<Kept<B>>>) -> Result<()> {
        let Tapped { input, joins, routes, .. } = tapped;
        let Some(Joins { stream, scale }) = joins.filter(|_| self.last_layer.is_some()) else {
            return Ok(());
        };
        // A card computes the input again in less time than the bus would take.
        if B::HAS_OWN_MEMORY && kept.is_none() && !self.store.has_room_on_device(&input) {
            return Ok(());
        }
        let stream = self.keep_in_place(batch, stream)?;
        let input = kept.map_or_else(|| self.store.keep(input), Ok)?;
        self.places[batch] = Place::LastLayer(LastTap { input, routes, joins: Joins { stream, scale } });
        Ok(())
    }

    /// Finishes the stage with the weights as they now are, and moves on to the next.
    pub fn advance(&mut self) -> Result<()> {
        if self.places.iter().any(|place| matches!(place, Place::Nowhere | Place::Start(_))) {
            self.load()?;
        }
        let load = |spec| LastLayer::load(&self.backend, &self.weights, spec);
        let last_layer = self.last_layer.take().map(load).transpose()?;
        for (number, batch) in self.batches.iter().enumerate() {
            let run = |x| sweep::forward(&self.backend_for(number), self.stage(), batch, x);
            let output = match (&self.places[number], &last_layer) {
                (Place::End(output), _) => {
                    self.places[number] = Place::Start(output.clone());
                    continue;
                }
                (Place::LastLayer(tap), Some(layer)) => layer.finish(&self.backend, tap)?,
                _ => run(self.input(number)?)?,
            };
            self.places[number] = Place::Start(self.keep_in_place(number, output)?);
        }
        self.stage = None;
        self.index += 1;
        Ok(())
    }
}

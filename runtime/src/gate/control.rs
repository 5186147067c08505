//! The control: the source, plainly rounded to a file's types. It shows what those types cost on this model.
//!
//! It takes nothing from the file but those types and its transform, so damage cannot raise its own limit.

use denforge_archs::Architecture;
use denforge_formats::{Fp4Scale, InputMark, Result, RowTable, Source, Tensor};
use denforge_kernels::{Activations, Backend, InputRules};

use super::tensors::{Compared, Sides};
use crate::Model;
use crate::sweep::{self, Network};

/// A type is coarse if it adds more than this share of noise: an error of 1%, where `Int16` products have 0.02%.
const COARSE_NOISE: f32 = 1e-4;
/// A model with fewer weights is scored in moments, so it has nothing to gain from faster products.
const MANY_WEIGHTS: usize = 10_000_000;

/// Makes each stage's weights when the stage is loaded.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub sides: Sides<'a>,
    pub tensors: &'a [Compared],
    /// If not, it is the transformed source, whose inner values can be compared with the file's.
    pub rounds: bool,
}

impl<'a> Control<'a> {
    pub fn candidate(&self) -> &'a Model {
        self.sides.candidate
    }

    /// Whether it would compute what the source does, on a device with these rules.
    pub fn is_exact(&self, rules: InputRules) -> bool {
        let rounds_inputs = |tensor: &Compared| {
            let has_mark = matches!(self.candidate().mark(&tensor.spec.name), Ok(InputMark::Fp4(_)));
            let is_quantized = !tensor.precision.encoding.is_float();
            is_quantized && (rules.activations != Activations::F32 || (has_mark && rules.follows_marks))
        };
        self.tensors.iter().all(|tensor| tensor.is_exact() && !rounds_inputs(tensor))
    }

    /// What runs this and its file. For coarse weights, faster products stand in for F32: the KLD that they
    /// add is far below the error of its measurement.
    pub fn backend<B: Backend>(&self, asked: &B) -> Result<B> {
        let mut rules = asked.input_rules();
        // Whoever asks for F32 gets it.
        let is_by_default = rules.activations == Activations::F32 && rules.follows_marks;
        // Rounding to FP4 would amplify the least difference.
        if is_by_default && self.is_coarse() && self.candidate().fp4_share(rules)? == 0.0 {
            rules.activations = Activations::Int16;
        }
        Ok(asked.with_input_rules(rules))
    }

    /// Whether many weights, and most, were rounded to coarse types.
    fn is_coarse(&self) -> bool {
        let weights = |tensor: &Compared| tensor.sums().weights;
        let is_coarse =
            |tensor: &&Compared| !tensor.is_exact() && tensor.precision.usual_noise() > COARSE_NOISE;
        let coarse: usize = self.tensors.iter().filter(is_coarse).map(weights).sum();
        coarse >= MANY_WEIGHTS && 2 * coarse > self.tensors.iter().map(weights).sum()
    }

    fn is_rounded(&self, compared: &Compared) -> bool {
        self.rounds && !compared.is_exact() && !compared.precision.encoding.is_integer()
    }

    fn part(&self, compared: &Compared, index: usize) -> Result<Tensor> {
        let mut tensor = self.sides.expected(&compared.spec, index, None)?;
        if self.is_rounded(compared) {
            let rounded = compared.precision.round(&tensor)?;
            tensor.release();
            tensor = rounded;
        }
        // It gets the type of activations that the file's does, but not their scale.
        Ok(tensor.with_mark(match self.candidate().mark(&compared.spec.name)? {
            InputMark::Fp4(_) => InputMark::Fp4(Fp4Scale::PerToken),
            other => other,
        }))
    }

    fn compared(&self, name: &str) -> Option<&Compared> {
        self.tensors.iter().find(|tensor| tensor.spec.name == name)
    }
}

impl Source for Control<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.compared(name) {
            Some(compared) if compared.parts.len() == 1 => self.part(compared, 0),
            _ => self.model().tensor(name),
        }
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        let Some(compared) = self.compared(name) else { return self.model().matrices(name) };
        (0..compared.parts.len()).map(|index| self.part(compared, index)).collect()
    }

    /// It is too large to round whole, so each row is rounded when it is read.
    fn table(&self, name: &str) -> Result<RowTable> {
        let table = self.model().table(name)?;
        let Some(compared) = self.compared(name).filter(|compared| self.is_rounded(compared)) else {
            return Ok(table);
        };
        let precision = compared.precision;
        Ok(table.changed(move |row| {
            if let Ok(rounded) =
                Tensor::from_f32(vec![1, row.len()], row).and_then(|row| precision.round(&row))
            {
                rounded.decode_rows(0, row);
            }
        }))
    }
}

impl Network for Control<'_> {
    fn model(&self) -> &Model {
        self.sides.reference
    }

    fn architecture(&self, stage: usize) -> &Architecture {
        let reference = self.model();
        // The file may store a head that the source ties.
        let is_head = stage as u64 == sweep::steps_per_token(reference);
        let unties = || self.tensors.iter().any(|tensor| reference.spec(&tensor.spec.name).is_none());
        if is_head && unties() { &self.candidate().arch } else { &reference.arch }
    }

    fn release(&self, stage: usize) {
        self.model().release_stage(stage);
        self.candidate().release_stage(stage);
    }
}

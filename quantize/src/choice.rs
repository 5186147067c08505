//! Which type each tensor gets.

use std::collections::{BTreeSet, HashMap};

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{ContainerKind, Encoding, Result, TensorInfo, ensure, invalid};
use denforge_kernels::rounding::Grid;
use denforge_runtime::Model;
use regex::Regex;

use crate::Recipe;

/// FP8 with a power of two as the scale of each row. Only an export holds it.
pub const FP8: Encoding = Encoding::Fp8 { fits_bf16: true };

pub fn parse_type(name: &str) -> Result<Encoding> {
    let mut types = Encoding::SUPPORTED.into_iter().chain([FP8]);
    let found = types.find(|encoding| encoding.name().eq_ignore_ascii_case(name));
    let names = Encoding::SUPPORTED.map(Encoding::name).join(", ").to_lowercase();
    found.ok_or_else(|| invalid!("{name:?} is not a type; use one of {names}"))
}

/// The smallest type of a container that holds the source's numbers exactly.
pub fn kept_type(model: &Model, spec: &TensorSpec) -> Result<Encoding> {
    let has_one_scale =
        || model.checkpoint().is_some_and(|(checkpoint, _)| spec.has_one_fp8_scale_in(checkpoint));
    Ok(match model.info(spec)?.encoding {
        Encoding::Fp8 { .. } if spec.takes_scale && has_one_scale() => Encoding::E4M3,
        // No container has FP8 with more scales.
        Encoding::Fp8 { fits_bf16: true } => Encoding::Bf16,
        Encoding::Fp8 { fits_bf16: false } => Encoding::F32,
        other => other.canonical(),
    })
}

#[derive(Clone)]
pub struct TypeRules {
    /// `None` keeps the source's types.
    pub default: Option<Encoding>,
    /// The first whose pattern is found in a matrix's GGUF name wins.
    overrides: Vec<(Regex, Encoding)>,
    /// By whole name, for the matrices that no pattern matches.
    pub pinned: HashMap<String, Encoding>,
    /// What a mix is shown as. Other files go by their commonest type.
    pub label: Option<Recipe>,
    pub fp4_inputs: Fp4Inputs,
}

/// One tensor's place in the plan.
#[derive(Clone, Debug)]
pub struct Choice {
    pub target: TensorInfo,
    pub source: Encoding,
    /// The type that was asked for, where the rows do not fit it.
    pub instead_of: Option<Encoding>,
    /// For each part, the largest weight of all the matrices that share its tensor scale. Empty if it shares none.
    pub shared_peaks: Vec<f32>,
    /// Whether it is to be multiplied with FP4 activations.
    pub fp4_inputs: bool,
}

impl Choice {
    pub fn new(target: TensorInfo, source: Encoding) -> Self {
        Self { target, source, instead_of: None, shared_peaks: Vec::new(), fp4_inputs: false }
    }

    /// Whether the stored numbers carry over untouched.
    pub fn is_copy(&self) -> bool {
        self.target.encoding == self.source.canonical()
    }

    pub fn rounds(&self) -> bool {
        let fits_bf16 = matches!(self.source, Encoding::Mxfp4 | Encoding::Fp8 { fits_bf16: true });
        !(self.is_copy()
            || self.target.encoding == Encoding::E4M3
            || self.target.encoding == Encoding::F32
            || (fits_bf16 && self.target.encoding == Encoding::Bf16))
    }

    /// Whether MXFP4 keeps its elements and takes NVFP4's scales, which is exact but for extreme ranges.
    pub fn repacks_mxfp4(&self) -> bool {
        self.source == Encoding::Mxfp4 && self.target.encoding == Encoding::NVFP4 && self.target.scaled
    }

    /// Whether a method chooses its values.
    pub fn is_searched(&self) -> bool {
        self.rounds() && Grid::of(self.target.encoding).is_some() && !self.repacks_mxfp4()
    }
}

impl TypeRules {
    /// Each override has a regular expression for the names that it applies to.
    pub fn new(default: Option<Encoding>, overrides: &[(&str, Encoding)]) -> Result<Self> {
        let parse = |&(pattern, encoding): &(&str, Encoding)| {
            Ok((Regex::new(pattern).map_err(|error| invalid!("--tensor-type {pattern}: {error}"))?, encoding))
        };
        let overrides = overrides.iter().map(parse).collect::<Result<_>>()?;
        Ok(Self { default, overrides, pinned: HashMap::new(), label: None, fp4_inputs: Fp4Inputs::None })
    }

    pub fn named(&self, name: &str) -> Option<Encoding> {
        let matched = self.overrides.iter().find(|(pattern, _)| pattern.is_match(name));
        matched.map(|rule| rule.1).or(self.pinned.get(name).copied())
    }

    /// One choice for each of the model's specs, in their order.
    pub fn choose(&self, model: &Model, container: ContainerKind) -> Result<Vec<Choice>> {
        for (pattern, _) in &self.overrides {
            let is_used = model.specs.iter().any(|spec| {
                !matches!(spec.role, Role::Float | Role::Lookup { .. }) && pattern.is_match(&spec.name)
            });
            ensure!(
                is_used,
                "--tensor-type {pattern} matches no matrix; use names such as blk.0.ffn_down.weight (norms, biases and routers stay F32)"
            );
        }
        let is_nvfp4 = |spec| model.info(spec).is_ok_and(|info| info.encoding.canonical() == Encoding::NVFP4);
        let has_nvfp4 = model.specs.iter().any(is_nvfp4);
        model.specs.iter().map(|spec| self.choose_one(model, spec, container, has_nvfp4)).collect()
    }

    fn choose_one(
        &self,
        model: &Model,
        spec: &TensorSpec,
        container: ContainerKind,
        has_nvfp4: bool,
    ) -> Result<Choice> {
        let stored = model.info(spec)?;
        let source = stored.encoding;
        let kept = kept_type(model, spec)?;
        let keeps_all = model.container().is_some() && self.default.is_none();

        let wanted = match (spec.role, self.named(&spec.name), self.default) {
            (Role::Lookup { .. }, ..) => kept,
            (Role::Float, ..) if keeps_all => kept,
            (Role::Float, ..) => Encoding::F32,
            (_, Some(named), _) => named,
            (Role::Precise, _, default) => default.filter(|default| default.is_float()).unwrap_or(kept),
            // Its makers chose FP8 for the tensors that NVFP4 would harm.
            (.., Some(Encoding::NVFP4)) if has_nvfp4 && kept == Encoding::E4M3 => kept,
            (Role::Embedding | Role::Head | Role::Table, _, Some(default)) if default.bits() < 8.0 => {
                Encoding::Q8_0
            }
            // Q8_0 would double a draft block's MXFP4 experts for nothing.
            (.., Some(Encoding::NVFP4)) if spec.stage == TensorSpec::DRAFT && source == Encoding::Mxfp4 => {
                kept
            }
            // Without a tensor scale, small weights fall below what NVFP4's group scales resolve.
            (.., Some(Encoding::NVFP4)) if !spec.takes_scale => Encoding::Q8_0,
            (.., default) => default.unwrap_or(kept),
        };
        // New tensors must suit GGUF too, so that every .den that we write converts without loss.
        let fits = |encoding: &Encoding| {
            let keeps_stray_scale = *encoding == source.canonical()
                && stored.scaled
                && !spec.takes_scale
                && spec.stage != TensorSpec::DRAFT;
            !keeps_stray_scale
                && (encoding.row_bytes(stored.columns()).is_some()
                    || container.stores_as(*encoding) == source)
        };
        let float = if kept.is_float() && kept != Encoding::F32 { kept } else { Encoding::F16 };
        let with_shorter_blocks = match wanted {
            Encoding::Q4_K | Encoding::IQ4_XS => Encoding::IQ4_NL,
            Encoding::Q5_K => Encoding::Q5_0,
            coarse if coarse.bits() < 4.0 => Encoding::IQ4_NL,
            other => other,
        };
        let encoding = [wanted, with_shorter_blocks, Encoding::Q8_0].into_iter().find(fits).unwrap_or(float);
        let scaled = if encoding == source.canonical() {
            stored.scaled
        } else {
            [Encoding::NVFP4, Encoding::E4M3].contains(&encoding) && spec.takes_scale
        };
        let target = TensorInfo { encoding, scaled, ..stored };
        let instead_of = (encoding != wanted).then_some(wanted);
        Ok(Choice { instead_of, ..Choice::new(target, source) })
    }
}

/// The NVFP4 matrices that get FP4 activations.
#[derive(Clone, Debug, PartialEq)]
pub enum Fp4Inputs {
    None,
    Experts,
    All,
    Named(BTreeSet<String>),
}

impl Fp4Inputs {
    /// A draft head is neither calibrated nor gated, so it keeps wider ones.
    pub fn covers(&self, spec: &TensorSpec, choice: &Choice) -> bool {
        let is_multiplied = spec.input().is_some() || spec.role == Role::Head;
        let is_draft = spec.stage == TensorSpec::DRAFT;
        let is_asked = match self {
            Self::None => false,
            Self::Experts => spec.is_routed(),
            Self::All => true,
            Self::Named(names) => names.contains(&spec.name),
        };
        is_asked && is_multiplied && !is_draft && choice.target.encoding == Encoding::NVFP4
    }
}

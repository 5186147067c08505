//! Writes the `mmproj` file beside a model that also takes images or sound.

use std::path::{Path, PathBuf};

use denforge_archs::Projector;
use denforge_formats::{
    Container, ContainerKind, Context, Encoding, Metadata, Result, Source, Tensor, Writer, ensure, invalid,
};
use denforge_quantize::{Choice, encode};
use denforge_runtime::gate::{Verdict, projector};
use denforge_runtime::{Model, Progress};

use super::Judged;
use crate::disk::Claims;
use crate::output::{Destination, Format, Rewrite};
use crate::source::files_of;
use crate::work::Dependencies;

/// Whether a model's towers are written to an `mmproj` file, and with which type for their matrices.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the types have llama.cpp's names")]
pub enum Mmproj {
    /// F16 if the model has towers that can be written.
    #[default]
    Auto,
    None,
    F16,
    Bf16,
    Q8_0,
    F32,
}

impl Mmproj {
    /// Its type, and `general.file_type` for that.
    fn encoding(self) -> Option<(Encoding, u32)> {
        match self {
            Self::None => None,
            Self::Auto | Self::F16 => Some((Encoding::F16, 1)),
            Self::Bf16 => Some((Encoding::Bf16, 32)),
            Self::Q8_0 => Some((Encoding::Q8_0, 7)),
            Self::F32 => Some((Encoding::F32, 0)),
        }
    }

    pub(crate) fn is_demanded(self) -> bool {
        !matches!(self, Self::Auto | Self::None)
    }
}

/// An `mmproj` file whose name has been claimed.
pub struct MmprojFile<'a> {
    model: &'a Model,
    projector: Projector<'a>,
    matrices: Encoding,
    metadata: Metadata,
    pub path: PathBuf,
    claims: Claims,
}

impl<'a> MmprojFile<'a> {
    /// `start` is the model's path without its ending.
    pub fn plan(
        choice: Mmproj,
        model: &'a Model,
        start: &Path,
        claims: &Claims,
        progress: &dyn Progress,
    ) -> Result<Option<Self>> {
        let Some((matrices, file_type)) = choice.encoding() else { return Ok(None) };
        let projector = match model.projector() {
            Err(error) if !choice.is_demanded() => {
                progress
                    .warn(&format!("{error}. No mmproj file is written, so the model will take only text"));
                None
            }
            projector => projector?,
        };
        let Some(projector) = projector else {
            ensure!(
                !choice.is_demanded(),
                "{}: has no towers that llama.cpp runs; leave out --mmproj",
                model.path.display()
            );
            return Ok(None);
        };
        let name = start.file_name().unwrap_or_default().to_string_lossy();
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", projector::ARCHITECTURE);
        metadata.set("general.type", "mmproj");
        metadata.set("general.name", &*name);
        metadata.set("general.file_type", file_type);
        metadata.set("general.quantization_version", 2_u32);
        metadata.extend(projector.metadata.clone());
        let path = start.with_file_name(format!("mmproj-{name}-{matrices}.gguf"));
        let mut claims = claims.clone();
        claims.read(files_of(model))?;
        Ok(Some(Self { model, projector, matrices, metadata, path, claims }))
    }

    fn writer(&self) -> Result<Writer> {
        let tensors = self.projector.tensors.iter().map(|tensor| tensor.info(self.matrices));
        Writer::new(ContainerKind::Gguf, self.metadata.clone(), tensors)
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok(self.writer()?.bytes())
    }

    /// The verdict on a file that is already there, if it is as good as a new one.
    fn existing(&self) -> Option<Verdict> {
        let file = Container::open(&self.path).ok()?;
        projector::compare(&file, self.model).ok().filter(Verdict::passed)
    }

    fn claim(&self) -> Result<Destination> {
        Destination::claim(&self.path, Format::Gguf, self.claims.clone(), false)
    }

    /// Refuses, before any long work, what would stop it.
    pub fn check(&self) -> Result<()> {
        if self.existing().is_some() {
            return Ok(());
        }
        self.claim()?;
        self.projector.tensors.iter().try_for_each(|tensor| self.tensor(&tensor.name).map(drop))
    }

    pub fn write(&self, progress: &dyn Progress) -> Result<Judged> {
        if let Some(verdict) = self.existing() {
            return Ok(Judged { path: self.path.clone(), verdict });
        }
        let dependencies = Dependencies::new("mmproj").with_status_of(self.model.weight_files());
        let rewrite =
            Rewrite { writer: self.writer()?, source: self, dependencies, destination: &self.claim()? };
        rewrite.run(progress, |written| {
            let verdict = projector::compare(&Container::open(written.path())?, self.model)?;
            Ok(Judged { path: written.keep(verdict.passed(), progress)?, verdict })
        })
    }
}

impl Source for MmprojFile<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let found = self.projector.tensors.iter().find(|tensor| tensor.name == name);
        let tensor = found.ok_or_else(|| invalid!("the tensor {name} is missing"))?;
        let values = self.projector.load(tensor)?;
        let target = tensor.info(self.matrices);
        let choice = Choice::new(target, Encoding::F32);
        let limit = choice.range().map_or(f32::MAX, |(limit, _)| limit);
        let check = || {
            let unfit = values.to_f32().into_iter().find(|value| value.is_nan() || value.abs() > limit);
            let Some(value) = unfit else { return Ok(()) };
            let remedy = if value.is_finite() {
                "add --mmproj bf16"
            } else {
                "get an intact copy, or add --mmproj none"
            };
            Err(invalid!(
                "{} has the value {value}, which {} cannot hold; {remedy}",
                tensor.source,
                choice.target.encoding
            ))
        };
        check().within(self.model.path.display())?;
        encode(values, &choice)
    }
}

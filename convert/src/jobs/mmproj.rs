//! Writes the `mmproj` file beside a model that also takes images or sound.

use std::path::{Path, PathBuf};

use denforge_archs::{Projector, ProjectorTensor};
use denforge_formats::{
    Container, ContainerKind, Encoding, Error, Metadata, Result, Tensor, TensorInfo, Writer, bail, ensure,
};
use denforge_quantize::{Choice, Output, encode};
use denforge_runtime::gate::{Verdict, projector};
use denforge_runtime::{Model, Progress};

use super::Judged;
use crate::disk::Claims;
use crate::output::{Destination, Format, Pending, write_container};
use crate::public;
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
    upload_folder: Option<PathBuf>,
}

impl<'a> MmprojFile<'a> {
    /// `start` is the model's path without its ending, and `claims` have all of the job's inputs.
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
        public::keys(&mut metadata);
        let path = start.with_file_name(format!("mmproj-{name}-{matrices}.gguf"));
        let mut claims = claims.clone();
        claims.read(files_of(model))?;
        Ok(Some(Self { model, projector, matrices, metadata, path, claims, upload_folder: None }))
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

    /// For the file of a ladder's folder.
    pub fn in_upload_folder(self, folder: Option<&Path>) -> Self {
        Self { upload_folder: folder.map(Path::to_owned), ..self }
    }

    /// The memory that writing and checking it holds.
    pub fn held_bytes(&self) -> usize {
        self.projector.held_bytes()
    }

    fn claim(&self) -> Result<Destination> {
        let destination = Destination::claim(&self.path, Format::Gguf, self.claims.clone(), false)?;
        Ok(destination.in_upload_folder(self.upload_folder.as_deref()))
    }

    /// Refuses, before any long work, what would stop it.
    pub fn check(&self) -> Result<()> {
        if self.existing().is_some() {
            return Ok(());
        }
        self.claim()?;
        self.projector.tensors.iter().try_for_each(|tensor| self.encode(tensor, |_| Ok(())))
    }

    pub fn write(&self, progress: &dyn Progress) -> Result<Judged> {
        if let Some(verdict) = self.existing() {
            return Ok(Judged { path: self.path.clone(), verdict });
        }
        // The name was free at the start, so the job is not at fault, and its work is to be kept.
        let destination = self.claim().map_err(|error| Error::environment(error.to_string()))?;
        let dependencies = Dependencies::new("mmproj").with_status_of(self.model.weight_files());
        let fill = |_: &[TensorInfo], pending: &mut Pending| {
            for tensor in &self.projector.tensors {
                if !pending.has(&tensor.name) {
                    self.encode(tensor, |rows| pending.put(&tensor.name, &rows))?;
                }
                progress.step(tensor.shape.iter().product::<usize>() as u64)?;
            }
            Ok(())
        };
        write_container(self.writer()?, dependencies, &destination, progress, fill, |written| {
            let verdict = projector::compare(&Container::open(written.path())?, self.model)?;
            Ok(Judged { path: written.keep(verdict.passed(), progress)?, verdict })
        })
    }

    /// Hands `sink` the tensor in its type, a run of rows at a time.
    fn encode(&self, tensor: &ProjectorTensor, mut sink: impl FnMut(Tensor) -> Result<()>) -> Result<()> {
        let choice = Choice::new(tensor.info(self.matrices), Encoding::F32);
        let limit = choice.range().map_or(f32::MAX, |(limit, _)| limit);
        for run in self.projector.runs(tensor)? {
            let (_, rows) = run?;
            if let Some(value) = rows.to_f32().into_iter().find(|value| value.is_nan() || value.abs() > limit)
            {
                let remedy = if value.is_finite() {
                    "add --mmproj bf16"
                } else {
                    "get an intact copy, or add --mmproj none"
                };
                bail!(
                    "{}: {} has the value {value}, which {} cannot hold; {remedy}",
                    self.model.path.display(),
                    tensor.source,
                    choice.target.encoding
                );
            }
            sink(encode(rows, &choice)?)?;
        }
        Ok(())
    }
}

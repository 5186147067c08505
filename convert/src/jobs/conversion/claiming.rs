//! The paths that a conversion reads and writes.

use std::path::{Path, PathBuf};

use denforge_formats::{ContainerKind, Result, ensure};

use super::Conversion;
use crate::disk::{Claims, folder_of};
use crate::output::Destination;
use crate::plan::saved;

impl Conversion {
    /// The folder that a ladder's files go into, unless the output only begins their names.
    pub(super) fn ladder_folder(&self) -> Option<&Path> {
        (self.is_ladder() && ContainerKind::for_output(&self.output).is_err()).then_some(&self.output)
    }

    /// With every input, and the plan that is to be saved.
    pub(super) fn claims(&self, model_files: &[PathBuf]) -> Result<Claims> {
        let mut claims = self.claims.clone();
        claims.read([&self.source].into_iter().chain(model_files))?;
        claims.read(self.calibration.iter().flat_map(|calibration| &calibration.file))?;
        claims.read(&self.types[0].saved_plan)?;
        self.gate_options.claim(&mut claims)?;
        self.save_imatrix.iter().try_for_each(|path| claims.write(path))?;
        if let Some(path) = &self.save_plan {
            ensure!(
                !same_file::is_same_file(folder_of(path), &self.output).unwrap_or(false),
                "{}: lies in the output's folder, which must be empty; save the plan elsewhere",
                path.display()
            );
            if saved::was_saved_by(path, &self.output) {
                claims.write_over(path)
            } else {
                claims.write(path)
            }?;
        }
        Ok(claims)
    }

    pub(super) fn destinations(&self, claims: &Claims, outputs: &[&PathBuf]) -> Result<Vec<Destination>> {
        let mut destinations = Vec::new();
        for (index, path) in outputs.iter().enumerate() {
            ensure!(
                !outputs[..index].contains(path),
                "{}: is asked for twice; give each size or type once",
                path.display()
            );
            let destination = Destination::claim(path, self.format, claims.clone(), self.dry_run)?;
            destinations.push(destination.in_upload_folder(self.ladder_folder()));
        }
        Ok(destinations)
    }
}

//! Changes a file's metadata. Every tensor keeps its bytes.

mod setting;

use std::path::{Path, PathBuf};

use denforge_formats::{
    CompatWriter, Container, ContainerKind, Context, Error, Metadata, Result, Writer, bail, companion_path,
    ensure, file, invalid,
};
use denforge_runtime::tokenizer::{check_syntax, check_template, keys};
use denforge_runtime::{Progress, gate};

use super::update::keep_children_opening;
use crate::disk::{Claims, write_whole};
use crate::output::{Destination, Rewrite};
use crate::plan::part;
use crate::public;
use crate::work::Dependencies;

/// These describe the file's own layout.
const RESERVED: [&str; 4] = ["split.", "denforge.checksums", "denforge.differential.", part::PREFIX];

pub struct Edit {
    pub file: PathBuf,
    /// `None` replaces the file.
    pub output: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    /// Texts or ids.
    pub stop_tokens: Vec<String>,
    /// Each is `KEY=VALUE`.
    pub set: Vec<String>,
    pub remove: Vec<String>,
    pub force: bool,
}

pub struct Edited {
    /// The file to open.
    pub path: PathBuf,
    pub changed_keys: Vec<String>,
}

impl Edit {
    pub fn run(&self, progress: &dyn Progress) -> Result<Edited> {
        let file = Container::open(&self.file)?;
        let name = self.file.display();
        let metadata = self.apply(file.metadata.clone(), progress).within(&name)?;
        self.check_result(&metadata)?;
        let removed = file.metadata.iter().filter(|(key, _)| metadata.value(key).is_none());
        let changed =
            metadata.iter().chain(removed).filter(|(key, _)| metadata.value(key) != file.metadata.value(key));
        let changed_keys: Vec<String> = changed.map(|(key, _)| key.to_owned()).collect();
        let destination = self.destination(&file)?;
        if self.output.is_none() && changed_keys.is_empty() {
            return Ok(Edited { path: self.file.clone(), changed_keys });
        }
        // The result gets new checksums, which must not hide damage.
        progress.begin("checking the weights", 0);
        if let Some(fault) = file.check().first() {
            bail!("{name}: {fault}; get an intact copy");
        }
        if file.is_bare {
            write_whole(&companion_path(&self.file), &CompatWriter::companion(&file, metadata)?)?;
            return Ok(Edited { path: self.file.clone(), changed_keys });
        }
        let tensors = file.tensors.iter().map(|(name, tensor)| tensor.info(name));
        let writer =
            Writer::new(file.kind, metadata, tensors).and_then(|writer| writer.split_at(&file.shard_starts));
        let rewrite = Rewrite {
            writer: writer.within(&name)?,
            source: &file,
            dependencies: Dependencies::new("edit").with_status_of(&file.files),
            destination: &destination,
        };
        let path = rewrite.run(progress, |written| {
            if self.output.is_none() {
                keep_children_opening(&file, &Container::open(written.path())?, &changed_keys, progress)?;
            }
            written.keep(true, progress)
        })?;
        Ok(Edited { path, changed_keys })
    }

    fn destination(&self, file: &Container) -> Result<Destination> {
        let name = self.file.display();
        let Some(output) = &self.output else {
            ensure!(file.depth == 0, "{name}: is a differential; add -o to write the whole model");
            return Ok(Destination::in_place_of(&file.files));
        };
        ensure!(!file.is_bare, "{name}: has its keys in a file beside it; copy both, and edit the copy");
        ensure!(
            ContainerKind::for_output(output).unwrap_or(file.kind) == file.kind,
            "{}: edit keeps the container; end the name in .{}",
            output.display(),
            file.kind
        );
        let mut claims = Claims::new(self.force);
        claims.read(file.files.iter().chain(&self.chat_template))?;
        Ok(Destination::claim(output, file.kind.into(), claims, false)?.sparing_stopped_jobs())
    }

    fn apply(&self, mut metadata: Metadata, progress: &dyn Progress) -> Result<Metadata> {
        let check_key = |key: &str| {
            ensure!(
                !RESERVED.iter().any(|start| key.starts_with(start)),
                "{key} describes the file's layout; leave it"
            );
            Ok::<_, Error>(())
        };
        // What the user sets is meant to be seen, so this comes first.
        let given = metadata.clone();
        public::keys(&mut metadata);
        let before = metadata.value(keys::CHAT_TEMPLATE).cloned();
        for key in &self.remove {
            check_key(key)?;
            metadata.remove(key);
            ensure!(given.value(key).is_some(), "has no key {key}; `denforge inspect` lists them");
        }
        for assignment in &self.set {
            let parts = assignment.split_once('=').filter(|(key, _)| !key.is_empty());
            let (key, text) = parts.ok_or_else(|| invalid!("--set {assignment}: write it as KEY=VALUE"))?;
            check_key(key)?;
            metadata.set(key, setting::parse(key, text, metadata.value(key)).within(format!("--set {key}"))?);
        }
        if let Some(path) = &self.chat_template {
            metadata.set(keys::CHAT_TEMPLATE, read_template(path)?);
        }
        if !self.stop_tokens.is_empty() {
            let tokens: Vec<&str> = metadata.require(keys::TOKENS)?;
            let id_of = |given: &String| {
                let id = given.parse().ok().or_else(|| tokens.iter().position(|token| token == given));
                let id = id.filter(|&id| id < tokens.len()).map(|id| id as u32);
                id.ok_or_else(|| {
                    invalid!("has no token {given}; give a token's text, or an id under {}", tokens.len())
                })
            };
            let ids: Vec<u32> = self.stop_tokens.iter().map(id_of).collect::<Result<_>>()?;
            keys::set_stops(&mut metadata, &ids);
        }
        match check_template(&metadata) {
            Err(error) if before.as_ref() != metadata.value(keys::CHAT_TEMPLATE) => {
                // Other runtimes have other dialects, so one that merely fails here may be right.
                if let Err(error) = check_syntax(metadata.require(keys::CHAT_TEMPLATE)?) {
                    bail!("with this change {error}; correct the template");
                }
                progress.warn(&format!("with this change {error}"));
            }
            checked => checked.iter().flatten().for_each(|warning| progress.warn(warning)),
        }
        Ok(metadata)
    }

    /// Refuses keys that break what was sound before.
    fn check_result(&self, metadata: &Metadata) -> Result<()> {
        let mut edited = Container::open(&self.file)?;
        edited.metadata = metadata.clone();
        let faults = gate::check_structure(&self.file, edited);
        if let Some(fault) = faults.first()
            && gate::check_structure(&self.file, Container::open(&self.file)?).is_empty()
        {
            bail!(
                "{}: this change would break it ({fault}), so nothing was written; correct the value",
                self.file.display()
            );
        }
        Ok(())
    }
}

/// A Jinja file, or a JSON file that has a `chat_template`.
fn read_template(path: &Path) -> Result<String> {
    let template = if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        file::read_json(path)?["chat_template"].as_str().unwrap_or_default().to_owned()
    } else {
        file::read_text(path)?
    };
    ensure!(!template.trim().is_empty(), "{}: holds no chat template; name a Jinja file", path.display());
    Ok(template)
}

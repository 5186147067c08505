//! The hashes by which the hub names a file's contents.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use denforge_formats::{Error, Result};
use denforge_runtime::Progress;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// SHA-256 for a large file, or the SHA-1 that Git gives a small one.
#[derive(Clone, PartialEq)]
pub struct Hash(String);

impl Hash {
    /// From an ETag, or the name of a blob. Other servers have tags that are no hashes.
    pub fn parse(tag: &str) -> Option<Self> {
        let hex = tag.trim_start_matches("W/").trim_matches('"');
        let is_hash = [40, 64].contains(&hex.len()) && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then(|| Self(hex.to_ascii_lowercase()))
    }

    pub fn hex(&self) -> &str {
        &self.0
    }

    /// Of the same kind as `like`, or else SHA-256.
    pub fn of_file(path: &Path, like: Option<&Self>, progress: &dyn Progress) -> Result<Self> {
        let failed = |error| Error::reading(path, &error);
        let mut file = File::open(path).map_err(failed)?;
        let mut context = Context::new(&SHA256);
        if like.is_some_and(|hash| hash.0.len() == 40) {
            context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            context.update(format!("blob {}\0", file.metadata().map_err(failed)?.len()).as_bytes());
        }
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = file.read(&mut buffer).map_err(failed)? {
            context.update(&buffer[..count]);
            progress.step(count as u64)?;
        }
        Ok(Self(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()))
    }
}

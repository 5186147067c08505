//! The list of finished tensors, with a line for each.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use denforge_formats::{Error, Result, file};
use serde::{Deserialize, Serialize};

use super::WorkFolder;

const RECEIPTS: &str = "receipts";
const LAYOUT: &str = "layout";
/// Starts the name of a folder with the same tensors under another header, or in other shards.
const OTHER_LAYOUT: &str = "layout-";

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub name: String,
    pub data_crc: u32,
    pub scales_crc: u32,
    /// The name of the file that holds it.
    pub file: String,
    pub data_offset: u64,
    pub scales_offset: u64,
}

pub struct Receipts<'a> {
    list: File,
    work: &'a WorkFolder<'a>,
}

impl<'a> Receipts<'a> {
    /// `layout` is a hash of where the tensors go. Files of another layout move to a folder of their own.
    pub fn open(work: &'a WorkFolder, layout: &str) -> Result<Self> {
        let failed = |error| Error::writing(&work.folder, &error);
        if let Some(older) = work.files.recall::<String>(LAYOUT).filter(|older| older != layout) {
            let aside = work.path(&format!("{OTHER_LAYOUT}{:08x}", crc32fast::hash(older.as_bytes())));
            fs::create_dir_all(&aside).map_err(failed)?;
            let is_moved = |name: &String| name == RECEIPTS || name.starts_with("output");
            for name in file::names_in(&work.folder).into_iter().filter(is_moved) {
                fs::rename(work.path(&name), aside.join(name)).map_err(failed)?;
            }
        }
        work.files.remember(LAYOUT, &layout)?;
        let list = File::options().append(true).create(true).open(work.path(RECEIPTS)).map_err(failed)?;
        Ok(Self { list, work })
    }

    /// Lines that are cut off or damaged are passed over.
    pub fn read(folder: &Path) -> Vec<Receipt> {
        let list = fs::read(folder.join(RECEIPTS)).unwrap_or_default();
        list.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect()
    }

    pub fn other_layouts(&self) -> Vec<PathBuf> {
        let names = file::names_in(&self.work.folder).into_iter();
        names.filter(|name| name.starts_with(OTHER_LAYOUT)).map(|name| self.work.path(&name)).collect()
    }

    pub fn add(&mut self, receipt: &Receipt) -> Result<()> {
        // It starts a line of its own even if the one before was cut off.
        let line = format!("\n{}", serde_json::json!(receipt));
        self.list.write_all(line.as_bytes()).map_err(|error| Error::writing(&self.work.folder, &error))?;
        self.work.keep_tensors()
    }
}

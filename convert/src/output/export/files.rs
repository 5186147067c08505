//! Lays named tensors out in safetensors files, before any of their values is known.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use denforge_formats::positioned::{crc_at, write_at};
use denforge_formats::safetensors::{CHECKSUM_PREFIX, SINGLE_FILE};
use denforge_formats::{Metadata, file};
use serde_json::{Value, json};

/// Texts for the header of the first file.
pub type Notes = BTreeMap<String, String>;

/// The notes of the export in this folder.
pub fn keys_in(folder: &Path) -> Option<Metadata> {
    let first = file::names_in(folder).into_iter().find(|name| name.ends_with(".safetensors"))?;
    let bytes = file::map(&folder.join(first)).ok()?;
    let (length, rest) = bytes.split_first_chunk()?;
    let header: Value = serde_json::from_slice(rest.get(..u64::from_le_bytes(*length) as usize)?).ok()?;
    let mut keys = Metadata::default();
    for (key, value) in header["__metadata__"].as_object()? {
        keys.set(key, value.as_str()?);
    }
    Some(keys)
}

/// One tensor of a file.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    pub value_bytes: usize,
}

impl Entry {
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.value_bytes) as u64
    }
}

struct Shard {
    /// Each with its bytes within the data.
    entries: Vec<(Entry, Range<u64>)>,
    notes: Notes,
    data_start: u64,
}

impl Shard {
    fn new(mut all: Vec<Entry>, notes: Notes) -> Self {
        // Wider types go first, which keeps every tensor aligned.
        all.sort_by_key(|entry| std::cmp::Reverse(entry.value_bytes));
        let mut end = 0;
        let place = |entry: Entry| {
            let start = end;
            end += entry.bytes();
            (entry, start..end)
        };
        let shard = Self { entries: all.into_iter().map(place).collect(), notes, data_start: 0 };
        Self { data_start: shard.header(&vec![0; shard.entries.len()]).len() as u64, ..shard }
    }

    fn data_bytes(&self) -> u64 {
        self.entries.last().map_or(0, |(_, span)| span.end)
    }

    /// Its length does not depend on the checksums.
    fn header(&self, crcs: &[u32]) -> Vec<u8> {
        let mut listed = json!({ "__metadata__": self.notes });
        listed["__metadata__"]["format"] = json!("pt");
        for ((Entry { name, dtype, shape, .. }, span), crc) in self.entries.iter().zip(crcs) {
            listed[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [span.start, span.end] });
            listed["__metadata__"][format!("{CHECKSUM_PREFIX}{name}")] = json!(format!("{crc:08x}"));
        }
        let mut text = listed.to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        [&(text.len() as u64).to_le_bytes()[..], &text].concat()
    }
}

pub struct Files {
    shards: Vec<Shard>,
    /// Each tensor's file, and its first byte there.
    starts: HashMap<String, (usize, u64)>,
}

impl Files {
    /// A name may be given several times. A file exceeds `most_bytes` only if one tensor does.
    pub fn new(entries: Vec<Entry>, mut notes: Notes, most_bytes: u64) -> Self {
        /// A bound on a tensor's lines in a header, apart from its name.
        const HEADER_BYTES: u64 = 200;
        let mut starts = HashMap::new();
        let mut lists = vec![Vec::new()];
        let mut filled = json!(notes).to_string().len() as u64;
        for entry in entries.into_iter().filter(|entry| starts.insert(entry.name.clone(), (0, 0)).is_none()) {
            let bytes = entry.bytes() + HEADER_BYTES + 2 * entry.name.len() as u64;
            if lists.last().is_some_and(|list| !list.is_empty()) && filled + bytes > most_bytes {
                lists.push(Vec::new());
                filled = 0;
            }
            filled += bytes;
            let last = lists.len() - 1;
            lists[last].push(entry);
        }
        let shards: Vec<Shard> =
            lists.into_iter().map(|list| Shard::new(list, std::mem::take(&mut notes))).collect();
        for (index, shard) in shards.iter().enumerate() {
            for (entry, span) in &shard.entries {
                starts.insert(entry.name.clone(), (index, shard.data_start + span.start));
            }
        }
        Self { shards, starts }
    }

    pub fn bytes(&self) -> Vec<u64> {
        self.shards.iter().map(|shard| shard.data_start + shard.data_bytes()).collect()
    }

    pub fn names(&self) -> Vec<String> {
        match self.shards.len() {
            1 => vec![SINGLE_FILE.to_owned()],
            count => {
                (1..=count).map(|number| format!("model-{number:05}-of-{count:05}.safetensors")).collect()
            }
        }
    }

    /// `None` for a single file.
    pub fn index(&self) -> Option<String> {
        let names = self.names();
        let map: BTreeMap<_, _> = self.starts.iter().map(|(name, &(file, _))| (name, &names[file])).collect();
        let total: u64 = self.shards.iter().map(Shard::data_bytes).sum();
        (names.len() > 1)
            .then(|| format!("{:#}\n", json!({ "metadata": { "total_size": total }, "weight_map": map })))
    }

    /// `offset` counts from the tensor's start.
    pub fn write(&self, files: &[File], name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (file, start) = self.starts[name];
        write_at(&files[file], bytes, start + offset)
    }

    pub fn crc(&self, files: &[File], name: &str, span: Range<u64>) -> io::Result<u32> {
        let (file, start) = self.starts[name];
        crc_at(&files[file], start + span.start, span.end - span.start)
    }

    pub fn write_headers(&self, files: &[File]) -> io::Result<()> {
        for (shard, file) in self.shards.iter().zip(files) {
            let crcs = shard.entries.iter().map(|(entry, _)| self.crc(files, &entry.name, 0..entry.bytes()));
            write_at(file, &shard.header(&crcs.collect::<io::Result<Vec<_>>>()?), 0)?;
            // A stopped job may have left a longer file.
            file.set_len(shard.data_start + shard.data_bytes())?;
        }
        Ok(())
    }
}

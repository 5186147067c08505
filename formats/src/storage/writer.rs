//! Writes either container: sizes are fixed up front, tensors arrive in any order, the header goes last.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use rayon::prelude::*;

use crate::entry::Entry;
use crate::integrity::{Checksum, crc_of, describe_non_finite, is_finite, join_crcs, pieces, scale_bytes};
use crate::positioned::{crc_at, write_at};
use crate::{
    ContainerKind, Context, Error, Metadata, Result, Tensor, TensorInfo, bail, den, ensure, gguf, invalid,
    shards,
};

/// Where a tensor's bytes and its scales start, in which of an output's files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub file: usize,
    pub data: u64,
    pub scales: u64,
}

struct Shard {
    entries: Range<usize>,
    data_start: u64,
    data_length: u64,
}

pub struct Writer {
    kind: ContainerKind,
    /// A `.den` with no extension, in which only tiles hold tensor scales.
    bare: bool,
    pub(crate) metadata: Metadata,
    pub(crate) entries: Vec<Entry>,
    by_name: HashMap<String, usize>,
    shards: Vec<Shard>,
}

impl Writer {
    /// Lays the file out without touching the disk.
    pub fn new(
        kind: ContainerKind,
        metadata: Metadata,
        tensors: impl IntoIterator<Item = TensorInfo>,
    ) -> Result<Self> {
        Self::laid_out(kind, false, metadata, tensors)
    }

    pub(crate) fn bare_den(metadata: Metadata, tensors: Vec<TensorInfo>) -> Result<Self> {
        Self::laid_out(ContainerKind::Den, true, metadata, tensors)
    }

    fn laid_out(
        kind: ContainerKind,
        bare: bool,
        metadata: Metadata,
        tensors: impl IntoIterator<Item = TensorInfo>,
    ) -> Result<Self> {
        let alignment = match kind {
            ContainerKind::Gguf => gguf::alignment(&metadata)?,
            ContainerKind::Den => den::TENSOR_ALIGNMENT,
        };
        let entry = |info: TensorInfo| {
            let info = TensorInfo { encoding: kind.stores_as(info.encoding), ..info };
            let length = info.byte_len().within(&info.name)? as u64;
            let scales_offset = length.next_multiple_of(alignment);
            let scales_length = if bare { 0 } else { 4 * info.scale_count() as u64 };
            Ok(Entry {
                offset: 0,
                length,
                scales_offset,
                checksum: Checksum::default(),
                room: scales_offset + scales_length.next_multiple_of(alignment),
                shard: 0,
                rows: 0,
                crcs: BTreeMap::new(),
                scales: vec![1.0; info.scale_count()],
                info,
            })
        };
        let entries: Vec<Entry> = tensors.into_iter().map(entry).collect::<Result<_>>()?;
        let by_name = entries.iter().map(|entry| entry.info.name.clone()).zip(0..).collect();
        Self { kind, bare, metadata, entries, by_name, shards: Vec::new() }.cut_before(&[])
    }

    /// Starts a new shard at each of these entries.
    fn cut_before(mut self, cuts: &[usize]) -> Result<Self> {
        ensure!(cuts.len() < shards::MAX_SHARDS, "GGUF takes at most {} shards", shards::MAX_SHARDS);
        let bounds = [&[0], cuts, &[self.entries.len()]].concat();
        self.shards.clear();
        for (shard, bounds) in bounds.windows(2).enumerate() {
            let mut end = 0;
            for entry in &mut self.entries[bounds[0]..bounds[1]] {
                entry.scales_offset = entry.scales_offset - entry.offset + end;
                entry.offset = end;
                entry.shard = shard;
                end += entry.room;
            }
            self.shards.push(Shard { entries: bounds[0]..bounds[1], data_start: 0, data_length: end });
        }
        for shard in 0..self.shards.len() {
            self.shards[shard].data_start = self.header(shard)?.len() as u64;
        }
        Ok(self)
    }

    /// Cuts a GGUF into files of at most `bytes`. A tensor that is larger has a file to itself.
    pub fn split(self, bytes: u64) -> Result<Self> {
        // Enough for a shard's keys, and for the lines of a tensor and its scale.
        const LISTING_BYTES: u64 = 256;
        if self.bytes() <= bytes {
            return Ok(self);
        }
        let overhead = LISTING_BYTES + gguf::alignment(&self.metadata)?;
        let mut cuts = Vec::new();
        let mut used = self.shards[0].data_start + overhead;
        for (index, entry) in self.entries.iter().enumerate() {
            // Where the first tensor does not fit beside the keys, they have a file to themselves.
            if used + LISTING_BYTES + entry.room > bytes {
                cuts.push(index);
                used = overhead;
            }
            used += LISTING_BYTES + entry.room;
        }
        self.cut_before(&cuts)
    }

    /// Cuts a GGUF where [another](crate::Container::shard_starts) is cut.
    pub fn split_at(self, names: &[String]) -> Result<Self> {
        let cuts: Vec<usize> = names.iter().filter_map(|name| self.by_name.get(name).copied()).collect();
        self.cut_before(&cuts)
    }

    /// What it was [made](Self::new) from.
    pub fn contents(&self) -> (ContainerKind, &Metadata, Vec<TensorInfo>) {
        (self.kind, &self.metadata, self.entries.iter().map(|entry| entry.info.clone()).collect())
    }

    /// The size of each finished file.
    pub fn file_bytes(&self) -> Vec<u64> {
        self.shards.iter().map(|shard| shard.data_start + shard.data_length).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.file_bytes().iter().sum()
    }

    fn header(&self, index: usize) -> Result<Vec<u8>> {
        let shard = &self.shards[index];
        let count = self.shards.len();
        match self.kind {
            ContainerKind::Den => den::header(&self.metadata, &self.entries, shard.data_length, self.bare),
            ContainerKind::Gguf if count == 1 => gguf::header(&self.metadata, &self.entries, &self.entries),
            ContainerKind::Gguf => gguf::header(
                &shards::keys(&self.metadata, index, count, gguf::tensor_count(&self.entries)),
                if index == 0 { &self.entries } else { &[] },
                &self.entries[shard.entries.clone()],
            ),
        }
    }

    fn index_of(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().ok_or_else(|| invalid!("{name} is not in the plan"))
    }

    /// Stores the next rows of a planned tensor in `files`, which errors call `path`. Non-finite values are
    /// refused.
    pub fn put(&mut self, files: &[File], path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
        self.put_at(files, path, name, self.entries[self.index_of(name)?].rows, tensor)
    }

    /// As [`Self::put`], for rows that start at `first` and have not come before.
    pub(crate) fn put_at(
        &mut self,
        files: &[File],
        path: &Path,
        name: &str,
        first: usize,
        tensor: &Tensor,
    ) -> Result<()> {
        let index = self.index_of(name)?;
        let entry = &mut self.entries[index];
        let given = TensorInfo { encoding: self.kind.stores_as(tensor.encoding()), ..tensor.info(name) };
        let whole = TensorInfo { shape: entry.info.shape.clone(), ..given.clone() };
        let fits =
            given.columns() == whole.columns() && first.max(entry.rows) + tensor.rows() <= entry.all_rows();
        ensure!(fits && whole == entry.info, "{name} was planned as {:?} but is {given:?}", entry.info);

        let row_bytes = entry.length as usize / entry.all_rows();
        let data_start = self.shards[entry.shard].data_start;
        let file = &files[entry.shard];
        let start = data_start + entry.offset;
        let write = |bytes: &[u8], offset| {
            write_at(file, bytes, offset).map_err(|error| Error::writing(path, &error))
        };
        for (run_start, run) in tensor.runs() {
            let crcs = pieces(&run).map(|(row, rows)| {
                if !is_finite(run.encoding(), rows) {
                    let problem = describe_non_finite(tensor);
                    bail!("{name}: {problem}; the source is damaged, so get an intact copy");
                }
                let stored = run.arrange(rows, given.encoding, row_bytes);
                let row = first + run_start + row;
                let crc = crc_of(&stored);
                write(&stored, start + (row * row_bytes) as u64).map(|()| (row, crc))
            });
            entry.crcs.extend(crcs.collect::<Result<Vec<_>>>()?);
            if let Some(&scale) = run.scales().first() {
                let height = entry.all_rows() / entry.scales.len();
                entry.scales[(first + run_start) / height] = scale;
            }
            run.release();
        }
        entry.rows += tensor.rows();
        if entry.is_whole() {
            // Tiles cannot tell a scale of one from none.
            let is_lost = self.bare && entry.scales.iter().all(|&scale| scale == 1.0);
            let scales = if is_lost { Vec::new() } else { scale_bytes(&entry.scales) };
            if !self.bare {
                write(&scales, data_start + entry.scales_offset)?;
            }
            let data = join_crcs(std::mem::take(&mut entry.crcs).values());
            entry.checksum = Checksum { data, scales: crc32fast::hash(&scales) };
        }
        Ok(())
    }

    /// `None` until the whole tensor has been stored.
    pub fn receipt(&self, name: &str) -> Option<Checksum> {
        let entry = &self.entries[*self.by_name.get(name)?];
        entry.is_whole().then_some(entry.checksum)
    }

    /// Where a planned tensor goes.
    pub fn place(&self, name: &str) -> Option<Place> {
        let entry = &self.entries[*self.by_name.get(name)?];
        let start = self.shards[entry.shard].data_start;
        Some(Place { file: entry.shard, data: start + entry.offset, scales: start + entry.scales_offset })
    }

    /// Takes a tensor that an earlier run stored at `place` in `older`, under another header or other shards.
    /// Nothing happens unless the bytes there match the receipt.
    pub fn carry_over(&mut self, files: &[File], older: &Path, name: &str, place: Place, receipt: Checksum) {
        let Some(new_place) = self.place(name) else { return };
        let Some(entry) = self.by_name.get(name).map(|&index| &self.entries[index]) else { return };
        let scales_length = if self.bare { 0 } else { 4 * entry.scales.len() as u64 };
        let copy = || -> std::io::Result<()> {
            let mut from = File::open(older)?;
            let mut to = &files[new_place.file];
            for (old, new, length) in
                [(place.data, new_place.data, entry.length), (place.scales, new_place.scales, scales_length)]
            {
                from.seek(SeekFrom::Start(old))?;
                to.seek(SeekFrom::Start(new))?;
                std::io::copy(&mut (&from).take(length), &mut to)?;
            }
            Ok(())
        };
        if copy().is_ok() {
            self.recall(files, name, receipt);
        }
    }

    /// Takes a tensor as stored by an earlier run, if `files` still match its receipt.
    pub fn recall(&mut self, files: &[File], name: &str, receipt: Checksum) {
        let Ok(index) = self.index_of(name) else { return };
        let entry = &mut self.entries[index];
        let start = self.shards[entry.shard].data_start;
        let crc = |offset, length| crc_at(&files[entry.shard], start + offset, length).ok();
        if crc(entry.offset, entry.length) == Some(receipt.data)
            && (self.bare || crc(entry.scales_offset, 4 * entry.scales.len() as u64) == Some(receipt.scales))
        {
            entry.rows = entry.all_rows();
            entry.checksum = receipt;
        }
    }

    /// Writes the headers. Until then a file has no magic number, so nothing mistakes it for a model.
    pub fn finish(self, files: &[File], path: &Path) -> Result<()> {
        if let Some(entry) = self.entries.iter().find(|entry| !entry.is_whole()) {
            bail!("{} was planned but never written", entry.info.name);
        }
        for (index, (file, bytes)) in files.iter().zip(self.file_bytes()).enumerate().rev() {
            let header = self.header(index)?;
            let shard = &self.shards[index];
            // No receipt covers the padding, and an earlier run may have left anything there.
            let mut gaps = self.entries[shard.entries.clone()].iter().flat_map(|entry| {
                let scales_end =
                    entry.scales_offset + if self.bare { 0 } else { 4 * entry.scales.len() as u64 };
                [entry.offset + entry.length..entry.scales_offset, scales_end..entry.offset + entry.room]
            });
            let clear = |gap: Range<u64>| {
                write_at(file, &vec![0; (gap.end - gap.start) as usize], shard.data_start + gap.start)
            };
            file.set_len(bytes)
                .and_then(|()| gaps.try_for_each(clear))
                .and_then(|()| write_at(file, &header, 0))
                .map_err(|error| Error::writing(path, &error))?;
        }
        Ok(())
    }
}

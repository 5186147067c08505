//! Writes either container: sizes are fixed up front, tensors arrive in any order, the header goes last.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use rayon::prelude::*;

use crate::integrity::{Checksum, crc_of, describe_non_finite, is_finite, join_crcs, pieces, scale_bytes};
use crate::positioned::{crc_at, write_at};
use crate::{
    ContainerKind, Context, Encoding, Error, Metadata, Result, Tensor, TensorInfo, bail, den, ensure, fp4,
    gguf, invalid, shards,
};

/// A tensor's place in its file. Offsets count from the start of the data.
pub(crate) struct Entry {
    pub info: TensorInfo,
    pub offset: u64,
    pub length: u64,
    pub scales_offset: u64,
    pub checksum: Checksum,
    /// With its scales and padding.
    room: u64,
    shard: usize,
    /// What has arrived so far: how many rows, and each piece's CRC by its first row.
    rows: usize,
    crcs: BTreeMap<usize, crc32fast::Hasher>,
    scales: Vec<f32>,
}

impl Entry {
    fn all_rows(&self) -> usize {
        self.info.elements() / self.info.columns()
    }

    fn is_whole(&self) -> bool {
        self.rows == self.all_rows()
    }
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
                (entry.offset, entry.shard) = (end, shard);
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
        let (mut cuts, mut used) = (Vec::new(), self.shards[0].data_start + overhead);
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
        let (shard, count) = (&self.shards[index], self.shards.len());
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
        self.put_at(files, path, (name, self.entries[self.index_of(name)?].rows), tensor)
    }

    /// As [`Self::put`], for rows that start at `first` and have not come before.
    pub(crate) fn put_at(
        &mut self,
        files: &[File],
        path: &Path,
        (name, first): (&str, usize),
        tensor: &Tensor,
    ) -> Result<()> {
        let index = self.index_of(name)?;
        let entry = &mut self.entries[index];
        let given = TensorInfo { encoding: self.kind.stores_as(tensor.encoding()), ..tensor.info(name) };
        let whole = TensorInfo { shape: entry.info.shape.clone(), ..given.clone() };
        let fits =
            given.columns() == whole.columns() && first.max(entry.rows) + tensor.rows() <= entry.all_rows();
        ensure!(fits && whole == entry.info, "{name} was planned as {:?} but is {given:?}", entry.info);

        let (row_bytes, data_start) =
            (entry.length as usize / entry.all_rows(), self.shards[entry.shard].data_start);
        let (file, start) = (&files[entry.shard], data_start + entry.offset);
        let write = |bytes: &[u8], offset| {
            write_at(file, bytes, offset).map_err(|error| Error::writing(path, &error))
        };
        for (run_start, run) in tensor.runs() {
            let crcs = pieces(&run).map(|(row, rows)| {
                if !is_finite(run.encoding(), rows) {
                    bail!(
                        "{name}: {}; the source is damaged, so get an intact copy",
                        describe_non_finite(tensor)
                    );
                }
                let (stored, row) = (arrange(&run, rows, given.encoding, row_bytes), first + run_start + row);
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
        Some(&self.entries[*self.by_name.get(name)?])
            .filter(|entry| entry.is_whole())
            .map(|entry| entry.checksum)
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
            (entry.rows, entry.checksum) = (entry.all_rows(), receipt);
        }
    }

    /// Writes the headers. Until then a file has no magic number, so nothing mistakes it for a model.
    pub fn finish(self, files: &[File], path: &Path) -> Result<()> {
        if let Some(entry) = self.entries.iter().find(|entry| !entry.is_whole()) {
            bail!("{} was planned but never written", entry.info.name);
        }
        for (index, (file, bytes)) in files.iter().zip(self.file_bytes()).enumerate().rev() {
            let (header, shard) = (self.header(index)?, &self.shards[index]);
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

/// Rows of one matrix in the target's layout. Tiles are always rebuilt, so that they carry the tensor scale.
pub(crate) fn arrange<'a>(
    matrix: &Tensor,
    rows: &'a [u8],
    target: Encoding,
    row_bytes: usize,
) -> Cow<'a, [u8]> {
    let (Encoding::Nvfp4(from), Encoding::Nvfp4(to)) = (matrix.encoding(), target) else {
        return rows.into();
    };
    let sources = rows.chunks_exact(matrix.row_bytes());
    let mut out = vec![0; sources.len() * row_bytes];
    for (source, target) in sources.zip(out.chunks_exact_mut(row_bytes)) {
        fp4::relayout_row((source, from), (target, to), matrix.columns(), matrix.scale_of_row(0));
    }
    out.into()
}

//! Writes either container: sizes are fixed up front, tensors arrive in any order, the header goes last.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::path::Path;

use rayon::prelude::*;

use crate::integrity::{Checksum, crc_of, describe_non_finite, is_finite, pieces, scale_bytes};
use crate::{
    ContainerKind, Context, Encoding, Error, Metadata, Result, Tensor, TensorInfo, bail, den, ensure, fp4,
    gguf, invalid,
};

/// A tensor's place in the file. Offsets count from the start of the data.
pub(crate) struct Entry {
    pub info: TensorInfo,
    pub offset: u64,
    pub length: u64,
    pub scales_offset: u64,
    pub checksum: Checksum,
    /// What has arrived so far.
    rows: usize,
    crc: crc32fast::Hasher,
    scales: Vec<f32>,
}

pub struct Writer {
    kind: ContainerKind,
    /// A `.den` with no extension, in which only tiles hold tensor scales.
    bare: bool,
    pub(crate) metadata: Metadata,
    pub(crate) entries: Vec<Entry>,
    data_start: u64,
    data_length: u64,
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
        let (mut entries, mut end) = (Vec::new(), 0);
        let mut reserve = |length: u64| {
            let start = end;
            end += length.next_multiple_of(alignment);
            start
        };
        for info in tensors {
            let info = TensorInfo { encoding: kind.stores_as(info.encoding), ..info };
            let length = info.byte_len().within(&info.name)? as u64;
            let (offset, scales_offset) =
                (reserve(length), reserve(if bare { 0 } else { 4 * info.scale_count() as u64 }));
            entries.push(Entry {
                info,
                offset,
                length,
                scales_offset,
                checksum: Checksum::default(),
                rows: 0,
                crc: crc32fast::Hasher::new(),
                scales: Vec::new(),
            });
        }
        let mut writer = Self { kind, bare, metadata, entries, data_start: 0, data_length: end };
        writer.data_start = writer.header()?.len() as u64;
        Ok(writer)
    }

    /// The size of the finished file.
    pub fn bytes(&self) -> u64 {
        self.data_start + self.data_length
    }

    fn header(&self) -> Result<Vec<u8>> {
        match self.kind {
            ContainerKind::Gguf => gguf::header(&self.metadata, &self.entries),
            ContainerKind::Den => den::header(&self.metadata, &self.entries, self.data_length, self.bare),
        }
    }

    /// Stores a planned tensor, or the next of its matrices, in `file`, which errors call `path`.
    /// Non-finite values are refused.
    pub fn put(&mut self, file: &File, path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
        let entry = self.entries.iter_mut().find(|entry| entry.info.name == name);
        let entry = entry.ok_or_else(|| invalid!("{name} is not in the plan"))?;
        let given = TensorInfo { encoding: self.kind.stores_as(tensor.encoding()), ..tensor.info(name) };
        let all_rows = entry.info.elements() / entry.info.columns();
        let whole = TensorInfo { shape: entry.info.shape.clone(), ..given.clone() };
        let fits = entry.info.shape.ends_with(&given.shape) && entry.rows + tensor.rows() <= all_rows;
        ensure!(fits && whole == entry.info, "{name} was planned as {:?} but is {given:?}", entry.info);

        let row_bytes = entry.length as usize / all_rows;
        let start = self.data_start + entry.offset + (entry.rows * row_bytes) as u64;
        let write = |bytes: &[u8], offset| {
            write_at(file, bytes, offset).map_err(|error| Error::writing(path, &error))
        };
        let crcs = pieces(tensor).map(|(first_row, rows)| {
            if !is_finite(tensor.encoding(), rows) {
                bail!(
                    "{name}: {}; the source is damaged, so get an intact copy",
                    describe_non_finite(tensor)
                );
            }
            let stored = arrange(tensor, first_row, rows, given.encoding, row_bytes);
            let crc = crc_of(&stored);
            write(&stored, start + (first_row * row_bytes) as u64)?;
            Ok(crc)
        });
        crcs.collect::<Result<Vec<_>>>()?.iter().for_each(|crc| entry.crc.combine(crc));
        tensor.release();
        entry.rows += tensor.rows();
        entry.scales.extend(tensor.scales());
        // Tiles cannot tell a scale of one from none.
        let is_lost = self.bare && entry.scales.iter().all(|&scale| scale == 1.0);
        let scales = if is_lost { Vec::new() } else { scale_bytes(&entry.scales) };
        if !self.bare {
            write(&scales, self.data_start + entry.scales_offset)?;
        }
        entry.checksum = Checksum { data: entry.crc.clone().finalize(), scales: crc32fast::hash(&scales) };
        Ok(())
    }

    /// Writes the header. Until then the file has no magic number, so nothing mistakes it for a model.
    pub fn finish(self, file: &File, path: &Path) -> Result<()> {
        if let Some(entry) =
            self.entries.iter().find(|entry| entry.rows * entry.info.columns() < entry.info.elements())
        {
            bail!("{} was planned but never written", entry.info.name);
        }
        let header = self.header()?;
        file.set_len(self.bytes())
            .and_then(|()| write_at(file, &header, 0))
            .map_err(|error| Error::writing(path, &error))
    }
}

/// Rows in the target's layout. Tiles are always rebuilt, so that they carry the tensor scale.
fn arrange<'a>(
    tensor: &Tensor,
    first_row: usize,
    rows: &'a [u8],
    target: Encoding,
    row_bytes: usize,
) -> Cow<'a, [u8]> {
    let (Encoding::Nvfp4(from), Encoding::Nvfp4(to)) = (tensor.encoding(), target) else {
        return rows.into();
    };
    let sources = rows.chunks_exact(tensor.row_bytes());
    let mut out = vec![0; sources.len() * row_bytes];
    for (row, (source, target)) in (first_row..).zip(sources.zip(out.chunks_exact_mut(row_bytes))) {
        fp4::relayout_row((source, from), (target, to), tensor.columns(), tensor.scale_of_row(row));
    }
    out.into()
}

#[cfg(unix)]
fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
fn write_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let written = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        (bytes, offset) = (&bytes[written..], offset + written as u64);
    }
    Ok(())
}

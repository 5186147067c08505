//! The one interface to every kind of output: a GGUF or its shards, a `.den`, one with its companion, or a
//! checkpoint's folder.

use std::fs::File;
use std::path::{Path, PathBuf};

use denforge_formats::{Checksum, CompatWriter, Place, Result, Tensor, Writer, companion_path, shards};

/// An output whose sizes are fixed before any tensor is written. In each method, `files` are those of
/// [`Layout::prepare`], and `shown` is what errors call the output.
pub trait Layout {
    fn file_bytes(&self) -> Vec<u64>;

    fn bytes(&self) -> u64 {
        self.file_bytes().iter().sum()
    }

    /// What stands on disk for an output of this name. The first is the one to open.
    fn paths(&self, output: &Path) -> Vec<PathBuf>;

    /// The same with a suffix, as a rejected output has.
    fn paths_with_suffix(&self, output: &Path, suffix: &str) -> Vec<PathBuf> {
        self.paths(&with_suffix(output, suffix))
    }

    /// Makes whatever holds no tensor, and gives the files that do.
    fn prepare(&self, pending: &Path, _shown: &Path) -> Result<Vec<PathBuf>> {
        Ok(self.paths(pending))
    }

    /// Stores the next rows of a tensor.
    fn put(&mut self, files: &[File], shown: &Path, name: &str, rows: &Tensor) -> Result<()>;

    /// `None` until the whole tensor has been stored.
    fn checksum(&self, name: &str) -> Option<Checksum>;

    /// Where a tensor goes. An output that only one layout can hold need not say.
    fn place(&self, _name: &str) -> Option<Place> {
        None
    }

    /// Takes a tensor as stored by an earlier run, if `files` still match its checksum.
    fn recall(&mut self, files: &[File], name: &str, checksum: Checksum);

    /// The same for a tensor that lies at `place` in the file `older`.
    fn carry_over(&mut self, _files: &[File], _older: &Path, _name: &str, _place: Place, _sum: Checksum) {}

    /// Writes the headers, without which nothing takes the files for a model.
    fn finish(self: Box<Self>, files: &[File], shown: &Path) -> Result<()>;
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    // Going through the components drops a trailing slash.
    let mut name = path.components().collect::<PathBuf>().into_os_string();
    name.push(suffix);
    name.into()
}

/// Both writers have these methods under the same names.
macro_rules! by_writer {
    ($writer:ty) => {
        fn file_bytes(&self) -> Vec<u64> {
            <$writer>::file_bytes(self)
        }

        fn put(&mut self, files: &[File], shown: &Path, name: &str, rows: &Tensor) -> Result<()> {
            <$writer>::put(self, files, shown, name, rows)
        }

        fn checksum(&self, name: &str) -> Option<Checksum> {
            self.receipt(name)
        }

        fn place(&self, name: &str) -> Option<Place> {
            <$writer>::place(self, name)
        }

        fn recall(&mut self, files: &[File], name: &str, checksum: Checksum) {
            <$writer>::recall(self, files, name, checksum)
        }

        fn carry_over(&mut self, files: &[File], older: &Path, name: &str, place: Place, sum: Checksum) {
            <$writer>::carry_over(self, files, older, name, place, sum)
        }

        fn finish(self: Box<Self>, files: &[File], shown: &Path) -> Result<()> {
            <$writer>::finish(*self, files, shown)
        }
    };
}

impl Layout for Writer {
    by_writer!(Writer);

    fn paths(&self, output: &Path) -> Vec<PathBuf> {
        shards::paths(output, self.file_bytes().len())
    }

    fn paths_with_suffix(&self, output: &Path, suffix: &str) -> Vec<PathBuf> {
        self.paths(output).iter().map(|path| with_suffix(path, suffix)).collect()
    }
}

impl Layout for CompatWriter {
    by_writer!(CompatWriter);

    fn paths(&self, output: &Path) -> Vec<PathBuf> {
        vec![output.to_owned(), companion_path(output)]
    }
}

//! Opens a container, with its other shards or its companion.

use std::path::Path;

use bytes::Bytes;

use crate::shards::{COUNT, NUMBER, TENSORS, mark};
use crate::{Container, ContainerKind, Context, Result, bail, den, ensure, file, gguf, invalid};

const REMEDY: &str = "download or convert the file again";

impl Container {
    /// As [`Self::open`], but a differential file is left as it is stored.
    pub fn open_unresolved(path: &Path) -> Result<Self> {
        let mut container = Self::listed(path)?;
        if container.kind == ContainerKind::Gguf {
            container = join(path, container)?;
            gguf::complete(&mut container).within(path.display()).remedy(REMEDY)?;
        } else if container.is_bare {
            den::bare::merge_companion(path, &mut container)?;
        }
        Ok(container)
    }

    fn listed(path: &Path) -> Result<Self> {
        let bytes = file::map(path)?;
        let listed = Self::list(&bytes).within(path.display())?;
        crate::mapping::release(&bytes);
        Ok(Self { files: vec![path.to_owned()], ..listed })
    }

    /// One file's bytes, with no other file.
    pub fn parse(bytes: impl Into<Bytes>) -> Result<Self> {
        let mut container = Self::list(&bytes.into())?;
        if container.kind == ContainerKind::Gguf {
            gguf::complete(&mut container).remedy(REMEDY)?;
        }
        Ok(container)
    }

    /// Recognises the container by content.
    fn list(bytes: &Bytes) -> Result<Self> {
        let parsed = match bytes.get(..4) {
            Some(magic) if magic == gguf::MAGIC => gguf::read(bytes),
            Some(magic) if magic == den::MAGIC => den::read(bytes),
            _ => bail!("is neither GGUF nor .den; for a Hugging Face checkpoint, name its folder"),
        };
        parsed.and_then(Self::refuse_overlaps).remedy(REMEDY)
    }

    fn refuse_overlaps(self) -> Result<Self> {
        let mut spans: Vec<_> =
            self.tensors.iter().map(|(name, tensor)| (tensor.data().as_ptr_range(), name)).collect();
        spans.sort_by_key(|(span, _)| span.start);
        if let Some(pair) = spans.windows(2).find(|pair| pair[0].0.end > pair[1].0.start) {
            bail!("the tensors {} and {} overlap", pair[0].1, pair[1].1);
        }
        Ok(self)
    }
}

/// What a shard's keys say of it.
#[derive(Clone, Copy, PartialEq)]
struct Split {
    index: usize,
    count: usize,
    /// In all the shards.
    tensors: usize,
}

fn split_of(shard: &Container) -> Result<Split> {
    let number = |key| shard.metadata.get::<u32>(key).map(|number| number.unwrap_or(0) as usize);
    Ok(Split { index: number(NUMBER)?, count: number(COUNT)?, tensors: number(TENSORS)? })
}

/// The whole model, from any one of its files.
fn join(path: &Path, opened: Container) -> Result<Container> {
    let split = split_of(&opened).within(path.display())?;
    let mut whole = if split.count > 1 { gather(path, split)? } else { opened };
    [NUMBER, COUNT, TENSORS].into_iter().for_each(|key| drop(whole.metadata.remove(key)));
    Ok(whole)
}

fn gather(path: &Path, Split { index, count, tensors }: Split) -> Result<Container> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let own = mark(index, count);
    let (before, after) = name.rsplit_once(&own).ok_or_else(|| {
        let path = path.display();
        let number = index + 1;
        invalid!("{path}: is shard {number} of {count}, and its name does not say so; end it in {own}.gguf")
    })?;
    let open = |index| {
        let path = path.with_file_name(format!("{before}{}{after}", mark(index, count)));
        let shown = path.display();
        let number = index + 1;
        ensure!(
            file::is_present(&path),
            "{shown}: shard {number} of {count} is missing; put all the shards in one folder"
        );
        let shard = Container::listed(&path)?;
        ensure!(
            shard.kind == ContainerKind::Gguf
                && split_of(&shard).within(&shown)? == Split { index, count, tensors },
            "{shown}: is not shard {number} of this model; download or convert the shards again"
        );
        Ok::<_, crate::Error>(shard)
    };
    let mut whole = open(0)?;
    for shard in (1..count).map(open) {
        let shard = shard?;
        whole.shard_starts.extend(shard.tensors.keys().find(|name| !name.ends_with(".scale")).cloned());
        for (name, tensor) in shard.tensors {
            whole.insert(name, Ok(tensor)).within(path.display()).remedy("download the shards again")?;
        }
        whole.bytes += shard.bytes;
        whole.files.extend(shard.files);
    }
    ensure!(
        whole.tensors.len() == tensors,
        "{}: its shards hold {} tensors, not {tensors}; download or convert them again",
        path.display(),
        whole.tensors.len()
    );
    Ok(whole)
}

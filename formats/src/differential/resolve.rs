//! Opens a differential file as the whole model that it stands for.

use std::collections::HashSet;
use std::path::Path;

use super::{
    CHECKSUMS_KEY, KEYS_KEY, MAX_DEPTH, PARENT_HASH_KEY, PARENT_KEY, TENSORS_KEY, VERSION, VERSION_KEY,
    checksum, is_differential, is_parent, patch_names, tile_bytes,
};
use crate::{Container, ContainerKind, Context, Encoding, Result, Tensor, bail, ensure, file, invalid};

impl Container {
    /// Opens the whole model: with its other shards, its companion or its parent.
    pub fn open(path: &Path) -> Result<Self> {
        open(path, 0)
    }
}

/// `depth` counts the files that have led here.
fn open(path: &Path, depth: usize) -> Result<Container> {
    let stored = Container::open_unresolved(path)?;
    if !is_differential(&stored) {
        return Ok(stored);
    }
    let whole = || {
        if let Some(fault) = stored.header_faults.first() {
            bail!("{fault}; download the file again");
        }
        let version: u32 = stored.metadata.require(VERSION_KEY)?;
        ensure!(version == VERSION, "is a differential of version {version}, not {VERSION}; update denforge");
        ensure!(depth < MAX_DEPTH, "has a chain of over {MAX_DEPTH} parents; flatten one with convert");
        resolve(&stored, &find_parent(path, &stored, depth)?).remedy("download the file again")
    };
    whole().within(path.display())
}

/// The file of the recorded name in the same folder, or a whole one there that was renamed.
fn find_parent(path: &Path, child: &Container, depth: usize) -> Result<Container> {
    let name: &str = child.metadata.require(PARENT_KEY)?;
    let hash: &str = child.metadata.require(PARENT_HASH_KEY)?;
    ensure!(
        Path::new(name).file_name().is_some_and(|plain| plain == name),
        "its parent {name} is not a file in the same folder; download it again"
    );
    let named = path.with_file_name(name);
    let problem = match file::is_present(&named).then(|| open(&named, depth + 1)) {
        Some(Ok(parent)) if is_parent(&parent, child) => return Ok(parent),
        Some(Ok(_)) => format!("{} is not the parent that it was made from", named.display()),
        Some(Err(error)) => return Err(error),
        None => format!("its parent {} is missing", named.display()),
    };
    let siblings =
        path.with_file_name(".").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let was_renamed = |file: &Container| !is_differential(file) && file.is_sealed() && is_parent(file, child);
    siblings
        .filter(|path| ContainerKind::for_output(path).is_ok())
        .find_map(|path| Container::open_unresolved(&path).ok().filter(was_renamed))
        .ok_or_else(|| invalid!("{problem}; put the file with the hash {hash} beside it"))
}

/// Lays a stored differential over its parent. A tensor with changed tiles is copied into memory.
pub fn resolve(child: &Container, parent: &Container) -> Result<Container> {
    let mut whole = Container {
        bytes: child.bytes + parent.bytes,
        files: [&child.files[..], &parent.files].concat(),
        depth: parent.depth + 1,
        ..Container::empty(ContainerKind::Den, &Default::default())
    };
    for key in distinct(child.metadata.require(KEYS_KEY)?)? {
        let value = child.metadata.value(key).or(parent.metadata.value(key));
        let value = value.ok_or_else(|| invalid!("neither it nor its parent has {key}"))?;
        whole.metadata.set(key, value.clone());
    }
    let mut crcs = child.metadata.require::<Vec<u32>>(CHECKSUMS_KEY)?.into_iter();
    for name in distinct(child.metadata.require(TENSORS_KEY)?)? {
        let holder = if child.tensors.contains_key(name) { child } else { parent };
        let base =
            holder.tensors.get(name).ok_or_else(|| invalid!("neither it nor its parent has {name}"))?;
        let mut tensor = base.clone();
        let mut sum = checksum(holder, name, base);
        if let [Some(tiles), Some(data)] = patch_names(name).map(|part| child.tensors.get(&part)) {
            sum.data = crcs.next().ok_or_else(|| invalid!("{name} has no checksum"))?;
            tensor = patched(base, tiles, data).within(name)?;
        }
        whole.checksums.insert(name.to_owned(), sum);
        whole.insert(name.to_owned(), Ok(tensor))?;
    }
    Ok(whole)
}

fn distinct(names: Vec<&str>) -> Result<Vec<&str>> {
    ensure!(names.iter().collect::<HashSet<_>>().len() == names.len(), "it lists a name twice");
    Ok(names)
}

fn patched(base: &Tensor, tiles: &Tensor, data: &Tensor) -> Result<Tensor> {
    let damaged = || invalid!("its changed tiles do not fit the parent's tensor");
    let mut bytes = base.data().to_vec();
    let mut rest = data.data();
    let size = tile_bytes(base.encoding());
    for &number in tiles.data().as_chunks().0 {
        let number = usize::try_from(u64::from_le_bytes(number)).map_err(|_| damaged())?;
        let tile = bytes.chunks_mut(size).nth(number).ok_or_else(damaged)?;
        tile.copy_from_slice(rest.split_off(..tile.len()).ok_or_else(damaged)?);
    }
    if tiles.encoding() != Encoding::I64 || !rest.is_empty() {
        return Err(damaged());
    }
    base.release();
    Tensor::new(base.encoding(), base.shape().to_vec(), bytes)?.with_scales(base.scales().to_vec())
}

//! Tells the tile layouts apart. They share a magic number and a version, so only their bytes can.

use crate::fp4::{TILE_BYTES, TILE_NORM_AT, TILE_S_TAG, TILE_TAG_AT};
use crate::{Layout, Result, bail};

const TABLE_NORM_AT: usize = 144;
const HADAMARD_MARK: u8 = 8;

/// The layout of the tensor whose first tile is at `offset`.
pub fn layout_at(file: &[u8], offset: u64) -> Result<Layout> {
    let rest = usize::try_from(offset).ok().and_then(|offset| file.get(offset..));
    let Some(tile) = rest.and_then(|rest| rest.get(..TILE_BYTES)) else {
        bail!("the file is cut short: it has {} bytes and this tensor starts at {offset}", file.len());
    };
    let is_set = |at: usize| tile[at..at + 4] != [0; 4];
    let refused = match tile[TILE_TAG_AT] {
        _ if tile[TILE_TAG_AT + 1] == HADAMARD_MARK => "Hadamard-domain tiles".to_owned(),
        _ if is_set(TABLE_NORM_AT) && !is_set(TILE_NORM_AT) => {
            "table-index tiles (norm at byte 144)".to_owned()
        }
        // Upstream's loader reads a zero tag as layout S.
        TILE_S_TAG | 0 => return Ok(Layout::TilesS),
        0x80 | 0x90 => return Ok(Layout::TilesN),
        tag => {
            const KINDS: [&str; 4] = ["unknown", "sparse", "parent-scale", "FP8"];
            let kind = KINDS.get(usize::from(tag & 0xF)).unwrap_or(&KINDS[0]);
            let scales = if tag >> 6 == 1 { " with UE8M0 scales" } else { "" };
            format!("{kind} tiles{scales} (tag {tag:#04x})")
        }
    };
    bail!("it is stored as {refused}, and only layouts S and N can be read")
}

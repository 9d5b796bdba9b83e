//! How a cell holds strings. A scalar is just its bytes. In an array, each follows its length, a `u64`.

use super::Cell;

pub const PREFIX: usize = size_of::<u64>();

/// The strings of a cell, in row-major order.
pub fn items(cell: Cell<'_>) -> impl Iterator<Item = &[u8]> {
    let (mut rest, scalar) = (cell.bytes, cell.shape.is_empty());
    (0..cell.shape.iter().product()).map_while(move |_: usize| {
        if scalar {
            return Some(rest);
        }
        let (length, after) = rest.split_first_chunk::<PREFIX>()?;
        let (item, after) = after.split_at_checked(usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
        rest = after;
        Some(item)
    })
}

/// Appends an item of an array.
pub fn append(item: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(item.len() as u64).to_le_bytes());
    out.extend_from_slice(item);
}

/// Writes an item of an array at the start of `out`, and returns the rest.
pub fn write<'a>(item: &[u8], out: &'a mut [u8]) -> &'a mut [u8] {
    let (slot, rest) = out.split_at_mut(PREFIX + item.len());
    slot[..PREFIX].copy_from_slice(&(item.len() as u64).to_le_bytes());
    slot[PREFIX..].copy_from_slice(item);
    rest
}

//! Writes a column, cell after cell.

use super::buffer::ALIGNMENT;
use super::{Buffer, Cell, Column, DType, Extents};
use crate::Result;

/// Small cells share buffers of this size, so keeping one cell pins no more than that.
pub(super) const SHARED_BUFFER: usize = 16 << 10;
/// An outsized first cell must not make us reserve a multiple of it without bound.
const LARGEST_GUESS: usize = 2 << 30;

/// What a column is being written for.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// To be stacked or stored: end to end, so that stacking need not copy again.
    Packed,
    /// To be given away cell by cell: aligned, and each large one in a buffer of its own.
    Apart,
}

pub struct Writer {
    dtype: DType,
    extents: Extents,
    expected: usize,
    alignment: usize,
    /// Each with the number of cells in it.
    buffers: Vec<(Buffer, usize)>,
    used: usize,
    bytes: usize,
}

impl Writer {
    /// `expected` is how many cells will probably come.
    pub fn new(dtype: DType, rank: usize, expected: usize, placement: Placement) -> Self {
        // Scalars and strings are copied on delivery, so where they lie does not matter.
        let apart = placement == Placement::Apart && rank > 0 && !dtype.is_string();
        let alignment = if apart { ALIGNMENT } else { 1 };
        Self { dtype, extents: Extents::new(rank), expected, alignment, buffers: vec![], used: 0, bytes: 0 }
    }

    /// Moves to where a cell of `size` bytes fits, and returns the room from there on.
    #[inline]
    fn make_room(&mut self, size: usize) -> Result<usize> {
        self.used = (self.used + self.alignment - 1) & !(self.alignment - 1);
        match self.buffers.last() {
            Some((buffer, _)) if size <= buffer.size() && self.used <= buffer.size() - size => {
                Ok(buffer.size() - self.used)
            }
            _ => self.add_buffer(size),
        }
    }

    #[cold]
    fn add_buffer(&mut self, size: usize) -> Result<usize> {
        let (written, padded) = (self.extents.len(), size.saturating_add(self.alignment - 1));
        let to_come = self.expected.checked_sub(written + 1).unwrap_or(written);
        let typical = self.bytes.saturating_add(padded) / (written + 1);
        let guess = typical.saturating_mul(to_come).min(LARGEST_GUESS).saturating_add(padded);
        let capacity = match self.alignment {
            1 => guess,
            _ if size > SHARED_BUFFER / 2 => size,
            _ => guess.min(SHARED_BUFFER),
        };
        self.buffers.push((Buffer::new(capacity)?, 0));
        self.used = 0;
        Ok(capacity)
    }

    #[inline]
    fn advance(&mut self, cells: usize, bytes: usize) -> &mut [u8] {
        let (buffer, count) = self.buffers.last_mut().expect("room has been made");
        *count += cells;
        self.bytes += bytes;
        self.used += bytes;
        &mut buffer[self.used - bytes..self.used]
    }

    /// Adds a cell, and returns its bytes, all of which the caller must set.
    #[inline]
    pub fn push(&mut self, shape: &[usize], size: usize) -> Result<&mut [u8]> {
        self.make_room(size)?;
        self.extents.push(shape, size);
        Ok(self.advance(1, size))
    }

    #[inline]
    pub fn push_cell(&mut self, cell: Cell) -> Result<()> {
        self.push(cell.shape, cell.bytes.len())?.copy_from_slice(cell.bytes);
        Ok(())
    }

    /// Adds between one and `wanted` cells like all before them. Returns how many, the distance
    /// between their starts, and their bytes.
    pub fn push_alike(
        &mut self,
        shape: &[usize],
        size: usize,
        wanted: usize,
    ) -> Result<(usize, usize, &mut [u8])> {
        let (room, step) = (self.make_room(size)?, size.next_multiple_of(self.alignment));
        let count = (room - size).checked_div(step).map_or(wanted, |more| wanted.min(more + 1));
        assert!(self.extents.is_empty() || self.extents.common_size() == Some(size));
        self.extents = Extents::even(shape, size, self.extents.len() + count);
        Ok((count, step, self.advance(count, (count - 1) * step + size)))
    }

    pub fn finish(self) -> Column {
        Column::written(self.dtype, self.extents, self.buffers, self.alignment)
    }
}

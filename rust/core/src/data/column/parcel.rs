//! Giving cells away, to a receiver that may keep and change them.

use std::sync::Arc;

use super::{Addresses, Cell, Column, Extents, Keep};
use crate::Result;
use crate::data::{Buffer, DType, Placement, Writer};

/// A column whose cells nobody else can see, to be given out one after another.
pub struct Parcel {
    dtype: DType,
    extents: Extents,
    addresses: Addresses,
    /// The buffers that are still to come, the next one last.
    buffers: Vec<Arc<Buffer>>,
    current: Option<Arc<Buffer>>,
    row: usize,
}

/// A cell that is now the receiver's.
pub struct Gift<'a> {
    pub shape: &'a [usize],
    pub address: *mut u8,
    /// Present if this is the first cell in that buffer. Holding it keeps this cell alive, and those
    /// that follow until another buffer comes.
    pub buffer: Option<Arc<Buffer>>,
}

impl Column {
    /// The same cells in memory of their own, copied only if need be.
    pub fn into_deliverable(self) -> Result<Self> {
        if self.is_deliverable() {
            return Ok(self);
        }
        self.copied(Placement::Apart)
    }

    pub fn copied(&self, placement: Placement) -> Result<Self> {
        let mut writer = Writer::new(self.dtype, self.rank(), self.len(), placement);
        if self.is_empty() {
        } else if let Some(size) = self.extents.common_size() {
            let shape = self.extents.shape(0);
            let mut done = 0;
            while done < self.len() {
                let (count, step, out) = writer.push_alike(shape, size, self.len() - done)?;
                self.copy_spaced(done..done + count, out, step);
                done += count;
            }
        } else {
            for row in 0..self.len() {
                writer.push_cell(self.cell_in_sequence(row))?;
            }
        }
        Ok(writer.finish())
    }

    pub fn into_parcel(self) -> Result<Parcel> {
        let Self { dtype, extents, addresses, keep } = self.into_deliverable()?;
        let Keep::Written(mut buffers) = keep else { unreachable!("a deliverable column is written") };
        buffers.reverse();
        Ok(Parcel { dtype, extents, addresses, buffers, current: None, row: 0 })
    }
}

impl Parcel {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn rank(&self) -> usize {
        self.extents.rank()
    }

    /// Gives away the next cell.
    #[inline]
    pub fn give(&mut self) -> Gift<'_> {
        let row = self.row;
        assert!(row < self.extents.len());
        self.row += 1;
        let (address, size) = (self.addresses.of(row), self.extents.size(row));
        let holds = |b: &Arc<Buffer>| b.address() <= address && address + size <= b.address() + b.size();
        let mut buffer = None;
        while !self.current.as_ref().is_some_and(holds) {
            self.current = Some(self.buffers.pop().expect("cells fill their buffers in order"));
            buffer.clone_from(&self.current);
        }
        Gift { shape: self.extents.shape(row), address: address as *mut u8, buffer }
    }

    /// Passes over the next cell and shows it, for a receiver that makes its own copy.
    #[inline]
    pub fn show(&mut self) -> Cell<'_> {
        let (row, address) = (self.row, self.give().address);
        // SAFETY: the cell is in `current`, which stays for as long as `self` is borrowed.
        let bytes = unsafe { std::slice::from_raw_parts(address, self.extents.size(row)) };
        Cell { shape: self.extents.shape(row), bytes }
    }
}

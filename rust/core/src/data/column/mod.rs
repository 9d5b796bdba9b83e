//! One leaf of a run of rows. A column says where its cells are; choosing rows never moves their bytes.
//!
//! Every cell lies inside memory that the column's `keep` holds alive. The constructors in this folder
//! check that, and the unsafe reads rely on it.
#![allow(unsafe_code)]

mod copy;
mod extents;
mod parcel;
mod spans;

use std::ops::Range;
use std::slice;
use std::sync::Arc;

pub use extents::Extents;
pub use parcel::{Gift, Parcel};
pub use spans::Spans;

use super::buffer::ALIGNMENT;
use super::{Buffer, DType, Owner, Shape};

/// One row's value. Strings are laid out as `strings` describes.
#[derive(Clone, Copy)]
pub struct Cell<'a> {
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl Cell<'_> {
    /// The value of a scalar of an integer dtype.
    pub fn integer(&self, dtype: DType) -> i128 {
        let negative = dtype.class() == super::Class::Int && self.bytes.last().is_some_and(|top| *top >= 128);
        let mut wide = [if negative { 0xFF } else { 0 }; 16];
        wide[..self.bytes.len()].copy_from_slice(self.bytes);
        i128::from_le_bytes(wide)
    }
}

/// Cell `row` is at `base + stride * (slots[row] or row)`.
#[derive(Clone)]
struct Addresses {
    base: usize,
    stride: usize,
    /// A list that the columns of one source share, and where this column starts in it.
    slots: Option<(Arc<Vec<u64>>, usize)>,
}

impl Addresses {
    fn listed(addresses: Vec<u64>) -> Self {
        Self { base: 0, stride: 1, slots: Some((Arc::new(addresses), 0)) }
    }

    #[inline]
    fn of(&self, row: usize) -> usize {
        let slot = self.slots.as_ref().map_or(row, |(slots, first)| slots[first + row] as usize);
        self.base + self.stride * slot
    }
}

enum Keep {
    Borrowed(Arc<[Owner]>),
    /// The cells are disjoint, and fill these buffers in order.
    Written(Vec<Arc<Buffer>>),
}

pub struct Column {
    dtype: DType,
    extents: Extents,
    addresses: Addresses,
    keep: Keep,
}

impl Column {
    /// `len` cells of one shape, end to end in `owner`.
    pub fn view(owner: Owner, dtype: DType, shape: &[usize], len: usize) -> Self {
        let size = shape.iter().product::<usize>() * dtype.size();
        let bytes = owner.bytes();
        assert!(!dtype.is_string() && size.checked_mul(len).is_some_and(|total| total <= bytes.len()));
        let addresses = Addresses { base: bytes.as_ptr() as usize, stride: size, slots: None };
        let extents = Extents::even(shape, size, len);
        Self { dtype, extents, addresses, keep: Keep::Borrowed(Arc::new([owner])) }
    }

    /// Cells that follow each other through `buffers`, each at a multiple of `alignment`.
    /// With each buffer comes the number of cells in it.
    pub(super) fn written(
        dtype: DType,
        extents: Extents,
        buffers: Vec<(Buffer, usize)>,
        alignment: usize,
    ) -> Self {
        assert_eq!(buffers.iter().map(|(_, cells)| cells).sum::<usize>(), extents.len());
        let addresses = match (&buffers[..], extents.common_size()) {
            ([(buffer, cells)], Some(size)) if *cells > 0 => {
                let stride = size.next_multiple_of(alignment);
                assert!(stride * (cells - 1) + size <= buffer.size());
                Addresses { base: buffer.address(), stride, slots: None }
            }
            _ => {
                let mut addresses = Vec::with_capacity(extents.len());
                for (buffer, cells) in &buffers {
                    let mut end = 0usize;
                    for _ in 0..*cells {
                        let start = end.next_multiple_of(alignment);
                        end = start + extents.size(addresses.len());
                        addresses.push((buffer.address() + start) as u64);
                    }
                    assert!(end <= buffer.size());
                }
                Addresses::listed(addresses)
            }
        };
        let keep = Keep::Written(buffers.into_iter().map(|(buffer, _)| Arc::new(buffer)).collect());
        Self { dtype, extents, addresses, keep }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn len(&self) -> usize {
        self.extents.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn extents(&self) -> &Extents {
        &self.extents
    }

    pub fn rank(&self) -> usize {
        self.extents.rank()
    }

    #[inline(always)]
    pub fn cell(&self, row: usize) -> Cell<'_> {
        assert!(row < self.len());
        // SAFETY: the row exists, so its bytes are in memory that `keep` holds.
        let bytes =
            unsafe { slice::from_raw_parts(self.addresses.of(row) as *const u8, self.extents.size(row)) };
        Cell { shape: self.extents.shape(row), bytes }
    }

    /// The bytes of all the cells, if they lie end to end.
    pub fn contiguous(&self) -> Option<&[u8]> {
        let size = self.extents.common_size()?;
        let adjacent = self.len() == 1 || (self.addresses.slots.is_none() && self.addresses.stride == size);
        // SAFETY: the cells are adjacent, in one piece of memory that `keep` holds.
        (adjacent && !self.is_empty())
            .then(|| unsafe { slice::from_raw_parts(self.addresses.of(0) as *const u8, size * self.len()) })
    }

    fn owners(&self) -> Arc<[Owner]> {
        match &self.keep {
            Keep::Borrowed(owners) => owners.clone(),
            Keep::Written(buffers) => buffers.iter().map(|buffer| buffer.clone() as Owner).collect(),
        }
    }

    fn borrowed(&self, extents: Extents, addresses: Addresses) -> Self {
        Self { dtype: self.dtype, extents, addresses, keep: Keep::Borrowed(self.owners()) }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.len());
        let mut addresses = self.addresses.clone();
        match &mut addresses.slots {
            Some((_, first)) => *first += rows.start,
            None => addresses.base += rows.start * addresses.stride,
        }
        self.borrowed(self.extents.slice(rows), addresses)
    }

    /// These rows of each of `columns`, which are equally long.
    pub fn pick(columns: &[Self], rows: Vec<u64>) -> Vec<Self> {
        let (rows, end) = (Arc::new(rows), columns.iter().map(Self::len).min().unwrap_or(usize::MAX) as u64);
        assert!(rows.iter().fold(true, |inside, &row| inside & (row < end)));
        let pick = |column: &Self| {
            let slots = match &column.addresses.slots {
                None => rows.clone(),
                Some((slots, first)) => {
                    Arc::new(rows.iter().map(|&row| slots[first + row as usize]).collect())
                }
            };
            let addresses = Addresses { slots: Some((slots, 0)), ..column.addresses };
            column.borrowed(column.extents.pick(&rows), addresses)
        };
        columns.iter().map(pick).collect()
    }

    /// For each (part, row) in `picks`, that row of that part. The parts agree in dtype and rank.
    pub fn assemble(parts: &[&Self], picks: &[(u32, u32)]) -> Self {
        let address = |&(part, row): &(u32, u32)| {
            let (part, row) = (parts[part as usize], row as usize);
            assert!(row < part.len());
            part.addresses.of(row) as u64
        };
        let addresses = Addresses::listed(picks.iter().map(address).collect());
        let extents = Extents::assemble(&parts.iter().map(|part| &part.extents).collect::<Vec<_>>(), picks);
        Self { dtype: parts[0].dtype, extents, addresses, keep: Self::all_owners(parts.iter().copied()) }
    }

    /// The parts end to end. Unshared parts give an unshared whole.
    pub fn concat(parts: Vec<Self>) -> Self {
        let addresses =
            parts.iter().flat_map(|part| (0..part.len()).map(|row| part.addresses.of(row) as u64));
        let (dtype, addresses) = (parts[0].dtype, Addresses::listed(addresses.collect()));
        let extents = Extents::concat(&parts.iter().map(|part| &part.extents).collect::<Vec<_>>());
        if parts.iter().any(Self::is_shared) {
            return Self { dtype, extents, addresses, keep: Self::all_owners(parts.iter()) };
        }
        let buffers = parts.into_iter().flat_map(|part| match part.keep {
            Keep::Written(buffers) => buffers,
            Keep::Borrowed(_) => unreachable!("it is not shared"),
        });
        Self { dtype, extents, addresses, keep: Keep::Written(buffers.collect()) }
    }

    fn all_owners<'a>(parts: impl Iterator<Item = &'a Self>) -> Keep {
        let mut owners: Vec<Owner> = parts.flat_map(|part| part.owners().to_vec()).collect();
        owners.sort_unstable_by_key(|owner| Arc::as_ptr(owner).addr());
        owners.dedup_by(|a, b| Arc::ptr_eq(a, b));
        Keep::Borrowed(owners.into())
    }

    pub fn is_written(&self) -> bool {
        matches!(self.keep, Keep::Written(_))
    }

    /// Whether anybody can see these cells but the column's holder.
    fn is_shared(&self) -> bool {
        let alone =
            matches!(&self.keep, Keep::Written(buffers) if buffers.iter().all(|b| Arc::strong_count(b) == 1));
        // The reads of a thread that has just let go must come before our holder's writes.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        !alone
    }

    /// Whether the cells can be given away as they are: unshared, aligned, and pinning little else.
    pub fn is_deliverable(&self) -> bool {
        let Keep::Written(buffers) = &self.keep else { return false };
        let apart = || {
            let mut alone = self.len() == buffers.len();
            alone |= buffers.iter().all(|buffer| buffer.size() <= super::writer::SHARED_BUFFER);
            (alone || self.is_mostly_alone(buffers))
                && (0..self.len()).all(|row| self.addresses.of(row).is_multiple_of(ALIGNMENT))
        };
        !self.is_shared() && (self.rank() == 0 || self.dtype.is_string() || apart())
    }

    /// Whether each large buffer holds a single cell.
    fn is_mostly_alone(&self, buffers: &[Arc<Buffer>]) -> bool {
        let large = |size: usize| size > super::writer::SHARED_BUFFER;
        buffers.iter().filter(|buffer| large(buffer.size())).count()
            == (0..self.len()).filter(|&row| large(self.extents.size(row))).count()
    }

    /// Turns into one cell with a new first dimension, if its cells are unshared and end to end.
    pub fn try_stack_in_place(&mut self) -> bool {
        let Some(size) =
            self.contiguous().map(<[u8]>::len).filter(|_| !self.is_shared() && !self.dtype.is_string())
        else {
            return false;
        };
        let mut shape = Shape::from_slice(self.extents.shape(0));
        shape.insert(0, self.len());
        self.addresses = Addresses { base: self.addresses.of(0), stride: size, slots: None };
        self.extents = Extents::even(&shape, size, 1);
        true
    }

    /// Parts of cells as cells of their own: for each piece, its row, offset and extent.
    pub fn pieces(&self, starts: &[(usize, usize)], extents: Extents) -> Self {
        assert_eq!(starts.len(), extents.len());
        let address = |(piece, &(row, offset)): (usize, &(usize, usize))| {
            assert!(row < self.len() && offset + extents.size(piece) <= self.extents.size(row));
            (self.addresses.of(row) + offset) as u64
        };
        let addresses = Addresses::listed(starts.iter().enumerate().map(address).collect());
        self.borrowed(extents, addresses)
    }
}

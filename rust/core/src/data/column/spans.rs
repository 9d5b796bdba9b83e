//! Records scattered over borrowed memory, and the columns inside them.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::{Addresses, Column, Extents, Keep};
use crate::data::{DType, Owner};
use crate::os::prefetch;

pub struct Spans {
    starts: Arc<Vec<u64>>,
    sizes: Vec<usize>,
    owners: Vec<Owner>,
}

impl Spans {
    /// `len` empty spans.
    pub fn new(len: usize) -> Self {
        let nowhere = std::ptr::dangling::<u8>() as u64;
        Self { starts: Arc::new(vec![nowhere; len]), sizes: vec![0; len], owners: Vec::new() }
    }

    /// Points each numbered span at a range of `owner`.
    pub fn place(&mut self, owner: Owner, ranges: impl Iterator<Item = (usize, Range<usize>)>) {
        self.owners.push(owner);
        let (bytes, starts) = (self.owners[self.owners.len() - 1].bytes(), Arc::make_mut(&mut self.starts));
        for (span, range) in ranges {
            let record = &bytes[range];
            (starts[span], self.sizes[span]) = (record.as_ptr() as u64, record.len());
        }
    }

    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// A span's bytes, for a caller that goes on to the following spans.
    #[inline]
    pub fn get(&self, span: usize) -> &[u8] {
        if let Some(&later) = self.starts.get(span + 16) {
            prefetch(later as usize);
        }
        // SAFETY: the span is empty, or a checked range of one of `owners`.
        unsafe { slice::from_raw_parts(self.starts[span] as *const u8, self.sizes[span]) }
    }

    /// One column per (dtype, shape), with the cells end to end from the start of each span.
    pub fn fixed_columns<'a>(self, leaves: impl Iterator<Item = (DType, &'a [usize])>) -> Vec<Column> {
        let shortest = self.sizes.iter().copied().min().unwrap_or(usize::MAX);
        let (owners, mut offset): (Arc<[Owner]>, usize) = (self.owners.into(), 0);
        let column = |(dtype, shape): (DType, &[usize])| {
            let size = shape.iter().product::<usize>() * dtype.size();
            let addresses = Addresses { base: offset, stride: 1, slots: Some((self.starts.clone(), 0)) };
            offset += size;
            assert!(offset <= shortest);
            let extents = Extents::even(shape, size, self.sizes.len());
            Column { dtype, extents, addresses, keep: Keep::Borrowed(owners.clone()) }
        };
        leaves.map(column).collect()
    }

    /// One column per entry, with a cell in each span at the offset given for it.
    pub fn columns(self, leaves: Vec<(DType, Vec<u64>, Extents)>) -> Vec<Column> {
        let owners: Arc<[Owner]> = self.owners.into();
        let column = |(dtype, mut offsets, extents): (DType, Vec<u64>, Extents)| {
            assert!(offsets.len() == self.sizes.len() && extents.len() == offsets.len());
            for (span, offset) in offsets.iter_mut().enumerate() {
                assert!(*offset as usize + extents.size(span) <= self.sizes[span]);
                *offset += self.starts[span];
            }
            Column {
                dtype,
                extents,
                addresses: Addresses::listed(offsets),
                keep: Keep::Borrowed(owners.clone()),
            }
        };
        leaves.into_iter().map(column).collect()
    }
}

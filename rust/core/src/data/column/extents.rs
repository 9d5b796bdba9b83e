//! The shapes and byte sizes of a column's cells, stored once for as long as they are all alike.

use std::ops::Range;

use crate::data::Shape;

#[derive(Clone)]
pub struct Extents {
    len: usize,
    rank: usize,
    /// One size and shape if the cells are alike, otherwise one of each per cell.
    sizes: Shape,
    dims: Shape,
}

impl Extents {
    pub fn new(rank: usize) -> Self {
        Self { len: 0, rank, sizes: Shape::new(), dims: Shape::new() }
    }

    pub fn even(shape: &[usize], size: usize, len: usize) -> Self {
        Self { len, rank: shape.len(), sizes: Shape::from_slice(&[size]), dims: Shape::from_slice(shape) }
    }

    /// From a size and `rank` dimensions per cell.
    pub fn listed(rank: usize, sizes: Vec<usize>, dims: Vec<usize>) -> Self {
        assert_eq!(dims.len(), sizes.len() * rank);
        let repeats = |values: &[usize], period| values.iter().zip(&values[period..]).all(|(a, b)| a == b);
        match sizes.first() {
            Some(&size) if repeats(&sizes, 1) && repeats(&dims, rank) => {
                Self::even(&dims[..rank], size, sizes.len())
            }
            _ => Self { len: sizes.len(), rank, sizes: sizes.into(), dims: dims.into() },
        }
    }

    #[inline]
    pub fn push(&mut self, shape: &[usize], size: usize) {
        assert_eq!(shape.len(), self.rank);
        if self.is_even() {
            if self.sizes[0] == size && self.dims.iter().zip(shape).all(|(a, b)| a == b) {
                self.len += 1;
                return;
            }
            self.sizes = self.sizes.repeat(self.len).into();
            self.dims = self.dims.repeat(self.len).into();
        }
        self.sizes.push(size);
        self.dims.extend(shape.iter().copied());
        self.len += 1;
    }

    #[inline]
    fn is_even(&self) -> bool {
        self.sizes.len() == 1
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The size of every cell, if they are alike in size and shape.
    #[inline]
    pub fn common_size(&self) -> Option<usize> {
        self.is_even().then(|| self.sizes[0])
    }

    #[inline]
    pub fn size(&self, row: usize) -> usize {
        self.sizes[if self.is_even() { 0 } else { row }]
    }

    #[inline]
    pub fn shape(&self, row: usize) -> &[usize] {
        &self.dims[if self.is_even() { 0 } else { row * self.rank }..][..self.rank]
    }

    pub fn total_size(&self, rows: Range<usize>) -> usize {
        self.common_size().map_or_else(|| self.sizes[rows.clone()].iter().sum(), |size| size * rows.len())
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        if self.is_even() {
            return Self { len: rows.len(), ..self.clone() };
        }
        let dims = &self.dims[rows.start * self.rank..rows.end * self.rank];
        Self::listed(self.rank, self.sizes[rows].to_vec(), dims.to_vec())
    }

    pub(super) fn pick(&self, rows: &[u64]) -> Self {
        Self::collect(&[self], rows.len(), rows.iter().map(|&row| (self, row as usize)))
    }

    pub(super) fn assemble(parts: &[&Self], picks: &[(u32, u32)]) -> Self {
        Self::collect(
            parts,
            picks.len(),
            picks.iter().map(|&(part, row)| (parts[part as usize], row as usize)),
        )
    }

    pub(super) fn concat(parts: &[&Self]) -> Self {
        let cells = parts.iter().flat_map(|part| (0..part.len).map(move |row| (*part, row)));
        Self::collect(parts, parts.iter().map(|part| part.len).sum(), cells)
    }

    /// The extents of `len` cells, each from one of `parts`.
    fn collect<'a>(parts: &[&Self], len: usize, cells: impl Iterator<Item = (&'a Self, usize)>) -> Self {
        let (first, rank) = (parts[0], parts[0].rank);
        if parts.iter().all(|part| part.is_even() && part.sizes == first.sizes && part.dims == first.dims) {
            return Self { len, ..first.clone() };
        }
        let (mut sizes, mut dims) = (Vec::with_capacity(len), Vec::with_capacity(len * rank));
        for (extents, row) in cells {
            sizes.push(extents.size(row));
            dims.extend(extents.shape(row).iter().copied());
        }
        Self::listed(rank, sizes, dims)
    }
}

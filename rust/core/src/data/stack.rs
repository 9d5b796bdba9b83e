//! Stacking groups of rows into single rows, padded if need be, and taking them apart again.

use std::ops::Range;

use super::{Cell, Column, Extents, Faults, Nest, Placement, Rows, Shape, Writer, show_shape, strings};
use crate::exec::{self, Pool};
use crate::{Error, Result};

/// The most that is copied between two looks for Ctrl-C.
const UNINTERRUPTED: usize = 64 << 20;

/// How one leaf is padded.
#[derive(Clone, Default)]
pub struct Padding {
    /// The length of each dimension, or `None` for the longest in the batch. Empty means all `None`.
    pub shape: Vec<Option<usize>>,
    /// One value of the leaf's dtype. Empty means zero, or the empty string.
    pub value: Vec<u8>,
}

pub struct Stacker<'a> {
    /// One per leaf; without it, shapes must be equal.
    pub padding: Option<&'a [Padding]>,
    /// A batch of this many bytes is copied on several threads.
    pub parallel_from: usize,
    pub placement: Placement,
    pub pool: &'a Pool,
    pub stage: &'a str,
    /// Which element of the input each row is, for messages.
    pub position_of: &'a dyn Fn(usize) -> u64,
}

impl Stacker<'_> {
    /// One row for each group of `sizes` consecutive rows. A group with an error in it is that error.
    pub fn stack(&self, rows: Rows, sizes: impl ExactSizeIterator<Item = usize>) -> Result<Rows> {
        let (mut faults, mut groups, mut start) = (Faults::new(), Vec::with_capacity(sizes.len()), 0);
        let alike = |column: &Column| column.rank() == 0 || column.extents().common_size().is_some();
        let unchecked =
            rows.faults().is_empty() && self.padding.is_none() && rows.columns().iter().all(alike);
        for (number, size) in sizes.enumerate() {
            let group = start..start + size;
            start += size;
            match if unchecked { Ok(group) } else { self.check(&rows, group) } {
                Ok(group) => groups.push(group),
                Err(error) => faults.push((number, error)),
            }
        }
        let Some(nest) = rows.nest().cloned().filter(|_| !groups.is_empty()) else {
            return Ok(Rows::default().with_faults(faults));
        };
        let stack = |(leaf, column): (usize, Column)| match self.padding {
            Some(padding) if column.rank() > 0 => self.pad_column(&column, &groups, &padding[leaf]),
            _ => self.stack_column(column, &groups),
        };
        let columns = rows.into_columns().into_iter().enumerate().map(stack).collect::<Result<_>>()?;
        Ok(Rows::new(groups.len(), nest, columns).with_faults(faults))
    }

    /// Where the group is in the columns, if it can be stacked.
    fn check(&self, rows: &Rows, group: Range<usize>) -> Result<Range<usize>> {
        let later = &rows.faults()[rows.faults().partition_point(|(row, _)| *row < group.start)..];
        let inside = later.iter().take_while(|(row, _)| *row < group.end);
        if let Some((_, error)) = inside.min_by_key(|(_, error)| error.is_skippable()) {
            return Err(error.clone());
        }
        let first = rows.locate(group.start).map_err(Error::clone)?;
        let cells = first..first + group.len();
        let position = |cell: usize| (self.position_of)(group.start + cell - first);
        let name = |leaf| rows.nest().map(|nest| nest.name_leaf(leaf)).unwrap_or_default();
        for (leaf, column) in rows.columns().iter().enumerate() {
            let shape = |cell| column.extents().shape(cell);
            let refusal = match self.padding.map(|padding| &padding[leaf].shape) {
                None => cells.clone().find(|&cell| shape(cell).iter().ne(shape(first))).map(|cell| {
                    let reason = format!(
                        "but element {} in the same batch has {}. Give them one shape before batch(), or use \
                         padded_batch().",
                        position(first),
                        show_shape(shape(first))
                    );
                    (cell, reason)
                }),
                Some(limits) if limits.iter().all(Option::is_none) => None,
                Some(limits) => {
                    let exceeds =
                        |(n, limit): (&usize, &Option<usize>)| limit.is_some_and(|limit| *n > limit);
                    cells.clone().find(|&cell| shape(cell).iter().zip(limits).any(exceeds)).map(|cell| {
                        let limits = show_shape(limits);
                        (cell, format!("which does not fit in {limits}. Cut it, or raise padded_shapes."))
                    })
                }
            };
            if let Some((cell, reason)) = refusal {
                let error = error!(Data, "{} has shape {}, {reason}", name(leaf), show_shape(shape(cell)));
                return Err(error.at_element(self.stage, position(cell)));
            }
        }
        Ok(cells)
    }

    fn stack_column(&self, mut column: Column, groups: &[Range<usize>]) -> Result<Column> {
        if groups.len() == 1 && groups[0].len() == column.len() && column.try_stack_in_place() {
            return Ok(column);
        }
        let extents = column.extents();
        let mut writer = Writer::new(column.dtype(), column.rank() + 1, groups.len(), self.placement);
        let mut shape = Shape::from_elem(0, column.rank() + 1);
        for group in groups {
            shape[0] = group.len();
            shape[1..].iter_mut().zip(extents.shape(group.start)).for_each(|(dim, from)| *dim = *from);
            let size = extents.total_size(group.clone());
            if column.dtype().is_string() && column.rank() == 0 {
                let out = writer.push(&shape, size + strings::PREFIX * group.len())?;
                group.clone().fold(out, |out, row| strings::write(column.cell_in_sequence(row).bytes, out));
            } else if size >= self.parallel_from.min(UNINTERRUPTED) {
                self.copy_in_parts(&column, group.clone(), writer.push(&shape, size)?)?;
            } else {
                column.copy_to(group.clone(), writer.push(&shape, size)?);
            }
        }
        Ok(writer.finish())
    }

    fn copy_in_parts(&self, column: &Column, rows: Range<usize>, mut out: &mut [u8]) -> Result<()> {
        let threads = if self.parallel_from == usize::MAX { 1 } else { self.pool.size() };
        let step = rows.len().div_ceil(4 * threads * out.len().div_ceil(UNINTERRUPTED).max(1));
        let mut parts = rows
            .clone()
            .step_by(step)
            .map(|start| {
                let part = start..rows.end.min(start + step);
                (
                    out.split_off_mut(..column.extents().total_size(part.clone())).expect("the sizes add up"),
                    part,
                )
            })
            .peekable();
        while parts.peek().is_some() {
            exec::check()?;
            let round = parts.by_ref().take(if threads == 1 { 1 } else { 4 * threads }).collect();
            self.pool.share(round, |(slot, part)| column.copy_to(part, slot));
        }
        Ok(())
    }

    fn pad_column(&self, column: &Column, groups: &[Range<usize>], padding: &Padding) -> Result<Column> {
        let (dtype, extents) = (column.dtype(), column.extents());
        let mut writer = Writer::new(dtype, column.rank() + 1, groups.len(), self.placement);
        for group in groups {
            let longest = |axis: usize| group.clone().map(|row| extents.shape(row)[axis]).max().unwrap_or(0);
            let dim = |axis| padding.shape.get(axis).copied().flatten().unwrap_or_else(|| longest(axis));
            let shape: Shape = std::iter::once(group.len()).chain((0..column.rank()).map(dim)).collect();
            let size = shape.iter().fold(dtype.size().max(1), |size, &dim| size.saturating_mul(dim));
            if dtype.is_string() {
                let (mut bytes, least) = (Vec::new(), size.saturating_mul(strings::PREFIX));
                bytes.try_reserve(least).map_err(|_| Error::out_of_memory(least))?;
                for cell in group.clone().map(|row| column.cell(row)) {
                    pad_strings(
                        &mut strings::items(cell),
                        Some(cell.shape),
                        &shape[1..],
                        &padding.value,
                        &mut bytes,
                    );
                }
                writer.push_cell(Cell { shape: &shape, bytes: &bytes })?;
            } else {
                let out = writer.push(&shape, size)?;
                let slots = group.clone().zip(out.chunks_exact_mut((size / group.len()).max(1)));
                let pad = |(row, slot)| {
                    pad_numbers(column.cell_in_sequence(row), &shape[1..], &padding.value, slot)
                };
                if size >= self.parallel_from {
                    self.pool.share(slots.collect(), pad)
                } else {
                    slots.for_each(pad)
                }
            }
        }
        Ok(writer.finish())
    }
}

#[inline]
fn pad_numbers(cell: Cell, padded: &[usize], value: &[u8], out: &mut [u8]) {
    let filled = if cell.bytes.is_empty() || padded.len() == 1 || cell.shape[1..] == padded[1..] {
        out[..cell.bytes.len()].copy_from_slice(cell.bytes);
        cell.bytes.len()
    } else {
        let step = out.len() / padded[0];
        for (bytes, slot) in cell.bytes.chunks(cell.bytes.len() / cell.shape[0]).zip(out.chunks_mut(step)) {
            pad_numbers(Cell { shape: &cell.shape[1..], bytes }, &padded[1..], value, slot);
        }
        step * cell.shape[0]
    };
    fill(&mut out[filled..], value);
}

/// Repeats `value` over `out`; an empty one stands for zero.
#[inline]
pub fn fill(out: &mut [u8], value: &[u8]) {
    fn repeat<const N: usize>(out: &mut [u8], value: &[u8]) {
        out.as_chunks_mut::<N>().0.fill(value.try_into().expect("the size was matched"));
    }
    match value.len() {
        0 | 1 => out.fill(value.first().copied().unwrap_or(0)),
        2 => repeat::<2>(out, value),
        4 => repeat::<4>(out, value),
        8 => repeat::<8>(out, value),
        size => out.chunks_exact_mut(size).for_each(|slot| slot.copy_from_slice(value)),
    }
}

/// `shape` is `None` in a region that is all padding.
fn pad_strings<'a>(
    items: &mut impl Iterator<Item = &'a [u8]>,
    shape: Option<&[usize]>,
    padded: &[usize],
    value: &'a [u8],
    out: &mut Vec<u8>,
) {
    let Some((&length, inner)) = padded.split_first() else {
        return strings::append(shape.and_then(|_| items.next()).unwrap_or(value), out);
    };
    for index in 0..length {
        pad_strings(
            items,
            shape.filter(|shape| index < shape[0]).map(|shape| &shape[1..]),
            inner,
            value,
            out,
        );
    }
}

/// How many rows `row` would be unstacked into.
pub fn leading_length(nest: &Nest, columns: &[Column], row: usize) -> Result<usize> {
    let length = |leaf: usize| match columns[leaf].extents().shape(row).first() {
        Some(&length) => Ok(length),
        None => Err(error!(Data, "{} is a scalar, so it cannot be sliced.", nest.name_leaf(leaf))),
    };
    if columns.is_empty() {
        fail!(Data, "the element has no array to slice.");
    }
    for leaf in 1..columns.len() {
        if length(leaf)? != length(0)? {
            let (a, b) = (nest.name_leaf(0), nest.name_leaf(leaf));
            fail!(
                Data,
                "{a} has {} rows, but {b} has {}. They must be equally long.",
                length(0)?,
                length(leaf)?
            );
        }
    }
    length(0)
}

/// The slices along the first dimension of each of `rows`, as cells of their own. Nothing is copied.
pub fn unstack(column: &Column, rows: impl Iterator<Item = usize>) -> Column {
    let (mut starts, mut extents) = (Vec::new(), Extents::new(column.rank() - 1));
    for row in rows {
        let cell = column.cell(row);
        let (count, inner) = (cell.shape[0], &cell.shape[1..]);
        let (mut items, values, mut offset) = (strings::items(cell), inner.iter().product(), 0);
        let is_string = column.dtype().is_string();
        let prefix = if is_string && inner.is_empty() { strings::PREFIX } else { 0 };
        for _ in 0..count {
            let size = match is_string {
                true => items.by_ref().take(values).map(|item| strings::PREFIX + item.len()).sum(),
                false => values * column.dtype().size(),
            };
            starts.push((row, offset + prefix));
            extents.push(inner, size - prefix);
            offset += size;
        }
    }
    column.pieces(&starts, extents)
}

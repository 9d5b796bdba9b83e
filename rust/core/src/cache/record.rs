//! A row as one record: for each leaf, its varying dimensions, its size if it holds strings, and its bytes.

use std::ops::Range;

use crate::data::{Column, Extents, Rows, Schema, Shape, Spans, Spec};

const WORD: usize = size_of::<u64>();

const TILE: usize = 32 << 10;

fn header_size(spec: &Spec) -> usize {
    WORD * (spec.shape.iter().filter(|dim| dim.is_none()).count() + usize::from(spec.dtype.is_string()))
}

/// The sizes of the records of rows that are all good.
pub struct Sizes<'a> {
    rows: &'a Rows,
    headers: usize,
    common: Option<usize>,
}

impl<'a> Sizes<'a> {
    pub fn of(schema: &Schema, rows: &'a Rows) -> Self {
        let headers = schema.leaves.iter().map(header_size).sum();
        let cells: Option<usize> = rows.columns().iter().map(|column| column.extents().common_size()).sum();
        Self { rows, headers, common: cells.map(|cells| cells + headers) }
    }

    pub fn common(&self) -> Option<usize> {
        self.common
    }

    pub fn get(&self, row: usize) -> usize {
        let cells = || self.rows.columns().iter().map(|column| column.extents().size(row)).sum::<usize>();
        self.common.unwrap_or_else(|| self.headers + cells())
    }

    /// The rows from `start` on that just reach `bytes`, or else all the rest; and their size.
    pub fn reaching(&self, start: usize, bytes: usize) -> (Range<usize>, usize) {
        let (mut end, mut total) = (start, 0);
        if let Some(size) = self.common {
            end = self.rows.len().min(start + bytes.div_ceil(size.max(1)).max(1));
            total = (end - start) * size;
        }
        while end < self.rows.len() && self.common.is_none() && (total < bytes || end == start) {
            total += self.get(end);
            end += 1;
        }
        (start..end, total)
    }
}

/// Writes a leaf's header at the start of `out`.
fn write_header(spec: &Spec, column: &Column, row: usize, out: &mut [u8]) {
    let varying = spec.shape.iter().zip(column.extents().shape(row)).filter(|(known, _)| known.is_none());
    let size = spec.dtype.is_string().then(|| column.extents().size(row));
    for (word, slot) in varying.map(|(_, dim)| *dim).chain(size).zip(out.as_chunks_mut::<WORD>().0) {
        *slot = (word as u64).to_le_bytes();
    }
}

/// Fills `out` with the records of some rows that `schema` admits.
pub fn encode(schema: &Schema, sizes: &Sizes, rows: Range<usize>, out: &mut [u8]) {
    let (leaves, mut at) = (schema.leaves.iter().zip(sizes.rows.columns()), 0);
    if let Some(step) = sizes.common.filter(|step| *step > 0) {
        // Column after column, over a tile that stays in the processor's cache.
        let tile = TILE.div_ceil(step);
        for (start, out) in rows.clone().step_by(tile).zip(out.chunks_mut(tile * step)) {
            leaves.clone().fold(0, |at, (spec, column)| {
                if header_size(spec) > 0 {
                    out.chunks_mut(step).for_each(|record| write_header(spec, column, 0, &mut record[at..]));
                }
                column.copy_spaced(
                    start..rows.end.min(start + tile),
                    &mut out[at + header_size(spec)..],
                    step,
                );
                at + header_size(spec) + column.extents().size(0)
            });
        }
        return;
    }
    for row in rows {
        for (spec, column) in leaves.clone() {
            write_header(spec, column, row, &mut out[at..]);
            let (start, bytes) = (at + header_size(spec), column.cell_in_sequence(row).bytes);
            at = start + bytes.len();
            out[start..at].copy_from_slice(bytes);
        }
    }
}

/// The rows in some records, which they borrow; `None` if a record does not fit the schema.
pub fn decode(schema: &Schema, spans: Spans) -> Option<Rows> {
    let len = spans.sizes().len();
    let fixed = |spec: &Spec| spec.fixed_shape().filter(|_| !spec.dtype.is_string());
    if let Some(shapes) = schema.leaves.iter().map(fixed).collect::<Option<Vec<Shape>>>() {
        let leaves = schema.leaves.iter().zip(&shapes).map(|(spec, shape)| (spec.dtype, &shape[..]));
        let sizes = leaves
            .clone()
            .map(|(dtype, shape)| shape.iter().try_fold(dtype.size(), |n, dim| n.checked_mul(*dim)));
        let size = sizes.into_iter().try_fold(0usize, |total, size| total.checked_add(size?))?;
        let fits = spans.sizes().iter().fold(true, |fits, found| fits & (*found == size));
        return fits.then(|| Rows::new(len, schema.nest.clone(), spans.fixed_columns(leaves)));
    }
    let (mut ends, mut leaves) = (vec![0usize; len], Vec::new());
    for spec in &schema.leaves {
        let (mut starts, mut sizes) = (Vec::with_capacity(len), Vec::with_capacity(len));
        let mut dims = Vec::with_capacity(len * spec.shape.len());
        for (span, end) in ends.iter_mut().enumerate() {
            let record = spans.get(span);
            let mut word = || {
                *end += WORD;
                Some(u64::from_le_bytes(*record.get(*end - WORD..)?.first_chunk()?) as usize)
            };
            let mut values = 1usize;
            for known in &spec.shape {
                let dim = known.or_else(&mut word)?;
                values = values.checked_mul(dim)?;
                dims.push(dim);
            }
            let size = match spec.dtype.is_string() {
                true => word().filter(|size| spec.shape.is_empty() || values <= size / WORD)?,
                false => values.checked_mul(spec.dtype.size())?,
            };
            starts.push(*end as u64);
            sizes.push(size);
            *end = end.checked_add(size).filter(|end| *end <= record.len())?;
        }
        leaves.push((spec.dtype, starts, Extents::listed(spec.shape.len(), sizes, dims)));
    }
    (ends == spans.sizes()).then(|| Rows::new(len, schema.nest.clone(), spans.columns(leaves)))
}

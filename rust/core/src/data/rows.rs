//! A run of elements, by column. An element that could not be made is an error in its place.

use std::ops::Range;
use std::sync::Arc;

use super::{Buffer, Column, DType, Key, Nest, Parcel, Placement, Schema, Spec, Writer};
use crate::{Error, Result};

/// The rows that are errors, in order.
pub type Faults = Vec<(usize, Error)>;

#[derive(Default)]
pub struct Rows {
    len: usize,
    /// May be absent if there is no good row.
    nest: Option<Arc<Nest>>,
    /// These hold only the good rows.
    columns: Vec<Column>,
    faults: Faults,
}

impl Rows {
    pub fn new(len: usize, nest: Arc<Nest>, columns: Vec<Column>) -> Self {
        assert!(columns.iter().all(|column| column.len() == len));
        Self { len, nest: Some(nest), columns, faults: Vec::new() }
    }

    pub fn leaf(column: Column) -> Self {
        Self::new(column.len(), Arc::new(Nest::Leaf), vec![column])
    }

    pub fn of_int64(values: impl ExactSizeIterator<Item = i64>) -> Result<Self> {
        let len = values.len();
        let mut buffer = Buffer::new(len * 8)?;
        buffer.as_chunks_mut().0.iter_mut().zip(values).for_each(|(slot, value)| *slot = value.to_ne_bytes());
        Ok(Self::leaf(Column::view(Arc::new(buffer), DType::INT64, &[], len)))
    }

    /// `len` rows that are all this error.
    pub fn failed(len: usize, error: &Error) -> Self {
        Self { len, faults: (0..len).map(|row| (row, error.clone())).collect(), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The nest of the good rows, if there are any.
    pub fn nest(&self) -> Option<&Arc<Nest>> {
        self.nest.as_ref().filter(|_| self.len > self.faults.len())
    }

    /// The same rows under an equal nest.
    pub fn with_nest(self, nest: Arc<Nest>) -> Self {
        Self { nest: Some(nest), ..self }
    }

    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    pub fn into_columns(self) -> Vec<Column> {
        self.columns
    }

    pub fn faults(&self) -> &[(usize, Error)] {
        &self.faults
    }

    pub fn bytes(&self) -> usize {
        self.columns.iter().map(|column| column.extents().total_size(0..column.len())).sum()
    }

    /// The nest, dtypes and ranks of the good rows, if there are any.
    pub fn outline(&self) -> Option<Schema> {
        let leaves = self.columns.iter().map(|column| Spec::varying(column.dtype(), column.rank())).collect();
        Some(Schema { nest: self.nest()?.clone(), leaves })
    }

    /// Where `row` is in the columns, or the error that it holds.
    #[inline]
    pub fn locate(&self, row: usize) -> Result<usize, &Error> {
        match self.faults.binary_search_by_key(&row, |(at, _)| *at) {
            Ok(fault) => Err(&self.faults[fault].1),
            Err(faults_before) => Ok(row - faults_before),
        }
    }

    /// The numbers of the rows that are not errors.
    pub fn good_rows(&self) -> impl Iterator<Item = usize> {
        let mut faults = self.faults.iter().map(|(row, _)| *row).peekable();
        (0..self.len).filter(move |row| faults.next_if_eq(row).is_none())
    }

    /// The good rows, and the others. `with_faults` is the way back.
    pub fn split_faults(mut self) -> (Self, Faults) {
        let faults = std::mem::take(&mut self.faults);
        self.len -= faults.len();
        (self, faults)
    }

    /// Inserts errors, each at its row number in the result.
    pub fn with_faults(mut self, inserted: Faults) -> Self {
        if inserted.is_empty() {
            return self;
        }
        self.len += inserted.len();
        let mut passed = 0;
        for (row, _) in &mut self.faults {
            while inserted.get(passed).is_some_and(|(at, _)| *at <= *row + passed) {
                passed += 1;
            }
            *row += passed;
        }
        self.faults.extend(inserted);
        self.faults.sort_by_key(|(row, _)| *row);
        self
    }

    /// Turns good rows into errors. `refused` counts among the good rows alone.
    pub fn refusing(self, refused: Faults) -> Self {
        if refused.is_empty() {
            return self;
        }
        let (good, earlier) = self.split_faults();
        let kept = (0..good.len).filter(|row| refused.binary_search_by_key(row, |(at, _)| *at).is_err());
        good.pick(kept.map(|row| row as u64).collect()).with_faults(refused).with_faults(earlier)
    }

    /// Turns the rows that `schema` does not admit into errors.
    pub fn held_to(self, schema: &Schema) -> Self {
        let Some(nest) = self.nest() else { return self };
        let refusal = |row: usize| {
            if *nest != schema.nest {
                return Some(error!(Data, "the element is like {}, not {schema}.", self.outline()?));
            }
            self.columns.iter().zip(&schema.leaves).enumerate().find_map(|(leaf, (column, spec))| {
                let (dtype, shape) = (column.dtype(), column.extents().shape(row));
                (!spec.admits(dtype, shape)).then(|| spec.refusal(&nest.name_leaf(leaf), dtype, shape))
            })
        };
        if self.columns.iter().all(|column| column.extents().common_size().is_some()) && refusal(0).is_none()
        {
            return self;
        }
        let refused =
            (0..self.len - self.faults.len()).filter_map(|row| Some((row, refusal(row)?))).collect();
        self.refusing(refused)
    }

    /// For rows that are about to be dropped: fails if one is an error that has ended their stream.
    pub fn check_alive(&self) -> Result<()> {
        self.faults
            .iter()
            .find(|(_, error)| error.is_lasting())
            .map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    /// Tells each error that has no place yet which stage and element it belongs to.
    pub fn blame(mut self, stage: &str, position_of: impl Fn(usize) -> u64) -> Self {
        for (row, error) in &mut self.faults {
            *error = error.clone().at_element(stage, position_of(*row));
        }
        self
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let faults_before = |row| self.faults.partition_point(|(at, _)| *at < row);
        let (first, last) = (faults_before(rows.start), faults_before(rows.end));
        Self {
            len: rows.len(),
            nest: self.nest.clone(),
            columns: self.columns.iter().map(|c| c.slice(rows.start - first..rows.end - last)).collect(),
            faults: self.faults[first..last].iter().map(|(at, e)| (at - rows.start, e.clone())).collect(),
        }
    }

    /// A second handle on the same bytes.
    pub fn share(&self) -> Self {
        self.slice(0..self.len)
    }

    pub fn pick(&self, mut rows: Vec<u64>) -> Self {
        let (len, mut faults) = (rows.len(), Vec::new());
        if let Some(&first) = rows.first()
            && rows.iter().zip(first..).all(|(row, expected)| *row == expected)
        {
            return self.slice(first as usize..first as usize + len);
        }
        if !self.faults.is_empty() {
            let locate = |(at, &row): (usize, &u64)| {
                self.locate(row as usize).map_err(|error| faults.push((at, error.clone()))).ok()
            };
            rows = rows.iter().enumerate().filter_map(locate).map(|row| row as u64).collect();
        }
        Self { len, nest: self.nest.clone(), columns: Column::pick(&self.columns, rows), faults }
    }

    /// `pick`, with a copy if a few rows would otherwise pin the buffers of many.
    pub fn thinned(&self, rows: Vec<u64>) -> Result<Self> {
        let (wasteful, picked) =
            (3 * rows.len() < self.len && self.columns.iter().any(Column::is_written), self.pick(rows));
        if wasteful { picked.compacted() } else { Ok(picked) }
    }

    /// For each (part, row) in `picks`, that row of that part.
    pub fn assemble(parts: &[&Self], picks: &[(u32, u32)]) -> Result<Self> {
        let mut good_parts: Vec<&Self> = Vec::new();
        let mut renumbered = Vec::with_capacity(parts.len());
        for part in parts {
            renumbered.push(good_parts.len() as u32);
            if part.nest().is_some() {
                good_parts.first().map_or(Ok(()), |first| first.check_alike(part))?;
                good_parts.push(part);
            }
        }
        let (mut faults, mut good_picks) = (Vec::new(), Vec::with_capacity(picks.len()));
        for (at, &(part, row)) in picks.iter().enumerate() {
            match parts[part as usize].locate(row as usize) {
                Ok(row) => good_picks.push((renumbered[part as usize], row as u32)),
                Err(error) => faults.push((at, error.clone())),
            }
        }
        let column = |leaf| {
            let columns: Vec<_> = good_parts.iter().map(|part| &part.columns[leaf]).collect();
            Column::assemble(&columns, &good_picks)
        };
        let first = good_parts.first();
        let columns = (0..first.map_or(0, |first| first.columns.len())).map(column).collect();
        Ok(Self { len: picks.len(), nest: first.and_then(|first| first.nest.clone()), columns, faults })
    }

    fn check_alike(&self, other: &Self) -> Result<()> {
        let alike = |(a, b): (&Column, &Column)| a.dtype() == b.dtype() && a.rank() == b.rank();
        if self.nest == other.nest && self.columns.iter().zip(&other.columns).all(alike) {
            return Ok(());
        }
        let show = |rows: &Self| rows.outline().map(|schema| schema.to_string()).unwrap_or_default();
        fail!(
            Data,
            "elements like {} and {} meet in one dataset. Map them to the same nest, dtypes and ranks.",
            show(self),
            show(other)
        )
    }

    pub fn concat(mut parts: Vec<Self>) -> Result<Self> {
        parts.retain(|part| !part.is_empty());
        if parts.len() <= 1 {
            return Ok(parts.pop().unwrap_or_default());
        }
        let mut good_parts = parts.iter().filter(|part| part.nest().is_some());
        let first = good_parts.next();
        good_parts.try_for_each(|part| first.map_or(Ok(()), |first| first.check_alike(part)))?;
        let mut whole = Self { nest: first.and_then(|first| first.nest.clone()), ..Self::default() };
        let mut leaves: Vec<Vec<Column>> =
            first.iter().flat_map(|first| &first.columns).map(|_| Vec::new()).collect();
        for part in parts {
            if part.nest().is_some() {
                leaves.iter_mut().zip(part.columns).for_each(|(leaf, column)| leaf.push(column));
            }
            whole.faults.extend(part.faults.into_iter().map(|(row, error)| (whole.len + row, error)));
            whole.len += part.len;
        }
        whole.columns = leaves.into_iter().map(Column::concat).collect();
        Ok(whole)
    }

    /// Equally long runs side by side, in place of the leaves of `nest`.
    pub fn zip(nest: &Nest, parts: Vec<Self>) -> Self {
        let len = parts.first().map_or(0, Self::len);
        let mut faults: Faults = parts.iter().flat_map(|part| part.faults.iter().cloned()).collect();
        // Where two inputs fail together, an error that must not be skipped wins.
        faults.sort_by_key(|(row, error)| (*row, error.is_skippable()));
        faults.dedup_by_key(|(row, _)| *row);
        if faults.len() == len {
            return Self { len, faults, ..Self::default() };
        }
        let mut zipped = Self { len, faults, ..Self::default() };
        zipped.nest = Some(Arc::new(nest.graft(&mut parts.iter().filter_map(|part| part.nest.as_deref()))));
        for part in parts {
            let whole = part.faults.len() == zipped.faults.len();
            let part =
                if whole { part } else { part.pick(zipped.good_rows().map(|row| row as u64).collect()) };
            zipped.columns.extend(part.columns);
        }
        zipped
    }

    /// Replaces one field of rows that are all good by what `change` makes of it.
    pub fn change_field(mut self, key: &Key, change: impl FnOnce(Self) -> Result<Self>) -> Result<Self> {
        let Some(nest) = self.nest().cloned() else { return Ok(self) };
        let (item, leaves) = nest.field(key)?;
        let field = self.columns.drain(leaves.clone()).collect();
        let mut changed = change(Self::new(self.len, Arc::new(nest.items()[item].clone()), field))?;
        let Some(field_nest) = changed.nest() else { return Ok(changed) };
        changed.nest = Some(Arc::new(nest.with_item(item, (**field_nest).clone())));
        if !changed.faults.is_empty() {
            self.columns = Column::pick(&self.columns, changed.good_rows().map(|row| row as u64).collect());
        }
        self.columns.splice(leaves.start..leaves.start, changed.columns);
        changed.columns = self.columns;
        Ok(changed)
    }

    /// The same rows in memory of their own, so that they pin nothing else.
    pub fn compacted(self) -> Result<Self> {
        self.map_columns(|column| column.copied(Placement::Packed))
    }

    /// The same rows, such that `into_parcels` has nothing left to copy.
    pub fn into_deliverable(self) -> Result<Self> {
        self.map_columns(Column::into_deliverable)
    }

    fn map_columns(mut self, change: impl Fn(Column) -> Result<Column>) -> Result<Self> {
        self.columns = self.columns.into_iter().map(change).collect::<Result<_>>()?;
        Ok(self)
    }

    /// Good rows in pieces for a function. Unless they are few, each piece is left to be copied just before
    /// its calls, which bounds the memory and lets the function find its input in the processor's cache.
    pub fn into_servings(self) -> Result<Vec<Self>> {
        const SERVING: usize = 256 << 10;
        let row_bytes = (self.bytes() / self.len.max(1)).max(1);
        if self.len == 1 || self.bytes() <= SERVING || self.columns.iter().all(Column::is_deliverable) {
            return Ok(vec![self.into_deliverable()?]);
        }
        let step = (SERVING / row_bytes).max(1);
        Ok((0..self.len).step_by(step).map(|start| self.slice(start..self.len.min(start + step))).collect())
    }

    /// The good rows, ready to be given away.
    pub fn into_parcels(self) -> Result<Vec<Parcel>> {
        self.columns.into_iter().map(Column::into_parcel).collect()
    }

    pub fn from_writers(len: usize, nest: Arc<Nest>, writers: Vec<Writer>) -> Self {
        Self::new(len, nest, writers.into_iter().map(Writer::finish).collect())
    }
}

//! Reading a stream row by row, with a look ahead, at the cost of reading it in chunks.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Cursor, Mark};
use crate::data::{Cell, Rows};
use crate::exec::Pace;
use crate::{Error, Result};

/// One row, and a hold on the chunk that it is in.
#[derive(Clone)]
pub struct Held {
    chunk: Arc<(Rows, Mark)>,
    row: usize,
}

impl Held {
    pub fn rows(&self) -> &Rows {
        &self.chunk.0
    }

    /// Where the row is in the columns of `rows`, or its error.
    pub fn locate(&self) -> Result<usize, &Error> {
        self.chunk.0.locate(self.row)
    }

    pub fn cell(&self, leaf: usize) -> Result<Cell<'_>, &Error> {
        self.locate().map(|row| self.rows().columns()[leaf].cell(row))
    }

    /// The stream's mark just before this row.
    pub fn mark(&self) -> Mark {
        self.chunk.1.advanced(self.row as u64)
    }

    pub fn position(&self) -> u64 {
        self.chunk.1.position + self.row as u64
    }

    /// Lets go of the rest of the chunk.
    pub fn unpin(&mut self) -> Result<()> {
        if self.rows().len() > 1 {
            *self = Self {
                chunk: Arc::new((self.rows().slice(self.row..self.row + 1).compacted()?, self.mark())),
                row: 0,
            };
        }
        Ok(())
    }

    /// The rows as one run. Nothing is copied.
    pub fn collect(held: &[Self]) -> Result<Rows> {
        let (mut parts, mut numbers) = (Vec::new(), FxHashMap::default());
        let mut picks = Vec::with_capacity(held.len());
        for Self { chunk, row } in held {
            let number = *numbers.entry(Arc::as_ptr(chunk)).or_insert_with(|| {
                parts.push(&chunk.0);
                parts.len() as u32 - 1
            });
            picks.push((number, *row as u32));
        }
        Rows::assemble(&parts, &picks)
    }
}

pub struct Queue {
    input: Cursor,
    pace: Pace,
    chunks: VecDeque<Arc<(Rows, Mark)>>,
    /// How many rows of the first chunk are gone.
    used: usize,
    available: usize,
}

impl Queue {
    pub(super) fn new(input: Cursor, python: bool) -> Self {
        Self { input, pace: Pace::new(python), chunks: VecDeque::new(), used: 0, available: 0 }
    }

    pub fn position(&self) -> u64 {
        self.input.position() - self.available as u64
    }

    pub fn mark(&self) -> Mark {
        self.chunks.front().map_or_else(|| self.input.mark(), |chunk| chunk.1.advanced(self.used as u64))
    }

    /// Reads ahead until `count` rows are at hand, and says how many of them there are.
    #[inline]
    pub fn fill(&mut self, count: usize) -> Result<usize> {
        while self.available < count && self.read()? {}
        Ok(self.available.min(count))
    }

    fn read(&mut self) -> Result<bool> {
        let mark = self.input.mark();
        let Some(rows) = self.input.next_paced(&mut self.pace, u64::MAX)? else { return Ok(false) };
        self.available += rows.len();
        self.chunks.push_back(Arc::new((rows, mark)));
        Ok(true)
    }

    pub fn at_hand(&self) -> usize {
        self.available
    }

    #[inline]
    pub fn peek(&mut self) -> Result<Option<Held>> {
        Ok((self.fill(1)? == 1).then(|| Held { chunk: self.chunks[0].clone(), row: self.used }))
    }

    #[inline]
    pub fn pop(&mut self) -> Result<Option<Held>> {
        Ok(self.peek()?.inspect(|_| self.advance(1)))
    }

    /// Drops `count` of the rows at hand.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.available -= count;
        self.used += count;
        while let Some(len) = self.chunks.front().map(|chunk| chunk.0.len()).filter(|len| *len <= self.used) {
            self.used -= len;
            self.chunks.pop_front();
        }
    }

    /// `count` of the rows at hand, from the `skipped`-th on, which stay in the queue.
    pub fn view(&self, skipped: usize, count: usize) -> Result<Rows> {
        let (mut start, mut missing, mut parts) = (self.used + skipped, count, Vec::new());
        for (rows, _) in self.chunks.iter().map(Arc::as_ref) {
            let taken = missing.min(rows.len().saturating_sub(start));
            if taken > 0 {
                parts.push(rows.slice(start..start + taken));
            }
            (start, missing) = (start.saturating_sub(rows.len()), missing - taken);
        }
        Rows::concat(parts)
    }
}

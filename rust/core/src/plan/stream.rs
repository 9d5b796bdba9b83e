//! The streamed form of an operator, and the handle through which it is read.

use std::sync::Arc;

use super::{Mark, Meter, Restart};
use crate::Result;
use crate::data::Rows;
use crate::exec::{self, Pace};

/// Some rows, or `None` at the end.
pub type Chunk = Result<Option<Rows>>;

/// What a stream gives must not depend on how many rows are asked for at a time. After an `Err`,
/// it is dropped.
pub trait Stream: Send {
    /// At most `want` rows; possibly none, if it has made progress all the same.
    fn next(&mut self, want: usize) -> Chunk;

    /// Passes over at most `count` rows, and says how many: fewer only at the end.
    fn skip(&mut self, count: u64) -> Result<u64> {
        skip_by_reading(self, count)
    }

    /// The latest point, at or before `position`, from which it can go on. `None` is its beginning.
    fn restart(&self, position: u64) -> Option<Arc<Restart>>;
}

pub fn skip_by_reading(stream: &mut (impl Stream + ?Sized), count: u64) -> Result<u64> {
    let (mut skipped, mut pace) = (0, Pace::new(true));
    while skipped < count {
        exec::check()?;
        let (rows, time) = exec::timed(|| stream.next((count - skipped).min(pace.rows() as u64) as usize));
        let Some(rows) = rows? else { break };
        rows.check_skippable()?;
        pace.observe(rows.len(), time, rows.bytes());
        skipped += rows.len() as u64;
    }
    Ok(skipped)
}

/// A stream and its position.
pub struct Cursor {
    stream: Box<dyn Stream>,
    position: u64,
    ended: bool,
    meter: Option<Arc<Meter>>,
}

impl Cursor {
    pub(super) fn new(stream: Box<dyn Stream>, position: u64, meter: Option<Arc<Meter>>) -> Self {
        Self { stream, position, ended: false, meter }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn mark(&self) -> Mark {
        Mark { position: self.position, restart: self.stream.restart(self.position) }
    }

    /// Between one and `want` rows.
    pub fn next(&mut self, want: usize) -> Chunk {
        while !self.ended {
            let chunk = match &self.meter {
                Some(meter) => meter.measure(|| self.stream.next(want)),
                None => self.stream.next(want),
            };
            match chunk? {
                None => self.ended = true,
                Some(rows) if rows.is_empty() => exec::check()?,
                Some(rows) => {
                    self.meter.iter().for_each(|meter| meter.count(rows.len()));
                    self.position += rows.len() as u64;
                    return Ok(Some(rows));
                }
            }
        }
        Ok(None)
    }

    /// `count` rows, or fewer at the end.
    pub fn take(&mut self, count: usize) -> Result<Rows> {
        let (mut parts, mut missing) = (Vec::new(), count);
        while missing > 0
            && let Some(rows) = self.next(missing)?
        {
            missing -= rows.len();
            parts.push(rows);
            if missing > 0 {
                exec::check()?;
            }
        }
        Rows::concat(parts)
    }

    pub fn skip(&mut self, count: u64) -> Result<u64> {
        if count == 0 || self.ended {
            return Ok(0);
        }
        let skipped = self.stream.skip(count)?;
        self.position += skipped;
        self.ended = skipped < count;
        Ok(skipped)
    }
}

/// Hands out a chunk in smaller pieces.
#[derive(Default)]
pub struct Leftover {
    rows: Rows,
    used: usize,
}

impl Leftover {
    pub fn is_empty(&self) -> bool {
        self.used == self.rows.len()
    }

    pub fn set(&mut self, rows: Rows) {
        *self = Self { rows, used: 0 };
    }

    pub fn take(&mut self, want: usize) -> Rows {
        let count = want.min(self.rows.len() - self.used);
        if count == self.rows.len() {
            return std::mem::take(&mut self.rows);
        }
        self.used += count;
        self.rows.slice(self.used - count..self.used)
    }
}

//! The streamed form of an operator, and the handle through which it is read.

use std::sync::Arc;

use super::{Mark, Meter, Restart};
use crate::data::Rows;
use crate::exec::{self, Pace, Ration};
use crate::{Error, Result};

const LARGEST_REQUEST: usize = 1 << 16;
const FAILED_ROWS: usize = 64;

/// Some rows, or `None` at the end.
pub type Chunk = Result<Option<Rows>>;

/// What a stream gives must not depend on how many rows are asked for at a time. After an `Err`,
/// it is not asked again.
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

pub fn read_paced(pace: &mut Pace, most: u64, next: impl FnOnce(usize) -> Chunk) -> Chunk {
    exec::check()?;
    let (rows, time) = exec::timed(|| next(most.min(pace.rows() as u64) as usize));
    Ok(rows?.inspect(|rows| pace.observe(rows.len(), time, rows.bytes())))
}

pub fn skip_by_reading(stream: &mut (impl Stream + ?Sized), count: u64) -> Result<u64> {
    let (mut skipped, mut pace) = (0, Pace::new(true));
    while skipped < count
        && let Some(rows) = read_paced(&mut pace, count - skipped, |want| stream.next(want))?
    {
        rows.check_alive()?;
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
    ration: Ration,
    /// What ended the stream. It takes the place of every later row, so that the rows before it are delivered.
    failure: Option<Error>,
}

impl Cursor {
    pub(super) fn new(stream: Box<dyn Stream>, position: u64, meter: Option<Arc<Meter>>) -> Self {
        Self { stream, position, ended: false, meter, ration: Ration::new(1), failure: None }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn mark(&self) -> Mark {
        Mark {
            position: self.position,
            restart: self.failure.is_none().then(|| self.stream.restart(self.position)).flatten(),
        }
    }

    /// `next`, for a step that may make much less of the rows than they are.
    pub fn next_rationed(&mut self, want: usize) -> Chunk {
        let rows = self.next(want.min(self.ration.rows()))?;
        Ok(rows.inspect(|rows| self.ration.observe(rows.len(), rows.bytes())))
    }

    /// At most `most` rows: as many as `pace` allows, which learns from them.
    pub fn next_paced(&mut self, pace: &mut Pace, most: u64) -> Chunk {
        read_paced(pace, most, |want| self.next(want))
    }

    /// Between one and `want` rows.
    pub fn next(&mut self, want: usize) -> Chunk {
        while !self.ended {
            let chunk = match (&self.failure, &self.meter) {
                (Some(failure), _) => Ok(Some(Rows::failed(want.min(FAILED_ROWS), failure))),
                (None, Some(meter)) => meter.measure(|| self.stream.next(want)),
                (None, None) => self.stream.next(want),
            };
            match chunk.or_else(|error| {
                self.failure = Some(error.in_order()?.lasting());
                Ok(Some(Rows::default()))
            })? {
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

    /// `count` rows, or fewer at the end. A huge request also stops at a lasting error.
    pub fn take(&mut self, count: usize) -> Result<Rows> {
        let (mut parts, mut missing) = (Vec::new(), count);
        while missing > 0
            && let Some(rows) = self.next(missing.min(LARGEST_REQUEST))?
        {
            missing -= rows.len();
            let pointless = missing > LARGEST_REQUEST && rows.check_alive().is_err();
            parts.push(rows);
            if pointless {
                break;
            } else if missing > 0 {
                exec::check()?;
            }
        }
        Rows::concat(parts)
    }

    pub fn skip(&mut self, count: u64) -> Result<u64> {
        if count == 0 || self.ended {
            return Ok(0);
        }
        let skipped = self.failure.clone().map_or_else(|| self.stream.skip(count), Err)?;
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

//! A stream whose chunks are planned in order, and then made side by side on a pool.

use std::sync::Arc;
use std::time::Duration;

use super::{Chunk, Cursor, Leftover, Meter, Python, Restart, Site, Stream, skip_by_reading};
use crate::Result;
use crate::data::Rows;
use crate::exec::{self, Pace, Pool, Ring};
use crate::order::{Keys, Pass};

/// The work of making a chunk, which any thread can do.
pub type Making = Box<dyn FnOnce() -> Result<Rows> + Send>;

/// The part of a stream's work that must happen in order.
pub trait Planner: Send + 'static {
    /// How many rows come next, from one to `want`, and how to make them.
    fn plan(&mut self, want: usize) -> Result<Option<(usize, Making)>>;

    /// As in `Stream`, if there is a quicker way than making the rows.
    fn skip(&mut self, _count: u64) -> Result<Option<u64>> {
        Ok(None)
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>>;
}

/// Plans one row for each of its input's. Like `Transform::stream`, it has its input's marks.
pub struct EachRow<F> {
    pub input: Cursor,
    pub pass: Pass,
    pub change: Arc<F>,
}

impl<F: Fn(Rows, &Keys) -> Result<Rows> + Send + Sync + 'static> Planner for EachRow<F> {
    fn plan(&mut self, want: usize) -> Result<Option<(usize, Making)>> {
        let start = self.input.position();
        let Some(rows) = self.input.next_rationed(want)? else { return Ok(None) };
        let (keys, change) = (Keys::range(self.pass, start..self.input.position()), self.change.clone());
        Ok(Some((rows.len(), Box::new(move || change(rows, &keys)))))
    }

    fn skip(&mut self, count: u64) -> Result<Option<u64>> {
        self.input.skip(count).map(Some)
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        self.input.mark().restart
    }
}

/// A chunk, the time that it took, and the restart from after it.
type Made = (Rows, Duration, Option<Arc<Restart>>);

pub struct Overlapped<P> {
    planner: P,
    planned: u64,
    /// Without one, each chunk is made when it is asked for.
    ring: Option<Ring<Made>>,
    threads: usize,
    /// Whether the reading thread may do the work too.
    native: bool,
    meter: Arc<Meter>,
    pace: Pace,
    /// Until the first result has set the schema, no later one may race it.
    learning: bool,
    ready: Leftover,
    /// The restarts from before and after the chunk in `ready`.
    before: Option<Arc<Restart>>,
    after: Option<Arc<Restart>>,
}

impl<P: Planner> Overlapped<P> {
    /// For work that calls a function, on that function's threads.
    pub fn calling(site: &Site, planner: P, position: u64, pool: &Pool, learning: bool) -> Box<dyn Stream> {
        Box::new(Self {
            learning,
            native: false,
            pace: Pace::new(true),
            ..Self::new(site, planner, position, Some(pool))
        })
    }

    pub fn native(site: &Site, planner: P, position: u64) -> Result<Box<dyn Stream>> {
        let pool = Some(site.pool()?).filter(|_| !site.env.inline);
        Ok(Box::new(Self::new(site, planner, position, pool.as_ref())))
    }

    /// For mere copying, which is not worth calling a function ahead of its time.
    pub fn copying(site: &Site, planner: P, position: u64) -> Result<Box<dyn Stream>> {
        match site.lane().python {
            Python::Never => Self::native(site, planner, position),
            _ => Ok(Box::new(Self::new(site, planner, position, None))),
        }
    }

    fn new(site: &Site, planner: P, position: u64, pool: Option<&Pool>) -> Self {
        let restart = planner.restart(position);
        Self {
            planner,
            planned: position,
            ring: pool.map(|pool| Ring::new(pool, pool.size())),
            threads: pool.map_or(1, Pool::size),
            native: !pool.is_some_and(Pool::is_by_user),
            meter: site.env.run.meter(&site.node),
            pace: Pace::new(false),
            learning: false,
            ready: Leftover::default(),
            before: restart.clone(),
            after: restart,
        }
    }

    /// Plans a chunk.
    fn job(&mut self, want: usize) -> Result<Option<impl FnOnce() -> Result<Made> + use<P>>> {
        let (planned, planning) = exec::timed(|| self.planner.plan(want));
        let Some((len, making)) = planned? else { return Ok(None) };
        self.planned += len as u64;
        let (after, meter) = (self.planner.restart(self.planned), self.meter.clone());
        Ok(Some(move || {
            let (rows, time) = exec::timed(|| meter.measure(making));
            Ok((rows?, time.max(planning), after))
        }))
    }

    fn fetch(&mut self, want: usize) -> Result<bool> {
        let made = match self.ring.take_if(|_| !self.native || self.pace.is_settled()) {
            Some(mut ring) => {
                ring.set_consumer_helps(self.native);
                while ring.len()
                    < if self.learning {
                        1
                    } else {
                        self.pace.depth(self.threads, if self.native { 0 } else { want })
                    }
                    && let Some(job) = self.job(self.pace.rows())?
                {
                    ring.push(job)?;
                }
                self.ring.insert(ring).pop()?
            }
            None => self
                .job(if self.ring.is_some() { self.pace.rows() } else { want })?
                .map(|job| job())
                .transpose()?,
        };
        let Some((rows, time, after)) = made else { return Ok(false) };
        self.pace.observe(rows.len(), time, rows.bytes());
        self.learning &= rows.nest().is_none();
        self.before = std::mem::replace(&mut self.after, after);
        self.ready.set(rows);
        Ok(true)
    }
}

impl<P: Planner> Stream for Overlapped<P> {
    fn next(&mut self, want: usize) -> Chunk {
        Ok((!self.ready.is_empty() || self.fetch(want)?).then(|| self.ready.take(want)))
    }

    fn skip(&mut self, count: u64) -> Result<u64> {
        let idle = self.ready.is_empty() && self.ring.as_ref().is_none_or(Ring::is_empty);
        let Some(skipped) = (if idle { self.planner.skip(count)? } else { None }) else {
            return skip_by_reading(self, count);
        };
        self.planned += skipped;
        self.after = self.planner.restart(self.planned);
        Ok(skipped)
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        if self.ready.is_empty() { &self.after } else { &self.before }.clone()
    }
}

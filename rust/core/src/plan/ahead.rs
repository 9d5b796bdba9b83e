//! Reads a stream in chunks of a good size: ahead on another thread, if its lane allows.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::stream::Leftover;
use super::{Chunk, Cursor, Lane, Mark, Python, Restart, Site, Stream};
use crate::Result;
use crate::data::Rows;
use crate::exec::{self, Pace, Pool, Ring};
use crate::order::Pass;
use crate::process::lock;

enum Source {
    /// Opening may replay a function, so it happens on the thread that reads.
    Unopened(Site, Pass, Mark),
    Open(Cursor),
    /// It failed, and the jobs that were already queued must leave it alone.
    Broken,
}

struct Made {
    rows: Option<Rows>,
    time: Duration,
    after: Mark,
}

pub struct Ahead {
    source: Arc<Mutex<Source>>,
    ring: Option<Ring<Made>>,
    /// Whether this thread may do the work too.
    native: bool,
    live: bool,
    /// The most elements that one job makes.
    most: usize,
    root: bool,
    prefetched: usize,
    pace: Pace,
    leftover: Leftover,
    /// The source's marks before and after the chunk in `leftover`.
    before: Mark,
    after: Mark,
}

impl Ahead {
    pub fn new(site: &Site, lane: Lane, elsewhere: bool, pass: Pass, mark: &Mark) -> Result<Self> {
        let native = lane.pool.is_none();
        let mut ring = match elsewhere {
            true => Some(Ring::new(&Pool::or_default(lane.pool.as_ref())?, 1)),
            false => None,
        };
        ring.iter_mut().for_each(|ring| ring.set_consumer_helps(native));
        let mut ahead = Self {
            source: Arc::new(Mutex::new(Source::Unopened(site.clone(), pass, mark.clone()))),
            ring,
            native,
            live: lane.live,
            most: usize::MAX,
            root: site.is_root(),
            prefetched: site.prefetched(),
            pace: Pace::new(lane.python != Python::Never),
            leftover: Leftover::default(),
            before: mark.clone(),
            after: mark.clone(),
        };
        // A replay that is to prove something must do so before it counts as opened.
        if site.env.checks_replay && mark.restart.is_some() {
            ahead.next(0)?;
        }
        Ok(ahead)
    }

    fn job(&self) -> impl FnOnce() -> Result<Made> + use<> {
        let (source, want, deliver) = (self.source.clone(), self.pace.rows().min(self.most), self.root);
        move || {
            // Only one job runs at a time, so the source can be taken out of its lock.
            let taken = std::mem::replace(&mut *lock(&source), Source::Broken);
            let mut cursor = match taken {
                Source::Unopened(site, pass, mark) => site.open_here(pass, &mark)?,
                Source::Open(cursor) => cursor,
                Source::Broken => fail!(Other, "the stream has failed"),
            };
            let (rows, time) = exec::timed(|| match cursor.next(want)? {
                Some(rows) if deliver => rows.into_deliverable().map(Some),
                rows => Ok(rows),
            });
            let made = Made { rows: rows?, time, after: cursor.mark() };
            *lock(&source) = Source::Open(cursor);
            Ok(made)
        }
    }

    fn top_up(&mut self, want: usize) -> Result<()> {
        let Some(mut ring) = self.ring.take() else { return Ok(()) };
        if !self.native || self.pace.is_settled() {
            let ahead = self.prefetched.max(if self.root { 0 } else { 2 * want });
            (ring.len()..self.pace.depth(1, ahead).max(ahead.div_ceil(self.most).min(Pace::MOST_TASKS)))
                .try_for_each(|_| ring.push(self.job()))?;
        }
        self.ring = Some(ring);
        Ok(())
    }
}

impl Stream for Ahead {
    fn next(&mut self, want: usize) -> Chunk {
        if self.leftover.is_empty() {
            // What a generator has yielded must not wait for more than the reader does.
            if self.live {
                self.most = if self.root { 1 } else { want.max(1) };
            }
            self.top_up(want)?;
            let queued = self.ring.as_mut().map_or(Ok(None), Ring::pop)?;
            let made = queued.map_or_else(|| self.job()(), Ok)?;
            self.before = std::mem::replace(&mut self.after, made.after);
            let Some(rows) = made.rows else { return Ok(None) };
            self.pace.observe(rows.len(), made.time, rows.bytes());
            self.leftover.set(rows);
            self.top_up(want)?;
        }
        Ok(Some(self.leftover.take(want)))
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        if self.leftover.is_empty() { &self.after } else { &self.before }.restart.clone()
    }
}

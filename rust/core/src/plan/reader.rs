//! Reads an indexed stage in order, making ranges of it ahead wherever its lane allows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::stream::Leftover;
use super::{Chunk, Effort, Indexed, Lane, Python, Restart, Site, Stream};
use crate::data::Rows;
use crate::exec::{self, Pace, Pool, Ring};
use crate::order::{Keys, Pass};
use crate::{Kind, Result};

/// After this many chunks without a cache miss, the cache is taken to be warm.
const WARM_AFTER: u32 = 4;
const ANNOUNCED_CHUNKS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// On the reading thread.
    Inline,
    /// On the default pool, with the reader's help, giving up if Python is needed after all.
    Native,
    /// On the lane's pool.
    Pooled,
}

pub struct Reader {
    site: Site,
    source: Arc<dyn Indexed>,
    lane: Lane,
    pass: Pass,
    /// The positions that have not been asked for yet.
    unasked: Range<u64>,
    /// Those that are in the ring, or have been announced.
    asked: VecDeque<Range<u64>>,
    mode: Mode,
    ring: Option<Ring<(Rows, Duration)>>,
    pace: Pace,
    leftover: Leftover,
    prefetched: usize,
    /// Whether its work is more than copying, which is all that threads can share within one element.
    computes: bool,
    /// Until the first result has set the schema, no later one may race it.
    learning: bool,
    misses_seen: u64,
    chunks_without_miss: u32,
}

impl Reader {
    /// `source` must be fit to call on the threads of the site's lane.
    pub fn new(site: &Site, source: Arc<dyn Indexed>, pass: Pass, positions: Range<u64>) -> Self {
        let lane = site.lane();
        Self {
            pace: Pace::new(lane.python != Python::Never),
            prefetched: site.prefetched(),
            computes: site
                .node
                .walk(&|node| !node.traits().freezes_input)
                .iter()
                .any(|node| node.traits().per_element),
            learning: lane.python != Python::Never && !matches!(site.node.schema(Effort::Known), Ok(Some(_))),
            site: site.clone(),
            source,
            lane,
            pass,
            unasked: positions,
            asked: VecDeque::new(),
            mode: Mode::Inline,
            ring: None,
            leftover: Leftover::default(),
            misses_seen: 0,
            chunks_without_miss: 0,
        }
    }

    fn ask(&mut self, count: usize) -> Range<u64> {
        let start = self.unasked.start;
        self.unasked.start += (count as u64).min(self.unasked.end - start);
        start..self.unasked.start
    }

    fn best_mode(&self) -> Mode {
        let named_pool = self.lane.pool.as_ref().is_some_and(Pool::is_by_user) && !self.lane.bound;
        let warm = self.lane.python == Python::OnMiss && self.chunks_without_miss >= WARM_AFTER;
        if !named_pool && (self.lane.python == Python::Never || warm) {
            let more_than_a_task = self.unasked.end - self.unasked.start > self.pace.rows() as u64;
            let worthwhile = self.mode == Mode::Native || (self.pace.is_settled() && more_than_a_task);
            return if worthwhile { Mode::Native } else { Mode::Inline };
        }
        if self.lane.bound || self.lane.pool.is_none() { Mode::Inline } else { Mode::Pooled }
    }

    fn job(&self, positions: Range<u64>) -> impl FnOnce() -> Result<(Rows, Duration)> + use<> {
        let (source, pass, deliver) = (self.source.clone(), self.pass, self.site.is_root());
        let native_only = self.mode == Mode::Native;
        move || {
            let make = || {
                let rows = source.gather(Keys::range(pass, positions))?;
                if deliver { rows.into_deliverable() } else { Ok(rows) }
            };
            let (rows, time) = exec::timed(|| if native_only { exec::native_only(make) } else { make() });
            Ok((rows?, time))
        }
    }

    /// Asks for as much as should be under way. A change of mode waits until the old work is used up.
    fn top_up(&mut self, ahead: usize) -> Result<()> {
        let mode = self.best_mode();
        if mode != self.mode && self.asked.is_empty() {
            (self.mode, self.ring) = (mode, None);
        } else if mode != self.mode {
            return Ok(());
        }
        if mode == Mode::Inline {
            return self.announce();
        }
        let pool = Pool::or_default(self.lane.pool.as_ref().filter(|_| mode == Mode::Pooled))?;
        let mut ring = self.ring.take().unwrap_or_else(|| Ring::new(&pool, pool.size()));
        ring.set_consumer_helps(mode == Mode::Native && !self.pace.is_slow());
        ring.set_width(if self.pace.is_huge() && !self.computes { 1 } else { pool.size() });
        let depth = if self.learning { 1 } else { self.pace.depth(pool.size(), ahead) };
        while self.asked.len() < depth && !self.unasked.is_empty() {
            let positions = self.ask(self.pace.rows());
            self.asked.push_back(positions.clone());
            ring.push(self.job(positions))?;
        }
        self.ring = Some(ring);
        Ok(())
    }

    /// A bound lane runs here, but the stages before its functions can run ahead, or side by side.
    fn announce(&mut self) -> Result<()> {
        let announces =
            self.lane.bound && self.lane.heavy && self.lane.python == Python::Always && !self.learning;
        let threads =
            self.lane.pool.as_ref().map(Pool::size).filter(|_| !self.site.node.has_batches()).unwrap_or(1);
        while self.asked.len() < if announces { ANNOUNCED_CHUNKS } else { 1 } && !self.unasked.is_empty() {
            let positions = self.ask(self.pace.rows().max(threads));
            self.asked.push_back(positions.clone());
            if announces {
                self.source.announce(Keys::range(self.pass, positions))?;
            }
        }
        Ok(())
    }

    fn next_chunk(&mut self, ahead: usize) -> Chunk {
        self.top_up(ahead)?;
        let Some(positions) = self.asked.pop_front() else { return Ok(None) };
        let made = match &mut self.ring {
            Some(ring) => ring.pop().map(|made| made.expect("there is a job for each range")),
            None => self.job(positions.clone())(),
        };
        let (rows, time) = match made {
            Err(error) if matches!(error.kind(), Kind::NeedsPython) && self.mode == Mode::Native => {
                self.rewind(positions.start);
                (self.pace, self.chunks_without_miss) = (Pace::new(true), 0);
                return Ok(Some(Rows::default()));
            }
            made => made?,
        };
        self.pace.allow_for(rows.columns().len());
        self.pace.observe(rows.len(), time, rows.bytes());
        self.learning &= rows.nest().is_none();
        let misses = self.site.env.run.cache_misses();
        self.chunks_without_miss =
            if misses == self.misses_seen { self.chunks_without_miss.saturating_add(1) } else { 0 };
        self.misses_seen = misses;
        // The next ones are made while the user works on these.
        if self.best_mode() != Mode::Inline {
            self.top_up(ahead)?;
        }
        Ok(Some(rows))
    }

    fn rewind(&mut self, position: u64) {
        (self.ring, self.mode, self.unasked.start) = (None, Mode::Inline, position);
        self.asked.clear();
    }
}

impl Stream for Reader {
    fn next(&mut self, want: usize) -> Chunk {
        let root = self.site.is_root();
        if self.site.env.inline || !(root || self.lane.heavy) {
            let positions = self.ask(want);
            return (!positions.is_empty())
                .then(|| self.source.gather(Keys::range(self.pass, positions)))
                .transpose();
        }
        if self.leftover.is_empty() {
            let Some(rows) = self.next_chunk(self.prefetched.max(if root { 0 } else { 2 * want }))? else {
                return Ok(None);
            };
            self.leftover.set(rows);
        }
        Ok(Some(self.leftover.take(want)))
    }

    fn skip(&mut self, count: u64) -> Result<u64> {
        let mut left = count - self.leftover.take(count.try_into().unwrap_or(usize::MAX)).len() as u64;
        while left > 0
            && self.asked.back().is_some_and(|last| last.end - self.asked[0].start > left)
            && let Some(rows) = self.next_chunk(0)?
        {
            self.leftover.set(rows);
            left -= self.leftover.take(left as usize).len() as u64;
        }
        if left > 0 {
            self.rewind(self.asked.front().map_or(self.unasked.start, |first| first.start));
            let jump = left.min(self.unasked.end - self.unasked.start);
            self.unasked.start += jump;
            left -= jump;
        }
        Ok(count - left)
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        None
    }
}

//! `build()`: filling a cache at once, together with any other process that does.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::streamed::Filling;
use super::{Cache, Keeper, order};
use crate::Result;
use crate::cache::{Claims, Order, Store};
use crate::exec::{self, Pace, Ring};
use crate::host::ProgressBar;
use crate::plan::{Dataset, Effort, Flush, Length, Python, Site, Stream};

/// A process claims about this much work at a time.
const STRETCH_TIME: Duration = Duration::from_secs(2);
const MOST_LISTED_ROWS: u64 = 1 << 20;

/// Fills the caches of a pipeline that are nearest to its end.
pub fn build_cache(dataset: &Dataset) -> Result<()> {
    fn visit(site: &Site) -> Result<()> {
        match site.node.op_as::<Cache>() {
            Some(cache) => site
                .prepare()
                .and_then(|()| build(&cache.0, site))
                .map_err(|error| error.in_stage(site.node.label())),
            None => site.children().try_for_each(|input| visit(&input)),
        }
    }
    if !dataset.all().iter().any(|node| node.op_as::<Cache>().is_some()) {
        fail!(Value, "there is no cache() in this pipeline to build.");
    }
    visit(&Site::visiting(dataset))
}

pub(super) fn build(keeper: &Arc<Keeper>, site: &Site) -> Result<()> {
    let store = keeper.store(&site.node)?;
    if store.finished().is_some() {
        return Ok(());
    }
    // A stream's functions run wherever it is read, so the reading moves to where they belong.
    let pool = site.env.pool.clone().or_else(|| site.env.prefetching.then(|| site.private_pool(1)));
    if let Some(pool) = pool.filter(|pool| order(&site.node) == Order::Streamed && !pool.is_current()) {
        let (keeper, site) = (keeper.clone(), site.clone());
        return Ring::run_all(&pool, [move || build(&keeper, &site)]).map(drop);
    }
    let length = site.node.input().length(Effort::Look)?;
    if length == Length::Infinite {
        fail!(Value, "an endless dataset cannot be cached whole. Put cache() before repeat().");
    }
    let mut site = site.clone();
    (site.env.inline, site.env.locality) = (false, u64::MAX);
    let bar = ProgressBar::new(site.node.label(), store.count(), length.finite());
    let mut builder = Builder { claims: Claims::open(store.entry())?, site, bar };
    let built = match (order(&builder.site.node), length.finite()) {
        (Order::Any, Some(length)) => builder.fill_rows(&store, length),
        _ => builder.fill_stream(keeper),
    };
    // What was computed is kept, also after an exception or Ctrl-C.
    let flushed = builder.site.env.run.flush().and(store.flush());
    built.and(flushed).and(builder.bar.close())
}

struct Builder {
    site: Site,
    claims: Claims,
    bar: ProgressBar,
}

impl Builder {
    fn fill_rows(&mut self, store: &Arc<Store>, length: u64) -> Result<()> {
        let range_size = length.div_ceil(Claims::RANGES).max(1);
        let rows_of = |ranges: Range<u64>| ranges.start * range_size..length.min(ranges.end * range_size);
        let ranges = length.div_ceil(range_size);
        // At least a row for each thread, and at most a share that leaves work for others.
        let threads = self.site.lane().pool.map_or(1, |pool| pool.size() as u64);
        let (least, mut pace) = (
            (2 * threads).div_ceil(range_size),
            Pace::bulk(self.site.lane().python != Python::Never, Duration::from_millis(20)),
        );
        let (mut wanted, most) = (least, (ranges / 16).max(least));
        loop {
            let (mut next, before) = (0, store.count());
            while next < ranges && store.finished().is_none() {
                let claimable = |range: &u64| {
                    store.lacks_any(rows_of(*range..range + 1)) && self.claims.try_claim(*range)
                };
                let Some(first) = (next..ranges).find(claimable) else { break };
                next =
                    first + 1 + (first + 1..ranges.min(first + wanted)).take_while(claimable).count() as u64;
                // The previous holder may have finished them.
                store.refresh()?;
                let (rows, start) = (rows_of(first..next), Instant::now());
                for from in rows.clone().step_by(MOST_LISTED_ROWS as usize) {
                    self.compute(
                        store,
                        store.missing(from..rows.end.min(from + MOST_LISTED_ROWS)),
                        &mut pace,
                    )?;
                }
                let affordable = (next - first) as f64 * STRETCH_TIME.div_duration_f64(start.elapsed());
                wanted = (affordable as u64).clamp(least, most.min(8 * wanted));
            }
            store.finish_if_complete(self.site.node.input().schema(Effort::Known)?)?;
            store.flush()?;
            if store.finished().is_some() {
                return self.bar.update(length);
            } else if store.count() == before {
                self.claims.wait()?;
                store.refresh_if_due()?;
                self.bar.update(store.count())?;
            }
        }
    }

    fn compute(&mut self, store: &Store, numbers: Vec<u64>, pace: &mut Pace) -> Result<()> {
        let numbers = Arc::new(numbers);
        let mut input = self.site.input().open_listed(numbers.clone())?;
        loop {
            let start = input.position() as usize;
            let Some(rows) = input.next_paced(pace, u64::MAX)? else { return Ok(()) };
            let done: Vec<_> = rows.good_rows().map(|row| numbers[start + row]).collect();
            let (good, faults) = rows.split_faults();
            // The gaps that a shuffled pass has left are too many to get a segment each.
            let in_order = numbers[numbers.len() - 1] - numbers[0] < numbers.len() as u64
                && start == 0
                && !store.is_mixed();
            store.write(
                &done,
                &good,
                self.site.node.input().schema(Effort::Known)?,
                in_order && faults.is_empty(),
                Vec::new(),
            )?;
            faults.into_iter().try_for_each(|(_, error)| Err(error))?;
            self.claims.beat();
            self.bar.update(store.count())?;
        }
    }

    /// A stream cannot be divided, so one process reads it while the others wait.
    fn fill_stream(&mut self, keeper: &Arc<Keeper>) -> Result<()> {
        let mut next_look = Instant::now();
        while !self.claims.try_claim(0) {
            self.claims.wait()?;
            if Instant::now() >= next_look {
                let store = Arc::new(keeper.open(&self.site.node)?);
                self.bar.update(store.count())?;
                if store.finished().is_some() {
                    keeper.install(&store);
                    return Ok(());
                }
                next_look = Instant::now() + Duration::from_millis(500);
            }
        }
        let mut filling = Filling::open(keeper, &self.site, None)?;
        loop {
            exec::check()?;
            filling.pass_stored(u64::MAX);
            let Some(rows) = filling.next(usize::MAX)? else { return Ok(()) };
            rows.faults().iter().try_for_each(|(_, error)| Err(error.clone()))?;
            self.claims.beat();
            self.bar.update(filling.store().count())?;
        }
    }
}

//! A cache with random access. It computes the rows that it lacks when they are asked for.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Keeper;
use crate::cache::{Readahead, Store};
use crate::data::{Rows, Schema};
use crate::exec::{Awaiting, Pace};
use crate::order::{Keys, Pass};
use crate::plan::{Effort, Indexed, Python, Site};
use crate::process::{lock, wait};
use crate::{Result, exec};

pub(super) fn open(keeper: &Arc<Keeper>, site: &Site) -> Result<Arc<dyn Indexed>> {
    let store = keeper.store(&site.node)?;
    let stored = Stored::new(store.clone(), site)?;
    if store.finished().is_some() {
        return Ok(Arc::new(stored));
    }
    let input = site.input();
    let lane = input.lane();
    let (python, threads) = (lane.python != Python::Never, lane.pool.map_or(1, |pool| pool.size()));
    let pace = Mutex::new(Pace::bulk(python, Duration::from_millis(500)));
    Ok(Arc::new(Lazy {
        stored,
        input: input.indexed()?,
        python,
        threads,
        pace,
        keeper: keeper.clone(),
        site: site.clone(),
    }))
}

/// Reads rows that a store has.
pub(super) struct Stored {
    pub store: Arc<Store>,
    readahead: Readahead,
    /// What the pipeline says of the rows, which may be more than the entry does.
    promised: Option<Schema>,
    label: Arc<str>,
}

impl Stored {
    pub fn new(store: Arc<Store>, site: &Site) -> Result<Self> {
        let promised = site.node.schema(Effort::Known)?;
        Ok(Self {
            store,
            readahead: Readahead::new(site.env.locality),
            promised,
            label: site.node.label().clone(),
        })
    }

    pub fn read(&self, numbers: &[u64]) -> Result<Rows> {
        let mut rows = self.store.read(numbers, &self.readahead)?;
        if let Some(promised) = &self.promised {
            if self.store.entry().is_some()
                && self.store.schema() != Some(promised)
                && let Some((_, misfit)) = rows.share().split_faults().0.held_to(promised).faults().first()
            {
                return Err(self
                    .store
                    .foreign(format_args!("a row of the entry is not {promised} ({misfit})")));
            }
            // The pipeline's nest has the user's own classes.
            rows = rows.with_nest(promised.nest.clone());
        }
        Ok(rows.blame(&self.label, |row| numbers[row]))
    }
}

impl Indexed for Stored {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        self.read(&keys.positions)
    }

    fn foresee(&self, keys: Keys) {
        self.store.foresee(&keys.positions, &self.readahead);
    }
}

/// The rows that some thread of this process is computing, so that no other does.
#[derive(Default)]
pub(super) struct Computing {
    rows: Mutex<FxHashSet<u64>>,
    released: Condvar,
}

struct Claim<'a>(&'a Computing, Vec<u64>);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut rows = lock(&self.0.rows);
        self.1.iter().for_each(|row| _ = rows.remove(row));
        self.0.released.notify_all();
    }
}

impl Computing {
    /// Those of `wanted` that nobody has. If there are none, it waits a moment.
    fn claim(&self, wanted: &[u64]) -> Claim<'_> {
        let mut rows = lock(&self.rows);
        let claimed: Vec<_> = wanted.iter().copied().filter(|row| rows.insert(*row)).collect();
        if claimed.is_empty() {
            drop(exec::waiting(|| wait(&self.released, rows, exec::TICK)));
        }
        Claim(self, claimed)
    }
}

struct Lazy {
    stored: Stored,
    input: Arc<dyn Indexed>,
    python: bool,
    threads: usize,
    pace: Mutex<Pace>,
    keeper: Arc<Keeper>,
    site: Site,
}

impl Lazy {
    /// Computes and stores rows, in pieces short enough that little is lost if the process is stopped.
    fn compute(&self, mut numbers: &[u64]) -> Result<Rows> {
        let mut parts = Vec::new();
        while !numbers.is_empty() {
            let count = lock(&self.pace).rows().max(self.threads).min(numbers.len());
            let (rows, time) = exec::timed(|| self.compute_piece(&numbers[..count]));
            lock(&self.pace).observe(count, time, 0);
            parts.push(rows?);
            numbers = &numbers[count..];
        }
        Rows::concat(parts)
    }

    /// The rows that fail are not stored.
    fn compute_piece(&self, numbers: &[u64]) -> Result<Rows> {
        let (store, rows) =
            (&self.stored.store, self.input.gather(Keys::new(Pass::default(), numbers.to_vec()))?);
        let good: Vec<_> = rows.good_rows().map(|row| numbers[row]).collect();
        let known = self.site.node.input().schema(Effort::Known)?;
        self.site.env.run.flush_at_end(store.clone());
        store.write(&good, &rows.share().split_faults().0, known.clone(), false, Vec::new())?;
        store.finish_if_complete(known)?;
        Ok(rows)
    }
}

impl Indexed for Lazy {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let (store, wanted) = (&self.stored.store, keys.positions);
        let mut missing = store.missing(wanted.iter().copied());
        if missing.is_empty() {
            return self.stored.read(&wanted);
        }
        if self.python && exec::is_native_only() {
            fail!(NeedsPython, "the cache lacks a row");
        }
        self.site.env.run.count_cache_miss();
        store.refresh_if_due()?;
        let (mut parts, mut fresh) = (Vec::new(), FxHashMap::default());
        let mut awaiting = None;
        while !missing.is_empty() {
            let claim = self.keeper.state().computing.claim(&missing);
            // Whoever has the rows may need this very pool to finish them.
            awaiting = if claim.1.is_empty() { awaiting.or_else(|| Awaiting::begin(None)) } else { None };
            // Another thread may have stored them just before the claim.
            let mine = store.missing(claim.1.iter().copied());
            if mine == wanted {
                return self.compute(&mine);
            } else if !mine.is_empty() {
                fresh.extend(mine.iter().zip(0..).map(|(number, row)| (*number, (parts.len() as u32, row))));
                parts.push(self.compute(&mine)?);
            }
            drop(claim);
            exec::check()?;
            missing = store.missing(missing.into_iter().filter(|number| !fresh.contains_key(number)));
        }
        let mut old = Vec::new();
        let pick = |number: &u64| {
            fresh.get(number).copied().unwrap_or_else(|| {
                old.push(*number);
                (parts.len() as u32, old.len() as u32 - 1)
            })
        };
        let picks: Vec<_> = wanted.iter().map(pick).collect();
        parts.push(self.stored.read(&old)?);
        Rows::assemble(&parts.iter().collect::<Vec<_>>(), &picks)
    }
}

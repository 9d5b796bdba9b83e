//! Asks the kernel for rows before they are touched, but only while the cache is seen to come from disk.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::locator::Location;
use super::shelf::{Part, Shelf};
use crate::process::lock;
use crate::{Result, os};

/// Without a read from disk for this long, the rows are taken to be in memory.
const WARM_AFTER: Duration = Duration::from_secs(1);
/// Asking for each row costs more than copying it from memory, so that stops after this many needless requests.
const MOST_NEEDLESS: u32 = 4;
/// In-order reading asks for runs of this many bytes, this many ahead.
const RUN_BYTES: u64 = 4 << 20;
const RUNS_AHEAD: u64 = 16;
const MOST_RUN_ROWS: u64 = 1 << 16;
const REMEMBERED_RUNS: usize = 256;

thread_local! {
    static DISK_READS: Cell<u64> = const { Cell::new(u64::MAX) };
}

pub struct Readahead {
    /// As in `Env::locality`.
    locality: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_read: Option<Instant>,
    requests_since: u32,
    /// The runs that were requested lately: this generation of them, and the one before.
    requested: [FxHashSet<u64>; 2],
}

impl Readahead {
    pub fn new(locality: u64) -> Self {
        Self { locality, state: Mutex::default() }
    }

    /// Called with the rows that are about to be read, of `length` in all.
    pub(super) fn request(
        &self,
        shelf: &Shelf,
        rows: &[u64],
        locations: &[Location],
        length: u64,
    ) -> Result<()> {
        let (reads, mut state) = (os::disk_reads(), lock(&self.state));
        if DISK_READS.replace(reads) != reads || state.last_read.is_none() {
            (state.last_read, state.requests_since) = (Some(Instant::now()), 0);
        }
        state.requests_since = state.requests_since.saturating_add(1);
        if self.locality == 1 {
            let cold = state.requests_since <= MOST_NEEDLESS;
            drop(state);
            return if cold { request(shelf, locations) } else { Ok(()) };
        }
        if state.last_read.is_some_and(|time| time.elapsed() > WARM_AFTER) {
            return Ok(());
        }
        let part = locations.first().and_then(|location| shelf.parts.get((location >> 32) as usize));
        let Some(segment) = part.and_then(Part::segment) else { return Ok(()) };
        let longest = (RUN_BYTES / segment.mapped()?.mean_record_size().max(1)).clamp(1, MOST_RUN_ROWS);

        let (run, ahead) = if self.locality == u64::MAX { (longest, RUNS_AHEAD) } else { (self.locality, 0) };
        let mut touched: Vec<_> = rows.iter().map(|row| row / run).collect();
        touched.sort_unstable();
        touched.dedup();
        let mut runs: Vec<_> = touched.into_iter().flat_map(|first| first..=first + ahead).collect();
        runs.retain(|run| !state.requested[1].contains(run) && state.requested[0].insert(*run));
        if state.requested[0].len() > REMEMBERED_RUNS {
            state.requested[1] = std::mem::take(&mut state.requested[0]);
        }
        drop(state);
        for number in runs {
            let end = length.min((number + 1).saturating_mul(run));
            for start in (number * run..end).step_by(MOST_RUN_ROWS as usize) {
                request(shelf, &shelf.locate(&(start..end.min(start + MOST_RUN_ROWS)).collect::<Vec<_>>())?)?;
            }
        }
        Ok(())
    }
}

fn request(shelf: &Shelf, locations: &[Location]) -> Result<()> {
    for run in locations.chunk_by(|location, next| location.wrapping_add(1) == *next) {
        if let Some(segment) = shelf.parts.get((run[0] >> 32) as usize).and_then(Part::segment) {
            let (mapped, first) = (segment.mapped()?, u64::from(run[0] as u32));
            mapped.request(mapped.extent(first..first + run.len() as u64)?);
        }
    }
    Ok(())
}

//! Asks the kernel for rows before they are touched, but only while the cache is seen to come from disk.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::locator::Location;
use super::segment::Mapped;
use super::shelf::{Part, Shelf};
use crate::exec::{Pool, Ring};
use crate::process::{PerProcess, lock};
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
/// From this size on, a thread faults a range in. That gets huge pages, which cost far less than a hint's small ones.
const LOADED_FROM: usize = 512 << 10;
const LOADING_THREADS: usize = 4;
/// Up to this size, reading a shuffled entry front to back is over sooner than fetching row after row would be.
const READ_WHOLE_UP_TO: u64 = 2 << 30;

thread_local! {
    static DISK_READS: Cell<Option<u64>> = const { Cell::new(None) };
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
    read_whole: bool,
    /// Dropping it cancels what has not been loaded.
    loading: Option<Ring<()>>,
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
        if DISK_READS.replace(Some(reads)).is_some_and(|before| before != reads) {
            (state.last_read, state.requests_since) = (Some(Instant::now()), 0);
        }
        state.requests_since = state.requests_since.saturating_add(1);
        let loading = state.loading.as_mut().is_some_and(|ring| !ring.discard_finished());
        if loading {
            state.last_read = Some(Instant::now());
        }
        let cold = match self.locality {
            1 => state.requests_since <= MOST_NEEDLESS && !loading,
            _ => state.last_read.is_some_and(|time| time.elapsed() < WARM_AFTER),
        };
        let part = locations.first().and_then(|location| shelf.parts.get((location >> 32) as usize));
        let Some(segment) = part.and_then(Part::segment).filter(|_| cold) else { return Ok(()) };
        let row_bytes = segment.mapped()?.mean_record_size().max(1);
        if self.locality > 1 {
            return self.request_runs(&mut state, shelf, rows, length, row_bytes);
        }
        if state.read_whole || length.saturating_mul(row_bytes) > READ_WHOLE_UP_TO {
            drop(state);
            return extents(shelf, locations)
                .try_for_each(|extent| extent.map(|(mapped, bytes)| mapped.hint(bytes)));
        }
        // It is tried once, since the entry may not fit in the memory that this process is allowed.
        state.read_whole = state.last_read.is_some();
        for segment in
            shelf.parts.iter().filter_map(Part::segment).take(if state.read_whole { usize::MAX } else { 0 })
        {
            let mapped = segment.mapped()?;
            state.load(&mapped, mapped.extent(0..segment.name.rows)?)?;
        }
        Ok(())
    }

    fn request_runs(
        &self,
        state: &mut State,
        shelf: &Shelf,
        rows: &[u64],
        length: u64,
        row_bytes: u64,
    ) -> Result<()> {
        let (run, ahead) = match self.locality {
            u64::MAX => ((RUN_BYTES / row_bytes).clamp(1, MOST_RUN_ROWS), RUNS_AHEAD),
            block => (block, 0),
        };
        let mut touched: Vec<_> = rows.iter().map(|row| row / run).collect();
        touched.sort_unstable();
        touched.dedup();
        let mut runs: Vec<_> = touched.into_iter().flat_map(|first| first..=first + ahead).collect();
        runs.retain(|run| !state.requested[1].contains(run) && state.requested[0].insert(*run));
        if state.requested[0].len() > REMEMBERED_RUNS {
            state.requested[1] = std::mem::take(&mut state.requested[0]);
        }
        for number in runs {
            let end = length.min((number + 1).saturating_mul(run));
            for start in (number * run..end).step_by(MOST_RUN_ROWS as usize) {
                let locations = shelf.locate(&(start..end.min(start + MOST_RUN_ROWS)).collect::<Vec<_>>())?;
                extents(shelf, &locations)
                    .try_for_each(|extent| extent.and_then(|(mapped, bytes)| state.load(&mapped, bytes)))?;
            }
        }
        Ok(())
    }
}

impl State {
    fn load(&mut self, mapped: &Arc<Mapped>, bytes: Range<usize>) -> Result<()> {
        static LOADERS: PerProcess<Pool> = PerProcess::new();
        if bytes.len() < LOADED_FROM {
            mapped.hint(bytes);
            return Ok(());
        }
        let ring = self.loading.get_or_insert_with(|| {
            Ring::new(LOADERS.get(|_| Pool::private(LOADING_THREADS, "feedline-io")), LOADING_THREADS)
        });
        bytes.clone().step_by(RUN_BYTES as usize).try_for_each(|start| {
            let (mapped, piece) = (mapped.clone(), start..bytes.end.min(start + RUN_BYTES as usize));
            ring.push(move || {
                mapped.load(piece);
                Ok(())
            })
        })
    }
}

/// The bytes of each run of neighbouring records.
fn extents(
    shelf: &Shelf,
    locations: &[Location],
) -> impl Iterator<Item = Result<(Arc<Mapped>, Range<usize>)>> {
    locations.chunk_by(|location, next| location.wrapping_add(1) == *next).filter_map(|run| {
        let (segment, first) =
            (shelf.parts.get((run[0] >> 32) as usize)?.segment()?, u64::from(run[0] as u32));
        Some(
            segment
                .mapped()
                .and_then(|mapped| Ok((mapped.clone(), mapped.extent(first..first + run.len() as u64)?))),
        )
    })
}

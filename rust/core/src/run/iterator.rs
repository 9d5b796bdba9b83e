//! One pass of a user's loop over a dataset.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::{State, Waiting};
use crate::data::{Faults, Nest, Parcel};
use crate::error::catching;
use crate::order::Pass;
use crate::plan::{Access, Cursor, Dataset, Mark, Run, Site, Stats};
use crate::process::{generation, lock};
use crate::{Error, Result};

/// How far an iterator has come. It outlives the iterator, and any thread may ask it.
pub struct Progress {
    dataset: Dataset,
    place: Mutex<Place>,
    /// How many elements have been delivered since `Place::mark`.
    since: AtomicU64,
    generation: u64,
}

#[derive(Default)]
struct Place {
    /// Absent until the first use, so that `iter()` commits to nothing.
    start: Option<Start>,
    mark: Mark,
    /// The number of elements delivered, less the position; not 0 only after an elastic resume.
    shift: i64,
    ended: bool,
    starved: Duration,
    elapsed: Duration,
}

#[derive(Clone)]
struct Start {
    epochs: Vec<u64>,
    /// The pipeline as it is read.
    plan: Dataset,
    run: Arc<Run>,
}

impl Progress {
    /// Whether this process is a forked child of the one that made the iterator.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != generation()
    }

    /// `None` before the iterator's first use.
    pub fn state(&self) -> Result<Option<State>> {
        let place = lock(&self.place);
        let Some(start) = place.start.clone() else { return Ok(None) };
        let (mark, shift, ended) = (place.mark.advanced(self.since.load(Relaxed)), place.shift, place.ended);
        drop(place);
        Ok(Some(match ended {
            true => State::at_start(
                &self.dataset,
                start.epochs.iter().map(|epoch| epoch.wrapping_add(1)).collect(),
            )?,
            false => State::new(
                &self.dataset,
                &start.plan,
                start.epochs,
                mark.position.wrapping_add_signed(shift),
                &mark,
            )?,
        }))
    }

    fn run(&self) -> Option<Arc<Run>> {
        Some(lock(&self.place).start.as_ref()?.run.clone())
    }

    pub fn skipped(&self) -> u64 {
        self.run().map_or(0, |run| run.skipped())
    }

    pub fn stats(&self) -> Stats {
        let (run, place) = (self.run().unwrap_or_default(), lock(&self.place));
        Stats::of(&self.dataset, &run, place.starved, place.elapsed)
    }
}

/// The elements that are ready to be handed over.
#[derive(Default)]
struct Ready {
    nest: Option<Arc<Nest>>,
    parcels: Vec<Parcel>,
    /// The next one last.
    faults: Faults,
    len: usize,
    used: usize,
}

pub struct Iterator {
    progress: Arc<Progress>,
    /// With one, the dataset's counters are left alone.
    epoch: Option<u64>,
    /// States that were loaded into this dataset or those that it is made from.
    waiting: Vec<Weak<Waiting>>,
    cursor: Option<Cursor>,
    /// Whether `cursor` reads a stream that may gain random access, and with it more threads.
    provisional: bool,
    ready: Ready,
    /// The counters advance when this many more elements have been delivered.
    until_advance: Option<u8>,
    /// The element at `ready.used` is an error that has been raised once.
    raised: bool,
    began: Option<Instant>,
}

impl Iterator {
    pub fn new(dataset: Dataset, epoch: Option<u64>, waiting: Vec<Weak<Waiting>>) -> Result<Self> {
        for node in dataset.all() {
            node.op().check_start(node).map_err(|error| error.in_stage(node.label()))?;
        }
        Ok(Self {
            progress: Arc::new(Progress {
                dataset,
                place: Mutex::default(),
                since: 0.into(),
                generation: generation(),
            }),
            epoch,
            waiting,
            cursor: None,
            provisional: false,
            ready: Ready::default(),
            until_advance: None,
            raised: false,
            began: None,
        })
    }

    pub fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }

    /// The state that it would start from, if it were first used now.
    pub fn initial_state(&self) -> Result<State> {
        let (dataset, (epochs, loaded)) = (&self.progress.dataset, self.origin()?);
        loaded.map_or_else(|| State::at_start(dataset, epochs), Ok)
    }

    fn origin(&self) -> Result<(Vec<u64>, Option<State>)> {
        let dataset = &self.progress.dataset;
        if let Some(epoch) = self.epoch {
            return Ok((dataset.counting().map(|_| epoch).collect(), None));
        }
        let loaded = self.waiting.iter().find_map(|waiting| waiting.upgrade()?.get());
        loaded.iter().try_for_each(|state| state.check(dataset))?;
        Ok((dataset.epochs(), loaded))
    }

    fn begin(&mut self, epochs: Vec<u64>, plan: Dataset, mark: Mark, delivered: u64) {
        let dataset = &self.progress.dataset;
        // One rank's look at its first batch must not put it an epoch ahead of the others.
        let shared = dataset.all().iter().any(|node| node.traits().shards || node.traits().distributes);
        self.until_advance = self.epoch.is_none().then_some(if shared { 2 } else { 1 });
        let (run, shift) = (Run::new(dataset, &epochs), delivered.wrapping_sub(mark.position) as i64);
        (self.cursor, self.ready, self.raised) = (None, Ready::default(), false);
        let mut place = lock(&self.progress.place);
        *place = Place { start: Some(Start { epochs, plan, run }), mark, shift, ..Place::default() };
        self.progress.since.store(0, Relaxed);
    }

    pub fn load(&mut self, state: State) -> Result<()> {
        self.stop()?;
        let dataset = self.progress.dataset.clone();
        let site = Site::visiting(&dataset);
        site.prepare()?;
        state.elastic.map(|_| site.make_indexed()).transpose()?;
        // Now that caches are open, their lengths are known.
        state.check(&dataset)?;
        let (plan, mark) = match state.elastic {
            Some(elastic) => {
                let (plan, position) = elastic.resume(&dataset, state.delivered)?;
                (plan, Mark::at(position))
            }
            None => (dataset.clone(), Mark { position: state.delivered, restart: state.restart }),
        };
        if self.epoch.is_none() {
            dataset.set_epochs(state.epochs.iter().copied());
        }
        self.begin(state.epochs, plan, mark, state.delivered);
        Ok(())
    }

    fn advance_epochs(&mut self) {
        if self.until_advance.take().is_some() {
            let epochs = lock(&self.progress.place)
                .start
                .as_ref()
                .map(|start| start.epochs.clone())
                .unwrap_or_default();
            for ((_, counter), epoch) in self.progress.dataset.counting().zip(epochs) {
                // If the user has set another epoch since, that stands.
                let _ = counter.compare_exchange(epoch, epoch.wrapping_add(1), Relaxed, Relaxed);
            }
            self.waiting.iter().for_each(Waiting::clear);
        }
    }

    /// Whether `deliver` can be called without `fetch`.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        if self.raised {
            // The user has seen the error and goes on, so the element is now behind us.
            (self.raised, self.ready.used) = (false, self.ready.used + 1);
            self.progress.since.store(self.ready.used as u64, Relaxed);
        }
        self.ready.used < self.ready.len
    }

    /// Makes more elements ready, and says whether there were any. After an error it can be called again,
    /// and goes on from the last delivered element.
    pub fn fetch(&mut self) -> Result<bool> {
        let asked = Instant::now();
        let fetched = catching(|| self.read_chunk());
        let mut place = lock(&self.progress.place);
        (place.starved, place.elapsed) =
            (place.starved + asked.elapsed(), self.began.get_or_insert(asked).elapsed());
        drop(place);
        if !matches!(fetched, Ok(true)) {
            let stopped = self.stop();
            return fetched.and_then(|more| stopped.map(|()| more));
        }
        fetched
    }

    fn read_chunk(&mut self) -> Result<bool> {
        if lock(&self.progress.place).start.is_none() {
            match self.origin()? {
                (_, Some(state)) => self.load(state)?,
                (epochs, None) => self.begin(epochs, self.progress.dataset.clone(), Mark::default(), 0),
            }
        }
        self.ready = Ready::default();
        let place = lock(&self.progress.place);
        let Some(start) = place.start.as_ref().filter(|_| !place.ended) else { return Ok(false) };
        let (site, mark) = (
            Site::root(&start.plan, start.run.clone()),
            place.mark.advanced(self.progress.since.load(Relaxed)),
        );
        drop(place);
        if self.provisional && site.node.is_indexed() {
            self.cursor = None;
        }
        let cursor = match &mut self.cursor {
            Some(cursor) => cursor,
            None => {
                site.prepare()?;
                self.provisional = site.node.access() == Access::OnceBuilt && !site.node.is_indexed();
                self.cursor.insert(site.open(Pass::default(), &mark)?)
            }
        };
        let mark = cursor.mark();
        let Some(rows) = cursor.next(usize::MAX)? else {
            lock(&self.progress.place).ended = true;
            self.advance_epochs();
            return Ok(false);
        };
        let (nest, len) = (rows.nest().cloned(), rows.len());
        let (good, mut faults) = rows.split_faults();
        faults.reverse();
        self.ready = Ready { nest, parcels: good.into_parcels()?, faults, len, used: 0 };
        let mut place = lock(&self.progress.place);
        place.mark = mark;
        self.progress.since.store(0, Relaxed);
        Ok(true)
    }

    /// Hands the next element to `receive`, which takes one cell from each parcel.
    #[inline]
    pub fn deliver<T, E: From<Error>>(
        &mut self,
        receive: impl FnOnce(&Arc<Nest>, &mut [Parcel]) -> Result<T, E>,
    ) -> Result<T, E> {
        // The error is not kept: its traceback may refer to this iterator.
        if let Some((_, error)) = self.ready.faults.pop_if(|(row, _)| *row == self.ready.used) {
            self.raised = error.is_skippable();
            if !self.raised {
                (self.cursor, self.ready) = (None, Ready::default());
            }
            return Err(error.into());
        }
        let nest = self.ready.nest.as_ref().expect("the row is good");
        let element = receive(nest, &mut self.ready.parcels).inspect_err(|_| {
            // The parcels may be out of step now, so the element is made again.
            (self.cursor, self.ready.len) = (None, 0);
        })?;
        self.ready.used += 1;
        self.progress.since.store(self.ready.used as u64, Relaxed);
        match &mut self.until_advance {
            Some(1) => self.advance_epochs(),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(element)
    }

    /// Whether `stop` may have to wait for a disk.
    pub fn has_work_to_flush(&self) -> bool {
        self.progress.run().is_some_and(|run| run.has_work_to_flush())
    }

    /// Cancels the work ahead, and puts what caches have computed on disk.
    pub fn stop(&mut self) -> Result<()> {
        (self.cursor, self.ready, self.raised) = (None, Ready::default(), false);
        self.progress.run().map_or(Ok(()), |run| run.release())
    }
}

//! Jobs that run on a pool and come back in order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::pool::Awaiting;
use super::{Pool, TICK, job};
use crate::Result;
use crate::error::catching;
use crate::process::{lock, wait};

/// Waking a thread costs about this much, so one that expects work soon stays awake.
const SPIN: Duration = Duration::from_micros(50);
/// After this long, a worker makes way for other rings on its pool.
const TURN: Duration = Duration::from_millis(2);

type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// Dropping it cancels what has not finished.
pub struct Ring<T>(Arc<Shared<T>>);

struct Shared<T> {
    pool: Pool,
    state: Mutex<State<T>>,
    finished: Condvar,
    /// These two let a spinning thread watch for news without taking the lock.
    pushes: AtomicU64,
    finishes: AtomicU64,
    cancelled: Arc<AtomicBool>,
}

struct State<T> {
    waiting: VecDeque<Job<T>>,
    /// One for each job that has been started and not popped; the first is job number `popped`.
    results: VecDeque<Option<Result<T>>>,
    popped: u64,
    running: usize,
    /// The most jobs that may run at once.
    width: usize,
    workers: usize,
    consumer_helps: bool,
    consumer_sleeps: bool,
    urgent: bool,
}

impl<T: Send + 'static> Ring<T> {
    pub fn new(pool: &Pool, width: usize) -> Self {
        let state = State {
            waiting: VecDeque::new(),
            results: VecDeque::new(),
            popped: 0,
            running: 0,
            width,
            workers: 0,
            consumer_helps: false,
            consumer_sleeps: false,
            urgent: false,
        };
        Self(Arc::new(Shared {
            pool: pool.clone(),
            state: Mutex::new(state),
            finished: Condvar::new(),
            pushes: AtomicU64::new(0),
            finishes: AtomicU64::new(0),
            cancelled: Arc::default(),
        }))
    }

    /// Runs jobs that somebody is waiting for, as many at once as the pool allows.
    pub fn run_all<J>(pool: &Pool, jobs: impl IntoIterator<Item = J>) -> Result<Vec<T>>
    where
        J: FnOnce() -> Result<T> + Send + 'static,
    {
        let mut ring = Self::new(pool, pool.size());
        lock(&ring.0.state).urgent = true;
        jobs.into_iter().try_for_each(|job| ring.push(job))?;
        std::iter::from_fn(|| ring.pop().transpose()).collect()
    }

    /// Lets the consumer run jobs while it would otherwise wait. It then counts as one of the pool's threads.
    pub fn set_consumer_helps(&mut self, helps: bool) {
        lock(&self.0.state).consumer_helps = helps;
    }

    pub fn set_width(&mut self, width: usize) {
        lock(&self.0.state).width = width;
    }

    /// How many jobs have been pushed and not popped.
    pub fn len(&self) -> usize {
        let state = lock(&self.0.state);
        state.waiting.len() + state.results.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn push(&mut self, job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<()> {
        let mut state = lock(&self.0.state);
        state.waiting.push_back(Box::new(job));
        self.0.pushes.fetch_add(1, Ordering::Release);
        self.0.recruit(state)
    }

    /// For jobs whose results nobody needs. Returns whether all have finished.
    pub fn discard_finished(&mut self) -> bool {
        let mut state = lock(&self.0.state);
        while state.results.front().is_some_and(Option::is_some) {
            state.results.pop_front();
            state.popped += 1;
        }
        state.results.is_empty() && state.waiting.is_empty()
    }

    /// The oldest job's result. After an error, the ring must be dropped.
    pub fn pop(&mut self) -> Result<Option<T>> {
        let shared = &self.0;
        let (mut spun, mut awaiting) = (false, None::<Awaiting>);
        loop {
            let mut state = lock(&shared.state);
            if let Some(result) = state.results.front_mut().and_then(Option::take) {
                state.results.pop_front();
                state.popped += 1;
                return result.map(Some);
            }
            if state.results.is_empty() && state.waiting.is_empty() {
                return Ok(None);
            }
            // Pools that wait for each other in a circle would never move.
            let deadlocked = || awaiting.as_ref().is_some_and(Awaiting::is_circular);
            if (state.consumer_helps || shared.pool.is_current() || deadlocked())
                && let Some((number, job)) = state.start()
            {
                drop(state);
                awaiting = None;
                let result = job::waiting(|| catching(job));
                // An interrupt must not queue behind results that are still being made.
                let interrupted = result.as_ref().err().filter(|error| !error.is_in_order()).cloned();
                shared.recruit(shared.finish(number, result))?;
                interrupted.map_or(Ok(()), Err)?;
            } else if !spun {
                let seen = shared.finishes.load(Ordering::Acquire);
                drop(state);
                spun = !job::waiting(|| spin_while(|| shared.finishes.load(Ordering::Acquire) == seen));
                awaiting = awaiting.or_else(|| Awaiting::begin(Some(&shared.pool)));
            } else {
                state.consumer_sleeps = true;
                let mut state = job::waiting(|| wait(&shared.finished, state, TICK));
                state.consumer_sleeps = false;
                drop(state);
                job::check()?;
            }
        }
    }
}

/// Whether `unchanged` stopped being true in time.
fn spin_while(unchanged: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while unchanged() {
        if start.elapsed() > SPIN {
            return false;
        }
        (0..16).for_each(|_| std::hint::spin_loop());
    }
    true
}

impl<T> State<T> {
    fn start(&mut self) -> Option<(u64, Job<T>)> {
        let job = (self.running < self.width).then(|| self.waiting.pop_front())??;
        self.running += 1;
        self.results.push_back(None);
        Some((self.popped + self.results.len() as u64 - 1, job))
    }
}

impl<T: Send + 'static> Shared<T> {
    /// Calls one more worker, if there is something for it to do.
    fn recruit(self: &Arc<Self>, mut state: MutexGuard<State<T>>) -> Result<()> {
        let threads = (self.pool.size() - usize::from(state.consumer_helps)).max(1);
        let useful = state.width.min(threads).min(state.running + state.waiting.len());
        if state.waiting.is_empty() || state.workers >= useful {
            return Ok(());
        }
        state.workers += 1;
        let (shared, urgent) = (self.clone(), state.urgent);
        drop(state);
        self.pool.spawn(urgent, move || shared.work())
    }

    fn finish(&self, number: u64, result: Result<T>) -> MutexGuard<'_, State<T>> {
        let mut state = lock(&self.state);
        let slot = (number - state.popped) as usize;
        state.results[slot] = Some(result);
        state.running -= 1;
        self.finishes.fetch_add(1, Ordering::Release);
        if state.consumer_sleeps && slot == 0 {
            self.finished.notify_one();
        }
        state
    }

    fn work(self: Arc<Self>) {
        let (start, mut state, mut patient) = (Instant::now(), lock(&self.state), true);
        loop {
            let crowded = state.consumer_helps && state.workers >= self.pool.size().max(2);
            if crowded || self.cancelled.load(Ordering::Relaxed) {
                break;
            } else if let Some((number, job)) = state.start() {
                drop(state);
                let result = job::cancellable(&self.cancelled, || catching(job));
                let make_way = start.elapsed() > TURN && self.pool.has_queued_jobs();
                (state, patient) = (self.finish(number, result), true);
                if make_way {
                    break;
                }
            } else if patient && !state.urgent {
                let seen = self.pushes.load(Ordering::Acquire);
                drop(state);
                patient = spin_while(|| self.pushes.load(Ordering::Acquire) == seen);
                state = lock(&self.state);
            } else {
                break;
            }
        }
        state.workers -= 1;
        if state.running < state.width {
            // The pool is running, so this cannot fail.
            let _ = self.recruit(state);
        }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
        let mut state = lock(&self.0.state);
        let unstarted = std::mem::take(&mut state.waiting);
        let unread: Vec<_> = state.results.iter_mut().filter_map(Option::take).collect();
        drop(state);
        drop((unstarted, unread));
    }
}

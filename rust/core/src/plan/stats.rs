//! Where an iterator's time goes. Clocks are read per chunk, never per element.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Indexed, Node, Run};
use crate::data::Rows;
use crate::order::Keys;
use crate::{Result, exec, os};

thread_local! {
    /// The meter that this thread is in, so that a stage which runs its own job counts the thread once.
    static INSIDE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[derive(Default)]
pub struct Meter {
    label: Arc<str>,
    /// For a stage of a nested dataset: the meter of the stage that made it, which gets its time.
    outer: Option<Arc<Meter>>,
    /// The processor time of functions that run on several threads.
    cpu_nanos: AtomicU64,
    elements: AtomicU64,
    busy_nanos: AtomicU64,
    wait_nanos: AtomicU64,
    active: AtomicU64,
    most_active: AtomicU64,
    /// If not 0, how many threads can work in it; any others only wait for them.
    workers: AtomicU64,
}

impl Meter {
    pub(super) fn new(label: Arc<str>) -> Self {
        Self { label, ..Self::default() }
    }

    pub(super) fn nested(label: Arc<str>, outer: Arc<Self>) -> Self {
        Self { outer: Some(outer), ..Self::new(label) }
    }

    pub fn measure_cpu<T>(&self, work: impl FnOnce() -> T) -> T {
        let (before, result) = (os::thread_cpu_time(), work());
        self.cpu_nanos.fetch_add((os::thread_cpu_time() - before).as_nanos() as u64, Relaxed);
        result
    }

    /// Runs some of the stage's work. To the stage that called it, all of that time is a wait.
    pub fn measure<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.outer.as_deref().unwrap_or(self).time(work).map_err(|error| error.in_stage(&self.label))
    }

    fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let this = std::ptr::from_ref(self).addr();
        let outer = INSIDE.replace(this);
        let entering = u64::from(outer != this);
        self.most_active.fetch_max(self.active.fetch_add(entering, Relaxed) + entering, Relaxed);
        let result = exec::waiting(|| {
            let (idle, start) = (exec::idle(), Instant::now());
            let result = work();
            let waited = exec::idle() - idle;
            self.busy_nanos.fetch_add(start.elapsed().saturating_sub(waited).as_nanos() as u64, Relaxed);
            self.wait_nanos.fetch_add(entering * waited.as_nanos() as u64, Relaxed);
            result
        });
        self.active.fetch_sub(entering, Relaxed);
        INSIDE.set(outer);
        result
    }

    pub fn set_workers(&self, workers: usize) {
        self.workers.store(workers as u64, Relaxed);
    }

    pub(super) fn count(&self, elements: usize) {
        self.elements.fetch_add(elements as u64, Relaxed);
    }
}

pub(super) struct Metered {
    pub indexed: Arc<dyn Indexed>,
    pub meter: Arc<Meter>,
}

impl Indexed for Metered {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        self.meter.measure(|| self.indexed.gather(keys)).inspect(|rows| self.meter.count(rows.len()))
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        self.indexed.announce(keys)
    }

    fn foresee(&self, keys: Keys) {
        self.indexed.foresee(keys);
    }
}

pub struct StageStats {
    pub label: String,
    pub elements: u64,
    /// Its own work, summed over threads.
    pub busy: Duration,
    /// Waiting for its inputs, or for the GIL.
    pub waited: Duration,
    /// The most threads that were in it at once.
    pub threads: u64,
    cpu: Duration,
}

impl StageStats {
    /// How long it would take if nothing held it up. Functions whose threads stood still for much of their
    /// time were taking turns at the GIL, so their processor time does not divide.
    fn span(&self) -> Duration {
        let serial = if self.busy > self.cpu.mul_f64(1.3) { self.cpu } else { Duration::ZERO };
        serial.max(self.busy / self.threads as u32)
    }
}

pub struct Stats {
    pub stages: Vec<StageStats>,
    /// How long the loop has waited in `next`, and how long it has run.
    pub starved: Duration,
    pub elapsed: Duration,
}

impl Stats {
    pub fn of(dataset: &Node, run: &Run, starved: Duration, elapsed: Duration) -> Self {
        let mut nodes = dataset.all();
        let mut seen = rustc_hash::FxHashSet::default();
        nodes.retain(|node| !node.traits().transparent && seen.insert(node.id()));
        let stage = |meter: Arc<Meter>| StageStats {
            label: meter.label.to_string(),
            elements: meter.elements.load(Relaxed),
            cpu: Duration::from_nanos(meter.cpu_nanos.load(Relaxed)),
            busy: Duration::from_nanos(meter.busy_nanos.load(Relaxed)),
            waited: Duration::from_nanos(meter.wait_nanos.load(Relaxed)),
            threads: match meter.workers.load(Relaxed) {
                0 => meter.most_active.load(Relaxed),
                workers => meter.most_active.load(Relaxed).min(workers),
            }
            .max(1),
        };
        Self { stages: nodes.into_iter().map(|node| run.meter(node)).map(stage).collect(), starved, elapsed }
    }

    /// The stage whose own work takes longest, given its threads.
    pub fn bottleneck(&self) -> Option<&StageStats> {
        let worked = self.stages.iter().filter(|stage| stage.elements > 0);
        worked.max_by_key(|stage| stage.span())
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.stages.iter().map(|stage| stage.label.chars().count()).max().unwrap_or(0);
        writeln!(
            f,
            "{:width$}  {:>12}  {:>9}  {:>9}  threads",
            "stage", "elements", "busy (s)", "waits (s)"
        )?;
        for StageStats { label, elements, busy, waited, threads, .. } in &self.stages {
            let (busy, waited) = (busy.as_secs_f64(), waited.as_secs_f64());
            writeln!(f, "{label:width$}  {elements:>12}  {busy:>9.3}  {waited:>9.3}  {threads:>7}")?;
        }
        let Some(slowest) = self.bottleneck() else { return f.write_str("nothing has been read yet") };
        let share = 100.0 * self.starved.as_secs_f64() / self.elapsed.as_secs_f64().max(f64::MIN_POSITIVE);
        writeln!(f, "the loop waited for data {share:.1}% of the time")?;
        write!(f, "bottleneck: {}", slowest.label)
    }
}

//! How many elements to make in one go, and how many such tasks to have under way.

use std::time::Duration;

/// A task's output should still be in the processor's cache when it is read.
const TASK_BYTES: usize = 1 << 20;
const AHEAD_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Pace {
    python: bool,
    target: Duration,
    most: usize,
    task_bytes: usize,
    rows: usize,
    row_bytes: usize,
    row_time: Duration,
    settled: bool,
    seen: usize,
}

impl Pace {
    pub const HUGE: usize = 6 << 20;
    pub const MOST_TASKS: usize = 1024;

    /// Starts at one element. Python gets longer tasks, to take the GIL less often, but fewer elements,
    /// since a function can turn slow without warning.
    pub fn new(python: bool) -> Self {
        let (micros, most) = if python { (2000, 256) } else { (200, 4096) };
        let target = Duration::from_micros(micros);
        Self {
            python,
            target,
            most,
            task_bytes: TASK_BYTES,
            rows: 1,
            row_bytes: 0,
            row_time: Duration::ZERO,
            settled: false,
            seen: 0,
        }
    }

    /// For work whose results nobody waits for one by one.
    pub fn bulk(python: bool, target: Duration) -> Self {
        Self { target, most: if python { 1024 } else { 1 << 16 }, task_bytes: 2 << 20, ..Self::new(python) }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Whether tasks have stopped growing by leaps, and so are worth another thread's attention.
    pub fn is_settled(&self) -> bool {
        self.settled
    }

    /// Whether a task takes so long that the consumer should not be caught in the middle of one.
    pub fn is_slow(&self) -> bool {
        self.row_time > Duration::from_millis(2)
    }

    /// Whether one element is so large, and so quickly made, that all threads should copy it together.
    pub fn is_huge(&self) -> bool {
        self.row_bytes >= Self::HUGE && !self.is_slow()
    }

    /// Every column adds to a task's fixed cost, so wide elements get longer tasks.
    pub fn allow_for(&mut self, columns: usize) {
        self.target = self.target.max(Duration::from_micros(10) * columns.min(500) as u32);
    }

    pub fn observe(&mut self, rows: usize, time: Duration, bytes: usize) {
        if rows == 0 {
            return;
        }
        let stretch = if self.python && super::is_contended() { 4 } else { 1 };
        self.row_bytes = bytes / rows;
        self.row_time = time / rows as u32;
        let by_time = self.target.as_nanos() as usize * rows / (time.as_nanos() as usize).max(1);
        let ideal = (stretch * by_time)
            .min(stretch * self.task_bytes / self.row_bytes.max(1))
            .clamp(1, stretch * self.most);
        self.settled |= ideal <= 8 * rows;
        self.seen = self.seen.saturating_add(rows);
        // A function has to earn trust: what waits on one slow call stays small beside what has been delivered.
        self.rows = ideal.min(if self.python { (self.seen / 8).max(1) } else { 8 * rows.max(self.rows / 8) });
    }

    /// How many tasks to have under way for `width` threads, with at least `elements` made ahead.
    pub fn depth(&self, width: usize, elements: usize) -> usize {
        let affordable = AHEAD_BYTES / (self.rows * self.row_bytes).max(1);
        // Huge batches are copied by all threads at once, so a few of them keep the pool busy.
        let least = if self.is_huge() { 2 } else { width + 1 };
        affordable.clamp(least, 4 * width).max(elements.div_ceil(self.rows)).min(Self::MOST_TASKS.max(least))
    }
}

//! A bound on the bytes that one step takes from the step before it at a time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const BYTES: usize = 4 << 20;

/// Without it, a batch of small results would have all its large intermediates in memory at once.
pub struct Ration {
    rows: AtomicUsize,
    least: usize,
}

impl Ration {
    /// It allows `least` rows until it has seen some, and never fewer.
    pub fn new(least: usize) -> Self {
        Self { rows: least.into(), least }
    }

    pub fn rows(&self) -> usize {
        self.rows.load(Relaxed)
    }

    /// Powers of two keep it steady while sizes vary a little.
    pub fn observe(&self, rows: usize, bytes: usize) {
        let affordable = BYTES / (bytes / rows.max(1)).max(1);
        let allowed = (1 << affordable.max(1).ilog2()).max(self.least);
        if rows > 0 && allowed != self.rows() {
            self.rows.store(allowed, Relaxed);
        }
    }
}

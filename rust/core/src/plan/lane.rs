//! Which threads may run a part of a pipeline.

use crate::exec::Pool;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Python {
    #[default]
    Never,
    /// Only for rows that a cache lacks.
    OnMiss,
    Always,
}

#[derive(Clone, Default)]
pub struct Lane {
    pub python: Python,
    /// A function in it must be called on the thread that reads it.
    pub bound: bool,
    /// Unless it is bound, the threads that it runs on. `None` leaves native work to the default pool.
    pub pool: Option<Pool>,
    /// Something in it is worth doing ahead.
    pub heavy: bool,
    /// It has a generator, whose next element may depend on what the loop does with this one.
    pub live: bool,
}

impl Lane {
    pub(super) fn join(self, other: Self) -> Self {
        Self {
            python: self.python.max(other.python),
            bound: self.bound || other.bound,
            pool: self.pool.or(other.pool),
            heavy: self.heavy || other.heavy,
            live: self.live || other.live,
        }
    }
}

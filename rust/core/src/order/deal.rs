//! Cutting elements into steps, and each step into the batches of the ranks.
//!
//! A step is a consecutive range, so what all ranks have consumed is always a prefix of the input.

use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Deal {
    pub batch_size: u64,
    pub world_size: u64,
    pub drop_remainder: bool,
    /// Whether a rank may get nothing in the last step, because its batch is padded.
    pub pad: bool,
}

impl Deal {
    pub fn step_size(self) -> u64 {
        self.batch_size.saturating_mul(self.world_size)
    }

    pub fn steps(self, length: u64) -> u64 {
        if self.drop_remainder { length / self.step_size() } else { length.div_ceil(self.step_size()) }
    }

    /// Whether every rank can have a batch in every step.
    pub fn is_possible(self, length: u64) -> bool {
        self.pad || length / self.world_size >= self.steps(length)
    }

    /// The first element of a step. The last step borrows from the one before, to have one for each rank.
    #[inline]
    pub fn start(self, step: u64, length: Option<u64>) -> u64 {
        let regular = step.saturating_mul(self.step_size());
        match length {
            Some(length) if regular >= length => length,
            Some(length) if !self.pad && !self.drop_remainder && length - regular < self.world_size => {
                length.saturating_sub(self.world_size)
            }
            _ => regular,
        }
    }

    pub fn step(self, step: u64, length: Option<u64>) -> Range<u64> {
        self.start(step, length)..self.start(step + 1, length)
    }

    /// One rank's part of a step; the parts differ in size by one at most.
    #[inline]
    pub fn share(self, step: Range<u64>, rank: u64) -> Range<u64> {
        if self.world_size == 1 {
            return step;
        }
        let (each, extra) =
            ((step.end - step.start) / self.world_size, (step.end - step.start) % self.world_size);
        let start = |rank: u64| step.start + rank * each + rank.min(extra);
        start(rank)..start(rank + 1)
    }
}

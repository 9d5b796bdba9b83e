//! What is asked of an indexed stage: a (pass, position) for each row, since a batch can straddle passes.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::hash;

/// The rounds of all the enclosing `repeat`s.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Pass {
    /// A hash of all the rounds, which is 0 if they all are.
    pub id: u64,
    /// The sum of the rounds: it goes up by one from each pass to the next.
    pub turn: u64,
}

impl Pass {
    pub fn round(self, round: u64) -> Self {
        let id = if self.id == 0 && round == 0 { 0 } else { hash::mix(self.id, round) };
        Self { id, turn: self.turn.wrapping_add(round) }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Keys {
    pub positions: Vec<u64>,
    /// Each pass, and where its run of positions ends.
    runs: SmallVec<[(Pass, usize); 2]>,
}

impl Keys {
    pub fn new(pass: Pass, positions: Vec<u64>) -> Self {
        Self { runs: smallvec![(pass, positions.len())], positions }
    }

    pub fn range(pass: Pass, positions: Range<u64>) -> Self {
        Self::new(pass, positions.collect())
    }

    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// Fails, rather than aborts, if a batch is too large for memory.
    pub fn reserve(&mut self, count: usize) -> crate::Result<()> {
        self.positions.try_reserve(count).map_err(|_| crate::Error::out_of_memory(count.saturating_mul(8)))
    }

    /// The pass and the first position, if the keys are consecutive.
    pub fn as_range(&self) -> Option<(Pass, u64)> {
        let (&[(pass, _)], &first) = (&self.runs[..], self.positions.first()?) else { return None };
        self.positions
            .iter()
            .zip(first..)
            .all(|(position, expected)| *position == expected)
            .then_some((pass, first))
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let (mut keys, mut start) = (Self::default(), 0);
        for &(pass, end) in &self.runs {
            let inside = start.max(rows.start)..end.min(rows.end);
            if !inside.is_empty() {
                keys.extend(pass, self.positions[inside].iter().copied());
            }
            start = end;
        }
        keys
    }

    pub fn extend(&mut self, pass: Pass, positions: impl IntoIterator<Item = u64>) {
        self.positions.extend(positions);
        self.end_run(pass, self.positions.len());
    }

    fn end_run(&mut self, pass: Pass, end: usize) {
        match self.runs.last_mut() {
            Some((last, last_end)) if *last == pass => *last_end = end,
            _ => self.runs.push((pass, end)),
        }
    }

    /// The positions of each pass in turn.
    pub fn runs(&self) -> impl Iterator<Item = (Pass, &[u64])> {
        let mut start = 0;
        self.runs
            .iter()
            .map(move |&(pass, end)| (pass, &self.positions[std::mem::replace(&mut start, end)..end]))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Pass, u64)> {
        self.runs().flat_map(|(pass, positions)| positions.iter().map(move |&position| (pass, position)))
    }

    /// Lets `change` rewrite the positions of each pass in turn.
    pub fn rewrite(mut self, mut change: impl FnMut(Pass, &mut [u64])) -> Self {
        let mut start = 0;
        for &(pass, end) in &self.runs {
            change(pass, &mut self.positions[std::mem::replace(&mut start, end)..end]);
        }
        self
    }

    /// The keys that these stand for in an input of `length` that is read round after round.
    pub fn into_rounds(mut self, length: u64) -> Self {
        let mut at = 0;
        for (pass, end) in std::mem::take(&mut self.runs) {
            while at < end {
                let round = self.positions[at] / length;
                let (first, rest) = (round * length, &mut self.positions[at..end]);
                let inside = |position: &u64| position.wrapping_sub(first) < length;
                // Whole blocks are tested without a branch per position, so that the test vectorises.
                let blocks =
                    rest.chunks(16).take_while(|block| block.iter().fold(true, |all, p| all & inside(p)));
                let sure: usize = blocks.map(<[u64]>::len).sum();
                let count = sure + rest[sure..].iter().take_while(|position| inside(position)).count();
                rest[..count].iter_mut().for_each(|position| *position -= first);
                at += count;
                self.end_run(pass.round(round), at);
            }
        }
        self
    }
}

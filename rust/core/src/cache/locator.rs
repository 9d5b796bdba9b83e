//! Which part of a cache holds each row.

use rustc_hash::FxHashMap;

/// A part's number in the high half, and a record's number within it in the low half.
pub type Location = u64;

pub const ABSENT: Location = u64::MAX;
const PAGE: u64 = 64;
/// Shorter runs go in pages, unless they begin a part or continue a run.
const SHORTEST_RUN: usize = 32;

pub fn location(part: usize, record: usize) -> Location {
    (part as u64) << 32 | record as u64
}

#[derive(Clone, Copy)]
struct Run {
    first: u64,
    end: u64,
    location: Location,
}

/// Rows that were stored in order cost next to nothing, and the others about eight bytes each.
#[derive(Clone, Default)]
pub struct Locator {
    /// Sorted and disjoint.
    runs: Vec<Run>,
    pages: FxHashMap<u64, Box<[Location; PAGE as usize]>>,
    count: u64,
}

impl Locator {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_mixed(&self) -> bool {
        !self.pages.is_empty()
    }

    #[inline]
    pub fn get(&self, row: u64) -> Location {
        let paged = || self.pages.get(&(row / PAGE)).map_or(ABSENT, |page| page[(row % PAGE) as usize]);
        self.get_in_runs(row).unwrap_or_else(paged)
    }

    #[inline]
    fn get_in_runs(&self, row: u64) -> Option<Location> {
        let run = self.runs[self.runs.partition_point(|run| run.first <= row).checked_sub(1)?];
        (row < run.end).then(|| run.location + (row - run.first))
    }

    /// Among rows stored in order: whether `row` is there, and the first row after it that differs in that.
    pub fn stretch(&self, row: u64) -> (bool, u64) {
        let later = &self.runs[self.runs.partition_point(|run| run.end <= row)..];
        match later.first() {
            Some(run) if run.first <= row => {
                let joined = later.windows(2).take_while(|pair| pair[0].end == pair[1].first).count();
                (true, later[joined].end)
            }
            next => (false, next.map_or(u64::MAX, |run| run.first)),
        }
    }

    /// Notes that `rows` are in consecutive records from `start` on. A row keeps its first location.
    pub fn insert(&mut self, rows: &[u64], mut start: Location) {
        for run in rows.chunk_by(|row, next| row + 1 == *next) {
            let continues = || {
                run[0]
                    .checked_sub(1)
                    .and_then(|row| self.get_in_runs(row))
                    .is_some_and(|last| last + 1 == start)
            };
            if run.len() >= SHORTEST_RUN || start as u32 == 0 || continues() {
                self.insert_run(run[0], run.len() as u64, start);
            } else {
                run.iter().zip(start..).for_each(|(&row, location)| self.insert_one(row, location));
            }
            start += run.len() as u64;
        }
    }

    fn insert_one(&mut self, row: u64, location: Location) {
        if self.get(row) == ABSENT {
            self.pages.entry(row / PAGE).or_insert_with(|| Box::new([ABSENT; _]))[(row % PAGE) as usize] =
                location;
            self.count += 1;
        }
    }

    pub fn insert_run(&mut self, first: u64, count: u64, start: Location) {
        let (mut row, end) = (first, first + count);
        while row < end {
            let at = self.runs.partition_point(|run| run.end <= row);
            let free_until = self.runs.get(at).map_or(end, |run| run.first.min(end));
            if free_until <= row {
                row = self.runs[at].end;
                continue;
            }
            let paged = if self.pages.is_empty() {
                0
            } else {
                (row..free_until).filter(|row| self.get(*row) != ABSENT).count()
            };
            self.count += free_until - row - paged as u64;
            let location = start + (row - first);
            match at.checked_sub(1).map(|before| &mut self.runs[before]) {
                Some(run) if run.end == row && run.location + (run.end - run.first) == location => {
                    run.end = free_until
                }
                _ => self.runs.insert(at, Run { first: row, end: free_until, location }),
            }
            row = free_until;
        }
    }
}

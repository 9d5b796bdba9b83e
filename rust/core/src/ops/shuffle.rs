//! `shuffle`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Result;
use crate::data::Rows;
use crate::exec::Pace;
use crate::order::{Keys, Pass, Permutation, Windows};
use crate::plan::{
    Access, Chunk, Cursor, Dataset, Effort, Env, Indexed, Length, Mark, Node, Op, Options, Randomness,
    Reorder, Restart, Site, Stream, Traits,
};

pub fn shuffle(
    input: Dataset,
    buffer_size: Option<i64>,
    seed: u64,
    reshuffle: bool,
    options: Options,
) -> Result<Dataset> {
    // tf.data's way to ask for everything is to pass the cardinality, which may be a negative code.
    let size = buffer_size
        .filter(|size| *size != -2)
        .map(|size| super::positive("buffer_size", size))
        .transpose()?;
    Node::new(Shuffle { size, seed, reshuffle }, vec![input], options)
}

pub(super) struct Shuffle {
    size: Option<u64>,
    seed: u64,
    reshuffle: bool,
}

impl Op for Shuffle {
    fn kind(&self) -> &'static str {
        "shuffle"
    }

    fn traits(&self) -> Traits {
        let randomness = Randomness::of(self.reshuffle && self.size != Some(1));
        Traits { builds_input: true, keeps_steps: true, divisible: true, randomness, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        let size = self.size.map(|size| format!("{size}, ")).unwrap_or_default();
        format!("{size}seed={}{}", self.seed, if self.reshuffle { "" } else { ", same each pass" })
    }

    fn access(&self, node: &Node, input: Access) -> Result<Access> {
        match (self.size, node.input().length(Effort::Known)?) {
            (None, Length::Infinite) => {
                fail!(
                    Value,
                    "an endless dataset cannot be shuffled whole. Shuffle before repeat(), or give a buffer_size."
                )
            }
            (None, _) if input == Access::Sequential => fail!(
                Value,
                "this input can only be read in order, so it cannot be shuffled whole. Give a buffer_size, or \
                 put cache() before shuffle()."
            ),
            _ => Ok(input),
        }
    }

    fn environment(&self, env: &mut Env) {
        env.locality = env.locality.min(match self.size {
            Some(1) => u64::MAX,
            Some(size) => Windows::new(size).block(),
            None => 1,
        });
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let (input, seed) = (site.input(), site.seed(self.seed));
        match (self.size, input.length()?) {
            (Some(1), _) => input.indexed(),
            (size, Some(length)) if size.is_none_or(|size| size >= length) => {
                Reorder::of(&input, move |keys| {
                    keys.rewrite(|pass, positions| Permutation::new(length, seed.of(pass)).apply(positions))
                })
            }
            (size, length) => {
                let windows = Windows::new(size.expect("an endless input has a size"));
                let (input, latest) = (input.indexed()?, AtomicU64::new(u64::MAX));
                Ok(Reorder::over(input.clone(), move |keys| {
                    keys.rewrite(|pass, positions| {
                        // A disk fetches the next window while this one is read.
                        let next = positions.last().map_or(0, |last| last / windows.size() + 1);
                        if let Some(length) = length.filter(|_| latest.swap(next, Ordering::Relaxed) != next)
                        {
                            input.foresee(Keys::new(pass, windows.blocks_of(seed.of(pass), length, next)));
                        }
                        windows.apply(seed.of(pass), length, positions);
                    })
                }))
            }
        }
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let input = site.open_input(pass, from)?;
        Ok(Box::new(Windowed {
            size: self.size.expect("a stream has a size"),
            key: site.seed(self.seed).of(pass),
            start: input.mark(),
            input,
            window: Rows::default(),
            order: Vec::new(),
            used: 0,
        }))
    }
}

/// Reads a window, then gives it out in a random order. It restarts at the window's beginning.
struct Windowed {
    size: u64,
    key: u64,
    input: Cursor,
    start: Mark,
    window: Rows,
    order: Vec<u64>,
    used: usize,
}

impl Windowed {
    fn refill(&mut self) -> Result<()> {
        (self.start, self.window, self.used) = (self.input.mark(), Rows::default(), 0);
        let (mut parts, mut missing, mut pace) = (Vec::new(), self.size, Pace::new(false));
        while missing > 0
            && let Some(rows) = self.input.next_paced(&mut pace, missing)?
        {
            rows.check_alive()?;
            missing -= rows.len() as u64;
            // Rows that a filter has thinned out would otherwise pin the chunks that they came from.
            parts.push(rows.compacted()?);
        }
        self.window = Rows::concat(parts)?;
        self.order = (0..self.window.len() as u64).collect();
        Windows::within(self.key, self.start.position / self.size, self.order.len() as u64)
            .apply(&mut self.order);
        Ok(())
    }
}

impl Stream for Windowed {
    fn next(&mut self, want: usize) -> Chunk {
        if self.used == self.order.len() {
            self.refill()?;
        }
        let picks = &self.order[self.used..self.order.len().min(self.used + want)];
        self.used += picks.len();
        Ok((!picks.is_empty()).then(|| self.window.pick(picks.to_vec())))
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        let start = if self.used == self.order.len() { self.input.mark() } else { self.start.clone() };
        Restart::new(start.position, [], [start])
    }
}

//! `shard`, `take` and `skip`: evenly spaced elements of the input.

use std::sync::Arc;

use super::Repeat;
use super::shuffle::Shuffle;
use crate::Result;
use crate::data::Rows;
use crate::order::Pass;
use crate::plan::{
    Chunk, Cursor, Dataset, Effort, Env, Indexed, Length, Node, Op, Options, Randomness, Reorder, Restart,
    Site, Stream, Traits,
};

pub fn shard(
    input: Dataset,
    num_shards: i64,
    index: i64,
    require_non_empty: bool,
    options: Options,
) -> Result<Dataset> {
    let step = super::positive("num_shards", num_shards)?;
    if !(0..num_shards).contains(&index) {
        fail!(Value, "index must be from 0 to {} for {num_shards} shards, not {index}.", num_shards - 1);
    }
    let least = if require_non_empty { step } else { 0 };
    Node::new(Slice { kind: "shard", start: index as u64, step, limit: None, least }, vec![input], options)
}

pub fn take(input: Dataset, count: i64, options: Options) -> Result<Dataset> {
    Node::new(Slice::taking(super::count("count", count)?), vec![input], options)
}

pub fn skip(input: Dataset, count: i64, options: Options) -> Result<Dataset> {
    let count = super::count("count", count)?;
    if count.is_some_and(|count| count > 0) {
        refuse_leak(&input, "skip")?;
    }
    let slice =
        Slice { kind: "skip", start: count.unwrap_or(0), ..Slice::taking(count.map_or(Some(0), |_| None)) };
    Node::new(slice, vec![input], options)
}

/// Fails if the part that `method` keeps would hold other elements in each pass.
pub(super) fn refuse_leak(input: &Node, method: &str) -> Result<()> {
    let open = |node: &Node| node.op_as::<Repeat>().is_none() && !node.traits().freezes_input;
    let reshuffles =
        |node: &&Node| node.op_as::<Shuffle>().is_some() && node.traits().randomness == Randomness::PerPass;
    match input.walk(&open).into_iter().find(reshuffles) {
        None => Ok(()),
        Some(shuffle) => fail!(
            Value,
            "{method}() after {} would keep other elements in each pass, so one part of the data would leak \
             into the other. Use split() and shuffle afterwards, or pass reshuffle_each_iteration=False. To \
             resume a run, use state_dict().",
            shuffle.label()
        ),
    }
}

#[derive(Clone, Copy)]
pub struct Slice {
    kind: &'static str,
    start: u64,
    step: u64,
    limit: Option<u64>,
    /// The input must have this many elements.
    least: u64,
}

impl Slice {
    pub fn taking(limit: Option<u64>) -> Self {
        Self { kind: "take", start: 0, step: 1, limit, least: 0 }
    }

    pub fn is_take(&self) -> bool {
        self.kind == "take"
    }

    pub fn limit(&self) -> Option<u64> {
        self.limit
    }

    pub fn shards(&self) -> u64 {
        self.step
    }

    fn check_enough(&self, length: u64) -> Result<()> {
        if length < self.least {
            fail!(
                Value,
                "{length} elements are too few to give each of {} shards one. Use fewer shards.",
                self.least
            );
        }
        Ok(())
    }
}

impl Op for Slice {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn traits(&self) -> Traits {
        Traits { keeps_steps: self.is_take(), shards: self.kind == "shard", ..Traits::default() }
    }

    fn arguments(&self) -> String {
        match (self.kind, self.limit) {
            ("shard", _) => format!("{}, {}", self.step, self.start),
            ("take", Some(limit)) => limit.to_string(),
            ("skip", None) => self.start.to_string(),
            _ => "-1".into(),
        }
    }

    fn part(&self) -> Result<Option<String>> {
        Ok((self.step > 1).then(|| format!("shard-{}-of-{}", self.start, self.step)))
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(match (node.input().length(effort)?, self.limit) {
            (Length::Finite(length), limit) => {
                self.check_enough(length)?;
                Length::Finite(
                    length.saturating_sub(self.start).div_ceil(self.step).min(limit.unwrap_or(u64::MAX)),
                )
            }
            (Length::Infinite, Some(limit)) | (_, Some(limit @ 0)) => Length::Finite(limit),
            (length, _) => length,
        })
    }

    fn environment(&self, env: &mut Env) {
        // Reading through other shards' rows pays only while they are a minority.
        if self.step > 2 {
            env.locality = 1;
        }
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let Self { start, step, .. } = *self;
        Reorder::of(&site.input(), move |mut keys| {
            // Only an endless input can be asked past the limit, and there wrapping is as good as anything.
            keys.positions
                .iter_mut()
                .for_each(|at| *at = start.wrapping_add(at.wrapping_mul(step)) & Length::LIMIT);
            keys
        })
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Sliced {
            slice: *self,
            input: site.open_input(pass, from)?,
            position: Restart::start(from),
        }))
    }
}

struct Sliced {
    slice: Slice,
    input: Cursor,
    position: u64,
}

impl Stream for Sliced {
    fn next(&mut self, want: usize) -> Chunk {
        let Slice { start, step, limit, least, .. } = self.slice;
        let want = (want as u64).min(limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.position)));
        if want == 0 {
            return Ok(None);
        }
        let rows = if self.input.position() < least {
            let first_round = self.input.take(least as usize)?;
            first_round.check_alive()?;
            self.slice.check_enough(first_round.len() as u64)?;
            first_round.slice(start as usize..start as usize + 1)
        } else {
            let gap = (start + self.position * step).saturating_sub(self.input.position());
            self.input.skip(gap)?;
            // With many shards, skipping each gap is cheaper than making its rows.
            let span = if step > 64 { 1 } else { (want - 1) * step + 1 };
            let Some(rows) = self.input.next_rationed(span as usize)? else { return Ok(None) };
            every(rows, step)?
        };
        self.position += rows.len() as u64;
        Ok(Some(rows))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [], [self.input.mark()])
    }
}

fn every(rows: Rows, step: u64) -> Result<Rows> {
    if step == 1 { Ok(rows) } else { rows.thinned((0..rows.len() as u64).step_by(step as usize).collect()) }
}

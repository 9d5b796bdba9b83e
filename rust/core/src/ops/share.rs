//! One rank's share of an endless stream, taken as near to the sources as it safely can be.

use std::sync::Arc;

use crate::Result;
use crate::order::{Pass, hash};
use crate::plan::{
    Access, Chunk, Cursor, Dataset, Effort, Env, Length, Node, Op, Options, Randomness, Reader, Reorder,
    Restart, Site, Stream, Traits,
};

/// The pipeline of which `rank` makes only its own share.
pub(super) fn push_down(node: &Dataset, rank: u64, world_size: u64) -> Result<Dataset> {
    if world_size == 1 {
        return Ok(node.clone());
    }
    // Every rank must decide alike, so nothing here may depend on whether a cache is finished.
    let traits = node.traits();
    // With fewer inner datasets than ranks, some ranks would read the same ones at the same time.
    let too_coarse = traits.randomness == Randomness::Nested
        && node.input().access() == Access::Random
        && node.input().length(Effort::Look)?.finite().is_some_and(|length| length < world_size);
    let wasteful = traits.drops_remainder && node.length(Effort::Known)? != Length::Infinite;
    if node.access() != Access::Sequential || !traits.divisible || too_coarse || wasteful {
        return Node::new(Share { rank, world_size }, vec![node.clone()], Options::default());
    }
    node.with_inputs(
        node.inputs().iter().map(|input| push_down(input, rank, world_size)).collect::<Result<_>>()?,
    )
}

/// Of each group of `world_size` elements, every rank gets one. Which one varies by group, so that it
/// cannot fall in step with a pattern in the data, and moves on by one each round, so that every rank
/// gets to see everything.
#[derive(Clone, Copy)]
pub(super) struct Share {
    rank: u64,
    world_size: u64,
}

impl Share {
    pub fn world_size(&self) -> u64 {
        self.world_size
    }

    fn input_position(self, pass: Pass, group: u64) -> u64 {
        let shift = hash::below(hash::scramble(group), self.world_size) + pass.turn % self.world_size;
        group * self.world_size + (self.rank + shift) % self.world_size
    }
}

impl Op for Share {
    fn kind(&self) -> &'static str {
        "share"
    }

    fn traits(&self) -> Traits {
        Traits { sequential: true, ..Traits::default() }
    }

    fn part(&self) -> Result<Option<String>> {
        Ok(Some(format!("rank-{}-of-{}", self.rank, self.world_size)))
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.uncounted())
    }

    fn environment(&self, env: &mut Env) {
        env.locality = 1;
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (share, input) = (*self, site.input());
        // A cache may be finished between rounds, or between saving and loading, so both forms restart alike.
        let group = Restart::start(from);
        if !input.node.is_indexed() {
            return Ok(Box::new(Shared { share, pass, group, input: site.open_input(pass, from)? }));
        }
        let length = input.length()?.unwrap_or(Length::LIMIT);
        let groups = length / self.world_size;
        let end = groups + u64::from(self.input_position(pass, groups) < length);
        let rows = Reorder::of(&input, move |keys| {
            keys.rewrite(|pass, groups| {
                groups.iter_mut().for_each(|at| *at = share.input_position(pass, *at))
            })
        })?;
        Ok(Box::new(Reader::new(site, rows, pass, group.min(end)..end)))
    }
}

struct Shared {
    share: Share,
    pass: Pass,
    group: u64,
    input: Cursor,
}

impl Stream for Shared {
    fn next(&mut self, want: usize) -> Chunk {
        let (start, position) = (self.input.position(), |group| self.share.input_position(self.pass, group));
        let Some(rows) =
            self.input.next_rationed((position(self.group + want as u64 - 1) + 1 - start) as usize)?
        else {
            return Ok(None);
        };
        let picks: Vec<_> = (self.group..)
            .map(|group| position(group) - start)
            .take_while(|row| *row < rows.len() as u64)
            .collect();
        self.group += picks.len() as u64;
        rows.thinned(picks).map(Some)
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [], [self.input.mark()])
    }
}

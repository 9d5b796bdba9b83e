//! `distribute`. After `batch` it joins that operator; after other batching steps it deals out whole batches.

use std::sync::Arc;

use super::Batch;
use super::ranks::{Ranks, mask, masked_schema};
use crate::Result;
use crate::data::{Placement, Rows, Schema, stack};
use crate::order::Pass;
use crate::plan::{
    Chunk, Dataset, Effort, Length, Mark, Node, Op, Options, Queue, Restart, Site, Stream, Traits,
};

pub fn distribute(input: Dataset, ranks: Ranks, pad: bool, mut options: Options) -> Result<Dataset> {
    if input.is_distributed() {
        fail!(Value, "the dataset is distributed already; a second distribute() would drop most of it.");
    }
    if ranks.is_given() {
        ranks.refresh(&input)?;
    }
    if let Some(batch) = input.op_as::<Batch>() {
        options.name = options.name.or(input.options().name.clone());
        options.expected = input.options().expected.clone().filter(|_| !pad);
        return Node::new(batch.distributed(ranks, pad), input.inputs().to_vec(), options);
    }
    if !input.traits().stacks || input.op_as::<super::window::Window>().is_some() {
        fail!(
            Value,
            "distribute() must directly follow batch(), padded_batch() or another batching step, but it follows \
             {}. Move it up: map(), prefetch(), take() and repeat() can come after it.",
            input.label()
        );
    }
    Node::new(WholeBatches { ranks, pad }, vec![input], options)
}

struct WholeBatches {
    ranks: Ranks,
    pad: bool,
}

impl Op for WholeBatches {
    fn kind(&self) -> &'static str {
        "distribute"
    }

    fn traits(&self) -> Traits {
        Traits { sequential: true, distributes: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        if self.pad { "pad=True" } else { "" }.into()
    }

    fn remarks(&self, node: &Node) -> String {
        self.ranks.remarks(!matches!(node.length(Effort::Known), Ok(Length::Infinite)))
    }

    fn part(&self) -> Result<Option<String>> {
        self.ranks.part()
    }

    fn place(&self) -> Result<(u64, u64)> {
        self.ranks.get()
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.uncounted())
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let Some(mut schema) = node.input().schema(effort)? else { return Ok(None) };
        schema.leaves.iter_mut().for_each(|leaf| leaf.shape[0] = None);
        Ok(Some(if self.pad { masked_schema(schema, None) } else { schema }))
    }

    fn prepare(&self, site: &Site) -> Result<()> {
        self.ranks.refresh(site.node.input())?;
        site.children().try_for_each(|input| input.prepare())
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (mut input, (mut rank, mut world_size)) = (site.input(), self.ranks.get()?);
        if site.node.length(Effort::Known)? == Length::Infinite {
            input = input.with_node(super::share::push_down(&input.node, rank, world_size)?);
            (rank, world_size) = (0, 1);
        }
        Ok(Box::new(Dealer {
            input: input.queue(pass, &Restart::input(from, 0)?)?,
            rank: rank as usize,
            world_size: world_size as usize,
            pad: self.pad,
            drops: input.node.traits().drops_remainder,
            ending: None,
        }))
    }
}

/// A batch, and the rows of it that go to one rank.
type Piece = (usize, std::ops::Range<usize>);

struct Dealer {
    input: Queue,
    rank: usize,
    world_size: usize,
    pad: bool,
    /// Whether batches must stay full, so that those left over are dropped.
    drops: bool,
    /// Once the end is near: where that began, and this rank's remaining batches, the next one last.
    ending: Option<(u64, Mark, Vec<Rows>)>,
}

impl Dealer {
    fn finish(&self, batch: Rows, real: bool) -> Result<Rows> {
        if !self.pad {
            return Ok(batch);
        }
        let size = batch_size(&batch);
        mask(batch, std::iter::once((if real { size } else { 0 }, size)))
    }

    /// This rank's part of the last `count` batches, which are too few for two whole steps.
    fn plan_ending(&self, count: usize) -> Result<Vec<Rows>> {
        let batches: Vec<_> = (0..count).map(|batch| self.input.view(batch, 1)).collect::<Result<_>>()?;
        let mut pieces: Vec<Piece> =
            batches.iter().map(batch_size).enumerate().map(|(n, size)| (n, 0..size)).collect();
        let wanted = if self.drops {
            count - count % self.world_size
        } else {
            count.next_multiple_of(self.world_size)
        };
        while pieces.len() < wanted && !self.pad {
            let largest = (0..pieces.len()).max_by_key(|&piece| pieces[piece].1.len()).unwrap_or(0);
            let (batch, rows) = pieces[largest].clone();
            if rows.len() < 2 {
                fail!(
                    Value,
                    "the last batches have too few rows to give each of {} ranks one. Use distribute(pad=True).",
                    self.world_size
                );
            }
            let middle = rows.start + rows.len() / 2;
            pieces.splice(largest..=largest, [(batch, rows.start..middle), (batch, middle..rows.end)]);
        }
        let own = |slot: usize| match pieces.get(slot) {
            Some((batch, rows)) => self.finish(cut(&batches[*batch], rows.clone())?, true),
            None => self.finish(batches[0].share(), false),
        };
        (self.rank..wanted).step_by(self.world_size).rev().map(own).collect()
    }
}

/// An error counts as a batch of one, which cannot be cut.
fn batch_size(batch: &Rows) -> usize {
    batch.nest().and(batch.columns().first()).map_or(1, |column| column.extents().shape(0)[0])
}

fn cut(batch: &Rows, rows: std::ops::Range<usize>) -> Result<Rows> {
    let Some(nest) = batch.nest().filter(|_| rows.len() < batch_size(batch)) else {
        return Ok(batch.share());
    };
    let columns =
        batch.columns().iter().map(|column| stack::unstack(column, 0..1).slice(rows.clone())).collect();
    let pool = crate::exec::Pool::default_pool()?;
    let stacker = stack::Stacker {
        padding: None,
        parallel_from: usize::MAX,
        placement: Placement::Apart,
        pool: &pool,
        stage: "distribute",
        position_of: &|_| 0,
    };
    stacker.stack(Rows::new(rows.len(), nest.clone(), columns), std::iter::once(rows.len()))
}

impl Stream for Dealer {
    fn next(&mut self, _want: usize) -> Chunk {
        if self.ending.is_none() {
            let seen = self.input.fill(if self.world_size == 1 { 1 } else { 2 * self.world_size })?;
            if seen == 2 * self.world_size || (self.world_size, seen) == (1, 1) {
                let batch = self.input.view(self.rank, 1)?;
                self.input.advance(self.world_size);
                return self.finish(batch, true).map(Some);
            }
            let step = self.input.position() / self.world_size as u64;
            self.ending = Some((step, self.input.mark(), self.plan_ending(seen)?));
        }
        Ok(self.ending.as_mut().and_then(|(_, _, batches)| batches.pop()))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        match &self.ending {
            Some((step, mark, _)) => Restart::new(*step, [], [mark.clone()]),
            None => Restart::new(position, [], [self.input.mark()]),
        }
    }
}

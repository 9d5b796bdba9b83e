//! `distribute`: finding the rank, and dealing out batches that another step has made.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Batch, Slice};
use crate::Result;
use crate::data::{DType, Nest, Placement, Rows, Schema, Spec, Writer, stack};
use crate::host::{self, Level};
use crate::order::{Deal, Pass};
use crate::plan::{
    Chunk, Dataset, Effort, Length, Mark, Node, Op, Options, Queue, Restart, Site, Stream, Traits,
};

/// Gives the rank, the world size, and where it found them.
pub type RankFinder = Arc<dyn Fn() -> Result<(i64, i64, String)> + Send + Sync>;

#[derive(Clone)]
pub struct Ranks {
    /// The world size in the high half and the rank in the low one; 0 until they are known.
    known: Arc<AtomicU64>,
    finder: Option<RankFinder>,
}

impl Ranks {
    pub fn given(rank: i64, world_size: i64) -> Result<Self> {
        Ok(Self { known: Arc::new(Self::pack(rank, world_size)?.into()), finder: None })
    }

    pub fn found_by(finder: RankFinder) -> Self {
        Self { known: Arc::default(), finder: Some(finder) }
    }

    fn pack(rank: i64, world_size: i64) -> Result<u64> {
        if !(0..super::size("world_size", world_size)? as i64).contains(&rank) {
            fail!(Value, "rank must be from 0 to {} in a world of {world_size}, not {rank}.", world_size - 1);
        }
        Ok((world_size as u64) << 32 | rank as u64)
    }

    fn peek(&self) -> Option<(u64, u64)> {
        let known = self.known.load(Ordering::Relaxed);
        (known != 0).then_some((known & 0xFFFF_FFFF, known >> 32))
    }

    pub(super) fn is_given(&self) -> bool {
        self.finder.is_none()
    }

    fn find(&self) -> Result<()> {
        let Some(finder) = &self.finder else { return Ok(()) };
        let (rank, world_size, source) = finder()?;
        let found = Self::pack(rank, world_size)?;
        if self.known.swap(found, Ordering::Relaxed) != found {
            host::log(Level::Info, &format!("distribute: rank {rank} of {world_size}, from {source}"))?;
        }
        Ok(())
    }

    /// The rank and the world size.
    pub(super) fn get(&self) -> Result<(u64, u64)> {
        if self.peek().is_none() {
            self.find()?;
        }
        Ok(self.peek().expect("they have been found"))
    }

    /// Looks again if the process seemed alone, since a look before the job was set up must not stick.
    pub(super) fn refresh(&self, input: &Node) -> Result<()> {
        if self.peek().is_none_or(|(_, world_size)| world_size == 1) {
            self.find()?;
        }
        let world_size = self.get()?.1;
        let twice = |node: &&Node| {
            world_size > 1 && node.op_as::<Slice>().is_some_and(|slice| slice.shards() == world_size)
        };
        match input.all().into_iter().find(twice) {
            None => Ok(()),
            Some(shard) => fail!(
                Value,
                "{} already cuts the data into {world_size} parts, and distribute() would cut each of them \
                 again, which drops most of it. Remove the shard(): distribute() does that job.",
                shard.label()
            ),
        }
    }

    pub(super) fn part(&self) -> Result<Option<String>> {
        let (rank, world_size) = self.get()?;
        Ok((world_size > 1).then(|| format!("rank-{rank}-of-{world_size}")))
    }

    pub(super) fn remarks(&self, reads_all: bool) -> String {
        let place =
            self.peek().map_or("rank found at first use".into(), |(rank, of)| format!("rank {rank} of {of}"));
        let cost = "; every rank reads and computes the whole input, to keep the steps equal (to avoid that, \
                    cache it, or make it endless and take(steps))";
        place + if reads_all { cost } else { "" }
    }
}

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
    if !input.traits().stacks || input.op().kind() == "sliding_window" {
        fail!(
            Value,
            "distribute() must directly follow batch(), padded_batch() or another batching step, but it follows \
             {}. Move it up: map(), prefetch(), take() and repeat() can come after it.",
            input.label()
        );
    }
    Node::new(WholeBatches { ranks, pad }, vec![input], options)
}

/// Fails if `length` elements cannot give every rank a batch in every step.
pub fn check_dealable(deal: Deal, length: u64) -> Result<()> {
    if !deal.is_possible(length) {
        fail!(
            Value,
            "{length} elements cannot give each of {} ranks a batch in each of {} steps. Use \
             distribute(pad=True), which adds a mask, or batch(..., drop_remainder=True), or a larger batch.",
            deal.world_size,
            deal.steps(length)
        );
    }
    Ok(())
}

pub(super) fn masked_schema(batch: Schema, size: Option<usize>) -> Schema {
    Schema::graft(&Nest::pair(), &[batch, Schema::leaf(Spec { dtype: DType::BOOL, shape: vec![size] })])
}

/// Pairs each batch with a mask, from its number of real rows and its size.
pub(super) fn mask(batches: Rows, counts: impl Iterator<Item = (usize, usize)>) -> Result<Rows> {
    let mut masks = Writer::new(DType::BOOL, 1, batches.len(), Placement::Apart);
    for (real, size) in counts {
        let (ones, zeros) = masks.push(&[size], size)?.split_at_mut(real);
        ones.fill(1);
        zeros.fill(0);
    }
    Ok(Rows::zip(&Nest::pair(), vec![batches, Rows::leaf(masks.finish())]))
}

pub struct WholeBatches {
    ranks: Ranks,
    pad: bool,
}

impl Op for WholeBatches {
    fn kind(&self) -> &'static str {
        "distribute"
    }

    fn traits(&self) -> Traits {
        Traits { sequential: true, ..Traits::default() }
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

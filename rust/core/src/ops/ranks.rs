//! Which rank this process is, and what the steps that deal batches out to ranks share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Slice;
use crate::Result;
use crate::data::{DType, Nest, Placement, Rows, Schema, Spec, Writer};
use crate::host::{self, Level};
use crate::order::Deal;
use crate::plan::Node;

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

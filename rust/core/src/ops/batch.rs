//! `batch` and `padded_batch`. A following `distribute` takes this operator's place, with ranks added.

use std::ops::Range;
use std::sync::Arc;

use super::batching::{Batcher, Padder};
use super::flag;
use super::ranks::{Ranks, check_dealable, mask, masked_schema};
use crate::data::{Placement, Rows, Schema};
use crate::order::{Deal, Keys, Pass};
use crate::plan::{
    Access, Cursor, Dataset, Effort, Env, Indexed, Length, Making, Node, Op, Options, Overlapped, Planner,
    Queue, Restart, Site, Stream, Traits,
};
use crate::{Error, Result};

#[derive(Clone, Default)]
pub struct BatchOptions {
    pub drop_remainder: bool,
    pub parallel_copy: Option<bool>,
    /// With one, it is `padded_batch`.
    pub padder: Option<Padder>,
}

pub fn batch(input: Dataset, batch_size: i64, how: BatchOptions, options: Options) -> Result<Dataset> {
    let size = super::positive("batch_size", batch_size)?;
    Node::new(Batch { size, how, ranks: None, pad: false, origin: None }, vec![input], options)
}

/// In one pass, the steps from `step` on deal out the elements from `element` on: the rest of a pass
/// that was begun with other sizes.
#[derive(Clone, Copy)]
pub struct Origin {
    pub pass: Pass,
    pub step: u64,
    pub element: u64,
}

#[derive(Clone)]
pub struct Batch {
    size: u64,
    how: BatchOptions,
    ranks: Option<Ranks>,
    pad: bool,
    origin: Option<Origin>,
}

impl Batch {
    pub(super) fn distributed(&self, ranks: Ranks, pad: bool) -> Self {
        Self { ranks: Some(ranks), pad, ..self.clone() }
    }

    pub fn resumed(&self, origin: Origin) -> Self {
        Self { origin: Some(origin), ..self.clone() }
    }

    pub fn deal(&self) -> Result<Deal> {
        Ok(Deal {
            batch_size: self.size,
            world_size: self.place()?.1,
            drop_remainder: self.how.drop_remainder,
            pad: self.pad,
        })
    }

    /// The elements that all ranks together take in a step.
    pub fn step(&self, deal: Deal, pass: Pass, step: u64, length: Option<u64>) -> Range<u64> {
        match self.origin.filter(|origin| origin.pass == pass && origin.step <= step) {
            None => deal.step(step, length),
            Some(Origin { step: first, element, .. }) => {
                let within = deal.step(step - first, length.map(|length| length - element));
                within.start + element..within.end.saturating_add(element)
            }
        }
    }

    /// Whether each rank gets a share of the sources, since an endless stream has no steps to even out.
    pub fn shares_sources(&self, node: &Node) -> Result<bool> {
        let endless_stream =
            node.access() == Access::Sequential && node.input().length(Effort::Known)? == Length::Infinite;
        Ok(self.ranks.is_some() && endless_stream)
    }

    fn maker(&self, site: &Site) -> Result<Maker> {
        let batcher = Batcher::new(site, self.how.padder.clone(), self.how.parallel_copy)?;
        Ok(Maker { batcher, deal: self.deal()?, rank: self.place()?.0 })
    }
}

impl Op for Batch {
    fn kind(&self) -> &'static str {
        match (&self.ranks, &self.how.padder) {
            (Some(_), _) => "distribute",
            (None, Some(_)) => "padded_batch",
            (None, None) => "batch",
        }
    }

    fn traits(&self) -> Traits {
        Traits {
            heavy: true,
            stacks: true,
            distributes: self.ranks.is_some(),
            divisible: true,
            builds_input: self.ranks.is_some(),
            drops_remainder: self.how.drop_remainder,
            ..Traits::default()
        }
    }

    fn arguments(&self) -> String {
        let padding = self.how.padder.as_ref().map(Padder::arguments).unwrap_or_default();
        let batch =
            format!("{}{}{padding}", self.size, flag(self.how.drop_remainder, ", drop_remainder=True"));
        match self.ranks {
            Some(_) => format!(
                "{}batch({batch}){}",
                flag(self.how.padder.is_some(), "padded_"),
                flag(self.pad, ", pad=True")
            ),
            None => batch,
        }
    }

    fn remarks(&self, node: &Node) -> String {
        let reads_all = node.access() == Access::Sequential && !self.shares_sources(node).unwrap_or(false);
        self.ranks.as_ref().map(|ranks| ranks.remarks(reads_all)).unwrap_or_default()
    }

    fn part(&self) -> Result<Option<String>> {
        self.ranks.as_ref().map_or(Ok(None), Ranks::part)
    }

    fn place(&self) -> Result<(u64, u64)> {
        self.ranks.as_ref().map_or(Ok((0, 1)), Ranks::get)
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        let input = node.input().length(effort)?;
        if input.finite().is_none() {
            return Ok(input);
        }
        if effort == Effort::Known && self.ranks.as_ref().is_some_and(|ranks| !ranks.is_given()) {
            return Ok(Length::Unknown);
        }
        let deal = self.deal()?;
        Ok(input.map(|length| deal.steps(length)))
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let Some(mut schema) = node.input().schema(effort)? else { return Ok(None) };
        if let Some(padder) = &self.how.padder {
            schema = padder.padded(schema)?;
        }
        let size = (self.how.drop_remainder || self.pad).then_some(self.size as usize);
        let promised = node
            .options()
            .expected
            .iter()
            .flat_map(|expected| &expected.leaves)
            .find_map(|leaf| *leaf.shape.first()?);
        if let (Some(promised), None, Length::Finite(length @ 1..)) =
            (promised, size, node.input().length(Effort::Known)?)
            && self.ranks.is_none()
            && let Some(found) = [self.size.min(length), (length - 1) % self.size + 1]
                .into_iter()
                .find(|rows| *rows != promised as u64)
        {
            fail!(
                Value,
                "a batch has {found} rows, but element_spec= asks for {promised}. Use None there, or drop_remainder=True."
            );
        }
        Ok(Some(if self.pad { masked_schema(schema.stacked(size), size) } else { schema.stacked(size) }))
    }

    fn prepare(&self, site: &Site) -> Result<()> {
        self.ranks.iter().try_for_each(|ranks| ranks.refresh(site.node.input()))?;
        site.children().try_for_each(|input| input.prepare())
    }

    fn check_start(&self, node: &Node) -> Result<()> {
        let Some(ranks) = &self.ranks else { return Ok(()) };
        ranks.refresh(node.input())?;
        let length = node.input().length(Effort::Look)?.finite();
        length.map_or(Ok(()), |length| check_dealable(self.deal()?, length))
    }

    fn environment(&self, env: &mut Env) {
        env.placement = Placement::Packed;
        if self.place().is_ok_and(|(_, world_size)| world_size > 2) {
            env.locality = 1;
        }
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let (input, maker) = (site.input(), self.maker(site)?);
        let length = input.length()?;
        length.map_or(Ok(()), |length| check_dealable(maker.deal, length))?;
        // A step that writes its rows can write them straight into the batch, if it makes one at a time.
        let one_by_one = input.node.writes_rows() && self.size >= 16 && self.how.padder.is_none();
        Ok(Arc::new(Batches { batch: self.clone(), input: input.indexed()?, length, maker, one_by_one }))
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (mut input, mut maker, mark) = (site.input(), self.maker(site)?, Restart::input(from, 0)?);
        if self.shares_sources(&site.node)? {
            input = input.with_node(super::share::push_down(&input.node, maker.rank, maker.deal.world_size)?);
            (maker.rank, maker.deal.world_size) = (0, 1);
        }
        let (maker, position) = (Arc::new(maker), Restart::start(from));
        match maker.deal.world_size {
            1 => Overlapped::copying(site, Stacked { input: input.open(pass, &mark)?, maker }, position),
            _ => Overlapped::copying(site, Dealt { input: input.queue(pass, &mark)?, maker }, position),
        }
    }
}

struct Maker {
    batcher: Batcher,
    deal: Deal,
    rank: u64,
}

impl Maker {
    fn later(self: &Arc<Self>, rows: Rows, reads: Vec<(Range<u64>, usize)>) -> Option<(usize, Making)> {
        let maker = self.clone();
        (!reads.is_empty()).then(|| (reads.len(), Box::new(move || maker.make(rows, &reads)) as Making))
    }
    /// The elements that this rank reads in a step. With none of its own, it needs one to pad with.
    fn reads(&self, step: Range<u64>) -> (Range<u64>, usize) {
        let share = self.deal.share(step.clone(), self.rank);
        if share.is_empty() {
            (step.start..step.start + 1, 0)
        } else {
            (share.clone(), (share.end - share.start) as usize)
        }
    }

    /// `rows` holds what `reads` gave for each of the steps.
    fn make(&self, rows: Rows, reads: &[(Range<u64>, usize)]) -> Result<Rows> {
        let sizes = reads.iter().map(|(range, _)| (range.end - range.start) as usize);
        let position_of = |row| reads.iter().flat_map(|(range, _)| range.clone()).nth(row).unwrap_or(0);
        if !self.deal.pad {
            return self.batcher.stack(rows, sizes, &position_of);
        }
        let (size, mut picks, mut start) = (self.deal.batch_size as usize, Vec::new(), 0);
        picks
            .try_reserve(size.saturating_mul(reads.len()))
            .map_err(|_| Error::out_of_memory(size.saturating_mul(8)))?;
        for read in sizes {
            picks.extend((0..size).map(|slot| (start + slot % read) as u64));
            start += read;
        }
        let full = if start == picks.len() { rows } else { rows.pick(picks.clone()) };
        let batches =
            self.batcher.stack(full, reads.iter().map(|_| size), &|row| position_of(picks[row] as usize))?;
        mask(batches, reads.iter().map(|(_, real)| (*real, size)))
    }
}

struct Batches {
    batch: Batch,
    input: Arc<dyn Indexed>,
    length: Option<u64>,
    maker: Maker,
    one_by_one: bool,
}

impl Batches {
    /// Calls `each` with the keys of each request to the input, and what its steps read.
    fn requests(
        &self,
        keys: &Keys,
        mut each: impl FnMut(Keys, &[(Range<u64>, usize)]) -> Result<()>,
    ) -> Result<()> {
        let (mut request, mut reads) = (Keys::default(), Vec::with_capacity(keys.len()));
        let one_by_one = self.one_by_one && !crate::exec::is_contended();
        for (number, (pass, step)) in keys.iter().enumerate() {
            let read = self.maker.reads(self.batch.step(self.maker.deal, pass, step, self.length));
            if request.is_empty() {
                let batches = if one_by_one { 1 } else { keys.len() };
                request.reserve(((read.0.end - read.0.start) as usize).saturating_mul(batches))?;
            }
            request.extend(pass, read.0.clone());
            reads.push(read);
            if one_by_one || number + 1 == keys.len() {
                each(std::mem::take(&mut request), &reads)?;
                reads.clear();
            }
        }
        Ok(())
    }
}

impl Indexed for Batches {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let mut parts = Vec::new();
        self.requests(&keys, |request, reads| {
            parts.push(self.maker.make(self.input.gather(request)?, reads)?);
            Ok(())
        })?;
        Rows::concat(parts)
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        self.requests(&keys, |request, _| self.input.announce(request))
    }
}

/// The batches of a stream that is all this rank's.
struct Stacked {
    input: Cursor,
    maker: Arc<Maker>,
}

impl Planner for Stacked {
    fn plan(&mut self, want: usize) -> Result<Option<(usize, Making)>> {
        let (deal, start) = (self.maker.deal, self.input.position());
        let mut rows = self.input.take(want.saturating_mul(deal.batch_size as usize))?;
        let length = rows.len() as u64;
        let steps = (0..deal.steps(length)).map(|step| deal.step(step, Some(length)));
        let reads: Vec<_> =
            steps.map(|step| self.maker.reads(start + step.start..start + step.end)).collect();
        let Some((last, _)) = reads.last() else { return rows.check_alive().map(|()| None) };
        if last.end - start < length {
            rows = rows.slice(0..(last.end - start) as usize);
        }
        Ok(self.maker.later(rows, reads))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [], [self.input.mark()])
    }
}

/// One rank's batches of a stream that every rank reads. Seeing two steps ahead is enough to even out the end.
struct Dealt {
    input: Queue,
    maker: Arc<Maker>,
}

impl Planner for Dealt {
    fn plan(&mut self, want: usize) -> Result<Option<(usize, Making)>> {
        let (deal, mut parts, mut reads) = (self.maker.deal, Vec::new(), Vec::new());
        while reads.len() < want {
            let (start, seen) =
                (self.input.position(), self.input.fill(deal.step_size().saturating_mul(2) as usize)? as u64);
            if deal.steps(seen) == 0 {
                break;
            }
            if !deal.is_possible(seen) {
                check_dealable(deal, start + seen).and(check_dealable(deal, seen))?;
            }
            let step = deal.step(0, Some(seen));
            let (range, real) = self.maker.reads(step.clone());
            parts.push(self.input.view(range.start as usize, (range.end - range.start) as usize)?);
            reads.push((start + range.start..start + range.end, real));
            self.input.advance(step.end as usize);
        }
        Ok(self.maker.later(Rows::concat(parts)?, reads))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [], [self.input.mark()])
    }
}

//! `sliding_window`.

use std::sync::Arc;

use super::batching::Batcher;
use crate::Result;
use crate::data::{Rows, Schema};
use crate::order::{Keys, Pass};
use crate::plan::{
    Dataset, Effort, Indexed, Length, Making, Node, Op, Options, Overlapped, Planner, Queue, Restart, Site,
    Stream, Traits,
};

pub fn sliding_window(
    input: Dataset,
    size: i64,
    shift: i64,
    stride: i64,
    options: Options,
) -> Result<Dataset> {
    let (size, shift, stride) =
        (super::size("size", size)?, super::size("shift", shift)?, super::size("stride", stride)?);
    Node::new(Window { size: size as u64, shift: shift as u64, stride: stride as u64 }, vec![input], options)
}

#[derive(Clone, Copy)]
pub(super) struct Window {
    size: u64,
    shift: u64,
    stride: u64,
}

impl Window {
    fn span(self) -> u64 {
        (self.size - 1) * self.stride + 1
    }

    fn count(self, length: u64) -> u64 {
        length.checked_sub(self.span()).map_or(0, |spare| spare / self.shift + 1)
    }

    fn positions(self, window: u64) -> impl Iterator<Item = u64> {
        (0..self.size).map(move |slot| window * self.shift + slot * self.stride)
    }

    /// Stacks `count` neighbouring windows of `rows`, whose first is element `start`.
    fn stack(self, batcher: &Batcher, rows: &Rows, count: u64, start: u64) -> Result<Rows> {
        let picks: Vec<_> = (0..count).flat_map(|window| self.positions(window)).collect();
        batcher.stack(rows.pick(picks.clone()), (0..count as usize).map(|_| self.size as usize), &|row| {
            start + picks[row]
        })
    }
}

impl Op for Window {
    fn kind(&self) -> &'static str {
        "sliding_window"
    }

    fn traits(&self) -> Traits {
        Traits { heavy: true, stacks: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        format!("{}, shift={}, stride={}", self.size, self.shift, self.stride)
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.map(|length| self.count(length)))
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        Ok(node.input().schema(effort)?.map(|schema| schema.stacked(Some(self.size as usize))))
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        Ok(Arc::new(Windows {
            window: *self,
            input: site.input().indexed()?,
            batcher: Batcher::new(site, None, None)?,
        }))
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (input, batcher) =
            (site.input().queue(pass, &Restart::input(from, 0)?)?, Batcher::new(site, None, None)?);
        let next = Restart::start(from);
        Overlapped::copying(site, Sliding { window: *self, input, batcher, next }, next)
    }
}

struct Windows {
    window: Window,
    input: Arc<dyn Indexed>,
    batcher: Batcher,
}

impl Indexed for Windows {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let (window, count) = (self.window, keys.len() as u64);
        // Neighbours that overlap share their rows, so that each is computed once.
        if let Some((pass, first)) =
            keys.as_range().filter(|_| window.span() + window.shift * count < window.size * count)
        {
            let start = first * window.shift;
            let rows = self
                .input
                .gather(Keys::range(pass, start..start + (count - 1) * window.shift + window.span()))?;
            return window.stack(&self.batcher, &rows, count, start);
        }
        let (mut request, size) = (Keys::default(), window.size as usize);
        request.reserve(size.saturating_mul(keys.len()))?;
        keys.iter().for_each(|(pass, number)| request.extend(pass, window.positions(number)));
        let position_of =
            |row: usize| keys.positions[row / size] * window.shift + (row % size) as u64 * window.stride;
        self.batcher.stack(self.input.gather(request)?, keys.positions.iter().map(|_| size), &position_of)
    }
}

struct Sliding {
    window: Window,
    input: Queue,
    batcher: Batcher,
    next: u64,
}

impl Planner for Sliding {
    fn plan(&mut self, want: usize) -> Result<Option<(usize, Making)>> {
        let (window, start) = (self.window, self.next * self.window.shift);
        while self.input.position() < start {
            let at_hand = self.input.fill((start - self.input.position()).min(1024) as usize)?;
            if at_hand == 0 {
                return Ok(None);
            }
            self.input.advance(at_hand);
        }
        let seen = self.input.fill(((want as u64 - 1) * window.shift + window.span()) as usize)?;
        let count = window.count(seen as u64);
        self.next += count;
        let (rows, batcher) = (self.input.view(0, seen)?, self.batcher.clone());
        Ok((count > 0).then(|| {
            (count as usize, Box::new(move || window.stack(&batcher, &rows, count, start)) as Making)
        }))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [], [self.input.mark()])
    }
}

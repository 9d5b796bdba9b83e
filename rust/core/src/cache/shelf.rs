//! The parts that hold a cache's records, and reading rows from them.

use std::sync::Arc;

use super::growing::Growing;
use super::locator::{ABSENT, Location, Locator};
use super::segment::Segment;
use super::{files, record};
use crate::Result;
use crate::data::{Rows, Schema, Slab, Spans};

#[derive(Clone)]
pub enum Part {
    /// With the offset of each record, and of their end.
    Memory(Arc<Slab>, Vec<usize>),
    File(Arc<Segment>),
    Growing(Arc<Growing>),
}

impl Part {
    pub fn segment(&self) -> Option<&Segment> {
        match self {
            Self::Memory(..) => None,
            Self::File(segment) => Some(segment),
            Self::Growing(growing) => growing.segment(),
        }
    }

    fn read(&self, wanted: &[(u32, u32)], spans: &mut Spans) -> Result<()> {
        match self {
            Self::Memory(slab, offsets) => {
                let place = |&(span, record): &(u32, u32)| {
                    (span as usize, offsets[record as usize]..offsets[record as usize + 1])
                };
                spans.place(slab.clone(), wanted.iter().map(place));
                Ok(())
            }
            Self::File(segment) => segment.mapped()?.read(wanted, spans),
            Self::Growing(growing) => growing.read(wanted, spans),
        }
    }
}

#[derive(Clone, Default)]
pub struct Shelf {
    pub parts: Vec<Part>,
    pub locator: Locator,
    /// A finished entry whose rows are out of order has this in place of `locator`.
    pub table: Option<Arc<Segment>>,
}

impl Shelf {
    pub fn locate(&self, rows: &[u64]) -> Result<Vec<Location>> {
        let Some(table) = &self.table else {
            return Ok(rows.iter().map(|&row| self.locator.get(row)).collect());
        };
        table.mapped()?.look_up(rows)
    }

    pub fn read(&self, schema: &Schema, locations: &[Location]) -> Result<Rows> {
        // Each part is visited once, however its rows are scattered over the request.
        let (mut groups, mut group_of) =
            (Vec::<(usize, Vec<(u32, u32)>)>::new(), vec![u32::MAX; self.parts.len()]);
        for (span, &location) in locations.iter().enumerate() {
            let Some(group) = group_of.get_mut((location >> 32) as usize).filter(|_| location != ABSENT)
            else {
                return Err(self.damaged(0, "the entry lacks a row that it should have"));
            };
            if *group == u32::MAX {
                *group = groups.len() as u32;
                groups.push((
                    (location >> 32) as usize,
                    Vec::with_capacity(2 * locations.len() / self.parts.len()),
                ));
            }
            groups[*group as usize].1.push((span as u32, location as u32));
        }
        let mut spans = Spans::new(locations.len());
        groups.iter().try_for_each(|(part, wanted)| self.parts[*part].read(wanted, &mut spans))?;
        record::decode(schema, spans)
            .ok_or_else(|| self.damaged(groups[0].0, "a record does not fit the entry's types"))
    }

    fn damaged(&self, part: usize, cause: &str) -> crate::Error {
        match self.parts.get(part).and_then(Part::segment) {
            Some(segment) => files::damaged(&segment.path(), cause),
            None => error!(Cache, "{cause}: its input was shorter than it claimed."),
        }
    }
}

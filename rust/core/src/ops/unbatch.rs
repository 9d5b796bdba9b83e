//! `unbatch`.

use std::sync::Arc;

use crate::Result;
use crate::data::{Rows, Schema, stack};
use crate::exec::Pace;
use crate::order::Pass;
use crate::plan::{
    Chunk, Cursor, Dataset, Effort, Leftover, Length, Node, Op, Options, Python, Restart, Site, Stream,
    Traits,
};

pub fn unbatch(input: Dataset, options: Options) -> Result<Dataset> {
    Node::new(Unbatch, vec![input], options)
}

struct Unbatch;

impl Op for Unbatch {
    fn kind(&self) -> &'static str {
        "unbatch"
    }

    fn traits(&self) -> Traits {
        Traits { sequential: true, divisible: true, ..Traits::default() }
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        let leading = |schema: Schema| schema.leaves.iter().find_map(|leaf| *leaf.shape.first()?);
        Ok(match (node.input().length(effort)?, node.input().schema(Effort::Known)?.and_then(leading)) {
            (Length::Finite(0), _) | (Length::Finite(_), Some(0)) => Length::Finite(0),
            (Length::Finite(length), Some(size)) => Length::Finite(length.saturating_mul(size as u64)),
            (Length::Infinite, size) if size != Some(0) => Length::Infinite,
            _ => Length::Unknown,
        })
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let Some(mut schema) = node.input().schema(effort)? else { return Ok(None) };
        if let Some(leaf) = schema.leaves.iter().position(|leaf| leaf.shape.is_empty()) {
            fail!(
                Value,
                "{} is a scalar, so it has no batch dimension to remove.",
                schema.nest.name_leaf(leaf)
            );
        }
        schema.leaves.iter_mut().for_each(|leaf| _ = leaf.shape.remove(0));
        Ok(Some(schema))
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Unbatched {
            input: site.open_input(pass, from)?,
            pace: Pace::new(site.lane().python != Python::Never),
            label: site.node.label().clone(),
            rows: Leftover::default(),
            made: Restart::start(from),
            restart: None,
        }))
    }
}

struct Unbatched {
    input: Cursor,
    pace: Pace,
    label: Arc<str>,
    rows: Leftover,
    made: u64,
    /// From before the batches in `rows`.
    restart: Option<Arc<Restart>>,
}

impl Unbatched {
    fn take_apart(&self, batches: &Rows, start: u64) -> Rows {
        let (mut whole, mut faults, mut len) = (Vec::new(), Vec::new(), 0);
        for batch in 0..batches.len() {
            let measured = batches.locate(batch).map_err(Clone::clone).and_then(|row| {
                Ok((
                    row,
                    stack::leading_length(batches.nest().expect("the row is good"), batches.columns(), row)?,
                ))
            });
            match measured {
                Ok((row, count)) => {
                    whole.push(row);
                    len += count;
                }
                Err(error) => {
                    faults.push((len + faults.len(), error.at_element(&self.label, start + batch as u64)))
                }
            }
        }
        let Some(nest) = batches.nest().filter(|_| len > 0) else {
            return Rows::default().with_faults(faults);
        };
        let columns =
            batches.columns().iter().map(|column| stack::unstack(column, whole.iter().copied())).collect();
        Rows::new(len, nest.clone(), columns).with_faults(faults)
    }
}

impl Stream for Unbatched {
    fn next(&mut self, want: usize) -> Chunk {
        if self.rows.is_empty() {
            self.restart = Restart::new(self.made, [], [self.input.mark()]);
            let start = self.input.position();
            let Some(batches) = self.input.next_paced(&mut self.pace, u64::MAX)? else { return Ok(None) };
            let rows = self.take_apart(&batches, start);
            self.made += rows.len() as u64;
            self.rows.set(rows);
        }
        Ok(Some(self.rows.take(want)))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        if self.rows.is_empty() {
            Restart::new(position, [], [self.input.mark()])
        } else {
            self.restart.clone()
        }
    }
}

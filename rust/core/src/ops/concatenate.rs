//! `concatenate`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::ignore_errors::IgnoreErrors;
use super::turns::{Alike, Routed, common_schema};
use crate::Result;
use crate::data::{Rows, Schema};
use crate::order::Pass;
use crate::plan::{
    Chunk, Cursor, Dataset, Effort, Indexed, Length, Mark, Node, Op, Options, Restart, Site, Stream, Traits,
};

pub fn concatenate(inputs: Vec<Dataset>, options: Options) -> Result<Dataset> {
    Node::new(Concatenate { alike: Alike::of(&inputs)? }, inputs, options)
}

struct Concatenate {
    alike: Alike,
}

impl Op for Concatenate {
    fn kind(&self) -> &'static str {
        "concatenate"
    }

    fn traits(&self) -> Traits {
        Traits { divisible: true, ..Traits::default() }
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        node.inputs().iter().try_fold(Length::Finite(0), |total, input| {
            Ok(match (total, input.length(effort)?) {
                (Length::Finite(a), Length::Finite(b)) => Length::Finite(a.saturating_add(b)),
                (Length::Infinite, _) | (_, Length::Infinite) => Length::Infinite,
                _ => Length::Unknown,
            })
        })
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        common_schema(node.inputs(), effort)
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let (inputs, mut starts) = (site.inputs(), vec![0u64]);
        for input in &inputs[..inputs.len() - 1] {
            starts.push(starts[starts.len() - 1].saturating_add(input.length()?.unwrap_or(u64::MAX)));
        }
        Routed::of(&inputs, &self.alike, move |keys| {
            let route = |&position: &u64| {
                let input = starts.partition_point(|start| *start <= position) - 1;
                (input as u32, position - starts[input])
            };
            keys.positions.iter().map(route).collect()
        })
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (inputs, number) = (site.inputs(), Restart::number(from, 0)? as usize);
        // The inputs that are over have no marks, so what they skipped is recorded here.
        let tolerant = site.node.all().into_iter().filter(|node| node.op_as::<IgnoreErrors>().is_some());
        let skips: Vec<_> = tolerant.map(|node| site.env.run.skips_of(node)).collect();
        for (count, saved) in skips.iter().zip(from.iter().flat_map(|from| from.numbers.iter().skip(1))) {
            count.store(*saved, Relaxed);
        }
        let current =
            inputs.get(number).ok_or_else(Restart::malformed)?.open(pass, &Restart::input(from, 0)?)?;
        Ok(Box::new(InTurn { inputs, pass, number, current, skips, alike: self.alike.clone() }))
    }
}

struct InTurn {
    inputs: Vec<Site>,
    pass: Pass,
    number: usize,
    current: Cursor,
    skips: Vec<Arc<AtomicU64>>,
    alike: Alike,
}

impl Stream for InTurn {
    fn next(&mut self, want: usize) -> Chunk {
        if let Some(rows) = self.current.next(want)? {
            return Ok(Some(self.alike.check(rows)));
        }
        let Some(following) = self.inputs.get(self.number + 1) else { return Ok(None) };
        (self.current, self.number) = (following.open(self.pass, &Mark::default())?, self.number + 1);
        Ok(Some(Rows::default()))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        let numbers: Vec<_> = [self.number as u64]
            .into_iter()
            .chain(self.skips.iter().map(|count| count.load(Relaxed)))
            .collect();
        Restart::new(position, numbers, [self.current.mark()])
    }
}

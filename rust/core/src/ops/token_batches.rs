//! `batch_by_tokens`: padded batches of consecutive elements, as many as fit in a budget.

use std::sync::Arc;

use super::batching::{Batcher, Padder};
use crate::Result;
use crate::data::Schema;
use crate::order::Pass;
use crate::plan::{
    Dataset, Effort, Held, Length, Making, Node, Op, Options, Overlapped, Planner, Queue, Restart, Site,
    Stream, Traits,
};

pub fn batch_by_tokens(input: Dataset, max_tokens: i64, padder: Padder, options: Options) -> Result<Dataset> {
    Node::new(TokenBatches { budget: super::size("max_tokens", max_tokens)?, padder }, vec![input], options)
}

struct TokenBatches {
    budget: usize,
    padder: Padder,
}

fn no_tokens(schema: &Schema) -> Result<()> {
    if schema.leaves.iter().all(|leaf| leaf.shape.is_empty()) {
        fail!(Type, "the elements are {schema}, with no array of tokens to count.");
    }
    Ok(())
}

impl Op for TokenBatches {
    fn kind(&self) -> &'static str {
        "batch_by_tokens"
    }

    fn traits(&self) -> Traits {
        Traits { heavy: true, stacks: true, sequential: true, divisible: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        format!("{}{}", self.budget, self.padder.arguments())
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.uncounted())
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let Some(schema) = node.input().schema(effort)? else { return Ok(None) };
        no_tokens(&schema)?;
        Ok(Some(self.padder.padded(schema)?.stacked(None)))
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let input = site.input().queue(pass, &Restart::input(from, 0)?)?;
        let batcher = Batcher::new(site, Some(self.padder.clone()), None)?;
        Overlapped::copying(site, Budgeted { input, budget: self.budget, batcher }, Restart::start(from))
    }
}

struct Budgeted {
    input: Queue,
    budget: usize,
    batcher: Batcher,
}

impl Budgeted {
    /// The longest first dimension among the element's leaves. An empty element counts as one token.
    fn tokens(&self, element: &Held) -> Result<usize> {
        let row = element.locate().map_err(Clone::clone)?;
        let lengths =
            element.rows().columns().iter().filter_map(|column| column.extents().shape(row).first());
        match lengths.max() {
            Some(&tokens) if tokens > self.budget => {
                let error = error!(
                    Data,
                    "it has {tokens} tokens, more than max_tokens={}. Cut it, or raise the budget.",
                    self.budget
                );
                Err(error.at_element(&self.batcher.label, element.position()))
            }
            Some(&tokens) => Ok(tokens.max(1)),
            None => element.rows().outline().iter().try_for_each(no_tokens).map(|()| 1),
        }
    }
}

impl Planner for Budgeted {
    fn plan(&mut self, want: usize) -> Result<Option<(usize, Making)>> {
        let (mut held, mut sizes, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        while sizes.len() + faults.len() < want && self.input.fill(1)? == 1 {
            let (mut size, mut longest) = (0, 0);
            while let Some(element) = self.input.peek()? {
                match self.tokens(&element) {
                    Ok(tokens) if (size + 1) * longest.max(tokens) <= self.budget => {
                        (size, longest) = (size + 1, longest.max(tokens));
                        held.push(element);
                        self.input.advance(1);
                    }
                    // A bad element ends the batch before it, and is an error of its own.
                    Err(error) if size == 0 => {
                        faults.push((sizes.len() + faults.len(), error));
                        self.input.advance(1);
                        break;
                    }
                    _ => break,
                }
            }
            sizes.extend((size > 0).then_some(size));
        }
        let (len, batcher) = (sizes.len() + faults.len(), self.batcher.clone());
        let make = move || {
            Ok(batcher
                .stack(Held::collect(&held)?, sizes.into_iter(), &|row| held[row].position())?
                .with_faults(faults))
        };
        Ok((len > 0).then(|| (len, Box::new(make) as Making)))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [], [self.input.mark()])
    }
}

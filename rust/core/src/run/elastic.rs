//! Resuming under another batch size or world size.
//!
//! What all ranks have consumed is a prefix of the last batching step's input, so its length is the state.
//! The rest of that pass is dealt out anew, as the last steps of the pass under the new sizes.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::ops::{Batch, Origin, Repeat, Slice};
use crate::order::Pass;
use crate::plan::{Dataset, Effort, Node, Restart};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Elastic {
    /// Of a `repeat` after the batching step.
    round: u64,
    elements: u64,
}

fn as_take(node: &Node) -> Option<&Slice> {
    node.op_as::<Slice>().filter(|slice| slice.is_take())
}

/// The nodes from `dataset` down to its last `batch`, if they all leave its steps as they are: maps, one
/// `repeat`, and `take`s after that.
fn spine(dataset: &Dataset) -> Option<Vec<&Dataset>> {
    let (mut spine, mut repeated) = (vec![dataset], false);
    loop {
        let node = spine[spine.len() - 1];
        let repeats = node.op_as::<Repeat>().is_some();
        let passes_steps = node.traits().transparent
            || node.traits().per_element
            || (!repeated && (repeats || as_take(node).is_some()));
        if node.op_as::<Batch>().is_some() {
            return Some(spine);
        } else if !passes_steps {
            return None;
        }
        repeated |= repeats;
        spine.push(node.inputs().first()?);
    }
}

pub(super) fn last_batch(dataset: &Dataset) -> Option<&Dataset> {
    spine(dataset)?.pop()
}

/// The batching step, the length of its input and its own, and whether it is repeated.
fn measure<'a>(spine: &[&'a Dataset]) -> Result<(&'a Batch, Option<u64>, Option<u64>, bool)> {
    let node = spine[spine.len() - 1];
    let (batch, length) =
        (node.op_as::<Batch>().expect("a spine ends in one"), node.input().length(Effort::Look)?.finite());
    let deal = batch.deal()?;
    Ok((
        batch,
        length,
        length.map(|length| deal.steps(length)),
        spine.iter().any(|node| node.op_as::<Repeat>().is_some()),
    ))
}

impl Elastic {
    /// Where `position` is, in terms that do not depend on the sizes.
    pub(super) fn locate(dataset: &Dataset, position: u64) -> Result<Option<Self>> {
        let Some(spine) = spine(dataset).filter(|_| dataset.is_indexed()) else {
            return Ok(None);
        };
        let (batch, length, steps, repeated) = measure(&spine)?;
        let (round, step) = match steps.filter(|steps| repeated && *steps > 0) {
            Some(steps) => (position / steps, position % steps),
            None => (0, position),
        };
        let elements = match length.filter(|_| Some(step) >= steps) {
            Some(length) => length,
            None => batch.step(batch.deal()?, Pass::default().round(round), step, length).start,
        };
        Ok(Some(Self { round, elements }))
    }

    /// The pipeline that goes on from here, and the position in it, for a loop that has had `delivered` steps.
    pub(super) fn resume(self, dataset: &Dataset, delivered: u64) -> Result<(Dataset, u64)> {
        let spine = spine(dataset).ok_or_else(Restart::malformed)?;
        let (batch, length, steps, _) = measure(&spine)?;
        let (step, position) = match (length, steps) {
            (Some(length), Some(steps)) => {
                let left = length.checked_sub(self.elements).ok_or_else(Restart::malformed)?;
                crate::ops::check_dealable(batch.deal()?, left)?;
                let step = steps - batch.deal()?.steps(left);
                (
                    step,
                    self.round
                        .checked_mul(steps)
                        .and_then(|start| start.checked_add(step))
                        .ok_or_else(Restart::malformed)?,
                )
            }
            _ => (delivered, delivered),
        };
        let origin = Origin { pass: Pass::default().round(self.round), step, element: self.elements };
        let mut rebuilt = spine[spine.len() - 1].with_op(batch.resumed(origin))?;
        for node in spine.iter().rev().skip(1) {
            // A take counts the steps that the loop has really had.
            let limit =
                as_take(node).and_then(Slice::limit).map(|limit| limit.saturating_sub(delivered) + position);
            rebuilt = limit
                .map_or(Ok((*node).clone()), |limit| node.with_op(Slice::taking(Some(limit))))?
                .with_inputs(vec![rebuilt])?;
        }
        Ok((rebuilt, position))
    }
}

//! `split`: disjoint random parts that are the same in every pass.

use std::sync::Arc;

use crate::Result;
use crate::order::{Permutation, hash};
use crate::plan::{Access, Dataset, Effort, Env, Indexed, Length, Node, Op, Options, Reorder, Site, Traits};

/// Fractions that are meant to sum to 1 may miss it by rounding.
const TOLERANCE: f64 = 1e-6;

/// The `part`-th of the parts.
pub fn split(input: Dataset, fractions: &[f64], part: usize, seed: u64, options: Options) -> Result<Dataset> {
    let sum: f64 = fractions.iter().sum();
    if part >= fractions.len() || !fractions.iter().all(|fraction| *fraction >= 0.0) || sum > 1.0 + TOLERANCE
    {
        fail!(Value, "fractions must be numbers from 0 to 1 whose sum is at most 1, not {fractions:?}.");
    }
    super::slice::refuse_leak(&input, "split")?;
    let boundary = |parts: usize| match fractions[..parts].iter().fold(0.0, |sum, fraction| sum + fraction) {
        sum if sum > 1.0 - TOLERANCE => 1.0,
        sum => sum,
    };
    Node::new(Split { start: boundary(part), end: boundary(part + 1), seed }, vec![input], options)
}

/// It has no `Randomness`, so `with_seed` on one part cannot make it overlap another.
struct Split {
    start: f64,
    end: f64,
    seed: u64,
}

fn cut(fraction: f64, length: u64) -> u64 {
    if fraction == 1.0 { length } else { ((fraction * length as f64).round() as u64).min(length) }
}

impl Op for Split {
    fn kind(&self) -> &'static str {
        "split"
    }

    fn traits(&self) -> Traits {
        Traits { builds_input: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        format!("{} to {}, seed={}", self.start, self.end, self.seed)
    }

    fn part(&self) -> Result<Option<String>> {
        Ok(Some(format!("split-{}-to-{}", self.start, self.end)))
    }

    fn access(&self, node: &Node, input: Access) -> Result<Access> {
        if input == Access::Sequential || node.input().length(Effort::Known)? == Length::Infinite {
            fail!(
                Value,
                "only a finite dataset with random access can be split. Split before repeat(), or after cache()."
            );
        }
        Ok(input)
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.map(|length| cut(self.end, length) - cut(self.start, length)))
    }

    fn environment(&self, env: &mut Env) {
        env.locality = 1;
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let input = site.input();
        let length = input.length()?.expect("the input is finite");
        // Its own key, so that it is unrelated to a shuffle with the same seed.
        let (order, first) =
            (Permutation::new(length, hash::of_bytes(self.seed, b"split")), cut(self.start, length));
        Reorder::of(&input, move |mut keys| {
            keys.positions.iter_mut().for_each(|position| *position += first);
            order.apply(&mut keys.positions);
            keys
        })
    }
}

//! `sample_from_datasets`. Over endless indexed inputs it has random access.

use std::sync::Arc;

use super::flag;
use super::turns::{Alike, Routed, common_schema};
use crate::Result;
use crate::data::Schema;
use crate::order::{Mixture, Pass, hash};
use crate::plan::{
    Access, Chunk, Dataset, Effort, Held, Indexed, Length, Node, Op, Options, Queue, Randomness, Restart,
    Site, Stream, Traits,
};

pub fn sample_from_datasets(
    inputs: Vec<Dataset>,
    weights: Option<Vec<f64>>,
    seed: u64,
    stop_on_empty: bool,
    rerandomize: bool,
    options: Options,
) -> Result<Dataset> {
    let weights = weights.unwrap_or_else(|| vec![1.0; inputs.len()]);
    if inputs.is_empty() || weights.len() != inputs.len() {
        fail!(
            Value,
            "there must be at least one dataset, and a weight for each: there are {} and {}.",
            inputs.len(),
            weights.len()
        );
    }
    let sum: f64 = weights.iter().sum();
    if !(weights.iter().all(|weight| *weight >= 0.0) && sum > 0.0 && sum.is_finite()) {
        fail!(Value, "weights must be finite, 0 or more, and not all 0: {weights:?}.");
    }
    let (inputs, weights): (Vec<_>, _) =
        inputs.into_iter().zip(weights).filter(|(_, weight)| *weight > 0.0).unzip();
    Node::new(
        Sample { weights, seed, stop_on_empty, rerandomize, alike: Alike::of(&inputs)? },
        inputs,
        options,
    )
}

struct Sample {
    weights: Vec<f64>,
    seed: u64,
    stop_on_empty: bool,
    rerandomize: bool,
    alike: Alike,
}

fn lengths(node: &Node, effort: Effort) -> Result<Vec<Length>> {
    node.inputs().iter().map(|input| input.length(effort)).collect()
}

impl Op for Sample {
    fn kind(&self) -> &'static str {
        "sample_from_datasets"
    }

    fn traits(&self) -> Traits {
        Traits {
            divisible: !self.stop_on_empty,
            randomness: Randomness::of(self.rerandomize),
            ..Traits::default()
        }
    }

    fn arguments(&self) -> String {
        let flags = [
            flag(self.stop_on_empty, ", stop_on_empty_dataset=True"),
            flag(!self.rerandomize, ", same each pass"),
        ];
        format!("weights={:?}, seed={}{}", self.weights, self.seed, flags.concat())
    }

    fn access(&self, node: &Node, inputs: Access) -> Result<Access> {
        let endless = lengths(node, Effort::Known)?.iter().all(|length| *length == Length::Infinite);
        Ok(if endless { inputs } else { Access::Sequential })
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        let lengths = lengths(node, effort)?;
        let endless = lengths.iter().filter(|length| **length == Length::Infinite).count();
        let total =
            lengths.iter().try_fold(0u64, |total, length| Some(total.saturating_add(length.finite()?)));
        Ok(match total {
            _ if endless == lengths.len() || (endless > 0 && !self.stop_on_empty) => Length::Infinite,
            Some(total) if !self.stop_on_empty => Length::Finite(total),
            _ => Length::Unknown,
        })
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        common_schema(node.inputs(), effort)
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let (weights, seed) = (self.weights.clone(), site.step_seed(self.seed)?);
        Routed::of(&site.inputs(), &self.alike, move |keys| {
            let mut routes = Vec::with_capacity(keys.len());
            for (pass, positions) in keys.runs() {
                let mut mixture = Mixture::new(&weights, seed.of(pass));
                routes.extend(positions.iter().map(|&position| mixture.draw(position)));
            }
            routes
        })
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (mut inputs, mut weights) = (Vec::new(), self.weights.clone());
        for (number, input) in site.inputs().iter().enumerate() {
            inputs.push(input.queue(pass, &Restart::input(from, number)?)?);
            if Restart::number(from, 1 + number)? == 1 {
                weights[number] = 0.0;
            }
        }
        let key = site.step_seed(self.seed)?.of(pass);
        let (draw, mixture) = (Restart::number(from, 0)?, mixture(&weights, key));
        Ok(Box::new(Mixed {
            inputs,
            weights,
            key,
            mixture,
            draw,
            stop_on_empty: self.stop_on_empty,
            alike: self.alike.clone(),
        }))
    }
}

/// The draws among the inputs that have not run out.
fn mixture(weights: &[f64], key: u64) -> Option<Mixture> {
    let gone = weights.iter().filter(|weight| **weight == 0.0).count();
    (gone < weights.len())
        .then(|| Mixture::new(weights, if gone == 0 { key } else { hash::mix(key, gone as u64) }))
}

struct Mixed {
    inputs: Vec<Queue>,
    /// 0 for an input that has run out.
    weights: Vec<f64>,
    key: u64,
    mixture: Option<Mixture>,
    draw: u64,
    stop_on_empty: bool,
    alike: Alike,
}

impl Stream for Mixed {
    fn next(&mut self, want: usize) -> Chunk {
        let mut chosen = Vec::new();
        while chosen.len() < want
            && let Some(draws) = &mut self.mixture
        {
            let input = draws.draw(self.draw).0 as usize;
            match self.inputs[input].pop()? {
                Some(row) => chosen.push(row),
                None => {
                    let ended = if self.stop_on_empty { 0..self.weights.len() } else { input..input + 1 };
                    self.weights[ended].fill(0.0);
                    self.mixture = mixture(&self.weights, self.key);
                }
            }
            self.draw += 1;
        }
        (!chosen.is_empty()).then(|| Ok(self.alike.check(Held::collect(&chosen)?))).transpose()
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        let gone = self.weights.iter().map(|weight| u64::from(*weight == 0.0));
        let numbers: Vec<_> = std::iter::once(self.draw).chain(gone).collect();
        Restart::new(position, numbers, self.inputs.iter().map(Queue::mark).collect::<Vec<_>>())
    }
}

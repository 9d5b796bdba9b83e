//! `range`, `counter` and `random`: numbers that are computed from their position.

use std::sync::Arc;

use crate::Result;
use crate::data::{Class, DType, Rows, Schema, Spec};
use crate::order::{Keys, hash};
use crate::plan::{Dataset, Effort, Indexed, Length, Node, Op, Options, Randomness, Seed, Site, Traits};
use crate::steps;

pub fn range(start: i64, stop: i64, step: i64, dtype: DType, options: Options) -> Result<Dataset> {
    if step == 0 {
        fail!(Value, "the step of a range cannot be 0.");
    }
    let span = ((i128::from(stop) - i128::from(start)) * i128::from(step.signum())).max(0) as u128;
    let length = span.div_ceil(step.unsigned_abs().into()) as u64;
    Range::dataset(start, step, Length::Finite(length), dtype, options)
}

pub fn counter(start: i64, step: i64, dtype: DType, options: Options) -> Result<Dataset> {
    Range::dataset(start, step, Length::Infinite, dtype, options)
}

#[derive(Clone)]
struct Range {
    start: i64,
    step: i64,
    length: Length,
    dtype: DType,
}

impl Range {
    fn dataset(start: i64, step: i64, length: Length, dtype: DType, options: Options) -> Result<Dataset> {
        if !matches!(dtype.class(), Class::Int | Class::UInt | Class::Float | Class::BFloat)
            || dtype.size() > 8
        {
            fail!(Type, "a range or counter needs an integer or float dtype, not {dtype}.");
        }
        let range = Self { start, step, length, dtype };
        if let Some(last) = length.finite().unwrap_or(1).checked_sub(1) {
            range.check(0).and(range.check(last)).map_err(|error| error!(Value, "{error}"))?;
        }
        Node::new(range, vec![], options)
    }

    fn check(&self, position: u64) -> Result<()> {
        let value = i128::from(self.start) + i128::from(self.step) * i128::from(position);
        let bits = 8 * self.dtype.size() as u32;
        let limits = match self.dtype.class() {
            Class::Int => -(1 << (bits - 1))..1 << (bits - 1),
            Class::UInt => 0..1 << bits.min(63),
            _ => -(1 << 63)..1 << 63,
        };
        if !limits.contains(&value) {
            fail!(Data, "{value} does not fit in {}. Use a wider dtype.", self.dtype);
        }
        Ok(())
    }
}

impl Op for Range {
    fn kind(&self) -> &'static str {
        if self.length == Length::Infinite { "counter" } else { "range" }
    }

    fn traits(&self) -> Traits {
        Traits::default()
    }

    fn arguments(&self) -> String {
        let stop = self
            .length
            .finite()
            .map(|length| i128::from(self.start) + i128::from(self.step) * i128::from(length));
        let stop = stop.map(|stop| format!("{stop}, ")).unwrap_or_default();
        let dtype = if self.dtype == DType::INT64 { String::new() } else { format!(", {}", self.dtype) };
        format!("{}, {stop}{}{dtype}", self.start, self.step)
    }

    fn length(&self, _node: &Node, _effort: Effort) -> Result<Length> {
        Ok(self.length)
    }

    fn schema(&self, _node: &Node, _effort: Effort) -> Result<Option<Schema>> {
        Ok(Some(Schema::leaf(Spec::fixed(self.dtype, &[]))))
    }

    fn indexed(&self, _site: &Site) -> Result<Arc<dyn Indexed>> {
        Ok(Arc::new(self.clone()))
    }
}

impl Indexed for Range {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let value = |&position: &u64| self.start.wrapping_add(self.step.wrapping_mul(position as i64));
        let mut rows = Rows::of_int64(keys.positions.iter().map(value))?;
        if self.dtype != DType::INT64 {
            rows = steps::apply(&[steps::cast(self.dtype)?], rows, crate::data::Placement::Packed)?;
        }
        if self.length == Length::Infinite
            && self.check(keys.positions.iter().copied().max().unwrap_or(0)).is_err()
        {
            let overflow = |(row, &position): (usize, &u64)| Some((row, self.check(position).err()?));
            rows = rows.refusing(keys.positions.iter().enumerate().filter_map(overflow).collect());
        }
        Ok(rows)
    }
}

/// Endless int64 values from 0 to 2^32, as in tf.data.
pub fn random(seed: u64, rerandomize: bool, options: Options) -> Result<Dataset> {
    Node::new(Random { seed, rerandomize }, vec![], options)
}

struct Random {
    seed: u64,
    rerandomize: bool,
}

impl Op for Random {
    fn kind(&self) -> &'static str {
        "random"
    }

    fn traits(&self) -> Traits {
        Traits { randomness: Randomness::of(self.rerandomize), ..Traits::default() }
    }

    fn arguments(&self) -> String {
        format!("seed={}{}", self.seed, if self.rerandomize { "" } else { ", same each pass" })
    }

    fn length(&self, _node: &Node, _effort: Effort) -> Result<Length> {
        Ok(Length::Infinite)
    }

    fn schema(&self, _node: &Node, _effort: Effort) -> Result<Option<Schema>> {
        Ok(Some(Schema::leaf(Spec::fixed(DType::INT64, &[]))))
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        Ok(Arc::new(Draws(site.seed(self.seed))))
    }
}

struct Draws(Seed);

impl Indexed for Draws {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let draws = keys.rewrite(|pass, positions| {
            let key = self.0.of(pass);
            positions.iter_mut().for_each(|position| *position = hash::mix(key, *position) >> 32);
        });
        Rows::of_int64(draws.positions.iter().map(|&draw| draw as i64))
    }
}

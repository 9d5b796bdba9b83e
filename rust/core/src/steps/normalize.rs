//! `normalize`: `(x * scale - mean) / std` in float32, along the last axis.

use std::sync::Arc;

use multiversion::multiversion;

use super::{Step, cast};
use crate::Result;
use crate::data::{Cell, DType, Shape, Spec};

/// Values are worked through in tiles of at least this many, which stay in the fastest cache.
const TILE: usize = 1024;

pub fn normalize(mean: Vec<f32>, std: Vec<f32>, scale: f32) -> Result<Arc<dyn Step>> {
    let channels = mean.len().max(std.len());
    if [&mean, &std].iter().any(|values| values.is_empty() || ![1, channels].contains(&values.len())) {
        fail!(
            Value,
            "mean and std must each be one number, or one per channel, but there are {} and {}.",
            mean.len(),
            std.len()
        );
    }
    if std.contains(&0.0) || !mean.iter().chain(&std).chain([&scale]).all(|value| value.is_finite()) {
        fail!(
            Value,
            "mean, std and scale must be finite, and std not 0: they are {mean:?}, {std:?} and {scale}."
        );
    }
    let text = format!("normalize({mean:?}, {std:?}, scale={scale})");
    let tiled = |values: Vec<f32>| values.into_iter().cycle().take(TILE.next_multiple_of(channels)).collect();
    Ok(Arc::new(Normalize { text, channels, mean: tiled(mean), std: tiled(std), scale }))
}

struct Normalize {
    text: String,
    channels: usize,
    mean: Vec<f32>,
    std: Vec<f32>,
    scale: f32,
}

impl Normalize {
    fn fits(&self, last: Option<usize>) -> bool {
        self.channels == 1 || last == Some(self.channels)
    }

    fn misfit(&self, input: &Spec) -> String {
        format!(
            "normalize has {} channels, but the last axis of {input} does not. Put the channels last.",
            self.channels
        )
    }
}

impl Step for Normalize {
    fn describe(&self) -> String {
        self.text.clone()
    }

    fn spec(&self, input: &Spec) -> Result<Spec> {
        cast::require_real("normalize", input.dtype)?;
        if !self.fits(input.shape.last().map(|last| last.unwrap_or(self.channels))) {
            fail!(Value, "{}", self.misfit(input));
        }
        Ok(Spec { dtype: DType::FLOAT32, shape: input.shape.clone() })
    }

    fn shape(&self, dtype: DType, input: Cell) -> Result<Shape> {
        if !self.fits(input.shape.last().copied()) {
            fail!(Data, "{}", self.misfit(&Spec::fixed(dtype, input.shape)));
        }
        Ok(Shape::from_slice(input.shape))
    }

    fn write(&self, dtype: DType, input: Cell, out: &mut [u8]) {
        let tile = self.mean.len();
        for (input, out) in input.bytes.chunks(tile * dtype.size()).zip(out.chunks_mut(tile * 4)) {
            cast::to_float32(dtype, input, out);
            standardise(out, self.scale, &self.mean, &self.std);
        }
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn standardise(values: &mut [u8], scale: f32, mean: &[f32], std: &[f32]) {
    for ((value, mean), std) in values.as_chunks_mut().0.iter_mut().zip(mean).zip(std) {
        *value = ((f32::from_ne_bytes(*value) * scale - mean) / std).to_ne_bytes();
    }
}

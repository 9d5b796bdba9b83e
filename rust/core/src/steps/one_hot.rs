//! `one_hot`.

use std::sync::Arc;

use multiversion::multiversion;

use super::{Step, cast};
use crate::Result;
use crate::data::{Cell, Class, DType, Shape, Spec};

pub fn one_hot(depth: i64, dtype: DType) -> Result<Arc<dyn Step>> {
    cast::require_real("one_hot", dtype)?;
    let Some(depth) = usize::try_from(depth).ok().filter(|depth| *depth > 0) else {
        fail!(Value, "depth must be at least 1, not {depth}.");
    };
    let mut one = vec![0; dtype.size()];
    cast::convert(DType::BOOL, &[1], dtype, &mut one);
    Ok(Arc::new(OneHot { depth, dtype, one }))
}

struct OneHot {
    depth: usize,
    dtype: DType,
    one: Vec<u8>,
}

/// Calls `each` with the labels, a block at a time. Any that `i64` cannot hold come out negative.
fn labels(dtype: DType, input: Cell, mut each: impl FnMut(&[[u8; 8]])) {
    const BLOCK: usize = 32;
    if dtype.size() == 8 {
        return each(input.bytes.as_chunks().0);
    }
    let mut wide = [[0; 8]; BLOCK];
    for block in input.bytes.chunks(BLOCK * dtype.size()) {
        let wide = &mut wide[..block.len() / dtype.size()];
        cast::convert(dtype, block, DType::INT64, wide.as_flattened_mut());
        each(wide);
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn largest_of(labels: &[[u8; 8]]) -> u64 {
    labels.iter().fold(0, |largest, label| u64::from_ne_bytes(*label).max(largest))
}

impl Step for OneHot {
    fn describe(&self) -> String {
        format!("one_hot({}, {})", self.depth, self.dtype)
    }

    fn spec(&self, input: &Spec) -> Result<Spec> {
        if !matches!(input.dtype.class(), Class::Int | Class::UInt | Class::Bool) {
            fail!(Type, "one_hot takes integers, not {}. Put a cast() before it.", input.dtype);
        }
        Ok(Spec { dtype: self.dtype, shape: [&input.shape[..], &[Some(self.depth)]].concat() })
    }

    fn shape(&self, dtype: DType, input: Cell) -> Result<Shape> {
        let mut largest = 0;
        labels(dtype, input, |block| largest = largest_of(block).max(largest));
        if largest >= self.depth as u64 {
            let label = largest as i64;
            fail!(
                Data,
                "one_hot({}) takes labels from 0 to {}, not {label}. Raise the depth, or map the labels.",
                self.depth,
                self.depth - 1
            );
        }
        Ok(input.shape.iter().copied().chain([self.depth]).collect())
    }

    fn write(&self, dtype: DType, input: Cell, out: &mut [u8]) {
        match self.one.len() {
            1 => self.scatter::<1>(dtype, input, out),
            2 => self.scatter::<2>(dtype, input, out),
            4 => self.scatter::<4>(dtype, input, out),
            _ => self.scatter::<8>(dtype, input, out),
        }
    }
}

impl OneHot {
    fn scatter<const SIZE: usize>(&self, dtype: DType, input: Cell, out: &mut [u8]) {
        out.fill(0);
        let (one, mut rows) =
            (self.one.as_chunks::<SIZE>().0[0], out.as_chunks_mut().0.chunks_exact_mut(self.depth));
        labels(dtype, input, |block| {
            block.iter().zip(&mut rows).for_each(|(label, row)| row[usize::from_ne_bytes(*label)] = one)
        });
    }
}

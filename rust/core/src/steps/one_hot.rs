//! `one_hot`.

use std::sync::Arc;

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

fn labels(dtype: DType, input: Cell<'_>) -> impl Iterator<Item = i128> {
    input.bytes.chunks_exact(dtype.size()).map(move |bytes| Cell { shape: &[], bytes }.integer(dtype))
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
        if let Some(label) = labels(dtype, input).find(|label| !(0..self.depth as i128).contains(label)) {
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
        let size = self.one.len();
        out.fill(0);
        for (label, out) in labels(dtype, input).zip(out.chunks_exact_mut(self.depth * size)) {
            out[label as usize * size..][..size].copy_from_slice(&self.one);
        }
    }
}

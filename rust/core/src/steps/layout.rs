//! `decode_raw`, `reshape` and `transpose`, which move bytes without reading them as numbers.

use std::sync::Arc;

use multiversion::multiversion;

use super::Step;
use crate::Result;
use crate::data::{Cell, DType, Shape, Spec, show_shape, strings};

fn require_numbers(step: &str, dtype: DType) -> Result<()> {
    if dtype.is_string() {
        fail!(Type, "{step} works with numbers, not {dtype}.");
    }
    Ok(())
}

pub fn decode_raw(dtype: DType) -> Result<Arc<dyn Step>> {
    require_numbers("decode_raw", dtype)?;
    Ok(Arc::new(DecodeRaw { dtype }))
}

struct DecodeRaw {
    dtype: DType,
}

impl Step for DecodeRaw {
    fn describe(&self) -> String {
        format!("decode_raw({})", self.dtype)
    }

    fn spec(&self, input: &Spec) -> Result<Spec> {
        if !input.dtype.is_string() {
            fail!(Type, "decode_raw takes bytes, not {}.", input.dtype);
        }
        Ok(Spec { dtype: self.dtype, shape: [&input.shape[..], &[None]].concat() })
    }

    fn shape(&self, _dtype: DType, input: Cell) -> Result<Shape> {
        let size = strings::items(input).next().map_or(0, <[u8]>::len);
        if let Some(other) = strings::items(input).find(|item| item.len() != size) {
            fail!(
                Data,
                "decode_raw cannot stack strings of {size} and {} bytes. Decode before batch().",
                other.len()
            );
        }
        if !size.is_multiple_of(self.dtype.size()) {
            fail!(Data, "{size} bytes are not a whole number of {} values. Check the dtype.", self.dtype);
        }
        Ok(input.shape.iter().copied().chain([size / self.dtype.size()]).collect())
    }

    fn write(&self, _dtype: DType, input: Cell, mut out: &mut [u8]) {
        for item in strings::items(input) {
            let (slot, rest) = out.split_at_mut(item.len());
            match self.dtype {
                DType::BOOL => {
                    slot.iter_mut().zip(item).for_each(|(value, byte)| *value = u8::from(*byte != 0))
                }
                _ => slot.copy_from_slice(item),
            }
            out = rest;
        }
    }
}

/// One dimension may be -1, for whatever is left.
pub fn reshape(shape: &[i64]) -> Result<Arc<dyn Step>> {
    let dims: Vec<_> = shape.iter().map(|dim| usize::try_from(*dim).ok()).collect();
    let known = dims.iter().flatten().try_fold(1usize, |product, dim| product.checked_mul(*dim));
    match known.filter(|_| {
        shape.iter().all(|dim| *dim >= -1) && dims.iter().filter(|dim| dim.is_none()).count() <= 1
    }) {
        Some(known) => Ok(Arc::new(Reshape { dims, known })),
        None => fail!(Value, "a shape has lengths of 0 or more, and at most one -1, unlike {shape:?}."),
    }
}

struct Reshape {
    dims: Vec<Option<usize>>,
    /// The product of the dimensions that are given.
    known: usize,
}

impl Step for Reshape {
    fn describe(&self) -> String {
        format!("reshape({})", show_shape(&self.dims).replace("None", "-1"))
    }

    fn spec(&self, input: &Spec) -> Result<Spec> {
        require_numbers("reshape", input.dtype)?;
        let Some(shape) = input.fixed_shape() else {
            return Ok(Spec { dtype: input.dtype, shape: self.dims.clone() });
        };
        let made = self
            .shape(input.dtype, Cell { shape: &shape, bytes: &[] })
            .map_err(|error| error!(Value, "{error}"))?;
        Ok(Spec::fixed(input.dtype, &made))
    }

    fn shape(&self, _dtype: DType, input: Cell) -> Result<Shape> {
        let values: usize = input.shape.iter().product();
        let shape: Shape = self.dims.iter().map(|dim| dim.unwrap_or(values / self.known.max(1))).collect();
        if shape.iter().product::<usize>() != values {
            fail!(
                Data,
                "an array of shape {} has {values} values, which do not fit {}.",
                show_shape(input.shape),
                self.describe()
            );
        }
        Ok(shape)
    }

    fn write(&self, _dtype: DType, input: Cell, out: &mut [u8]) {
        out.copy_from_slice(input.bytes);
    }
}

/// Negative axes count from the end.
pub fn transpose(axes: &[i64]) -> Result<Arc<dyn Step>> {
    let from_start: Vec<_> =
        axes.iter().map(|&axis| if axis < 0 { axis + axes.len() as i64 } else { axis } as usize).collect();
    if !(0..axes.len()).all(|axis| from_start.contains(&axis)) {
        fail!(Value, "axes must name each axis once, unlike {axes:?}.");
    }
    Ok(Arc::new(Transpose { axes: from_start }))
}

struct Transpose {
    axes: Vec<usize>,
}

impl Step for Transpose {
    fn describe(&self) -> String {
        format!("transpose({})", show_shape(&self.axes))
    }

    fn spec(&self, input: &Spec) -> Result<Spec> {
        require_numbers("transpose", input.dtype)?;
        if input.shape.len() != self.axes.len() {
            fail!(Value, "{} needs {} axes, but the elements are {input}.", self.describe(), self.axes.len());
        }
        Ok(Spec { dtype: input.dtype, shape: self.axes.iter().map(|&axis| input.shape[axis]).collect() })
    }

    fn shape(&self, _dtype: DType, input: Cell) -> Result<Shape> {
        Ok(self.axes.iter().map(|&axis| input.shape[axis]).collect())
    }

    fn write(&self, dtype: DType, input: Cell, out: &mut [u8]) {
        // The output's axes as (length, step in the input), with those merged that stay neighbours.
        let mut axes = smallvec::SmallVec::<[(usize, usize); 6]>::new();
        for &axis in &self.axes {
            let (length, step) =
                (input.shape[axis], input.shape[axis + 1..].iter().product::<usize>() * dtype.size());
            match axes.last_mut() {
                Some(outer) if outer.1 == length * step => *outer = (outer.0 * length, step),
                _ => axes.push((length, step)),
            }
        }
        let unit = axes
            .last()
            .filter(|(_, step)| *step == dtype.size())
            .map_or(dtype.size(), |(length, step)| length * step);
        if unit != dtype.size() {
            axes.pop();
        }
        if !out.is_empty() {
            gather(input.bytes, &axes, unit, out);
        }
    }
}

/// Fills `out` with pieces of `unit` bytes, walking `input` along `axes`.
fn gather(input: &[u8], axes: &[(usize, usize)], unit: usize, out: &mut [u8]) {
    match *axes {
        [] => out.copy_from_slice(&input[..unit]),
        [(_, step)] => gather_line(input, step, unit, out),
        [(length, step), ref inner @ ..] => {
            for (index, out) in out.chunks_exact_mut(out.len() / length).enumerate() {
                gather(&input[index * step..], inner, unit, out);
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn gather_line(input: &[u8], step: usize, unit: usize, out: &mut [u8]) {
    #[inline(always)]
    fn line(input: &[u8], step: usize, unit: usize, out: &mut [u8]) {
        // The last piece may have less than a step after it.
        let (body, last) = out.split_at_mut(out.len() - unit);
        last.copy_from_slice(&input[body.len() / unit * step..][..unit]);
        for (to, from) in body.chunks_exact_mut(unit).zip(input.chunks_exact(step)) {
            to.copy_from_slice(&from[..unit]);
        }
    }
    // With constants the loop vectorises; three channels going first is the case that matters.
    match (unit, step) {
        (1, 3) => line(input, 3, 1, out),
        (2, 6) => line(input, 6, 2, out),
        (4, 12) => line(input, 12, 4, out),
        (1, _) => line(input, step, 1, out),
        (2, _) => line(input, step, 2, out),
        (4, _) => line(input, step, 4, out),
        (8, _) => line(input, step, 8, out),
        _ => line(input, step, unit, out),
    }
}

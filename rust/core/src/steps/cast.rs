//! `cast`, with the results of NumPy's `astype`. A float that no integer of the type holds saturates.

use std::sync::Arc;

use half::{bf16, f16};
use multiversion::multiversion;

use super::Step;
use crate::Result;
use crate::data::{Cell, Class, DType, Spec};

pub fn cast(to: DType) -> Result<Arc<dyn Step>> {
    require_real("cast", to)?;
    Ok(Arc::new(Cast { to }))
}

pub(super) fn require_real(step: &str, dtype: DType) -> Result<()> {
    if !matches!(dtype.class(), Class::Bool | Class::Int | Class::UInt | Class::Float | Class::BFloat)
        || dtype.size() > 8
    {
        fail!(Type, "{step} works with bools, integers and floats, not {dtype}.");
    }
    Ok(())
}

struct Cast {
    to: DType,
}

impl Step for Cast {
    fn describe(&self) -> String {
        format!("cast({})", self.to)
    }

    fn spec(&self, input: &Spec) -> Result<Spec> {
        require_real("cast", input.dtype).map(|()| Spec { dtype: self.to, shape: input.shape.clone() })
    }

    fn write(&self, dtype: DType, input: Cell, out: &mut [u8]) {
        convert(dtype, input.bytes, self.to, out);
    }
}

/// Expands `$each!(decode)` with a function from the bytes of `$dtype` to a Rust number.
macro_rules! decoding {
    ($dtype:expr, $each:ident) => {
        match ($dtype.class(), $dtype.size()) {
            (Class::Bool, _) => $each!(|[byte]: [u8; 1]| u8::from(byte != 0)),
            (Class::Int, 1) => $each!(i8::from_ne_bytes),
            (Class::Int, 2) => $each!(i16::from_ne_bytes),
            (Class::Int, 4) => $each!(i32::from_ne_bytes),
            (Class::Int, _) => $each!(i64::from_ne_bytes),
            (Class::UInt, 1) => $each!(u8::from_ne_bytes),
            (Class::UInt, 2) => $each!(u16::from_ne_bytes),
            (Class::UInt, 4) => $each!(u32::from_ne_bytes),
            (Class::UInt, _) => $each!(u64::from_ne_bytes),
            (Class::BFloat, _) => $each!(|bytes| bf16::from_ne_bytes(bytes).to_f32()),
            (_, 2) => $each!(|bytes| f16::from_ne_bytes(bytes).to_f32()),
            (_, 4) => $each!(f32::from_ne_bytes),
            _ => $each!(f64::from_ne_bytes),
        }
    };
}

#[inline(always)]
fn each<const FROM: usize, const TO: usize>(
    input: &[u8],
    out: &mut [u8],
    change: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for (from, to) in input.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *to = change(*from);
    }
}

/// The usual target gets the widest vectors that the processor has.
#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2+f16c"))]
pub(super) fn to_float32(from: DType, input: &[u8], out: &mut [u8]) {
    macro_rules! run {
        ($decode:expr) => {
            each(input, out, |bytes| (($decode)(bytes) as f32).to_ne_bytes())
        };
    }
    decoding!(from, run)
}

#[allow(clippy::unnecessary_cast, clippy::redundant_closure_call)]
pub(super) fn convert(from: DType, input: &[u8], to: DType, out: &mut [u8]) {
    macro_rules! run {
        ($decode:expr) => {{
            macro_rules! into {
                ($type:ty) => {
                    each(input, out, |bytes| (($decode)(bytes) as $type).to_ne_bytes())
                };
            }
            match (to.class(), to.size()) {
                (Class::Bool, _) => each(input, out, |bytes| [u8::from(($decode)(bytes) as f64 != 0.0)]),
                (Class::Int, 1) => into!(i8),
                (Class::Int, 2) => into!(i16),
                (Class::Int, 4) => into!(i32),
                (Class::Int, _) => into!(i64),
                (Class::UInt, 1) => into!(u8),
                (Class::UInt, 2) => into!(u16),
                (Class::UInt, 4) => into!(u32),
                (Class::UInt, _) => into!(u64),
                (Class::BFloat, _) => {
                    each(input, out, |bytes| bf16::from_f32(($decode)(bytes) as f32).to_ne_bytes())
                }
                (_, 2) => each(input, out, |bytes| to_half(($decode)(bytes) as f64).to_ne_bytes()),
                _ => into!(f64),
            }
        }};
    }
    match to {
        _ if to == from => out.copy_from_slice(input),
        DType::FLOAT32 => to_float32(from, input, out),
        _ if from == DType::FLOAT32 && (to.class(), to.size()) == (Class::Float, 2) => {
            float32_to_half(input, out)
        }
        _ => decoding!(from, run),
    }
}

/// Rounds once. The step through `f32` rounds to odd, so that it cannot create a tie.
fn to_half(value: f64) -> f16 {
    let near = value as f32;
    let inexact = f64::from(near) != value && near.is_finite();
    let truncated = near.to_bits() - u32::from(inexact && f64::from(near).abs() > value.abs());
    f16::from_f32(f32::from_bits(truncated | u32::from(inexact)))
}

fn float32_to_half(input: &[u8], out: &mut [u8]) {
    use half::slice::HalfFloatSliceExt;
    const BLOCK: usize = 256;
    let (mut wide, mut narrow) = ([0.0; BLOCK], [f16::ZERO; BLOCK]);
    for (input, out) in input.chunks(4 * BLOCK).zip(out.chunks_mut(2 * BLOCK)) {
        let count = out.len() / 2;
        wide.iter_mut()
            .zip(input.as_chunks().0)
            .for_each(|(value, bytes)| *value = f32::from_ne_bytes(*bytes));
        narrow[..count].convert_from_f32_slice(&wide[..count]);
        out.as_chunks_mut().0.iter_mut().zip(&narrow).for_each(|(bytes, value)| *bytes = value.to_ne_bytes());
    }
}

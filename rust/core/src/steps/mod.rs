//! Native steps. A chain of them runs a row at a time, through two scratch buffers into the output.

mod cast;
mod layout;
mod normalize;
mod one_hot;

use std::sync::Arc;

pub use cast::cast;
pub use layout::{decode_raw, reshape, transpose};
pub use normalize::normalize;
pub use one_hot::one_hot;

use crate::data::{Cell, DType, Nest, Placement, Rows, Schema, Shape, Spec, Writer};
use crate::{Error, Result, exec};

/// A function from one leaf to an array of numbers.
pub trait Step: Send + Sync {
    /// The call that made it, with every argument.
    fn describe(&self) -> String;

    /// What it makes of such a leaf. Fails if it can take none of them.
    fn spec(&self, input: &Spec) -> Result<Spec>;

    /// The shape that it makes of a value whose dtype and rank `spec` took. Fails if the value is bad.
    fn shape(&self, _dtype: DType, input: Cell) -> Result<Shape> {
        Ok(Shape::from_slice(input.shape))
    }

    /// Fills `out`, for a value that `shape` took.
    fn write(&self, dtype: DType, input: Cell, out: &mut [u8]);
}

/// The spec before the first step, and after each.
fn specs(steps: &[Arc<dyn Step>], input: &Schema) -> Result<Vec<Spec>> {
    if *input.nest != Nest::Leaf {
        fail!(
            Type,
            "{} takes one array, but the elements are {input}. Choose one with field=.",
            steps[0].describe()
        );
    }
    let mut specs = vec![input.leaves[0].clone()];
    for step in steps {
        specs.push(step.spec(&specs[specs.len() - 1])?);
    }
    Ok(specs)
}

pub fn schema(steps: &[Arc<dyn Step>], input: &Schema) -> Result<Schema> {
    Ok(Schema::leaf(specs(steps, input)?.remove(steps.len())))
}

/// Takes rows that are all good.
pub fn apply(steps: &[Arc<dyn Step>], rows: Rows, placement: Placement) -> Result<Rows> {
    let Some(outline) = rows.outline() else { return Ok(rows) };
    let (specs, column) = (specs(steps, &outline)?, &rows.columns()[0]);
    let result = &specs[steps.len()];
    let mut writer = Writer::new(result.dtype, result.shape.len(), rows.len(), placement);
    let (mut scratch, mut spare, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for row in 0..rows.len() {
        if row % 64 == 0 {
            exec::check()?;
        }
        let mut shape = Shape::new();
        for (number, step) in steps.iter().enumerate() {
            let input = if number == 0 {
                column.cell_in_sequence(row)
            } else {
                Cell { shape: &shape, bytes: &scratch }
            };
            let made = match step.shape(specs[number].dtype, input) {
                Ok(made) => made,
                Err(error) => {
                    faults.push((row, error));
                    break;
                }
            };
            let size =
                made.iter().fold(specs[number + 1].dtype.size(), |size, dim| size.saturating_mul(*dim));
            if number + 1 == steps.len() {
                step.write(specs[number].dtype, input, writer.push(&made, size)?);
            } else {
                spare
                    .try_reserve(size.saturating_sub(spare.len()))
                    .map_err(|_| Error::out_of_memory(size))?;
                spare.resize(size, 0);
                step.write(specs[number].dtype, input, &mut spare);
                std::mem::swap(&mut scratch, &mut spare);
                shape = made;
            }
        }
    }
    Ok(Rows::leaf(writer.finish()).with_faults(faults))
}

//! Gathers what a user's function returns, one element at a time, and holds it to one schema.

use std::sync::OnceLock;

use super::{Cell, DType, Faults, Nest, Placement, Rows, Schema, Spec, Writer};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Leaf<'a> {
    pub dtype: DType,
    pub cell: Cell<'a>,
}

pub struct Collector<'a> {
    schema: &'a OnceLock<Schema>,
    expected: usize,
    placement: Placement,
    writers: Vec<Writer>,
    good: usize,
    faults: Faults,
}

impl<'a> Collector<'a> {
    /// An empty `schema` is learnt from the first element.
    pub fn new(schema: &'a OnceLock<Schema>, expected: usize, placement: Placement) -> Self {
        Self { schema, expected, placement, writers: Vec::new(), good: 0, faults: Vec::new() }
    }

    pub fn schema(&self) -> Option<&'a Schema> {
        self.schema.get()
    }

    /// Sets the schema, unless another thread just has.
    pub fn learn(&self, nest: Nest, leaves: impl Iterator<Item = (DType, usize)>) -> &'a Schema {
        let leaves = leaves.map(|(dtype, rank)| Spec::varying(dtype, rank)).collect();
        let _ = self.schema.set(Schema::new(nest, leaves));
        self.schema.get().expect("it has been set")
    }

    /// Adds an element with the schema's nest. If a leaf does not fit, the element is an error.
    #[inline]
    pub fn push<'b>(&mut self, leaves: impl Iterator<Item = Leaf<'b>> + Clone) -> Result<()> {
        let schema = self.schema().expect("the schema comes first");
        for (number, (spec, leaf)) in schema.leaves.iter().zip(leaves.clone()).enumerate() {
            if !spec.admits(leaf.dtype, leaf.cell.shape) {
                self.fail(spec.refusal(&schema.nest.name_leaf(number), leaf.dtype, leaf.cell.shape));
                return Ok(());
            }
        }
        if self.good == 0 {
            let writer =
                |spec: &Spec| Writer::new(spec.dtype, spec.shape.len(), self.expected, self.placement);
            self.writers = schema.leaves.iter().map(writer).collect();
        }
        self.good += 1;
        self.writers.iter_mut().zip(leaves).try_for_each(|(writer, leaf)| writer.push_cell(leaf.cell))
    }

    /// Adds an element that is an error.
    pub fn fail(&mut self, error: Error) {
        self.faults.push((self.good + self.faults.len(), error));
    }

    pub fn finish(self) -> Rows {
        let good = match self.schema() {
            Some(schema) if self.good > 0 => Rows::from_writers(self.good, schema.nest.clone(), self.writers),
            _ => Rows::default(),
        };
        good.with_faults(self.faults)
    }
}

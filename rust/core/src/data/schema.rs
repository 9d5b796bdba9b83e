//! What is known of a dataset's elements without reading them.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{DType, Key, Nest};
use crate::Result;

pub type Shape = SmallVec<[usize; 4]>;

/// A shape as Python prints it.
pub fn show_shape<T: Copy + Into<Option<usize>>>(shape: &[T]) -> String {
    let dims: Vec<_> = shape.iter().map(|&dim| dim.into().map_or("None".into(), |n| n.to_string())).collect();
    format!("({}{})", dims.join(", "), if dims.len() == 1 { "," } else { "" })
}

/// One leaf. `None` is a dimension that may vary.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub dtype: DType,
    pub shape: Vec<Option<usize>>,
}

impl Spec {
    pub fn fixed(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.iter().copied().map(Some).collect() }
    }

    pub fn varying(dtype: DType, rank: usize) -> Self {
        Self { dtype, shape: vec![None; rank] }
    }

    pub fn fixed_shape(&self) -> Option<Shape> {
        self.shape.iter().copied().collect()
    }

    #[inline]
    pub fn admits(&self, dtype: DType, shape: &[usize]) -> bool {
        dtype == self.dtype
            && shape.len() == self.shape.len()
            && self.shape.iter().zip(shape).all(|(want, have)| want.is_none_or(|want| want == *have))
    }

    /// The error for a value that this spec does not admit.
    pub fn refusal(&self, leaf: &str, dtype: DType, shape: &[usize]) -> crate::Error {
        error!(
            Data,
            "{leaf} is {}, but this dataset's elements have {self} there. Nothing is cast silently: give \
             every element the same dtype and rank, and the dimensions that element_spec= states.",
            Self::fixed(dtype, shape)
        )
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, show_shape(&self.shape))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub nest: Arc<Nest>,
    pub leaves: Vec<Spec>,
}

impl Schema {
    pub fn new(nest: Nest, leaves: Vec<Spec>) -> Self {
        Self { nest: Arc::new(nest), leaves }
    }

    pub fn leaf(spec: Spec) -> Self {
        Self::new(Nest::Leaf, vec![spec])
    }

    /// `parts` in place of the leaves of `nest`.
    pub fn graft(nest: &Nest, parts: &[Schema]) -> Self {
        let leaves = parts.iter().flat_map(|part| part.leaves.iter().cloned()).collect();
        Self::new(nest.graft(&mut parts.iter().map(|part| &*part.nest)), leaves)
    }

    /// With one more leading dimension.
    pub fn stacked(mut self, count: Option<usize>) -> Self {
        self.leaves.iter_mut().for_each(|leaf| leaf.shape.insert(0, count));
        self
    }

    pub fn field(&self, key: &Key) -> Result<Self> {
        let (item, leaves) = self.nest.field(key)?;
        Ok(Self::new(self.nest.items()[item].clone(), self.leaves[leaves].to_vec()))
    }

    pub fn with_field(mut self, key: &Key, replacement: Self) -> Result<Self> {
        let (item, leaves) = self.nest.field(key)?;
        self.leaves.splice(leaves, replacement.leaves);
        Ok(Self::new(self.nest.with_item(item, (*replacement.nest).clone()), self.leaves))
    }

    /// What is true of the elements of both, if nests, dtypes and ranks agree.
    pub fn either(&self, other: &Self) -> Option<Self> {
        self.combine(other, |a, b| Some(if a == b { a } else { None }))
    }

    /// What is true of an element that fits both, if one can.
    pub fn both(&self, other: &Self) -> Option<Self> {
        self.combine(other, |a, b| (a.is_none() || b.is_none() || a == b).then_some(a.or(b)))
    }

    fn combine(
        &self,
        other: &Self,
        dim: impl Fn(Option<usize>, Option<usize>) -> Option<Option<usize>>,
    ) -> Option<Self> {
        let leaf = |(a, b): (&Spec, &Spec)| {
            let shape = a.shape.iter().zip(&b.shape).map(|(a, b)| dim(*a, *b)).collect::<Option<_>>()?;
            (a.dtype == b.dtype && a.shape.len() == b.shape.len()).then_some(Spec { dtype: a.dtype, shape })
        };
        let leaves = self.leaves.iter().zip(&other.leaves).map(leaf).collect::<Option<_>>()?;
        (self.nest == other.nest).then(|| Self { nest: self.nest.clone(), leaves })
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.nest.show(&|leaf| self.leaves[leaf].to_string()))
    }
}

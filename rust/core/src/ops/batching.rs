//! What the operators that make batches share: padding rules, and stacking for one stage.

use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::data::stack::{Padding, Stacker};
use crate::data::{Placement, Rows, Schema};
use crate::exec::{Pace, Pool};
use crate::plan::{Python, Site};

/// Turns the user's `padded_shapes` and `padding_values` into one rule per leaf. How they are meant
/// depends on the elements' nest and dtypes, which may not be known until the first is made.
pub trait PaddingSource: Send + Sync {
    fn describe(&self) -> String;
    fn resolve(&self, schema: &Schema) -> Result<Vec<Padding>>;
}

#[derive(Clone, Default)]
pub struct Padder {
    /// Without one, each dimension is padded with zeros to the longest in the batch.
    source: Option<Arc<dyn PaddingSource>>,
    rules: Arc<OnceLock<Vec<Padding>>>,
}

impl Padder {
    pub fn new(source: Option<Arc<dyn PaddingSource>>) -> Self {
        Self { source, rules: Arc::default() }
    }

    /// To be appended to other arguments.
    pub(super) fn arguments(&self) -> String {
        self.source.iter().map(|source| format!(", {}", source.describe())).collect()
    }

    pub(super) fn rules(&self, schema: impl FnOnce() -> Option<Schema>) -> Result<&[Padding]> {
        if self.rules.get().is_none()
            && let Some(schema) = schema()
        {
            let defaults = || Ok(vec![Padding::default(); schema.leaves.len()]);
            let _ =
                self.rules.set(self.source.as_ref().map_or_else(defaults, |source| source.resolve(&schema))?);
        }
        Ok(self.rules.get().map_or(&[], Vec::as_slice))
    }

    /// The schema of a padded element.
    pub(super) fn padded(&self, mut schema: Schema) -> Result<Schema> {
        let rules = self.rules(|| Some(schema.clone()))?;
        for (leaf, rule) in schema.leaves.iter_mut().zip(rules) {
            leaf.shape.iter_mut().zip(&rule.shape).for_each(|(dim, padded)| *dim = padded.or(*dim));
        }
        Ok(schema)
    }
}

#[derive(Clone)]
pub(super) struct Batcher {
    pub padder: Option<Padder>,
    parallel_from: usize,
    placement: Placement,
    pool: Pool,
    pub label: Arc<str>,
}

impl Batcher {
    pub fn new(site: &Site, padder: Option<Padder>, parallel: Option<bool>) -> Result<Self> {
        // The batches of a pipeline that ends on a named pool are made there, so it also shares the copy.
        let named = site.lane().pool.filter(Pool::is_by_user);
        let parallel_from = match parallel {
            Some(parallel) => {
                if parallel {
                    0
                } else {
                    usize::MAX
                }
            }
            // Unless a function holds them up, the other threads are making other batches.
            None if site.lane().python == Python::Never => Pace::HUGE,
            None => 4 << 20,
        };
        Ok(Self {
            padder,
            parallel_from,
            placement: site.env.placement,
            pool: named.map_or_else(|| site.pool(), Ok)?,
            label: site.node.label().clone(),
        })
    }

    pub fn stack(
        &self,
        rows: Rows,
        sizes: impl ExactSizeIterator<Item = usize>,
        position_of: &dyn Fn(usize) -> u64,
    ) -> Result<Rows> {
        let padding = self.padder.as_ref().map(|padder| padder.rules(|| rows.outline())).transpose()?;
        self.stack_padded(rows, sizes, padding, position_of)
    }

    pub fn stack_padded(
        &self,
        rows: Rows,
        sizes: impl ExactSizeIterator<Item = usize>,
        padding: Option<&[Padding]>,
        position_of: &dyn Fn(usize) -> u64,
    ) -> Result<Rows> {
        let stacker = Stacker {
            padding,
            parallel_from: self.parallel_from,
            placement: self.placement,
            pool: &self.pool,
            stage: &self.label,
            position_of,
        };
        stacker.stack(rows, sizes)
    }
}

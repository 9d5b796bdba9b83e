//! What the stages of one iterator share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{Meter, Node};
use crate::Result;
use crate::exec::Pool;
use crate::process::lock;

/// Something that holds work which must be on disk when an iteration ends.
pub trait Flush: Send + Sync {
    fn flush(&self) -> Result<()>;
}

#[derive(Default)]
pub struct Run {
    /// By node id, like the maps below.
    epochs: FxHashMap<u64, u64>,
    pools: Mutex<FxHashMap<u64, Pool>>,
    meters: Mutex<FxHashMap<u64, Arc<Meter>>>,
    skips: Mutex<FxHashMap<u64, Arc<AtomicU64>>>,
    unflushed: Mutex<Vec<Arc<dyn Flush>>>,
    cache_misses: AtomicU64,
    /// For a dataset that a function made: the run and the stage that it is part of.
    outer: Option<(Arc<Run>, Arc<Meter>)>,
    nested_skips: AtomicU64,
}

impl Run {
    /// `epochs` has a number for each of the dataset's counters.
    pub fn new(dataset: &Node, epochs: &[u64]) -> Arc<Self> {
        let epochs = dataset.counting().map(|(node, _)| node.id()).zip(epochs.iter().copied()).collect();
        Arc::new(Self { epochs, ..Self::default() })
    }

    pub(super) fn nested(self: &Arc<Self>, maker: &Node) -> Arc<Self> {
        let outer = self.outer.clone().unwrap_or_else(|| (self.clone(), self.meter(maker)));
        Arc::new(Self { outer: Some(outer), ..Self::default() })
    }

    pub(super) fn epoch(&self, node: &Node) -> u64 {
        self.epochs.get(&node.id()).copied().unwrap_or(0)
    }

    pub(super) fn private_pool(&self, node: &Node, size: usize) -> Pool {
        lock(&self.pools).entry(node.id()).or_insert_with(|| Pool::private(size, "feedline-py")).clone()
    }

    pub fn meter(&self, node: &Node) -> Arc<Meter> {
        match &self.outer {
            Some((_, outer)) => Arc::new(Meter::nested(node.label().clone(), outer.clone())),
            None => lock(&self.meters)
                .entry(node.id())
                .or_insert_with(|| Arc::new(Meter::new(node.label().clone())))
                .clone(),
        }
    }

    /// How many elements one `ignore_errors` has skipped, over all rounds.
    pub fn skips_of(&self, node: &Node) -> Arc<AtomicU64> {
        lock(&self.skips).entry(node.id()).or_default().clone()
    }

    pub fn count_nested_skip(&self) {
        self.outer.iter().for_each(|(outer, _)| _ = outer.nested_skips.fetch_add(1, Ordering::Relaxed));
    }

    pub fn skipped(&self) -> u64 {
        let own: u64 = lock(&self.skips).values().map(|count| count.load(Ordering::Relaxed)).sum();
        own + self.nested_skips.load(Ordering::Relaxed)
    }

    pub fn count_cache_miss(&self) {
        self.cache_misses.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn cache_misses(&self) -> u64 {
        self.cache_misses.load(Ordering::Relaxed)
    }

    pub fn flush_at_end(&self, work: Arc<dyn Flush>) {
        let mut unflushed = lock(&self.unflushed);
        if !unflushed.iter().any(|known| Arc::ptr_eq(known, &work)) {
            unflushed.push(work);
        }
    }

    pub fn has_work_to_flush(&self) -> bool {
        !lock(&self.unflushed).is_empty()
    }

    /// Flushes, and lets the private threads end. The statistics stay.
    pub fn release(&self) -> Result<()> {
        let pools = std::mem::take(&mut *lock(&self.pools));
        drop(pools);
        self.flush()
    }

    pub fn flush(&self) -> Result<()> {
        let unflushed = std::mem::take(&mut *lock(&self.unflushed));
        let results: Vec<_> = unflushed.iter().map(|work| work.flush()).collect();
        results.into_iter().collect()
    }
}

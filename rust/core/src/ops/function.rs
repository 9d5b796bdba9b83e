//! The user's code, as the core sees it.

use std::any::Any;
use std::path::Path;

use crate::Result;
use crate::data::{Collector, Rows};
use crate::plan::Dataset;

/// What a function's result is read as.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    /// True or false, as 1 or 0.
    Truth,
    /// The same, but there is no call after the first false.
    TruthUntilFalse,
    Integer,
}

/// Its methods take rows that are all good. They call `exec::cancelled` between rows, and return
/// `Err` only for what is no single element's fault.
pub trait Function: Send + Sync {
    fn name(&self) -> String;

    fn fingerprint(&self, cache_directory: &Path) -> Result<String>;

    /// Adds one element or error to `out` for each row. With `seeds`, each call also gets a generator.
    fn map(&self, rows: Rows, seeds: Option<&[u64]>, out: &mut Collector) -> Result<()>;

    fn ask(&self, rows: Rows, answer: Answer) -> Result<Vec<Result<i64>>>;

    /// The dataset that it makes of a single row, and what must be kept for as long as that is read.
    fn dataset(&self, row: Rows) -> Result<(Dataset, Box<dyn Any + Send>)>;
}

pub trait Generator: Send + Sync {
    fn name(&self) -> String;

    fn start(&self) -> Result<Box<dyn Elements>>;
}

/// One run of a generator. An `Err` ends it; `out` keeps what came before.
pub trait Elements: Send {
    /// Adds `count` elements or errors to `out`, or fewer at the end.
    fn pull(&mut self, count: usize, out: &mut Collector) -> Result<()>;
}

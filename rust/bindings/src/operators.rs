//! The constructors of datasets that have inputs.
#![allow(clippy::too_many_arguments)]

use std::path::PathBuf;
use std::sync::Arc;

use feedline_core::Result;
use feedline_core::ops::{self, BatchOptions, BucketOptions, Function, MapOptions, Ranks};
use feedline_core::plan::{self, Dataset};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::dataset::{Node, Options, Pool};
use crate::errors::Fallible;
use crate::function::{Callback, padder};
use crate::incoming::{flatten, read_key};
use crate::interpreter::asking;
use crate::steps::NativeStep;

type Input<'a, 'py> = &'a Bound<'py, Node>;
type Object<'a, 'py> = &'a Bound<'py, PyAny>;

fn over(
    input: Input,
    options: &Options,
    make: impl FnOnce(Dataset, plan::Options) -> Result<Dataset> + Send,
) -> Fallible<Node> {
    let node = input.get();
    Node::make(input.py(), &[node], || make(node.dataset.clone(), options.0.clone()))
}

fn over_all(
    py: Python,
    inputs: &[Bound<Node>],
    make: impl FnOnce(Vec<Dataset>) -> Result<Dataset> + Send,
) -> Fallible<Node> {
    let nodes: Vec<_> = inputs.iter().map(Bound::get).collect();
    Node::make(py, &nodes, || make(nodes.iter().map(|node| node.dataset.clone()).collect()))
}

#[pyfunction]
pub fn batch(
    input: Input,
    batch_size: i64,
    drop_remainder: bool,
    parallel_copy: Option<bool>,
    padded: bool,
    padding: Option<Object>,
    options: &Options,
) -> Fallible<Node> {
    let how =
        BatchOptions { drop_remainder, parallel_copy, padder: padded.then(|| padder(padding)).transpose()? };
    over(input, options, |input, options| ops::batch(input, batch_size, how, options))
}

#[pyfunction]
pub fn repeat(input: Input, count: Option<i64>, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::repeat(input, count, options))
}

#[pyfunction]
pub fn shard(
    input: Input,
    num_shards: i64,
    index: i64,
    require_non_empty: bool,
    options: &Options,
) -> Fallible<Node> {
    over(input, options, |input, options| ops::shard(input, num_shards, index, require_non_empty, options))
}

#[pyfunction]
pub fn cache(
    input: Input,
    directory: Option<PathBuf>,
    key: Option<String>,
    options: &Options,
) -> Fallible<Node> {
    over(input, options, |input, options| ops::cache(input, directory, key, options))
}

#[pyfunction]
pub fn with_thread_pool(input: Input, pool: &Pool, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::with_thread_pool(input, pool.0.clone(), options))
}

#[pyfunction]
pub fn prefetch(input: Input, buffer_size: i64, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::prefetch(input, buffer_size, options))
}

#[pyfunction]
pub fn take(input: Input, count: i64, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::take(input, count, options))
}

#[pyfunction]
pub fn skip(input: Input, count: i64, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::skip(input, count, options))
}

#[pyfunction]
pub fn shuffle(
    input: Input,
    buffer_size: Option<i64>,
    seed: u64,
    reshuffle: bool,
    options: &Options,
) -> Fallible<Node> {
    over(input, options, |input, options| ops::shuffle(input, buffer_size, seed, reshuffle, options))
}

#[pyfunction]
pub fn split(input: Input, fractions: Vec<f64>, part: usize, seed: u64, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::split(input, &fractions, part, seed, options))
}

#[pyfunction]
pub fn with_seed(input: Input, seed: u64) -> Fallible<Node> {
    over(input, &Options(plan::Options::default()), |input, _| input.with_seed(seed))
}

/// `ranks` is the rank and world size, or a function that finds them.
#[pyfunction]
pub fn distribute(input: Input, ranks: Object, pad: bool, options: &Options) -> Fallible<Node> {
    let ranks = if ranks.is_callable() {
        let find = ranks.clone().unbind();
        Ranks::found_by(Arc::new(move || asking(|py| find.bind(py).call0()?.extract())))
    } else {
        let (rank, world_size) = ranks.extract()?;
        Ranks::given(rank, world_size)?
    };
    over(input, options, |input, options| ops::distribute(input, ranks, pad, options))
}

#[pyfunction]
pub fn map(
    input: Input,
    function: Object,
    num_parallel_calls: Option<i64>,
    field: Option<Object>,
    seed: Option<u64>,
    options: &Options,
) -> Fallible<Node> {
    let (function, how) = (
        Callback::of(function)?,
        MapOptions { num_parallel_calls, field: field.map(read_key).transpose()?, seed },
    );
    over(input, options, |input, options| ops::map(input, function, how, options))
}

#[pyfunction]
pub fn map_native(
    input: Input,
    steps: Vec<Bound<NativeStep>>,
    field: Option<Object>,
    options: &Options,
) -> Fallible<Node> {
    let (steps, field) =
        (steps.iter().map(|step| step.get().0.clone()).collect(), field.map(read_key).transpose()?);
    over(input, options, |input, options| ops::map_native(input, steps, field, options))
}

#[pyfunction]
pub fn filter(input: Input, predicate: Object, options: &Options) -> Fallible<Node> {
    let predicate = Callback::of(predicate)?;
    over(input, options, |input, options| ops::filter(input, predicate, options))
}

#[pyfunction]
pub fn take_while(input: Input, predicate: Object, options: &Options) -> Fallible<Node> {
    let predicate = Callback::of(predicate)?;
    over(input, options, |input, options| ops::take_while(input, predicate, options))
}

#[pyfunction]
pub fn flat_map(input: Input, function: Object, options: &Options) -> Fallible<Node> {
    let function = Callback::of(function)?;
    over(input, options, |input, options| ops::flat_map(input, function, options))
}

#[pyfunction]
pub fn interleave(
    input: Input,
    function: Object,
    cycle_length: Option<i64>,
    block_length: Option<i64>,
    num_parallel_calls: Option<i64>,
    options: &Options,
) -> Fallible<Node> {
    let function = Callback::of(function)?;
    over(input, options, |input, options| {
        ops::interleave(input, function, cycle_length, block_length, num_parallel_calls, options)
    })
}

#[pyfunction]
pub fn ignore_errors(input: Input, max_errors: Option<i64>, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::ignore_errors(input, max_errors, options))
}

#[pyfunction]
pub fn enumerate(input: Input, start: i64, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::enumerate(input, start, options))
}

#[pyfunction]
pub fn unbatch(input: Input, options: &Options) -> Fallible<Node> {
    over(input, options, ops::unbatch)
}

#[pyfunction]
pub fn sliding_window(input: Input, size: i64, shift: i64, stride: i64, options: &Options) -> Fallible<Node> {
    over(input, options, |input, options| ops::sliding_window(input, size, shift, stride, options))
}

#[pyfunction]
pub fn pack(
    input: Input,
    lengths: Vec<(Option<String>, i64)>,
    split: bool,
    padding: Option<Object>,
    options: &Options,
) -> Fallible<Node> {
    let padder = padder(padding)?;
    over(input, options, |input, options| ops::pack(input, lengths, split, padder, options))
}

#[pyfunction]
pub fn batch_by_tokens(
    input: Input,
    max_tokens: i64,
    padding: Option<Object>,
    options: &Options,
) -> Fallible<Node> {
    let padder = padder(padding)?;
    over(input, options, |input, options| ops::batch_by_tokens(input, max_tokens, padder, options))
}

#[pyfunction]
pub fn bucket_by_sequence_length(
    input: Input,
    length: Option<Object>,
    boundaries: Vec<i64>,
    batch_sizes: Vec<i64>,
    padded: bool,
    padding: Option<Object>,
    pad_to_boundary: bool,
    drop_remainder: bool,
    options: &Options,
) -> Fallible<Node> {
    let length = length.map(Callback::of).transpose()?.map(|function| function as Arc<dyn Function>);
    let padder = padded.then(|| padder(padding)).transpose()?;
    let how = BucketOptions { length, boundaries, batch_sizes, padder, pad_to_boundary, drop_remainder };
    over(input, options, |input, options| ops::bucket_by_sequence_length(input, how, options))
}

#[pyfunction]
pub fn concatenate(py: Python, inputs: Vec<Bound<Node>>, options: &Options) -> Fallible<Node> {
    over_all(py, &inputs, |inputs| ops::concatenate(inputs, options.0.clone()))
}

/// The nest of Python datasets comes in a tuple, since it may be a single one.
#[pyfunction]
pub fn zip(wrapped: (Bound<PyAny>,), options: &Options) -> Fallible<Node> {
    let datasets = &wrapped.0;
    let (nest, inputs) = flatten(
        datasets,
        &|dataset| {
            let node = dataset.getattr("_node").ok().and_then(|node| node.cast_into::<Node>().ok());
            Ok(Ok(node.ok_or_else(|| {
                PyTypeError::new_err(format!(
                    "zip() takes tuples and dicts of datasets, not {}.",
                    dataset.get_type()
                ))
            })?))
        },
        0,
    )?;
    over_all(datasets.py(), &inputs, |inputs| ops::zip(nest, inputs, options.0.clone()))
}

#[pyfunction]
pub fn sample_from_datasets(
    py: Python,
    inputs: Vec<Bound<Node>>,
    weights: Option<Vec<f64>>,
    seed: u64,
    stop_on_empty: bool,
    rerandomize: bool,
    options: &Options,
) -> Fallible<Node> {
    over_all(py, &inputs, |inputs| {
        ops::sample_from_datasets(inputs, weights, seed, stop_on_empty, rerandomize, options.0.clone())
    })
}

#[pyfunction]
pub fn choose_from_datasets(
    inputs: Vec<Bound<Node>>,
    choices: Input,
    stop_on_empty: bool,
    options: &Options,
) -> Fallible<Node> {
    let (py, choices) = (choices.py(), choices.get().dataset.clone());
    over_all(py, &inputs, |inputs| {
        ops::choose_from_datasets(inputs, choices, stop_on_empty, options.0.clone())
    })
}

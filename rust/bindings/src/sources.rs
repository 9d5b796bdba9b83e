//! The constructors of datasets that have no input.

use std::path::PathBuf;

use feedline_core::data::Nest;
use feedline_core::ops::{self, ArrayLeaf, MapOptions};
use pyo3::prelude::*;

use crate::dataset::{Node, Options};
use crate::errors::Fallible;
use crate::function::Callback;
use crate::incoming::{Value, flatten};
use crate::specs::read_dtype;

fn read_arrays(tensors: &Bound<PyAny>) -> Fallible<(Nest, Vec<ArrayLeaf>)> {
    flatten(tensors, &|value| Ok(Value::read(value, None)?.map(Value::into_array)), 0)
}

#[pyfunction]
pub fn from_tensor_slices(tensors: &Bound<PyAny>, options: &Options) -> Fallible<Node> {
    let (nest, leaves) = read_arrays(tensors)?;
    Node::make(tensors.py(), &[], || ops::from_tensor_slices(nest, &leaves, options.0.clone()))
}

#[pyfunction]
pub fn from_tensors(tensors: &Bound<PyAny>, options: &Options) -> Fallible<Node> {
    let (nest, leaves) = read_arrays(tensors)?;
    Node::make(tensors.py(), &[], || ops::from_tensors(nest, &leaves, options.0.clone()))
}

#[pyfunction]
pub fn range(start: i64, stop: i64, step: i64, dtype: &Bound<PyAny>, options: &Options) -> Fallible<Node> {
    Ok(Node::new(ops::range(start, stop, step, read_dtype(dtype)?, options.0.clone())?, &[]))
}

#[pyfunction]
pub fn counter(start: i64, step: i64, dtype: &Bound<PyAny>, options: &Options) -> Fallible<Node> {
    Ok(Node::new(ops::counter(start, step, read_dtype(dtype)?, options.0.clone())?, &[]))
}

#[pyfunction]
pub fn random(py: Python, seed: u64, rerandomize: bool, options: &Options) -> Fallible<Node> {
    Node::make(py, &[], || ops::random(seed, rerandomize, options.0.clone()))
}

#[pyfunction]
pub fn from_generator(generator: &Bound<PyAny>, options: &Options) -> Fallible<Node> {
    let callback = Callback::of(generator)?;
    Node::make(generator.py(), &[], || ops::from_generator(callback, options.0.clone()))
}

#[pyfunction]
pub fn from_sequence(
    length: u64,
    get_item: &Bound<PyAny>,
    num_parallel_calls: Option<i64>,
    options: &Options,
) -> Fallible<Node> {
    let (callback, how) =
        (Callback::of(get_item)?, MapOptions { num_parallel_calls, ..MapOptions::default() });
    Node::make(get_item.py(), &[], || ops::from_sequence(length, callback, how, options.0.clone()))
}

#[pyfunction]
pub fn load(py: Python, directory: PathBuf, key: Option<&str>, options: &Options) -> Fallible<Node> {
    Node::make(py, &[], || ops::load(&directory, key, options.0.clone()))
}

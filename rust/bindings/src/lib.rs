//! `feedline._core`: NumPy in and out, callbacks and errors. The logic is in `feedline-core`.

mod admin;
mod arrays;
mod dataset;
mod errors;
mod function;
mod incoming;
mod interpreter;
mod iterator;
mod operators;
mod outgoing;
mod sources;
mod specs;
mod steps;

use pyo3::prelude::*;

// Arrays and a function's results are read in place, which relies on the GIL.
#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use super::admin::{list_entries, prune, verify};
    #[pymodule_export]
    use super::dataset::{Node, Options, Pool};
    #[pymodule_export]
    use super::interpreter::{after_fork, flush_caches, shut_down};
    #[pymodule_export]
    use super::iterator::Iterator;
    #[pymodule_export]
    use super::operators::{
        batch, batch_by_tokens, bucket_by_sequence_length, cache, choose_from_datasets, concatenate,
        distribute, enumerate, filter, flat_map, ignore_errors, interleave, map, map_native, pack, prefetch,
        repeat, sample_from_datasets, shard, shuffle, skip, sliding_window, split, take, take_while, unbatch,
        with_seed, with_thread_pool, zip,
    };
    #[pymodule_export]
    use super::sources::{
        counter, from_generator, from_sequence, from_tensor_slices, from_tensors, load, random, range,
    };
    #[pymodule_export]
    use super::steps::NativeStep;

    #[pymodule_export]
    const DEBUG_BUILD: bool = cfg!(debug_assertions);
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init() {
        feedline_core::host::install(super::interpreter::Interpreter);
    }
}

//! What the command line does to a cache directory. Reports come back as JSON.

use std::path::PathBuf;
use std::time::Duration;

use feedline_core::cache::admin;
use pyo3::prelude::*;

use crate::errors::Fallible;
use crate::interpreter::detached;

#[pyfunction]
pub fn list_entries(py: Python, directory: PathBuf) -> Fallible<String> {
    detached(py, || admin::list(&directory).map(|report| admin::to_json(&report)))
}

#[pyfunction]
pub fn verify(py: Python, directory: PathBuf, repair: bool) -> Fallible<String> {
    detached(py, || admin::verify(&directory, repair).map(|report| admin::to_json(&report)))
}

#[pyfunction]
pub fn prune(
    py: Python,
    directory: PathBuf,
    max_age: Option<Duration>,
    max_bytes: Option<u64>,
    dry_run: bool,
) -> Fallible<String> {
    detached(py, || {
        admin::prune(&directory, max_age, max_bytes, dry_run).map(|report| admin::to_json(&report))
    })
}

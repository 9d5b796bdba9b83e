//! The constructors of native steps.

use std::sync::Arc;

use feedline_core::steps::{self, Step};
use pyo3::prelude::*;

use crate::errors::Fallible;
use crate::specs::read_dtype;

#[pyclass(frozen, module = "feedline._core")]
pub struct NativeStep(pub Arc<dyn Step>);

#[pymethods]
impl NativeStep {
    fn __str__(&self) -> String {
        self.0.describe()
    }

    #[staticmethod]
    fn cast(dtype: &Bound<PyAny>) -> Fallible<Self> {
        Ok(Self(steps::cast(read_dtype(dtype)?)?))
    }

    #[staticmethod]
    fn decode_raw(dtype: &Bound<PyAny>) -> Fallible<Self> {
        Ok(Self(steps::decode_raw(read_dtype(dtype)?)?))
    }

    #[staticmethod]
    fn one_hot(depth: i64, dtype: &Bound<PyAny>) -> Fallible<Self> {
        Ok(Self(steps::one_hot(depth, read_dtype(dtype)?)?))
    }

    #[staticmethod]
    fn reshape(shape: Vec<i64>) -> Fallible<Self> {
        Ok(Self(steps::reshape(&shape)?))
    }

    #[staticmethod]
    fn transpose(axes: Vec<i64>) -> Fallible<Self> {
        Ok(Self(steps::transpose(&axes)?))
    }

    #[staticmethod]
    fn normalize(mean: Vec<f32>, std: Vec<f32>, scale: f32) -> Fallible<Self> {
        Ok(Self(steps::normalize(mean, std, scale)?))
    }
}

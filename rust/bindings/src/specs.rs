//! Schemas as nests of `feedline.Spec`, and back.

use feedline_core::data::{Class, DType, Schema, Spec};
use numpy::PyArrayDescr;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};

use crate::arrays;
use crate::errors::Fallible;
use crate::incoming::flatten;
use crate::outgoing::Form;

/// From anything that names a dtype.
pub fn read_dtype(dtype: &Bound<PyAny>) -> Fallible<DType> {
    let py = dtype.py();
    let dtype = py.import("feedline._spec")?.call_method1("as_dtype", (dtype,))?;
    match dtype.cast::<PyArrayDescr>() {
        Ok(descr) => arrays::dtype_of(descr),
        Err(_) => Ok(if dtype.is(py.get_type::<PyString>()) { DType::STR } else { DType::BYTES }),
    }
}

fn spec_class(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("feedline._spec")?.getattr("Spec")
}

pub fn read_schema(element_spec: &Bound<PyAny>) -> Fallible<Schema> {
    let class = spec_class(element_spec.py())?;
    let leaf = |spec: &Bound<PyAny>| {
        if !spec.is_instance(&class)? {
            let message = format!(
                "element_spec must be a feedline.Spec, or tuples and dicts of them, but it holds {spec:?}."
            );
            return Err(PyTypeError::new_err(message).into());
        }
        Ok(Ok(Spec { dtype: read_dtype(&spec.getattr("dtype")?)?, shape: spec.getattr("shape")?.extract()? }))
    };
    flatten(element_spec, &leaf, 0).map(|(nest, leaves)| Schema::new(nest, leaves))
}

/// `leaf` turns each numbered `feedline.Spec` into what stands in its place.
pub fn build_nest<'py>(
    py: Python<'py>,
    schema: &Schema,
    leaf: impl Fn(usize, Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let class = spec_class(py)?;
    Form::of(py, &schema.nest)?.build(py, &mut |number| {
        let Spec { dtype, shape } = &schema.leaves[number];
        let dtype = match dtype.class() {
            Class::Bytes => py.get_type::<PyBytes>().into_any(),
            Class::Str => py.get_type::<PyString>().into_any(),
            _ => arrays::descr_of(py, *dtype)?.into_any(),
        };
        leaf(number, class.call1((PyTuple::new(py, shape)?, dtype))?)
    })
}

//! Building Python elements from parcels, by a template that is made once per nest.

use std::sync::Arc;

use feedline_core::data::{DType, Key, Nest, Parcel, Rows, TupleClass, strings};
use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use smallvec::SmallVec;

use crate::arrays::{self, Viewer};
use crate::errors::Fallible;

/// A nest, with the Python objects that it takes to build one or to take one apart.
pub enum Form {
    Leaf(usize),
    Tuple(Vec<Form>),
    Named(Py<PyAny>, Vec<Form>),
    /// In the user's order.
    Dict(Vec<(Py<PyAny>, Form)>),
}

pub fn key_object<'py>(py: Python<'py>, key: &Key) -> PyResult<Bound<'py, PyAny>> {
    Ok(match key {
        Key::Int(number) => number.into_pyobject(py)?.into_any(),
        Key::Str(text) => PyString::intern(py, text).into_any(),
    })
}

fn class_object(py: Python, class: &TupleClass) -> PyResult<Py<PyAny>> {
    match class.handle.as_ref().and_then(|handle| handle.downcast_ref::<Py<PyAny>>()) {
        Some(object) => Ok(object.clone_ref(py)),
        None => Ok(py
            .import("feedline._leaves")?
            .call_method1("tuple_class", (&class.module, &class.name, &class.fields))?
            .unbind()),
    }
}

impl Form {
    pub fn of(py: Python, nest: &Nest) -> PyResult<Self> {
        Self::numbered(py, nest, &mut 0)
    }

    fn numbered(py: Python, nest: &Nest, next: &mut usize) -> PyResult<Self> {
        let items: Vec<_> =
            nest.items().iter().map(|item| Self::numbered(py, item, next)).collect::<PyResult<_>>()?;
        Ok(match nest {
            Nest::Leaf => Self::Leaf(std::mem::replace(next, *next + 1)),
            Nest::Tuple(_) => Self::Tuple(items),
            Nest::Named { class, .. } => Self::Named(class_object(py, class)?, items),
            Nest::Dict { keys, order, .. } => {
                let mut items: Vec<_> = items.into_iter().map(Some).collect();
                let entry = |&item: &usize| {
                    Ok((
                        key_object(py, &keys[item])?.unbind(),
                        items[item].take().expect("an order is a permutation"),
                    ))
                };
                Self::Dict(order.iter().map(entry).collect::<PyResult<_>>()?)
            }
        })
    }

    /// The recursion is in `build_container`, so that a leaf costs no call.
    #[inline]
    pub fn build<'py>(
        &self,
        py: Python<'py>,
        leaf: &mut impl FnMut(usize) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Leaf(number) => leaf(*number),
            _ => self.build_container(py, leaf),
        }
    }

    fn build_container<'py>(
        &self,
        py: Python<'py>,
        leaf: &mut impl FnMut(usize) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Leaf(number) => leaf(*number),
            Self::Tuple(items) | Self::Named(_, items) => {
                let mut built = SmallVec::<[_; 4]>::new();
                for item in items {
                    built.push(item.build(py, leaf)?);
                }
                let tuple = PyTuple::new(py, built)?;
                if let Self::Named(class, _) = self {
                    class.bind(py).call_method1(pyo3::intern!(py, "_make"), (tuple,))
                } else {
                    Ok(tuple.into_any())
                }
            }
            Self::Dict(entries) => {
                let dict = PyDict::new(py);
                entries.iter().try_for_each(|(key, item)| dict.set_item(key, item.build(py, leaf)?))?;
                Ok(dict.into_any())
            }
        }
    }
}

pub struct Template {
    nest: Arc<Nest>,
    form: Form,
    leaves: Vec<(DType, Py<PyArrayDescr>, Viewer)>,
}

impl Template {
    pub fn new(py: Python, nest: &Arc<Nest>, parcels: &[Parcel]) -> PyResult<Self> {
        let leaf = |parcel: &Parcel| {
            Ok((parcel.dtype(), arrays::descr_of(py, parcel.dtype())?.unbind(), Viewer::default()))
        };
        Ok(Self {
            nest: nest.clone(),
            form: Form::of(py, nest)?,
            leaves: parcels.iter().map(leaf).collect::<PyResult<_>>()?,
        })
    }

    pub fn fits(&self, nest: &Arc<Nest>, parcels: &[Parcel]) -> bool {
        (Arc::ptr_eq(&self.nest, nest) || self.nest == *nest)
            && self.leaves.iter().zip(parcels).all(|(leaf, parcel)| leaf.0 == parcel.dtype())
    }

    /// Whether an element is a plain tuple, whose items become a function's arguments.
    pub fn is_tuple(&self) -> bool {
        matches!(self.form, Form::Tuple(_))
    }

    /// The next element.
    #[inline]
    pub fn build<'py>(&mut self, py: Python<'py>, parcels: &mut [Parcel]) -> PyResult<Bound<'py, PyAny>> {
        self.form.build(py, &mut |leaf| {
            let ((dtype, descr, viewer), parcel) = (&mut self.leaves[leaf], &mut parcels[leaf]);
            match (dtype.is_string(), parcel.rank()) {
                (false, 0) => arrays::new_scalar(descr.bind(py), parcel.show().bytes),
                (false, _) => viewer.view(descr.bind(py), parcel.give()),
                (true, 0) => new_string(py, *dtype, parcel.show().bytes),
                (true, _) => {
                    let cell = parcel.show();
                    let items =
                        strings::items(cell).map(|item| new_string(py, *dtype, item).map(Bound::unbind));
                    arrays::new_objects(py, cell.shape, items.collect::<PyResult<_>>()?)
                }
            }
        })
    }
}

fn new_string<'py>(py: Python<'py>, dtype: DType, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    if dtype == DType::STR { arrays::new_str(py, bytes) } else { Ok(PyBytes::new(py, bytes).into_any()) }
}

/// A single good row as an element.
pub fn element(py: Python<'_>, row: Rows) -> Fallible<Bound<'_, PyAny>> {
    let (nest, mut parcels) = (row.nest().expect("the row is good").clone(), row.into_parcels()?);
    Ok(Template::new(py, &nest, &parcels)?.build(py, &mut parcels)?)
}

//! Core errors as Python exceptions, and back.

use std::any::Any;
use std::sync::Arc;

use feedline_core::{Error, Kind};
use pyo3::exceptions::{
    PyBaseException, PyException, PyIndexError, PyMemoryError, PyOSError, PyRuntimeError, PyStopIteration,
    PySystemExit, PyTypeError, PyValueError,
};
use pyo3::prelude::*;

mod class {
    pyo3::import_exception!(feedline._errors, FeedlineError);
    pyo3::import_exception!(feedline._errors, DataError);
    pyo3::import_exception!(feedline._errors, CacheError);
    pyo3::import_exception!(feedline._errors, StateError);
}

pub use class::{DataError, FeedlineError};

/// Lets `?` take both core errors and exceptions.
pub struct Raised(pub PyErr);

pub type Fallible<T> = Result<T, Raised>;

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let text = [Some(error.to_string()), error.note().map(String::from)]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n");
        Self(match error.kind() {
            Kind::Value => PyValueError::new_err(text),
            Kind::Type => PyTypeError::new_err(text),
            Kind::Index => PyIndexError::new_err(text),
            Kind::Data => DataError::new_err(text),
            Kind::Cache => class::CacheError::new_err(text),
            Kind::State => class::StateError::new_err(text),
            Kind::Memory => PyMemoryError::new_err(text),
            Kind::Io { code: Some(code) } => PyOSError::new_err((*code, text)),
            Kind::Io { code: None } => PyOSError::new_err(text),
            Kind::Foreign(exception) => restore(exception, [error.place(), error.note()]),
            Kind::Interrupt(exception) => restore(exception, [None, None]),
            // It ends a daemon thread without a traceback.
            Kind::Cancelled if crate::interpreter::is_shut_out() => PySystemExit::new_err(()),
            Kind::Cancelled | Kind::NeedsPython | Kind::Other => FeedlineError::new_err(text),
        })
    }
}

fn restore(exception: &Arc<dyn Any + Send + Sync>, notes: [Option<&str>; 2]) -> PyErr {
    Python::attach(|py| {
        let exception = exception.downcast_ref::<Py<PyBaseException>>().expect("`captured` made it").bind(py);
        for note in notes.into_iter().flatten().map(|note| format!("feedline: {note}")) {
            // The same exception may be raised more than once.
            if !exception.getattr("__notes__").and_then(|notes| notes.contains(&note)).unwrap_or(false) {
                let _ = exception.call_method1("add_note", (note,));
            }
        }
        PyErr::from_value(exception.clone().into_any())
    })
}

/// An exception as a core error, with its type and traceback kept for when it is raised again.
pub fn captured(py: Python, mut error: PyErr) -> Error {
    if error.is_instance_of::<PyStopIteration>(py) {
        // Passed on as it is, it would end the user's loop as if the data had run out.
        let wrapper = PyRuntimeError::new_err("a function in the pipeline raised StopIteration");
        wrapper.set_cause(py, Some(error));
        error = wrapper;
    }
    let (message, ordinary) = (error.to_string(), error.is_instance_of::<PyException>(py));
    let exception = error.into_value(py);
    let ask = || py.import("feedline._errors")?.call_method1("may_be_skipped", (&exception,))?.is_truthy();
    match ordinary.then(ask) {
        None => Error::new(Kind::Interrupt(Arc::new(exception)), message),
        Some(Ok(true)) => Error::new(Kind::Foreign(Arc::new(exception)), message),
        Some(Err(interrupt)) if !interrupt.is_instance_of::<PyException>(py) => captured(py, interrupt),
        Some(_) => Error::new(Kind::Foreign(Arc::new(exception)), message).fatal(),
    }
}

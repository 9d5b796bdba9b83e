//! The iterator that Python loops over. A ready element is handed over without releasing the GIL.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use feedline_core::plan::Dataset;
use feedline_core::run::{self, Progress, State};
use feedline_core::{Error, error};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::dataset::Node;
use crate::errors::{Fallible, FeedlineError, Raised};
use crate::interpreter::detached;
use crate::outgoing::Template;

pub fn state_object<'py>(py: Python<'py>, state: &State) -> PyResult<Bound<'py, PyAny>> {
    py.import("json")?.call_method1("loads", (state.to_json(),))
}

pub fn read_state(state: &Bound<PyAny>, dataset: &Dataset) -> Fallible<State> {
    let json: String =
        state.py().import("feedline._insight")?.call_method1("state_text", (state,))?.extract()?;
    detached(state.py(), || State::from_json(&json, dataset))
}

struct Inner {
    iterator: run::Iterator,
    template: Option<Template>,
    /// Whether `template` has been checked against the rows that are ready.
    checked: bool,
}

/// An iterator over a dataset, whose position can be saved and restored.
#[pyclass(frozen, weakref, module = "feedline")]
pub struct Iterator {
    /// Absent only while it is dropped.
    inner: Option<Mutex<Inner>>,
    progress: Arc<Progress>,
    /// The thread that is fetching, if any.
    fetcher: AtomicUsize,
    node: Py<Node>,
    owner: Py<PyAny>,
}

fn this_thread() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}

impl Iterator {
    pub fn new(iterator: run::Iterator, node: Py<Node>, owner: Py<PyAny>) -> Self {
        let progress = iterator.progress().clone();
        let inner = Some(Mutex::new(Inner { iterator, template: None, checked: false }));
        Self { inner, progress, fetcher: 0.into(), node, owner }
    }

    #[inline]
    fn lock(&self, py: Python) -> PyResult<MutexGuard<'_, Inner>> {
        loop {
            if self.progress.is_inherited() {
                let message = "this iterator was made before a fork, and its threads stayed behind. Call iter() in this process.";
                return Err(FeedlineError::new_err(message));
            }
            match self.inner.as_ref().expect("it is alive").try_lock() {
                Ok(inner) => return Ok(inner),
                Err(TryLockError::Poisoned(inner)) => return Ok(inner.into_inner()),
                Err(TryLockError::WouldBlock) if self.fetcher.load(Relaxed) == this_thread() => {
                    return Err(FeedlineError::new_err(
                        "a function of the pipeline is using the iterator that called it.",
                    ));
                }
                Err(TryLockError::WouldBlock) => py.detach(|| std::thread::sleep(Duration::from_micros(100))),
            }
            py.check_signals()?;
        }
    }

    #[inline(never)]
    fn fetch(&self, py: Python, inner: &mut Inner) -> Fallible<bool> {
        // A loop in C, as in `list(ds)`, would never look.
        py.check_signals()?;

        inner.checked = false;
        self.fetcher.store(this_thread(), Relaxed);
        let fetched = detached(py, || inner.iterator.fetch());
        self.fetcher.store(0, Relaxed);
        if !matches!(fetched, Ok(true)) {
            inner.template = None;
        }
        fetched
    }

    #[inline]
    fn next<'py>(&self, py: Python<'py>) -> Fallible<Option<Bound<'py, PyAny>>> {
        let inner = &mut *self.lock(py)?;
        self.node.get().set_latest(Some(&self.progress));
        if !inner.iterator.is_ready() && !self.fetch(py, inner)? {
            return Ok(None);
        }
        let Inner { iterator, template, checked, .. } = inner;
        iterator.deliver(|nest, parcels| {
            if !*checked && !template.as_ref().is_some_and(|template| template.fits(nest, parcels)) {
                *template = Some(Template::new(py, nest, parcels)?);
            }
            *checked = true;
            Ok(Some(template.as_mut().expect("there is one now").build(py, parcels)?))
        })
    }
}

#[pymethods]
impl Iterator {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> Fallible<Option<Bound<'py, PyAny>>> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.next(py)))
            .unwrap_or_else(|panic| Err(Error::from_panic(panic.as_ref()).into()))
    }

    /// The next element, as `next(iterator)` gives it.
    #[pyo3(name = "next")]
    fn next_or_stop<'py>(&self, py: Python<'py>) -> Fallible<Bound<'py, PyAny>> {
        Ok(self.__next__(py)?.ok_or_else(|| pyo3::exceptions::PyStopIteration::new_err(()))?)
    }

    /// The position after the last delivered element, as a small dict that JSON can hold.
    fn state_dict<'py>(&self, py: Python<'py>) -> Fallible<Bound<'py, PyAny>> {
        let state = match detached(py, || self.progress.state())? {
            Some(state) => state,
            None => {
                let iterator = &mut self.lock(py)?.iterator;
                detached(py, move || iterator.initial_state())?
            }
        };
        Ok(state_object(py, &state)?)
    }

    /// Goes on from a saved position, and sets the dataset's epochs to follow it.
    fn load_state_dict(&self, state: &Bound<PyAny>) -> Fallible<()> {
        let (py, state) = (state.py(), read_state(state, &self.node.get().dataset)?);
        let inner = &mut *self.lock(py)?;
        detached(py, || inner.iterator.load(state))?;
        self.node.get().set_latest(Some(&self.progress));
        Ok(())
    }

    /// How many elements `ignore_errors` has skipped so far.
    #[getter]
    fn skipped(&self) -> u64 {
        self.progress.skipped()
    }

    /// Each stage's elements, time and waits. It prints as a table that names the bottleneck.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = self.progress.stats();
        let stages: Vec<_> = stats
            .stages
            .iter()
            .map(|s| (&s.label, s.elements, s.busy.as_secs_f64(), s.waited.as_secs_f64(), s.threads))
            .collect();
        let (bottleneck, times) = (
            stats.bottleneck().map(|stage| &stage.label),
            [stats.starved, stats.elapsed].map(|time| time.as_secs_f64()),
        );
        py.import("feedline._insight")?
            .call_method1("Stats", (stages, bottleneck, times[0], times[1], stats.to_string()))
    }

    fn __reduce__(&self) -> Fallible<()> {
        Err(error!(Type, "an iterator cannot be pickled. Pickle its dataset and its state_dict() instead.")
            .into())
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.owner)
    }
}

impl Drop for Iterator {
    fn drop(&mut self) {
        let Some(Ok(mut inner)) = self.inner.take().map(Mutex::into_inner) else { return };
        if self.progress.is_inherited() {
            // Its locks may be held by threads that do not exist here.
            return std::mem::forget(inner);
        }
        Python::attach(|py| {
            let stopped = match inner.iterator.has_work_to_flush() {
                true => detached(py, || inner.iterator.stop()),
                false => inner.iterator.stop().map_err(Raised::from),
            };
            stopped.unwrap_or_else(|Raised(error)| error.write_unraisable(py, None));
        });
    }
}

//! The handle that a Python dataset has on its node.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use feedline_core::plan::{self, Access, Dataset, Effort, Length, Randomness};
use feedline_core::run::{self, Progress, State, Waiting};
use feedline_core::{Result, exec, ops};
use pyo3::prelude::*;

use crate::errors::Fallible;
use crate::interpreter::detached;
use crate::iterator::{self, Iterator};
use crate::{outgoing, specs};

/// `name=` and `element_spec=`.
#[pyclass(frozen, module = "feedline._core")]
pub struct Options(pub plan::Options);

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (name, element_spec=None))]
    fn new(name: Option<String>, element_spec: Option<&Bound<PyAny>>) -> Fallible<Self> {
        Ok(Self(plan::Options { name, expected: element_spec.map(specs::read_schema).transpose()? }))
    }
}

#[pyclass(frozen, module = "feedline._core")]
pub struct Pool(pub exec::Pool);

#[pymethods]
impl Pool {
    #[new]
    fn new(num_threads: i64, name: &str) -> Fallible<Self> {
        Ok(Self(exec::Pool::new(num_threads, name)?))
    }
}

#[pyclass(frozen, module = "feedline._core")]
pub struct Node {
    pub dataset: Dataset,
    waiting: Arc<Waiting>,
    /// Those of this dataset and of all that it was made from.
    all_waiting: Vec<Weak<Waiting>>,
    /// Only locked while attached, and never across a call into Python.
    latest: Mutex<Option<Arc<Progress>>>,
    /// The address of `latest`, to compare without the lock.
    latest_address: AtomicUsize,
}

impl Node {
    /// Runs a constructor of the core's.
    pub fn make(
        py: Python,
        inputs: &[&Self],
        make: impl FnOnce() -> Result<Dataset> + Send,
    ) -> Fallible<Self> {
        detached(py, make).map(|dataset| Self::new(dataset, inputs))
    }

    pub fn new(dataset: Dataset, inputs: &[&Self]) -> Self {
        let waiting = Arc::<Waiting>::default();
        let upstream = inputs.iter().flat_map(|input| input.all_waiting.iter().cloned());
        let all_waiting = std::iter::once(Arc::downgrade(&waiting)).chain(upstream).collect();
        Self { dataset, waiting, all_waiting, latest: Mutex::default(), latest_address: 0.into() }
    }

    #[inline]
    pub fn set_latest(&self, progress: Option<&Arc<Progress>>) {
        let address = progress.map_or(0, |progress| Arc::as_ptr(progress).addr());
        if self.latest_address.load(Relaxed) != address {
            self.latest_address.store(address, Relaxed);
            // Dropped after the lock, since that may run Python code.
            let previous = std::mem::replace(&mut *self.latest(), progress.cloned());
            drop(previous);
        }
    }

    fn latest(&self) -> MutexGuard<'_, Option<Arc<Progress>>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Node {
    fn cardinality(&self, py: Python) -> Fallible<i64> {
        Ok(match detached(py, || run::length(&self.dataset))? {
            Length::Finite(length) => length as i64,
            Length::Infinite => -1,
            Length::Unknown => -2,
        })
    }

    /// Without `look`, `None` unless it is known without running anything.
    fn element_spec<'py>(&self, py: Python<'py>, look: bool) -> Fallible<Option<Bound<'py, PyAny>>> {
        let schema = detached(py, || self.dataset.schema(if look { Effort::Look } else { Effort::Known }))?;
        Ok(schema.map(|schema| specs::build_nest(py, &schema, |_, spec| Ok(spec))).transpose()?)
    }

    fn element<'py>(&self, py: Python<'py>, index: i64) -> Fallible<Bound<'py, PyAny>> {
        outgoing::element(py, detached(py, || run::element(&self.dataset, index)?.into_deliverable())?)
    }

    /// `owner` is the Python dataset, which the iterator keeps alive.
    fn iterator(this: &Bound<Self>, owner: Py<PyAny>, epoch: Option<u64>) -> Fallible<Iterator> {
        let node = this.get();
        let inner = detached(this.py(), || {
            run::Iterator::new(node.dataset.clone(), epoch, node.all_waiting.clone())
        })?;
        if epoch.is_none() {
            node.set_latest(None);
        }
        Ok(Iterator::new(inner, this.clone().unbind(), owner))
    }

    fn explain(&self, py: Python) -> Fallible<String> {
        detached(py, || self.dataset.explain())
    }

    fn build(&self, py: Python) -> Fallible<()> {
        detached(py, || ops::build_cache(&self.dataset))
    }

    fn save(&self, py: Python, directory: PathBuf) -> Fallible<()> {
        detached(py, || ops::save(self.dataset.clone(), &directory))
    }

    fn fingerprint(&self, py: Python, cache_directory: PathBuf) -> Fallible<String> {
        detached(py, || self.dataset.fingerprint(&cache_directory))
    }

    /// The stages whose output changes from pass to pass.
    fn random_stages(&self) -> Vec<String> {
        let random =
            self.dataset.counting().filter(|(node, _)| node.traits().randomness == Randomness::PerPass);
        random.map(|(node, _)| node.label().to_string()).collect()
    }

    /// Whether learning the spec would only call functions, and start no generator and no build.
    fn is_cheap_to_probe(&self) -> bool {
        let starts_much = |node: &&plan::Node| {
            node.access() == Access::OnceBuilt
                || node.is_distributed()
                || node.op().kind() == "from_generator"
        };
        !self.dataset.all().iter().any(starts_much)
    }

    #[getter]
    fn epochs(&self) -> Vec<u64> {
        self.dataset.epochs()
    }

    fn restore_epochs(&self, epochs: Vec<u64>) {
        self.dataset.set_epochs(epochs);
    }

    fn set_epoch(&self, epoch: u64) {
        self.waiting.set_epoch(&self.dataset, epoch);
        self.set_latest(None);
    }

    fn loaded_state<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.waiting.get().map(|state| iterator::state_object(py, &state)).transpose()
    }

    fn state_dict<'py>(&self, py: Python<'py>) -> Fallible<Bound<'py, PyAny>> {
        let latest = self.latest().clone();
        let state = detached(py, || {
            let current = latest.map_or(Ok(None), |latest| latest.state())?.or_else(|| self.waiting.get());
            current.map_or_else(|| State::at_start(&self.dataset, self.dataset.epochs()), Ok)
        })?;
        Ok(iterator::state_object(py, &state)?)
    }

    fn load_state_dict(&self, state: &Bound<PyAny>) -> Fallible<()> {
        self.waiting.load(&self.dataset, iterator::read_state(state, &self.dataset)?);
        self.set_latest(None);
        Ok(())
    }
}

//! The user's functions, generators and padding arguments, behind the core's traits.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use feedline_core::data::stack::Padding;
use feedline_core::data::{Collector, DType, Rows, Schema};
use feedline_core::ops::{Answer, Elements, Function, Generator, Padder, PaddingSource};
use feedline_core::order::hash;
use feedline_core::plan::Dataset;
use feedline_core::{Result, error};
use numpy::PyUntypedArray;
use pyo3::exceptions::{PyStopIteration, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyWeakrefReference};

use crate::dataset::Node;
use crate::errors::captured;
use crate::incoming::Receiver;
use crate::interpreter::{asking, attached, call, call_with, may_go_on};
use crate::outgoing::Template;
use crate::{arrays, specs};

/// A `feedline._functions.UserFunction`. The Python dataset owns it and we refer to it weakly, so that
/// the garbage collector sees a cycle through a bound method.
pub struct Callback {
    holder: Py<PyWeakrefReference>,
    name: String,
    /// Whether its argument is an index, and so a Python int.
    indexes: bool,
}

impl Callback {
    pub fn of(holder: &Bound<PyAny>) -> PyResult<Arc<Self>> {
        let (name, indexes) = (holder.getattr("name")?.extract()?, holder.getattr("indexes")?.extract()?);
        Ok(Arc::new(Self { holder: PyWeakrefReference::new(holder)?.unbind(), name, indexes }))
    }

    fn attribute<'py>(&self, py: Python<'py>, name: &str) -> Result<Bound<'py, PyAny>> {
        let holder =
            self.holder.bind(py).upgrade().ok_or_else(|| error!(Cancelled, "the dataset was dropped"))?;
        holder.getattr(name).map_err(|error| captured(py, error))
    }

    fn keep(&self, object: Bound<PyAny>) -> Result<Kept> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (py, key) = (object.py(), NEXT.fetch_add(1, Ordering::Relaxed));
        self.attribute(py, "kept")?.set_item(key, object).map_err(|error| captured(py, error))?;
        Ok(Kept { holder: self.holder.clone_ref(py), key })
    }

    /// Calls the function on each row, and hands each result, or the error in its place, to `receive`,
    /// which says whether to go on.
    fn call_each<'py>(
        &self,
        py: Python<'py>,
        servings: Vec<Rows>,
        seeds: Option<&[u64]>,
        mut receive: impl FnMut(Result<Bound<'py, PyAny>>) -> Result<bool>,
    ) -> Result<()> {
        let (function, fatal) = (self.attribute(py, "function")?, |error| captured(py, error).fatal());
        let (mut servings, mut seeds) = (servings.into_iter(), seeds.into_iter().flatten());
        let (mut template, mut random, mut parcels, mut left) = (None, None, Vec::new(), 0);
        loop {
            if left == 0 {
                parcels.clear();
                let Some(rows) = servings.next() else { return Ok(()) };
                let nest = rows.nest().expect("the rows are good").clone();
                (left, parcels) = (rows.len(), rows.into_parcels()?);
                if template.is_none() {
                    template = Some(Template::new(py, &nest, &parcels).map_err(fatal)?);
                }
            }
            let template = template.as_mut().expect("there is one now");
            left -= 1;
            may_go_on()?;
            let args = match self.indexes {
                true => PyTuple::new(py, [parcels[0].show().integer(DType::INT64) as i64]),
                false => template.build(py, &mut parcels).and_then(|element| match template.is_tuple() {
                    true => Ok(element.cast_into::<PyTuple>()?),
                    false => PyTuple::new(py, [element]),
                }),
            };
            let keywords = seeds
                .next()
                .map(|seed| Random::keywords(py, &mut random, *seed))
                .transpose()
                .map_err(fatal)?;
            let result = match call(&function, &args.map_err(fatal)?, keywords.as_ref()) {
                Ok(result) => Ok(result),
                Err(error) => Err(captured(py, error).in_order()?),
            };
            if !receive(result)? {
                return Ok(());
            }
        }
    }
}

/// Something that a function returned, and that is still in use. It too is owned by the function's holder.
struct Kept {
    holder: Py<PyWeakrefReference>,
    key: u64,
}

impl Kept {
    fn access<'py>(&self, py: Python<'py>, method: &str) -> Option<Bound<'py, PyAny>> {
        self.holder
            .bind(py)
            .upgrade()?
            .getattr("kept")
            .and_then(|kept| call_with(&kept.getattr(method)?, (self.key,)))
            .ok()
    }
}

impl Drop for Kept {
    /// A generator that was left midway closes its files now.
    fn drop(&mut self) {
        let _ = attached(|py| Ok(self.access(py, "pop").is_some()));
    }
}

/// One `numpy.random.Generator`, seeded anew for each element: making one costs more than most functions.
struct Random<'py> {
    /// The generator, then the objects behind it.
    parts: Vec<Bound<'py, PyAny>>,
    state: Bound<'py, PyUntypedArray>,
    references: isize,
}

impl<'py> Random<'py> {
    fn count_references(parts: &[Bound<PyAny>]) -> isize {
        parts.iter().map(arrays::reference_count).sum()
    }

    fn keywords(py: Python<'py>, current: &mut Option<Self>, seed: u64) -> PyResult<Bound<'py, PyDict>> {
        // A generator that the function has kept stays as it is.
        current.take_if(|random| Self::count_references(&random.parts) > random.references);
        if current.is_none() {
            let (parts, state): (Vec<_>, _) =
                py.import("feedline._random")?.call_method0("reseedable")?.extract()?;
            *current = Some(Self { references: Self::count_references(&parts), parts, state });
        }
        let (random, keywords) = (current.as_ref().expect("there is one now"), PyDict::new(py));
        arrays::write_words(
            &random.state,
            &[hash::mix(seed, 0), hash::mix(seed, 1), hash::mix(seed, 2), 1, 0],
        );
        keywords.set_item(pyo3::intern!(py, "rng"), &random.parts[0]).map(|()| keywords)
    }
}

fn read_answer(result: &Bound<PyAny>, answer: Answer) -> PyResult<i64> {
    let wrong = |wanted| PyTypeError::new_err(format!("the function must return {wanted}, not {result:?}."));
    match answer {
        Answer::Integer => result.extract().map_err(|_| wrong("an integer")),
        _ if result.is_instance_of::<PyTuple>() || result.is_instance_of::<PyDict>() => Err(wrong("a bool")),
        _ => result.is_truthy().map(i64::from),
    }
}

impl Function for Callback {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn fingerprint(&self, cache_directory: &Path) -> Result<String> {
        let method = attached(|py| self.attribute(py, "fingerprint").map(Bound::unbind))?;
        asking(|py| method.into_bound(py).call1((cache_directory.as_os_str(),))?.extract())
    }

    fn map(&self, rows: Rows, seeds: Option<&[u64]>, out: &mut Collector) -> Result<()> {
        let rows = rows.into_servings()?;
        attached(|py| {
            let mut receiver = Receiver::default();
            self.call_each(py, rows, seeds, |result| match result {
                Ok(element) => receiver.receive(&element, out).map(|()| true),
                Err(error) => {
                    out.fail(error);
                    Ok(true)
                }
            })
        })
    }

    fn ask(&self, rows: Rows, answer: Answer) -> Result<Vec<Result<i64>>> {
        let (mut answers, rows) = (Vec::with_capacity(rows.len()), rows.into_servings()?);
        attached(|py| {
            self.call_each(py, rows, None, |result| {
                answers
                    .push(result.and_then(|result| {
                        read_answer(&result, answer).map_err(|error| captured(py, error))
                    }));
                Ok(answer != Answer::TruthUntilFalse || !matches!(answers.last(), Some(Ok(0))))
            })
        })?;
        Ok(answers)
    }

    fn dataset(&self, row: Rows) -> Result<(Dataset, Box<dyn Any + Send>)> {
        let (row, mut made) = (row.into_servings()?, None);
        attached(|py| {
            self.call_each(py, row, None, |result| {
                let result = result?;
                let node = result
                    .getattr(pyo3::intern!(py, "_node"))
                    .ok()
                    .and_then(|node| node.cast_into::<Node>().ok());
                let node = node.ok_or_else(|| {
                    error!(Type, "the function must return a Dataset, not {}.", result.get_type())
                })?;
                made =
                    Some((node.get().dataset.clone(), Box::new(self.keep(result)?) as Box<dyn Any + Send>));
                Ok(true)
            })
        })?;
        Ok(made.expect("there was one row"))
    }
}

impl Generator for Callback {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn start(&self) -> Result<Box<dyn Elements>> {
        attached(|py| {
            let made = call(&self.attribute(py, "function")?, &PyTuple::empty(py), None);
            let next = made
                .and_then(|made| made.try_iter()?.getattr("__next__"))
                .map_err(|error| captured(py, error))?;
            Ok(Box::new(Running { next: Some(self.keep(next)?) }) as Box<dyn Elements>)
        })
    }
}

struct Running {
    /// Absent once it has ended.
    next: Option<Kept>,
}

impl Elements for Running {
    fn pull(&mut self, count: usize, out: &mut Collector) -> Result<()> {
        attached(|py| {
            let Some(next) = &self.next else { return Ok(()) };
            let next =
                next.access(py, "__getitem__").ok_or_else(|| error!(Cancelled, "the dataset was dropped"))?;
            let (mut receiver, no_args) = (Receiver::default(), PyTuple::empty(py));
            for _ in 0..count {
                may_go_on()?;
                match call(&next, &no_args, None) {
                    Ok(element) => receiver.receive(&element, out)?,
                    Err(error) if error.is_instance_of::<PyStopIteration>(py) => {
                        self.next = None;
                        break;
                    }
                    Err(error) => return Err(captured(py, error)),
                }
            }
            Ok(())
        })
    }
}

/// A `feedline._padding.PaddingArguments`.
struct PaddingArguments {
    object: Py<PyAny>,
    text: String,
}

pub fn padder(arguments: Option<&Bound<PyAny>>) -> PyResult<Padder> {
    let source = |object: &Bound<PyAny>| {
        let source = PaddingArguments { text: object.str()?.to_string(), object: object.clone().unbind() };
        PyResult::Ok(Arc::new(source) as Arc<dyn PaddingSource>)
    };
    Ok(Padder::new(arguments.map(source).transpose()?))
}

impl PaddingSource for PaddingArguments {
    fn describe(&self) -> String {
        self.text.clone()
    }

    fn resolve(&self, schema: &Schema) -> Result<Vec<Padding>> {
        asking(|py| {
            let numbered = specs::build_nest(py, schema, |number, spec| {
                pyo3::types::PyList::new(py, [number.into_pyobject(py)?.into_any(), spec])
                    .map(Bound::into_any)
            })?;
            let rules: Vec<(Vec<Option<usize>>, Vec<u8>)> =
                self.object.bind(py).call_method1("resolve", (numbered,))?.extract()?;
            Ok(rules.into_iter().map(|(shape, value)| Padding { shape, value }).collect())
        })
    }
}

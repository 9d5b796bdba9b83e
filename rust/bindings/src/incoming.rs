//! Reading Python elements: their nests, and their leaves as bytes.

use std::borrow::Cow;
use std::sync::Arc;

use feedline_core::data::{
    Cell, Collector, DType, Key, Leaf, Memory, Nest, Shape, Spec, TupleClass, strings,
};
use feedline_core::ops::ArrayLeaf;
use feedline_core::{Result, error};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::arrays::{self, Borrowed};
use crate::errors::{DataError, Fallible, Raised, captured};
use crate::interpreter::call_with;
use crate::outgoing::Form;

/// Splits a nest of tuples and dicts. `leaf` may turn a value into a nest to look into, with `Err`.
pub fn flatten<'py, T>(
    value: &Bound<'py, PyAny>,
    leaf: &impl Fn(&Bound<'py, PyAny>) -> Fallible<Result<T, Bound<'py, PyAny>>>,
    depth: usize,
) -> Fallible<(Nest, Vec<T>)> {
    if depth > Nest::MAX_DEPTH {
        return Err(PyValueError::new_err(format!(
            "an element can be nested {} deep at most.",
            Nest::MAX_DEPTH
        ))
        .into());
    }
    if let Ok(tuple) = value.cast::<PyTuple>() {
        let parts: Vec<_> =
            tuple.iter().map(|item| flatten(&item, leaf, depth + 1)).collect::<Fallible<_>>()?;
        let (items, leaves): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let nest = match tuple_class(tuple)? {
            Some(class) => Nest::Named { class, items },
            None => Nest::Tuple(items),
        };
        return Ok((nest, leaves.into_iter().flatten().collect()));
    }
    if let Ok(dict) = value.cast::<PyDict>() {
        let entry = |(key, item)| {
            flatten(&item, leaf, depth + 1).and_then(|(nest, leaves)| Ok((read_key(&key)?, nest, leaves)))
        };
        let (nest, leaves) = Nest::dict(dict.copy()?.iter().map(entry).collect::<Fallible<Vec<_>>>()?);
        return Ok((nest, leaves.into_iter().flatten().collect()));
    }
    match leaf(value)? {
        Ok(leaf) => Ok((Nest::Leaf, vec![leaf])),
        Err(nest) => flatten(&nest, leaf, depth + 1),
    }
}

pub fn read_key(key: &Bound<PyAny>) -> PyResult<Key> {
    let refusal = |_| PyTypeError::new_err(format!("a field's key must be a str or an int, not {key:?}."));
    key.extract().map(Key::Str).or_else(|_| key.extract().map(Key::Int)).map_err(refusal)
}

fn tuple_class(tuple: &Bound<PyTuple>) -> PyResult<Option<TupleClass>> {
    let class = tuple.get_type();
    let Some(fields) = class.getattr_opt("_fields")? else { return Ok(None) };
    let (module, name) = (class.module()?.to_string(), class.qualname()?.to_string());
    Ok(Some(TupleClass {
        module,
        name,
        fields: fields.extract()?,
        handle: Some(Arc::new(class.into_any().unbind())),
    }))
}

/// One leaf, in a form whose bytes can be read without calling Python.
pub enum Value<'py> {
    Array(Bound<'py, PyUntypedArray>, DType),
    Scalar(DType, [u8; 32]),
    Bytes(Bound<'py, PyBytes>),
    Str(Bound<'py, PyString>),
    Owned(DType, Shape, Vec<u8>),
}

fn scalar<'py>(dtype: DType, bytes: &[u8]) -> Value<'py> {
    let mut padded = [0; 32];
    padded[..bytes.len()].copy_from_slice(bytes);
    Value::Scalar(dtype, padded)
}

fn utf8<'a>(text: &'a Bound<PyString>) -> PyResult<Cow<'a, [u8]>> {
    let with_surrogates =
        |_| Ok(text.call_method1("encode", ("utf-8", "surrogatepass"))?.extract::<Vec<u8>>()?.into());
    text.to_str().map(|text| text.as_bytes().into()).or_else(with_surrogates)
}

impl<'py> Value<'py> {
    /// `Err` holds the nest that the value stands for, if it is a data frame or some other mapping.
    #[inline]
    pub fn read(
        value: &Bound<'py, PyAny>,
        expected: Option<&Spec>,
    ) -> Fallible<Result<Self, Bound<'py, PyAny>>> {
        match Self::read_plain(value)? {
            Some(value) => Ok(Ok(value)),
            None => Self::convert(value, expected),
        }
    }

    #[inline]
    fn read_plain(value: &Bound<'py, PyAny>) -> Fallible<Option<Self>> {
        Ok(Some(if let Ok(array) = value.cast_exact::<PyUntypedArray>() {
            let descr = array.dtype();
            if !arrays::is_plain(array, &descr) {
                return Ok(None);
            }
            Self::Array(array.clone(), arrays::dtype_of(&descr)?)
        } else if let Some(number) =
            value.cast_exact::<PyInt>().ok().and_then(|number| number.extract::<i64>().ok())
        {
            scalar(DType::INT64, &number.to_ne_bytes())
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            scalar(DType::FLOAT64, &number.value().to_ne_bytes())
        } else if let Ok(truth) = value.cast_exact::<PyBool>() {
            scalar(DType::BOOL, &[truth.is_true().into()])
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            Self::Bytes(bytes.clone())
        } else if let Ok(text) = value.cast::<PyString>() {
            match utf8(text)? {
                Cow::Borrowed(_) => Self::Str(text.clone()),
                Cow::Owned(bytes) => Self::Owned(DType::STR, Shape::new(), bytes),
            }
        } else if let Some((dtype, bytes)) = arrays::read_scalar(value) {
            Self::Scalar(dtype, bytes)
        } else {
            return Ok(value.cast_exact::<PyList>().ok().and_then(Self::read_integers));
        }))
    }

    /// Token lists are common enough to be worth sparing NumPy's general conversion.
    fn read_integers(list: &Bound<PyList>) -> Option<Self> {
        let mut bytes = Vec::with_capacity(8 * list.len());
        for item in list {
            bytes.extend_from_slice(&item.cast_exact::<PyInt>().ok()?.extract::<i64>().ok()?.to_ne_bytes());
        }
        (!bytes.is_empty()).then(|| Self::Owned(DType::INT64, Shape::from_slice(&[bytes.len() / 8]), bytes))
    }

    #[cold]
    fn convert(
        value: &Bound<'py, PyAny>,
        expected: Option<&Spec>,
    ) -> Fallible<Result<Self, Bound<'py, PyAny>>> {
        static TO_ARRAY: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        let converted = call_with(TO_ARRAY.import(value.py(), "feedline._leaves", "to_array")?, (value,))?;
        let Ok(array) = converted.cast::<PyUntypedArray>() else { return Ok(Err(converted)) };
        let (descr, shape) = (array.dtype(), Shape::from_slice(array.shape()));
        let has_objects = numpy::PyArrayDescrMethods::has_object(&descr);
        // An empty list has no type of its own, and so takes the one that it should have.
        if let Some(spec) =
            expected.filter(|_| array.is_empty() && (has_objects || value.is_instance_of::<PyList>()))
        {
            let missing = spec.shape.iter().skip(shape.len()).map(|dim| dim.unwrap_or(0));
            return Ok(Ok(Self::Owned(
                spec.dtype,
                shape.iter().copied().chain(missing).collect(),
                Vec::new(),
            )));
        }
        Ok(Ok(if has_objects {
            Self::read_strings(array, shape)?
        } else {
            Self::Array(array.clone(), arrays::dtype_of(&descr)?)
        }))
    }

    fn read_strings(array: &Bound<'py, PyUntypedArray>, shape: Shape) -> PyResult<Self> {
        let (mut dtype, mut bytes) = (None, Vec::new());
        for item in array.getattr("flat")?.try_iter()? {
            let item = item?;
            let (found, text) = match (item.cast::<PyBytes>(), item.cast::<PyString>()) {
                (Ok(item), _) => (DType::BYTES, item.as_bytes().into()),
                (_, Ok(item)) => (DType::STR, utf8(item)?),
                _ => {
                    return Err(PyTypeError::new_err(format!(
                        "{item:?} is among strings, but is not one. Convert it, or fill it in."
                    )));
                }
            };
            if *dtype.get_or_insert(found) != found {
                return Err(PyTypeError::new_err(
                    "an array holds both bytes and str. Convert them to one type.",
                ));
            }
            if shape.is_empty() { bytes.extend_from_slice(&text) } else { strings::append(&text, &mut bytes) }
        }
        Ok(Self::Owned(dtype.unwrap_or(DType::BYTES), shape, bytes))
    }

    #[inline]
    pub fn leaf(&self) -> Leaf<'_> {
        let (dtype, shape, bytes): (_, &[usize], &[u8]) = match self {
            Self::Array(array, dtype) => (*dtype, array.shape(), arrays::bytes_of(array, *dtype)),
            Self::Scalar(dtype, bytes) => (*dtype, &[], &bytes[..dtype.size()]),
            Self::Bytes(bytes) => (DType::BYTES, &[], bytes.as_bytes()),
            Self::Str(text) => {
                (DType::STR, &[], text.to_str().expect("it has been encoded before").as_bytes())
            }
            Self::Owned(dtype, shape, bytes) => (*dtype, shape, bytes),
        };
        Leaf { dtype, cell: Cell { shape, bytes } }
    }

    /// Arrays are borrowed, and everything else is copied.
    pub fn into_array(self) -> ArrayLeaf {
        struct Copied(Vec<u8>);
        impl Memory for Copied {
            fn bytes(&self) -> &[u8] {
                &self.0
            }
        }
        let (dtype, shape) = (self.leaf().dtype, Shape::from_slice(self.leaf().cell.shape));
        let memory: Arc<dyn Memory> = match self {
            Self::Array(array, dtype) => Arc::new(Borrowed::new(&array, dtype)),
            Self::Owned(_, _, bytes) => Arc::new(Copied(bytes)),
            other => Arc::new(Copied(other.leaf().cell.bytes.to_vec())),
        };
        ArrayLeaf { dtype, shape, memory }
    }
}

/// Passes what a function returns on to a collector.
#[derive(Default)]
pub struct Receiver<'py> {
    form: Option<Form>,
    values: Vec<Value<'py>>,
}

impl<'py> Receiver<'py> {
    /// An element that cannot be read becomes an error in `out`.
    #[inline]
    pub fn receive(&mut self, element: &Bound<'py, PyAny>, out: &mut Collector) -> Result<()> {
        let py = element.py();
        match self.read(element, out) {
            Ok(()) => out.push(self.values.iter().map(Value::leaf)),
            Err(Raised(error)) => {
                let unreadable =
                    error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyValueError>(py);
                out.fail(
                    if unreadable { error!(Data, "{}", error.value(py)) } else { captured(py, error) }
                        .in_order()?,
                );
                Ok(())
            }
        }
    }

    #[inline]
    fn read(&mut self, element: &Bound<'py, PyAny>, out: &Collector) -> Fallible<()> {
        // An empty list that comes first is most likely a row without tokens.
        let tokens = || Spec::varying(DType::INT64, 1);
        let outline = || {
            flatten(
                element,
                &|value| Value::read(value, value.is_instance_of::<PyList>().then(tokens).as_ref()),
                0,
            )
        };
        let schema = match out.schema() {
            Some(schema) => schema,
            None => outline().map(|(nest, values)| {
                out.learn(
                    nest,
                    values.iter().map(|value| (value.leaf().dtype, value.leaf().cell.shape.len())),
                )
            })?,
        };
        let form = match &mut self.form {
            Some(form) => form,
            None => self.form.insert(Form::of(element.py(), &schema.nest)?),
        };
        self.values.resize_with(schema.leaves.len(), || scalar(DType::BOOL, &[]));
        if fill(form, element, &schema.leaves, &mut self.values)? {
            return Ok(());
        }
        let (nest, values) = outline()?;
        let found = nest
            .show(&|leaf| Spec::fixed(values[leaf].leaf().dtype, values[leaf].leaf().cell.shape).to_string());
        Err(DataError::new_err(format!(
            "the element is {found}, but this dataset's are {schema}. Give them all the same nest."
        ))
        .into())
    }
}

/// Reads an element's leaves into their places, and says whether it has this form.
fn fill<'py>(
    form: &Form,
    value: &Bound<'py, PyAny>,
    specs: &[Spec],
    values: &mut [Value<'py>],
) -> Fallible<bool> {
    match form {
        Form::Leaf(leaf) => {
            let plain = Value::read_plain(value)?.map(Ok);
            if plain.is_none() && (value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyDict>()) {
                return Ok(false);
            }
            let read = plain.map_or_else(|| Value::convert(value, Some(&specs[*leaf])), Ok)?;
            Ok(read.map(|read| values[*leaf] = read).is_ok())
        }
        Form::Tuple(items) | Form::Named(_, items) => {
            let Some(tuple) = value.cast::<PyTuple>().ok().filter(|tuple| tuple.len() == items.len()) else {
                return Ok(false);
            };
            // Another named tuple's fields may mean something else.
            if let Form::Named(class, _) = form
                && !tuple.get_type().is(class)
                && let Some(fields) = tuple.getattr_opt("_fields")?
                && fields.ne(class.getattr(value.py(), "_fields")?)?
            {
                return Ok(false);
            }
            for (item, value) in items.iter().zip(tuple.iter_borrowed()) {
                if !fill(item, &value, specs, values)? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        Form::Dict(entries) => {
            let Ok(dict) = value.cast::<PyDict>() else {
                let nest =
                    if value.is_instance_of::<PyTuple>() { None } else { Value::read(value, None)?.err() };
                return nest.map_or(Ok(false), |nest| fill(form, &nest, specs, values));
            };
            for (key, item) in entries {
                if !dict.get_item(key)?.map_or(Ok(false), |value| fill(item, &value, specs, values))? {
                    return Ok(false);
                }
            }
            Ok(dict.len() == entries.len())
        }
    }
}

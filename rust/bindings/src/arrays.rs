//! NumPy's C interface: arrays over our memory, and our view of NumPy's.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use feedline_core::data::{Buffer, Class, DType, Gift, Memory};
use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::errors::Fallible;

/// The dtypes met so far. It is only locked while attached, and never across a call into Python.
static KNOWN: Mutex<Vec<(DType, Py<PyArrayDescr>)>> = Mutex::new(Vec::new());

fn find_known<T>(py: Python, find: impl Fn(DType, &Bound<PyArrayDescr>) -> Option<T>) -> Option<T> {
    KNOWN.lock().ok()?.iter().find_map(|(dtype, descr)| find(*dtype, descr.bind(py)))
}

/// Strings are stored as objects.
pub fn descr_of(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    if let Some(descr) = find_known(py, |known, descr| (known == dtype).then(|| descr.clone().unbind())) {
        return Ok(descr.into_bound(py));
    }
    let descr = py
        .import("feedline._leaves")?
        .call_method1("dtype_named", (dtype.to_string(),))?
        .cast_into::<PyArrayDescr>()?;
    KNOWN.lock().into_iter().for_each(|mut known| known.push((dtype, descr.clone().unbind())));
    Ok(descr)
}

/// The dtype of NumPy's plain numbers, without a call into Python.
#[inline]
fn plain_dtype(descr: &Bound<PyArrayDescr>) -> Option<DType> {
    let class = match descr.kind() {
        b'b' => Class::Bool,
        b'i' => Class::Int,
        b'u' => Class::UInt,
        b'f' => Class::Float,
        b'c' => Class::Complex,
        _ => return None,
    };
    // Higher type numbers belong to extensions, whose kind letters mean what they please.
    (descr.num() <= npyffi::NPY_TYPES::NPY_HALF as c_int).then(|| DType::number(class, descr.itemsize()))?
}

/// For a dtype of fixed size.
pub fn dtype_of(descr: &Bound<PyArrayDescr>) -> Fallible<DType> {
    let known =
        || find_known(descr.py(), |dtype, known| (known.is(descr) && !dtype.is_string()).then_some(dtype));
    match plain_dtype(descr).or_else(known) {
        Some(dtype) => Ok(dtype),
        None => Ok(descr.getattr("name")?.extract::<String>()?.parse()?),
    }
}

/// Whether the array's bytes are its values, in order.
#[inline]
pub fn is_plain(array: &Bound<PyUntypedArray>, descr: &Bound<PyArrayDescr>) -> bool {
    array.is_c_contiguous()
        && descr.is_native_byteorder() != Some(false)
        && !matches!(descr.kind(), b'O' | b'S' | b'U' | b'T')
        && !descr.has_fields()
}

/// The bytes of a C-contiguous array. No Python code may run while they are borrowed.
#[inline]
pub fn bytes_of<'a>(array: &'a Bound<PyUntypedArray>, dtype: DType) -> &'a [u8] {
    let size = array.shape().iter().product::<usize>() * dtype.size();
    assert!(array.is_c_contiguous());
    // SAFETY: a contiguous array of this dtype has that many bytes, and the reference keeps it alive.
    unsafe {
        if size == 0 { &[] } else { slice::from_raw_parts((*array.as_array_ptr()).fields.data.cast(), size) }
    }
}

/// Overwrites the start of a writable, contiguous array of `uint64`.
pub fn write_words(array: &Bound<PyUntypedArray>, words: &[u64]) {
    assert!(array.is_c_contiguous() && array.len() * array.dtype().itemsize() >= size_of_val(words));
    // SAFETY: the array is long enough, and we hold the GIL.
    unsafe {
        ptr::copy_nonoverlapping(
            words.as_ptr().cast(),
            (*array.as_array_ptr()).fields.data,
            size_of_val(words),
        )
    }
}

/// A NumPy scalar's dtype and value, if it is a plain number.
#[inline]
pub fn read_scalar(value: &Bound<PyAny>) -> Option<(DType, [u8; 32])> {
    #[repr(align(16))]
    struct Aligned([u8; 32]);
    let py = value.py();
    // SAFETY: the value is checked to be a NumPy scalar, and no plain number is larger than the buffer.
    unsafe {
        if ffi::PyObject_TypeCheck(
            value.as_ptr(),
            npyffi::get_type_object(py, NpyTypes::PyGenericArrType_Type),
        ) == 0
        {
            return None;
        }
        let descr =
            Bound::from_owned_ptr_or_err(py, PY_ARRAY_API.PyArray_DescrFromScalar(py, value.as_ptr()).cast())
                .ok()?;
        let (dtype, mut bytes) = (plain_dtype(descr.cast_unchecked())?, Aligned([0; 32]));
        PY_ARRAY_API.PyArray_ScalarAsCtype(py, value.as_ptr(), bytes.0.as_mut_ptr().cast());
        Some((dtype, bytes.0))
    }
}

/// A user's array, borrowed for as long as a dataset needs it.
pub struct Borrowed {
    _array: Py<PyUntypedArray>,
    address: usize,
    size: usize,
}

impl Borrowed {
    pub fn new(array: &Bound<PyUntypedArray>, dtype: DType) -> Self {
        let bytes = bytes_of(array, dtype);
        Self { address: bytes.as_ptr() as usize, size: bytes.len(), _array: array.clone().unbind() }
    }
}

impl Memory for Borrowed {
    fn bytes(&self) -> &[u8] {
        // SAFETY: our reference keeps NumPy from freeing or resizing the array, and the user has promised
        // not to change it while it is in use.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.size) }
    }
}

/// The base object of the arrays in one buffer, which goes back to its pool with the last of them.
#[pyclass(frozen, module = "feedline._core")]
struct Lease {
    _buffer: Arc<Buffer>,
}

/// Makes arrays of the cells that one parcel gives away.
#[derive(Default)]
pub struct Viewer {
    lease: Option<Py<Lease>>,
}

impl Viewer {
    #[inline]
    pub fn view<'py>(&mut self, descr: &Bound<'py, PyArrayDescr>, gift: Gift) -> PyResult<Bound<'py, PyAny>> {
        let py = descr.py();
        if let Some(buffer) = gift.buffer {
            self.lease = Some(Py::new(py, Lease { _buffer: buffer })?);
        }
        let lease = self.lease.as_ref().expect("the first gift brings a buffer").clone_ref(py);
        // SAFETY: the cell has this shape and dtype, is ours alone, and lives as long as the lease. Both
        // calls steal the reference that they are given.
        unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                npyffi::get_type_object(py, NpyTypes::PyArray_Type),
                descr.clone().into_dtype_ptr(),
                gift.shape.len() as c_int,
                gift.shape.as_ptr() as *mut npyffi::npy_intp,
                ptr::null_mut(),
                gift.address.cast(),
                npyffi::NPY_ARRAY_WRITEABLE,
                ptr::null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?;
            match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), lease.into_ptr()) {
                0 => Ok(array),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }
}

#[inline]
pub fn new_scalar<'py>(descr: &Bound<'py, PyArrayDescr>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let py = descr.py();
    assert_eq!(bytes.len(), descr.itemsize());
    // SAFETY: NumPy copies one value of this dtype from the bytes.
    unsafe {
        let scalar = PY_ARRAY_API.PyArray_Scalar(
            py,
            bytes.as_ptr() as *mut c_void,
            descr.as_dtype_ptr(),
            ptr::null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, scalar)
    }
}

/// An array of objects, of which there are as many as the shape holds.
pub fn new_objects<'py>(
    py: Python<'py>,
    shape: &[usize],
    items: Vec<Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let flat = numpy::PyArray1::from_vec(py, items).into_any();
    if shape.len() == 1 { Ok(flat) } else { flat.call_method1("reshape", (shape,)) }
}

/// A string from UTF-8 that may hold lone surrogates, as file names do.
pub fn new_str<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the pointer and length are those of a slice.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyUnicode_DecodeUTF8(bytes.as_ptr().cast(), bytes.len() as _, c"surrogatepass".as_ptr()),
        )
    }
}

pub fn reference_count(object: &Bound<PyAny>) -> isize {
    // SAFETY: the object is alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) }
}

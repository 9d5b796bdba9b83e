//! Living inside Python: taking the GIL from pool threads, signals, logging and exit.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use feedline_core::error::catching;
use feedline_core::exec::{self, Pool};
use feedline_core::host::{Host, Level, Progress};
use feedline_core::{Result, cache, fail};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::errors::{Fallible, captured};

/// At exit, a function that is still running gets this long before it is abandoned.
const GRACE: Duration = Duration::from_secs(1);

static EXITING: AtomicBool = AtomicBool::new(false);
/// How many threads are in `attached`, or about to be.
static INSIDE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Whether this is the thread that runs the exit handlers, which alone may go on using Python.
static RUNS_EXIT: Cell<bool> = const { Cell::new(false) };
/// Set once this pool thread has a thread state that outlives each `attach`.
    static KEPT_STATE: Cell<Option<ffi::PyGILState_STATE>> = const { Cell::new(None) };
}

/// Runs core code without the GIL, and with panics turned into errors.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> Fallible<T> {
    Ok(py.detach(|| catching(work))?)
}

/// A daemon thread that took the GIL after the interpreter is gone would crash the process.
#[inline]
pub fn is_shut_out() -> bool {
    EXITING.load(SeqCst) && !RUNS_EXIT.get()
}

struct Inside;

impl Inside {
    fn enter() -> Option<Self> {
        INSIDE.fetch_add(1, SeqCst);
        Some(Self).filter(|_| !is_shut_out())
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        let _ = INSIDE.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }
}

/// Takes the GIL, from any thread that the core runs on.
pub fn attached<T>(work: impl FnOnce(Python) -> Result<T>) -> Result<T> {
    let (pool, asked) = (Pool::current(), Instant::now());
    let Some(_inside) = Inside::enter() else { fail!(Cancelled, "the interpreter is exiting") };
    Python::attach(|py| {
        exec::excuse(asked.elapsed());
        if pool.is_some() && KEPT_STATE.get().is_none() {
            settle_in(py).map_err(|error| captured(py, error))?;
        }
        work(py)
    })
}

/// `attached`, for work whose exceptions all end it.
pub fn asking<T>(work: impl FnOnce(Python) -> PyResult<T>) -> Result<T> {
    attached(|py| work(py).map_err(|error| captured(py, error).fatal()))
}

/// Makes this thread one lasting Python thread, so that `threading.local` values survive between calls.
fn settle_in(py: Python) -> PyResult<()> {
    // SAFETY: we are attached. `leave_thread` makes the matching release, on this thread.
    KEPT_STATE.set(Some(unsafe { ffi::PyGILState_Ensure() }));
    py.import("feedline._pool")?.call_method1("enter_thread", (std::thread::current().name(),)).map(drop)
}

/// Fails if the next call should not be made.
#[inline]
pub fn may_go_on() -> Result<()> {
    if is_shut_out() {
        fail!(Cancelled, "the interpreter is exiting");
    }
    exec::cancelled()
}

/// Calls a function of the user's.
///
/// If it is still running when the interpreter finalizes, Python before 3.14 ends its thread by unwinding,
/// which would abort the process on reaching our frames. The thread is parked for good instead.
#[inline]
pub fn call<'py>(
    function: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    struct ParkOnUnwind;
    impl Drop for ParkOnUnwind {
        fn drop(&mut self) {
            loop {
                std::thread::sleep(Duration::from_secs(3600));
            }
        }
    }
    type Object = *mut ffi::PyObject;
    type Plain = unsafe extern "C" fn(Object, Object, Object) -> Object;
    type Unwinding = unsafe extern "C-unwind" fn(Object, Object, Object) -> Object;
    let guard = ParkOnUnwind;
    // SAFETY: the two ABIs differ only in allowing unwinding, and the objects are alive and of the right
    // types. `black_box` keeps the optimiser from learning that the declaration promises not to unwind.
    let result = unsafe {
        let call = std::hint::black_box(std::mem::transmute::<Plain, Unwinding>(ffi::PyObject_Call));
        call(function.as_ptr(), args.as_ptr(), keywords.map_or(ptr::null_mut(), Bound::as_ptr))
    };
    std::mem::forget(guard);
    // SAFETY: the result is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), result) }
}

/// `call`, for our own helpers that may end up in the user's code.
pub fn call_with<'py>(
    function: &Bound<'py, PyAny>,
    args: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error = PyErr>,
) -> PyResult<Bound<'py, PyAny>> {
    call(function, &args.into_pyobject(function.py())?, None)
}

/// For `atexit`: stops other threads from entering Python, and saves what caches have computed.
#[pyfunction]
pub fn shut_down(py: Python) -> Fallible<()> {
    RUNS_EXIT.set(true);
    EXITING.store(true, SeqCst);
    detached(py, || {
        let start = Instant::now();
        while INSIDE.load(SeqCst) > 0 && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(1));
        }
        cache::flush_all()
    })
}

#[pyfunction]
pub fn flush_caches(py: Python) -> Fallible<()> {
    detached(py, cache::flush_all)
}

#[pyfunction]
pub fn after_fork() {
    INSIDE.store(0, SeqCst);
}

pub struct Interpreter;

impl Host for Interpreter {
    fn poll_signals(&self) -> Result<()> {
        // A daemon thread just goes on waiting, as it would in Python's own waits.
        if is_shut_out() {
            return Ok(());
        }
        attached(|py| py.check_signals().map_err(|error| captured(py, error).urgent()))
    }

    fn log(&self, level: Level, message: &str) -> Result<()> {
        let method = match level {
            Level::Info => "info",
            Level::Warning => "warning",
        };
        asking(|py| {
            let logger = py.import("logging")?.call_method1("getLogger", ("feedline",))?;
            call_with(&logger.getattr(method)?, ("%s", message)).map(drop)
        })
    }

    fn show_progress(&self, progress: &Progress) -> Result<()> {
        let Progress { label, done, done_before, total, seconds, last } = *progress;
        asking(|py| {
            py.import("feedline._progress")?
                .call_method1("show", (label, done, done_before, total, seconds, last))
                .map(drop)
        })
    }

    fn leave_thread(&self) {
        if let (Some(state), Some(_inside)) = (KEPT_STATE.take(), Inside::enter()) {
            Python::attach(|py| {
                let _ = py.import("feedline._pool").and_then(|pool| pool.call_method0("leave_thread"));
                // SAFETY: it matches the call in `settle_in`, and we are attached, as we were then.
                unsafe { ffi::PyGILState_Release(state) }
            });
        }
    }
}

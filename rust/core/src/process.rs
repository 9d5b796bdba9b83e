//! State that survives `fork`: a child starts afresh, and leaves its parent's locks and threads alone.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A number that changes in the child of a `fork`. Cheaper than asking for the process id.
#[inline]
pub fn generation() -> u64 {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(Ordering::Relaxed) && !WATCHING.swap(true, Ordering::Relaxed) {
        // SAFETY: the handler only touches an atomic, which is allowed in a freshly forked child.
        unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
    }
    FORKS.load(Ordering::Relaxed)
}

/// A value that each process makes for itself, on first use. An inherited one is leaked.
pub struct PerProcess<T> {
    current: AtomicPtr<(u64, T)>,
    owns: PhantomData<Mutex<T>>,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }

    /// `make` is shown the parent's value, whose locks may be held for good: it may only try them.
    pub fn get(&self, make: impl FnOnce(Option<&T>) -> T) -> &T {
        let found = self.current.load(Ordering::Acquire);
        // SAFETY: a published pointer comes from a box that is freed only when `self` is dropped.
        let existing = unsafe { found.as_ref() };
        if let Some((_, value)) = existing.filter(|(made_in, _)| *made_in == generation()) {
            return value;
        }
        let made = Box::into_raw(Box::new((generation(), make(existing.map(|(_, value)| value)))));
        let winner = match self.current.compare_exchange(found, made, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => made,
            Err(earlier) => {
                // SAFETY: `made` was never published.
                drop(unsafe { Box::from_raw(made) });
                earlier
            }
        };
        // SAFETY: `winner` is published, as above.
        unsafe { &(*winner).1 }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: the pointer is null or from a box, and no reference outlives `self`.
        unsafe {
            if current.as_ref().is_some_and(|(made_in, _)| *made_in == generation()) {
                drop(Box::from_raw(current));
            }
        }
    }
}

/// Locks regardless of poison: a panic has been reported as an error already.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn wait<'a, T>(signal: &Condvar, guard: MutexGuard<'a, T>, at_most: Duration) -> MutexGuard<'a, T> {
    signal.wait_timeout(guard, at_most).unwrap_or_else(PoisonError::into_inner).0
}

//! What a thread knows about the work that it is doing: whether to go on, and where its time went.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::{Result, host};

/// How often a waiting thread looks up to see whether it should stop.
pub const TICK: Duration = Duration::from_millis(20);

static USUAL_EXCUSE_MICROS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The flag of the ring whose job this pool thread runs. The user's own threads have none.
    static CANCEL: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
    static NATIVE_ONLY: Cell<bool> = const { Cell::new(false) };
    static LAST_POLL: Cell<Option<Instant>> = const { Cell::new(None) };
    static IDLE: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static EXCUSED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub(super) fn cancellable<T>(flag: &Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    let outer = CANCEL.replace(Some(flag.clone()));
    let result = work();
    CANCEL.set(outer);
    result
}

/// Cheap enough to ask between any two rows.
#[inline]
pub fn cancelled() -> Result<()> {
    if CANCEL.with_borrow(|flag| flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed))) {
        fail!(Cancelled, "the iterator was dropped");
    }
    Ok(())
}

/// Fails if the work is cancelled or the user has interrupted it. Hold no lock when calling this.
pub fn check() -> Result<()> {
    if CANCEL.with_borrow(Option::is_some) {
        return cancelled();
    }
    let now = Instant::now();
    if LAST_POLL.get().is_some_and(|last| now - last < TICK) {
        return Ok(());
    }
    LAST_POLL.set(Some(now));
    host::poll_signals()
}

pub fn sleep(time: Duration) -> Result<()> {
    waiting(|| std::thread::sleep(time));
    check()
}

/// Runs `work`, which must give up with `Kind::NeedsPython` rather than call a function.
pub fn native_only<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = NATIVE_ONLY.replace(true);
    let result = crate::error::catching(work);
    NATIVE_ONLY.set(outer);
    result
}

pub fn is_native_only() -> bool {
    NATIVE_ONLY.get()
}

/// Runs `wait`, and counts it as time spent on somebody else's work.
pub fn waiting<T>(wait: impl FnOnce() -> T) -> T {
    let (before, start) = (IDLE.get(), Instant::now());
    let result = wait();
    IDLE.set(before + start.elapsed());
    result
}

/// This thread's total of `waiting` time.
pub fn idle() -> Duration {
    IDLE.get()
}

/// Notes a wait that would have been as long for any amount of work, such as that for the GIL.
pub fn excuse(time: Duration) {
    USUAL_EXCUSE_MICROS.store(
        (3 * USUAL_EXCUSE_MICROS.load(Ordering::Relaxed) + time.as_micros().min(20_000) as u64) / 4,
        Ordering::Relaxed,
    );
    EXCUSED.set(EXCUSED.get() + time);
    IDLE.set(IDLE.get() + time);
}

/// Whether another thread keeps the GIL so busy that it should be asked for as rarely as possible.
pub fn is_contended() -> bool {
    USUAL_EXCUSE_MICROS.load(Ordering::Relaxed) > 1000
}

/// Also returns how long `work` took, less what was excused.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let (excused, start) = (EXCUSED.get(), Instant::now());
    let result = work();
    (result, start.elapsed().saturating_sub(EXCUSED.get() - excused))
}

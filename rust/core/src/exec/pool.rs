//! Rayon thread pools that start on first use, and again after a `fork`.

use std::cell::RefCell;
use std::collections::VecDeque;

use std::sync::{Arc, Mutex, Weak};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
use crate::process::{PerProcess, lock};

pub const MOST_THREADS: usize = 4096;
/// As much as Python's own threads get, since Python functions run here.
const STACK_BYTES: usize = 8 << 20;

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static CURRENT: RefCell<Weak<Inner>> = const { RefCell::new(Weak::new()) };
}

#[derive(Clone)]
pub struct Pool(Arc<Inner>);

struct Inner {
    size: usize,
    name: String,
    by_user: bool,
    threads: PerProcess<Threads>,
}

#[derive(Default)]
struct Threads {
    rayon: Mutex<Option<Arc<ThreadPool>>>,
    /// Rayon prefers a thread's own jobs, which would let one iterator starve another. This is fair.
    queue: Arc<Mutex<VecDeque<Job>>>,
    /// For each of its threads that is blocked, the pool that it waits for; `None` if that could be any.
    awaited: Mutex<Vec<Option<Pool>>>,
}

/// The cores that this process may use, shared out among the ranks on its machine.
pub fn usable_cores() -> Result<usize> {
    if let Some(text) = std::env::var_os("FEEDLINE_THREADS").filter(|text| !text.is_empty()) {
        let count = text.to_str().and_then(|text| text.trim().parse().ok());
        return count.filter(|count| (1..=MOST_THREADS).contains(count)).ok_or_else(|| {
            error!(Value, "FEEDLINE_THREADS is {text:?}, but must be a number from 1 to {MOST_THREADS}.")
        });
    }
    let number = |name| std::env::var(name).ok()?.parse::<usize>().ok().filter(|count| *count > 0);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // Slurm gives each task its own cores, so only launchers that do not are counted here.
    let local_ranks = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"].into_iter().find_map(number);
    Ok((cores / local_ranks.unwrap_or(1)).max(1))
}

impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Pool {
    /// A pool that the user asked for.
    pub fn new(size: i64, name: &str) -> Result<Self> {
        let Some(size) = usize::try_from(size).ok().filter(|size| (1..=MOST_THREADS).contains(size)) else {
            fail!(Value, "the number of threads must be from 1 to {MOST_THREADS}, not {size}.");
        };
        if name.contains('\0') {
            fail!(Value, "a thread's name cannot contain a NUL character.");
        }
        Ok(Self::with(size, name, true))
    }

    /// Threads for one purpose of our own.
    pub fn private(size: usize, name: &str) -> Self {
        Self::with(size, name, false)
    }

    /// The pool for native work where the user has named none.
    pub fn default_pool() -> Result<Self> {
        static DEFAULT: PerProcess<Result<Pool>> = PerProcess::new();
        DEFAULT.get(|_| Ok(Self::with(usable_cores()?, "feedline", false))).clone()
    }

    pub fn or_default(pool: Option<&Self>) -> Result<Self> {
        pool.cloned().map_or_else(Self::default_pool, Ok)
    }

    fn with(size: usize, name: &str, by_user: bool) -> Self {
        Self(Arc::new(Inner { size, name: name.into(), by_user, threads: PerProcess::new() }))
    }

    /// The pool that this thread belongs to.
    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Weak::upgrade).map(Self)
    }

    pub fn is_current(&self) -> bool {
        CURRENT.with_borrow(|current| current.as_ptr() == Arc::as_ptr(&self.0))
    }

    pub fn size(&self) -> usize {
        self.0.size
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn is_by_user(&self) -> bool {
        self.0.by_user
    }

    fn threads(&self) -> &Threads {
        self.0.threads.get(|_| Threads::default())
    }

    fn rayon(&self) -> Result<Arc<ThreadPool>> {
        let mut rayon = lock(&self.threads().rayon);
        if let Some(rayon) = &*rayon {
            return Ok(rayon.clone());
        }
        let (name, pool) = (self.0.name.clone(), Arc::downgrade(&self.0));
        let built = ThreadPoolBuilder::new()
            .num_threads(self.size())
            .stack_size(STACK_BYTES)
            .thread_name(move |number| format!("{name}-{number}"))
            .start_handler(move |_| CURRENT.set(pool.clone()))
            .exit_handler(|_| crate::host::leave_thread())
            // Jobs report their own panics; without a handler, a stray one would abort the process.
            .panic_handler(drop)
            .build()
            .map_err(|cause| {
                error!(Other, "cannot start {} threads: {cause}. Ask for fewer.", self.size())
            })?;
        Ok(rayon.insert(Arc::new(built)).clone())
    }

    /// An `urgent` job is part of one that is already running, and goes before those that are not.
    pub(super) fn spawn(&self, urgent: bool, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let (rayon, queue) = (self.rayon()?, self.threads().queue.clone());
        match urgent {
            true => lock(&queue).push_front(Box::new(job)),
            false => lock(&queue).push_back(Box::new(job)),
        }
        rayon.spawn(move || {
            let job = lock(&queue).pop_front();
            job.into_iter().for_each(|job| job());
        });
        Ok(())
    }

    pub(super) fn has_queued_jobs(&self) -> bool {
        !lock(&self.threads().queue).is_empty()
    }
}

/// Notes, for as long as it lives, that this pool thread is blocked.
pub struct Awaiting {
    waiter: Pool,
    awaited: Option<Pool>,
}

impl Awaiting {
    /// On a pool's work, or without one, on whichever thread has what it needs.
    pub fn begin(awaited: Option<&Pool>) -> Option<Self> {
        let waiter = Pool::current()?;
        lock(&waiter.threads().awaited).push(awaited.cloned());
        Some(Self { waiter, awaited: awaited.cloned() })
    }

    /// Whether the awaited pool has no thread to spare, because it may wait in turn for the waiter's.
    pub(super) fn is_circular(&self) -> bool {
        let awaited_by = |pool: &Pool| lock(&pool.threads().awaited).clone();
        let all_blocked = |pool: &&Pool| awaited_by(pool).len() >= pool.size();
        let mut reached = self.awaited.as_ref().filter(all_blocked).map(awaited_by).unwrap_or_default();
        let mut next = 0;
        while let Some(pool) = reached.get(next).cloned() {
            let Some(pool) = pool.filter(|pool| *pool != self.waiter) else { return true };
            let further: Vec<_> =
                awaited_by(&pool).into_iter().filter(|pool| !reached.contains(pool)).collect();
            reached.extend(further);
            next += 1;
        }
        false
    }
}

impl Drop for Awaiting {
    fn drop(&mut self) {
        let mut awaited = lock(&self.waiter.threads().awaited);
        if let Some(own) = awaited.iter().position(|pool| *pool == self.awaited) {
            awaited.swap_remove(own);
        }
    }
}

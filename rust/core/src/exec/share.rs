//! Splitting one short piece of native work over whichever threads of a pool are free.
//!
//! Rayon's own scopes would wait for a busy pool, and run unrelated jobs on top of ours meanwhile.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex};

use super::{Pool, TICK};
use crate::process::{lock, wait};

struct Invitation {
    /// Withdrawn before the borrow behind it ends.
    work: Option<&'static (dyn Fn() + Sync)>,
    helpers: usize,
    panic: Option<Box<dyn Any + Send>>,
}

impl Pool {
    /// Calls `each` on every part, on this thread and on any that come to help in time.
    pub fn share<T: Send>(&self, parts: Vec<T>, each: impl Fn(T) + Sync) {
        let wanted = parts.len().min(self.size()).saturating_sub(1);
        let parts = Mutex::new(parts.into_iter());
        let work = || std::iter::from_fn(|| lock(&parts).next()).for_each(&each);
        // SAFETY: only the lifetime changes. Before returning, we withdraw the reference and wait until
        // no helper uses it, also after a panic.
        let work = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(&work) };
        let shared =
            Arc::new((Mutex::new(Invitation { work: Some(work), helpers: 0, panic: None }), Condvar::new()));
        let own = catch_unwind(AssertUnwindSafe(|| {
            for _ in 0..wanted {
                let shared = shared.clone();
                // If no thread can be started, this one does it all.
                let _ = self.spawn(true, move || help(&shared.0, &shared.1));
            }
            work();
        }));
        let mut invitation = lock(&shared.0);
        invitation.work = None;
        while invitation.helpers > 0 {
            invitation = wait(&shared.1, invitation, TICK);
        }
        if let Some(panic) = own.err().or(invitation.panic.take()) {
            drop(invitation);
            resume_unwind(panic);
        }
    }

    /// `share`, with the results in order.
    pub fn map<T: Send, U: Send>(&self, parts: Vec<T>, each: impl Fn(T) -> U + Sync) -> Vec<U> {
        let mut results: Vec<_> = parts.iter().map(|_| None).collect();
        self.share(parts.into_iter().zip(&mut results).collect(), |(part, result)| {
            *result = Some(each(part))
        });
        results.into_iter().flatten().collect()
    }
}

fn help(invitation: &Mutex<Invitation>, left: &Condvar) {
    let mut guard = lock(invitation);
    let Some(work) = guard.work else { return };
    guard.helpers += 1;
    drop(guard);
    let panic = catch_unwind(AssertUnwindSafe(work)).err();
    let mut guard = lock(invitation);
    guard.helpers -= 1;
    guard.panic = guard.panic.take().or(panic);
    left.notify_one();
}

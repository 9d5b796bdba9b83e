//! What the core asks of the program that embeds it: signals, a log and a progress display.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::Result;

#[derive(Clone, Copy)]
pub enum Level {
    Info,
    Warning,
}

pub struct Progress<'a> {
    pub label: &'a str,
    pub done: u64,
    /// How much of `done` was there before this run, and so says nothing about its rate.
    pub done_before: u64,
    pub total: Option<u64>,
    pub seconds: f64,
    pub last: bool,
}

pub trait Host: Send + Sync {
    /// Fails if the user has interrupted the program.
    fn poll_signals(&self) -> Result<()>;
    fn log(&self, level: Level, message: &str) -> Result<()>;
    fn show_progress(&self, progress: &Progress) -> Result<()>;
    /// Called on each pool thread as it ends.
    fn leave_thread(&self);
}

static HOST: OnceLock<Box<dyn Host>> = OnceLock::new();

/// Only the first host counts.
pub fn install(host: impl Host + 'static) {
    let _ = HOST.set(Box::new(host));
}

pub(crate) fn poll_signals() -> Result<()> {
    HOST.get().map_or(Ok(()), |host| host.poll_signals())
}

pub(crate) fn leave_thread() {
    HOST.get().iter().for_each(|host| host.leave_thread());
}

/// Like every call into the host, this can be where an interrupt surfaces.
pub(crate) fn log(level: Level, message: &str) -> Result<()> {
    HOST.get().map_or(Ok(()), |host| host.log(level, message))
}

/// Shows progress a few times a second, once the work has turned out to be slow.
pub(crate) struct ProgressBar {
    label: String,
    done_before: u64,
    done: u64,
    total: Option<u64>,
    start: Instant,
    shown: Option<Instant>,
}

impl ProgressBar {
    pub fn new(label: &str, done: u64, total: Option<u64>) -> Self {
        Self { label: label.into(), done_before: done, done, total, start: Instant::now(), shown: None }
    }

    pub fn update(&mut self, done: u64) -> Result<()> {
        self.done = done;
        let due = self.shown.unwrap_or(self.start).elapsed() > Duration::from_millis(200);
        if due { self.show(false) } else { Ok(()) }
    }

    pub fn close(&mut self) -> Result<()> {
        if self.shown.is_some() { self.show(true) } else { Ok(()) }
    }

    fn show(&mut self, last: bool) -> Result<()> {
        self.shown = Some(Instant::now());
        let Self { ref label, done, done_before, total, start, .. } = *self;
        let progress =
            Progress { label, done, done_before, total, seconds: start.elapsed().as_secs_f64(), last };
        HOST.get().map_or(Ok(()), |host| host.show_progress(&progress))
    }
}

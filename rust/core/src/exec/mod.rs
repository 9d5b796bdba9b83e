//! Running work on other threads, in order, so that it can be interrupted and cancelled.

mod job;
mod pace;
mod pool;
mod ration;
mod ring;
mod share;

pub(crate) use job::{TICK, is_native_only, native_only, waiting};
pub use job::{cancelled, check, excuse, idle, is_contended, sleep, timed};
pub use pace::Pace;
pub use pool::{Awaiting, Pool, usable_cores};
pub use ration::Ration;
pub use ring::Ring;

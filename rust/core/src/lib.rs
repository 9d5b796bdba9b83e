//! The engine of feedline. It knows nothing of Python: functions and signals reach it through traits.
//!
//! Imports point one way: `data`, `order` and `exec`, then `plan`, then `cache`, `steps` and `ops`,
//! then `run`.

#[cfg(not(all(unix, target_endian = "little", target_pointer_width = "64")))]
compile_error!("feedline needs a 64-bit, little-endian Linux or macOS");

#[macro_use]
pub mod error;

pub mod cache;
pub mod data;
pub mod exec;
pub mod host;
pub mod ops;
pub mod order;
mod os;
pub mod plan;
mod process;
pub mod run;
pub mod steps;

pub use error::{Error, Kind, Result};

//! Position arithmetic: which row lands where. Pure functions that read no data.

mod deal;
pub mod hash;
mod keys;
mod mixture;
mod permutation;
mod windows;

pub use deal::Deal;
pub use keys::{Keys, Pass};
pub use mixture::Mixture;
pub use permutation::Permutation;
pub use windows::Windows;

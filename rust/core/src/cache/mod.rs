//! Rows that are kept, in memory or in an entry on disk. `docs/cache-format.md` describes the files.

pub mod admin;
mod claims;
mod entry;
mod files;
mod growing;
mod locator;
mod name;
mod readahead;
mod record;
mod segment;
mod shelf;
mod store;

pub use claims::Claims;
pub use entry::{Entry, Identity};
pub use growing::flush_all;
pub use readahead::Readahead;
pub use store::{Order, Store};

//! Elements in memory: their types, and runs of them by column.

mod buffer;
mod collector;
mod column;
mod dtype;
mod nest;
mod rows;
mod schema;
pub mod stack;
pub mod strings;
mod writer;

pub use buffer::{Buffer, Memory, Owner, Slab};
pub use collector::{Collector, Leaf};
pub use column::{Cell, Column, Extents, Gift, Parcel, Spans};
pub use dtype::{Class, DType};
pub use nest::{Key, Nest, TupleClass};
pub use rows::{Faults, Rows};
pub use schema::{Schema, Shape, Spec, show_shape};
pub use writer::{Placement, Writer};

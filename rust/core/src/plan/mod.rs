//! Pipelines as immutable graphs, and how they are turned into something that runs.
//!
//! An operator implements [`Op`]. It has two forms: [`Indexed`], which makes any rows on demand, and
//! [`Stream`], which makes the next ones. A [`Site`] picks the form and the threads.

mod ahead;
mod describe;
mod indexed;
mod lane;
mod mark;
mod node;
mod offload;
mod op;
mod overlapped;
mod queue;
mod reader;
mod run;
mod site;
mod stats;
mod stream;

pub use describe::StageDigest;
pub use indexed::{Indexed, Reorder, Transform};
pub use lane::{Lane, Python};
pub use mark::{Mark, Restart};
pub use node::{Dataset, Node, Options};
pub use op::{Access, Effort, Length, Op, Randomness, Traits};
pub use overlapped::{EachRow, Making, Overlapped, Planner};
pub use queue::{Held, Queue};
pub use reader::Reader;
pub use run::{Flush, Run};
pub use site::{Env, Seed, Site};
pub use stats::{Meter, StageStats, Stats};
pub use stream::{Chunk, Cursor, Leftover, Stream, read_paced, skip_by_reading};

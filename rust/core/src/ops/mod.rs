//! The operators, one to a file. Each function here checks its arguments and returns a new dataset.

mod arrays;
mod batch;
mod batching;
mod bucket;
mod cache;
mod choose;
mod concatenate;
mod distribute;
mod enumerate;
mod filter;
mod function;
mod generator;
mod ignore_errors;
mod interleave;
mod map;
mod native;
mod pack;
mod range;
mod ranks;
mod repeat;
mod sample;
mod share;
mod shuffle;
mod slice;
mod split;
mod threads;
mod token_batches;
mod turns;
mod unbatch;
mod window;
mod zip;

pub use arrays::{ArrayLeaf, from_tensor_slices, from_tensors};
pub use batch::{Batch, BatchOptions, Origin, batch};
pub use batching::{Padder, PaddingSource};
pub use bucket::{BucketOptions, bucket_by_sequence_length};
pub use cache::{build_cache, cache, load, save};
pub use choose::choose_from_datasets;
pub use concatenate::concatenate;
pub use distribute::distribute;
pub use enumerate::enumerate;
pub use filter::{filter, take_while};
pub use function::{Answer, Elements, Function, Generator};
pub use generator::from_generator;
pub use ignore_errors::ignore_errors;
pub use interleave::{flat_map, interleave};
pub use map::{MapOptions, from_sequence, map};
pub use native::map_native;
pub use pack::pack;
pub use range::{counter, random, range};
pub use ranks::{RankFinder, Ranks, check_dealable};
pub use repeat::{Repeat, repeat};
pub use sample::sample_from_datasets;
pub use shuffle::shuffle;
pub use slice::{Slice, shard, skip, take};
pub use split::split;
pub use threads::{prefetch, with_thread_pool};
pub use token_batches::batch_by_tokens;
pub use unbatch::unbatch;
pub use window::sliding_window;
pub use zip::zip;

use crate::Result;

/// tf.data's request to choose a number.
pub const AUTOTUNE: i64 = -1;

/// For `Op::arguments`: an option's text if it is set.
fn flag(set: bool, text: &str) -> &str {
    if set { text } else { "" }
}

fn positive(name: &str, value: i64) -> Result<u64> {
    u64::try_from(value)
        .ok()
        .filter(|value| *value > 0)
        .ok_or_else(|| error!(Value, "{name} must be at least 1, not {value}."))
}

/// For the size of something that must fit in memory.
fn size(name: &str, value: i64) -> Result<usize> {
    const MOST: u64 = 1 << 31;
    match positive(name, value)? {
        value if value > MOST => fail!(Value, "{name} can be at most {MOST}, not {value}."),
        value => Ok(value as usize),
    }
}

/// A count, where -1 means no limit.
fn count(name: &str, value: i64) -> Result<Option<u64>> {
    if value < -1 {
        fail!(Value, "{name} must be 0 or more, or -1 for no limit, not {value}.");
    }
    Ok(u64::try_from(value).ok())
}

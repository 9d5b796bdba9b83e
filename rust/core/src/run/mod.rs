//! Using a dataset: iterating, saving and restoring, and single questions.

mod elastic;
mod iterator;
mod state;

pub use iterator::{Iterator, Progress};
pub use state::{State, Waiting};

use crate::Result;
use crate::data::Rows;
use crate::order::{Keys, Pass};
use crate::plan::{Access, Dataset, Effort, Length, Site};

/// The length, after building any cache that iterating would build.
pub fn length(dataset: &Dataset) -> Result<Length> {
    if !dataset.has_fixed_length() {
        Site::visiting(dataset).prepare()?;
    }
    dataset.length(Effort::Look)
}

/// One element of the current epoch. A negative `index` counts from the end.
pub fn element(dataset: &Dataset, index: i64) -> Result<Rows> {
    if dataset.access() == Access::Sequential {
        fail!(
            Type,
            "this dataset can only be read in order. Iterate over it, or add cache() for random access."
        );
    }
    let mut site = Site::visiting(dataset);
    (site.env.inline, site.env.locality) = (true, 1);
    site.prepare()?;
    site.make_indexed()?;
    let length = site.length()?;
    let position = if index < 0 {
        length.and_then(|length| length.checked_add_signed(index))
    } else {
        Some(index as u64)
    };
    let Some(position) = position.filter(|position| *position < length.unwrap_or(Length::LIMIT)) else {
        let size =
            length.map_or("an endless dataset".into(), |length| format!("a dataset of {length} elements"));
        fail!(Index, "index {index} is out of range for {size}.");
    };
    let rows = site.indexed()?.gather(Keys::new(Pass::default(), vec![position]))?;
    rows.locate(0).map_err(Clone::clone)?;
    Ok(rows)
}

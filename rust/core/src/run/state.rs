//! An iterator's saved state: a position, and what it takes to refuse another pipeline's.

use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};

use super::elastic::{self, Elastic};
use crate::Result;
use crate::order::hash;
use crate::plan::{Access, Dataset, Effort, Mark, Node, Restart};
use crate::process::lock;

const VERSION: u32 = 1;
const LONGEST_OUTLINE: usize = 300;

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    version: u32,
    /// A digest of the operators, seeds and lengths, but for `layout`.
    pipeline: String,
    /// The same in words, perhaps cut short. Only for messages.
    outline: String,
    /// How the last batching step cuts up its input. With `elastic`, it may change.
    layout: String,
    /// For each cache over a stream, its length if it was finished.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lengths: Vec<Option<u64>>,
    pub(super) epochs: Vec<u64>,
    /// How many elements the loop has received in this epoch.
    pub(super) delivered: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) restart: Option<Arc<Restart>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) elastic: Option<Elastic>,
}

/// The digest, outline and layout of a pipeline.
fn describe(dataset: &Dataset) -> Result<(String, String, String)> {
    let batch = elastic::last_batch(dataset);
    let stages = dataset.signature(batch.map(Arc::as_ref));
    let mut outline = stages.join(".");
    if let Some((cut, _)) = outline.char_indices().nth(LONGEST_OUTLINE) {
        outline.replace_range(cut.., "...");
    }
    let mut layout: Vec<_> =
        batch.iter().map(|batch| batch.signature(None).pop().unwrap_or_default()).collect();
    for node in dataset.all().into_iter().filter(|node| node.traits().distributes) {
        layout.push(match node.op().place()? {
            (_, 1) => "one rank".into(),
            // Where access is random, one rank's position is every rank's.
            (_, world_size) if dataset.access() == Access::Random => format!("{world_size} ranks"),
            (rank, world_size) => format!("rank {rank} of {world_size}"),
        });
    }
    Ok((hash::digest(stages.join("\n").as_bytes()), outline, layout.join(", ")))
}

fn cached_lengths(dataset: &Node) -> Result<Vec<Option<u64>>> {
    let caches = dataset
        .all()
        .into_iter()
        .filter(|node| node.traits().freezes_input && node.access() == Access::OnceBuilt);
    caches.map(|cache| Ok(cache.length(Effort::Known)?.finite())).collect()
}

impl State {
    /// `plan` is the pipeline as it is being read, which differs from `dataset` after an elastic resume.
    pub(super) fn new(
        dataset: &Dataset,
        plan: &Dataset,
        epochs: Vec<u64>,
        delivered: u64,
        mark: &Mark,
    ) -> Result<Self> {
        let (pipeline, outline, layout) = describe(dataset)?;
        let elastic = if delivered > 0 { Elastic::locate(plan, mark.position)? } else { None };
        Ok(Self {
            version: VERSION,
            pipeline,
            outline,
            layout,
            lengths: cached_lengths(dataset)?,
            epochs,
            delivered,
            restart: mark.restart.clone(),
            elastic,
        })
    }

    pub fn at_start(dataset: &Dataset, epochs: Vec<u64>) -> Result<Self> {
        Self::new(dataset, dataset, epochs, 0, &Mark::default())
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it is plain data")
    }

    /// Reads a state, and fails unless it fits `dataset`.
    pub fn from_json(json: &str, dataset: &Dataset) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        // A stream's marks nest as deep as its pipeline; the text comes from a parsed object, whose depth is bounded.
        fn parse<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
            let mut parser = serde_json::Deserializer::from_str(json);
            parser.disable_recursion_limit();
            T::deserialize(&mut parser)
                .map_err(|cause| error!(State, "this is not a state from state_dict(): {cause}."))
        }
        let Versioned { version } = parse(json)?;
        if version != VERSION {
            fail!(
                State,
                "the state has version {version}, and this feedline reads version {VERSION}. Upgrade feedline."
            );
        }
        let state: Self = parse(json)?;
        state.check(dataset).map(|()| state)
    }

    pub(super) fn check(&self, dataset: &Dataset) -> Result<()> {
        let (pipeline, outline, layout) = describe(dataset)?;
        if pipeline != self.pipeline {
            fail!(
                State,
                "the state is from a pipeline with other operators, seeds or lengths. Build that one to resume, or \
                 start an epoch with set_epoch().\n  saved from: {}\n  loaded into: {outline}",
                self.outline
            );
        }
        for pair in self.lengths.iter().zip(cached_lengths(dataset)?) {
            if let (Some(saved), Some(now)) = pair
                && *saved != now
            {
                fail!(
                    State,
                    "the state was saved over a cache of {saved} elements, which now has {now}. Restore that data to resume, or start an epoch with set_epoch()."
                );
            }
        }
        if layout != self.layout && self.elastic.is_none() && self.delivered > 0 {
            fail!(
                State,
                "the state was saved with {}, and cannot resume with {layout}. Load each rank's own state, with the \
                 same sizes. To change sizes, a pipeline needs random access when it is saved (a finished cache \
                 gives that), and nothing after its batching step but maps, one repeat(), and then take().",
                self.layout
            );
        }
        if self.epochs.len() != dataset.counting().count() || self.delivered > crate::plan::Length::LIMIT {
            return Err(Restart::malformed());
        }
        Ok(())
    }
}

/// A state that was loaded into a dataset, for its next iterator.
#[derive(Default)]
pub struct Waiting(Mutex<Option<State>>);

impl Waiting {
    pub fn load(&self, dataset: &Node, state: State) {
        dataset.set_epochs(state.epochs.iter().copied());
        *lock(&self.0) = Some(state);
    }

    pub fn get(&self) -> Option<State> {
        lock(&self.0).clone()
    }

    pub(super) fn clear(this: &Weak<Self>) {
        this.upgrade().iter().for_each(|waiting| *lock(&waiting.0) = None);
    }

    /// A training loop sets the epoch that it resumes in, which must not undo the resume.
    pub fn set_epoch(&self, dataset: &Node, epoch: u64) {
        lock(&self.0).take_if(|state| state.epochs.iter().any(|saved| *saved != epoch));
        dataset.set_epochs(std::iter::repeat(epoch));
    }
}

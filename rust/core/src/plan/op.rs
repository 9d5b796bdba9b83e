//! What an operator says about itself.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;

use super::{Env, Indexed, Lane, Node, Restart, Site, Stream};
use crate::Result;
use crate::data::Schema;
use crate::order::Pass;

#[derive(Clone, Copy, PartialEq)]
pub enum Length {
    Finite(u64),
    Infinite,
    Unknown,
}

impl Length {
    /// Positions stay below this, in endless datasets too.
    pub const LIMIT: u64 = i64::MAX as u64;

    pub fn finite(self) -> Option<u64> {
        match self {
            Self::Finite(length) => Some(length),
            _ => None,
        }
    }

    /// The length after a step that changes the count in a way that depends on the data.
    pub fn uncounted(self) -> Self {
        if self == Self::Infinite { self } else { Self::Unknown }
    }

    pub fn map(self, change: impl FnOnce(u64) -> u64) -> Self {
        self.finite().map_or(self, |length| Self::Finite(change(length)))
    }
}

/// How far a question about a dataset may go.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Only what is known already; asking has no side effects.
    Known,
    /// It may open files, find the rank, or call a function once.
    Look,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Access {
    Sequential,
    /// Random once something has been built, such as a cache over a stream.
    OnceBuilt,
    Random,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Randomness {
    #[default]
    None,
    /// It has a seed, and is the same in every pass.
    Fixed,
    PerPass,
    /// Its function makes datasets, which may be random.
    Nested,
}

impl Randomness {
    pub fn of(each_pass: bool) -> Self {
        if each_pass { Self::PerPass } else { Self::Fixed }
    }
}

#[derive(Clone, Default)]
pub struct Traits {
    /// It calls a user's function: on the reading thread, unless its `lane` says otherwise.
    pub python: bool,
    /// Its work is worth doing ahead, on other threads.
    pub heavy: bool,
    /// It writes one new element for each of its input's.
    pub per_element: bool,
    /// It keeps this rank's batches.
    pub distributes: bool,
    /// Other processes read the rest of its input.
    pub shards: bool,
    /// It makes batches.
    pub stacks: bool,
    /// It has no indexed form.
    pub sequential: bool,
    /// It has an input that can be built for random access built first.
    pub builds_input: bool,
    /// Its output is its input's; it has no forms of its own, and is no part of fingerprints and states.
    pub transparent: bool,
    /// It asks for its input to be made at least this many elements ahead.
    pub ahead: Option<usize>,
    /// Ranks that had equal numbers of steps before it still have after it.
    pub keeps_steps: bool,
    /// Giving it a part of its input yields a part of its output, as good as any other.
    pub divisible: bool,
    /// It leaves out the elements at the end of a pass that do not fill a batch.
    pub drops_remainder: bool,
    /// Random operators upstream of it always run as in the first pass.
    pub freezes_input: bool,
    pub randomness: Randomness,
    /// If it draws random numbers for each element, its seed.
    pub draws: Option<u64>,
}

/// The defaults describe a step with one output per input, of the same type.
pub trait Op: Any + Send + Sync {
    /// The name of its method.
    fn kind(&self) -> &'static str;

    fn traits(&self) -> Traits;

    /// The arguments that decide its output. They are part of fingerprints and states.
    fn arguments(&self) -> String {
        String::new()
    }

    /// For `explain` alone: what is worth showing, but does not identify the output.
    fn remarks(&self, _node: &Node) -> String {
        String::new()
    }

    /// A digest of what decides its output besides `arguments`: data, files, code.
    fn contents(&self, _cache_directory: &Path) -> Result<String> {
        Ok(String::new())
    }

    /// Whether `contents` stands for everything upstream, as a cache's key does.
    fn vouches(&self) -> bool {
        false
    }

    /// Fails where `contents` would, but at little cost.
    fn check_contents(&self, _cache_directory: &Path) -> Result<()> {
        Ok(())
    }

    /// Names the part of its input that it keeps, if other processes keep other parts.
    fn part(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// If it distributes: this rank, and the world size.
    fn place(&self) -> Result<(u64, u64)> {
        Ok((0, 1))
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        node.input().length(effort)
    }

    /// `None` if `effort` is not enough to tell. Fails if the operator cannot take its input.
    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        node.input().schema(effort)
    }

    /// Its access, given the weakest of its inputs'.
    fn access(&self, _node: &Node, inputs: Access) -> Result<Access> {
        Ok(inputs)
    }

    /// With [`Access::OnceBuilt`]: whether that has happened.
    fn is_built(&self, node: &Node) -> bool {
        node.inputs().iter().all(|input| input.is_indexed())
    }

    /// With [`Access::OnceBuilt`]: makes it happen.
    fn build(&self, site: &Site) -> Result<()> {
        site.children().try_for_each(|input| input.make_indexed())
    }

    /// Called before each use of the dataset.
    fn prepare(&self, site: &Site) -> Result<()> {
        site.children().try_for_each(|input| input.prepare())
    }

    /// Called by `iter()`, for mistakes that must not wait until the first element.
    fn check_start(&self, _node: &Node) -> Result<()> {
        Ok(())
    }

    /// A copy without what it has stored, for a pipeline whose upstream has changed.
    fn renewed(&self) -> Option<Arc<dyn Op>> {
        None
    }

    /// Changes the surroundings of its inputs.
    fn environment(&self, _env: &mut Env) {}

    /// Where it runs, given where its inputs do.
    fn lane(&self, site: &Site, inputs: Lane) -> Lane {
        Lane { bound: inputs.bound || site.node.traits().python, ..inputs }
    }

    /// Only asked if the node is indexed.
    fn indexed(&self, _site: &Site) -> Result<Arc<dyn Indexed>> {
        unreachable!("{} has no indexed form", self.kind())
    }

    /// Only asked if the node is not indexed. It starts at `from`, or else at its beginning.
    fn stream(&self, _site: &Site, _pass: Pass, _from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        unreachable!("{} has no streamed form", self.kind())
    }
}

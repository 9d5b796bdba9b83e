//! A dataset: an operator and its inputs. Nothing in it changes but the epoch counters.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::{Access, Effort, Length, Op, Randomness, Traits};
use crate::Result;
use crate::data::Schema;
use crate::order::hash;

const MOST_DEPTH: usize = 200;
const MOST_STAGES: usize = 100_000;

pub type Dataset = Arc<Node>;

/// What every operator takes.
#[derive(Clone, Default)]
pub struct Options {
    pub name: Option<String>,
    /// What the caller expects of the output.
    pub expected: Option<Schema>,
}

pub struct Node {
    op: Arc<dyn Op>,
    inputs: Vec<Dataset>,
    options: Options,
    traits: Traits,
    identity: Identity,
    label: Arc<str>,
    depth: usize,
    stages: usize,
    access: Access,
    distributed: bool,
    /// How many random steps there are upstream.
    earlier_draws: u64,
    length: OnceLock<Length>,
    schema: OnceLock<Schema>,
}

/// What a node keeps when it is rebuilt over other inputs.
#[derive(Clone)]
struct Identity {
    id: u64,
    /// From `with_seed`.
    salt: u64,
    epoch: Option<Arc<AtomicU64>>,
}

impl Node {
    pub fn new(op: impl Op, inputs: Vec<Dataset>, options: Options) -> Result<Dataset> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let traits = op.traits();
        if !traits.keeps_steps && inputs.iter().any(|input| input.distributed) {
            fail!(
                Value,
                "{0}() after distribute() changes the number of steps, and ranks that disagree on it hang. \
                 Move {0}() before the step that distribute() follows.",
                op.kind()
            );
        }
        let counts = matches!(traits.randomness, Randomness::PerPass | Randomness::Nested);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self::assemble(
            Arc::new(op),
            inputs,
            options,
            Identity { id, salt: 0, epoch: counts.then(Arc::default) },
        )
    }

    fn assemble(
        op: Arc<dyn Op>,
        inputs: Vec<Dataset>,
        options: Options,
        identity: Identity,
    ) -> Result<Dataset> {
        let depth = 1 + inputs.iter().map(|input| input.depth).max().unwrap_or(0);
        let stages = 1 + inputs.iter().map(|input| input.stages).sum::<usize>();
        if depth > MOST_DEPTH || stages > MOST_STAGES {
            fail!(
                Value,
                "a pipeline can be {MOST_DEPTH} steps long and have {MOST_STAGES} stages in all. If a loop \
                 adds steps to it, start each round from the original dataset."
            );
        }
        let earlier_draws =
            inputs.iter().map(|input| input.earlier_draws + u64::from(input.traits.draws.is_some())).sum();
        let name = options.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        let mut node = Self {
            label: format!("{}{name} (stage {depth})", op.kind()).into(),
            traits: op.traits(),
            distributed: op.traits().distributes || inputs.iter().any(|input| input.distributed),
            access: inputs.iter().map(|input| input.access).min().unwrap_or(Access::Random),
            length: OnceLock::new(),
            schema: OnceLock::new(),
            op,
            inputs,
            options,
            identity,
            depth,
            stages,
            earlier_draws,
        };
        node.check().map_err(|error| error.at(&node.label))?;
        Ok(Arc::new(node))
    }

    fn check(&mut self) -> Result<()> {
        self.access = match self.op.access(self, self.access)? {
            _ if self.traits.sequential => Access::Sequential,
            Access::OnceBuilt if self.traits.builds_input => Access::Random,
            access => access,
        };
        match self.length(Effort::Known)? {
            Length::Unknown => {}
            // An input of unknown length may yet turn out to be empty.
            _ if !self.inputs.iter().all(|input| input.has_fixed_length()) => {}
            length => self.length = length.into(),
        }
        self.schema(Effort::Known).map(drop)
    }

    /// The same step over other inputs, with the same name and epoch counter.
    pub fn with_inputs(&self, inputs: Vec<Dataset>) -> Result<Dataset> {
        Self::assemble(self.op.clone(), inputs, self.options.clone(), self.identity.clone())
    }

    /// Another operator in this one's place.
    pub fn with_op(&self, op: impl Op) -> Result<Dataset> {
        Self::assemble(Arc::new(op), self.inputs.clone(), self.options.clone(), self.identity.clone())
    }

    /// The pipeline with `seed` mixed into all its seeds.
    pub fn with_seed(self: &Dataset, seed: u64) -> Result<Dataset> {
        let inputs: Vec<_> = self.inputs.iter().map(|input| input.with_seed(seed)).collect::<Result<_>>()?;
        let mut identity = self.identity.clone();
        if self.traits.randomness != Randomness::None {
            identity.salt = hash::mix(identity.salt, seed);
        } else if inputs.iter().zip(&self.inputs).all(|(new, old)| Arc::ptr_eq(new, old)) {
            return Ok(self.clone());
        }
        let op = self.op.renewed().unwrap_or_else(|| self.op.clone());
        Self::assemble(op, inputs, self.options.clone(), identity)
    }

    pub fn op(&self) -> &dyn Op {
        &*self.op
    }

    pub fn op_as<T: Op>(&self) -> Option<&T> {
        (&*self.op as &dyn Any).downcast_ref()
    }

    pub fn inputs(&self) -> &[Dataset] {
        &self.inputs
    }

    pub fn input(&self) -> &Dataset {
        &self.inputs[0]
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn traits(&self) -> &Traits {
        &self.traits
    }

    pub fn id(&self) -> u64 {
        self.identity.id
    }

    pub fn salt(&self) -> u64 {
        self.identity.salt
    }

    /// How messages refer to it.
    pub fn label(&self) -> &Arc<str> {
        &self.label
    }

    pub fn access(&self) -> Access {
        self.access
    }

    /// Its seed, its salt and the number of random steps before it.
    pub(super) fn draw_origin(&self) -> (Option<u64>, u64, u64) {
        (self.traits.draws, self.salt(), self.earlier_draws)
    }

    pub fn is_distributed(&self) -> bool {
        self.distributed
    }

    /// Whether some step in it stacks many elements into one.
    pub fn has_batches(&self) -> bool {
        self.all().iter().any(|node| node.traits.stacks)
    }

    /// Whether its rows are made anew, rather than borrowed from an array or a cache.
    pub fn writes_rows(&self) -> bool {
        self.walk(&|node| !node.traits.freezes_input)
            .iter()
            .any(|node| node.traits.per_element || node.traits.stacks)
    }

    /// Whether it can make any row on demand, as things stand.
    pub fn is_indexed(&self) -> bool {
        match self.access {
            Access::OnceBuilt => self.op.is_built(self),
            access => access == Access::Random,
        }
    }

    pub fn has_fixed_length(&self) -> bool {
        self.length.get().is_some()
    }

    pub fn length(&self, effort: Effort) -> Result<Length> {
        if let Some(length) = self.length.get() {
            return Ok(*length);
        }
        match self.op.length(self, effort)? {
            Length::Finite(length) if length > Length::LIMIT => {
                fail!(
                    Value,
                    "a dataset can have at most {} elements. For an endless one, use repeat().",
                    Length::LIMIT
                )
            }
            length => Ok(length),
        }
    }

    pub fn schema(&self, effort: Effort) -> Result<Option<Schema>> {
        if let Some(schema) = self.schema.get() {
            return Ok(Some(schema.clone()));
        }
        let found = self.op.schema(self, effort).map_err(|error| error.in_stage(&self.label))?;
        let (Some(found), expected) = (found, &self.options.expected) else {
            return Ok(self.options.expected.clone());
        };
        let Some(schema) = found.both(expected.as_ref().unwrap_or(&found)) else {
            let expected = expected.as_ref().expect("a schema agrees with itself");
            let error = error!(Value, "the elements are {found}, but element_spec= asks for {expected}.");
            return Err(error.at(&self.label));
        };
        let _ = self.schema.set(schema.clone());
        Ok(Some(schema))
    }

    /// The nodes from the sources to this one, passing over the inputs of those for which `enter` is false.
    pub fn walk(&self, enter: &dyn Fn(&Node) -> bool) -> Vec<&Node> {
        fn visit<'a>(node: &'a Node, enter: &dyn Fn(&Node) -> bool, found: &mut Vec<&'a Node>) {
            if enter(node) {
                node.inputs.iter().for_each(|input| visit(input, enter, found));
            }
            found.push(node);
        }
        let mut found = Vec::new();
        visit(self, enter, &mut found);
        found
    }

    pub fn all(&self) -> Vec<&Node> {
        self.walk(&|_| true)
    }

    /// The nodes whose output may change from pass to pass, and so count epochs.
    pub fn counting(&self) -> impl Iterator<Item = (&Node, &AtomicU64)> {
        let live = self.walk(&|node| !node.traits.freezes_input);
        live.into_iter().filter_map(|node| Some((node, node.identity.epoch.as_deref()?)))
    }

    pub fn epochs(&self) -> Vec<u64> {
        self.counting().map(|(_, counter)| counter.load(Ordering::Relaxed)).collect()
    }

    pub fn set_epochs(&self, epochs: impl IntoIterator<Item = u64>) {
        self.counting().zip(epochs).for_each(|((_, counter), epoch)| counter.store(epoch, Ordering::Relaxed));
    }

    /// The parts that the pipeline keeps of its sources, such as a shard.
    pub fn parts(&self) -> Result<Vec<String>> {
        self.all().into_iter().filter_map(|node| node.op.part().transpose()).collect()
    }
}

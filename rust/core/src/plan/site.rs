//! The planner. A site is a node in its surroundings; it picks the node's form and threads.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashSet;

use super::ahead::Ahead;
use super::offload::Offload;
use super::stats::Metered;
use super::{
    Access, Cursor, Dataset, Effort, Indexed, Lane, Length, Mark, Node, Python, Queue, Randomness, Reader,
    Reorder, Restart, Run, Transform,
};
use crate::Result;
use crate::data::{Placement, Rows, Schema};
use crate::exec::Pool;
use crate::order::{Keys, Pass, hash};

/// What the stages downstream have decided.
#[derive(Clone)]
pub struct Env {
    pub run: Arc<Run>,
    /// The nearest pool downstream that the user named.
    pub pool: Option<Pool>,
    /// A `prefetch` downstream wants functions off the iterating thread.
    pub prefetching: bool,
    /// Random operators run as in epoch 0.
    pub frozen: bool,
    /// Only a row or two is wanted, so nothing is made ahead.
    pub inline: bool,
    pub placement: Placement,
    /// Rows are read in aligned runs of this many; `u64::MAX` means in order.
    pub locality: u64,
    /// A replayed source must prove that it gives the same elements as before.
    pub checks_replay: bool,
    /// For a dataset that a function made: what its seeds, and its draws of each pass, also depend on.
    nested: Option<(u64, u64)>,
    /// The part of the pipeline within which no two random steps may draw alike: all of it, or what a cache holds.
    scope: Dataset,
}

/// A random operator's key for each pass.
#[derive(Clone, Copy)]
pub struct Seed {
    base: u64,
    per_pass: bool,
}

impl Seed {
    pub fn of(self, pass: Pass) -> u64 {
        hash::mix(self.base, if self.per_pass { pass.id } else { 0 })
    }

    pub fn mixed(self, more: u64) -> Self {
        Self { base: hash::mix(self.base, more), ..self }
    }
}

#[derive(Clone)]
pub struct Site {
    pub node: Dataset,
    pub env: Env,
    /// The lane of the stage that reads this one; `None` if it is the user.
    reader: Option<Lane>,
}

impl Site {
    pub fn root(node: &Dataset, run: Arc<Run>) -> Self {
        let env = Env {
            run,
            pool: None,
            prefetching: false,
            frozen: false,
            scope: node.clone(),
            inline: false,
            placement: Placement::Apart,
            locality: u64::MAX,
            checks_replay: false,
            nested: None,
        };
        Self { node: node.clone(), env, reader: None }
    }

    /// For a look at a dataset, in its current epoch, outside any iterator.
    pub fn visiting(node: &Dataset) -> Self {
        Self::root(node, Run::new(node, &node.epochs()))
    }

    /// Another node in this one's place.
    pub fn with_node(&self, node: Dataset) -> Self {
        Self { node, ..self.clone() }
    }

    /// The site of the dataset that this stage's function made from its `position`-th input.
    pub fn nest(&self, node: Dataset, position: u64) -> Result<Self> {
        let (salt, variation) = self.env.nested.unwrap_or_default();
        let variation = hash::of_bytes(variation, self.node.parts()?.concat().as_bytes());
        let nested = (salt ^ self.node.salt(), hash::mix(hash::mix(variation, self.epoch()), position));
        let env = Env {
            run: self.env.run.nested(&self.node),
            nested: Some(nested),
            scope: node.clone(),
            locality: u64::MAX,
            ..self.env.clone()
        };
        Ok(Self { node, env, reader: Some(Lane { pool: self.env.pool.clone(), ..Lane::default() }) })
    }

    /// The sites of the inputs, to ask questions of. To read one, use `input`.
    pub fn children(&self) -> impl Iterator<Item = Self> {
        (0..self.node.inputs().len()).map(|index| self.child(index, Lane::default()))
    }

    fn child(&self, index: usize, reader: Lane) -> Self {
        let mut env = self.env.clone();
        if self.node.traits().freezes_input {
            (env.frozen, env.nested, env.scope) = (true, None, self.node.input().clone());
        }

        self.node.op().environment(&mut env);
        Self { node: self.node.inputs()[index].clone(), env, reader: Some(reader) }
    }

    pub fn input(&self) -> Self {
        self.child(0, self.lane())
    }

    pub fn inputs(&self) -> Vec<Self> {
        let lane = self.lane();
        (0..self.node.inputs().len()).map(|index| self.child(index, lane.clone())).collect()
    }

    pub fn lane(&self) -> Lane {
        let traits = self.node.traits();
        let python = if traits.python { Python::Always } else { Python::Never };
        let own = Lane { python, heavy: traits.heavy, ..Lane::default() };
        let usual = self.children().map(|child| child.lane()).fold(own, Lane::join);
        let mut lane = self.node.op().lane(self, usual);
        if self.env.pool.is_some() {
            (lane.bound, lane.pool) = (false, self.env.pool.clone());
        }
        lane
    }

    /// The pool for this stage's native work.
    pub fn pool(&self) -> Result<Pool> {
        Pool::or_default(self.env.pool.as_ref())
    }

    /// Threads of this stage's own, which end with the iterator.
    pub fn private_pool(&self, size: usize) -> Pool {
        self.env.run.private_pool(&self.node, size)
    }

    fn epoch(&self) -> u64 {
        if self.env.frozen { 0 } else { self.env.run.epoch(&self.node) }
    }

    pub fn seed(&self, seed: u64) -> Seed {
        let (salt, variation) = self.env.nested.unwrap_or_default();
        let base = hash::mix(hash::mix(seed, self.node.salt()), salt);
        let per_pass = self.node.traits().randomness != Randomness::Fixed;
        Seed {
            base: if per_pass { hash::mix(hash::mix(base, self.epoch()), variation) } else { base },
            per_pass,
        }
    }

    /// For draws per element, which also differ between shards, and between the steps of one pipeline.
    pub fn step_seed(&self, seed: u64) -> Result<Seed> {
        let own = self.node.traits().draws.map(|_| self.node.draw_origin());
        // Steps in sibling branches can agree in everything else.
        let mut twins: Vec<_> = self.env.scope.walk(&|node| !node.traits().freezes_input);
        twins.retain(|node| node.traits().draws.is_some() && Some(node.draw_origin()) == own);
        let earlier_twins: FxHashSet<_> =
            twins.iter().map(|node| node.id()).take_while(|id| *id != self.node.id()).collect();
        let parts = hash::of_bytes(earlier_twins.len() as u64, self.node.parts()?.concat().as_bytes());
        Ok(self.seed(seed).mixed(parts).mixed(self.node.draw_origin().2))
    }

    /// The length of an indexed node; `None` if it is endless.
    pub fn length(&self) -> Result<Option<u64>> {
        Ok(self.node.length(Effort::Look)?.finite())
    }

    /// Opens caches, and builds those that must have random access.
    pub fn prepare(&self) -> Result<()> {
        let prepared = self.node.op().prepare(self).and_then(|()| match self.node.traits().builds_input {
            true => self.children().try_for_each(|input| input.make_indexed()),
            false => Ok(()),
        });
        prepared.map_err(|error| error.in_stage(self.node.label()))
    }

    /// Builds what it takes to give a prepared node random access, if anything does.
    pub fn make_indexed(&self) -> Result<()> {
        if self.node.access() != Access::OnceBuilt || self.node.is_indexed() {
            return Ok(());
        }
        self.node.op().build(self)
    }

    /// The indexed form, which moves its work to the right threads if the reader is not on them.
    pub fn indexed(&self) -> Result<Arc<dyn Indexed>> {
        let (here, reader) = (self.indexed_here()?, self.reader.clone().unwrap_or_default());
        if !reader.bound && reader.pool.is_none() && self.reader.is_some() {
            return Ok(here);
        }
        let lane = self.lane();
        let elsewhere = lane.pool.is_some() && lane.pool != reader.pool;
        let moves = match self.env.inline {
            true => lane.pool.as_ref().is_some_and(Pool::is_by_user),
            false => elsewhere || (reader.bound && lane.heavy),
        };
        Ok(if moves && !lane.bound { Arc::new(Offload::new(here, lane.pool)) } else { here })
    }

    /// The indexed form, to be called on the threads of its lane.
    pub(super) fn indexed_here(&self) -> Result<Arc<dyn Indexed>> {
        let mut indexed = match self.node.traits().transparent {
            true => self.input().indexed()?,
            false => self.node.op().indexed(self).map_err(|error| error.in_stage(self.node.label()))?,
        };
        if let Some(check) = self.expectation() {
            indexed = Transform::indexed(indexed, check);
        }
        Ok(Arc::new(Metered { indexed, meter: self.env.run.meter(&self.node) }))
    }

    /// Holds rows to `element_spec=`, since dimensions may not be known until the rows are.
    fn expectation(&self) -> Option<impl Fn(Rows, &Keys) -> Result<Rows> + use<>> {
        let (expected, label) = (self.node.options().expected.clone()?, self.node.label().clone());
        Some(move |rows: Rows, keys: &Keys| {
            Ok(rows.held_to(&expected).blame(&label, |row| keys.positions[row]))
        })
    }

    /// Reads one pass, from `mark` on, in whichever form the node has.
    pub fn open(&self, pass: Pass, mark: &Mark) -> Result<Cursor> {
        if self.node.is_indexed() {
            let end = self.length()?.unwrap_or(Length::LIMIT);
            if mark.position > end {
                return Err(Restart::malformed());
            }
            let reader = Reader::new(self, self.indexed_here()?, pass, mark.position..end);
            return Ok(Cursor::new(Box::new(reader), mark.position, None));
        }
        let lane = self.lane();
        let wanted = self.reader.as_ref().is_none_or(|reader| {
            (reader.bound && lane.heavy)
                || (lane.pool != reader.pool && lane.pool.as_ref().is_some_and(Pool::is_by_user))
        });
        let ahead = (wanted || self.node.traits().ahead.is_some()) && !lane.bound && !self.env.inline;
        if !ahead && !self.is_root() {
            return self.open_here(pass, mark);
        }
        Ok(Cursor::new(Box::new(Ahead::new(self, lane, ahead, pass, mark)?), mark.position, None))
    }

    pub(super) fn open_here(&self, pass: Pass, mark: &Mark) -> Result<Cursor> {
        let meter = self.env.run.meter(&self.node);
        let mut cursor = if self.node.traits().transparent {
            self.input().open(pass, mark)?
        } else {
            let from = mark.restart.as_deref();
            let stream =
                self.node.op().stream(self, pass, from).map_err(|e| e.in_stage(self.node.label()))?;
            Cursor::new(stream, Restart::start(from), Some(meter))
        };
        let behind = mark.position.checked_sub(cursor.position()).ok_or_else(Restart::malformed)?;
        if cursor.skip(behind)? < behind {
            let error = error!(State, "it now ends before element {}, where it was left.", mark.position);
            return Err(error.at(self.node.label()));
        }
        Ok(match self.expectation() {
            Some(check) => Cursor::new(Transform::stream(cursor, pass, check), mark.position, None),
            None => cursor,
        })
    }

    /// Reads some rows of an indexed node's first pass, in the order given.
    pub fn open_listed(&self, rows: Arc<Vec<u64>>) -> Result<Cursor> {
        let count = rows.len() as u64;
        let listed = Reorder::over(self.indexed_here()?, move |mut keys: Keys| {
            keys.positions.iter_mut().for_each(|position| *position = rows[*position as usize]);
            keys
        });
        Ok(Cursor::new(Box::new(Reader::new(self, listed, Pass::default(), 0..count)), 0, None))
    }

    /// Opens the only input of a stream, where `from` left it.
    pub fn open_input(&self, pass: Pass, from: Option<&Restart>) -> Result<Cursor> {
        self.input().open(pass, &Restart::input(from, 0)?)
    }

    /// Opens the only input of a stream that has the same positions and marks as it.
    pub fn open_aligned_input(&self, pass: Pass, from: Option<&Restart>) -> Result<Cursor> {
        self.input()
            .open(pass, &Mark { position: Restart::start(from), restart: from.cloned().map(Arc::new) })
    }

    pub fn queue(&self, pass: Pass, mark: &Mark) -> Result<Queue> {
        Ok(Queue::new(self.open(pass, mark)?, self.lane().python != Python::Never))
    }

    /// Whether its rows go straight to the user.
    pub(super) fn is_root(&self) -> bool {
        self.reader.is_none()
    }

    /// How many of its elements a `prefetch` asks to have ready.
    pub(super) fn prefetched(&self) -> usize {
        let passed =
            std::iter::successors(Some(&self.node), |node| node.traits().transparent.then(|| node.input()));
        passed.filter_map(|node| node.traits().ahead).max().unwrap_or(0)
    }

    /// The schema that `node` learns from its first good element, which is made now if `effort` allows.
    pub fn learnt_schema(node: &Node, effort: Effort, learnt: &OnceLock<Schema>) -> Result<Option<Schema>> {
        const MOST_FAILURES: usize = 100;
        if effort == Effort::Known || learnt.get().is_some() {
            return Ok(learnt.get().cloned());
        }
        let mut site = Self::visiting(&node.with_inputs(node.inputs().to_vec())?);
        (site.env.inline, site.reader) = (true, Some(Lane::default()));
        site.prepare()?;
        let (mut cursor, mut failure) = (site.open(Pass::default(), &Mark::default())?, None);
        for _ in 0..MOST_FAILURES {
            let Some(rows) = cursor.next(1)? else { break };
            if learnt.get().is_some() {
                return Ok(learnt.get().cloned());
            }
            rows.check_alive()?;
            failure = failure.or(rows.faults().first().map(|(_, error)| error.clone()));
        }
        Err(failure.unwrap_or_else(|| {
            error!(Value, "there is no element to learn the types from. State them with element_spec=.")
        }))
    }
}

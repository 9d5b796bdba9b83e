//! `map`, `random_map` and `from_sequence`, with a function of the user's.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use super::{AUTOTUNE, Function};
use crate::Result;
use crate::data::{Collector, Key, Placement, Rows, Schema};
use crate::exec::{self, Pool, Ring};
use crate::order::{Keys, Pass, hash};
use crate::plan::{
    Dataset, EachRow, Effort, Env, Indexed, Lane, Length, Meter, Node, Op, Options, Overlapped, Randomness,
    Restart, Seed, Site, Stream, Traits, Transform,
};
use crate::process::{lock, wait};

/// A pool thread keeps a shorter job to itself: the other threads have jobs of their own.
const WORTH_SPREADING: Duration = Duration::from_millis(4);

#[derive(Clone, Default)]
pub struct MapOptions {
    pub num_parallel_calls: Option<i64>,
    pub field: Option<Key>,
    /// With a seed, the function also gets a random generator.
    pub seed: Option<u64>,
}

pub fn map(
    input: Dataset,
    function: Arc<dyn Function>,
    how: MapOptions,
    options: Options,
) -> Result<Dataset> {
    Map::dataset(vec![input], None, function, how, options)
}

/// `get_item` is called with each index below `length`.
pub fn from_sequence(
    length: u64,
    get_item: Arc<dyn Function>,
    how: MapOptions,
    options: Options,
) -> Result<Dataset> {
    Map::dataset(vec![], Some(length), get_item, how, options)
}

pub(super) fn thread_count(num_parallel_calls: Option<i64>) -> Result<Option<usize>> {
    match num_parallel_calls {
        None => Ok(None),
        Some(AUTOTUNE) => exec::usable_cores().map(Some),
        Some(count) => {
            let pool = Pool::new(count, "").map_err(|error| error!(Value, "num_parallel_calls: {error}"))?;
            Ok(Some(pool.size()))
        }
    }
}

struct Map {
    /// For `from_sequence`, which has no input: how many items there are.
    items: Option<u64>,
    function: Arc<dyn Function>,
    threads: Option<usize>,
    field: Option<Key>,
    seed: Option<u64>,
    /// Of what the function returns.
    result: Arc<OnceLock<Schema>>,
    declared: bool,
}

impl Map {
    fn dataset(
        inputs: Vec<Dataset>,
        items: Option<u64>,
        function: Arc<dyn Function>,
        how: MapOptions,
        mut options: Options,
    ) -> Result<Dataset> {
        // With a field, element_spec= may describe the whole element or just the function's result.
        let declared = match (&how.field, &options.expected) {
            (Some(field), Some(whole)) if whole.nest.field(field).is_ok() => Some(whole.field(field)?),
            _ => options.expected.take(),
        };
        let map = Self {
            items,
            function,
            threads: thread_count(how.num_parallel_calls)?,
            field: how.field,
            seed: how.seed,
            declared: declared.is_some(),
            result: Arc::new(declared.map_or_else(OnceLock::new, OnceLock::from)),
        };
        Node::new(map, inputs, options)
    }

    /// The threads that the function runs on, if it does not run where it is called.
    fn pool(&self, site: &Site) -> Option<Pool> {
        site.env.pool.clone().or_else(|| Some(site.private_pool(self.threads?))).filter(|_| !site.env.inline)
    }

    fn caller(&self, site: &Site) -> Result<Arc<Caller>> {
        let pool = self.pool(site);
        let limit = self.threads.filter(|threads| pool.as_ref().is_some_and(|pool| pool.size() > *threads));
        let meter = site.env.run.meter(&site.node);
        meter.set_workers(limit.or(pool.as_ref().map(Pool::size)).unwrap_or(1));
        Ok(Arc::new(Caller {
            function: self.function.clone(),
            field: self.field.clone(),
            seed: self.seed.map(|seed| site.step_seed(seed)).transpose()?,
            result: self.result.clone(),
            placement: site.env.placement,
            label: site.node.label().clone(),
            meter,
            row_nanos: AtomicU64::new(u64::MAX),
            turnstile: limit.map(|limit| (Mutex::new(limit), Condvar::new())),
            pool,
        }))
    }
}

impl Op for Map {
    fn kind(&self) -> &'static str {
        match (self.items, self.seed) {
            (Some(_), _) => "from_sequence",
            (_, Some(_)) => "random_map",
            _ => "map",
        }
    }

    fn traits(&self) -> Traits {
        Traits {
            python: true,
            per_element: true,
            heavy: self.threads.is_some(),
            keeps_steps: true,
            divisible: true,
            draws: self.seed,
            randomness: if self.seed.is_some() { Randomness::PerPass } else { Randomness::None },
            ..Traits::default()
        }
    }

    fn arguments(&self) -> String {
        let items = self.items.map(|items| format!("{items} items"));
        let field = items.into_iter().chain(self.field.iter().map(|field| format!("field={field}")));
        field.chain(self.seed.map(|seed| format!("seed={seed}"))).collect::<Vec<_>>().join(", ")
    }

    fn remarks(&self, _node: &Node) -> String {
        let threads = self.threads.map(|threads| format!(" on {threads} threads")).unwrap_or_default();
        format!("calls {}{threads}", self.function.name())
    }

    fn contents(&self, cache_directory: &Path) -> Result<String> {
        let declared = self.result.get().filter(|_| self.declared).map(ToString::to_string);
        Ok(self.function.fingerprint(cache_directory)? + &declared.unwrap_or_default())
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        self.items.map_or_else(|| node.input().length(effort), |items| Ok(Length::Finite(items)))
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let Some(field) = &self.field else { return Site::learnt_schema(node, effort, &self.result) };
        let checked = |input: Schema| input.field(field).map(|_| input);
        node.input().schema(Effort::Known)?.map(checked).transpose()?;
        let Some(result) = Site::learnt_schema(node, effort, &self.result)? else { return Ok(None) };
        node.input().schema(effort)?.map(|input| input.with_field(field, result)).transpose()
    }

    fn environment(&self, env: &mut Env) {
        env.placement = Placement::Apart;
    }

    fn lane(&self, site: &Site, inputs: Lane) -> Lane {
        match self.pool(site) {
            Some(pool) => Lane { pool: Some(pool), ..inputs },
            None => Lane { bound: true, ..inputs },
        }
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let caller = self.caller(site)?;
        let change = move |rows, keys: &Keys| caller.spread(rows, keys);
        match self.items {
            Some(_) => Ok(Transform::indexed(Arc::new(Indices), change)),
            None => Transform::rationed(&site.input(), change),
        }
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (caller, input) = (self.caller(site)?, site.open_aligned_input(pass, from)?);
        let (pool, position) = (caller.pool.clone(), input.position());
        let change = move |rows, keys: &Keys| caller.call(rows, keys);
        let Some(pool) = pool else { return Ok(Transform::stream(input, pass, change)) };
        let planner = EachRow { input, pass, change: Arc::new(change) };
        Ok(Overlapped::calling(site, planner, position, &pool, self.result.get().is_none()))
    }
}

struct Indices;

impl Indexed for Indices {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        Rows::of_int64(keys.positions.iter().map(|&position| position as i64))
    }
}

struct Caller {
    function: Arc<dyn Function>,
    field: Option<Key>,
    seed: Option<Seed>,
    result: Arc<OnceLock<Schema>>,
    placement: Placement,
    label: Arc<str>,
    meter: Arc<Meter>,
    /// How long the latest calls took, each, in nanoseconds.
    row_nanos: AtomicU64,
    pool: Option<Pool>,
    /// How many more calls may start, where `num_parallel_calls` allows fewer than the pool has threads.
    turnstile: Option<(Mutex<usize>, Condvar)>,
}

impl Caller {
    /// Maps the rows on this thread.
    fn call(&self, rows: Rows, keys: &Keys) -> Result<Rows> {
        let seeds = self.seed.map(|seed| {
            let all: Vec<_> =
                keys.iter().map(|(pass, position)| hash::mix(seed.of(pass), position)).collect();
            rows.good_rows().map(|row| all[row]).collect::<Vec<_>>()
        });
        let (good, faults) = rows.split_faults();
        let apply = |rows: Rows| {
            let mut out = Collector::new(&self.result, rows.len(), self.placement);
            let count = rows.len() as u64;
            self.in_turn(|| {
                let map = || self.function.map(rows, seeds.as_deref(), &mut out);
                let (mapped, time) =
                    exec::timed(|| if self.pool.is_some() { self.meter.measure_cpu(map) } else { map() });
                self.row_nanos.store(time.as_nanos() as u64 / count, Relaxed);
                mapped
            })?;
            Ok(out.finish())
        };
        let mapped = match &self.field {
            _ if good.is_empty() => good,
            Some(field) => good.change_field(field, apply)?,
            None => apply(good)?,
        };
        Ok(mapped.with_faults(faults).blame(&self.label, |row| keys.positions[row]))
    }

    fn in_turn(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some((free, freed)) = &self.turnstile else { return work() };
        let mut guard = lock(free);
        while *guard == 0 {
            exec::cancelled()?;
            guard = exec::waiting(|| wait(freed, guard, exec::TICK));
        }
        *guard -= 1;
        drop(guard);
        let result = crate::error::catching(work);
        *lock(free) += 1;
        freed.notify_one();
        result
    }

    fn job(self: &Arc<Self>, rows: Rows, keys: Keys) -> impl FnOnce() -> Result<Rows> + use<> {
        let caller = self.clone();
        move || caller.meter.measure(|| caller.call(rows, &keys))
    }

    /// Maps the rows on the pool, if there is one.
    fn spread(self: &Arc<Self>, rows: Rows, keys: &Keys) -> Result<Rows> {
        let brief = Duration::from_nanos(self.row_nanos.load(Relaxed).saturating_mul(rows.len() as u64))
            < WORTH_SPREADING;
        let alone = |pool: &&Pool| {
            pool.is_current() && (pool.size() == 1 || rows.len() == 1 || brief && self.result.get().is_some())
        };
        let Some(pool) = self.pool.as_ref().filter(|pool| !alone(pool)) else { return self.call(rows, keys) };
        let job = |part: std::ops::Range<usize>| self.job(rows.slice(part.clone()), keys.slice(part));
        let mut parts = Vec::new();
        // The schema comes from the first result, so no other may race it.
        while self.result.get().is_none() && parts.len() < rows.len() {
            parts.extend(Ring::run_all(pool, [job(parts.len()..parts.len() + 1)])?);
        }
        let step = (rows.len() - parts.len()).div_ceil(2 * pool.size()).max(1);
        let starts = (parts.len()..rows.len()).step_by(step);
        parts.extend(Ring::run_all(pool, starts.map(|start| job(start..rows.len().min(start + step))))?);
        Rows::concat(parts)
    }
}

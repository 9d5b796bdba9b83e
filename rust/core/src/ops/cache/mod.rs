//! `cache` and `load`.

mod build;
mod indexed;
mod load;
mod streamed;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use build::build_cache;
pub use load::load;

use crate::cache::{Entry, Identity, Order, Store, admin};
use crate::data::{Placement, Schema};
use crate::order::Pass;
use crate::plan::{
    Access, Dataset, Effort, Env, Indexed, Lane, Length, Node, Op, Options, Python, Restart, Site, Stream,
    Traits,
};
use crate::process::{PerProcess, lock};
use crate::{Error, Result};

/// In memory, unless there is a `directory`.
pub fn cache(
    input: Dataset,
    directory: Option<PathBuf>,
    key: Option<String>,
    options: Options,
) -> Result<Dataset> {
    if key.as_deref() == Some("") {
        fail!(Value, "a cache's key cannot be empty.");
    }
    // The program may change its working directory later.
    let absolute =
        |path: PathBuf| std::path::absolute(&path).map_err(|cause| Error::io("find", &path, &cause));
    let directory = directory.map(absolute).transpose()?;
    if let Some(directory) = &directory {
        if directory.exists() && !directory.is_dir() {
            fail!(
                Value,
                "{} is a file, but a cache needs a directory. Choose another path.",
                directory.display()
            );
        }
        let twin = |node: &&Node| {
            node.op_as::<Cache>().is_some_and(|Cache(other)| {
                key.is_some() && other.key == key && other.directory.as_ref() == Some(directory)
            })
        };
        if let Some(twin) = input.all().into_iter().find(twin) {
            fail!(
                Value,
                "{} has the same directory and key, so both would be one entry. Give each its own key.",
                twin.label()
            );
        }
        for node in input.walk(&|node| !node.op().vouches()).into_iter().filter(|_| key.is_none()) {
            node.op().check_contents(directory).map_err(|error| error.in_stage(node.label()))?;
        }
    }
    Node::new(Cache(Keeper::new(directory, key, options.expected.clone())), vec![input], options)
}

/// Writes the dataset for `load`. An earlier save is replaced only once this one is complete.
pub fn save(input: Dataset, directory: &Path) -> Result<()> {
    let key = admin::key_for_saving();
    let saved = cache(
        input,
        Some(directory.into()),
        Some(key.clone()),
        Options { name: Some("save".into()), expected: None },
    )?;
    build_cache(&saved)
        .inspect_err(|_| _ = admin::find(directory, Some(&key)).and_then(|entry| admin::remove(&entry)))?;
    admin::remove_earlier_saves(directory)
}

struct Cache(Arc<Keeper>);

/// Finds a cache's entry on first use, and holds its store.
struct Keeper {
    directory: Option<PathBuf>,
    key: Option<String>,
    /// The caller's `element_spec=`.
    expected: Option<Schema>,

    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    store: Mutex<Option<Arc<Store>>>,
    /// With the time from which it is worth checking again for a single row.
    identity: Mutex<Option<(Identity, Instant)>>,
    computing: indexed::Computing,
}

fn order(node: &Node) -> Order {
    if node.input().access() == Access::Random { Order::Any } else { Order::Streamed }
}

impl Keeper {
    fn new(directory: Option<PathBuf>, key: Option<String>, expected: Option<Schema>) -> Arc<Self> {
        Arc::new(Self { directory, key, expected, state: PerProcess::new() })
    }

    /// A forked child keeps what is in memory, and opens what is on disk for itself.
    fn state(&self) -> &State {
        self.state.get(|parent| {
            let inherited = parent
                .filter(|_| self.directory.is_none())
                .and_then(|parent| parent.store.try_lock().ok()?.as_ref()?.branch());
            let identity = parent.and_then(|parent| parent.identity.try_lock().ok()?.clone());
            State {
                store: Mutex::new(inherited.map(Arc::new)),
                identity: Mutex::new(identity),
                ..State::default()
            }
        })
    }

    fn opened(&self) -> Option<Arc<Store>> {
        lock(&self.state().store).clone().filter(|store| !store.is_broken())
    }

    /// Makes `store` the current one, unless that is finished.
    fn install(&self, store: &Arc<Store>) {
        let mut current = lock(&self.state().store);
        if current.as_ref().is_none_or(|current| current.finished().is_none()) {
            *current = Some(store.clone());
        }
    }

    fn store(&self, node: &Node) -> Result<Arc<Store>> {
        if let Some(store) = self.opened() {
            return Ok(store);
        }
        let store = Arc::new(self.open(node)?);
        let mut current = lock(&self.state().store);
        current.take_if(|current| current.is_broken());
        Ok(current.get_or_insert(store).clone())
    }

    fn identity(&self, input: &Node, directory: &Path) -> Result<Identity> {
        let known = lock(&self.state().identity).clone();
        known.map_or_else(|| self.identify(input, directory), |(identity, _)| Ok(identity))
    }

    fn identify(&self, input: &Node, directory: &Path) -> Result<Identity> {
        let start = Instant::now();
        let stages = if self.key.is_some() { input.outline() } else { input.digests(directory)? };
        let identity = Identity { key: self.key.clone(), parts: input.parts()?, stages };
        let (name, cost) = (identity.entry_name(), start.elapsed());
        let due = if cost > Duration::from_millis(2) { Instant::now() + 10 * cost } else { start };
        let previous = lock(&self.state().identity).replace((identity.clone(), due));
        if previous.is_none_or(|(previous, _)| previous.entry_name() != name) {
            let outdated = lock(&self.state().store).take();
            drop(outdated);
            let entry = Entry::at(&directory.join(name));
            (!entry.directory.exists()).then(|| entry.explain_novelty(&identity)).transpose()?;
        }
        Ok(identity)
    }

    /// A value that a function refers to may have changed since the last pass. The rows that it computes
    /// from now on must not join those of the old fingerprint.
    fn identify_again(&self, site: &Site) -> Result<()> {
        let input = site.node.input();
        let due = lock(&self.state().identity)
            .as_ref()
            .is_some_and(|(_, due)| !site.env.inline || *due <= Instant::now());
        match &self.directory {
            Some(directory) if due && self.key.is_none() && self.finished().is_none() => {
                self.identify(input, directory).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn open(&self, node: &Node) -> Result<Store> {
        let Some(directory) = &self.directory else { return Ok(Store::in_memory(order(node))) };
        let (input, identity) = (node.input(), self.identity(node.input(), directory)?);
        let store =
            Store::open(Entry::at(&directory.join(identity.entry_name())), Some(identity), order(node))?;
        // A key vouches for the values, but the types are worth one call. If that fails, the cache is all
        // the more needed.
        let effort =
            if self.key.is_some() && store.schema().is_some() { Effort::Look } else { Effort::Known };
        let schema =
            input.schema(effort).or_else(|error| if error.is_in_order() { Ok(None) } else { Err(error) })?;
        schema.iter().chain(&self.expected).try_for_each(|schema| store.expect_schema(schema))?;
        if let (Length::Finite(length), true) =
            (input.length(Effort::Known)?, order(node) == Order::Any || store.finished().is_some())
        {
            store.expect_length(length)?;
        }
        Ok(store)
    }

    fn finished(&self) -> Option<u64> {
        self.opened()?.finished()
    }
}

impl Op for Cache {
    fn kind(&self) -> &'static str {
        "cache"
    }

    fn traits(&self) -> Traits {
        Traits {
            freezes_input: true,
            keeps_steps: true,
            heavy: self.0.directory.is_some(),
            ..Traits::default()
        }
    }

    fn remarks(&self, _node: &Node) -> String {
        let place =
            self.0.directory.as_ref().map_or("memory".into(), |directory| directory.display().to_string());
        let key = self.0.key.as_ref().map(|key| format!(" as {key:?}")).unwrap_or_default();
        format!("in {place}{key}{}", if self.0.finished().is_some() { ", finished" } else { "" })
    }

    fn vouches(&self) -> bool {
        self.0.key.is_some() && self.0.directory.is_some()
    }

    /// A key means something only within its directory.
    fn contents(&self, cache_directory: &Path) -> Result<String> {
        let Some(directory) = self.0.directory.as_deref().filter(|_| self.vouches()) else {
            return Ok(String::new());
        };
        Ok(format!(
            "{:?} {:?}",
            self.0.key,
            Some(directory).filter(|directory| *directory != cache_directory)
        ))
    }

    fn access(&self, node: &Node, input: Access) -> Result<Access> {
        let endless = node.input().length(Effort::Known)? == Length::Infinite;
        Ok(if input == Access::Random {
            input
        } else if endless {
            Access::Sequential
        } else {
            Access::OnceBuilt
        })
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        let store = if effort == Effort::Look { Some(self.0.store(node)?) } else { self.0.opened() };
        store
            .and_then(|store| store.finished())
            .map_or_else(|| node.input().length(effort), |rows| Ok(Length::Finite(rows)))
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        if let Some(known) = node.input().schema(Effort::Known)? {
            return Ok(Some(known));
        }
        let store = if effort == Effort::Look { Some(self.0.store(node)?) } else { self.0.opened() };
        store
            .and_then(|store| store.schema().cloned())
            .map_or_else(|| node.input().schema(effort), |schema| Ok(Some(schema)))
    }

    fn is_built(&self, _node: &Node) -> bool {
        self.0.finished().is_some()
    }

    fn build(&self, site: &Site) -> Result<()> {
        build::build(&self.0, site)
    }

    fn prepare(&self, site: &Site) -> Result<()> {
        if let Some(store) = self.0.opened().filter(|_| !site.env.inline) {
            store.notice_removal();
        }
        self.0.identify_again(site)?;
        let store = self.0.store(&site.node)?;
        if store.finished().is_some() {
            return Ok(());
        }
        site.children().try_for_each(|input| input.prepare())?;
        if order(&site.node) == Order::Any {
            site.node
                .input()
                .length(Effort::Look)?
                .finite()
                .map_or(Ok(()), |length| store.expect_length(length))?;
            store.refresh_if_due()?;
            // An entry with every row is fit to read even where it cannot be marked as finished.
            let _ = store.finish_if_complete(site.node.input().schema(Effort::Known)?);
        } else if self.0.directory.is_some() {
            // A store that is being filled stays with its own rows, so another is opened to look.
            let fresh = Arc::new(self.0.open(&site.node)?);
            fresh.finished().inspect(|_| self.0.install(&fresh));
        }
        Ok(())
    }

    fn renewed(&self) -> Option<Arc<dyn Op>> {
        Some(Arc::new(Self(Keeper::new(
            self.0.directory.clone(),
            self.0.key.clone(),
            self.0.expected.clone(),
        ))))
    }

    fn environment(&self, env: &mut Env) {
        (env.placement, env.checks_replay) = (Placement::Packed, true);
    }

    fn lane(&self, site: &Site, inputs: Lane) -> Lane {
        match self.0.finished() {
            Some(_) => Lane { heavy: site.node.traits().heavy, ..Lane::default() },
            None if order(&site.node) == Order::Any => {
                Lane { python: inputs.python.min(Python::OnMiss), ..inputs }
            }
            None => inputs,
        }
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        indexed::open(&self.0, site)
    }

    fn stream(&self, site: &Site, _pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(streamed::Filling::open(&self.0, site, from)?))
    }
}

//! Looking after a cache directory: listing, checking and pruning its entries.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;

use super::name::{self, Content, INDEX, MANIFEST, SegmentName};
use super::segment::Segment;
use super::{Entry, Identity, Order, Store, files};
use crate::{Error, Kind, Result};

#[derive(Serialize)]
pub struct Summary {
    pub name: String,
    pub key: Option<String>,
    pub stages: Vec<String>,
    pub elements: Option<String>,
    pub rows: u64,
    /// Absent for a stream that has not been read to its end.
    pub total_rows: Option<u64>,
    pub finished: bool,
    pub bytes: u64,
    /// In seconds since 1970.
    pub last_use: f64,
    pub problem: Option<String>,
}

#[derive(Serialize)]
pub struct Verdict {
    pub name: String,
    pub problems: Vec<String>,
    pub repaired: bool,
}

#[derive(Serialize)]
pub struct Removal {
    /// Relative to the cache directory.
    pub path: String,
    pub bytes: u64,
    pub reason: &'static str,
}

pub fn to_json(report: &impl Serialize) -> String {
    serde_json::to_string(report).expect("it is plain data")
}

fn entries(directory: &Path) -> Result<Vec<Entry>> {
    fs::read_dir(directory).map_err(|cause| Error::io("read the directory", directory, &cause))?;
    Entry::all_in(directory)
}

fn size(entry: &Entry, names: &[String]) -> u64 {
    names
        .iter()
        .filter_map(|name| entry.directory.join(name).symlink_metadata().ok())
        .map(|file| file.len())
        .sum()
}

fn summarise(entry: &Entry) -> Result<Summary> {
    let manifest = entry.manifest().ok().flatten();
    let order = if manifest.as_ref().is_some_and(|manifest| manifest.rows.is_some()) {
        Order::Any
    } else {
        Order::Streamed
    };
    let store = Store::peek(entry.clone(), None, order);
    let identity = manifest.as_ref().map(|manifest| &manifest.identity);
    Ok(Summary {
        name: entry.name(),
        key: identity.and_then(|identity| identity.key.clone()),
        stages: identity
            .iter()
            .flat_map(|identity| &identity.stages)
            .map(|stage| stage.stage.clone())
            .collect(),
        elements: manifest.as_ref().and_then(|manifest| Some(manifest.schema.as_ref()?.to_string())),
        rows: store.as_ref().map_or(0, Store::count),
        total_rows: store.as_ref().ok().and_then(Store::length),
        finished: store.as_ref().is_ok_and(|store| store.length() == Some(store.count())),
        bytes: size(entry, &entry.files().unwrap_or_default()),
        last_use: entry
            .last_use()
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
            .unwrap_or_default()
            .as_secs_f64(),
        problem: store.err().map(|error| error.to_string()),
    })
}

pub fn list(directory: &Path) -> Result<Vec<Summary>> {
    entries(directory)?.iter().map(summarise).collect()
}

/// The keys of the entries that `save` writes begin with this.
const SAVED: &str = "saved-by-feedline-";

pub fn key_for_saving() -> String {
    format!("{SAVED}{:08x}", name::unique() as u32)
}

fn is_saved(entry: &Entry) -> bool {
    entry.name().starts_with(&format!("key-{SAVED}"))
}

/// The saves that were completed, the latest last.
fn finished_saves(all: &[Entry]) -> Vec<&Entry> {
    let finished_at =
        |entry: &Entry| entry.directory.join(INDEX).metadata().and_then(|index| index.modified()).ok();
    let mut saves: Vec<_> =
        all.iter().filter(|entry| is_saved(entry) && finished_at(entry).is_some()).collect();
    saves.sort_by_cached_key(|entry| finished_at(entry));
    saves
}

pub fn remove_earlier_saves(directory: &Path) -> Result<()> {
    finished_saves(&entries(directory)?).into_iter().rev().skip(1).try_for_each(remove)
}

/// The entry that `key` names, as its key or its name; without one, the latest save or the only entry.
pub fn find(directory: &Path, key: Option<&str>) -> Result<Entry> {
    let all = entries(directory)?;
    if let (None, Some(latest)) = (key, finished_saves(&all).pop()) {
        return Ok(latest.clone());
    }
    // An entry whose manifest cannot be read is matched by its name, and says what is wrong when it is opened.
    let has_key = |entry: &Entry, key: &str| match entry.manifest() {
        Ok(Some(manifest)) => manifest.identity.key.as_deref() == Some(key),
        _ => entry.name() == Identity { key: Some(key.into()), parts: vec![], stages: vec![] }.entry_name(),
    };
    let matches = |entry: &&Entry| key.is_none_or(|key| entry.name() == key || has_key(entry, key));
    let names = |entries: &[&Entry]| entries.iter().map(|entry| entry.name()).collect::<Vec<_>>().join(", ");
    match all.iter().filter(matches).collect::<Vec<_>>()[..] {
        [entry] => Ok(entry.clone()),
        [] => {
            let wanted = key.map(|key| format!(" with the key or name {key:?}")).unwrap_or_default();
            let others = if all.is_empty() {
                String::new()
            } else {
                format!(" It has: {}.", names(&all.iter().collect::<Vec<_>>()))
            };
            let message = format!("there is no cache entry{wanted} in {}.{others}", directory.display());
            Err(Error::new(Kind::Io { code: Some(libc::ENOENT) }, message))
        }
        ref several => fail!(
            Value,
            "{} has several such entries. Pass one of these names as key=: {}.",
            directory.display(),
            names(several)
        ),
    }
}

/// Reads every byte. A repair deletes what is damaged, so that the next run computes only that.
pub fn verify(directory: &Path, repair: bool) -> Result<Vec<Verdict>> {
    let check = |entry: &Entry| {
        let (problems, mut doomed) = inspect(entry)?;
        // What merely cannot be read here and now is not ours to delete.
        let repaired = repair && !problems.is_empty() && !problems.iter().any(Error::is_fatal);
        if repaired {
            doomed.extend(
                entry
                    .segments()?
                    .iter()
                    .filter(|name| name.content == Content::Table)
                    .map(ToString::to_string),
            );
            [INDEX.to_string()]
                .iter()
                .chain(&doomed)
                .try_for_each(|name| files::remove(&entry.directory.join(name)))?;
        }
        Ok(Verdict {
            name: entry.name(),
            problems: problems.iter().map(ToString::to_string).collect(),
            repaired,
        })
    };
    entries(directory)?.iter().map(check).collect()
}

/// What is wrong with an entry, and which files are to blame, besides the index.
fn inspect(entry: &Entry) -> Result<(Vec<Error>, Vec<String>)> {
    let (index, mut problems, mut doomed) = (entry.index(), Vec::new(), Vec::new());
    let mut names = match entry.segments() {
        Ok(names) => names,
        Err(error) => return Ok((vec![error], doomed)),
    };
    // Without a manifest, the next run writes it again, and then finds out whether the segments are its own.
    let id = match entry.manifest() {
        Ok(None) if !matches!(index, Ok(None)) => {
            Err(files::unreadable(&entry.directory.join(MANIFEST), &std::io::ErrorKind::NotFound.into()))
        }
        manifest => manifest.map(|manifest| manifest.map(|manifest| manifest.id)),
    };
    let id = id.unwrap_or_else(|error| {
        problems.push(error);
        doomed.push(MANIFEST.into());
        None
    });
    match index.and_then(|index| {
        index.map(|index| entry.shelf(&index, id.unwrap_or(index.id)).map(|_| index)).transpose()
    }) {
        Ok(Some(index)) => names
            .extend(index.segments.iter().chain(&index.table).filter_map(|name| SegmentName::parse(name))),
        Ok(None) => {}
        Err(error) => problems.push(error),
    }
    names.sort_unstable();
    names.dedup();
    for name in names {
        match Segment::new(entry.directory.clone(), name, id).mapped().and_then(|mapped| mapped.check_all()) {
            Ok(()) => {}
            Err(error) if !error.is_in_order() => return Err(error),
            Err(error) => {
                problems.push(error);
                doomed.push(name.to_string());
            }
        }
    }
    Ok((problems, doomed))
}

/// Deletes our own files, the index first and the manifest last, and the folder if that empties it.
pub(crate) fn remove(entry: &Entry) -> Result<()> {
    let mut names = entry.files()?;
    names.sort_by_key(|name| (name != INDEX, name == MANIFEST));
    names.iter().try_for_each(|name| files::remove(&entry.directory.join(name)))?;
    let _ = fs::remove_dir(&entry.directory);
    Ok(())
}

/// Removes abandoned files; entries unused for `max_age`; and then the least recently used, down to `max_bytes`.
pub fn prune(
    directory: &Path,
    max_age: Option<Duration>,
    max_bytes: Option<u64>,
    dry_run: bool,
) -> Result<Vec<Removal>> {
    // An entry that is a link to somewhere else is outside this directory.
    let entries = entries(directory)?.into_iter().filter(|entry| !entry.directory.is_symlink());
    let mut entries: Vec<_> = entries.map(|entry| (entry.last_use().unwrap_or(UNIX_EPOCH), entry)).collect();
    entries.sort_by_key(|(used, _)| std::cmp::Reverse(*used));
    let (mut removals, mut kept_bytes) = (Vec::new(), 0);
    for (used, entry) in &entries {
        let names = entry.files()?;
        let leftovers = entry.leftovers().unwrap_or_default();
        let is_abandoned = |name: &&String| {
            name::is_abandoned(&entry.directory, name)
                || (*name == name::CLAIMS && names.iter().any(|name| name == INDEX))
                || (leftovers.contains(name) && name::is_old(&entry.directory.join(name)))
        };
        let abandoned: Vec<_> = names.iter().filter(is_abandoned).cloned().collect();
        let (bytes, age) = (size(entry, &names), SystemTime::now().duration_since(*used).unwrap_or_default());
        let too_old = max_age.is_some_and(|max_age| age >= max_age);
        kept_bytes += if too_old { 0 } else { bytes - size(entry, &abandoned).min(bytes) };
        if too_old || max_bytes.is_some_and(|max_bytes| kept_bytes > max_bytes) {
            removals.push(Removal {
                path: entry.name(),
                bytes,
                reason: if too_old { "not used lately" } else { "over the size limit" },
            });
            (!dry_run).then(|| remove(entry)).transpose()?;
            continue;
        }
        for name in abandoned {
            let bytes = size(entry, std::slice::from_ref(&name));
            (!dry_run).then(|| files::remove(&entry.directory.join(&name))).transpose()?;
            removals.push(Removal { path: format!("{}/{name}", entry.name()), bytes, reason: "abandoned" });
        }
    }
    Ok(removals)
}

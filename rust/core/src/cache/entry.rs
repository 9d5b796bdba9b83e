//! An entry's directory: its manifest, which says what it holds, and its index, which says that it is finished.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::files::{self, damaged};
use super::growing::Checksummed;
use super::locator::location;
use super::name::{self, CLAIMS, Content, INDEX, MANIFEST, SegmentName};
use super::segment::{Segment, Trailer};
use super::shelf::{Part, Shelf};
use crate::data::Schema;
use crate::host::{self, Level};
use crate::order::hash;
use crate::plan::StageDigest;
use crate::{Error, Result};

/// What makes an entry the right one for a pipeline.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub key: Option<String>,
    /// The shards, splits and ranks upstream.
    pub parts: Vec<String>,
    /// With a key, their digests are empty.
    pub stages: Vec<StageDigest>,
}

impl Identity {
    pub fn entry_name(&self) -> String {
        let Some(key) = &self.key else { return format!("fp-{}", StageDigest::combine(&self.stages)) };
        let words = std::iter::once(key).chain(&self.parts).map(String::as_str).collect::<Vec<_>>().join("-");
        let readable: String = words
            .chars()
            .take(80)
            .map(|c| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' })
            .collect();
        // The hash keeps apart keys that differ only in case, or in what was left out above.
        let exact = serde_json::to_vec(&(key, &self.parts)).expect("it is plain data");
        format!("key-{readable}-{:016x}", hash::of_bytes(0, &exact))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// In every segment's trailer. Equal pipelines get equal ones, so a lost manifest can be written again.
    pub id: u64,
    #[serde(flatten)]
    pub identity: Identity,
    /// Absent if there are no rows to learn it from.
    pub schema: Option<Schema>,
    /// Absent over a stream.
    pub rows: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Index {
    pub id: u64,
    pub rows: u64,
    pub segments: Vec<String>,
    pub table: Option<String>,
}

#[derive(Clone)]
pub struct Entry {
    pub directory: Arc<Path>,
}

impl Entry {
    pub fn at(directory: &Path) -> Self {
        Self { directory: directory.into() }
    }

    pub fn name(&self) -> String {
        self.directory.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// The entries in a cache directory. A folder counts only if both its name and a file in it are ours.
    pub fn all_in(directory: &Path) -> Result<Vec<Self>> {
        let ends_in_hash = |name: &str, digits| {
            name.rsplit('-')
                .next()
                .is_some_and(|last| last.len() == digits && last.bytes().all(|c| c.is_ascii_hexdigit()))
        };
        let mut names = files::list(directory)?;
        names.retain(|name| {
            (name.starts_with("fp-") && ends_in_hash(name, 32))
                || (name.starts_with("key-") && ends_in_hash(name, 16))
        });
        names.sort();
        let entries = names.iter().map(|name| Self::at(&directory.join(name)));
        Ok(entries
            .filter(|entry| {
                entry.directory.join(MANIFEST).exists()
                    || (entry.directory.is_dir() && !entry.files().is_ok_and(|files| files.is_empty()))
            })
            .collect())
    }

    /// The names of our own files in it.
    pub(super) fn files(&self) -> Result<Vec<String>> {
        Ok(files::list(&self.directory)?.into_iter().filter(|name| name::is_ours(name)).collect())
    }

    pub(super) fn segments(&self) -> Result<Vec<SegmentName>> {
        let mut names: Vec<_> =
            files::list(&self.directory)?.iter().filter_map(|name| SegmentName::parse(name)).collect();
        names.sort_unstable();
        Ok(names)
    }

    pub(super) fn manifest(&self) -> Result<Option<Manifest>> {
        let path = self.directory.join(MANIFEST);
        let manifest = files::read_json::<Manifest>(&path)?;
        let sound =
            |schema: &Schema| schema.nest.is_well_formed() && schema.nest.leaf_count() == schema.leaves.len();
        if !manifest.iter().flat_map(|manifest| &manifest.schema).all(sound) {
            return Err(damaged(&path, "its description of the elements is inconsistent"));
        }
        Ok(manifest)
    }

    pub(super) fn index(&self) -> Result<Option<Index>> {
        files::read_json(&self.directory.join(INDEX))
    }

    pub fn create_directory(&self) -> Result<()> {
        fs::create_dir_all(&self.directory)
            .map_err(|cause| Error::io("create the directory", &self.directory, &cause))
    }

    /// Writes the manifest unless there is one, and returns the one that is there.
    pub(super) fn create(
        &self,
        identity: &Identity,
        schema: Option<Schema>,
        rows: Option<u64>,
    ) -> Result<Manifest> {
        self.create_directory()?;
        let path = self.directory.join(MANIFEST);
        if !path.exists() {
            let facts =
                serde_json::to_vec(&(identity.entry_name(), &schema, rows)).expect("it is plain data");
            // 53 bits survive any JSON reader.
            let manifest =
                Manifest { id: hash::of_bytes(0, &facts) >> 11, identity: identity.clone(), schema, rows };
            files::create_json(&path, &manifest)?;
        }
        self.manifest()?.ok_or_else(|| files::unreadable(&path, &std::io::ErrorKind::NotFound.into()))
    }

    /// Logs why the most similar entry beside this new one is not used.
    pub fn explain_novelty(&self, identity: &Identity) -> Result<()> {
        const MOST_COMPARED: usize = 200;
        let others =
            self.directory.parent().and_then(|directory| Self::all_in(directory).ok()).unwrap_or_default();
        let compare = |other: &Self| {
            let theirs = other.manifest().ok()??.identity;
            let same =
                theirs.stages.iter().zip(&identity.stages).take_while(|(a, b)| a.digest == b.digest).count();
            let comparable =
                theirs.key.is_none() && theirs.parts == identity.parts && other.directory != self.directory;
            comparable.then(|| (same, other.last_use(), other.name(), theirs.stages.get(same).cloned()))
        };
        let closest = others
            .iter()
            .take(MOST_COMPARED)
            .filter_map(compare)
            .max_by_key(|(same, used, ..)| (*same, *used));
        let Some((same, _, other, theirs)) = closest.filter(|_| identity.key.is_none()) else {
            return Ok(());
        };
        let difference = match (identity.stages.get(same), theirs) {
            (Some(ours), Some(theirs)) if ours.stage == theirs.stage => {
                format!("the code or data of {} has changed", ours.stage)
            }
            (Some(ours), Some(theirs)) => format!("{} is now {}", theirs.stage, ours.stage),
            (Some(ours), None) => format!("{} is new", ours.stage),
            (None, _) => "the pipeline now ends before it".into(),
        };
        let path = self.directory.display();
        host::log(
            Level::Warning,
            &format!("cache: starting {path}, because {other} differs at stage {}: {difference}", same + 1),
        )
    }

    /// Opening an entry touches its manifest, and writing to it adds segments.
    pub(super) fn last_use(&self) -> Option<SystemTime> {
        let finished = self.directory.join(INDEX).exists();
        let names = if finished { vec![MANIFEST.into(), INDEX.into()] } else { self.files().ok()? };
        names.iter().filter_map(|name| self.directory.join(name).metadata().ok()?.modified().ok()).max()
    }

    /// Does nothing in a read-only entry.
    pub(super) fn note_use(&self) {
        let _ =
            File::open(self.directory.join(MANIFEST)).and_then(|file| file.set_modified(SystemTime::now()));
    }

    pub(super) fn remove_abandoned(&self) -> Result<()> {
        let abandoned = self.files()?.into_iter().filter(|name| name::is_abandoned(&self.directory, name));
        abandoned.into_iter().try_for_each(|name| files::remove(&self.directory.join(name)))
    }

    pub(super) fn segment(&self, name: SegmentName, id: u64) -> Arc<Segment> {
        Arc::new(Segment::new(self.directory.clone(), name, Some(id)))
    }

    /// The shelf of a finished entry. No segment is opened.
    pub(super) fn shelf(&self, index: &Index, id: u64) -> Result<Shelf> {
        let inconsistent = || damaged(&self.directory.join(INDEX), "it does not describe this entry's rows");
        let segment =
            |name: &String| Ok(self.segment(SegmentName::parse(name).ok_or_else(inconsistent)?, id));
        let mut shelf = Shelf { table: index.table.as_ref().map(segment).transpose()?, ..Shelf::default() };
        for name in &index.segments {
            let segment = segment(name)?;
            if let (Content::From(first), None) = (segment.name.content, &shelf.table) {
                shelf.locator.insert_run(first, segment.name.rows, location(shelf.parts.len(), 0));
            }
            shelf.parts.push(Part::File(segment));
        }
        let covered =
            index.rows == 0 || shelf.table.is_some() || shelf.locator.stretch(0) == (true, index.rows);
        if index.id == id && covered { Ok(shelf) } else { Err(inconsistent()) }
    }

    /// Marks the entry as finished, with the published segments of `shelf`, unless another process has.
    pub(super) fn finish(&self, shelf: &Shelf, rows: u64, id: u64) -> Result<bool> {
        let names: Vec<_> =
            shelf.parts.iter().filter_map(Part::segment).map(|segment| segment.name).collect();
        let path = self.directory.join(INDEX);
        if !path.exists() {
            // The entry may have been pruned or repaired while it was being written.
            let present: rustc_hash::FxHashSet<_> = self.files()?.into_iter().collect();
            let mut needed = names.iter().map(ToString::to_string).chain([MANIFEST.into()]);
            if let Some(gone) = needed.find(|name| !present.contains(name)).filter(|_| !path.exists()) {
                return Err(error!(
                    Cache,
                    "{}: the file was deleted while the entry was being written. Run again to compute what is missing.",
                    self.directory.join(gone).display()
                ));
            }
        }
        let needs_table = names.iter().any(|name| name.content == Content::Mixed) && !path.exists();
        let table =
            needs_table.then(|| self.write_table(shelf, rows, id)).transpose()?.map(|name| name.to_string());
        let index = Index { id, rows, segments: names.iter().map(ToString::to_string).collect(), table };
        files::sync_directory(&self.directory);
        let exclusive = path.exists() || files::create_json(&path, &index)?;
        files::sync_directory(&self.directory);
        files::remove(&self.directory.join(CLAIMS))?;
        if let Some(table) = index.table.filter(|table| {
            exclusive
                && self.index().is_ok_and(|won| won.is_some_and(|won| won.table.as_ref() != Some(table)))
        }) {
            files::remove(&self.directory.join(table))?;
        }
        self.remove_abandoned().map(|()| exclusive)
    }

    fn write_table(&self, shelf: &Shelf, rows: u64, id: u64) -> Result<SegmentName> {
        let name = SegmentName { content: Content::Table, rows, lineage: 0, id: name::unique() };
        let trailer = Trailer {
            entry: id,
            name: Trailer::hash_name(name),
            rows,
            record_size: 8,
            records_bytes: 8 * rows,
            note_bytes: 0,
        };
        let temporary = self.directory.join(name::temporary());
        let write = || {
            let mut out = Checksummed::create(&temporary)?;
            (0..rows).try_for_each(|row| out.push(&shelf.locator.get(row).to_le_bytes()))?;
            out.finish(trailer)?.sync_data()?;
            fs::rename(&temporary, self.directory.join(name.to_string()))
        };
        write().map(|()| name).map_err(|cause| {
            let _ = fs::remove_file(&temporary);
            Error::io("write", &temporary, &cause)
        })
    }

    /// The segments that a finished entry does not use.
    pub(super) fn leftovers(&self) -> Result<Vec<String>> {
        let Some(index) = self.index()? else { return Ok(Vec::new()) };
        let used: rustc_hash::FxHashSet<_> = index.segments.iter().chain(&index.table).collect();
        Ok(self.segments()?.iter().map(ToString::to_string).filter(|name| !used.contains(name)).collect())
    }
}

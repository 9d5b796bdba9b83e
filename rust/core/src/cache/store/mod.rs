//! One process's view of a cache: the rows that it knows of, and the means to add more.

mod refresh;
mod write;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use rustc_hash::FxHashSet;

use super::entry::{Entry, Identity, Manifest};
use super::growing::Growing;
use super::locator::ABSENT;
use super::name::{self, MANIFEST, SegmentName};
use super::shelf::{Part, Shelf};
use super::{Readahead, files};
use crate::data::{Rows, Schema, Slab};
use crate::process::lock;
use crate::{Error, Kind, Result};

/// How rows arrive.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// By number, from an input with random access.
    Any,
    /// One after another, from a stream.
    Streamed,
}

pub struct Store {
    /// Absent in memory.
    disk: Option<(Entry, Option<Identity>)>,
    order: Order,
    /// The manifest's id and the schema, once there is a manifest or a row.
    header: OnceLock<(u64, Option<Schema>)>,
    /// How many rows there are to be, if that is known in advance.
    length: OnceLock<u64>,
    finished: OnceLock<u64>,
    shelf: RwLock<Shelf>,
    writing: Mutex<Writing>,
    /// Set once the shelf may list rows that are gone. The next use opens another store.
    failure: OnceLock<Error>,
}

#[derive(Default)]
struct Writing {
    lineage: Option<u32>,
    seen: FxHashSet<SegmentName>,
    next_listing: Option<Instant>,
    /// Our own segments that may not be published yet, with their part numbers; the open one last.
    growing: VecDeque<(Arc<Growing>, usize)>,
    slab: Option<(Arc<Slab>, usize)>,
    /// The row after the last one written, and the note that came with it.
    tip: (u64, Vec<u8>),
}

impl Store {
    fn new(disk: Option<(Entry, Option<Identity>)>, order: Order) -> Self {
        let (header, length, finished) = Default::default();
        Self {
            disk,
            order,
            header,
            length,
            finished,
            shelf: RwLock::default(),
            writing: Mutex::default(),
            failure: OnceLock::new(),
        }
    }

    pub fn in_memory(order: Order) -> Self {
        Self::new(None, order)
    }

    /// Reads what is there, and creates nothing. Without an identity it can only be read.
    pub fn open(entry: Entry, identity: Option<Identity>, order: Order) -> Result<Self> {
        entry.note_use();
        Self::peek(entry, identity, order)
    }

    /// `open`, without counting as a use.
    pub(super) fn peek(entry: Entry, identity: Option<Identity>, order: Order) -> Result<Self> {
        let store = Self::new(Some((entry, identity)), order);
        store.refresh().map(|()| store)
    }

    /// An entry without its pipeline. It counts as finished if it has every row.
    pub fn load(entry: Entry) -> Result<Self> {
        let store = Self::open(entry, None, Order::Any)?;
        if store.length.get() == Some(&store.count()) {
            let _ = store.finished.set(store.count());
        }
        Ok(store)
    }

    /// An empty store for the same entry, whose rows will not be mixed with those that it has.
    pub fn afresh(&self) -> Self {
        let store = Self::new(self.disk.clone(), self.order);
        lock(&store.writing).lineage = Some(name::unique() as u32);
        store
    }

    /// A store in memory that has the rows of this one, and goes its own way from here. It only tries
    /// the locks, so it is safe after a `fork`.
    pub fn branch(&self) -> Option<Self> {
        let tip = self.writing.try_lock().map(|writing| writing.tip.clone()).unwrap_or_default();
        let shelf = RwLock::new(self.shelf.try_read().ok()?.clone());
        let (header, length, finished) = (self.header.clone(), self.length.clone(), self.finished.clone());
        Some(Self {
            header,
            length,
            finished,
            shelf,
            writing: Mutex::new(Writing { tip, ..Writing::default() }),
            ..Self::in_memory(self.order)
        })
    }

    pub fn entry(&self) -> Option<&Entry> {
        self.disk.as_ref().map(|(entry, _)| entry)
    }

    pub fn schema(&self) -> Option<&Schema> {
        self.header.get()?.1.as_ref()
    }

    /// The number of rows, once all are there.
    pub fn finished(&self) -> Option<u64> {
        self.finished.get().copied()
    }

    pub fn is_broken(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Gives up on a finished entry that has since been pruned or repaired, so that it is opened anew.
    pub fn notice_removal(&self) {
        let index =
            self.entry().filter(|_| self.finished().is_some()).map(|entry| entry.directory.join(name::INDEX));
        if let Some(index) = index.filter(|index| !index.exists()) {
            self.break_with(&files::unreadable(&index, &std::io::ErrorKind::NotFound.into()));
        }
    }

    fn check_unbroken(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn break_with(&self, error: &Error) {
        let _ = self.failure.set(error.clone());
    }

    pub fn count(&self) -> u64 {
        self.finished().unwrap_or_else(|| self.shelf().locator.count())
    }

    /// How many rows it will have, if that is known.
    pub fn length(&self) -> Option<u64> {
        self.finished().or(self.length.get().copied())
    }

    fn shelf(&self) -> RwLockReadGuard<'_, Shelf> {
        self.shelf.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn shelf_mut(&self) -> RwLockWriteGuard<'_, Shelf> {
        self.shelf.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// The error for an entry that another pipeline made.
    pub fn foreign(&self, difference: impl std::fmt::Display) -> Error {
        let entry = self.entry().map_or(std::path::Path::new("the cache"), |entry| &entry.directory);
        error!(
            Cache,
            "{}: {difference}, so it was made by another pipeline. Use another key=, or delete {}.",
            entry.join(MANIFEST).display(),
            entry.display()
        )
    }

    /// States the input's length, and fails if the entry has another.
    pub fn expect_length(&self, length: u64) -> Result<()> {
        let _ = self.length.set(length);
        match self.length().filter(|stored| *stored != length) {
            Some(stored) => {
                Err(self
                    .foreign(format_args!("the entry is for {stored} rows, but the pipeline has {length}")))
            }
            None => Ok(()),
        }
    }

    pub fn expect_schema(&self, expected: &Schema) -> Result<()> {
        match self.schema().filter(|stored| stored.both(expected).is_none()) {
            Some(stored) => Err(self.foreign(format_args!(
                "the entry holds {stored}, but the pipeline's elements are {expected}"
            ))),
            None => Ok(()),
        }
    }

    fn accept(&self, manifest: Manifest) -> Result<u64> {
        manifest.rows.map_or(Ok(()), |rows| self.expect_length(rows))?;
        let _ = self.header.set((manifest.id, manifest.schema));
        Ok(manifest.id)
    }

    /// Those of `rows` that it lacks.
    pub fn missing(&self, rows: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let shelf = self.shelf();
        if self.finished().is_some() || shelf.table.is_some() {
            return Vec::new();
        }
        rows.into_iter().filter(|&row| shelf.locator.get(row) == ABSENT).collect()
    }

    pub fn lacks_any(&self, rows: std::ops::Range<u64>) -> bool {
        let shelf = self.shelf();
        let (stored, end) = shelf.locator.stretch(rows.start);
        let unsure = if stored { end } else { rows.start };
        self.finished().is_none() && (unsure..rows.end).any(|row| shelf.locator.get(row) == ABSENT)
    }

    /// Whether some rows are stored out of order.
    pub fn is_mixed(&self) -> bool {
        self.shelf().locator.is_mixed()
    }

    /// Identifies the very files that a finished entry consists of.
    pub fn digest(&self) -> String {
        let names: String = self
            .shelf()
            .parts
            .iter()
            .filter_map(Part::segment)
            .map(|segment| segment.name.to_string())
            .collect();
        crate::order::hash::digest(format!("{:?} {names}", self.header.get().map(|(id, _)| id)).as_bytes())
    }

    /// Among rows stored in order: whether it has `row`, and the first row after that which differs in this.
    pub fn stretch(&self, row: u64) -> (bool, u64) {
        self.shelf().locator.stretch(row)
    }

    pub fn foresee(&self, rows: &[u64], readahead: &Readahead) {
        if let (Some(_), Some(length), shelf) = (&self.disk, self.finished(), self.shelf()) {
            let _ =
                shelf.locate(rows).and_then(|locations| readahead.request(&shelf, rows, &locations, length));
        }
    }

    /// Rows that it has. Those that are damaged are errors, in their places.
    pub fn read(&self, rows: &[u64], readahead: &Readahead) -> Result<Rows> {
        let read = || {
            let (shelf, schema) = (
                self.shelf(),
                self.schema().ok_or_else(|| {
                    error!(Cache, "the cache has no rows: its input was shorter than it claimed.")
                })?,
            );
            let locations = shelf.locate(rows)?;
            if self.disk.is_some() {
                // Whatever is wrong comes up again when the rows are read.
                let _ = readahead.request(&shelf, rows, &locations, self.length().unwrap_or(u64::MAX));
            }
            shelf.read(schema, &locations)
        };
        match read() {
            _ if rows.is_empty() => Ok(Rows::default()),
            Err(error) if matches!(error.kind(), Kind::Cache) && rows.len() == 1 => {
                self.break_with(&error);
                Ok(Rows::failed(1, &error))
            }
            Err(error) if matches!(error.kind(), Kind::Cache) => {
                let (first, second) = rows.split_at(rows.len() / 2);
                Rows::concat(vec![self.read(first, readahead)?, self.read(second, readahead)?])
            }
            result => result,
        }
    }
}

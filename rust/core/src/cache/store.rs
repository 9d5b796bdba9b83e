//! One process's view of a cache: the rows that it knows of, and the means to add more.

use std::collections::VecDeque;

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::entry::{Entry, Identity, Manifest};
use super::growing::Growing;
use super::locator::{ABSENT, location};
use super::name::{self, Content, MANIFEST, SegmentName};
use super::record::{self, Sizes};
use super::shelf::{Part, Shelf};
use super::{Readahead, files};
use crate::data::{Rows, Schema, Slab};
use crate::plan::Flush;
use crate::process::lock;
use crate::{Error, Kind, Result};

const SLAB_SIZES: (usize, usize) = (16 << 10, 64 << 20);
/// Writing waits for the disk once this many closed segments are still being synced.
const MOST_SYNCING: usize = 2;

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

    /// Takes in what other processes have published.
    pub fn refresh(&self) -> Result<()> {
        self.refresh_locked(&mut lock(&self.writing))
    }

    /// `refresh`, unless that would take more than a small part of the time.
    pub fn refresh_if_due(&self) -> Result<()> {
        let mut writing = lock(&self.writing);
        if writing.next_listing.is_some_and(|due| Instant::now() < due) {
            Ok(())
        } else {
            self.refresh_locked(&mut writing)
        }
    }

    fn refresh_locked(&self, writing: &mut Writing) -> Result<()> {
        let (Some(entry), None, start) = (self.entry(), self.finished(), Instant::now()) else {
            return Ok(());
        };
        // The index is read first: if it is there, so is the manifest.
        let index = entry.index()?;
        if self.header.get().is_none() {
            entry.manifest()?.map(|manifest| self.accept(manifest)).transpose()?;
        }
        let id = match (self.header.get(), &index) {
            (Some((id, _)), _) => *id,
            (None, Some(_)) => {
                return Err(files::unreadable(
                    &entry.directory.join(MANIFEST),
                    &std::io::ErrorKind::NotFound.into(),
                ));
            }
            (None, None) => return Ok(()),
        };
        if let Some(index) = index {
            *self.shelf_mut() = entry.shelf(&index, id)?;
            let _ = self.finished.set(index.rows);
            return self.length.get().map_or(Ok(()), |length| self.expect_length(*length));
        }
        writing.seen.extend(writing.growing.iter().filter_map(|(growing, _)| Some(growing.segment()?.name)));
        let mut names = entry.segments()?;
        names.retain(|name| name.content != Content::Table && !writing.seen.contains(name));
        let lineage = match self.order {
            Order::Streamed => writing.lineage.or_else(|| longest_lineage(&names)),
            Order::Any => Some(0),
        };
        writing.lineage = lineage;
        for name in names.into_iter().filter(|name| Some(name.lineage) == lineage) {
            match self.adopt(entry, name, id) {
                // The entry has just been finished with other segments, and this one cleared away.
                Err(_) if entry.index()?.is_some() => return self.refresh_locked(writing),
                adopted => adopted?,
            }
            writing.seen.insert(name);
        }
        writing.next_listing = Some(Instant::now() + (20 * start.elapsed()).max(Duration::from_millis(100)));
        Ok(())
    }

    fn adopt(&self, entry: &Entry, name: SegmentName, id: u64) -> Result<()> {
        let segment = entry.segment(name, id);
        // A stream's segments may be deleted once the entry is finished, and a map outlives that.
        let mapped = (name.content == Content::Mixed || self.order == Order::Streamed)
            .then(|| segment.mapped())
            .transpose()?;
        let numbers = mapped.map(|mapped| mapped.row_numbers()).transpose()?.unwrap_or_default();
        let end = name.end().or(numbers.iter().max().map(|last| last.saturating_add(1)));
        if end > Some(self.length.get().copied().unwrap_or(crate::plan::Length::LIMIT)) {
            return Err(files::damaged(&segment.path(), "it holds rows past the entry's end"));
        }
        let mut shelf = self.shelf_mut();
        let start = location(shelf.parts.len(), 0);
        match name.content {
            Content::From(first) => shelf.locator.insert_run(first, name.rows, start),
            _ => shelf.locator.insert(&numbers, start),
        }
        shelf.parts.push(Part::File(segment));
        Ok(())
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

    /// The id and schema that rows are written under, which the first rows settle.
    fn header(&self, schema: impl FnOnce() -> Option<Schema>) -> Result<&(u64, Option<Schema>)> {
        if self.header.get().is_none() {
            match &self.disk {
                Some((entry, Some(identity))) => {
                    _ = self.accept(entry.create(identity, schema(), self.length.get().copied())?)?
                }
                _ => _ = self.header.set((0, schema())),
            }
        }
        Ok(self.header.get().expect("it has been set"))
    }

    /// Stores rows that are all good, under their `numbers`. `note` is what a stream needs in order to go on
    /// after them. `in_order` starts a new segment rather than mix one.
    pub fn write(
        &self,
        numbers: &[u64],
        rows: &Rows,
        known: Option<Schema>,
        in_order: bool,
        note: Vec<u8>,
    ) -> Result<()> {
        let mut writing = lock(&self.writing);
        // Once a dropped iterator has flushed, nothing more may appear in its directory.
        crate::exec::cancelled()?;
        self.check_unbroken()?;
        if rows.is_empty() || self.finished().is_some() {
            return Ok(());
        }
        let (id, schema) = self.header(|| known.or_else(|| rows.outline()))?;
        let schema = schema.as_ref().ok_or_else(|| self.foreign("the entry has no rows"))?;
        if let Some((_, misfit)) = rows.share().held_to(schema).faults().first() {
            return Err(
                self.foreign(format_args!("the entry holds {schema}, and a new row does not fit ({misfit})"))
            );
        }
        let sizes = Sizes::of(schema, rows);
        let Some(entry) = self.entry() else {
            writing.tip = (numbers[numbers.len() - 1] + 1, note);
            return self.write_to_memory(&mut writing, schema, &sizes, numbers);
        };
        let append = |writing: &mut Writing| loop {
            if let Some((growing, part)) = writing.growing.back()
                && let Some(first) = growing.append(schema, &sizes, numbers, in_order, &note)?
            {
                self.shelf_mut().locator.insert(numbers, location(*part, first));
                return Ok(());
            }
            self.wait_for_disk(writing, MOST_SYNCING)?;
            let lineage = if self.order == Order::Any {
                0
            } else {
                *writing.lineage.get_or_insert(name::unique() as u32)
            };
            let (growing, mut shelf) =
                (Growing::start(entry.directory.clone(), *id, lineage)?, self.shelf_mut());
            writing.growing.push_back((growing.clone(), shelf.parts.len()));
            shelf.parts.push(Part::Growing(growing));
        };
        append(&mut writing).inspect_err(|error| self.break_with(error))
    }

    fn write_to_memory(
        &self,
        writing: &mut Writing,
        schema: &Schema,
        sizes: &Sizes,
        numbers: &[u64],
    ) -> Result<()> {
        let (rows, size) = sizes.reaching(0, usize::MAX / 2);
        if writing.slab.as_ref().is_none_or(|(slab, _)| slab.room() < size) {
            let previous = writing.slab.as_ref().map_or(0, |(slab, _)| slab.capacity());
            let slab = Arc::new(Slab::new((4 * previous).clamp(SLAB_SIZES.0, SLAB_SIZES.1).max(size))?);
            let mut shelf = self.shelf_mut();
            writing.slab = Some((slab.clone(), shelf.parts.len()));
            shelf.parts.push(Part::Memory(slab, vec![0]));
        }
        let (slab, part) = writing.slab.as_ref().expect("there is one now");
        slab.append(size, |out| record::encode(schema, sizes, rows.clone(), out));
        let mut shelf = self.shelf_mut();
        let Part::Memory(_, offsets) = &mut shelf.parts[*part] else { unreachable!("it is a slab's part") };
        let first = offsets.len() - 1;
        rows.for_each(|row| offsets.push(offsets[first + row] + sizes.get(row)));
        shelf.locator.insert(numbers, location(*part, first));
        Ok(())
    }

    fn wait_for_disk(&self, writing: &mut Writing, allowed: usize) -> Result<()> {
        writing.growing.iter().rev().skip(allowed).for_each(|(growing, _)| growing.close());
        while writing.growing.len() > allowed
            && let Some((growing, _)) = writing.growing.pop_front()
        {
            growing.wait_until_published().inspect_err(|error| self.break_with(error))?;
            writing.seen.extend(growing.segment().map(|segment| segment.name));
        }
        Ok(())
    }

    /// The note of the latest stretch of a stream that ends at or before `row`.
    pub fn note_before(&self, row: u64) -> Result<Option<Vec<u8>>> {
        if self.disk.is_none() {
            return Ok(Some(lock(&self.writing).tip.clone())
                .filter(|(end, _)| (1..=row).contains(end))
                .map(|(_, note)| note));
        }
        let shelf = self.shelf();
        let ends = shelf
            .parts
            .iter()
            .filter_map(Part::segment)
            .filter_map(|segment| Some((segment.name.end()?, segment)));
        let latest = ends.filter(|(end, _)| *end <= row).max_by_key(|(end, _)| *end);
        latest.map(|(_, segment)| Ok(segment.mapped()?.note()?.to_vec())).transpose()
    }

    pub fn finish_if_complete(&self, known: Option<Schema>) -> Result<()> {
        match self.length.get().filter(|length| {
            self.order == Order::Any && self.finished().is_none() && **length == self.count()
        }) {
            Some(length) => self.finish(*length, known),
            None => Ok(()),
        }
    }

    /// Declares that its `rows` rows are all there are.
    pub fn finish(&self, rows: u64, known: Option<Schema>) -> Result<()> {
        let mut writing = lock(&self.writing);
        self.wait_for_disk(&mut writing, 0)?;
        self.check_unbroken()?;
        if self.finished().is_some() {
            return Ok(());
        }
        let (id, _) = self.header(|| known)?;
        if let Some(entry) = self.entry() {
            let exclusive =
                entry.finish(&self.shelf(), rows, *id).inspect_err(|error| self.break_with(error))?;
            if self.order == Order::Any {
                // The index on disk takes less memory than ours.
                return self.refresh_locked(&mut writing);
            }
            for name in entry.leftovers()?.into_iter().filter(|_| exclusive) {
                files::remove(&entry.directory.join(name))?;
            }
        }
        let _ = self.finished.set(rows);
        Ok(())
    }
}

impl Flush for Store {
    fn flush(&self) -> Result<()> {
        let mut writing = lock(&self.writing);
        let wrote = !writing.growing.is_empty();
        self.wait_for_disk(&mut writing, 0)?;
        drop(writing);
        // Ranks that each need only their share finish an entry between them; the last one says so.
        if wrote && self.order == Order::Any {
            self.refresh()?;
            self.finish_if_complete(None)?;
        }
        Ok(())
    }
}

fn longest_lineage(names: &[SegmentName]) -> Option<u32> {
    let mut rows = FxHashMap::<u32, u64>::default();
    names.iter().for_each(|name| *rows.entry(name.lineage).or_default() += name.rows);
    rows.into_iter().max_by_key(|&(lineage, rows)| (rows, lineage)).map(|(lineage, _)| lineage)
}

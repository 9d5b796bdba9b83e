//! Finding the rows that are on disk, whoever wrote them.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::{Order, Store, Writing};
use crate::Result;
use crate::cache::locator::location;
use crate::cache::name::{Content, MANIFEST, SegmentName};
use crate::cache::shelf::Part;
use crate::cache::{Entry, files};
use crate::process::lock;

impl Store {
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

    pub(super) fn refresh_locked(&self, writing: &mut Writing) -> Result<()> {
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
}

fn longest_lineage(names: &[SegmentName]) -> Option<u32> {
    let mut rows = FxHashMap::<u32, u64>::default();
    names.iter().for_each(|name| *rows.entry(name.lineage).or_default() += name.rows);
    rows.into_iter().max_by_key(|&(lineage, rows)| (rows, lineage)).map(|(lineage, _)| lineage)
}

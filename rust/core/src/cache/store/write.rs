//! Adding rows to a store, and finishing it.

use std::sync::Arc;

use super::{Order, Store, Writing};
use crate::Result;
use crate::cache::growing::Growing;
use crate::cache::locator::location;
use crate::cache::record::{self, Sizes};
use crate::cache::shelf::Part;
use crate::cache::{files, name};
use crate::data::{Rows, Schema, Slab};
use crate::plan::Flush;
use crate::process::lock;

const SLAB_SIZES: (usize, usize) = (16 << 10, 64 << 20);
/// Writing waits for the disk once this many closed segments are still being synced.
const MOST_SYNCING: usize = 2;

impl Store {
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

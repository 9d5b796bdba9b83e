//! An unfinished cache over a stream: it reads the rows that are stored, and computes the rest in order.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Keeper;
use super::indexed::Stored;
use crate::cache::Store;
use crate::exec::{self, Pace};
use crate::host::{self, Level};
use crate::order::{Pass, hash};
use crate::plan::{Chunk, Cursor, Effort, Mark, Restart, Site, Stream};
use crate::{Kind, Result};

/// Stored with the rows, so that the input can go on after them.
#[derive(Serialize, Deserialize)]
struct Note {
    /// A mark means something only to the same operators, which a key does not promise.
    pipeline: String,
    mark: Mark,
}

pub(super) struct Filling {
    keeper: Arc<Keeper>,
    site: Site,
    stored: Stored,
    pipeline: String,
    input: Option<Cursor>,
    position: u64,
    pace: Pace,
    /// A stream's entry cannot have holes, so nothing is stored after a bad element.
    storing: bool,
}

impl Filling {
    /// Each filling has a store of its own, so that two runs of a stream are never mixed.
    pub fn open(keeper: &Arc<Keeper>, site: &Site) -> Result<Self> {
        let store =
            match keeper.opened().filter(|_| keeper.directory.is_none()).and_then(|store| store.branch()) {
                Some(store) => store,
                None => keeper.open(&site.node)?,
            };
        let mut filling = Self {
            keeper: keeper.clone(),
            site: site.clone(),
            stored: Stored::new(Arc::new(store), site)?,
            pipeline: hash::digest(site.node.input().signature(None).concat().as_bytes()),
            input: None,
            position: 0,
            pace: Pace::new(true),
            storing: true,
        };
        let (has_rows, gap) = filling.store().stretch(0);
        // The input must prove to be the same before any of the stored rows is delivered.
        if has_rows && filling.store().finished().is_none() {
            match filling.open_input(gap) {
                Err(error) if matches!(error.kind(), Kind::State) => {
                    host::log(
                        Level::Warning,
                        &format!("{} starts over, leaving {gap} stored rows: {error}", site.node.label()),
                    )?;
                    filling.stored = Stored::new(Arc::new(filling.store().afresh()), site)?;
                }
                opened => filling.input = Some(opened?),
            }
        }
        keeper.install(filling.store());
        Ok(filling)
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.stored.store
    }

    fn open_input(&self, position: u64) -> Result<Cursor> {
        let note = self
            .store()
            .note_before(position)?
            .and_then(|(_, note)| serde_json::from_slice::<Note>(&note).ok());
        let restart = note.filter(|note| note.pipeline == self.pipeline).and_then(|note| note.mark.restart);
        self.site.input().open(Pass::default(), &Mark { position, restart })
    }

    /// Passes over the rows that are stored, up to `most` of them.
    pub fn pass_stored(&mut self, most: u64) -> u64 {
        let (stored, end) = self.store().stretch(self.position);
        let count = if stored && self.storing { most.min(end - self.position) } else { 0 };
        self.position += count;
        count
    }

    fn compute(&mut self, want: usize) -> Chunk {
        let mut input = match self.input.take().filter(|input| input.position() == self.position) {
            Some(input) => input,
            None => self.open_input(self.position)?,
        };
        let (store, known) = (self.store().clone(), self.site.node.input());
        let Some(rows) = input.next(want)? else {
            if self.storing {
                store.finish(self.position, known.schema(Effort::Known)?)?;
                // On disk, another process may have finished first, and then its rows are the entry's.
                let finished = if self.keeper.directory.is_some() {
                    Arc::new(self.keeper.open(&self.site.node)?)
                } else {
                    store
                };
                self.keeper.install(&finished);
            }
            return Ok(None);
        };
        if self.storing {
            let good = rows.faults().first().map_or(rows.len(), |(row, _)| *row);
            let end = self.position + good as u64;
            let mark = if good == rows.len() { input.mark() } else { Mark::at(end) };
            let note = serde_json::to_vec(&Note { pipeline: self.pipeline.clone(), mark })
                .expect("it is plain data");
            self.site.env.run.flush_at_end(store.clone());
            store.write(
                &(self.position..end).collect::<Vec<_>>(),
                &rows.slice(0..good),
                known.schema(Effort::Known)?,
                true,
                note,
            )?;
            self.storing = good == rows.len();
        }
        (self.position, self.input) = (input.position(), Some(input));
        Ok(Some(rows))
    }
}

impl Stream for Filling {
    fn next(&mut self, want: usize) -> Chunk {
        let start = self.position;
        if self.pass_stored(want as u64) > 0 {
            return self.stored.read(&(start..self.position).collect::<Vec<_>>()).map(Some);
        }
        if self.store().finished().is_some() {
            return Ok(None);
        }
        // Whoever reads this has seen only stored rows so far, and may ask for far too many.
        let gap = if self.storing { self.store().stretch(start).1 - start } else { u64::MAX };
        let (rows, time) = exec::timed(|| self.compute(gap.min(want.min(self.pace.rows()) as u64) as usize));
        rows.inspect(|rows| rows.iter().for_each(|rows| self.pace.observe(rows.len(), time, rows.bytes())))
    }

    fn skip(&mut self, count: u64) -> Result<u64> {
        let passed = self.pass_stored(count);
        Ok(passed + crate::plan::skip_by_reading(self, count - passed)?)
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        None
    }
}

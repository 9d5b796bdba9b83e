//! An unfinished cache over a stream: it reads the rows that are stored, and computes the rest in order.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Keeper;
use super::indexed::Stored;
use crate::cache::Store;
use crate::exec::Pace;
use crate::host::{self, Level};
use crate::order::{Pass, hash};
use crate::plan::{Chunk, Cursor, Effort, Mark, Restart, Site, Stream, read_paced, skip_by_reading};
use crate::{Kind, Result};

/// Stored with the rows, so that the input can go on after them.
#[derive(Serialize, Deserialize)]
struct Note {
    /// A mark means something only to the same operators, which a key does not promise.
    pipeline: String,
    /// Where the input goes on after the rows.
    mark: Mark,
    /// If a bad element cut a chunk short: the mark after that chunk. Replaying up to it proves all the rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    proof: Option<Mark>,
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
    pub fn open(keeper: &Arc<Keeper>, site: &Site, from: Option<&Restart>) -> Result<Self> {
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
        match filling.prove() {
            Err(error) if matches!(error.kind(), Kind::State | Kind::Foreign(_)) => {
                let (label, rows) = (site.node.label(), filling.store().count());
                host::log(
                    Level::Warning,
                    &format!("{label} starts over, leaving {rows} stored rows: {error}"),
                )?;
                filling.stored = Stored::new(Arc::new(filling.store().afresh()), site)?;
            }

            proved => proved?,
        }
        if let Some(from) = from.filter(|_| filling.store().count() == 0) {
            filling.input = Some(site.open_input(Pass::default(), Some(from))?);
        }
        keeper.install(filling.store());
        Ok(filling)
    }

    /// Replays the input up to the last stored row, before any is delivered. It fails if a source differs.
    fn prove(&mut self) -> Result<()> {
        if self.store().count() == 0 || self.store().finished().is_some() {
            return Ok(());
        }
        let note = self
            .note_before(u64::MAX)?
            .ok_or_else(|| error!(State, "the pipeline's operators have changed."))?;
        self.input = Some(self.site.input().open(Pass::default(), &note.proof.unwrap_or(note.mark))?);
        Ok(())
    }

    fn note_before(&self, position: u64) -> Result<Option<Note>> {
        let note =
            self.store().note_before(position)?.and_then(|note| serde_json::from_slice::<Note>(&note).ok());
        Ok(note.filter(|note| note.pipeline == self.pipeline))
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.stored.store
    }

    fn open_input(&self, position: u64) -> Result<Cursor> {
        let restart = self.note_before(position)?.and_then(|note| note.mark.restart);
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
        let before = input.mark();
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
            let (mark, proof) = if good == rows.len() {
                (input.mark(), None)
            } else {
                (before.advanced(good as u64), Some(input.mark()))
            };
            let note = serde_json::to_vec(&Note { pipeline: self.pipeline.clone(), mark, proof })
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
        let mut pace = self.pace.clone();
        read_paced(&mut pace, gap.min(want as u64), |want| self.compute(want)).inspect(|_| self.pace = pace)
    }

    fn skip(&mut self, count: u64) -> Result<u64> {
        let passed = self.pass_stored(count);
        Ok(passed + skip_by_reading(self, count - passed)?)
    }

    /// It needs only a position. The input's mark is for a cache downstream, whose rows it proves.
    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        self.input
            .as_ref()
            .filter(|_| self.site.env.checks_replay)
            .and_then(|input| Restart::new(0, [], [input.mark()]))
    }
}

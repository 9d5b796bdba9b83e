//! Writing a segment. Each has a thread that closes it if it stays open too long, then syncs and renames it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::files;
use super::name::{self, Content, SegmentName};
use super::record::{self, Sizes};
use super::segment::{BLOCK, Segment, Trailer, UNEVEN};
use crate::data::{Buffer, Schema, Spans};
use crate::exec::{self, TICK};
use crate::process::{PerProcess, lock, wait};
use crate::{Error, Result, os};

/// The most work that a killed process loses, apart from the time that a sync takes.
const LONGEST_OPEN: Duration = Duration::from_secs(4);
const LARGEST: u64 = 512 << 20;
/// Bounds the memory for the offsets and row numbers of a segment that needs them.
const MOST_LISTED_ROWS: u64 = 1 << 20;
/// Aligned writes of this size let the page cache use huge pages.
const WRITE: usize = 2 << 20;

/// A file that is written front to back, with a checksum for each block.
pub struct Checksummed {
    file: File,
    /// Bytes in the file; `staged[..filled]` come after them.
    written: u64,
    staged: Vec<u8>,
    filled: usize,
    checksums: Vec<u8>,
}

impl Checksummed {
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        Ok(Self { file, written: 0, staged: Vec::new(), filled: 0, checksums: Vec::new() })
    }

    fn len(&self) -> u64 {
        self.written + self.filled as u64
    }

    fn extend(&mut self, size: usize) -> &mut [u8] {
        self.filled += size;
        self.staged.resize(self.staged.len().max(self.filled), 0);
        &mut self.staged[self.filled - size..self.filled]
    }

    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.extend(bytes.len()).copy_from_slice(bytes);
        self.write_full_stretches()
    }

    fn write_full_stretches(&mut self) -> io::Result<()> {
        let size = self.filled / WRITE * WRITE;
        if size > 0 {
            self.write(size)?;
            os::start_writeback(&self.file, self.written - size as u64, size as u64);
        }
        Ok(())
    }

    fn write(&mut self, size: usize) -> io::Result<()> {
        self.file.write_all_at(&self.staged[..size], self.written)?;
        self.checksums
            .extend(self.staged[..size].chunks(BLOCK).flat_map(|block| files::checksum(block).to_le_bytes()));
        self.staged.copy_within(size..self.filled, 0);
        (self.written, self.filled) = (self.written + size as u64, self.filled - size);
        Ok(())
    }

    fn read(&self, bytes: Range<u64>, out: &mut [u8]) -> io::Result<()> {
        let (in_file, staged) =
            out.split_at_mut((self.written.min(bytes.end).saturating_sub(bytes.start)) as usize);
        staged.copy_from_slice(
            &self.staged[bytes.start.saturating_sub(self.written) as usize..][..staged.len()],
        );
        self.file.read_exact_at(in_file, bytes.start)
    }

    pub fn finish(mut self, trailer: Trailer) -> io::Result<File> {
        self.write(self.filled)?;
        self.checksums.extend(trailer.to_bytes());
        self.file.write_all_at(&self.checksums, self.written)?;
        Ok(self.file)
    }
}

struct Draft {
    out: Checksummed,
    first: u64,
    rows: u64,
    /// The size of every record, for as long as they agree.
    record_size: usize,
    /// Empty until the sizes differ.
    offsets: Vec<u64>,
    /// Empty until the rows stop being consecutive.
    numbers: Vec<u64>,
    note: Vec<u8>,
}

impl Draft {
    fn extent(&self, record: usize) -> Range<u64> {
        match self.offsets.get(record..record + 2) {
            Some(offsets) => offsets[0]..offsets[1],
            None => (record * self.record_size) as u64..((record + 1) * self.record_size) as u64,
        }
    }

    fn follows(&self, numbers: &[u64]) -> bool {
        let first = if self.rows == 0 { numbers[0] } else { self.first + self.rows };
        self.numbers.is_empty() && numbers.iter().zip(first..).all(|(number, expected)| *number == expected)
    }

    fn append(&mut self, schema: &Schema, sizes: &Sizes, numbers: &[u64]) -> io::Result<()> {
        if self.rows == 0 {
            (self.first, self.record_size) = (numbers[0], sizes.get(0));
        }
        if !self.follows(numbers) {
            self.numbers.extend(self.first + self.numbers.len() as u64..self.first + self.rows);
            self.numbers.extend(numbers);
        }
        if !self.offsets.is_empty() || sizes.common() != Some(self.record_size) {
            self.offsets.extend(
                (self.offsets.len() as u64..=self.rows).map(|record| record * self.record_size as u64),
            );
            self.offsets.extend((0..numbers.len()).scan(self.out.len(), |end, row| {
                *end += sizes.get(row) as u64;
                Some(*end)
            }));
        }
        self.rows += numbers.len() as u64;
        let mut start = 0;
        while start < numbers.len() {
            let (rows, size) = sizes.reaching(start, WRITE - self.out.filled);
            start = rows.end;
            record::encode(schema, sizes, rows, self.out.extend(size));
            self.out.write_full_stretches()?;
        }
        Ok(())
    }

    fn close(mut self, lineage: u32, entry: u64) -> io::Result<(File, SegmentName)> {
        let content = if self.numbers.is_empty() { Content::From(self.first) } else { Content::Mixed };
        let name = SegmentName { content, rows: self.rows, lineage, id: name::unique() };
        let trailer = Trailer {
            entry,
            name: Trailer::hash_name(name),
            rows: self.rows,
            record_size: if self.offsets.is_empty() { self.record_size as u64 } else { UNEVEN },
            records_bytes: self.out.len(),
            note_bytes: self.note.len() as u64,
        };
        self.out
            .push(&[0; 8][..(trailer.records_bytes.next_multiple_of(8) - trailer.records_bytes) as usize])?;
        self.offsets.iter().chain(&self.numbers).try_for_each(|word| self.out.push(&word.to_le_bytes()))?;
        self.out.push(&self.note)?;
        Ok((self.out.finish(trailer)?, name))
    }
}

enum State {
    Open(Box<Draft>),
    /// Complete and readable, but not yet on disk under its name.
    Closed(File),
    Syncing,
    Published,
    Failed(Error),
}

pub struct Growing {
    temporary: PathBuf,
    directory: Arc<Path>,
    entry: u64,
    lineage: u32,
    state: Mutex<State>,
    changed: Condvar,
    closed: OnceLock<Segment>,
}

fn unpublished() -> &'static Mutex<Vec<Arc<Growing>>> {
    static UNPUBLISHED: PerProcess<Mutex<Vec<Arc<Growing>>>> = PerProcess::new();
    UNPUBLISHED.get(|_| Mutex::default())
}

/// Puts everything that this process has computed on disk, before it exits.
pub fn flush_all() -> Result<()> {
    let segments = lock(unpublished()).clone();
    segments.iter().for_each(|segment| segment.close());
    let outcomes: Vec<_> = segments.iter().map(|segment| (segment.wait_until_published(), segment)).collect();
    // Nobody misses the rows of an entry that has been deleted.
    outcomes
        .into_iter()
        .filter(|(_, segment)| segment.directory.exists())
        .try_for_each(|(outcome, _)| outcome)
}

impl Growing {
    /// It must be given rows at once.
    pub fn start(directory: Arc<Path>, entry: u64, lineage: u32) -> Result<Arc<Self>> {
        let temporary = directory.join(name::temporary());
        let out = Checksummed::create(&temporary).map_err(|cause| Error::io("create", &temporary, &cause))?;
        let draft =
            Draft { out, first: 0, rows: 0, record_size: 0, offsets: vec![], numbers: vec![], note: vec![] };
        let state = Mutex::new(State::Open(Box::new(draft)));
        let growing = Arc::new(Self {
            temporary,
            directory,
            entry,
            lineage,
            state,
            changed: Condvar::new(),
            closed: OnceLock::new(),
        });
        lock(unpublished()).push(growing.clone());
        let keeper = growing.clone();
        if let Err(cause) =
            std::thread::Builder::new().name("feedline-cache".into()).spawn(move || keeper.keep())
        {
            growing.settle(Err(growing.failure(&cause)));
        }
        Ok(growing)
    }

    fn failure(&self, cause: &io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::NotFound => files::unreadable(&self.temporary, cause),
            _ => Error::io("write", &self.temporary, cause),
        }
    }

    /// Adds records, and returns the number of the first; `None` if they need a new segment. With
    /// `in_order`, they do unless they directly follow the others.
    pub fn append(
        &self,
        schema: &Schema,
        sizes: &Sizes,
        numbers: &[u64],
        in_order: bool,
        note: &[u8],
    ) -> Result<Option<usize>> {
        let mut state = lock(&self.state);
        let draft = match &mut *state {
            State::Open(draft) => draft,
            State::Failed(error) => return Err(error.clone()),
            _ => return Ok(None),
        };
        let plain =
            draft.follows(numbers) && draft.offsets.is_empty() && sizes.common() == Some(draft.record_size);
        let full = draft.out.len() >= LARGEST || draft.rows >= if plain { 1 << 30 } else { MOST_LISTED_ROWS };
        if full || (in_order && !draft.follows(numbers)) {
            self.close_locked(&mut state);
            return Ok(None);
        }
        let first = draft.rows as usize;
        draft.note = note.to_vec();
        let Err(cause) = draft.append(schema, sizes, numbers) else { return Ok(Some(first)) };
        *state = State::Failed(self.failure(&cause));
        self.changed.notify_all();
        Err(self.failure(&cause))
    }

    pub fn close(&self) {
        self.close_locked(&mut lock(&self.state));
    }

    fn close_locked(&self, state: &mut State) {
        *state = match std::mem::replace(state, State::Syncing) {
            State::Open(draft) => {
                let closed = draft
                    .close(self.lineage, self.entry)
                    .map_err(|cause| self.failure(&cause))
                    .and_then(|(file, name)| {
                        self.closed
                            .get_or_init(|| Segment::new(self.directory.clone(), name, Some(self.entry)))
                            .adopt(&file)?;
                        Ok(file)
                    });
                closed.map_or_else(State::Failed, State::Closed)
            }
            other => other,
        };
        self.changed.notify_all();
    }

    fn keep(self: Arc<Self>) {
        let (opened, mut state) = (Instant::now(), lock(&self.state));
        while matches!(*state, State::Open(_)) && opened.elapsed() < LONGEST_OPEN {
            state = wait(&self.changed, state, LONGEST_OPEN.saturating_sub(opened.elapsed()));
        }
        self.close_locked(&mut state);
        let file = match std::mem::replace(&mut *state, State::Syncing) {
            State::Closed(file) => Ok(file),
            State::Failed(error) => {
                *state = State::Failed(error.clone());
                Err(error)
            }
            _ => unreachable!("only this thread publishes"),
        };
        drop(state);
        self.settle(file.and_then(|file| {
            let segment = self.closed.get().expect("it is closed");
            let published = file.sync_data().and_then(|()| fs::rename(&self.temporary, segment.path()));
            published.map(|()| segment.unmap_if_crowded()).map_err(|cause| self.failure(&cause))
        }));
    }

    fn settle(self: &Arc<Self>, outcome: Result<()>) {
        if outcome.is_err() {
            let _ = fs::remove_file(&self.temporary);
        }
        lock(unpublished()).retain(|other| !Arc::ptr_eq(other, self));
        *lock(&self.state) = outcome.map_or_else(State::Failed, |()| State::Published);
        self.changed.notify_all();
    }

    /// Only a sync stands between a closed segment and this, so the wait is not interruptible.
    pub fn wait_until_published(&self) -> Result<()> {
        let mut state = lock(&self.state);
        loop {
            match &*state {
                State::Published => return Ok(()),
                State::Failed(error) => {
                    let _ = fs::remove_file(&self.temporary);
                    return Err(error.clone());
                }
                _ => state = exec::waiting(|| wait(&self.changed, state, TICK)),
            }
        }
    }

    pub fn segment(&self) -> Option<&Segment> {
        self.closed.get()
    }

    /// Points each (span, record) at its bytes.
    pub fn read(&self, wanted: &[(u32, u32)], spans: &mut Spans) -> Result<()> {
        let state = lock(&self.state);
        let draft = match &*state {
            State::Open(draft) => draft,
            State::Failed(error) => return Err(error.clone()),
            _ => {
                drop(state);
                return self.closed.get().expect("it is closed").mapped()?.read(wanted, spans);
            }
        };
        let extents: Vec<_> =
            wanted.iter().map(|&(span, record)| (span as usize, draft.extent(record as usize))).collect();
        let mut copy =
            Buffer::new(extents.iter().map(|(_, bytes)| (bytes.end - bytes.start) as usize).sum())?;
        let (mut placed, mut end) = (Vec::with_capacity(wanted.len()), 0);
        for (span, bytes) in extents {
            let start = end;
            end += (bytes.end - bytes.start) as usize;
            draft
                .out
                .read(bytes, &mut copy[start..end])
                .map_err(|cause| files::unreadable(&self.temporary, &cause))?;
            placed.push((span, start..end));
        }
        spans.place(Arc::new(copy), placed.into_iter());
        Ok(())
    }
}

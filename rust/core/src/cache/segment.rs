//! Reading a segment file: records, tables, a checksum for each block of those, and a trailer.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use memmap2::Mmap;

use super::files::{self, FORMAT, damaged};
use super::name::{Content, SegmentName};
use crate::data::{Memory, Spans};
use crate::order::hash;
use crate::process::lock;
use crate::{Result, os};

pub const BLOCK: usize = 4096;
pub const TRAILER: usize = 64;
/// As a record size: the records differ, and an offset table follows them.
pub const UNEVEN: u64 = u64::MAX;
const MAGIC: &[u8; 8] = b"feedline";
/// Well under the kernel's usual limit of 65,530 maps. Further segments are mapped for each use.
const MOST_MAPS: usize = 32_000;

static MAPS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub struct Trailer {
    /// Ties the file to its entry's manifest, and to its own name.
    pub entry: u64,
    pub name: u64,
    pub rows: u64,
    pub record_size: u64,
    pub records_bytes: u64,
    pub note_bytes: u64,
}

impl Trailer {
    pub fn hash_name(name: SegmentName) -> u64 {
        hash::of_bytes(0, name.to_string().as_bytes())
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let words = [self.entry, self.name, self.rows, self.record_size, self.records_bytes, self.note_bytes];
        let mut bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        bytes.extend(MAGIC.iter().chain(&FORMAT.to_le_bytes()));
        bytes.extend(files::checksum(&bytes).to_le_bytes());
        bytes
    }

    fn parse(bytes: &[u8; TRAILER], path: &Path) -> Result<Self> {
        let half = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().expect("four bytes"));
        if &bytes[48..56] != MAGIC || half(60) != files::checksum(&bytes[..60]) {
            return Err(damaged(path, "its end is not as it was written, so it is cut short or damaged"));
        }
        files::check_format(path, half(56))?;
        let word = |number: usize| u64::from_le_bytes(bytes.as_chunks().0[number]);
        Ok(Self {
            entry: word(0),
            name: word(1),
            rows: word(2),
            record_size: word(3),
            records_bytes: word(4),
            note_bytes: word(5),
        })
    }
}

/// A segment in memory. Each block is checked the first time that it is read.
pub struct Mapped {
    map: Mmap,
    path: PathBuf,
    trailer: Trailer,
    /// Where each section after the records begins.
    offsets: usize,
    numbers: usize,
    note: usize,
    checksums: usize,
    checked: Vec<AtomicU64>,
    unchecked: AtomicUsize,
}

impl Memory for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        MAPS.fetch_sub(1, Relaxed);
    }
}

impl Mapped {
    /// Everything that could make a later read fault is checked here, without touching the map.
    fn open(file: &File, path: &Path, name: SegmentName, entry: Option<u64>) -> Result<Self> {
        let unreadable = |cause| files::unreadable(path, &cause);
        let (size, mut bytes) = (file.metadata().map_err(unreadable)?.len(), [0; TRAILER]);
        if let Some(at) = size.checked_sub(TRAILER as u64) {
            file.read_exact_at(&mut bytes, at).map_err(unreadable)?;
        }
        let trailer = Trailer::parse(&bytes, path)?;
        if (trailer.entry, trailer.name, trailer.rows)
            != (entry.unwrap_or(trailer.entry), Trailer::hash_name(name), name.rows)
        {
            return Err(damaged(path, "it was written for another entry, or under another name"));
        }
        let (rows, uneven) = (u128::from(trailer.rows), trailer.record_size == UNEVEN);
        let offsets = u128::from(trailer.records_bytes).next_multiple_of(8);
        let numbers = offsets + if uneven { 8 * (rows + 1) } else { 0 };
        let note = numbers + if name.content == Content::Mixed { 8 * rows } else { 0 };
        let checksums = note + u128::from(trailer.note_bytes);
        let blocks = checksums.div_ceil(BLOCK as u128);
        let records_agree = uneven || rows * u128::from(trailer.record_size) == trailer.records_bytes.into();
        if checksums + 4 * blocks + TRAILER as u128 != size.into() || !records_agree {
            return Err(damaged(path, "it is not as long as it was written"));
        }
        let map = os::map(file, size as usize).map_err(unreadable)?;
        MAPS.fetch_add(1, Relaxed);
        Ok(Self {
            map,
            path: path.into(),
            trailer,
            offsets: offsets as usize,
            numbers: numbers as usize,
            note: note as usize,
            checksums: checksums as usize,
            checked: (0..blocks.div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            unchecked: AtomicUsize::new(blocks as usize),
        })
    }

    #[inline]
    fn check(&self, bytes: Range<usize>) -> Result<&[u8]> {
        if self.unchecked.load(Relaxed) > 0 {
            for block in bytes.start / BLOCK..bytes.end.div_ceil(BLOCK) {
                if self.checked[block / 64].load(Relaxed) & 1 << (block % 64) == 0 {
                    self.check_block(block)?;
                }
            }
        }
        Ok(&self.map[bytes])
    }

    #[inline(never)]
    fn check_block(&self, block: usize) -> Result<()> {
        let bytes = &self.map[block * BLOCK..self.checksums.min((block + 1) * BLOCK)];
        if self.map[self.checksums + 4 * block..][..4] != files::checksum(bytes).to_le_bytes() {
            let cause =
                format!("the data at byte {} does not match its checksum, so it is damaged", block * BLOCK);
            return Err(damaged(&self.path, cause));
        }
        if self.checked[block / 64].fetch_or(1 << (block % 64), Relaxed) & 1 << (block % 64) == 0 {
            self.unchecked.fetch_sub(1, Relaxed);
        }
        Ok(())
    }

    pub fn check_all(&self) -> Result<()> {
        const STRETCH: usize = 16 << 20;
        let _ = self.map.advise(memmap2::Advice::Sequential);
        (0..self.checksums).step_by(STRETCH).try_for_each(|start| {
            crate::exec::check()?;
            self.check(start..self.checksums.min(start + STRETCH)).map(drop)
        })
    }

    #[inline]
    fn word(&self, at: usize) -> Result<u64> {
        Ok(u64::from_le_bytes(self.check(at..at + 8)?.try_into().expect("eight bytes")))
    }

    /// Where some consecutive records are. Their bytes are not checked yet.
    #[inline(always)]
    pub fn extent(&self, records: Range<u64>) -> Result<Range<usize>> {
        let start = |record: u64| match self.trailer.record_size {
            UNEVEN => self.word(self.offsets + 8 * record as usize),
            size => Ok(record * size),
        };
        if records.end <= self.trailer.rows {
            let (start, end) = (start(records.start)?, start(records.end)?);
            if start <= end && end <= self.trailer.records_bytes {
                return Ok(start as usize..end as usize);
            }
        }
        Err(damaged(&self.path, "a row is said to be where there is none"))
    }

    /// Points each (span, record) at its checked bytes.
    pub fn read(self: Arc<Self>, wanted: &[(u32, u32)], spans: &mut Spans) -> Result<()> {
        let mut failure = None;
        let place = |&(span, record): &(u32, u32)| {
            let bytes = self
                .extent(record.into()..u64::from(record) + 1)
                .and_then(|bytes| self.check(bytes.clone()).map(|_| bytes));
            bytes.map(|bytes| (span as usize, bytes)).map_err(|error| failure = Some(error)).ok()
        };
        spans.place(self.clone(), wanted.iter().map_while(place));
        failure.map_or(Ok(()), Err)
    }

    /// In a table: some records, as numbers.
    pub fn look_up(&self, rows: &[u64]) -> Result<Vec<u64>> {
        if self.trailer.record_size != 8 || rows.iter().any(|row| *row >= self.trailer.rows) {
            return Err(damaged(&self.path, "it lacks a row"));
        }
        if self.unchecked.load(Relaxed) > 0 {
            rows.iter().try_for_each(|&row| self.word(8 * row as usize).map(drop))?;
        }
        // A loop of nothing but loads lets their cache misses overlap.
        let words = self.map.as_chunks().0;
        Ok(rows.iter().map(|&row| u64::from_le_bytes(words[row as usize])).collect())
    }

    /// In a mixed segment: which row each record is.
    pub fn row_numbers(&self) -> Result<Vec<u64>> {
        Ok(self
            .check(self.numbers..self.note)?
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_le_bytes(*word))
            .collect())
    }

    pub fn note(&self) -> Result<&[u8]> {
        self.check(self.note..self.checksums)
    }

    /// Reads some records from disk, and waits for them if the kernel can do that without risk of a signal.
    pub fn load(&self, bytes: Range<usize>) {
        #[cfg(target_os = "linux")]
        if self.map.advise_range(memmap2::Advice::PopulateRead, bytes.start, bytes.len()).is_ok() {
            return;
        }
        self.hint(bytes);
    }

    /// Starts reading some records from disk, with their checksums.
    pub fn hint(&self, bytes: Range<usize>) {
        // The kernel reads only so much for one request.
        const PIECE: usize = 1 << 20;
        let sums = self.checksums + 4 * (bytes.start / BLOCK)..self.checksums + 4 * bytes.end.div_ceil(BLOCK);
        for range in [sums, bytes].into_iter().skip(usize::from(self.unchecked.load(Relaxed) == 0)) {
            for start in range.clone().step_by(PIECE) {
                let _ = self.map.advise_range(memmap2::Advice::WillNeed, start, PIECE.min(range.end - start));
            }
        }
    }

    pub fn mean_record_size(&self) -> u64 {
        self.trailer.records_bytes / self.trailer.rows.max(1)
    }
}

/// A segment file, which is opened on first use.
pub struct Segment {
    pub name: SegmentName,
    directory: Arc<Path>,
    /// The id of its entry's manifest, unless that is lost.
    entry: Option<u64>,
    mapped: Mutex<Option<Arc<Mapped>>>,
}

impl Segment {
    pub fn new(directory: Arc<Path>, name: SegmentName, entry: Option<u64>) -> Self {
        Self { name, directory, entry, mapped: Mutex::new(None) }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join(self.name.to_string())
    }

    /// Maps it from an open file, which may not have its name yet.
    pub fn adopt(&self, file: &File) -> Result<Arc<Mapped>> {
        let mapped = Arc::new(Mapped::open(file, &self.path(), self.name, self.entry)?);
        Ok(lock(&self.mapped).get_or_insert(mapped).clone())
    }

    pub fn mapped(&self) -> Result<Arc<Mapped>> {
        if let Some(mapped) = &*lock(&self.mapped) {
            return Ok(mapped.clone());
        }
        let file = File::open(self.path()).map_err(|cause| files::unreadable(&self.path(), &cause))?;
        self.adopt(&file).inspect(|_| self.unmap_if_crowded())
    }

    pub fn unmap_if_crowded(&self) {
        if MAPS.load(Relaxed) > MOST_MAPS {
            *lock(&self.mapped) = None;
        }
    }
}

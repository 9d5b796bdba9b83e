//! The names of an entry's files. A segment's name says which rows it holds, so a listing opens nothing.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::order::hash;
use crate::os;

pub const MANIFEST: &str = "manifest.json";
pub const INDEX: &str = "index.json";
pub const CLAIMS: &str = "claims";

/// A file that cannot be traced to a living process is abandoned after this long.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

pub fn unique() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Content {
    /// Consecutive rows, from this one on.
    From(u64),
    /// Rows whose numbers are in the file.
    Mixed,
    /// The location of every row of a finished entry.
    Table,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentName {
    pub content: Content,
    pub rows: u64,
    /// Over a stream, segments belong together only if they come from one run of it, or its continuations.
    pub lineage: u32,
    pub id: u64,
}

impl SegmentName {
    pub fn parse(name: &str) -> Option<Self> {
        let mut fields = name.strip_suffix(".seg")?.split('-');
        let content = match fields.next()? {
            "mixed" => Content::Mixed,
            "table" => Content::Table,
            first => Content::From(first.parse::<i64>().ok()?.try_into().ok()?),
        };
        let rows = fields.next()?.parse::<i64>().ok()?.try_into().ok()?;
        let lineage = u32::from_str_radix(fields.next()?, 16).ok()?;
        let parsed = Self { content, rows, lineage, id: u64::from_str_radix(fields.next()?, 16).ok()? };
        (fields.next().is_none() && (content == Content::Table || rows <= u32::MAX.into())).then_some(parsed)
    }

    /// The row after its last, if its rows are consecutive.
    pub fn end(&self) -> Option<u64> {
        match self.content {
            Content::From(first) => Some(first + self.rows),
            _ => None,
        }
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.content {
            Content::From(first) => write!(f, "{first:012}"),
            Content::Mixed => f.write_str("mixed"),
            Content::Table => f.write_str("table"),
        }?;
        write!(f, "-{}-{:08x}-{:016x}.seg", self.rows, self.lineage, self.id)
    }
}

fn host() -> u32 {
    hash::of_bytes(0, &os::host_identity()) as u32
}

pub fn temporary() -> String {
    format!("{:08x}-{}-{:016x}.tmp", host(), std::process::id(), unique())
}

/// The host and process that made a temporary file.
fn maker(name: &str) -> Option<(u32, u32)> {
    let [host, process, id] = name.strip_suffix(".tmp")?.split('-').collect::<Vec<_>>()[..] else {
        return None;
    };
    u64::from_str_radix(id, 16).ok().filter(|_| id.len() == 16)?;
    Some((u32::from_str_radix(host, 16).ok()?, process.parse().ok()?))
}

pub fn is_old(path: &Path) -> bool {
    let age =
        path.symlink_metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > ABANDONED_AFTER)
}

/// Whether it is a temporary file that nobody will finish.
pub fn is_abandoned(directory: &Path, name: &str) -> bool {
    maker(name).is_some_and(|(on, process)| {
        if on == host() { !os::process_exists(process) } else { is_old(&directory.join(name)) }
    })
}

/// Whether feedline could have written a file of this name. It deletes no others.
pub fn is_ours(name: &str) -> bool {
    [MANIFEST, INDEX, CLAIMS].contains(&name) || SegmentName::parse(name).is_some() || maker(name).is_some()
}

//! Small files that appear whole or not at all, and the errors of a damaged entry.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::name;
use crate::{Error, Result};

pub const FORMAT: u32 = 1;
/// `{"crc32c":"01234567",`: the checksum covers everything after it.
const PREFIX: usize = 21;
const LARGEST_JSON: u64 = 256 << 20;

pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The error for a file of an entry that cannot be used.
pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    let entry = path.parent().unwrap_or(path);
    error!(
        Cache,
        "{}: {cause}. Run `feedline cache verify --repair {}` to drop what is damaged, or delete {}; the next \
         run computes what is missing.",
        path.display(),
        entry.parent().unwrap_or(entry).display(),
        entry.display()
    )
}

pub fn unreadable(path: &Path, cause: &io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::NotFound => damaged(path, "the file is missing, perhaps because the entry was pruned"),
        _ => error!(
            Cache,
            "{}: cannot read it: {cause}. Put that right, or use another directory.",
            path.display()
        )
        .fatal(),
    }
}

pub fn check_format(path: &Path, format: u32) -> Result<()> {
    if format != FORMAT {
        let (path, entry) = (path.display(), path.parent().unwrap_or(path).display());
        return Err(error!(
            Cache,
            "{path}: it is in format {format}, and this feedline reads format {FORMAT}. Upgrade feedline, or \
             delete {entry} to build it anew."
        )
        .fatal());
    }
    Ok(())
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u32,
    }
    let bytes = match fs::metadata(path)
        .and_then(|file| if file.len() > LARGEST_JSON { Ok(Vec::new()) } else { fs::read(path) })
    {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(unreadable(path, &cause)),
    };
    if bytes.split_at_checked(PREFIX).is_none_or(|(prefix, body)| prefix != json_prefix(body).as_bytes()) {
        return Err(damaged(path, "its checksum does not match, so it is damaged or from a newer feedline"));
    }
    let parse_failed = |cause| damaged(path, format_args!("it cannot be understood ({cause})"));
    // The format is the first field, so that the usual case needs no second parse.
    if !bytes[PREFIX..].starts_with(format!("\"format\":{FORMAT},").as_bytes()) {
        check_format(path, serde_json::from_slice::<Versioned>(&bytes).map_err(parse_failed)?.format)?;
    }
    serde_json::from_slice(&bytes).map(Some).map_err(parse_failed)
}

fn json_prefix(body: &[u8]) -> String {
    format!("{{\"crc32c\":\"{:08x}\",", checksum(body))
}

/// Writes a JSON object unless the file exists. Returns false if the file system cannot promise that
/// only one of several writers wins.
pub fn create_json(path: &Path, value: &impl Serialize) -> Result<bool> {
    let fields = serde_json::to_string(value).expect("it is plain data");
    let body = format!("\"format\":{FORMAT},{}\n", &fields[1..]);
    let temporary = path.with_file_name(name::temporary());
    let write = || {
        let mut file = File::create_new(&temporary)?;
        file.write_all((json_prefix(body.as_bytes()) + &body).as_bytes())?;
        file.sync_data()?;
        match fs::hard_link(&temporary, path) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                fs::rename(&temporary, path).map(|()| false)
            }
            _ => Ok(true),
        }
    };
    let written = write();
    let _ = fs::remove_file(&temporary);
    written.map_err(|cause| Error::io("write", path, &cause))
}

/// Makes renames in a directory survive a power cut, where the file system can.
pub fn sync_directory(directory: &Path) {
    let _ = File::open(directory).and_then(|directory| directory.sync_all());
}

/// The names in a directory; none if it does not exist.
pub fn list(directory: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>());
    match names {
        Ok(names) => Ok(names.into_iter().filter_map(|name| name.into_string().ok()).collect()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(cause) => Err(unreadable(directory, &cause)),
    }
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io("delete", path, &cause)),
        _ => Ok(()),
    }
}

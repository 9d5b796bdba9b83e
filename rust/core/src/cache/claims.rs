//! How `build()` calls divide an entry's rows. Claims only save work: nothing is wrong if two overlap.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::{Entry, name};
use crate::{Error, Result, os};

/// Claims are taken over once nobody has shown progress for this long.
const STALLED_AFTER: Duration = Duration::from_secs(5);
const BEAT_EVERY: Duration = Duration::from_millis(200);

/// Its locks end when it is dropped, or with the process.
pub struct Claims {
    /// Absent in memory, where there is nobody to share with.
    file: Option<File>,
    /// Each takeover moves to a fresh set of locks, so that those who wait divide the work again.
    takeovers: u64,
    last_beat: Instant,
    /// What the last sign of progress was, and when it was seen.
    sign: ([u8; 8], Instant),
}

impl Claims {
    /// How many ranges the rows are cut into, at most.
    pub const RANGES: u64 = 4096;

    pub fn open(entry: Option<&Entry>) -> Result<Self> {
        let open = |entry: &Entry| {
            let path = entry.create_directory().map(|()| entry.directory.join(name::CLAIMS))?;
            let opened = File::options().read(true).write(true).create(true).truncate(false).open(&path);
            opened.map_err(|cause| Error::io("create", &path, &cause))
        };
        Ok(Self {
            file: entry.map(open).transpose()?,
            takeovers: 0,
            last_beat: Instant::now(),
            sign: ([0; 8], Instant::now()),
        })
    }

    pub fn try_claim(&self, range: u64) -> bool {
        self.file.as_ref().is_none_or(|file| os::try_lock_byte(file, self.takeovers * Self::RANGES + range))
    }

    /// Tells those who wait that work is going on.
    pub fn beat(&mut self) {
        if self.last_beat.elapsed() > BEAT_EVERY {
            self.last_beat = Instant::now();
            self.sign = (name::unique().to_le_bytes(), self.last_beat);
            self.file.iter().for_each(|file| _ = file.write_all_at(&self.sign.0, 0));
        }
    }

    /// Waits a moment for the others. If they have stalled, their claims no longer count.
    pub fn wait(&mut self) -> Result<()> {
        crate::exec::sleep(Duration::from_millis(25))?;
        let mut sign = [0; 8];
        self.file.iter().for_each(|file| _ = file.read_at(&mut sign, 0));
        if sign != self.sign.0 {
            self.sign = (sign, Instant::now());
        } else if self.sign.1.elapsed() > STALLED_AFTER {
            (self.takeovers, self.sign.1) = (self.takeovers + 1, Instant::now());
        }
        Ok(())
    }
}

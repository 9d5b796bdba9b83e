//! An indexed stage whose work belongs on other threads than its reader's.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::Indexed;
use crate::Result;
use crate::data::Rows;
use crate::exec::{self, Pool, Ring};
use crate::order::Keys;
use crate::process::lock;

pub struct Offload {
    input: Arc<dyn Indexed>,
    /// Without one, the work is native, and moves only if it is announced.
    pool: Option<Pool>,
    announced: Mutex<Option<(Ring<Rows>, VecDeque<Keys>)>>,
}

impl Offload {
    pub fn new(input: Arc<dyn Indexed>, pool: Option<Pool>) -> Self {
        Self { input, pool, announced: Mutex::new(None) }
    }

    fn job(&self, keys: Keys) -> impl FnOnce() -> Result<Rows> + use<> {
        let input = self.input.clone();
        move || input.gather(keys)
    }
}

impl Indexed for Offload {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        // Taken out, so that no lock is held while waiting.
        let announced = lock(&self.announced).take();
        if let Some((mut ring, mut queued)) = announced {
            let mut rows = None;
            for _ in 0..queued.iter().position(|announced| *announced == keys).map_or(0, |found| found + 1) {
                (_, rows) = (queued.pop_front(), ring.pop()?);
            }
            // Announcements that keep missing are dropped, before they pile up.
            *lock(&self.announced) =
                Some((ring, queued)).filter(|(_, queued)| rows.is_some() || queued.len() < 16);
            if let Some(rows) = rows {
                return Ok(rows);
            }
        }
        match &self.pool {
            Some(pool) if !pool.is_current() && (pool.is_by_user() || !exec::is_native_only()) => {
                Ok(Ring::run_all(pool, [self.job(keys)])?.remove(0))
            }
            _ => self.input.gather(keys),
        }
    }

    fn foresee(&self, keys: Keys) {
        self.input.foresee(keys);
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        let pool = Pool::or_default(self.pool.as_ref())?;
        let mut announced = lock(&self.announced);
        let (ring, queued) = announced.get_or_insert_with(|| {
            let mut ring = Ring::new(&pool, pool.size());
            ring.set_consumer_helps(self.pool.is_none());
            (ring, VecDeque::new())
        });
        queued.push_back(keys.clone());
        ring.push(self.job(keys))
    }
}

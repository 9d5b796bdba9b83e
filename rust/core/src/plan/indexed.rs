//! The indexed form of an operator, and the two shapes that most operators have.

use std::sync::Arc;

use super::{Chunk, Cursor, Restart, Site, Stream};
use crate::Result;
use crate::data::Rows;
use crate::exec::Ration;
use crate::order::{Keys, Pass};

pub trait Indexed: Send + Sync {
    /// One row for each key. A bad element is an error among the rows; `Err` gives up on all of them.
    fn gather(&self, keys: Keys) -> Result<Rows>;

    /// Says that exactly these keys will be gathered, so that other threads can start on their part.
    /// Not passing it on costs only time.
    fn announce(&self, _keys: Keys) -> Result<()> {
        Ok(())
    }

    /// Hints that the runs of rows around these keys will be wanted soon, so that a disk can fetch them.
    fn foresee(&self, _keys: Keys) {}
}

/// An operator that only decides which row of its input lands where.
pub struct Reorder<F> {
    input: Arc<dyn Indexed>,
    rewrite: F,
}

impl<F: Fn(Keys) -> Keys + Send + Sync + 'static> Reorder<F> {
    pub fn of(input: &Site, rewrite: F) -> Result<Arc<dyn Indexed>> {
        Ok(Self::over(input.indexed()?, rewrite))
    }

    pub fn over(input: Arc<dyn Indexed>, rewrite: F) -> Arc<dyn Indexed> {
        Arc::new(Self { input, rewrite })
    }
}

impl<F: Fn(Keys) -> Keys + Send + Sync> Indexed for Reorder<F> {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        self.input.gather((self.rewrite)(keys))
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        self.input.announce((self.rewrite)(keys))
    }

    fn foresee(&self, keys: Keys) {
        self.input.foresee((self.rewrite)(keys));
    }
}

/// An operator that makes each row from the input's row with the same key. It gets both forms from that.
pub struct Transform<I, F> {
    input: I,
    change: F,
}

impl<F: Fn(Rows, &Keys) -> Result<Rows> + Send + Sync + 'static> Transform<(), F> {
    pub fn indexed(input: Arc<dyn Indexed>, change: F) -> Arc<dyn Indexed> {
        Arc::new(Transform { input, change })
    }

    /// For a step that may make much less of its input's rows than they are.
    pub fn rationed(input: &Site, change: F) -> Result<Arc<dyn Indexed>> {
        if !input.node.writes_rows() {
            return Ok(Self::indexed(input.indexed()?, change));
        }
        let ration = Ration::new(input.lane().pool.map_or(1, |pool| pool.size()));
        Ok(Arc::new(Transform { input: (input.indexed()?, ration), change }))
    }

    /// Its marks are those of `input`, which `Site::open_aligned_input` opens.
    pub fn stream(input: Cursor, pass: Pass, change: F) -> Box<dyn Stream> {
        Box::new(Transform { input: (input, pass), change })
    }
}

impl<F: Fn(Rows, &Keys) -> Result<Rows> + Send + Sync> Indexed for Transform<Arc<dyn Indexed>, F> {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        (self.change)(self.input.gather(keys.clone())?, &keys)
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        self.input.announce(keys)
    }

    fn foresee(&self, keys: Keys) {
        self.input.foresee(keys);
    }
}

impl<F: Fn(Rows, &Keys) -> Result<Rows> + Send + Sync> Indexed for Transform<(Arc<dyn Indexed>, Ration), F> {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let ((input, ration), mut parts, mut start) = (&self.input, Vec::new(), 0);
        while start < keys.len() {
            let piece = keys.slice(start..keys.len().min(start + ration.rows()));
            let rows = input.gather(piece.clone())?;
            ration.observe(rows.len(), rows.bytes());
            start += piece.len();
            parts.push((self.change)(rows, &piece)?);
        }
        Rows::concat(parts)
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        // Announcing all of many pieces would have them all made at once.
        if keys.len() <= self.input.1.rows() { self.input.0.announce(keys) } else { Ok(()) }
    }

    fn foresee(&self, keys: Keys) {
        self.input.0.foresee(keys);
    }
}

impl<F: Fn(Rows, &Keys) -> Result<Rows> + Send> Stream for Transform<(Cursor, Pass), F> {
    fn next(&mut self, want: usize) -> Chunk {
        let (input, pass) = &mut self.input;
        let start = input.position();
        let Some(rows) = input.next_rationed(want)? else { return Ok(None) };
        (self.change)(rows, &Keys::range(*pass, start..input.position())).map(Some)
    }

    fn skip(&mut self, count: u64) -> Result<u64> {
        self.input.0.skip(count)
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        self.input.0.mark().restart
    }
}

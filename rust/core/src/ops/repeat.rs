//! `repeat`.

use std::sync::Arc;

use super::share::Share;
use crate::Result;
use crate::data::Rows;
use crate::order::{Keys, Pass};
use crate::plan::{
    Chunk, Cursor, Dataset, Effort, Indexed, Length, Mark, Node, Op, Options, Reorder, Restart, Site, Stream,
    Traits,
};

pub fn repeat(input: Dataset, count: Option<i64>, options: Options) -> Result<Dataset> {
    Node::new(Repeat { count: super::count("count", count.unwrap_or(-1))? }, vec![input], options)
}

pub struct Repeat {
    count: Option<u64>,
}

impl Repeat {
    pub fn is_endless(&self) -> bool {
        self.count.is_none()
    }
}

impl Op for Repeat {
    fn kind(&self) -> &'static str {
        "repeat"
    }

    fn traits(&self) -> Traits {
        Traits { keeps_steps: true, divisible: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        self.count.map(|count| count.to_string()).unwrap_or_default()
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(match (node.input().length(effort)?, self.count) {
            (Length::Finite(0), _) | (_, Some(0)) => Length::Finite(0),
            (_, None) => Length::Infinite,
            (length, Some(count)) => length.map(|length| length.saturating_mul(count)),
        })
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let input = site.input();
        match input.length()?.unwrap_or(Length::LIMIT) {
            0 => Ok(Arc::new(Empty)),
            length => Reorder::of(&input, move |keys| keys.into_rounds(length)),
        }
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let shares = site.node.all().into_iter().filter_map(|node| node.op_as::<Share>());
        let (ranks, random) =
            (shares.map(Share::world_size).max().unwrap_or(1), site.node.counting().next().is_some());
        let patience = match (random, self.count) {
            (true, Some(_)) => u64::MAX,
            // By chance, a rank's share is empty this often in a row once in 10^17 times.
            (true, None) if ranks > 1 => 40 * ranks,
            _ => ranks,
        };
        let mut rounds = Rounds {
            input: site.input(),
            pass,
            count: self.count,
            round: Restart::number(from, 0)?,
            current: Err(Restart::input(from, 0)?),
            empty_rounds: 0,
            patience,
            skipped: site.env.run.skipped(),
        };
        // If the input cannot be replayed, that is due now.
        rounds.cursor()?;
        Ok(Box::new(rounds))
    }
}

/// Only a stage that was built on the promise of an endless input asks it for rows.
struct Empty;

impl Indexed for Empty {
    fn gather(&self, _keys: Keys) -> Result<Rows> {
        fail!(Value, "its input has turned out to be empty, so it is not endless. Leave that dataset out.")
    }
}

struct Rounds {
    input: Site,
    pass: Pass,
    count: Option<u64>,
    round: u64,
    /// This round, or where it is to be opened.
    current: Result<Cursor, Mark>,
    empty_rounds: u64,
    /// After this many empty rounds in a row, all are. A rank's share takes a while to come round.
    patience: u64,
    /// How many elements had been skipped when the empty rounds began.
    skipped: u64,
}

impl Rounds {
    fn cursor(&mut self) -> Result<Option<&mut Cursor>> {
        if self.count.is_some_and(|count| self.round >= count) || self.empty_rounds >= self.patience {
            return Ok(None);
        }
        if let Err(mark) = &self.current {
            self.current = Ok(self.input.open(self.pass.round(self.round), mark)?);
        }
        Ok(self.current.as_mut().ok())
    }
}

impl Stream for Rounds {
    fn next(&mut self, want: usize) -> Chunk {
        let Some(cursor) = self.cursor()? else { return Ok(None) };
        if let Some(rows) = cursor.next(want)? {
            return Ok(Some(rows));
        }
        let (empty, skipped) = (cursor.position() == 0, self.input.env.run.skipped());
        (self.empty_rounds, self.skipped) =
            if empty { (self.empty_rounds + 1, self.skipped) } else { (0, skipped) };
        if self.empty_rounds >= self.patience && self.patience > 1 && skipped > self.skipped {
            fail!(Data, "every element of a whole pass failed. The log has their errors.");
        }
        (self.round, self.current) = (self.round + 1, Err(Mark::default()));
        Ok(Some(Rows::default()))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [self.round], [self.current.as_ref().map_or_else(Mark::clone, Cursor::mark)])
    }
}

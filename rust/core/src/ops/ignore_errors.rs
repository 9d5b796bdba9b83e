//! `ignore_errors`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Repeat;

use crate::host::{self, Level};
use crate::order::Pass;
use crate::plan::{
    Chunk, Cursor, Dataset, Effort, Length, Node, Op, Options, Restart, Run, Site, Stream, Traits,
};
use crate::{Error, Result};

/// In an endless input whose passes have no known length, this many failures in a row count as a whole pass.
const HOPELESS: u64 = 10_000;

pub fn ignore_errors(input: Dataset, max_errors: Option<i64>, options: Options) -> Result<Dataset> {
    let limit = max_errors.map(|limit| {
        u64::try_from(limit).map_err(|_| error!(Value, "max_errors must be 0 or more, not {limit}."))
    });
    Node::new(IgnoreErrors { limit: limit.transpose()? }, vec![input], options)
}

pub(super) struct IgnoreErrors {
    limit: Option<u64>,
}

/// How many failures in a row are sure to hold a whole pass of an input that never ends.
fn hopeless(input: &Node) -> Result<u64> {
    if input.length(Effort::Known)? != Length::Infinite {
        return Ok(u64::MAX);
    }
    let repeats =
        input.all().into_iter().filter(|node| node.op_as::<Repeat>().is_some_and(Repeat::is_endless));
    let passes: Vec<_> = repeats.map(|node| node.input().length(Effort::Known)).collect::<Result<_>>()?;
    let longest =
        passes.iter().map(|pass| pass.finite().map_or(HOPELESS, |length| length.saturating_mul(2))).max();
    // A few failures in a row in a tiny dataset may be chance.
    Ok(longest.unwrap_or(HOPELESS).max(100))
}

impl Op for IgnoreErrors {
    fn kind(&self) -> &'static str {
        "ignore_errors"
    }

    fn traits(&self) -> Traits {
        Traits { sequential: true, divisible: true, ..Traits::default() }
    }

    fn remarks(&self, _node: &Node) -> String {
        self.limit.map(|limit| format!("at most {limit} errors")).unwrap_or_default()
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.uncounted())
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let skipped = site.env.run.skips_of(&site.node);
        if from.is_some() {
            skipped.store(Restart::number(from, 0)?, Ordering::Relaxed);
        }
        // One rank's share of a small pass may well be all bad, so there `repeat` judges several rounds.
        let whole_pass = !site.node.all().iter().any(|node| node.op_as::<super::share::Share>().is_some());
        Ok(Box::new(Tolerant {
            input: site.open_input(pass, from)?,
            limit: self.limit,
            label: site.node.label().clone(),
            run: site.env.run.clone(),
            hopeless: hopeless(site.node.input())?,
            whole_pass,
            skipped,
            delivered: Restart::start(from),
            in_a_row: 0,
            latest: None,
            verdict: None,
        }))
    }
}

struct Tolerant {
    input: Cursor,
    limit: Option<u64>,
    label: Arc<str>,
    run: Arc<Run>,
    hopeless: u64,
    whole_pass: bool,
    skipped: Arc<AtomicU64>,
    delivered: u64,
    in_a_row: u64,
    latest: Option<Error>,
    /// Once it has given up: why, and the restart from before that.
    verdict: Option<(Error, Option<Arc<Restart>>)>,
}

impl Tolerant {
    fn all_failed(&self, error: &Error) -> Error {
        error.clone().fatal().noted(format_args!("{}: every element of a whole pass failed", self.label))
    }

    /// Skips an element, or gives the error to raise instead.
    fn pass_over(&mut self, error: &Error) -> Result<Option<Error>> {
        if !error.is_skippable() {
            return Ok(Some(error.clone()));
        }
        if let Some(limit) = self.limit.filter(|limit| self.skipped.load(Ordering::Relaxed) >= *limit) {
            return Ok(Some(
                error
                    .clone()
                    .fatal()
                    .noted(format_args!("{}: more than max_errors={limit} elements failed", self.label)),
            ));
        }
        self.skipped.fetch_add(1, Ordering::Relaxed);
        self.run.count_nested_skip();
        host::log(Level::Warning, &format!("{} skipped an element: {error}", self.label))?;
        (self.in_a_row, self.latest) = (self.in_a_row + 1, Some(error.clone()));
        Ok((self.in_a_row >= self.hopeless).then(|| self.all_failed(error)))
    }
}

impl Stream for Tolerant {
    fn next(&mut self, want: usize) -> Chunk {
        if let Some((error, _)) = &self.verdict {
            return Err(error.clone());
        }
        let before = self.restart(self.delivered);
        let Some(rows) = self.input.next(want)? else {
            let hopeless = self.latest.as_ref().filter(|_| self.delivered == 0 && self.whole_pass);
            return hopeless.map_or(Ok(None), |error| Err(self.all_failed(error)));
        };
        let mut next_row = 0;
        for (row, error) in rows.faults() {
            if *row > next_row {
                self.in_a_row = 0;
            }
            next_row = row + 1;
            if let Some(error) = self.pass_over(error)? {
                self.verdict = Some((error, before));
                return Ok(Some(rows.slice(0..*row).split_faults().0));
            }
        }
        if next_row < rows.len() {
            self.in_a_row = 0;
        }
        let (good, _) = rows.split_faults();
        self.delivered += good.len() as u64;
        Ok(Some(good))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        match &self.verdict {
            Some((_, before)) => before.clone(),
            None => Restart::new(position, [self.skipped.load(Ordering::Relaxed)], [self.input.mark()]),
        }
    }
}

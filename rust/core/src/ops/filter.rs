//! `filter` and `take_while`.

use std::path::Path;
use std::sync::Arc;

use super::{Answer, Function};
use crate::Result;
use crate::data::Rows;
use crate::order::Pass;
use crate::plan::{Chunk, Cursor, Dataset, Effort, Length, Node, Op, Options, Restart, Site, Stream, Traits};

pub fn filter(input: Dataset, predicate: Arc<dyn Function>, options: Options) -> Result<Dataset> {
    Node::new(Filter { predicate, stops: false }, vec![input], options)
}

pub fn take_while(input: Dataset, predicate: Arc<dyn Function>, options: Options) -> Result<Dataset> {
    Node::new(Filter { predicate, stops: true }, vec![input], options)
}

/// The function's answer for each row, or the row's error, which may be the function's.
pub(super) fn ask(
    function: &dyn Function,
    rows: &Rows,
    answer: Answer,
    stage: &str,
    start: u64,
) -> Result<Vec<Result<i64>>> {
    let (good, _) = rows.share().split_faults();
    let mut answers = if good.is_empty() { Vec::new() } else { function.ask(good, answer)? }.into_iter();
    let answer = |row| match rows.locate(row) {
        Ok(_) => answers.next().unwrap_or(Ok(0)).map_err(|e| e.at_element(stage, start + row as u64)),
        Err(error) => Err(error.clone()),
    };
    Ok((0..rows.len()).map(answer).collect())
}

#[derive(Clone)]
struct Filter {
    predicate: Arc<dyn Function>,
    /// Whether the first rejected element ends the dataset.
    stops: bool,
}

impl Op for Filter {
    fn kind(&self) -> &'static str {
        if self.stops { "take_while" } else { "filter" }
    }

    fn traits(&self) -> Traits {
        Traits { python: true, sequential: true, divisible: !self.stops, ..Traits::default() }
    }

    fn remarks(&self, _node: &Node) -> String {
        format!("calls {}", self.predicate.name())
    }

    fn contents(&self, cache_directory: &Path) -> Result<String> {
        self.predicate.fingerprint(cache_directory)
    }

    fn length(&self, _node: &Node, _effort: Effort) -> Result<Length> {
        Ok(Length::Unknown)
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let (input, stopped) = (site.open_input(pass, from)?, Restart::number(from, 0)? == 1);
        Ok(Box::new(Filtered { filter: self.clone(), input, label: site.node.label().clone(), stopped }))
    }
}

struct Filtered {
    filter: Filter,
    input: Cursor,
    label: Arc<str>,
    stopped: bool,
}

impl Stream for Filtered {
    fn next(&mut self, want: usize) -> Chunk {
        let start = self.input.position();
        let Some(rows) = (if self.stopped { None } else { self.input.next_rationed(want)? }) else {
            return Ok(None);
        };
        let (mut kept, mut faults) = (Vec::new(), Vec::new());
        let wanted = if self.filter.stops { Answer::TruthUntilFalse } else { Answer::Truth };
        for (row, answer) in
            ask(&*self.filter.predicate, &rows, wanted, &self.label, start)?.into_iter().enumerate()
        {
            match answer {
                Ok(0) if self.filter.stops => {
                    self.stopped = true;
                    break;
                }
                Ok(0) => {}
                Ok(_) => kept.push(row as u64),
                Err(error) => faults.push((kept.len() + faults.len(), error)),
            }
        }
        Ok(Some(rows.thinned(kept)?.with_faults(faults)))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [self.stopped.into()], [self.input.mark()])
    }
}

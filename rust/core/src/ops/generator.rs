//! `from_generator`. It resumes by running the generator again, up to where it was.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::{Elements, Generator};
use crate::data::{Collector, Placement, Schema};
use crate::order::{Pass, hash};
use crate::plan::{Chunk, Dataset, Effort, Lane, Length, Node, Op, Options, Restart, Site, Stream, Traits};
use crate::{Error, Result};

pub fn from_generator(generator: Arc<dyn Generator>, mut options: Options) -> Result<Dataset> {
    let schema = Arc::new(options.expected.take().map_or_else(OnceLock::new, OnceLock::from));
    Node::new(FromGenerator { generator, schema }, vec![], options)
}

struct FromGenerator {
    generator: Arc<dyn Generator>,
    schema: Arc<OnceLock<Schema>>,
}

impl Op for FromGenerator {
    fn kind(&self) -> &'static str {
        "from_generator"
    }

    fn traits(&self) -> Traits {
        Traits { python: true, sequential: true, ..Traits::default() }
    }

    fn remarks(&self, _node: &Node) -> String {
        format!("calls {}", self.generator.name())
    }

    fn contents(&self, _cache_directory: &Path) -> Result<String> {
        fail!(
            Value,
            "a cache on disk cannot tell whether a generator's output has changed. Name the entry yourself, as \
             in cache(directory, key=\"v1\"), and change the key when the data does."
        )
    }

    fn check_contents(&self, cache_directory: &Path) -> Result<()> {
        self.contents(cache_directory).map(drop)
    }

    fn length(&self, _node: &Node, _effort: Effort) -> Result<Length> {
        Ok(Length::Unknown)
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        Site::learnt_schema(node, effort, &self.schema)
    }

    fn lane(&self, _site: &Site, inputs: Lane) -> Lane {
        Lane { bound: true, live: true, ..inputs }
    }

    fn stream(&self, site: &Site, _pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let mut running = Running {
            elements: self.generator.start().map_err(Error::fatal)?,
            schema: self.schema.clone(),
            label: site.node.label().clone(),
            placement: site.env.placement,
            position: 0,
            history: site.env.checks_replay.then_some(0),
            failure: None,
        };
        let start = Restart::start(from);
        let same = running.skip(start)? == start && from.is_none_or(|from| from.numbers == running.proof());
        if !same {
            fail!(State, "the generator does not give the same first {start} elements as before.");
        }
        Ok(Box::new(running))
    }
}

struct Running {
    elements: Box<dyn Elements>,
    schema: Arc<OnceLock<Schema>>,
    label: Arc<str>,
    placement: Placement,
    position: u64,
    /// A hash of the elements so far.
    history: Option<u64>,
    /// Raised once the elements before it are out. The generator is over, which must not pass for its end.
    failure: Option<Error>,
}

impl Running {
    fn proof(&self) -> Vec<u64> {
        self.history.into_iter().collect()
    }
}

impl Stream for Running {
    fn next(&mut self, want: usize) -> Chunk {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let mut out = Collector::new(&self.schema, want, self.placement);
        let pulled = self.elements.pull(want, &mut out);
        let start = self.position;
        let rows = out.finish().blame(&self.label, |row| start + row as u64);
        self.position += rows.len() as u64;
        if let Some(history) = &mut self.history {
            for row in 0..rows.len() - rows.faults().len() {
                *history =
                    rows.columns().iter().fold(*history, |seed, c| hash::of_bytes(seed, c.cell(row).bytes));
            }
        }
        match pulled {
            Err(error) if !error.is_in_order() => return Err(error),
            Err(error) => self.failure = Some(error.fatal().at_element(&self.label, self.position)),
            Ok(()) if rows.is_empty() => return Ok(None),
            Ok(()) => {}
        }
        Ok(Some(rows))
    }

    fn restart(&self, _position: u64) -> Option<Arc<Restart>> {
        self.history.and_then(|_| Restart::new(self.position, self.proof(), []))
    }
}

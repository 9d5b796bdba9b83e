//! `bucket_by_sequence_length`.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use super::batching::{Batcher, Padder};
use super::{Answer, Function, flag};
use crate::Result;
use crate::data::{Rows, Schema};
use crate::order::Pass;
use crate::plan::{
    Dataset, Effort, Held, Length, Making, Node, Op, Options, Overlapped, Planner, Queue, Restart, Site,
    Stream, Traits,
};

const PINNED_CHUNKS: usize = 16;

#[derive(Clone)]
pub struct BucketOptions {
    /// Without one, an element's length is the first dimension of its first leaf that has one.
    pub length: Option<Arc<dyn Function>>,
    pub boundaries: Vec<i64>,
    pub batch_sizes: Vec<i64>,
    /// `None` is `no_padding`.
    pub padder: Option<Padder>,
    pub pad_to_boundary: bool,
    pub drop_remainder: bool,
}

pub fn bucket_by_sequence_length(input: Dataset, how: BucketOptions, options: Options) -> Result<Dataset> {
    if how.batch_sizes.len() != how.boundaries.len() + 1 {
        fail!(
            Value,
            "{} bucket_boundaries need {} bucket_batch_sizes, not {}.",
            how.boundaries.len(),
            how.boundaries.len() + 1,
            how.batch_sizes.len()
        );
    }
    if !how.boundaries.is_sorted() {
        fail!(Value, "bucket_boundaries must be in increasing order: {:?}.", how.boundaries);
    }
    how.batch_sizes.iter().try_for_each(|size| super::size("each of bucket_batch_sizes", *size).map(drop))?;
    Node::new(Bucket(Arc::new(how)), vec![input], options)
}

struct Bucket(Arc<BucketOptions>);

impl Op for Bucket {
    fn kind(&self) -> &'static str {
        "bucket_by_sequence_length"
    }

    fn traits(&self) -> Traits {
        let python = self.0.length.is_some();
        Traits {
            python,
            heavy: true,
            stacks: true,
            sequential: true,
            divisible: true,
            drops_remainder: self.0.drop_remainder,
            ..Traits::default()
        }
    }

    fn arguments(&self) -> String {
        let how = &self.0;
        let padding = how.padder.as_ref().map_or(", no_padding=True".into(), Padder::arguments);
        let flags = [
            flag(how.pad_to_boundary, ", pad_to_bucket_boundary=True"),
            flag(how.drop_remainder, ", drop_remainder=True"),
        ];
        format!("{:?}, {:?}{padding}{}", how.boundaries, how.batch_sizes, flags.concat())
    }

    fn remarks(&self, _node: &Node) -> String {
        self.0.length.iter().map(|function| format!("calls {}", function.name())).collect()
    }

    fn contents(&self, cache_directory: &Path) -> Result<String> {
        self.0.length.iter().map(|function| function.fingerprint(cache_directory)).collect()
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.uncounted())
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let Some(schema) = node.input().schema(effort)? else { return Ok(None) };
        let sizes = &self.0.batch_sizes;
        let size = (self.0.drop_remainder && sizes.iter().all(|size| *size == sizes[0]))
            .then_some(sizes[0] as usize);
        Ok(Some(
            self.0.padder.as_ref().map_or(Ok(schema.clone()), |padder| padder.padded(schema))?.stacked(size),
        ))
    }

    /// The input is read again from the oldest element that was waiting in a bucket.
    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let mut stream = Buckets {
            how: self.0.clone(),
            input: site.input().queue(pass, &Restart::input(from, 0)?)?,
            stacker: Arc::new(BucketStacker {
                how: self.0.clone(),
                batcher: Batcher::new(site, self.0.padder.clone(), None)?,
                known: site.node.input().schema(Effort::Known)?,
            }),
            chunks: 0,
            old_before: 0,
            choices: VecDeque::new(),
            waiting: vec![Vec::new(); self.0.batch_sizes.len()],
        };
        while stream.input.position() < Restart::number(from, 0)? {
            let (row, bucket) = stream.read()?.ok_or_else(Restart::malformed)?;
            if let Ok(bucket) = bucket
                && row.position() >= Restart::number(from, 1 + bucket)?
            {
                stream.waiting[bucket].push(row);
            }
        }
        Overlapped::copying(site, stream, Restart::start(from))
    }
}

/// A bucket's number and its rows, or a bad element's error.
type Emptied = Result<(usize, Vec<Held>)>;

struct Buckets {
    how: Arc<BucketOptions>,
    input: Queue,
    stacker: Arc<BucketStacker>,
    /// How many chunks have been read, and where the input was at the latest multiple of `PINNED_CHUNKS`.
    chunks: usize,
    old_before: u64,
    /// The lengths of the rows at hand in `input`.
    choices: VecDeque<Result<i64>>,
    waiting: Vec<Vec<Held>>,
}

/// The first dimension of the first leaf that has one.
fn natural_length(rows: &Rows, row: usize) -> Result<i64> {
    let row = rows.locate(row).map_err(Clone::clone)?;
    let length = rows.columns().iter().find_map(|column| column.extents().shape(row).first());
    length
        .map(|length| *length as i64)
        .ok_or_else(|| error!(Type, "the elements have no array whose length to go by."))
}

impl Buckets {
    fn read(&mut self) -> Result<Option<(Held, Result<usize>)>> {
        if self.choices.is_empty() && self.input.fill(1)? == 1 {
            self.unpin_old_rows()?;
            let rows = self.input.view(0, self.input.at_hand())?;
            self.choices = match &self.how.length {
                Some(function) => super::filter::ask(
                    &**function,
                    &rows,
                    Answer::Integer,
                    &self.stacker.batcher.label,
                    self.input.position(),
                )?
                .into(),
                None => (0..rows.len()).map(|row| natural_length(&rows, row)).collect(),
            };
        }
        let (Some(length), Some(row)) = (self.choices.pop_front(), self.input.pop()?) else {
            return Ok(None);
        };
        let boundaries = &self.how.boundaries;
        let bucket = length.and_then(|length| match boundaries.partition_point(|boundary| *boundary <= length) {
            last if last == boundaries.len() && self.how.pad_to_boundary => {
                let error = error!(Data, "its length is {length}, but pad_to_bucket_boundary needs all to be below the last boundary.");
                Err(error.at_element(&self.stacker.batcher.label, row.position()))
            }
            bucket => Ok(bucket),
        });
        Ok(Some((row, bucket)))
    }

    /// A row that waits for long would pin its whole chunk, so it gets a copy of its own.
    fn unpin_old_rows(&mut self) -> Result<()> {
        self.chunks += 1;
        if self.chunks.is_multiple_of(PINNED_CHUNKS) {
            let old_before = std::mem::replace(&mut self.old_before, self.input.position());
            self.waiting
                .iter_mut()
                .flatten()
                .filter(|row| row.position() < old_before)
                .try_for_each(Held::unpin)?;
        }
        Ok(())
    }

    fn next_batch(&mut self) -> Result<Option<Emptied>> {
        while let Some((row, bucket)) = self.read()? {
            let Ok(bucket) = bucket else { return Ok(Some(bucket.map(|bucket| (bucket, Vec::new())))) };
            self.waiting[bucket].push(row);
            if self.waiting[bucket].len() as i64 >= self.how.batch_sizes[bucket] {
                return Ok(Some(Ok((bucket, std::mem::take(&mut self.waiting[bucket])))));
            }
        }
        let rest = self.waiting.iter().position(|rows| !rows.is_empty() && !self.how.drop_remainder);
        Ok(rest.map(|bucket| Ok((bucket, std::mem::take(&mut self.waiting[bucket])))))
    }
}

struct BucketStacker {
    how: Arc<BucketOptions>,
    batcher: Batcher,
    known: Option<Schema>,
}

impl BucketStacker {
    fn stack(&self, bucket: usize, held: &[Held]) -> Result<Rows> {
        let (rows, sizes) = (Held::collect(held)?, std::iter::once(held.len()));
        let position_of = |row: usize| held[row].position();
        let Some(padder) = self.how.padder.as_ref().filter(|_| self.how.pad_to_boundary) else {
            return self.batcher.stack(rows, sizes, &position_of);
        };
        let (mut rules, longest) =
            (padder.rules(|| rows.outline())?.to_vec(), (self.how.boundaries[bucket] - 1).max(0));
        for (leaf, (rule, column)) in rules.iter_mut().zip(rows.columns()).enumerate() {
            rule.shape.resize(column.rank(), None);
            for (axis, dim) in rule.shape.iter_mut().enumerate() {
                let fixed = self.known.as_ref().and_then(|schema| schema.leaves[leaf].shape[axis]);
                *dim = dim.or(fixed).or(Some(longest as usize));
            }
        }
        self.batcher.stack_padded(rows, sizes, Some(&rules), &position_of)
    }
}

impl Planner for Buckets {
    fn plan(&mut self, want: usize) -> Result<Option<(usize, Making)>> {
        let batches: Vec<_> =
            std::iter::from_fn(|| self.next_batch().transpose()).take(want).collect::<Result<_>>()?;
        let (len, stacker) = (batches.len(), self.stacker.clone());
        let stack = move |batch: Emptied| match batch {
            Ok((bucket, held)) => stacker.stack(bucket, &held),
            Err(error) => Ok(Rows::failed(1, &error)),
        };
        let make = move || Rows::concat(batches.into_iter().map(stack).collect::<Result<_>>()?);
        Ok((len > 0).then(|| (len, Box::new(make) as Making)))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        let read = self.input.position();
        let firsts = self.waiting.iter().map(|rows| rows.first().map_or(read, Held::position));
        let oldest = self.waiting.iter().filter_map(|rows| rows.first()).min_by_key(|row| row.position());
        let numbers: Vec<_> = std::iter::once(read).chain(firsts).collect();
        Restart::new(position, numbers, [oldest.map_or_else(|| self.input.mark(), Held::mark)])
    }
}

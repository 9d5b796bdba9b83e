//! `pack`: rows of tokens, end to end, in rows of one length.

use std::ops::Range;
use std::sync::Arc;

use super::batching::Padder;
use crate::data::stack::{self, Padding};
use crate::data::{DType, Key, Nest, Placement, Rows, Schema, Spec, Writer};
use crate::order::Pass;
use crate::plan::{
    Chunk, Dataset, Effort, Held, Length, Node, Op, Options, Queue, Restart, Site, Stream, Traits,
};
use crate::{Error, Result};

/// Each of `lengths` is a field and its packed length; a single one without a key packs plain arrays.
pub fn pack(
    input: Dataset,
    lengths: Vec<(Option<String>, i64)>,
    split: bool,
    padder: Padder,
    options: Options,
) -> Result<Dataset> {
    if lengths.is_empty() {
        fail!(Value, "pack() needs the length of at least one field.");
    }
    let field = |(key, length): (Option<String>, i64)| Ok((key, super::size("length", length)?));
    let fields = lengths.into_iter().map(field).collect::<Result<_>>()?;
    Node::new(Pack { fields, split, padder }, vec![input], options)
}

#[derive(Clone)]
struct Pack {
    fields: Vec<(Option<String>, usize)>,
    split: bool,
    padder: Padder,
}

/// How the input's leaves become the output's.
struct Layout {
    /// For each field, its leaf in the input.
    sources: Vec<usize>,
    /// For each leaf of the output: three times its field, plus 0 for tokens, 1 for segments, 2 for positions.
    outputs: Vec<usize>,
    schema: Schema,
    padding: Vec<Padding>,
}

impl Pack {
    fn layout(&self, input: &Schema) -> Result<Layout> {
        let (mut sources, mut entries, mut specs) = (Vec::new(), Vec::new(), Vec::new());
        for (key, length) in &self.fields {
            let leaves = match key {
                Some(key) => input.nest.field(&Key::Str(key.clone()))?.1,
                None => 0..input.leaves.len(),
            };
            let tokens = match &input.leaves[leaves.clone()] {
                [leaf] if leaf.shape.len() == 1 && !leaf.dtype.is_string() => leaf.dtype,
                _ => fail!(
                    Type,
                    "pack() takes one-dimensional arrays of numbers, but the elements are {input}. For a dict, give \
                     the length of each field to pack, as in pack({{\"tokens\": 512}})."
                ),
            };
            sources.push(leaves.start);
            let names = match key {
                Some(key) => [key.clone(), format!("{key}_segment_ids"), format!("{key}_positions")],
                None => ["tokens", "segment_ids", "positions"].map(String::from),
            };
            for (name, dtype) in names.into_iter().zip([tokens, DType::INT32, DType::INT32]) {
                if entries.iter().any(|(key, _, _)| *key == Key::Str(name.clone())) {
                    fail!(Value, "two of the packed fields would be called {name:?}. Rename one.");
                }
                entries.push((Key::Str(name), Nest::Leaf, specs.len()));
                specs.push(Spec::fixed(dtype, &[*length]));
            }
        }
        // Only the packed fields get a pad value, since the others may be of any type.
        let packed = self
            .fields
            .iter()
            .zip(&sources)
            .map(|((key, _), &leaf)| (Key::Str(key.clone().unwrap_or_default()), Nest::Leaf, leaf));
        let (packed_nest, packed_leaves) = Nest::dict(packed);
        let packed =
            Schema::new(packed_nest, packed_leaves.iter().map(|&leaf| input.leaves[leaf].clone()).collect());
        let rules = self.padder.rules(|| Some(packed))?;
        let padding = sources
            .iter()
            .map(|leaf| rules[packed_leaves.iter().position(|l| l == leaf).unwrap_or(0)].clone())
            .collect();
        let (nest, outputs) = Nest::dict(entries);
        let schema = Schema::new(nest, outputs.iter().map(|&output| specs[output].clone()).collect());
        Ok(Layout { sources, outputs, schema, padding })
    }
}

impl Op for Pack {
    fn kind(&self) -> &'static str {
        "pack"
    }

    fn traits(&self) -> Traits {
        Traits { heavy: true, sequential: true, divisible: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        let field = |(key, length): &(Option<String>, usize)| {
            key.iter().map(|key| format!("{key:?}: ")).collect::<String>() + &length.to_string()
        };
        let fields: Vec<_> = self.fields.iter().map(field).collect();
        format!(
            "{}{}{}",
            fields.join(", "),
            if self.split { "" } else { ", split=False" },
            self.padder.arguments()
        )
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.uncounted())
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        node.input().schema(effort)?.map(|input| Ok(self.layout(&input)?.schema)).transpose()
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Packer {
            pack: self.clone(),
            input: site.input().queue(pass, &Restart::input(from, 0)?)?,
            label: site.node.label().clone(),
            placement: site.env.placement,
            layout: None,
            taken: Restart::number(from, 0)? as usize,
        }))
    }
}

struct Packer {
    pack: Pack,
    input: Queue,
    label: Arc<str>,
    placement: Placement,
    layout: Option<Layout>,
    /// How many tokens of the element at the front of the queue are packed already.
    taken: usize,
}

/// An element, and which of its tokens are in a row. A field that is shorter stops early.
type Segment = (Held, Range<usize>);

impl Packer {
    /// The number of tokens in each field.
    fn lengths(&mut self, element: &Held) -> Result<crate::data::Shape> {
        let row = element.locate().map_err(Clone::clone)?;
        if self.layout.is_none() {
            self.layout = element.rows().outline().map(|input| self.pack.layout(&input)).transpose()?;
        }
        let sources = &self.layout.as_ref().expect("the row is good").sources;
        Ok(sources.iter().map(|&leaf| element.rows().columns()[leaf].extents().shape(row)[0]).collect())
    }

    /// Chooses the next row's segments, or passes over a bad element and gives its error.
    fn choose(&mut self, segments: &mut Vec<Segment>) -> Result<Option<Error>> {
        let mut room: crate::data::Shape = self.pack.fields.iter().map(|(_, length)| *length).collect();
        while let Some(element) = self.input.peek()? {
            let lengths = match self.lengths(&element) {
                Ok(lengths) => lengths,
                Err(error) => return Ok(self.refuse(segments, &element, error)),
            };
            let longest = lengths.iter().copied().max().unwrap_or(0);
            let fits =
                lengths.iter().zip(&room).all(|(length, room)| length.saturating_sub(self.taken) <= *room);
            // Fields can be cut only where they line up token for token, or when a row of its own is too short.
            let aligned = lengths.iter().all(|length| *length == longest);
            let end = match room.iter().min() {
                _ if fits => longest,
                Some(&least) if self.pack.split && least > 0 && (aligned || segments.is_empty()) => {
                    self.taken + least
                }
                _ if !segments.is_empty() => break,
                _ => {
                    let error = error!(
                        Data,
                        "it has {longest} tokens, too many for one row. Pack with split=True, or cut it first."
                    );
                    return Ok(self.refuse(segments, &element, error));
                }
            };
            let tokens = self.taken..end;
            room.iter_mut().zip(&lengths).for_each(|(room, &length)| *room -= clip(&tokens, length).len());
            self.taken = if fits { 0 } else { end };
            self.input.advance(fits.into());
            segments.extend((!tokens.is_empty()).then_some((element, tokens)));
            if !fits || room.iter().all(|room| *room == 0) {
                break;
            }
        }
        Ok(None)
    }

    /// A bad element ends the row before it, and is then an error of its own.
    fn refuse(&mut self, segments: &[Segment], element: &Held, error: Error) -> Option<Error> {
        segments.is_empty().then(|| {
            self.input.advance(1);
            error.at_element(&self.label, element.position())
        })
    }

    fn write(&self, layout: &Layout, segments: &[Segment], writers: &mut [Writer]) -> Result<()> {
        for (writer, (&output, spec)) in
            writers.iter_mut().zip(layout.outputs.iter().zip(&layout.schema.leaves))
        {
            let (field, size) = (output / 3, spec.dtype.size());
            let length = self.pack.fields[field].1;
            let mut out = writer.push(&[length], length * size)?;
            for (number, (element, tokens)) in segments.iter().enumerate() {
                let cell = element.cell(layout.sources[field]).map_err(Clone::clone)?;
                let tokens = clip(tokens, cell.shape[0]);
                let (slot, rest) = out.split_at_mut(tokens.len() * size);
                match output % 3 {
                    0 => slot.copy_from_slice(&cell.bytes[tokens.start * size..tokens.end * size]),
                    1 => stack::fill(slot, &(number as i32 + 1).to_ne_bytes()),
                    _ => slot
                        .as_chunks_mut()
                        .0
                        .iter_mut()
                        .enumerate()
                        .for_each(|(n, at)| *at = (n as i32).to_ne_bytes()),
                }
                out = rest;
            }
            stack::fill(out, if output % 3 == 0 { &layout.padding[field].value } else { &[] });
        }
        Ok(())
    }
}

fn clip(tokens: &Range<usize>, length: usize) -> Range<usize> {
    tokens.start.min(length)..tokens.end.min(length)
}

impl Stream for Packer {
    fn next(&mut self, want: usize) -> Chunk {
        let (mut writers, mut segments, mut faults, mut len) = (Vec::new(), Vec::new(), Vec::new(), 0);
        while len + faults.len() < want {
            segments.clear();
            if let Some(error) = self.choose(&mut segments)? {
                faults.push((len + faults.len(), error));
                continue;
            }
            let Some(layout) = self.layout.as_ref().filter(|_| !segments.is_empty()) else { break };
            if len == 0 {
                writers = layout
                    .schema
                    .leaves
                    .iter()
                    .map(|spec| Writer::new(spec.dtype, 1, want, self.placement))
                    .collect();
            }
            self.write(layout, &segments, &mut writers)?;
            len += 1;
        }
        let layout = self.layout.as_ref().filter(|_| len > 0);
        let rows = layout
            .map(|layout| Rows::from_writers(len, layout.schema.nest.clone(), writers))
            .unwrap_or_default();
        Ok(Some(rows.with_faults(faults)).filter(|rows| !rows.is_empty()))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [self.taken as u64], [self.input.mark()])
    }
}

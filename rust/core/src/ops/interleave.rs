//! `interleave` and `flat_map`, which is `interleave` with a cycle of one.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use super::turns::Alike;
use super::{AUTOTUNE, Function};
use crate::Result;
use crate::data::{Rows, Schema};
use crate::exec::{self, Ring};
use crate::order::Pass;
use crate::plan::{
    Chunk, Dataset, Effort, Held, Length, Mark, Node, Op, Options, Queue, Randomness, Restart, Site, Stream,
    Traits,
};

/// tf.data uses the number of cores, which would make the order depend on the machine.
const DEFAULT_CYCLE: usize = 16;
/// In a restart, a slot that holds no dataset.
const VACANT: u64 = 0;

pub fn flat_map(input: Dataset, function: Arc<dyn Function>, options: Options) -> Result<Dataset> {
    let op = Interleave {
        kind: "flat_map",
        function,
        cycle: 1,
        block: usize::MAX,
        threads: None,
        alike: Alike::default(),
    };
    Node::new(op, vec![input], options)
}

pub fn interleave(
    input: Dataset,
    function: Arc<dyn Function>,
    cycle_length: Option<i64>,
    block_length: Option<i64>,
    num_parallel_calls: Option<i64>,
    options: Options,
) -> Result<Dataset> {
    let cycle = cycle_length
        .filter(|length| *length != AUTOTUNE)
        .map_or(Ok(DEFAULT_CYCLE), |n| super::size("cycle_length", n))?;
    let block = super::size("block_length", block_length.unwrap_or(1))?;
    let threads = super::map::thread_count(num_parallel_calls)?;
    Node::new(
        Interleave { kind: "interleave", function, cycle, block, threads, alike: Alike::default() },
        vec![input],
        options,
    )
}

#[derive(Clone)]
struct Interleave {
    kind: &'static str,
    function: Arc<dyn Function>,
    cycle: usize,
    block: usize,
    /// With threads, that many datasets are opened ahead, and each open one is made ahead on a thread of its own.
    threads: Option<usize>,
    alike: Alike,
}

impl Op for Interleave {
    fn kind(&self) -> &'static str {
        self.kind
    }

    fn traits(&self) -> Traits {
        Traits {
            python: true,
            sequential: true,
            divisible: true,
            randomness: Randomness::Nested,
            ..Traits::default()
        }
    }

    fn arguments(&self) -> String {
        if self.kind == "flat_map" { String::new() } else { format!("{}, {}", self.cycle, self.block) }
    }

    fn remarks(&self, _node: &Node) -> String {
        format!("calls {}", self.function.name())
    }

    fn contents(&self, cache_directory: &Path) -> Result<String> {
        self.function.fingerprint(cache_directory)
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        Ok(node.input().length(effort)?.uncounted())
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        Site::learnt_schema(node, effort, self.alike.first())
    }

    /// The input is read again from the oldest element whose dataset was open.
    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let number = |index| Restart::number(from, index);
        let mut stream = Interleaved {
            opener: Arc::new(Opener { op: self.clone(), site: site.clone(), pass }),
            opening: self.threads.filter(|_| !site.env.inline).map(|threads| {
                Ring::new(&site.env.pool.clone().unwrap_or_else(|| site.private_pool(threads)), threads)
            }),
            upcoming: VecDeque::new(),
            outer: site.input().queue(pass, &Restart::input(from, 0)?)?,
            slots: Vec::new(),
            open: 0,
            turn: number(1)? as usize % self.cycle,
            given: number(2)? as usize,
        };
        let tickets = from.and_then(|from| from.numbers.get(3..)).unwrap_or_default();
        stream.slots.resize_with(tickets.len(), || None);
        while stream.outer.position() < number(0)? {
            let element = stream.outer.pop()?.ok_or_else(Restart::malformed)?;
            if let Some(slot) = tickets.iter().position(|ticket| *ticket == element.position() + 1) {
                stream.slots[slot] = Some(stream.opener.open(element, &Restart::input(from, 1 + slot)?)?);
                stream.open += 1;
            }
        }
        Ok(Box::new(stream))
    }
}

struct Slot {
    /// Where its element was in the input.
    origin: Mark,
    rows: Queue,
    _owner: Box<dyn std::any::Any + Send>,
}

struct Interleaved {
    opener: Arc<Opener>,
    outer: Queue,
    opening: Option<Ring<Result<Slot>>>,
    /// The marks of the elements whose datasets are in `opening`.
    upcoming: VecDeque<Mark>,
    slots: Vec<Option<Slot>>,
    open: usize,
    turn: usize,
    /// How much of its block the slot whose turn it is has given.
    given: usize,
}

struct Opener {
    op: Interleave,
    site: Site,
    pass: Pass,
}

impl Opener {
    fn open(&self, element: Held, mark: &Mark) -> Result<Slot> {
        let (origin, label) = (element.mark(), self.site.node.label());
        element.locate().map_err(Clone::clone)?;
        let made = self.op.function.dataset(Held::collect(&[element])?);
        let (mut dataset, _owner) = made.map_err(|error| error.at_element(label, origin.position))?;
        if self.op.threads.is_some() {
            dataset = super::prefetch(dataset, AUTOTUNE, Options::default())?;
        }
        let site = self.site.nest(dataset, origin.position)?;
        site.prepare()?;
        Ok(Slot { rows: site.queue(self.pass, mark)?, origin, _owner })
    }
}

impl Interleaved {
    /// The next element's dataset, or its error.
    fn open_next(&mut self) -> Result<Option<Result<Slot>>> {
        let Some(opening) = &mut self.opening else {
            return Ok(self.outer.pop()?.map(|element| self.opener.open(element, &Mark::default())));
        };
        while self.upcoming.len() <= self.opener.op.threads.unwrap_or(0)
            && let Some(element) = self.outer.pop()?
        {
            self.upcoming.push_back(element.mark());
            let opener = self.opener.clone();
            opening.push(move || {
                let meter = opener.site.env.run.meter(&opener.site.node);
                let opened = meter.measure(|| opener.open(element, &Mark::default()));
                Ok(opened.and_then(|mut slot| slot.rows.fill(1).map(|_| slot)))
            })?;
        }
        self.upcoming.pop_front();
        opening.pop()
    }

    fn next_turn(&mut self) {
        (self.turn, self.given) = ((self.turn + 1) % self.opener.op.cycle, 0);
    }
}

impl Stream for Interleaved {
    fn next(&mut self, want: usize) -> Chunk {
        let (mut chosen, mut faults) = (Vec::new(), Vec::new());
        while chosen.len() + faults.len() < want {
            if self.slots.len() <= self.turn {
                self.slots.resize_with(self.turn + 1, || None);
            }
            if let Some(slot) = &mut self.slots[self.turn] {
                let Some(row) = slot.rows.pop()? else {
                    (self.slots[self.turn], self.open) = (None, self.open - 1);
                    self.next_turn();
                    continue;
                };
                chosen.push(row);
                self.given += 1;
                if self.given >= self.opener.op.block {
                    self.next_turn();
                }
            } else if let Some(opened) = self.open_next()? {
                exec::check()?;
                match opened {
                    Ok(slot) => (self.slots[self.turn], self.open) = (Some(slot), self.open + 1),
                    Err(error) if error.is_in_order() => faults.push((chosen.len() + faults.len(), error)),
                    Err(error) => return Err(error),
                }
            } else if self.open == 0 {
                break;
            } else if self.turn + 1 >= self.slots.len() {
                self.turn = 0;
            } else {
                self.next_turn();
            }
        }
        let rows: Rows = self.opener.op.alike.check(Held::collect(&chosen)?).with_faults(faults);
        Ok((!rows.is_empty()).then_some(rows))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        let oldest =
            self.slots.iter().flatten().map(|slot| &slot.origin).min_by_key(|origin| origin.position);
        let unopened = self.upcoming.front().cloned().unwrap_or_else(|| self.outer.mark());
        let mut numbers = vec![unopened.position, self.turn as u64, self.given as u64];
        let mut marks = vec![oldest.cloned().unwrap_or(unopened)];
        for slot in &self.slots {
            numbers.push(slot.as_ref().map_or(VACANT, |slot| slot.origin.position + 1));
            marks.push(slot.as_ref().map(|slot| slot.rows.mark()).unwrap_or_default());
        }
        Restart::new(position, numbers, marks)
    }
}

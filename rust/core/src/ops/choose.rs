//! `choose_from_datasets`.

use std::sync::Arc;

use super::turns::{Alike, common_schema};
use crate::Result;
use crate::data::{Class, Nest, Schema};
use crate::order::Pass;
use crate::plan::{
    Chunk, Dataset, Effort, Held, Length, Node, Op, Options, Queue, Restart, Site, Stream, Traits,
};

pub fn choose_from_datasets(
    mut inputs: Vec<Dataset>,
    choices: Dataset,
    stop_on_empty: bool,
    options: Options,
) -> Result<Dataset> {
    if inputs.is_empty() {
        fail!(Value, "choose_from_datasets() needs at least one dataset.");
    }
    inputs.push(choices);
    Node::new(Choose { stop_on_empty, alike: Alike::of(&inputs)? }, inputs, options)
}

/// The last input holds the choices.
struct Choose {
    stop_on_empty: bool,
    alike: Alike,
}

fn check_choices(schema: &Schema) -> Result<()> {
    match (&*schema.nest, &schema.leaves[..]) {
        (Nest::Leaf, [leaf])
            if leaf.shape.is_empty() && matches!(leaf.dtype.class(), Class::Int | Class::UInt) =>
        {
            Ok(())
        }
        _ => fail!(Type, "the elements of choice_dataset must be integers, not {schema}."),
    }
}

impl Op for Choose {
    fn kind(&self) -> &'static str {
        "choose_from_datasets"
    }

    fn traits(&self) -> Traits {
        Traits { sequential: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        if self.stop_on_empty { "" } else { "stop_on_empty_dataset=False" }.into()
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        let lengths: Vec<_> =
            node.inputs().iter().map(|input| input.length(effort)).collect::<Result<_>>()?;
        let (choices, inputs) = lengths.split_last().expect("there are choices");
        Ok(if inputs.iter().all(|length| *length == Length::Infinite) { *choices } else { Length::Unknown })
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let (choices, inputs) = node.inputs().split_last().expect("there are choices");
        choices.schema(Effort::Known)?.iter().try_for_each(check_choices)?;
        common_schema(inputs, effort)
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let open = |(number, input): (usize, &Site)| input.queue(pass, &Restart::input(from, number)?);
        let queues: Vec<_> = site.inputs().iter().enumerate().map(open).collect::<Result<_>>()?;
        Ok(Box::new(Chosen {
            queues,
            stop_on_empty: self.stop_on_empty,
            alike: self.alike.clone(),
            checked: false,
        }))
    }
}

struct Chosen {
    queues: Vec<Queue>,
    stop_on_empty: bool,
    alike: Alike,
    checked: bool,
}

impl Chosen {
    /// The next row. At the end, the choice that could not be served stays in its queue.
    fn choose(&mut self) -> Result<Option<Held>> {
        let (choices, inputs) = self.queues.split_last_mut().expect("there are choices");
        while let Some(choice) = choices.peek()? {
            if !self.checked {
                choice.rows().outline().iter().try_for_each(check_choices)?;
                self.checked = choice.locate().is_ok();
            }
            let number = choice.cell(0).map_err(Clone::clone)?.integer(choice.rows().columns()[0].dtype());
            let count = inputs.len();
            let Some(input) = usize::try_from(number).ok().and_then(|number| inputs.get_mut(number)) else {
                fail!(Data, "choice {} is {number}, but there are only {count} datasets.", choice.position());
            };
            if let Some(row) = input.pop()? {
                choices.advance(1);
                return Ok(Some(row));
            }
            let mut any_left = false;
            for input in inputs.iter_mut().filter(|_| !self.stop_on_empty) {
                any_left = any_left || input.fill(1)? == 1;
            }
            if !any_left {
                break;
            }
            choices.advance(1);
        }
        Ok(None)
    }
}

impl Stream for Chosen {
    fn next(&mut self, want: usize) -> Chunk {
        let mut chosen = Vec::new();
        while chosen.len() < want {
            match self.choose() {
                Ok(Some(row)) => chosen.push(row),
                // A bad choice stays in its queue, so it fails again once the rows before it are out.
                Err(error) if chosen.is_empty() || !error.is_in_order() => return Err(error),
                _ => break,
            }
        }
        (!chosen.is_empty()).then(|| Ok(self.alike.check(Held::collect(&chosen)?))).transpose()
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        Restart::new(position, [], self.queues.iter().map(Queue::mark).collect::<Vec<_>>())
    }
}

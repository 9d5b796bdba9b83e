//! `zip`.

use std::sync::Arc;

use crate::Result;
use crate::data::{Nest, Rows, Schema};
use crate::order::{Keys, Pass};
use crate::plan::{
    Chunk, Cursor, Dataset, Effort, Indexed, Length, Node, Op, Options, Restart, Site, Stream, Traits,
};

/// `inputs` take the places of the leaves of `nest`.
pub fn zip(nest: Nest, inputs: Vec<Dataset>, options: Options) -> Result<Dataset> {
    if inputs.is_empty() {
        fail!(Value, "zip() needs at least one dataset.");
    }
    Node::new(Zip { nest: Arc::new(nest) }, inputs, options)
}

struct Zip {
    nest: Arc<Nest>,
}

impl Op for Zip {
    fn kind(&self) -> &'static str {
        "zip"
    }

    fn traits(&self) -> Traits {
        Traits { keeps_steps: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        self.nest.show(&|input| format!("#{input}"))
    }

    fn length(&self, node: &Node, effort: Effort) -> Result<Length> {
        node.inputs().iter().try_fold(Length::Infinite, |shortest, input| {
            Ok(match (shortest, input.length(effort)?) {
                (Length::Finite(a), Length::Finite(b)) => Length::Finite(a.min(b)),
                (Length::Infinite, other) | (other, Length::Infinite) => other,
                _ => Length::Unknown,
            })
        })
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let parts: Option<Vec<_>> =
            node.inputs().iter().map(|input| input.schema(effort)).collect::<Result<_>>()?;
        Ok(parts.map(|parts| Schema::graft(&self.nest, &parts)))
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        let inputs = site.inputs().iter().map(Site::indexed).collect::<Result<_>>()?;
        Ok(Arc::new(Zipped::<Arc<dyn Indexed>> { nest: self.nest.clone(), inputs }))
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let open = |(number, input): (usize, &Site)| input.open(pass, &Restart::input(from, number)?);
        let inputs = site.inputs().iter().enumerate().map(open).collect::<Result<_>>()?;
        Ok(Box::new(ZippedStreams { zipped: Zipped { nest: self.nest.clone(), inputs }, last: None }))
    }
}

struct Zipped<I> {
    nest: Arc<Nest>,
    inputs: Vec<I>,
}

impl Indexed for Zipped<Arc<dyn Indexed>> {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let parts = self.inputs.iter().map(|input| input.gather(keys.clone())).collect::<Result<_>>()?;
        Ok(Rows::zip(&self.nest, parts))
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        self.inputs.iter().try_for_each(|input| input.announce(keys.clone()))
    }
}

struct ZippedStreams {
    zipped: Zipped<Cursor>,
    /// Once an input has run out, the others have been read too far: this is the restart from before that.
    last: Option<Arc<Restart>>,
}

impl Stream for ZippedStreams {
    fn next(&mut self, want: usize) -> Chunk {
        if self.last.is_some() {
            return Ok(None);
        }
        let before = self.restart(self.zipped.inputs[0].position());
        let Some(first) = self.zipped.inputs[0].next(want)? else { return Ok(None) };
        let (asked, mut len) = (first.len(), first.len());
        let mut parts = vec![first];
        for input in &mut self.zipped.inputs[1..] {
            parts.push(input.take(len)?);
            len = parts[parts.len() - 1].len();
        }
        if len < asked {
            self.last = before;
            parts.iter_mut().for_each(|part| *part = part.slice(0..len));
        }
        Ok(Some(Rows::zip(&self.zipped.nest, parts)))
    }

    fn restart(&self, position: u64) -> Option<Arc<Restart>> {
        let marks = || self.zipped.inputs.iter().map(Cursor::mark).collect::<Vec<_>>();
        self.last.clone().or_else(|| Restart::new(position, [], marks()))
    }
}

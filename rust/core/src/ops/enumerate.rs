//! `enumerate`.

use std::sync::Arc;

use crate::Result;
use crate::data::{DType, Nest, Rows, Schema, Spec};
use crate::order::{Keys, Pass};
use crate::plan::{Dataset, Effort, Indexed, Node, Op, Options, Restart, Site, Stream, Traits, Transform};

pub fn enumerate(input: Dataset, start: i64, options: Options) -> Result<Dataset> {
    Node::new(Enumerate { start }, vec![input], options)
}

struct Enumerate {
    start: i64,
}

impl Enumerate {
    fn change(&self) -> impl Fn(Rows, &Keys) -> Result<Rows> + use<> {
        let start = self.start;
        move |rows, keys| {
            let numbers =
                Rows::of_int64(keys.positions.iter().map(|&position| start.wrapping_add(position as i64)))?;
            if keys.positions.iter().max().is_some_and(|&last| start.checked_add_unsigned(last).is_none()) {
                fail!(Value, "the numbers no longer fit in int64. Use a smaller start.");
            }
            Ok(Rows::zip(&Nest::pair(), vec![numbers, rows]))
        }
    }
}

impl Op for Enumerate {
    fn kind(&self) -> &'static str {
        "enumerate"
    }

    fn traits(&self) -> Traits {
        Traits { per_element: true, keeps_steps: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        self.start.to_string()
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let number = Schema::leaf(Spec::fixed(DType::INT64, &[]));
        Ok(node.input().schema(effort)?.map(|input| Schema::graft(&Nest::pair(), &[number, input])))
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        Ok(Transform::indexed(site.input().indexed()?, self.change()))
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        Ok(Transform::stream(site.open_aligned_input(pass, from)?, pass, self.change()))
    }
}

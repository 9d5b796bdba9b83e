//! `map` with native steps, which never touch Python.

use std::path::Path;
use std::sync::Arc;

use crate::Result;
use crate::data::{Key, Placement, Rows, Schema};
use crate::order::{Keys, Pass};
use crate::plan::{
    Dataset, EachRow, Effort, Env, Indexed, Node, Op, Options, Overlapped, Restart, Site, Stream, Traits,
    Transform,
};
use crate::steps::{self, Step};

pub fn map_native(
    input: Dataset,
    steps: Vec<Arc<dyn Step>>,
    field: Option<Key>,
    options: Options,
) -> Result<Dataset> {
    Node::new(Native { steps: steps.into(), field }, vec![input], options)
}

struct Native {
    steps: Arc<[Arc<dyn Step>]>,
    field: Option<Key>,
}

impl Native {
    fn change(&self, site: &Site) -> impl Fn(Rows, &Keys) -> Result<Rows> + use<> {
        let (steps, field) = (self.steps.clone(), self.field.clone());
        let (label, placement) = (site.node.label().clone(), site.env.placement);
        move |rows, keys| {
            let (good, faults) = rows.split_faults();
            let apply = |rows| steps::apply(&steps, rows, placement);
            let mapped = match &field {
                Some(field) => good.change_field(field, apply)?,
                None => apply(good)?,
            };
            Ok(mapped.with_faults(faults).blame(&label, |row| keys.positions[row]))
        }
    }
}

impl Op for Native {
    fn kind(&self) -> &'static str {
        "map"
    }

    fn traits(&self) -> Traits {
        Traits { per_element: true, heavy: true, keeps_steps: true, divisible: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        self.field.iter().map(|field| format!("field={field}")).collect()
    }

    fn remarks(&self, _node: &Node) -> String {
        self.steps.iter().map(|step| step.describe()).collect::<Vec<_>>().join(" > ")
    }

    fn contents(&self, _cache_directory: &Path) -> Result<String> {
        Ok(self.steps.iter().map(|step| step.describe()).collect())
    }

    fn schema(&self, node: &Node, effort: Effort) -> Result<Option<Schema>> {
        let Some(input) = node.input().schema(effort)? else { return Ok(None) };
        Ok(Some(match &self.field {
            Some(field) => {
                input.clone().with_field(field, steps::schema(&self.steps, &input.field(field)?)?)?
            }
            None => steps::schema(&self.steps, &input)?,
        }))
    }

    fn environment(&self, env: &mut Env) {
        env.placement = Placement::Packed;
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        Transform::rationed(&site.input(), self.change(site))
    }

    fn stream(&self, site: &Site, pass: Pass, from: Option<&Restart>) -> Result<Box<dyn Stream>> {
        let planner = EachRow {
            input: site.open_aligned_input(pass, from)?,
            pass,
            change: Arc::new(self.change(site)),
        };
        Overlapped::native(site, planner, Restart::start(from))
    }
}

//! What the operators whose inputs take turns share: one schema, and sending keys to the right input.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use crate::Result;
use crate::data::{Rows, Schema};
use crate::order::Keys;
use crate::plan::{Dataset, Effort, Indexed, Site};

/// What is true of the elements of all `inputs`. Fails if they are of different kinds.
pub(super) fn common_schema(inputs: &[Dataset], effort: Effort) -> Result<Option<Schema>> {
    let (mut common, mut complete) = (None::<Schema>, true);
    for input in inputs {
        let Some(schema) = input.schema(effort)? else {
            complete = false;
            continue;
        };
        let so_far = common.as_ref().unwrap_or(&schema);
        common = Some(so_far.either(&schema).ok_or_else(|| {
            error!(Type, "the datasets' elements differ: {so_far} and {schema}. Map them to the same nest, dtypes and ranks.")
        })?);
    }
    Ok(common.filter(|_| complete))
}

/// Holds all rows to the nest, dtypes and ranks of the first, for inputs that could not be checked in advance.
#[derive(Clone, Default)]
pub(super) struct Alike(Arc<OnceLock<Schema>>);

impl Alike {
    pub fn of(inputs: &[Dataset]) -> Result<Self> {
        let alike = Self::default();
        if let Some(mut first) = inputs.first().map_or(Ok(None), |first| first.schema(Effort::Known))? {
            first.leaves.iter_mut().for_each(|leaf| leaf.shape.fill(None));
            let _ = alike.0.set(first);
        }
        Ok(alike)
    }

    pub fn first(&self) -> &OnceLock<Schema> {
        &self.0
    }

    /// Rows that pass get the first's nest, so that a dict's order does not depend on where reading began.
    pub fn check(&self, rows: Rows) -> Rows {
        let Some(outline) = rows.outline() else { return rows };
        let _ = self.0.set(outline.clone());
        let first = self.0.get().expect("it has been set");
        if *first == outline {
            return rows.with_nest(first.nest.clone());
        }
        let error = error!(
            Data,
            "elements like {first} are followed by {outline}. Map them to the same nest, dtypes and ranks."
        );
        Rows::failed(rows.len(), &error.fatal())
    }
}

/// An input, and the keys to ask it for.
type Request = (u32, Keys);

/// An indexed operator each of whose rows is a row of one of its inputs.
pub(super) struct Routed<F> {
    inputs: Vec<Arc<dyn Indexed>>,
    alike: Alike,
    /// For each key, an input and a position in it.
    route: F,
}

impl<F: Fn(&Keys) -> Vec<(u32, u64)> + Send + Sync + 'static> Routed<F> {
    pub fn of(inputs: &[Site], alike: &Alike, route: F) -> Result<Arc<dyn Indexed>> {
        let inputs = inputs.iter().map(Site::indexed).collect::<Result<_>>()?;
        Ok(Arc::new(Self { inputs, alike: alike.clone(), route }))
    }

    /// What to ask of which input, and where each row will be among the answers.
    fn requests(&self, keys: &Keys) -> (Vec<Request>, Vec<(u32, u32)>) {
        let (mut requests, mut numbers) = (Vec::new(), FxHashMap::default());
        let pick = |((pass, _), (input, position))| {
            let number = *numbers.entry(input).or_insert_with(|| {
                requests.push((input, Keys::default()));
                requests.len() - 1
            });
            let (_, request): &mut (u32, Keys) = &mut requests[number];
            request.extend(pass, [position]);
            (number as u32, request.len() as u32 - 1)
        };
        let picks = keys.iter().zip((self.route)(keys)).map(pick).collect();
        (requests, picks)
    }
}

impl<F: Fn(&Keys) -> Vec<(u32, u64)> + Send + Sync + 'static> Indexed for Routed<F> {
    fn gather(&self, keys: Keys) -> Result<Rows> {
        let (requests, picks) = self.requests(&keys);
        let gather = |(input, request): (u32, Keys)| {
            Ok(self.alike.check(self.inputs[input as usize].gather(request)?))
        };
        let mut parts: Vec<_> = requests.into_iter().map(gather).collect::<Result<_>>()?;
        if parts.len() == 1 {
            Ok(parts.remove(0))
        } else {
            Rows::assemble(&parts.iter().collect::<Vec<_>>(), &picks)
        }
    }

    fn announce(&self, keys: Keys) -> Result<()> {
        self.requests(&keys)
            .0
            .into_iter()
            .try_for_each(|(input, request)| self.inputs[input as usize].announce(request))
    }
}

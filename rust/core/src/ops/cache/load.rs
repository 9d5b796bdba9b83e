//! `load`: a finished entry, without the pipeline that made it.

use std::path::Path;
use std::sync::Arc;

use super::indexed::Stored;
use crate::cache::{Entry, Store, admin};
use crate::data::Schema;
use crate::plan::{Dataset, Effort, Indexed, Length, Node, Op, Options, Site, Traits};
use crate::process::PerProcess;
use crate::{Error, Result};

pub fn load(directory: &Path, key: Option<&str>, options: Options) -> Result<Dataset> {
    let directory = std::path::absolute(directory).map_err(|cause| Error::io("find", directory, &cause))?;
    let load = Load { entry: admin::find(&directory, key)?, store: PerProcess::new() };
    let store = load.store()?;
    options.expected.iter().try_for_each(|expected| store.expect_schema(expected))?;
    Node::new(load, vec![], options)
}

struct Load {
    entry: Entry,
    store: PerProcess<Result<Arc<Store>>>,
}

impl Load {
    fn store(&self) -> Result<Arc<Store>> {
        let open = |_: Option<&_>| {
            let store = Store::load(self.entry.clone())?;
            if store.finished().is_none() {
                fail!(
                    Cache,
                    "{}: the entry is not finished. Run its pipeline's build() first.",
                    self.entry.directory.display()
                );
            }
            Ok(Arc::new(store))
        };
        self.store.get(open).clone()
    }
}

impl Op for Load {
    fn kind(&self) -> &'static str {
        "load"
    }

    fn traits(&self) -> Traits {
        Traits { heavy: true, ..Traits::default() }
    }

    fn arguments(&self) -> String {
        format!("{} rows", self.store().map_or(0, |store| store.count()))
    }

    fn remarks(&self, _node: &Node) -> String {
        format!("from {}", self.entry.directory.display())
    }

    fn contents(&self, _cache_directory: &Path) -> Result<String> {
        Ok(self.store()?.digest())
    }

    fn length(&self, _node: &Node, _effort: Effort) -> Result<Length> {
        Ok(Length::Finite(self.store()?.count()))
    }

    fn schema(&self, _node: &Node, effort: Effort) -> Result<Option<Schema>> {
        match self.store()?.schema() {
            None if effort == Effort::Look => fail!(Value, "the entry has no rows, and so no types."),
            schema => Ok(schema.cloned()),
        }
    }

    fn indexed(&self, site: &Site) -> Result<Arc<dyn Indexed>> {
        Ok(Arc::new(Stored::new(self.store()?, site)?))
    }
}

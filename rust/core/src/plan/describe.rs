//! A pipeline in words and digests: its plan, its fingerprint and its signature.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Access, Effort, Length, Node};
use crate::Result;
use crate::order::hash;

/// One stage's part of a fingerprint.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StageDigest {
    pub stage: String,
    pub digest: String,
}

impl Node {
    fn call(&self) -> String {
        format!("{}({})", self.op().kind(), self.op().arguments())
    }

    fn named_call(&self) -> String {
        self.call() + &self.options().name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default()
    }

    fn significant(&self, enter: &dyn Fn(&Node) -> bool) -> impl Iterator<Item = &Node> {
        self.walk(enter).into_iter().filter(|node| !node.traits().transparent)
    }

    fn stage(&self, digest: String) -> StageDigest {
        let functions = self.traits().python || self.traits().per_element;
        let remarks = if functions { self.op().remarks(self) } else { String::new() };
        StageDigest { stage: format!("{} {remarks}", self.named_call()).trim().into(), digest }
    }

    /// The stages, without digests.
    pub fn outline(&self) -> Vec<StageDigest> {
        self.significant(&|_| true).map(|node| node.stage(String::new())).collect()
    }

    /// Everything that decides the output, stage by stage.
    pub fn digests(&self, cache_directory: &Path) -> Result<Vec<StageDigest>> {
        let digest = |node: &Node| {
            let contents =
                node.op().contents(cache_directory).map_err(|error| error.in_stage(node.label()))?;
            let expected = node.options().expected.as_ref().map(ToString::to_string);
            let facts = (node.call(), node.inputs().len(), node.salt(), contents, node.parts()?, expected);
            Ok(node.stage(hash::digest(&serde_json::to_vec(&facts).expect("it is plain data"))))
        };
        self.significant(&|node| !node.op().vouches()).map(digest).collect()
    }

    pub fn fingerprint(&self, cache_directory: &Path) -> Result<String> {
        Ok(StageDigest::combine(&self.digests(cache_directory)?))
    }

    /// What decides which element is at which position, leaving out the arguments of `except`.
    pub fn signature(&self, except: Option<&Node>) -> Vec<String> {
        let text = |node: &Node| match node.salt() {
            _ if except.is_some_and(|except| except.id() == node.id()) => node.op().kind().to_string(),
            0 => node.call(),
            salt => format!("{}.with_seed#{salt:x}", node.call()),
        };
        self.significant(&|_| true).map(text).collect()
    }

    /// The plan as text: a line for each stage, with the inputs of a join indented before it.
    pub fn explain(&self) -> Result<String> {
        let mut lines = Vec::new();
        self.explain_into(0, &mut lines)?;
        let width =
            lines.iter().map(|(stage, _)| stage.chars().count()).filter(|n| *n <= 60).max().unwrap_or(0);
        let lines: Vec<_> = lines.iter().map(|(stage, facts)| format!("{stage:width$}  {facts}")).collect();
        Ok(lines.join("\n"))
    }

    fn explain_into(&self, indent: usize, lines: &mut Vec<(String, String)>) -> Result<()> {
        let deeper = if self.inputs().len() > 1 { 2 } else { 0 };
        self.inputs().iter().try_for_each(|input| input.explain_into(indent + deeper, lines))?;
        let length = match self.length(Effort::Known)? {
            Length::Finite(length) => format!("{length} elements"),
            Length::Infinite => "endless".into(),
            Length::Unknown => "unknown length".into(),
        };
        let access = match self.access() {
            _ if self.is_indexed() => "random access",
            Access::OnceBuilt => "stream until built",
            _ => "stream",
        };
        let facts = [length, access.into(), self.op().remarks(self)];
        let facts: Vec<_> = facts.into_iter().filter(|fact| !fact.is_empty()).collect();
        lines.push((format!("{:indent$}{}", "", self.named_call()), facts.join(", ")));
        Ok(())
    }
}

impl StageDigest {
    pub fn combine(stages: &[Self]) -> String {
        hash::digest(stages.iter().map(|stage| stage.digest.as_str()).collect::<String>().as_bytes())
    }
}

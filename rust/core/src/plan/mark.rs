//! A place in a stream, from which it can be opened again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// An indexed stage needs only `position`. A stream starts at `restart`, or else at its beginning,
/// and passes over the elements up to `position`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mark {
    pub position: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<Arc<Restart>>,
}

/// What an operator needs in order to go on from its `at`-th output: counters, never data.
#[derive(Clone, Serialize, Deserialize)]
pub struct Restart {
    pub at: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub numbers: Vec<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Mark>,
}

impl Mark {
    pub fn at(position: u64) -> Self {
        Self { position, restart: None }
    }

    pub fn advanced(&self, count: u64) -> Self {
        Self { position: self.position + count, restart: self.restart.clone() }
    }
}

impl Restart {
    pub fn new(at: u64, numbers: impl Into<Vec<u64>>, inputs: impl Into<Vec<Mark>>) -> Option<Arc<Self>> {
        Some(Arc::new(Self { at, numbers: numbers.into(), inputs: inputs.into() }))
    }

    pub fn malformed() -> Error {
        error!(State, "the state is damaged or was edited. Load one that state_dict() returned.")
    }

    /// The position that a stream starts at.
    pub fn start(from: Option<&Self>) -> u64 {
        from.map_or(0, |from| from.at)
    }

    /// A counter; 0 at the beginning.
    pub fn number(from: Option<&Self>, index: usize) -> Result<u64> {
        from.map_or(Ok(0), |from| from.numbers.get(index).copied().ok_or_else(Self::malformed))
    }

    pub fn input(from: Option<&Self>, index: usize) -> Result<Mark> {
        from.map_or(Ok(Mark::default()), |from| from.inputs.get(index).cloned().ok_or_else(Self::malformed))
    }
}

//! The tuples and dicts around an element's leaves.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Key {
    Int(i64),
    Str(String),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(number) => write!(f, "{number}"),
            Self::Str(text) => write!(f, "{text:?}"),
        }
    }
}

/// The class of a named tuple.
#[derive(Clone, Serialize, Deserialize)]
pub struct TupleClass {
    pub module: String,
    pub name: String,
    pub fields: Vec<String>,
    /// The host's own class object; absent if the nest was read from a file.
    #[serde(skip)]
    pub handle: Option<Arc<dyn Any + Send + Sync>>,
}

/// Leaves are numbered depth first. Dict keys are sorted, so equal nests number their leaves alike.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Nest {
    Leaf,
    Tuple(Vec<Nest>),
    Named {
        class: TupleClass,
        items: Vec<Nest>,
    },
    Dict {
        keys: Vec<Key>,
        items: Vec<Nest>,
        /// The items' numbers in the order that the user gave them.
        order: Vec<usize>,
    },
}

impl PartialEq for Nest {
    fn eq(&self, other: &Self) -> bool {
        let same_kind = match (self, other) {
            (Self::Leaf, Self::Leaf) | (Self::Tuple(_), Self::Tuple(_)) => true,
            (Self::Named { class: a, .. }, Self::Named { class: b, .. }) => a.fields == b.fields,
            (Self::Dict { keys: a, .. }, Self::Dict { keys: b, .. }) => a == b,
            _ => false,
        };
        same_kind && self.items() == other.items()
    }
}

impl Nest {
    pub const MAX_DEPTH: usize = 32;

    pub fn pair() -> Self {
        Self::Tuple(vec![Self::Leaf, Self::Leaf])
    }

    /// A dict of these entries. Their payloads come back in the order of its leaves.
    pub fn dict<T>(entries: impl IntoIterator<Item = (Key, Nest, T)>) -> (Self, Vec<T>) {
        let mut entries: Vec<_> = entries.into_iter().enumerate().collect();
        entries.sort_by(|(_, a), (_, b)| a.0.cmp(&b.0));
        let mut order = vec![0; entries.len()];
        let (mut keys, mut items, mut payloads) = (Vec::new(), Vec::new(), Vec::new());
        for (sorted, (given, (key, item, payload))) in entries.into_iter().enumerate() {
            order[given] = sorted;
            keys.push(key);
            items.push(item);
            payloads.push(payload);
        }
        (Self::Dict { keys, items, order }, payloads)
    }

    pub fn items(&self) -> &[Nest] {
        match self {
            Self::Leaf => &[],
            Self::Tuple(items) | Self::Named { items, .. } | Self::Dict { items, .. } => items,
        }
    }

    fn items_mut(&mut self) -> &mut [Nest] {
        match self {
            Self::Leaf => &mut [],
            Self::Tuple(items) | Self::Named { items, .. } | Self::Dict { items, .. } => items,
        }
    }

    pub fn leaf_count(&self) -> usize {
        match self {
            Self::Leaf => 1,
            _ => self.items().iter().map(Self::leaf_count).sum(),
        }
    }

    fn key_of(&self, item: usize) -> Key {
        match self {
            Self::Dict { keys, .. } => keys[item].clone(),
            Self::Named { class, .. } => Key::Str(class.fields[item].clone()),
            _ => Key::Int(item as i64),
        }
    }

    /// The number of the item under `key`, and the numbers of its leaves.
    pub fn field(&self, key: &Key) -> Result<(usize, Range<usize>)> {
        let items = self.items();
        let by_number = |item| !matches!(self, Self::Dict { .. }) && *key == Key::Int(item as i64);
        let Some(item) = (0..items.len()).find(|&item| self.key_of(item) == *key || by_number(item)) else {
            fail!(Value, "there is no field {key} in an element like {}.", self.show(&|_| "<array>".into()));
        };
        let start = items[..item].iter().map(Self::leaf_count).sum();
        Ok((item, start..start + items[item].leaf_count()))
    }

    pub fn with_item(&self, item: usize, replacement: Nest) -> Self {
        let mut nest = self.clone();
        nest.items_mut()[item] = replacement;
        nest
    }

    /// Puts a nest in place of each leaf.
    pub fn graft<'a>(&self, branches: &mut impl Iterator<Item = &'a Nest>) -> Self {
        if let Self::Leaf = self {
            return branches.next().cloned().unwrap_or(Self::Leaf);
        }
        let mut nest = self.clone();
        nest.items_mut().iter_mut().for_each(|item| *item = item.graft(branches));
        nest
    }

    /// How a message refers to a leaf: `field "image"`, `field 0."x"` or `the value`.
    pub fn name_leaf(&self, mut leaf: usize) -> String {
        let (mut nest, mut path) = (self, Vec::new());
        'descend: loop {
            for (number, item) in nest.items().iter().enumerate() {
                if leaf < item.leaf_count() {
                    path.push(nest.key_of(number).to_string());
                    nest = item;
                    continue 'descend;
                }
                leaf -= item.leaf_count();
            }
            return if path.is_empty() { "the value".into() } else { format!("field {}", path.join(".")) };
        }
    }

    /// The nest as Python would print it, with the text of each numbered leaf.
    pub fn show(&self, leaf: &dyn Fn(usize) -> String) -> String {
        self.show_from(&mut 0, leaf)
    }

    fn show_from(&self, next: &mut usize, leaf: &dyn Fn(usize) -> String) -> String {
        let items: Vec<_> = self.items().iter().map(|item| item.show_from(next, leaf)).collect();
        match self {
            Self::Leaf => {
                *next += 1;
                leaf(*next - 1)
            }
            Self::Tuple(_) => format!("({}{})", items.join(", "), if items.len() == 1 { "," } else { "" }),
            Self::Named { class, .. } => {
                let items: Vec<_> = class.fields.iter().zip(items).map(|(k, v)| format!("{k}={v}")).collect();
                format!("{}({})", class.name, items.join(", "))
            }
            Self::Dict { keys, order, .. } => {
                let items: Vec<_> = order.iter().map(|&i| format!("{}: {}", keys[i], items[i])).collect();
                format!("{{{}}}", items.join(", "))
            }
        }
    }

    /// Whether the lists inside agree in length, as they must in a nest that was read from a file.
    pub fn is_well_formed(&self) -> bool {
        let count = self.items().len();
        let agrees = match self {
            Self::Leaf | Self::Tuple(_) => true,
            Self::Named { class, .. } => class.fields.len() == count,
            Self::Dict { keys, order, .. } => {
                let mut sorted = order.clone();
                sorted.sort_unstable();
                keys.len() == count && sorted.into_iter().eq(0..count)
            }
        };
        agrees && self.items().iter().all(Self::is_well_formed)
    }
}

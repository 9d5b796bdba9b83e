//! The types that a leaf can have.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    Bool,
    Int,
    UInt,
    Float,
    BFloat,
    Complex,
    Datetime,
    Timedelta,
    Bytes,
    Str,
}

const TIME_UNITS: [&str; 14] = ["", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"];

/// Written as NumPy names it ("float32", "datetime64[ns]"), or as "bytes" or "str".
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct DType {
    class: Class,
    size: u8,
    time_unit: u8,
    time_step: u32,
}

impl DType {
    pub const BOOL: Self = Self::new(Class::Bool, 1);
    pub const INT32: Self = Self::new(Class::Int, 4);
    pub const INT64: Self = Self::new(Class::Int, 8);
    pub const FLOAT32: Self = Self::new(Class::Float, 4);
    pub const FLOAT64: Self = Self::new(Class::Float, 8);
    pub const BYTES: Self = Self::new(Class::Bytes, 0);
    pub const STR: Self = Self::new(Class::Str, 0);

    const fn new(class: Class, size: u8) -> Self {
        Self { class, size, time_unit: 0, time_step: 1 }
    }

    /// A bool, integer, float or complex type of `size` bytes, if there is one.
    #[inline]
    pub fn number(class: Class, size: usize) -> Option<Self> {
        let sizes = match class {
            Class::Bool => 1..=1,
            Class::Int | Class::UInt => 1..=8,
            Class::Float => 2..=16,
            Class::BFloat => 2..=2,
            Class::Complex => 8..=32,
            _ => return None,
        };
        (sizes.contains(&size) && size.is_power_of_two()).then_some(Self::new(class, size as u8))
    }

    pub fn class(self) -> Class {
        self.class
    }

    /// Bytes per value; 0 for strings, whose length varies.
    pub fn size(self) -> usize {
        self.size.into()
    }

    pub fn is_string(self) -> bool {
        self.size == 0
    }

    fn parse_time(class: Class, suffix: &str) -> Option<Self> {
        if suffix.is_empty() {
            return Some(Self::new(class, 8));
        }
        let inside = suffix.strip_prefix('[')?.strip_suffix(']')?;
        let (step, unit) = inside.split_at(inside.find(|c: char| !c.is_ascii_digit())?);
        let time_unit = TIME_UNITS.iter().position(|known| *known == unit)? as u8;
        let time_step = if step.is_empty() { 1 } else { step.parse().ok()? };
        Some(Self { class, size: 8, time_unit, time_step })
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let sized = |prefix: &str, class| {
            let bits = name.strip_prefix(prefix)?.parse::<usize>().ok().filter(|bits| bits % 8 == 0)?;
            Self::number(class, bits / 8)
        };
        let found = match name {
            "bool" => Some(Self::BOOL),
            "bytes" => Some(Self::BYTES),
            "str" => Some(Self::STR),
            _ => sized("int", Class::Int)
                .or_else(|| sized("uint", Class::UInt))
                .or_else(|| sized("float", Class::Float))
                .or_else(|| sized("bfloat", Class::BFloat))
                .or_else(|| sized("complex", Class::Complex))
                .or_else(|| Self::parse_time(Class::Datetime, name.strip_prefix("datetime64")?))
                .or_else(|| Self::parse_time(Class::Timedelta, name.strip_prefix("timedelta64")?)),
        };
        found.ok_or_else(|| {
            error!(Type, "dtype {name} is not supported. Convert it to a bool, number, time, bytes or str.")
        })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.class {
            Class::Bool => return f.write_str("bool"),
            Class::Bytes => return f.write_str("bytes"),
            Class::Str => return f.write_str("str"),
            Class::Int => "int",
            Class::UInt => "uint",
            Class::Float => "float",
            Class::BFloat => "bfloat",
            Class::Complex => "complex",
            Class::Datetime => "datetime",
            Class::Timedelta => "timedelta",
        };
        write!(f, "{prefix}{}", self.size() * 8)?;
        match (TIME_UNITS[usize::from(self.time_unit)], self.time_step) {
            ("", _) => Ok(()),
            (unit, 1) => write!(f, "[{unit}]"),
            (unit, step) => write!(f, "[{step}{unit}]"),
        }
    }
}

impl From<DType> for String {
    fn from(dtype: DType) -> Self {
        dtype.to_string()
    }
}

impl TryFrom<String> for DType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

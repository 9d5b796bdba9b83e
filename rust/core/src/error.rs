//! The one error type.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Makes an [`Error`] of a [`Kind`] from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::Error::new($crate::Kind::$kind, format!($($message)*))
    };
}

/// Returns early with an [`error!`].
#[macro_export]
macro_rules! fail {
    ($($error:tt)*) => {
        return Err($crate::error!($($error)*))
    };
}

#[derive(Clone)]
pub enum Kind {
    Value,
    Type,
    Index,
    /// One bad element.
    Data,
    Cache,
    State,
    Memory,
    Io {
        code: Option<i32>,
    },
    /// An exception of the host language, carried through unchanged.
    Foreign(Arc<dyn Any + Send + Sync>),
    /// The host's own exception for Ctrl-C and the like.
    Interrupt(Arc<dyn Any + Send + Sync>),
    /// Nobody waits for this work any more.
    Cancelled,
    /// Work that was tried on the default pool turned out to need a Python function.
    NeedsPython,
    Other,
}

#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: Kind,
    message: String,
    place: Option<String>,
    /// What a later stage has to add.
    note: Option<String>,
    fatal: bool,
    lasting: bool,
}

impl Error {
    pub fn new(kind: Kind, message: String) -> Self {
        Self(Arc::new(Details { kind, message, place: None, note: None, fatal: false, lasting: false }))
    }

    /// A failed system call, as in "cannot `action` `path`: reason".
    pub fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        let cure = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
                ". Make room and run again: what was finished is kept."
            }
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                ". Change the permissions, or use another directory."
            }
            _ => "",
        };
        let message = format!("cannot {action} {}: {cause}{cure}", path.display());
        Self::new(Kind::Io { code: cause.raw_os_error() }, message)
    }

    pub fn out_of_memory(bytes: usize) -> Self {
        error!(Memory, "cannot allocate {bytes} bytes. Use smaller batches or elements, or a cache on disk.")
    }

    pub fn from_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        error!(Other, "internal error, which is a bug in feedline: {}", text.unwrap_or("unknown panic"))
    }

    pub fn kind(&self) -> &Kind {
        &self.0.kind
    }

    /// The stage and element where it arose.
    pub fn place(&self) -> Option<&str> {
        self.0.place.as_deref()
    }

    /// Says where it arose, unless an earlier stage already has.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        if self.0.place.is_none() {
            Arc::make_mut(&mut self.0).place = Some(place.to_string());
        }
        self
    }

    /// `at`, for an error of a whole stage. Exceptions that only pass through are left as they are.
    pub fn in_stage(self, stage: &str) -> Self {
        if matches!(self.kind(), Kind::Interrupt(_) | Kind::Cancelled) { self } else { self.at(stage) }
    }

    pub fn at_element(self, stage: &str, position: u64) -> Self {
        self.at(format_args!("{stage}: element {position}"))
    }

    /// Whether `ignore_errors` may pass over it.
    pub fn is_skippable(&self) -> bool {
        matches!(self.kind(), Kind::Data | Kind::Foreign(_)) && !self.0.fatal
    }

    /// Whether it belongs at its place in the stream, unlike an interrupt, which is due at once.
    pub fn is_in_order(&self) -> bool {
        !matches!(self.kind(), Kind::Interrupt(_) | Kind::Cancelled)
    }

    /// `Err` unless it belongs at its place in the stream.
    pub fn in_order(self) -> Result<Self> {
        if self.is_in_order() { Ok(self) } else { Err(self) }
    }

    /// The same exception, for one that a signal handler raised, and that is no element's fault.
    pub fn urgent(self) -> Self {
        match self.kind() {
            Kind::Foreign(exception) => Self::new(Kind::Interrupt(exception.clone()), self.0.message.clone()),
            _ => self,
        }
    }

    /// The same error, for where passing over it would lose more than one element.
    pub fn fatal(mut self) -> Self {
        Arc::make_mut(&mut self.0).fatal = true;
        self
    }

    /// The same error, for a stream that it has ended: every later element is this error too.
    pub fn lasting(mut self) -> Self {
        Arc::make_mut(&mut self.0).lasting = true;
        self.fatal()
    }

    pub fn is_lasting(&self) -> bool {
        self.0.lasting
    }

    pub fn is_fatal(&self) -> bool {
        self.0.fatal
    }

    pub fn noted(mut self, note: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).note = Some(note.to_string());
        self
    }

    pub fn note(&self) -> Option<&str> {
        self.0.note.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place() {
            Some(place) => write!(f, "{place}: {}", self.0.message),
            None => f.write_str(&self.0.message),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Runs `work`, and turns a panic into an error.
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::from_panic(panic.as_ref())))
}

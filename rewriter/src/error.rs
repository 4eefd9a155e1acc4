//! Why a program cannot be hardened.

use std::io;
use std::path::{Path, PathBuf};

/// What is wrong with one file.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("is not a well-formed x86-64 ELF file ({0})")]
    Malformed(String),
    #[error("cannot be hardened: {0}")]
    Unsupported(String),
    #[error("has no code")]
    NoCode,
    #[error("is beyond Tacit's limits: {0}")]
    TooLarge(&'static str),
}

impl Problem {
    pub(crate) fn malformed(detail: impl ToString) -> Self {
        Self::Malformed(detail.to_string())
    }

    pub(crate) fn unsupported(reason: impl ToString) -> Self {
        Self::Unsupported(reason.to_string())
    }

    pub(crate) fn of(self, path: &Path) -> Error {
        Error::Module { path: path.to_owned(), problem: self }
    }
}

impl From<gimli::Error> for Problem {
    fn from(error: gimli::Error) -> Self {
        Self::malformed(format!("unwind tables: {error}"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} {problem}", path.display())]
    Module { path: PathBuf, problem: Problem },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}

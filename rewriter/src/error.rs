//! Why a program cannot be hardened.

use std::io;
use std::path::{Path, PathBuf};

pub use tacit_elf::Problem;

/// A fault of the input, of the request or of the system. Each message is one line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of the program's files is damaged, unsupported or too large.
    #[error("{} {problem}", path.display())]
    Module {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: Problem,
    },
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The request cannot be met. The text has the cause, then the remedy.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}

/// As `Error`, and tells a fault of Tacit's own from the others.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The fault is not Tacit's.
    #[error(transparent)]
    Error(#[from] Error),
    /// Tacit should be able to do this, and failed to.
    #[error("cannot {action} in {}; this is a bug in tacit, so please report it", path.display())]
    Bug {
        /// The file that was being rewritten.
        path: PathBuf,
        /// What was tried, with the instruction and its address.
        action: String,
    },
}

/// A `Failure` that does not yet name its file.
#[derive(Debug)]
pub(crate) enum ModuleFailure {
    Problem(Problem),
    /// What was tried.
    Bug(String),
}

impl From<Problem> for ModuleFailure {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

/// Something wrong with a file, which becomes an error once it has the file's path.
pub(crate) trait OfFile {
    type Named;
    fn of(self, path: &Path) -> Self::Named;
}

impl OfFile for Problem {
    type Named = Error;
    fn of(self, path: &Path) -> Error {
        Error::Module { path: path.to_owned(), problem: self }
    }
}

impl OfFile for ModuleFailure {
    type Named = Failure;
    fn of(self, path: &Path) -> Failure {
        match self {
            Self::Problem(problem) => problem.of(path).into(),
            Self::Bug(action) => Failure::Bug { path: path.to_owned(), action },
        }
    }
}

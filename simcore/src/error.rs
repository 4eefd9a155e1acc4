//! Why a simulation could not start or go on. Each message names a cause and a remedy.

use std::io;

/// Each message is one line: the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error("cannot load {path}: {cause}; give an intact x86-64 Linux executable")]
    Load { path: String, cause: String },
    #[error("core {name}: {problem}")]
    Config { name: String, problem: String },
    /// Something that a real machine would do and this one does not.
    #[error("the simulator does not support {what}, at {place}; run this program natively")]
    Unsupported { what: String, place: String },
    #[error("{0}")]
    NothingCounted(String),
    /// A defence stopped the machine, or could not use the program's hints.
    #[error("{0}")]
    Defense(String),
    #[error("this machine lacks {0}, which the simulator needs; use another machine")]
    Host(String),
    #[error("cannot write the {what}: {cause}; check the free space")]
    Output { what: &'static str, cause: io::Error },
    #[error("cannot read the observations in {path}: {cause}; record them again with `tacit sim --observe`")]
    Observations { path: String, cause: String },
    #[error("the pipeline stopped at {place} in cycle {cycle}; this is a bug in tacit, please report it")]
    Deadlock { place: String, cycle: u64 },
}

/// A result whose error is this crate's, unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

//! Write traces: what an observer of deterministically encrypted memory sees of a run.
//!
//! [`Recording`] makes a trace, [`compare`] compares two, and [`render`] presents the result.
//! `docs/traces.md` describes the model, the statistical test and the file.

mod diff;
mod file;
mod record;
pub mod render;

use std::io;
use std::path::PathBuf;

pub use diff::{Comparison, compare};
pub use file::{Index, Trace, is_trace};
pub use record::{Audit, Recording, Weakness, is_hardened};

/// A block is compared with the contents that it had before each of this many writes.
pub const WINDOW: usize = 16;

/// Each message is one line: the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error("cannot read the trace {}: {cause}; check the path", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write the trace {}: {cause}; choose a file in a writable folder with room", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{} exists and is not a trace; remove it, or choose another name", .0.display())]
    WouldOverwrite(PathBuf),
    #[error("{} is not a trace; make one with `tacit trace`", .0.display())]
    NotATrace(PathBuf),
    #[error("the trace {} is damaged ({detail}); make a new one with `tacit trace`", path.display())]
    Damaged { path: PathBuf, detail: &'static str },
    #[error("the trace {} has version {version}, which this tacit cannot read; make a new one", path.display())]
    Version { path: PathBuf, version: u32 },
    #[error(
        "the traces are of different programs, {0} and {1}; trace one program, or it and its hardened copy"
    )]
    OtherProgram(String, String),
    #[error("the traces ran different builds of {0}; make both again from the same files")]
    OtherBuild(String),
}

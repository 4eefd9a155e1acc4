//! Turns a profile into a leakage report: symbolised, ranked, filtered by suppressions, and formatted.
//!
//! [`Report::new`] is the way in. `docs/reports.md` describes the result.

mod advice;
mod assemble;
mod binary;
mod formats;
mod model;
mod parts;
mod pattern;
mod reach;
mod source;
mod suppress;

use std::io;
use std::path::PathBuf;

pub use assemble::Options;
pub use binary::Binary;
pub use formats::Format;
pub use model::Report;
pub use parts::is_parser;
pub use pattern::Pattern;
pub use suppress::{BASELINE_HEADER, Suppressions, parse_kinds};
pub use tacit_output::{counted, printable, printable_json};

/// Each message is one line: the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error(transparent)]
    Profile(#[from] tacit_profile::Error),
    #[error("{}, which the profile lists, is not an ELF file; make a new profile", .0.display())]
    NotElf(PathBuf),
    #[error(
        "the profile is from an earlier tacit, which kept no findings; make it again with `tacit analyze`"
    )]
    NoFindings,
    #[error("cannot read the suppression file {}: {cause}; check its path", path.display())]
    Suppressions { path: PathBuf, cause: io::Error },
    #[error("line {line} of {} {problem}", path.display())]
    Rule { path: PathBuf, line: usize, problem: &'static str },
    #[error(
        "no module has a function named {0}; check the name given to --require-secret, and that the file has symbols"
    )]
    UnknownFunction(String),
    #[error("cannot format the report: {0}; this is a bug in tacit, so use another --format")]
    Format(String),
}

//! The ELF note that holds a file's hints. Its type gives the version of their format.

use tacit_elf::Problem;
use tacit_elf::note::{self, Found};

use crate::Error;

/// The name of the note's section.
pub const SECTION: &str = ".note.tacit.hints";
/// `readelf` reads the lowest note types as its own, whoever owns them.
const TYPE_OF_VERSION_ZERO: u32 = 0x7ac1_0000;

fn malformed(problem: Problem) -> Error {
    Error::Malformed(if let Problem::Malformed(detail) = problem { detail } else { problem.to_string() })
}

/// The note's version and contents.
pub fn find(file: &[u8]) -> Result<Option<(u32, &[u8])>, Error> {
    match note::find(file, SECTION).map_err(malformed)? {
        Found::Nothing => Ok(None),
        Found::Note(kind, contents) => Ok(Some((kind.wrapping_sub(TYPE_OF_VERSION_ZERO), contents))),
        _ => Err(Error::Damaged("the note is cut short".into())),
    }
}

pub fn attach(file: &[u8], version: u32, contents: &[u8]) -> Result<Vec<u8>, Error> {
    note::attach(file, SECTION, TYPE_OF_VERSION_ZERO + version, contents).map_err(malformed)
}

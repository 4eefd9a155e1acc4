//! Reads and edits x86-64 ELF files, and names the functions in them.
//!
//! [`Image`] is the reader, and [`Linkage`] adds what the dynamic loader sees. [`Symboliser`] spells function
//! names for every option and output of Tacit. [`Editor`] and [`NewFile`] write.

mod address;
mod debug_file;
mod dynamic;
mod editor;
mod functions;
mod image;
pub mod names;
mod new_file;
pub mod note;
pub mod origins;
mod sections;
mod symboliser;

pub use address::{FileOffset, NewAddress, OriginalAddress, PAGE, page_down, page_up};
pub use dynamic::Linkage;
pub use editor::Editor;
pub use functions::{Entry, Functions, unwound_extents};
pub use image::{Image, Section, Segment, Symbol};
pub use new_file::{FILE_HEADER_BYTES, NewFile, SEGMENT_BYTES, encode_segments, encode_words};
/// The constants of the format.
pub use object::elf as constants;
pub use sections::SectionTable;
pub use symboliser::{Frame, Symboliser};

/// What is wrong with one file. It prints as the rest of a sentence that starts with the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// The file breaks the format's rules.
    #[error("is not a well-formed x86-64 ELF file ({0})")]
    Malformed(String),
    /// The file is sound, but uses something that Tacit does not support.
    #[error("cannot be hardened: {0}")]
    Unsupported(String),
    /// It has no executable segment.
    #[error("has no code")]
    NoCode,
    /// It exceeds a stated limit.
    #[error("is beyond Tacit's limits: {0}")]
    TooLarge(&'static str),
}

impl Problem {
    /// A `Malformed` with this detail.
    pub fn malformed(detail: impl ToString) -> Self {
        Self::Malformed(detail.to_string())
    }

    /// An `Unsupported` with this reason.
    pub fn unsupported(reason: impl ToString) -> Self {
        Self::Unsupported(reason.to_string())
    }
}

impl From<gimli::Error> for Problem {
    fn from(error: gimli::Error) -> Self {
        Self::malformed(format!("unwind tables: {error}"))
    }
}

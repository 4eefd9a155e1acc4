//! How results leave Tacit: files that appear whole or not at all, and text that stays text.

mod atomic;
pub mod html;
mod text;

pub use atomic::{AtomicFile, PRIVATE, SHARED, StagedFile};
pub use text::{counted, printable, printable_json};

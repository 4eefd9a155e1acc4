//! Rewrites x86-64 ELF programs and their libraries.
//!
//! `module` takes one file through `elf`, `code`, `mask`, `relocate` and back to `elf`.
//! `folder` does that for a program and everything that it loads.

mod assembler;
mod code;
mod defense;
mod dual_path;
mod elf;
mod error;
mod folder;
mod mask;
mod module;
mod non_transient;
mod origins;
mod relocate;
mod summary;
mod trampolines;
mod unwind;

pub use defense::{Defense, Defenses};
pub use elf::Editor;
pub use error::{Error, Problem};
pub use folder::{
    Destination, Draft, Drift, Invocation, Job, Manifest, Output, check_can_harden, harden, harden_knowing,
};
pub use mask::{Generator, Level, Options};
pub use module::rewrite_library;
pub use origins::Origins;
pub use summary::{ModuleSummary, Place, Summary};

//! Rewrites x86-64 ELF programs and their libraries.
//!
//! A module goes through four stages, each of which uses only those before it:
//!
//! | Stage | Job |
//! |---|---|
//! | `facts` | Finds the code, and works out control flow, liveness and the use of stack frames. |
//! | `plan` | Decides what each access does. The result is data. |
//! | `lower` | Emits the new code. |
//! | `link` | Gives it addresses and unwind entries, and writes the file. |
//!
//! `folder` holds a program with all that it loads, and each defence is one of the `passes` over that.

mod defense;
mod error;
mod facts;
mod folder;
mod link;
mod lower;
mod options;
mod passes;
mod plan;
#[cfg(test)]
mod specimen;

pub use defense::{Defense, Defenses};
pub use error::{Error, Failure, Problem};
pub use folder::{
    Destination, Draft, Drift, Invocation, Job, Manifest, ModuleSummary, Output, Place, Summary, Supplement,
    check_can_harden,
};
pub use options::{Generator, Level, Options};
pub use passes::{Examined, Examiner, harden, harden_examining, harden_knowing, rewrite_library};
pub use tacit_elf::Editor;
pub use tacit_elf::origins::Origins;

//! Runs x86-64 Linux programs on a model of a processor.
//!
//! [`Stepper`] runs one without any timing, and reports each instruction.

// The core that uses the rest of the machine lands next.
#![allow(dead_code, unused_imports)]

mod error;
mod machine;
mod stepper;

pub use error::{Error, Result};
pub use machine::{Access, Exit, MappedModule, Overlay, Program, Site, anonymous_file};
pub use stepper::{Retired, Stepper};

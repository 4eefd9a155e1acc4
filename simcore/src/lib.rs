//! Runs x86-64 Linux programs on a model of a processor.
//!
//! [`simulate`] runs one on the cycle-level core that a [`Config`] describes, and returns its
//! [`Statistics`]. [`Stepper`] runs one without any timing, and reports each instruction.

mod checkpoint;
mod config;
mod defenses;
mod error;
mod machine;
mod memory;
mod observe;
mod pipeline;
mod plan;
mod predict;
mod sampling;
mod sets;
mod simulation;
mod skipping;
pub mod statistics;
mod stepper;
mod tag;
mod uops;

pub use checkpoint::Checkpoint;
pub use config::{Config, DEFAULT_CORE};
pub use defenses::{Fault, MemoryPolicy, Policy};
pub use error::{Error, Result};
pub use machine::{Access, Exit, MappedModule, Overlay, Program, Site, anonymous_file};
pub use observe::{
    Difference, DifferingSite, Divergence, compare_buses, compare_ciphertexts, compare_observations,
    holds_observations,
};
pub use plan::{Findings, Interval, Plan};
pub use sampling::{DEFAULT_PERIOD, Estimate, SHORTEST_PERIOD};
pub use simulation::{Options, Outcome, Progress, simulate, simulate_planned, simulate_with_progress};
pub use statistics::Statistics;
pub use stepper::{Retired, Stepper};

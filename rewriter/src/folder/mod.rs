//! A program with its loader and libraries, on their way into a folder that can be moved.

mod destination;
mod draft;
mod manifest;
mod sources;
mod staging;
mod summary;

use std::ffi::OsString;
use std::path::PathBuf;

pub use destination::Destination;
pub use draft::{Draft, Output};
pub use manifest::{Drift, Invocation, Manifest};
pub use sources::check_can_harden;
pub(crate) use sources::{Source, check_supported};
pub use summary::{ModuleSummary, Place, Summary};
use tacit_profile::Profile;

use crate::defense::Defenses;
use crate::options::Options;

/// What to harden, and how.
pub struct Job {
    /// What training learned. Without training, it only names the program.
    pub profile: Profile,
    /// The hardened program's file name.
    pub name: OsString,
    /// Libraries that training did not load.
    pub libraries: Vec<PathBuf>,
    /// What to apply.
    pub defenses: Defenses,
    /// How to mask.
    pub options: Options,
    /// Whether `non-transient` leaves the stacks unmarked.
    pub public_stack: bool,
    /// Recorded in the manifest, for `tacit rebuild`.
    pub invocation: Invocation,
}

//! Hardens a program with its loader and libraries, into a folder that can be moved.
//!
//! Each defence is a pass over a [`Draft`] of the folder.

mod destination;
mod draft;
mod foresight;
mod manifest;
mod masking;
mod plain;
mod sources;
mod staging;

use std::ffi::OsString;
use std::path::PathBuf;

use tacit_abi::LIBRARY_FOLDER;
use tacit_profile::{Conduct, Profile};

use crate::defense::{Defense, Defenses};
use crate::error::Error;
use crate::mask::Options;
use crate::non_transient;
pub use destination::Destination;
pub use draft::{Draft, Output};
pub use manifest::{Drift, Invocation, Manifest};
pub(crate) use sources::Source;
pub use sources::check_can_harden;

pub struct Job {
    /// What training learned. Without training, it only names the program.
    pub profile: Profile,
    /// The hardened program's file name.
    pub name: OsString,
    /// Libraries that training did not load.
    pub libraries: Vec<PathBuf>,
    pub defenses: Defenses,
    pub options: Options,
    /// Whether `non-transient` leaves the stacks unmarked.
    pub public_stack: bool,
    pub invocation: Invocation,
}

/// Applies the job's defences that change code. Branch traces describe the code that finally runs,
/// so they are recorded on the result, and a draft that lacks them is not installed.
pub fn harden(job: &Job) -> Result<Draft<'_>, Error> {
    harden_knowing(job, &Conduct::unknown())
}

/// As `harden`, and refuses a program that would be stopped for doing what it did in training.
pub fn harden_knowing<'a>(job: &'a Job, conduct: &Conduct) -> Result<Draft<'a>, Error> {
    if [LIBRARY_FOLDER, manifest::FILE_NAME].iter().any(|reserved| job.name == *reserved) {
        return Err(Error::Refused(format!(
            "the hardened folder needs the name {} itself; rename the program",
            job.name.display()
        )));
    }
    let mut draft = Draft::new(job)?;
    if job.defenses.has(Defense::DualPath) {
        crate::dual_path::apply(&mut draft)?;
    }
    let start_up =
        if job.defenses.has(Defense::NonTransient) { non_transient::apply(&mut draft)? } else { None };
    if job.defenses.has(Defense::Mask) {
        foresight::check(&mut draft, conduct)?;
        masking::apply(&mut draft)?;
    } else {
        plain::apply(&mut draft)?;
    }
    if let Some(start_up) = start_up {
        start_up.finish(&mut draft);
    }
    Ok(draft)
}

//! The defences, each a pass over a [`Draft`] of the hardened folder.

mod dual_path;
mod masking;
mod non_transient;
mod plain;

pub use masking::rewrite_library;
use tacit_profile::Conduct;

use crate::defense::Defense;
use crate::error::{Error, Failure};
use crate::folder::{Draft, Job};

/// Applies the job's defences that change code. Branch traces describe the code that finally runs,
/// so they are recorded on the result, and a draft that lacks them is not installed.
pub fn harden(job: &Job) -> Result<Draft<'_>, Error> {
    harden_knowing(job, &Conduct::unknown()).map_err(|failure| match failure {
        Failure::Error(error) => error,
        bug => Error::Refused(bug.to_string()),
    })
}

/// As `harden`, and refuses a program that would be stopped for doing what it did in training.
pub fn harden_knowing<'a>(job: &'a Job, conduct: &Conduct) -> Result<Draft<'a>, Failure> {
    let mut draft = Draft::new(job)?;
    if job.defenses.has(Defense::DualPath) {
        crate::passes::dual_path::apply(&mut draft)?;
    }
    let start_up =
        if job.defenses.has(Defense::NonTransient) { non_transient::apply(&mut draft)? } else { None };
    if job.defenses.has(Defense::Mask) {
        masking::apply(&mut draft, conduct)?;
    } else {
        plain::apply(&mut draft)?;
    }
    if let Some(start_up) = start_up {
        start_up.finish(&mut draft);
    }
    Ok(draft)
}

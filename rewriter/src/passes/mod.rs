//! The defences, each a pass over a [`Draft`] of the hardened folder.

mod constant_time;
mod dual_path;
mod locator;
mod masking;
mod non_transient;
mod plain;

use std::path::Path;
use std::sync::LazyLock;

pub use constant_time::{Examined, Examiner};
pub use masking::rewrite_library;
use rayon::prelude::*;
use tacit_profile::{Conduct, Module as Trained, Profile};

use crate::defense::Defense;
use crate::error::{Error, Failure, OfFile, Problem};
use crate::facts::procedures::Code;
use crate::folder::{Draft, Job, Source, Supplement};
use crate::plan::Claims;

/// What training saw of a source, which may be nothing.
fn trained_of<'a>(profile: &'a Profile, source: &Source) -> &'a Trained {
    static UNTRAINED: LazyLock<Trained> = LazyLock::new(Trained::default);
    profile.modules.iter().find(|module| module.path == source.path).unwrap_or(&UNTRAINED)
}

fn source_at(sources: &[Source], path: &Path) -> Option<usize> {
    sources.iter().position(|source| source.path == path)
}

/// Analyses the originals that are wanted and have code.
fn read_codes<'a>(
    sources: &'a [Source],
    profile: &'a Profile,
    is_wanted: impl Fn(&Source) -> bool + Sync,
) -> Result<Vec<Option<Code<'a>>>, Error> {
    let read = |source: &'a Source| match is_wanted(source)
        .then(|| Code::read(&source.data, trained_of(profile, source)))
    {
        None | Some(Err(Problem::NoCode)) => Ok(None),
        Some(code) => code.map(Some).map_err(|problem| problem.of(&source.path)),
    };
    sources.par_iter().map(read).collect()
}

/// Applies the job's defences that change code. Branch traces describe the code that finally runs,
/// so they are recorded on the result, and a draft that lacks them is not installed.
pub fn harden(job: &Job) -> Result<Draft<'_>, Error> {
    harden_knowing(job, &Supplement::new(Conduct::unknown())).map_err(|failure| match failure {
        Failure::Error(error) => error,
        bug => Error::Refused(bug.to_string()),
    })
}

/// As `harden`, with more to go on.
pub fn harden_knowing<'a>(job: &'a Job, supplement: &Supplement) -> Result<Draft<'a>, Failure> {
    harden_examining(job, supplement, None)
}

/// As `harden_knowing`, with a way to run the result. Constant-time needs that, and dual-path protects more with it.
pub fn harden_examining<'a>(
    job: &'a Job,
    supplement: &Supplement,
    examiner: Option<&mut dyn Examiner>,
) -> Result<Draft<'a>, Failure> {
    let mut draft = Draft::new(job, supplement)?;
    let mut claims = vec![Claims::default(); draft.outputs.len()];
    if job.defenses.has_constant_time() {
        let unexamined =
            || Error::Refused("constant-time must analyse its result; call harden_examining".into());
        constant_time::apply(&mut draft, supplement, &mut claims, examiner.ok_or_else(unexamined)?)?;
    } else if job.defenses.has(Defense::DualPath) {
        dual_path::apply(&mut draft, supplement, &mut claims, examiner)?;
    }
    let start_up = if job.defenses.has(Defense::NonTransient) {
        non_transient::apply(&mut draft, supplement, &claims)?
    } else {
        None
    };
    if job.defenses.has(Defense::Mask) {
        masking::apply(&mut draft, supplement)?;
    } else {
        plain::apply(&mut draft)?;
    }
    if let Some(start_up) = start_up {
        start_up.finish(&mut draft);
    }
    Ok(draft)
}

//! Says whether each secret is safe in a masked or constant-time folder, on one input.
//!
//! The hardened program itself runs under taint analysis, while an audit watches what each write does to the
//! masks. A secret is open where an instruction both wrote it and lacked fresh bits. The original runs too:
//! for its result, and for the timing leaks that masking leaves. Those of a constant-time folder are its own.

mod naming;
mod outcome;
pub mod render;
mod results;
mod verdicts;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub use outcome::{OpenSite, Outcome, Part, Results, SecretVerdict, Site, TimingLeak, Verdict};
use tacit_analyzer::{Error as RunError, ExecutableMemory, Failure, Level};
use tacit_branch_trace::Stream;
use tacit_rewriter::{Defense, Manifest};
use tacit_train::Trainer;
use tacit_writes::Audit;
use verdicts::{judge, timing_leaks};

/// Each message is one line: the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The original cannot be analysed.
    #[error(transparent)]
    Training(#[from] tacit_train::Error),
    /// A secret cannot be used.
    #[error(transparent)]
    Secret(#[from] RunError),
    /// The folder is not one that `harden` wrote.
    #[error(transparent)]
    Folder(#[from] tacit_rewriter::Error),
    /// A file or a descriptor failed.
    #[error("cannot {0}: {1}")]
    Io(String, std::io::Error),
    /// The request does not fit the folder.
    #[error("{0}")]
    Request(String),
}

/// The folder's program and its original.
fn programs(folder: &Path, manifest: &Manifest) -> Result<[PathBuf; 2], Error> {
    let (name, original) =
        manifest.program().filter(|_| manifest.defenses.has(Defense::Mask) || manifest.defenses.has_constant_time()).ok_or_else(|| {
            Error::Request(format!(
                "{} is not masked or constant-time, so this processor has nothing to check; use `tacit compare`",
                folder.display()
            ))
        })?;
    // A program may act on the name that it is started by, so the original is too, if it has a link of that name.
    let namesakes = [original.with_file_name(name), Path::new("/usr/bin").join(name)];
    let link = namesakes.into_iter().find(|link| link.canonicalize().is_ok_and(|target| target == original));
    // A server that starts itself again, as sshd does, insists on a whole path.
    let copy =
        std::path::absolute(folder.join(name)).map_err(|cause| Error::Io("find the folder".into(), cause))?;
    Ok([copy, link.unwrap_or_else(|| original.to_owned())])
}

/// Runs both programs with `arguments`, and follows the secrets that `trainer` names.
pub fn check(folder: &Path, arguments: &[OsString], trainer: &Trainer) -> Result<Outcome, Error> {
    if !trainer.secrets.values.is_empty() {
        return Err(Error::Request(
            "masked memory never shows a --secret-value; name the file or stream that it comes from".into(),
        ));
    }
    let manifest = Manifest::load(folder)?;
    let mut trainer = trainer.clone();
    trainer.method.level = if manifest.needs_avx512 { Level::Avx512 } else { Level::Avx2 };
    let [hardened, original] =
        programs(folder, &manifest)?.map(|program| [&[program.into()], arguments].concat());
    let names = trainer.secrets.names_in(&trainer.situation)?;
    let unrepeatable = |cause| Error::Io("keep the program's input for its later runs".into(), cause);
    let streams = Stream::keep_all(&trainer.secrets.descriptors, true).map_err(unrepeatable)?;
    let rewind = || streams.iter().try_for_each(Stream::rewind).map_err(unrepeatable);

    trainer.situation.helpers = manifest.helpers().map(|(_, original)| original.to_owned()).collect();
    let before = trainer.train(&original, ExecutableMemory::Denied)?.profile;
    let mut results = match trainer.drive {
        Some(_) => Results::Driven,
        None => results::compare(&original, &hardened, trainer.timeout, rewind)?,
    };
    rewind()?;
    let copy = |(name, _)| {
        folder
            .join(name)
            .canonicalize()
            .map_err(|cause| Error::Io(format!("find {}", Path::display(name)), cause))
    };
    trainer.situation.helpers = manifest.helpers().map(copy).collect::<Result<_, _>>()?;
    let (audit, is_masked) = (Audit::default(), manifest.defenses.has(Defense::Mask));
    let mut unchecked = before.gaps();
    let after = match unless_programs_fault(trainer.run(
        &hardened,
        is_masked.then(|| audit.watch()),
        ExecutableMemory::Allowed,
    ))? {
        Ok(record) => Some(record.profile),
        Err(cause) => {
            // A server has not yet run without the audit.
            if results == Results::Driven {
                rewind()?;
                if unless_programs_fault(trainer.train(&hardened, ExecutableMemory::Allowed))?.is_err() {
                    results = Results::Different;
                }
            }
            unchecked.push(match results {
                Results::Different => format!("The hardened program failed where the original did not: {cause}."),
                _ => format!(
                    "The hardened program works, but failed under the audit: {cause}. The audit slows it a hundredfold or more, so lengthen its timeouts and those of any --drive command."
                ),
            });
            None
        }
    };
    let mut notes: Vec<_> = manifest.verify(folder)?.iter().map(|drift| format!("{drift}.")).collect();
    if !is_masked {
        notes.push("The folder is not masked, so ciphertext collisions were not checked.".into());
    } else if before.threaded {
        notes.push(
            "With threads, a public word that may be an atomic one keeps the mask that it finds, which shows whether it equals a secret that it overwrites. `tacit diff` finds those writes."
                .into(),
        );
    }
    let secrets = if is_masked { judge(names, &before, after.as_ref(), &audit)? } else { Vec::new() };
    let is_constant_time = manifest.defenses.has_constant_time();
    // Under the audit, the analysis does without the values that keep a repair's selections public.
    let unaudited = (is_constant_time && is_masked && after.is_some()).then(|| {
        rewind()?;
        Ok::<_, Error>(trainer.train(&hardened, ExecutableMemory::Allowed)?.profile)
    });
    let unaudited = unaudited.transpose()?;
    let timing =
        timing_leaks(unaudited.as_ref().or(after.as_ref()).filter(|_| is_constant_time).unwrap_or(&before))?;
    if secrets.is_empty()
        && (is_masked || before.modules.iter().all(|module| module.reached_by_secret.is_empty()))
    {
        unchecked.push("No secret was named or seen; name one, as with --secret-file.".into());
    }
    let program =
        folder.join(Path::new(&hardened[0]).file_name().unwrap_or_default()).to_string_lossy().into();
    Ok(Outcome { version: 1, program, results, secrets, timing, is_constant_time, unchecked, notes })
}

/// Turns a failure of the program's own into a value.
fn unless_programs_fault<T>(run: Result<T, tacit_train::Error>) -> Result<Result<T, RunError>, Error> {
    use RunError::*;
    match run {
        Err(tacit_train::Error::Run(Failure::Run(cause) | Failure::Isolated(cause)))
            if matches!(
                cause,
                Crashed(_) | Failed(_) | DriverFailed(_) | EndedBeforeDriver | NeverRead(_)
            ) =>
        {
            Ok(Err(cause))
        }
        other => Ok(Ok(other?)),
    }
}

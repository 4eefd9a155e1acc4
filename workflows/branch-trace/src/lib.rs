//! Cassandra's offline half: records where the branches of crypto code go, and embeds that.
//!
//! `rehearsal` runs the finished program and `recorder` watches, feeding `compress`. `evidence`
//! compares the runs of one input, and `merge` those of several. `docs/branch-traces.md` has the rules.

mod catalog;
mod compress;
mod evidence;
mod merge;
mod recorder;
mod regions;
mod rehearsal;
mod report;
mod scope;
mod streams;
mod variants;

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tacit_analyzer::Secrets;
use tacit_hints::branch_trace::{BranchTraces, Hint, MOST_MODES};
use tacit_profile::Conduct;
use tacit_rewriter::Draft;

use catalog::Catalog;
use evidence::{Evidence, Facts};
use rehearsal::Stage;
pub use report::Census;
use scope::Scope;
pub use streams::Stream;

/// The mode of an input that names none.
pub const DEFAULT_MODE: &str = "default";

/// One way to run the program.
pub struct Input {
    /// Inputs of one mode must agree on a trace. Modes each have their own.
    pub mode: String,
    /// Its `argv`.
    pub arguments: Vec<OsString>,
    /// What is secret in this run.
    pub secrets: Secrets,
    /// What it reads from inherited descriptors, standard input among them.
    pub streams: Vec<(i32, Vec<u8>)>,
}

/// What to record, and how.
pub struct Request<'a> {
    /// The first is the main one.
    pub inputs: Vec<Input>,
    /// Modules and functions. If there are none, crypto code is what runs while secrets are in use.
    pub crypto: Vec<String>,
    /// Secret files, each with a file that holds another secret of its kind.
    pub other_secrets: Vec<(PathBuf, PathBuf)>,
    /// Whether a branch that taint calls secret gets a trace if all secrets agree on it.
    /// They can agree by chance, and the trace then holds a bit of the training secret.
    pub sizes_are_public: bool,
    /// Whether the profile was made earlier, perhaps with secrets that the inputs do not name.
    pub has_stored_profile: bool,
    /// Without a command that drives it, a server gets crypto ranges and no traces.
    pub is_server: bool,
    /// For each run.
    pub timeout: Option<Duration>,
    /// Keeps a run that timed out, or that exited with a status other than zero.
    pub allow_failure: bool,
    /// Abandons the recording when set.
    pub interrupted: &'a AtomicBool,
}

/// Each message is one line: the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error(transparent)]
    Rewriter(#[from] tacit_rewriter::Error),
    #[error(
        "no module or function is called {0}; check the name given to --crypto, and that the file is not stripped"
    )]
    UnknownCrypto(String),
    #[error("a binary holds traces for at most {MOST_MODES} modes; give fewer")]
    TooManyModes,
    #[error("cannot read {}: {cause}; restore it, or train again", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write the program to a temporary folder: {0}; set TMPDIR to a writable one")]
    Stage(io::Error),
    #[error("recording was interrupted; nothing was written")]
    Interrupted,
}

/// Gives the draft's program its traces. No code may change afterwards.
pub fn apply(draft: &mut Draft, request: &Request) -> Result<(), Error> {
    apply_knowing(draft, request, &Conduct::unknown(), None, false)
}

/// As `apply`, and gives no trace to a branch that the wide taint reached in training.
/// `drive` is the shell command that drives a server. With `knows_key_frames`, the sizes in a DER or PEM key are
/// public, as far as the full number of other secrets confirms.
pub fn apply_knowing(
    draft: &mut Draft,
    request: &Request,
    conduct: &Conduct,
    drive: Option<&OsStr>,
    knows_key_frames: bool,
) -> Result<(), Error> {
    let mut modes: Vec<String> = Vec::new();
    for input in &request.inputs {
        modes.extend((!modes.contains(&input.mode)).then(|| input.mode.clone()));
    }
    if modes.len() > MOST_MODES {
        return Err(Error::TooManyModes);
    }
    let facts = Facts::new(draft.profile(), request.has_stored_profile, knows_key_frames);
    let catalog = Catalog::new(draft, conduct, &request.crypto, facts.has_secrets)?;
    let stage = Stage::new(draft, request, &catalog, drive)?;
    let evidence = request.inputs.iter().map(|input| Evidence::gather(&stage, input, request, &facts));
    let evidence: Vec<_> = evidence.collect::<Result<_, _>>()?;
    let scope = Scope::new(&catalog, &evidence);
    let record = merge::build(&catalog, &scope, &request.inputs, &evidence, modes);
    report::add_to(&mut draft.summary, &record, &catalog, &scope, &evidence);
    for (index, output) in draft.outputs.iter_mut().enumerate() {
        output.is_described |= describes(&record, index);
    }
    draft.outputs[0].hints.set(&record);
    Ok(())
}

fn describes(record: &BranchTraces, module: usize) -> bool {
    let hints = record.modules.iter().flat_map(|module| &module.branches).map(|branch| &branch.hint);
    let single =
        hints.filter_map(|hint| if let Hint::SingleTarget(target) = hint { Some(*target) } else { None });
    let mut targets =
        record.traces.iter().flat_map(|trace| &trace.patterns).map(|step| step.target).chain(single);
    !record.modules[module].crypto.is_empty() || targets.any(|target| usize::from(target.module) == module)
}

//! From a program to a hardened folder: trains or reads profiles, rewrites, records branch traces, installs.

mod avx512;
mod branch_traces;
mod examiner;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use branch_traces::Recorder;
pub use branch_traces::{FurtherInput, TraceOptions};
use examiner::Examiner;
use tacit_analyzer::{ExecutableMemory, Failure, Level};
use tacit_profile::Record;
use tacit_rewriter::{
    Defense, Defenses, Destination, Invocation, Job, Manifest, Options, Summary, Supplement,
};
use tacit_rewriter::{check_can_harden, harden_examining};
use tacit_train::{Trainer, find_program, resolve_program, uninterruptibly};

/// Each message is one line: the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The program cannot be trained on.
    #[error(transparent)]
    Training(#[from] tacit_train::Error),
    /// A profile cannot be read or merged.
    #[error(transparent)]
    Profile(#[from] tacit_profile::Error),
    /// The program or the folder is refused.
    #[error(transparent)]
    Folder(#[from] tacit_rewriter::Error),
    /// A module cannot be rewritten.
    #[error(transparent)]
    Rewriting(#[from] tacit_rewriter::Failure),
    /// A suppression file cannot be read.
    #[error(transparent)]
    Suppressions(#[from] tacit_report::Error),
    /// Branch traces cannot be recorded.
    #[error(transparent)]
    Traces(#[from] tacit_branch_trace::Error),
    /// What the program reads from a descriptor cannot be given to it a second time.
    #[error("cannot keep the program's input for its later runs; give it as a file: {0}")]
    Input(std::io::Error),
    /// The parts of the request do not fit together.
    #[error("{0}")]
    Request(String),
}

fn refuse<T>(reason: impl Into<String>) -> Result<T, Error> {
    Err(Error::Request(reason.into()))
}

/// What to harden, and how.
#[non_exhaustive]
pub struct Request {
    /// The program and its arguments. With `profiles` it may be empty.
    pub command: Vec<OsString>,
    /// What to apply.
    pub defenses: Defenses,
    /// For masking.
    pub options: Options,
    /// For non-transient: whether the stacks stay unmarked.
    pub public_stack: bool,
    /// For non-transient: whether calls that use no secret run on an unmarked stack.
    pub split_stack: bool,
    /// For constant-time: files of rules for the findings to leave alone.
    pub suppressions: Vec<PathBuf>,
    /// Profiles to use in place of training.
    pub profiles: Vec<PathBuf>,
    /// Libraries that training did not load, and folders of such.
    pub libraries: Vec<PathBuf>,
    /// For masking: programs that the first starts, named as a shell would find them.
    pub helpers: Vec<OsString>,
    /// For masking: whether a program is told that it lies where its original does. By default, training decides.
    pub tells_original_path: Option<bool>,
    /// For masking: modules that handle secrets, whatever training sees.
    pub secret_modules: Vec<OsString>,
    /// For masking: the level that every machine has on which the folder will run. By default that is
    /// `Level::Avx2`, unless the program uses AVX-512 without asking for it.
    pub cpu_level: Option<Level>,
    /// For training, and for recording branch traces.
    pub trainer: Trainer,
    /// More commands of the same program to train on, each with its own settings.
    pub further_runs: Vec<(Vec<OsString>, Trainer)>,
    /// For branch-trace.
    pub traces: TraceOptions,
    /// The manifest of a folder that is being made again. No library may take the place of another of its name.
    pub earlier: Option<Manifest>,
}

/// A folder that has been installed.
#[non_exhaustive]
pub struct Hardened {
    /// The hardened program, within the folder.
    pub program: PathBuf,
    /// What was done, and what is left unprotected.
    pub summary: Summary,
    /// What constant-time did, as the summary's JSON has it under that name.
    pub repairs: Option<serde_json::Value>,
}

impl Request {
    /// With default settings, and no secret named.
    pub fn new(command: Vec<OsString>, defenses: Defenses) -> Self {
        Self {
            command,
            defenses,
            options: Options::default(),
            public_stack: false,
            split_stack: false,
            suppressions: Vec::new(),
            profiles: Vec::new(),
            libraries: Vec::new(),
            secret_modules: Vec::new(),
            cpu_level: None,
            trainer: Trainer::default(),
            traces: TraceOptions::default(),
            helpers: Vec::new(),
            tells_original_path: None,
            further_runs: Vec::new(),
            earlier: None,
        }
    }

    fn trains(&self) -> bool {
        self.profiles.is_empty() && !self.options.mask_all
    }

    fn records_branches(&self) -> bool {
        self.defenses.has(Defense::BranchTrace)
    }

    /// Whether the result is run under the analysis. Dual-path does without, if it is given only a profile.
    fn examines(&self) -> bool {
        let can_run = self.trains() || (!self.command.is_empty() && self.trainer.names_a_secret());
        self.defenses.has_constant_time() || (self.defenses.has(Defense::DualPath) && can_run)
    }

    fn only_masks(&self) -> bool {
        !self.defenses.has_constant_time() && self.defenses.iter().all(|defense| defense == Defense::Mask)
    }

    fn runs(&self) -> impl Iterator<Item = (&Vec<OsString>, &Trainer)> {
        let further = self.further_runs.iter().map(|(command, trainer)| (command, trainer));
        [(&self.command, &self.trainer)].into_iter().chain(further)
    }

    /// Adds each run to `record`. `helpers` are canonical paths. `copy` runs in place of the program, and has a budget.
    /// Returns whether all runs kept to that.
    fn train(
        &self,
        record: &mut Record,
        copy: Option<(&Path, u64)>,
        helpers: &[PathBuf],
        memory: ExecutableMemory,
    ) -> Result<bool, Error> {
        for (index, (command, trainer)) in self.runs().enumerate() {
            let mut trainer = trainer.clone();
            // Masks go by whole bytes.
            trainer.method.is_coarse |= self.only_masks();
            trainer.method.level = self.cpu_level.unwrap_or_default();
            trainer.situation.helpers = helpers.to_vec();
            let mut command = command.clone();
            command.first_mut().zip(copy).into_iter().for_each(|(program, copy)| *program = copy.0.into());
            trainer.method.most_words = copy.map(|copy| copy.1);
            trainer.show_output &= copy.is_none();
            match trainer.train(&command, memory) {
                Ok(run) => record.merge(run)?,
                Err(tacit_train::Error::Run(Failure::OverBudget(part))) => {
                    record.merge(*part)?;
                    return Ok(false);
                }
                Err(error) if self.further_runs.is_empty() => return Err(error.into()),
                Err(error) => return refuse(format!("in run {}: {error}", index + 1)),
            }
        }
        Ok(true)
    }

    /// The part of the command that matters: its arguments do only if the program is run.
    fn used_command(&self) -> &[OsString] {
        let runs = self.trains() || self.records_branches() || self.examines();
        &self.command[..if runs { self.command.len() } else { self.command.len().min(1) }]
    }

    /// The command for the manifest, or `None` if the arguments of any run may hold a secret.
    pub fn command_to_record(&self) -> Option<&[OsString]> {
        let commands = self.traces.commands(self.used_command());
        let holds_secret = commands.iter().any(|(_, words)| self.trainer.puts_secret_in(words));
        (!holds_secret).then(|| self.used_command())
    }

    fn check(&self) -> Result<(), Error> {
        avx512::check(self)?;
        if let Some(other) = self.defenses.iter().find(|&it| self.options.mask_all && it != Defense::Mask) {
            return refuse(format!(
                "{other} needs training, which --mask-all skips; leave out one or the other"
            ));
        }
        if self.defenses.has_constant_time() && (self.command.is_empty() || self.options.mask_all) {
            return refuse(
                "constant-time runs its result to check it; give the program and its arguments after --, and no --mask-all",
            );
        }
        if !self.suppressions.is_empty() && !self.defenses.has_constant_time() {
            return refuse("--suppress is given without its defence; add --defense constant-time");
        }
        if self.traces.is_used() && !self.records_branches() {
            return refuse(
                "an option for branch traces is given without that defence; add --defense branch-trace",
            );
        }
        if self.public_stack && !self.defenses.has(Defense::NonTransient) {
            return refuse("--public-stack is given without its defence; add --defense non-transient");
        }
        if self.split_stack
            && (!self.defenses.has(Defense::NonTransient)
                || self.defenses.has(Defense::Mask)
                || self.public_stack)
        {
            return refuse(
                "--split-stack needs --defense non-transient, without mask or --public-stack; change one of them",
            );
        }
        if !self.secret_modules.is_empty() && !self.defenses.has(Defense::Mask) {
            return refuse("--secret-module is given without its defence; add --defense mask");
        }
        if (!self.helpers.is_empty() || self.tells_original_path.is_some()) && !self.only_masks() {
            return refuse("--program and --own-path are for masking alone; leave out the other defences");
        }
        if !self.further_runs.is_empty() && (!self.trains() || self.records_branches()) {
            return refuse(
                "several runs are for training alone; give one, and for branch-trace give the others as --input",
            );
        }
        if !self.trains() && !self.records_branches() && !self.examines() && self.trainer.names_a_secret() {
            return refuse(
                "secrets are named for training, which --profile and --mask-all skip; leave out one or the other",
            );
        }
        Ok(())
    }

    /// The merged profiles. Without any, the result only names the program.
    fn stored_record(&self) -> Result<Record, Error> {
        let mut merged =
            self.command.first().map(|name| resolve_program(name)).transpose()?.map(Record::untrained);
        for path in &self.profiles {
            let mut record = Record::load(path)?;
            record.forget_followed_programs();
            record.profile.check_modules_unchanged()?;
            match &mut merged {
                Some(merged) => merged.merge(record)?,
                None => merged = Some(record),
            }
        }
        merged.map_or_else(|| refuse("no program was given; name it after --"), Ok)
    }
}

/// The absolute path by which a program is started.
fn path_of(name: &OsStr) -> Result<PathBuf, Error> {
    let path = find_program(name)?;
    Ok(std::path::absolute(&path).unwrap_or(path))
}

/// The variables that decide which programs, libraries and plug-ins are found, unless one is called a secret.
fn search_variables(request: &Request) -> BTreeMap<String, Option<String>> {
    const NAMES: [&str; 7] = [
        "PATH",
        "LD_LIBRARY_PATH",
        "LD_PRELOAD",
        "GCONV_PATH",
        "OPENSSL_CONF",
        "OPENSSL_MODULES",
        "OPENSSL_ENGINES",
    ];
    let is_secret =
        |name: &str| request.runs().any(|(_, trainer)| trainer.secrets.variables.contains(&name.into()));
    NAMES
        .into_iter()
        .filter(|name| !is_secret(name))
        .map(|name| (name.into(), std::env::var(name).ok()))
        .collect()
}

/// Writes the hardened folder `output`, whole or not at all. `invocation` goes into its manifest.
/// All that can be refused cheaply is refused before training.
pub fn harden(request: &Request, output: &Path, invocation: Invocation) -> Result<Hardened, Error> {
    request.check()?;
    let mut record = request.stored_record()?;
    check_can_harden(&record.profile.program)?;
    let helpers = request.helpers.iter().map(|name| resolve_program(name)).collect::<Result<Vec<_>, _>>()?;
    helpers.iter().try_for_each(|helper| check_can_harden(helper))?;
    let destination = Destination::check(output)?;
    let recorder = request.records_branches().then(|| Recorder::new(request)).transpose()?;
    // Training should take the paths that the hardened program will.
    let memory = if request.defenses.has(Defense::Mask) {
        ExecutableMemory::Denied
    } else {
        ExecutableMemory::Allowed
    };
    let mut examiner = request.examines().then(|| Examiner::new(request, memory)).transpose()?;
    if request.trains() {
        match &recorder {
            Some(recorder) => record = recorder.train(memory)?,
            None => _ = request.train(&mut record, None, &helpers, memory)?,
        }
    }
    // A program may act on the name that it is started by, so a link's name is kept.
    let started_as = request.command.first().map_or(record.profile.program.as_path(), Path::new);
    let job = Job {
        name: started_as.file_name().unwrap_or_default().to_owned(),
        libraries: request.libraries.clone(),
        defenses: request.defenses.clone(),
        options: request.options,
        public_stack: request.public_stack,
        invocation,
        profile: record.profile,
    };
    let mut supplement = Supplement::new(record.conduct);
    supplement.secret_modules = request.secret_modules.clone();
    supplement.splits_stack = request.split_stack;
    supplement.names_no_secret =
        request.trains() && !request.runs().any(|(_, trainer)| trainer.names_a_secret());
    supplement.helpers = request.helpers.iter().map(|name| path_of(name)).collect::<Result<_, _>>()?;
    supplement.started_as = request.command.first().map(|name| path_of(name)).transpose()?;
    supplement.tells_original_path = request.tells_original_path;
    supplement.environment = search_variables(request);
    supplement.was_shown_avx512 = avx512::was_shown(&record.coverage);
    supplement.has_avx512 = avx512::is_needed(request, &record.coverage);
    let mut draft = harden_examining(&job, &supplement, examiner.as_mut().map(|it| it as _))?;
    draft.summary.notes.extend(avx512::note(request, &record.coverage, &draft.summary));
    request.earlier.iter().try_for_each(|earlier| draft.check_keeps_libraries_of(earlier))?;
    if let Some(recorder) = recorder {
        let conduct = draft.retrained.as_ref().map_or(&supplement.conduct, |it| &it.conduct).clone();
        recorder.apply(&mut draft, &conduct)?;
    }
    let repairs = draft.repairs.take();
    let summary = uninterruptibly(|| draft.install(&destination))?;
    Ok(Hardened { program: output.join(&job.name), summary, repairs })
}

//! How to train: which secrets to follow, and how to drive and bound the run.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use std::{env, fs};

use tacit_analyzer::{ExecutableMemory, Randomness, Secrets, Training, WriteWatch};
use tacit_profile::Record;

use crate::{Error, interruptibly, program_of};

/// No argument of a program is longer than this.
const LONGEST_ARGUMENT: u64 = 1 << 17;

/// The settings of a training run, apart from its command.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Trainer {
    /// What to follow.
    pub secrets: Secrets,
    /// A shell command to run against the program, which is then stopped.
    pub drive: Option<OsString>,
    /// When to stop the program.
    pub timeout: Option<Duration>,
    /// Whether the program's standard output is passed on.
    pub show_output: bool,
    /// Keeps a run that timed out, or that exited with a status other than zero.
    pub allow_failure: bool,
}

impl Trainer {
    /// Whether the user has called anything secret.
    pub fn names_a_secret(&self) -> bool {
        let Secrets { files, descriptors, variables, arguments, values, random, .. } = &self.secrets;
        matches!(random, Randomness::Secret)
            || files.len() + descriptors.len() + variables.len() + arguments.len() + values.len() > 0
    }

    /// Whether a named secret may appear in `command`, which then must not be written down.
    pub fn puts_secret_in(&self, command: &[OsString]) -> bool {
        let secrets = &self.secrets;
        let variables =
            secrets.variables.iter().filter_map(env::var_os).map(|value| value.as_bytes().to_vec());
        let small_files = (secrets.files.iter())
            .filter(|file| file.path.metadata().is_ok_and(|it| it.is_file() && it.len() < LONGEST_ARGUMENT));
        let mut values = variables.chain(small_files.filter_map(|file| fs::read(&file.path).ok()));
        let appears = |value: &[u8]| {
            command.iter().any(|word| word.as_bytes().windows(value.len().max(1)).any(|part| part == value))
        };
        !secrets.arguments.is_empty()
            || !secrets.values.is_empty()
            || values.any(|value| appears(value.trim_ascii()))
    }

    /// Runs `command`, which is the program and its arguments, under the analysis. Ctrl-C ends it in good order.
    pub fn train(&self, command: &[OsString], memory: ExecutableMemory) -> Result<Record, Error> {
        self.run(command, None, memory)
    }

    pub(crate) fn run(
        &self,
        command: &[OsString],
        watch: Option<WriteWatch>,
        memory: ExecutableMemory,
    ) -> Result<Record, Error> {
        let is_missing = |&&index: &&u64| command.get(index as usize).is_none_or(|word| word.is_empty());
        if let Some(index) = self.secrets.arguments.iter().find(is_missing) {
            return Err(Error::Command(format!(
                "the program's argument {index} is missing or empty; --secret-arg counts from 1, after its name"
            )));
        }
        let program = program_of(command)?;
        interruptibly(|interrupted| {
            let training = Training {
                program,
                arguments: command.to_vec(),
                secrets: self.secrets.clone(),
                drive: self.drive.clone(),
                timeout: self.timeout,
                show_output: self.show_output,
                allow_failure: self.allow_failure,
                watch,
                interrupted,
            };
            Ok(training.record(memory)?)
        })
    }
}

//! The options of `tacit harden --defense branch-trace`, and the runs that they ask for.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tacit_analyzer::ExecutableMemory;
use tacit_branch_trace::{DEFAULT_MODE, Input, Request, Stream};
use tacit_profile::Record;
use tacit_rewriter::Draft;

use crate::training::{TrainingArgs, interruptibly};

/// The options whose values are arguments of the program.
pub const OPTIONS_WITH_ARGUMENTS: [&str; 2] = ["--input", "--mode"];
const UNREADABLE_STREAM: &str = "cannot keep the program's input for its later runs; give it as a file";

#[derive(Clone)]
struct Arguments {
    mode: String,
    words: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum KeySizes {
    Public,
    Secret,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Branch traces")]
pub struct BranchTraceArgs {
    /// This is the crypto code, with all that it calls [default: what runs while secrets are in use]
    #[arg(long, value_name = "MODULE|FUNCTION")]
    crypto: Vec<String>,
    /// Also train with these arguments; branches that then go another way stall
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, value_parser = parse_input)]
    input: Vec<Arguments>,
    /// Also train with these arguments, as a mode with traces of its own, such as a key size
    #[arg(long, value_name = "NAME=ARGS", value_parser = parse_mode)]
    mode: Vec<Arguments>,
    /// Another secret like the one in --secret-file, where tacit cannot make one up; one for each
    #[arg(long, value_name = "FILE")]
    other_secret: Vec<PathBuf>,
    /// What taint calls secret but all secrets agree on, as a key's length [default: secret]
    #[arg(long, value_name = "public|secret", hide_possible_values = true)]
    key_sizes: Option<KeySizes>,
}

fn parse_input(text: &str) -> Result<Arguments, &'static str> {
    Ok(Arguments { mode: DEFAULT_MODE.into(), words: shlex::split(text).ok_or("a quote is not closed")? })
}

fn parse_mode(text: &str) -> Result<Arguments, &'static str> {
    let (name, words) =
        text.split_once('=').filter(|it| !it.0.is_empty()).ok_or("it must start with a name and =")?;
    Ok(Arguments { mode: name.into(), ..parse_input(words)? })
}

impl BranchTraceArgs {
    pub fn is_used(&self) -> bool {
        self.key_sizes.is_some()
            || !(self.crypto.is_empty()
                && self.input.is_empty()
                && self.mode.is_empty()
                && self.other_secret.is_empty())
    }

    /// `command`, then the further inputs, each with its mode.
    pub fn commands(&self, command: &[OsString]) -> Vec<(String, Vec<OsString>)> {
        let further = self.input.iter().chain(&self.mode).map(|Arguments { mode, words }| {
            (mode.clone(), command.iter().take(1).cloned().chain(words.iter().map(OsString::from)).collect())
        });
        [(DEFAULT_MODE.into(), command.to_vec())].into_iter().chain(further).collect()
    }

    /// Checks the options before any time goes into training.
    pub fn plan<'a>(
        &'a self,
        training: &'a TrainingArgs,
        command: &[OsString],
        trains: bool,
    ) -> Result<Plan<'a>> {
        if command.is_empty() {
            bail!("branch-trace runs the program to record its branches; name it and its arguments after --");
        }
        let secrets = training.secrets(true)?;
        if self.other_secret.len() > secrets.files.len() {
            bail!(
                "each --other-secret stands in for one --secret-file, in order; give no more of them than that"
            );
        }
        let paths = secrets.files.iter().map(|file| file.path.clone());
        let other_secrets: Vec<_> = paths.zip(self.other_secret.iter().cloned()).collect();
        for (own, other) in &other_secrets {
            if !other.is_file()
                || fs::read(other).ok().is_none_or(|it| own.is_file() && fs::read(own).ok() == Some(it))
            {
                bail!(
                    "{} does not hold another secret; give --other-secret a readable file that differs",
                    other.display()
                );
            }
        }
        let commands = self.commands(command);
        let inputs = commands.iter().map(|(mode, arguments)| {
            // Each mode may have its own key file, which the others never read.
            let mentions =
                |words: &[OsString], path: &Path| words.iter().any(|word| word == path.as_os_str());
            let mut secrets = secrets.clone();
            secrets.files.retain(|it| {
                mentions(arguments, &it.path) || !commands.iter().any(|other| mentions(&other.1, &it.path))
            });
            Input { mode: mode.clone(), arguments: arguments.clone(), secrets, streams: Vec::new() }
        });
        let descriptors: std::collections::BTreeSet<_> =
            secrets.descriptors.iter().copied().chain([0]).collect();
        let streams = descriptors.into_iter().filter_map(|fd| Stream::keep(fd, trains).transpose());
        let streams = streams.collect::<Result<_, _>>().context(UNREADABLE_STREAM)?;
        Ok(Plan { options: self, training, trains, inputs: inputs.collect(), other_secrets, streams })
    }
}

pub struct Plan<'a> {
    options: &'a BranchTraceArgs,
    training: &'a TrainingArgs,
    trains: bool,
    inputs: Vec<Input>,
    other_secrets: Vec<(PathBuf, PathBuf)>,
    streams: Vec<Stream>,
}

impl Plan<'_> {
    /// Every input is analysed, as each may have secret branches of its own.
    pub fn train(&self, executable_memory: ExecutableMemory) -> Result<Record> {
        let train = |input: &Input| {
            self.training.train(&input.arguments, input.secrets.clone(), None, executable_memory)
        };
        let mut record = train(&self.inputs[0])?;
        for input in &self.inputs[1..] {
            self.streams.iter().try_for_each(Stream::rewind).context(UNREADABLE_STREAM)?;
            record.merge(train(input)?)?;
        }
        Ok(record)
    }

    pub fn apply(mut self, draft: &mut Draft) -> Result<()> {
        self.inputs
            .iter_mut()
            .for_each(|input| input.streams = self.streams.iter().map(Stream::contents).collect());
        interruptibly(|interrupted| {
            let request = Request {
                inputs: self.inputs,
                crypto: self.options.crypto.clone(),
                sizes_are_public: self.options.key_sizes == Some(KeySizes::Public),
                other_secrets: self.other_secrets,
                has_stored_profile: !self.trains,
                is_server: self.training.drives_a_server(),
                timeout: self.training.timeout,
                allow_failure: self.training.allow_failure,
                interrupted,
            };
            Ok(tacit_branch_trace::apply(draft, &request)?)
        })
    }
}

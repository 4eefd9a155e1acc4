//! The runs that the branch-trace defence needs: each input is analysed, and later recorded.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use tacit_analyzer::ExecutableMemory;
use tacit_branch_trace::{DEFAULT_MODE, Input, Stream};
use tacit_profile::{Conduct, Record};
use tacit_rewriter::Draft;
use tacit_train::interruptibly;

use crate::{Error, Request, refuse};

/// Other arguments to run the program with.
#[derive(Clone)]
#[non_exhaustive]
pub struct FurtherInput {
    /// Inputs of one mode must agree on a trace.
    pub mode: String,
    /// Without the program's name.
    pub arguments: Vec<String>,
}

impl FurtherInput {
    /// Without a `mode`, it shares that of the first command.
    pub fn new(mode: Option<&str>, arguments: Vec<String>) -> Self {
        Self { mode: mode.unwrap_or(DEFAULT_MODE).into(), arguments }
    }
}

/// The settings of the branch-trace defence.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct TraceOptions {
    /// The modules and functions that are crypto code. If empty, that is what runs while secrets are in use.
    pub crypto: Vec<String>,
    /// Further runs, after the request's own command.
    pub inputs: Vec<FurtherInput>,
    /// Stand-ins for the secret files, in their order.
    pub other_secrets: Vec<PathBuf>,
    /// Whether a branch that all secrets agree on gets a trace, if the user has said.
    pub sizes_are_public: Option<bool>,
}

impl TraceOptions {
    pub(crate) fn is_used(&self) -> bool {
        self.sizes_are_public.is_some()
            || self.crypto.len() + self.inputs.len() + self.other_secrets.len() > 0
    }

    /// `command`, then the further inputs, each with its mode.
    pub(crate) fn commands(&self, command: &[OsString]) -> Vec<(String, Vec<OsString>)> {
        let further = self.inputs.iter().map(|FurtherInput { mode, arguments }| {
            (
                mode.clone(),
                command.iter().take(1).cloned().chain(arguments.iter().map(OsString::from)).collect(),
            )
        });
        [(DEFAULT_MODE.into(), command.to_vec())].into_iter().chain(further).collect()
    }
}

pub struct Recorder<'a> {
    request: &'a Request,
    inputs: Vec<Input>,
    other_secrets: Vec<(PathBuf, PathBuf)>,
    streams: Vec<Stream>,
}

/// Each secret file that has a stand-in, with it.
fn other_secrets(request: &Request) -> Result<Vec<(PathBuf, PathBuf)>, Error> {
    let (files, others) = (&request.trainer.secrets.files, &request.traces.other_secrets);
    if others.len() > files.len() {
        return refuse(
            "each --other-secret stands in for one --secret-file, in order; give no more of them than that",
        );
    }
    let pairs: Vec<_> = files.iter().map(|file| file.path.clone()).zip(others.iter().cloned()).collect();
    for (own, other) in &pairs {
        if !other.is_file()
            || fs::read(other).ok().is_none_or(|it| own.is_file() && fs::read(own).ok() == Some(it))
        {
            return refuse(format!(
                "{} does not hold another secret; give --other-secret a readable file that differs",
                other.display()
            ));
        }
    }
    Ok(pairs)
}

impl<'a> Recorder<'a> {
    /// Checks the options before any time goes into training.
    pub fn new(request: &'a Request) -> Result<Self, Error> {
        if request.command.is_empty() {
            return refuse(
                "branch-trace runs the program to record its branches; name it and its arguments after --",
            );
        }
        let other_secrets = other_secrets(request)?;
        let secrets = &request.trainer.secrets;
        if !request.trainer.situation.secret_sockets.is_empty()
            || secrets.files.iter().any(|it| it.path.is_dir())
        {
            return refuse(
                "branch-trace must try other secrets, which it cannot make for a folder or a socket; name a file",
            );
        }
        let commands = request.traces.commands(&request.command);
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
        let streams = Stream::keep_all(&secrets.descriptors, request.trains()).map_err(Error::Input)?;
        Ok(Self { request, inputs: inputs.collect(), other_secrets, streams })
    }

    /// Every input is analysed, as each may have secret branches of its own.
    pub fn train(&self, memory: ExecutableMemory) -> Result<Record, Error> {
        let train = |input: &Input| {
            let mut trainer = self.request.trainer.clone();
            trainer.secrets = input.secrets.clone();
            trainer.train(&input.arguments, memory)
        };
        let mut record = train(&self.inputs[0])?;
        for input in &self.inputs[1..] {
            self.streams.iter().try_for_each(Stream::rewind).map_err(Error::Input)?;
            record.merge(train(input)?)?;
        }
        Ok(record)
    }

    /// Records the traces on the finished program.
    pub fn apply(mut self, draft: &mut Draft, conduct: &Conduct) -> Result<(), Error> {
        for input in &mut self.inputs {
            input.streams = self.streams.iter().map(Stream::contents).collect();
        }
        let Request { trainer, traces, .. } = self.request;
        interruptibly(|interrupted| {
            let request = tacit_branch_trace::Request {
                inputs: self.inputs,
                crypto: traces.crypto.clone(),
                sizes_are_public: traces.sizes_are_public == Some(true),
                other_secrets: self.other_secrets,
                has_stored_profile: !self.request.trains(),
                is_server: trainer.drive.is_some(),
                timeout: trainer.timeout,
                allow_failure: trainer.allow_failure,
                interrupted,
            };
            let (drive, knows_key_frames) = (trainer.drive.as_deref(), traces.sizes_are_public.is_none());
            Ok(tacit_branch_trace::apply_knowing(draft, &request, conduct, drive, knows_key_frames)?)
        })
    }
}

//! One training run: starts the program under the analysis, and judges the outcome.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tacit_pintools::{ExecutableMemory, Launch, Tracer, WriteWatch};
use tacit_profile::{Profile, Record};

use crate::analysis::Analysis;
use crate::supervision::{Outcome, Supervisor, Watcher};
use crate::{Error, Method, Secrets, Situation};

/// One run of a program under the analysis.
pub struct Training<'a> {
    /// The canonical path of an x86-64 ELF program.
    pub program: PathBuf,
    /// Its `argv`.
    pub arguments: Vec<OsString>,
    /// What to follow.
    pub secrets: Secrets,
    /// A shell command to run against the program, which is stopped afterwards.
    pub drive: Option<OsString>,
    /// When to stop the program.
    pub timeout: Option<Duration>,
    /// Whether the program's standard output is passed on.
    pub show_output: bool,
    /// Keeps a run that timed out, or whose program or driver exited with a status other than zero.
    pub allow_failure: bool,
    /// A second observer of the same run, which sees what it writes.
    pub watch: Option<WriteWatch>,
    /// Abandons the run when set.
    pub interrupted: &'a AtomicBool,
}

/// Why a run gave no record.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// For any reason but the following.
    #[error(transparent)]
    Run(#[from] Error),
    /// It failed after it was denied executable memory.
    #[error(
        "the training run failed after it was denied executable memory: code that it generates cannot be masked; turn its JIT off, or keep its key in SoftHSM or ssh-agent, as docs/services.md shows"
    )]
    NeedsExecutableMemory(Error),
    /// The program asked for a port on which something else listens, in this machine's network.
    #[error(
        "port {0} is in use, and training must not meet its clients; give the program another port, or let it have a network of its own"
    )]
    PortInUse(u16),
    /// A driven run failed in a network of its own.
    #[error("{0}. It ran in a network of its own; if it needs this machine's, add --share-network")]
    Isolated(Error),
    /// It was stopped at `Method::most_words`. This is what was seen until then.
    #[error("the run did more work than it was allowed")]
    OverBudget(Box<Record>),
}

impl Training<'_> {
    /// Runs the program to its end, and returns what was seen.
    pub fn run(&self) -> Result<Profile, Error> {
        match self.record(ExecutableMemory::Allowed) {
            Ok(record) => Ok(record.profile),
            Err(Failure::Run(error) | Failure::NeedsExecutableMemory(error) | Failure::Isolated(error)) => {
                Err(error)
            }
            Err(other) => Err(Error::Program {
                path: self.program.clone(),
                problem: format!("cannot be trained: {other}"),
            }),
        }
    }

    /// As `run`, and also returns what the program asked of the kernel.
    pub fn record(&self, executable_memory: ExecutableMemory) -> Result<Record, Failure> {
        self.record_by(Method { executable_memory, ..Method::default() })
    }

    /// As `record`, with a say on all of how the run is analysed.
    pub fn record_by(&self, method: Method) -> Result<Record, Failure> {
        self.record_in(method, &Situation::default())
    }

    /// As `record_by`, with a say on what the run is set in.
    pub fn record_in(&self, method: Method, situation: &Situation) -> Result<Record, Failure> {
        // One who watches the writes has no use for findings.
        let method = Method { is_coarse: method.is_coarse || self.watch.is_some(), ..method };
        let mut watcher = Watcher::new(Analysis::new(self, method, situation)?);
        let surroundings =
            &situation.surroundings(self.drive.is_some(), self.drive.is_some() || self.timeout.is_some());
        let tracer = Tracer::start_in(self.launch(), method.setup(), surroundings).map_err(Error::from)?;
        let outcome = Supervisor {
            training: self,
            situation,
            surroundings,
            watcher: &mut watcher,
            tracer,
            most_words: method.most_words,
        }
        .run()?;
        if !watcher.analysis.has_seen_code() {
            return Err(if outcome.timed_out { Error::TimedOut } else { Error::NotStarted }.into());
        }
        let witness = std::mem::take(&mut watcher.analysis.witness);
        if outcome.is_over_budget {
            return Err(Failure::OverBudget(watcher.analysis.into_record(witness.conduct)?.into()));
        }
        self.judge(&outcome).map_err(|error| match error {
            Error::Crashed(_) | Error::Failed(_) if witness.was_denied_execution => {
                Failure::NeedsExecutableMemory(error)
            }
            Error::DriverFailed(_) | Error::Failed(_) | Error::TimedOut if surroundings.network.is_some() => {
                Failure::Isolated(error)
            }
            _ => error.into(),
        })?;
        let mut record = watcher.analysis.into_record(witness.conduct)?;
        record.profile.crashed_workers = watcher.workers.crashed();
        Ok(record)
    }

    pub(crate) fn stdout(&self) -> Stdio {
        if self.show_output { Stdio::inherit() } else { Stdio::null() }
    }

    fn launch(&self) -> Launch {
        Launch {
            program: self.program.clone(),
            arguments: self.arguments.clone(),
            stdin: Stdio::inherit(),
            stdout: self.stdout(),
            values: self.secrets.values.iter().map(|value| value.bytes.clone()).collect(),
            watch: self.watch.clone(),
        }
    }

    fn judge(&self, outcome: &Outcome) -> Result<(), Error> {
        let was_stopped = outcome.was_stopped;
        if let Some(signal) = outcome.program.and_then(|status| status.signal())
            && !(was_stopped && matches!(signal, libc::SIGTERM | libc::SIGKILL))
        {
            return Err(Error::Crashed(signal_name(signal)));
        }
        let failed_code =
            outcome.program.and_then(|status| status.code()).filter(|&code| code != 0 && !was_stopped);
        match (failed_code, outcome.driver) {
            _ if self.allow_failure => Ok(()),
            _ if outcome.timed_out => Err(Error::TimedOut),
            (Some(code), _) => Err(Error::Failed(code)),
            (None, Some(status)) if !status.success() => Err(Error::DriverFailed(status)),
            (None, None) if self.drive.is_some() => Err(Error::EndedBeforeDriver),
            _ => Ok(()),
        }
    }
}

fn signal_name(signal: i32) -> String {
    match signal {
        libc::SIGABRT => "SIGABRT".into(),
        libc::SIGBUS => "SIGBUS".into(),
        libc::SIGFPE => "SIGFPE".into(),
        libc::SIGILL => "SIGILL".into(),
        libc::SIGKILL => "SIGKILL".into(),
        libc::SIGPIPE => "SIGPIPE".into(),
        libc::SIGSEGV => "SIGSEGV".into(),
        _ => format!("signal {signal}"),
    }
}

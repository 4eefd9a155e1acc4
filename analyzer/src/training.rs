//! One training run: starts the program and its driver, bounds them in time, and judges the outcome.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tacit_pintools::{
    Answer, Event, ExecutableMemory, Launch, Observer, Origin, Progress, Request, Runs, Tracer, WriteWatch,
};
use tacit_profile::{Profile, Record};

use crate::analysis::Analysis;
use crate::workers::Workers;
use crate::{Error, Method, Secrets};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a server must be quiet to count as ready, once it listens and if it never does.
const QUIET_AFTER_LISTENING: Duration = Duration::from_millis(200);
const QUIET_WITHOUT_LISTENING: Duration = Duration::from_secs(2);
/// A server that listens but never goes quiet is driven anyway.
const LONGEST_WAIT_AFTER_LISTENING: Duration = Duration::from_secs(10);
/// Between asking the program to stop and killing it.
const GRACE: Duration = Duration::from_secs(3);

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
    /// For any reason but the next.
    #[error(transparent)]
    Run(#[from] Error),
    /// It failed after it was denied executable memory.
    #[error(
        "the training run failed after it was denied executable memory: code that it generates cannot be masked; turn its JIT off"
    )]
    NeedsExecutableMemory(Error),
}

/// The analysis, how forked processes end, and when the program first listened for connections.
struct Watcher {
    analysis: Analysis,
    workers: Workers,
    listening_since: Option<Instant>,
}

impl Observer for Watcher {
    fn event(&mut self, origin: Origin, event: Event<'_>) {
        if matches!(event, Event::SyscallExit { call, result: 0 } if call.number == libc::SYS_listen) {
            self.listening_since.get_or_insert_with(Instant::now);
        }
        self.workers.observe(origin, &event);
        self.analysis.event(origin, event);
    }

    fn redirection(&mut self, origin: Origin, from: u64, to: u64) {
        self.analysis.redirection(origin, from, to);
    }

    fn request(&mut self, origin: Origin, request: Request<'_>) -> Answer {
        self.analysis.request(origin, request)
    }

    fn runs(&mut self, origin: Origin, runs: &mut Runs) {
        self.analysis.runs(origin, runs);
    }
}

impl Watcher {
    fn is_ready(&self, quiet: Duration) -> bool {
        match self.listening_since {
            Some(since) => quiet >= QUIET_AFTER_LISTENING || since.elapsed() >= LONGEST_WAIT_AFTER_LISTENING,
            None => quiet >= QUIET_WITHOUT_LISTENING,
        }
    }
}

/// The `--drive` command. Dropping it kills the command and its children, if it still runs.
struct Driver(Child);

impl Driver {
    fn start(command: &OsStr, stdout: Stdio) -> Result<Self, Error> {
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(command).stdin(Stdio::null()).stdout(stdout).process_group(0);
        shell.spawn().map(Self).map_err(Error::StartDriver)
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok().flatten()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.status().is_none() {
            // SAFETY: the call takes no pointers, and the group's leader is our child, not yet reaped.
            unsafe { libc::kill(-(self.0.id() as i32), libc::SIGKILL) };
            let _ = self.0.wait();
        }
    }
}

#[derive(Default)]
struct Outcome {
    program: Option<ExitStatus>,
    driver: Option<ExitStatus>,
    timed_out: bool,
    /// When the program was asked to stop.
    stopped_at: Option<Instant>,
}

impl Training<'_> {
    /// Runs the program to its end, and returns what was seen.
    pub fn run(&self) -> Result<Profile, Error> {
        match self.record(ExecutableMemory::Allowed) {
            Ok(record) => Ok(record.profile),
            Err(Failure::Run(error) | Failure::NeedsExecutableMemory(error)) => Err(error),
        }
    }

    /// As `run`, and also returns what the program asked of the kernel.
    pub fn record(&self, executable_memory: ExecutableMemory) -> Result<Record, Failure> {
        self.record_by(Method { executable_memory, ..Method::default() })
    }

    /// As `record`, with a say on all of how the run is analysed.
    pub fn record_by(&self, method: Method) -> Result<Record, Failure> {
        // One who watches the writes has no use for findings.
        let method = Method { is_coarse: method.is_coarse || self.watch.is_some(), ..method };
        let analysis = Analysis::new(&self.program, &self.secrets, method)?;
        let mut watcher = Watcher { analysis, workers: Workers::default(), listening_since: None };
        let outcome = self.supervise(&mut watcher, method)?;
        if !watcher.analysis.has_seen_code() {
            return Err(if outcome.timed_out { Error::TimedOut } else { Error::NotStarted }.into());
        }
        let witness = std::mem::take(&mut watcher.analysis.witness);
        self.judge(&outcome).map_err(|error| match error {
            Error::Crashed(_) | Error::Failed(_) if witness.was_denied_execution => {
                Failure::NeedsExecutableMemory(error)
            }
            _ => error.into(),
        })?;
        let mut record = watcher.analysis.into_record(witness.conduct)?;
        record.profile.crashed_workers = watcher.workers.crashed();
        Ok(record)
    }

    fn stdout(&self) -> Stdio {
        if self.show_output { Stdio::inherit() } else { Stdio::null() }
    }

    fn supervise(&self, watcher: &mut Watcher, method: Method) -> Result<Outcome, Error> {
        let launch = Launch {
            program: self.program.clone(),
            arguments: self.arguments.clone(),
            stdin: Stdio::inherit(),
            stdout: self.stdout(),
            values: self.secrets.values.iter().map(|value| value.bytes.clone()).collect(),
            watch: self.watch.clone(),
        };
        let mut tracer = Tracer::start_under(launch, method.setup())?;
        let (started, mut last_event) = (Instant::now(), Instant::now());
        let (mut driver, mut outcome) = (None::<Driver>, Outcome::default());
        loop {
            if outcome.program.is_some() {
                std::thread::sleep(POLL_INTERVAL);
            } else {
                match tracer.step(watcher, POLL_INTERVAL)? {
                    Progress::Delivered => last_event = Instant::now(),
                    Progress::Idle => {}
                    Progress::Finished(status) => outcome.program = Some(status),
                }
            }
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(Error::Interrupted);
            }
            outcome.driver = driver.as_mut().and_then(Driver::status);
            let is_driving = driver.is_some() && outcome.driver.is_none() && !outcome.timed_out;
            // A program that ends well may leave its driver something to finish.
            if outcome.program.is_some_and(|status| !is_driving || !status.success()) {
                return Ok(outcome);
            }
            if let Some(stopped_at) = outcome.stopped_at {
                if stopped_at.elapsed() >= GRACE {
                    tracer.signal(libc::SIGKILL);
                }
                continue;
            }
            outcome.timed_out = self.timeout.is_some_and(|timeout| started.elapsed() >= timeout);
            if outcome.timed_out || outcome.driver.is_some() {
                watcher.workers.excuse_the_living();
                tracer.signal(libc::SIGTERM);
                outcome.stopped_at = Some(Instant::now());
            } else if let (Some(command), None) = (&self.drive, &driver)
                && watcher.is_ready(last_event.elapsed())
            {
                driver = Some(Driver::start(command, self.stdout())?);
            }
        }
    }

    fn judge(&self, outcome: &Outcome) -> Result<(), Error> {
        let was_stopped = outcome.stopped_at.is_some();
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

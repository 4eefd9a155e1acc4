//! Sees a traced program to its end: starts its driver once it is ready, bounds both in time, and says what takes long.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tacit_pintools::{
    Answer, Event, Observer, Origin, Outreach, Progress, Request, Runs, StringCall, Surroundings, Tracer,
};

use crate::analysis::Analysis;
use crate::workers::Workers;
use crate::{Delay, Error, Failure, Situation, Training};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a server must be quiet to count as ready, once it listens and if it never does.
const QUIET_AFTER_LISTENING: Duration = Duration::from_millis(200);
const QUIET_WITHOUT_LISTENING: Duration = Duration::from_secs(2);
/// A server that listens but never goes quiet is driven anyway.
const LONGEST_WAIT_AFTER_LISTENING: Duration = Duration::from_secs(10);
/// How long other processes may outlive the first before that is looked into.
const AFTERLIFE: Duration = Duration::from_secs(2);
/// Between asking the program to stop and killing it.
const GRACE: Duration = Duration::from_secs(3);
/// Between two reports of progress.
const PATIENCE: Duration = Duration::from_secs(20);

/// The analysis, how forked processes end, and what the program does with ports.
pub struct Watcher {
    pub analysis: Analysis,
    pub workers: Workers,
    listening_since: Option<Instant>,
    busy_port: Option<u16>,
    /// How many the runs of blocks have taken so far.
    words: u64,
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

    fn string_call(&mut self, origin: Origin, call: &StringCall) {
        self.analysis.string_call(origin, call);
    }

    fn outreach(&mut self, origin: Origin, outreach: Outreach<'_>) {
        if let Outreach::BusyPort(port) = outreach {
            self.busy_port = Some(port);
        }
        self.analysis.outreach(origin, outreach);
    }

    fn request(&mut self, origin: Origin, request: Request<'_>) -> Answer {
        self.analysis.request(origin, request)
    }

    fn runs(&mut self, origin: Origin, runs: &mut Runs) {
        let before = runs.words().len();
        self.analysis.runs(origin, runs);
        self.words += (before - runs.words().len()) as u64;
    }
}

impl Watcher {
    pub fn new(analysis: Analysis) -> Self {
        Self { analysis, workers: Workers::default(), listening_since: None, busy_port: None, words: 0 }
    }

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
    fn start(command: &OsStr, stdout: Stdio, surroundings: &Surroundings) -> Result<Self, Error> {
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(command).stdin(Stdio::null()).stdout(stdout).process_group(0);
        surroundings.apply_to(&mut shell);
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
pub struct Outcome {
    pub program: Option<ExitStatus>,
    pub driver: Option<ExitStatus>,
    pub timed_out: bool,
    pub is_over_budget: bool,
    /// Whether the first process was asked to stop, so that its status says nothing.
    pub was_stopped: bool,
}

pub struct Supervisor<'a> {
    pub training: &'a Training<'a>,
    pub situation: &'a Situation,
    pub surroundings: &'a Surroundings,
    pub watcher: &'a mut Watcher,
    pub tracer: Tracer,
    pub most_words: Option<u64>,
}

impl Supervisor<'_> {
    pub fn run(mut self) -> Result<Outcome, Failure> {
        let (training, started) = (self.training, Instant::now());
        let (mut last_event, mut last_report) = (started, started);
        let (mut driver, mut outcome) = (None::<Driver>, Outcome::default());
        let (mut stopped_at, mut first_ended_at) = (None::<Instant>, None);
        let mut has_named_survivors = false;
        loop {
            if outcome.program.is_some() {
                std::thread::sleep(POLL_INTERVAL);
            } else {
                match self.tracer.step(self.watcher, POLL_INTERVAL).map_err(Error::from)? {
                    Progress::Delivered => last_event = Instant::now(),
                    Progress::Idle if self.tracer.first_status().is_some() => {
                        _ = first_ended_at.get_or_insert_with(Instant::now)
                    }
                    Progress::Idle => {}
                    Progress::Finished(status) => outcome.program = Some(status),
                }
            }
            if training.interrupted.load(Ordering::Relaxed) {
                return Err(Error::Interrupted.into());
            } else if let Some(port) = self.watcher.busy_port {
                return Err(Failure::PortInUse(port));
            }
            outcome.driver = driver.as_mut().and_then(Driver::status);
            let is_driving = driver.is_some() && outcome.driver.is_none() && !outcome.timed_out;
            // A program that ends well may leave its driver something to finish.
            if outcome.program.is_some_and(|status| !is_driving || !status.success()) {
                return Ok(outcome);
            }
            if let Some(stopped_at) = stopped_at {
                if stopped_at.elapsed() >= GRACE {
                    self.tracer.signal(libc::SIGKILL);
                }
                continue;
            }
            let is_outlived =
                training.drive.is_none() && first_ended_at.is_some_and(|it| it.elapsed() >= AFTERLIFE);
            outcome.timed_out = training.timeout.is_some_and(|timeout| started.elapsed() >= timeout);
            outcome.is_over_budget = self.most_words.is_some_and(|most| self.watcher.words > most);
            outcome.timed_out |= outcome.is_over_budget;
            outcome.was_stopped = outcome.timed_out || outcome.driver.is_some();
            if outcome.was_stopped {
                stopped_at = Some(self.stop());
            } else if is_outlived && self.has_only_other_servers(last_event.elapsed()) {
                self.report(Delay::LeftBehind(self.watcher.workers.names()));
                stopped_at = Some(self.stop());
            } else if is_outlived && !std::mem::replace(&mut has_named_survivors, true) {
                self.report(Delay::Outliving(self.watcher.workers.names()));
            } else if let (Some(command), None) = (&training.drive, &driver)
                && self.watcher.is_ready(last_event.elapsed())
            {
                driver = Some(Driver::start(command, training.stdout(), self.surroundings)?);
            } else if last_report.elapsed() >= PATIENCE {
                last_report = Instant::now();
                self.report(match is_driving {
                    true => Delay::Driving(started.elapsed()),
                    false => Delay::Running(self.watcher.workers.names(), started.elapsed()),
                });
            }
        }
    }

    /// Whether all that is left are idle servers, such as an agent, which run other programs than the first.
    fn has_only_other_servers(&self, quiet: Duration) -> bool {
        self.watcher.listening_since.is_some()
            && quiet >= QUIET_AFTER_LISTENING
            && self.watcher.workers.living().all(|(_, program)| *program != self.training.program)
    }

    fn stop(&mut self) -> Instant {
        self.watcher.workers.excuse_the_living();
        self.tracer.signal(libc::SIGTERM);
        Instant::now()
    }

    fn report(&self, delay: Delay) {
        self.situation.on_delay.inspect(|report| report(&delay));
    }
}

//! Runs a script within a time limit, and tells how it ended.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use crate::support::{Scratch, text};

pub struct Run {
    pub stdout: Vec<u8>,
    pub stderr: String,
    pub status: ExitStatus,
    pub took: Duration,
    pub timed_out: bool,
}

impl Run {
    /// Output goes to files, as a process that the script left behind would hold a pipe open.
    pub fn of(scratch: &Scratch, script: &str, limit: Duration) -> Self {
        let file = |name| {
            scratch.write(name, "");
            File::options().append(true).open(scratch.path(name)).unwrap()
        };
        let mut command = scratch.shell("ulimit -Sc 0; exec timeout -s KILL \"$1\" sh -c \"$2\"");
        command.args(["sh", &limit.as_secs_f64().to_string(), script]);
        let started = Instant::now();
        let status = command.stdout(file("run.stdout")).stderr(file("run.stderr")).status().unwrap();
        let took = started.elapsed();
        let (stdout, stderr) = (scratch.read("run.stdout"), text(&scratch.read("run.stderr")));
        Self { stdout, stderr, status, took, timed_out: took >= limit }
    }

    pub fn stop_line(&self) -> Option<&str> {
        stop_line(&self.stderr)
    }

    pub fn aborted(&self) -> bool {
        self.status.signal() == Some(libc::SIGABRT)
    }

    pub fn ending(&self) -> String {
        let how =
            if self.timed_out { format!("no end after {:.0?}", self.took) } else { self.status.to_string() };
        match self.stop_line().or(self.stderr.lines().last()) {
            Some(said) => format!("{how}: {said}"),
            None => how,
        }
    }

    /// How long the hardened copy may take, if this is the original's run.
    pub fn hardened_limit(&self) -> Duration {
        Duration::from_secs(60) + 30 * self.took
    }
}

/// The line may follow unfinished output, or be quoted by a parent that captured it.
pub fn stop_line(output: &str) -> Option<&str> {
    output[output.find("tacit: ")?..].lines().next()
}

pub fn first_difference(expected: &str, got: &str) -> Option<String> {
    let (mut expected, mut got) = (expected.split_inclusive('\n'), got.split_inclusive('\n'));
    let (number, (expected, got)) = (1..)
        .zip(std::iter::repeat_with(|| (expected.next(), got.next())))
        .take_while(|(_, lines)| *lines != (None, None))
        .find(|(_, (expected, got))| expected != got)?;
    let show = |line: Option<&str>| line.map_or("the end".into(), |line| format!("{line:.600?}"));
    Some(format!("line {number}: expected {}, got {}", show(expected), show(got)))
}

//! Starts child processes, several at a time, and ends them on an interrupt.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use serde::de::DeserializeOwned;

use crate::Error;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const GRACE: Duration = Duration::from_secs(5);

/// How to start the runs of a comparison or a sweep.
pub struct Runner<'a> {
    /// The `tacit` program.
    pub tacit: &'a Path,
    /// How many processes may run at once.
    pub jobs: usize,
    /// Gives the program's standard input from its start.
    pub input: &'a (dyn Fn() -> io::Result<Stdio> + Sync),
    /// Is given a line as each step starts or ends.
    pub progress: &'a (dyn Fn(&str) + Sync),
    /// Ends all runs when set.
    pub interrupted: &'a AtomicBool,
}

/// Output stays in memory, as it may hold a secret.
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    stderr: Vec<u8>,
    pub seconds: f64,
}

impl Finished {
    pub fn agrees_with(&self, other: &Self) -> bool {
        (self.status, &self.stdout) == (other.status, &other.stdout)
    }

    /// Tacit's own last line. The rest is the program's, and is never repeated.
    pub fn complaint(&self) -> Option<String> {
        let said = String::from_utf8_lossy(&self.stderr);
        said.lines().rev().find_map(|line| line.strip_prefix("tacit: ")).map(String::from)
    }

    pub fn failure(&self) -> Error {
        Error::Failed(self.complaint().unwrap_or_else(|| format!("tacit ended with {}", self.status)))
    }

    pub fn require_success(self) -> Result<Self, Error> {
        if self.status.success() { Ok(self) } else { Err(self.failure()) }
    }

    /// The JSON that the run was to write. If there is none, the run's complaint says why.
    pub fn wrote<T: DeserializeOwned>(&self, path: &Path) -> Result<T, Error> {
        self.parse(&fs::read(path).map_err(|_| self.failure())?)
    }

    pub fn printed<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.parse(&self.stdout)
    }

    fn parse<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(json).map_err(|error| match error.is_data() {
            true => Error::Failed(format!("tacit cannot read its own result ({error}), which is a bug")),
            false => self.failure(),
        })
    }
}

impl Runner<'_> {
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Result<Command, Error> {
        let mut command = Command::new(program);
        command.stdin((self.input)().map_err(Error::io("repeat the program's input"))?);
        Ok(command)
    }

    pub(crate) fn tacit(&self, subcommand: &str) -> Result<Command, Error> {
        let mut command = self.command(self.tacit)?;
        command.arg(subcommand);
        Ok(command)
    }

    fn check_interrupt(&self) -> Result<(), Error> {
        if self.interrupted.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub(crate) fn run(&self, command: &mut Command) -> Result<Finished, Error> {
        self.check_interrupt()?;
        let unstartable = Error::io(format!("run {}", command.get_program().display()));
        let start = Instant::now();
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(unstartable)?;
        let (id, (sender, receiver)) = (child.id() as i32, mpsc::channel());
        thread::spawn(move || sender.send((child.wait_with_output(), start.elapsed().as_secs_f64())));
        let mut asked_to_stop = None::<Instant>;
        let (output, seconds) = loop {
            match receiver.recv_timeout(POLL_INTERVAL) {
                Ok(result) => break result,
                Err(RecvTimeoutError::Disconnected) => return Err(Error::Interrupted),
                Err(RecvTimeoutError::Timeout) if self.check_interrupt().is_ok() => {}
                Err(RecvTimeoutError::Timeout) => {
                    let is_overdue = asked_to_stop.is_some_and(|since| since.elapsed() > GRACE);
                    if asked_to_stop.is_none() || is_overdue {
                        // SAFETY: the call takes no pointers, and the child is ours until its output ends.
                        unsafe { libc::kill(id, if is_overdue { libc::SIGKILL } else { libc::SIGTERM }) };
                    }
                    if is_overdue {
                        return Err(Error::Interrupted);
                    }
                    asked_to_stop.get_or_insert_with(Instant::now);
                }
            }
        };
        self.check_interrupt()?;
        let output = output.map_err(Error::io("read a program's output"))?;
        Ok(Finished { status: output.status, stdout: output.stdout, stderr: output.stderr, seconds })
    }

    /// The results are in the order of `items`.
    pub(crate) fn in_parallel<T: Sync, R: Send>(&self, items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
        let next = AtomicUsize::new(0);
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < items.len());
        let worker =
            || std::iter::from_fn(take).map(|index| (index, work(&items[index]))).collect::<Vec<_>>();
        let mut results: Vec<_> = thread::scope(|scope| {
            let workers: Vec<_> = (0..self.jobs.min(items.len())).map(|_| scope.spawn(worker)).collect();
            workers.into_iter().flat_map(|worker| worker.join().expect("a worker does not panic")).collect()
        });
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}

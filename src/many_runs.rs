//! What `compare` and `sweep` share: how many runs go at once, and the same input for each.

use std::fs::File;
use std::num::NonZeroUsize;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, thread};

use anyhow::{Context, Result};
use tacit_branch_trace::Stream;
use tacit_compare::{Error, Runner};

use crate::say;
use crate::training::interruptibly;

#[derive(clap::Args)]
pub struct Jobs {
    /// How many runs may go at once [default: one for each processor]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

impl Jobs {
    /// The first run that `work` starts must go alone. It reads stdin as it comes, and the rest get a copy.
    pub fn run<T>(&self, work: impl FnOnce(&Runner) -> Result<T, Error>) -> Result<T> {
        let stream = Stream::keep(0, true).context("cannot keep standard input; give it as a file")?;
        let is_kept = stream.is_some();
        let (to_rewind, is_first) = (Mutex::new(stream), AtomicBool::new(true));
        let input = || {
            if is_first.swap(false, Ordering::Relaxed) {
                return Ok(Stdio::inherit());
            }
            let mut to_rewind = to_rewind.lock().unwrap_or_else(PoisonError::into_inner);
            to_rewind.iter().try_for_each(Stream::rewind)?;
            *to_rewind = None;
            // The one copy is opened again, so that each run has its own position.
            if is_kept { File::open("/proc/self/fd/0").map(Stdio::from) } else { Ok(Stdio::null()) }
        };
        self.run_with(&input, work)
    }

    pub fn run_without_input<T>(&self, work: impl FnOnce(&Runner) -> Result<T, Error>) -> Result<T> {
        self.run_with(&|| Ok(Stdio::null()), work)
    }

    fn run_with<T>(
        &self,
        input: &(dyn Fn() -> std::io::Result<Stdio> + Sync),
        work: impl FnOnce(&Runner) -> Result<T, Error>,
    ) -> Result<T> {
        let tacit = env::current_exe().context("cannot find tacit's own file; mount /proc")?;
        let jobs = self.jobs.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        Ok(interruptibly(|interrupted| {
            work(&Runner { tacit: &tacit, jobs, input, progress: &say, interrupted })
        })?)
    }
}

//! Gives every run of a program the same standard input.

use std::fs::File;
use std::io;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use tacit_branch_trace::Stream;

/// This process's standard input. The first run must go alone: it reads the input as it comes, and the rest
/// get a copy.
pub struct RepeatedInput {
    is_kept: bool,
    is_first: AtomicBool,
    /// Until the second run starts.
    to_rewind: Mutex<Option<Stream>>,
}

impl RepeatedInput {
    /// Starts to keep what is read from standard input.
    pub fn keep() -> io::Result<Self> {
        let stream = Stream::keep(0, true)?;
        Ok(Self { is_kept: stream.is_some(), is_first: AtomicBool::new(true), to_rewind: Mutex::new(stream) })
    }

    /// The input for one more run.
    pub fn open(&self) -> io::Result<Stdio> {
        if self.is_first.swap(false, Ordering::Relaxed) {
            return Ok(Stdio::inherit());
        }
        let mut to_rewind = self.to_rewind.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(stream) = &*to_rewind {
            stream.rewind()?;
        }
        *to_rewind = None;
        // The one copy is opened again, so that each run has its own position.
        if self.is_kept { File::open("/proc/self/fd/0").map(Stdio::from) } else { Ok(Stdio::null()) }
    }
}

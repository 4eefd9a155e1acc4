//! Runs the original and the hardened program on the real processor, and compares what they give.

use std::ffi::OsString;
use std::io::Read;
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Results};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The status is `None` if the program was stopped at the timeout. The output stays in memory, as it may hold a secret.
fn run(command: &[OsString], timeout: Option<Duration>) -> std::io::Result<(Option<ExitStatus>, Vec<u8>)> {
    let mut child =
        Command::new(&command[0]).args(&command[1..]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut pipe = child.stdout.take().expect("it was asked for");
    let reader = thread::spawn(move || {
        let mut output = Vec::new();
        pipe.read_to_end(&mut output).map(|_| output)
    });
    let start = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((Some(status), reader.join().expect("reading does not panic")?));
        }
        if timeout.is_some_and(|timeout| start.elapsed() > timeout) {
            child.kill()?;
            return child.wait().map(|_| (None, Vec::new()));
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// `rewind` prepares the input for another run.
pub fn compare(
    original: &[OsString],
    hardened: &[OsString],
    timeout: Option<Duration>,
    rewind: impl Fn() -> Result<(), Error>,
) -> Result<Results, Error> {
    let run = |command: &[OsString]| {
        rewind()?;
        run(command, timeout).map_err(|cause| Error::Io(format!("run {}", command[0].display()), cause))
    };
    let expected = run(original)?;
    let got = run(hardened)?;
    Ok(if got.0 != expected.0 {
        Results::Different
    } else if got.1 == expected.1 && got.0.is_some() {
        Results::Same
    } else if got.0.is_none() || run(original)? != expected {
        Results::SameStatus
    } else {
        Results::Different
    })
}

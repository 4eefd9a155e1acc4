//! `tacit trace`: runs a program once, and records what its writes do to each 16-byte block.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use tacit_analyzer::ExecutableMemory;
use tacit_writes::{Recording, is_hardened};

use crate::say;
use crate::training::{TrainingArgs, resolve_program};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  tacit trace --secret-file a.key -o a.trace -- ./sign a.key
  tacit trace --secret-file b.key -o b.trace -- ./sign b.key
  tacit diff a.trace b.trace")]
pub struct TraceArgs {
    /// Where to write the trace
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
    /// Let the program read the real clock, as it does with --drive; runs may then differ by that
    #[arg(long)]
    real_clock: bool,
    /// The program, original or hardened, and its arguments
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    training: TrainingArgs,
}

pub fn run(arguments: TraceArgs) -> Result<()> {
    let TraceArgs { output, real_clock, command, mut training } = arguments;
    if is_hardened(&resolve_program(&command[0])?) {
        // Masked memory never shows them.
        training.forget_secret_values();
    }
    let recording = Recording::start(&output, !real_clock && !training.drives_a_server())?;
    let (secrets, watch) = (training.secrets(false)?, Some(recording.watch()));
    let profile = training.train(&command, secrets, watch, ExecutableMemory::Allowed)?.profile;
    let (index, bytes) = recording.finish(&profile)?;
    say(&format!(
        "Wrote {}: {} block writes in {} instructions, {} KiB. It can reveal the secret of a program that leaks.",
        output.display(),
        index.writes,
        index.instructions,
        bytes.div_ceil(1024)
    ));
    Ok(())
}

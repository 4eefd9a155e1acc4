//! `tacit check`: one verdict for each secret, in a hardened folder.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use tacit_check::render;
use tacit_profile::Kind;

use crate::Verdict;
use crate::output::{OutputFile, check_replaces_no_input, format_of, print};
use crate::training::TrainingArgs;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Html,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacit check out --secret-file b.pem -- pkeyutl -sign -inkey b.pem -in digest
  tacit check out --secret-file key.pem --drive 'curl -sk https://localhost:8443' -- -c nginx.conf")]
pub struct CheckArgs {
    /// A folder that `tacit harden` masked, or made constant-time
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Also fail on these timing leaks: branch, address, latency, or all
    #[arg(long, value_name = "KINDS", value_parser = crate::report::kinds)]
    fail_on: Vec<Vec<Kind>>,
    /// The default follows the extension of --output, and is otherwise text
    #[arg(long)]
    format: Option<Format>,
    /// Write the result here instead of to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The program's arguments, without its name; it is run several times
    #[arg(last = true, value_name = "ARG")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    training: TrainingArgs,
}

pub fn run(arguments: &CheckArgs) -> Result<Verdict> {
    let trainer = arguments.training.trainer(false)?;
    let output = arguments.output.as_deref();
    let secret_files = trainer.secrets.files.iter().map(|file| file.path.clone());
    check_replaces_no_input(output, arguments.arguments.iter().map(PathBuf::from).chain(secret_files))?;
    let file = output.map(OutputFile::private).transpose()?;
    let outcome = tacit_check::check(&arguments.folder, &arguments.arguments, &trainer)?;
    let fail_on = arguments.fail_on.concat();
    let result = match arguments.format.or_else(|| format_of(output)).unwrap_or(Format::Text) {
        Format::Text => render::text(&outcome, &fail_on),
        Format::Json => render::json(&outcome, &fail_on),
        Format::Html => render::html(&outcome, &fail_on)?,
    };
    file.map_or_else(|| print(&result), |file| file.finish(&result))?;
    Ok(if outcome.holds(&fail_on) { Verdict::Clean } else { Verdict::Failed })
}

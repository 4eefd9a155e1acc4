//! `tacit diff`: compares two traces, and prints or writes the result.

use std::path::PathBuf;

use anyhow::{Result, bail};
use tacit_output::printable;
use tacit_simcore::{compare_buses, compare_ciphertexts, compare_observations, holds_observations};
use tacit_writes::{Trace, compare, is_trace, render};

use crate::Verdict;
use crate::output::{deliver, format_of};
use crate::sim::difference;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacit diff a.trace b.trace
  tacit diff original.trace hardened.trace -o closed.html")]
pub struct DiffArgs {
    /// A trace from `tacit trace` or `tacit sim --observe`
    #[arg(value_name = "TRACE")]
    first: PathBuf,
    /// One of the same program with another secret, or one of its hardened copy
    #[arg(value_name = "TRACE")]
    second: PathBuf,
    /// Of two simulations, compare only the addresses and times on the memory bus
    #[arg(long)]
    bus: bool,
    /// Of two simulations with --watch-ciphertexts, compare only which writes repeated a ciphertext
    #[arg(long, conflicts_with = "bus")]
    ciphertexts: bool,
    /// The default follows the extension of --output, and is otherwise text
    #[arg(long)]
    format: Option<Format>,
    /// Write the result here instead of to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Html,
}

pub fn run(arguments: &DiffArgs) -> Result<Verdict> {
    if let Some(output) = arguments.output.as_deref().filter(|&it| is_trace(it) || holds_observations(it)) {
        bail!("{} is a trace, which the result would replace; choose another name", output.display());
    }
    let format = arguments.format.or_else(|| format_of(arguments.output.as_deref())).unwrap_or(Format::Text);
    let is_simulated = arguments.bus
        || arguments.ciphertexts
        || holds_observations(&arguments.first)
        || holds_observations(&arguments.second);
    let (result, verdict) =
        if is_simulated { compare_simulations } else { compare_writes }(arguments, format)?;
    deliver(arguments.output.as_deref(), &result)?;
    Ok(verdict)
}

fn compare_writes(arguments: &DiffArgs, format: Format) -> Result<(String, Verdict)> {
    let traces = [Trace::open(&arguments.first)?, Trace::open(&arguments.second)?];
    let mut comparison = compare(traces.each_ref(), format == Format::Html)?;
    comparison.add_source_lines(traces.each_ref());
    let result = match format {
        Format::Text => render::text(&comparison),
        Format::Json => render::json(&comparison),
        Format::Html => render::html(&comparison),
    };
    Ok((result, if comparison.is_clean() { Verdict::Clean } else { Verdict::Failed }))
}

fn compare_simulations(arguments: &DiffArgs, format: Format) -> Result<(String, Verdict)> {
    let paths = [arguments.first.as_path(), arguments.second.as_path()];
    let found = match arguments {
        DiffArgs { bus: true, .. } => compare_buses(paths),
        DiffArgs { ciphertexts: true, .. } => compare_ciphertexts(paths),
        _ => compare_observations(paths),
    }?;
    let names = paths.map(|path| printable(&path.to_string_lossy()));
    let result = match format {
        Format::Text => difference::text(&found),
        Format::Json => difference::json(&found),
        Format::Html => difference::html(&found, [&names[0], &names[1]]),
    };
    Ok((result, if found.first.is_none() { Verdict::Clean } else { Verdict::Failed }))
}

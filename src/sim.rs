//! `tacit sim`: runs a program on the core model, and prints or writes what it counted.

pub mod difference;
mod summary;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressStyle};
use tacit_output::printable_json;
use tacit_simcore::{
    Checkpoint, Config, DEFAULT_CORE, DEFAULT_PERIOD, Estimate, Exit, Fault, Findings, Interval,
    MemoryPolicy, Options, Plan, Policy, Program, Progress, SHORTEST_PERIOD, Statistics, simulate_planned,
};

use crate::output::{OutputFile, check_replaces_no_input, print};
use crate::{Verdict, say};
use tacit_train::{find_program, resolve_program, through_interpreter};

/// What a shell adds to the number of the signal that killed a program.
const KILLED: u8 = 128;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacit sim -- openssl sha256 /etc/passwd
  tacit sim --core zen3 --set l2.latency=14 --region sign --stats run.json -- ./signer a.key
  tacit sim --policy no-speculation --observe a.obs -- ./signer a.key
  tacit sim --core poisonivy --memory poison --fault flip:table+8:0x40@sign -- ./signer a.key")]
pub struct SimArgs {
    /// A paper's core (golden-cove, haswell, poisonivy), a chip (intel-haswell, alder-lake, zen3, zen4, zen5), or a TOML file
    #[arg(long, value_name = "NAME|FILE", default_value = DEFAULT_CORE)]
    core: String,
    /// Change one key of the core, as in l2.latency=14
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Print the core's preset, which for the default explains every key, and exit
    #[arg(long, conflicts_with_all = ["command", "set"])]
    print_core: bool,
    /// Restrictions on speculation, separated by commas
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "none",
        value_parser = PossibleValuesParser::new(Policy::NAMES).try_map(|it| it.parse::<Policy>()))]
    policy: Vec<Policy>,
    /// What stands between the last cache and DRAM
    #[arg(long, value_name = "NAME", default_value = "plain",
        value_parser = PossibleValuesParser::new(MemoryPolicy::NAMES).try_map(|it| it.parse::<MemoryPolicy>()))]
    memory: MemoryPolicy,
    /// Alter DRAM when a function is called: flip:PLACE:BITS@FUNCTION, swap:PLACE:PLACE@FUNCTION or
    /// replay:PLACE:FUNCTION@FUNCTION, where a place is SYMBOL[+OFFSET] or an address
    #[arg(long)]
    fault: Vec<Fault>,
    /// Run a hardened program as today's CPUs would
    #[arg(long)]
    ignore_hints: bool,
    /// Decides the random numbers that the program gets
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Let each reading of the clock advance it by a microsecond, whatever the program took
    #[arg(long)]
    steady_clock: bool,
    /// For a server: simulate this shell command beside it, without timing, once it waits; then stop it
    #[arg(long, value_name = "COMMAND")]
    drive: Option<OsString>,
    #[command(flatten)]
    extent: Extent,
    #[command(flatten)]
    outputs: Outputs,
    /// The program and its arguments
    #[arg(last = true, required_unless_present = "print_core", value_name = "PROGRAM")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What to measure (a count may end in k, M or G)")]
struct Extent {
    /// Run this many instructions without timing first; caches and predictors learn from them
    #[arg(long, value_name = "COUNT", default_value = "0", value_parser = parse_count)]
    fast_forward: u64,
    /// Time only calls of this function
    #[arg(long, value_name = "FUNCTION")]
    region: Option<String>,
    /// Time this many instructions before counting starts
    #[arg(long, value_name = "COUNT", default_value = "0", value_parser = parse_count)]
    warm_up: u64,
    /// Stop the program after counting this many instructions
    #[arg(long, value_name = "COUNT", value_parser = parse_limit)]
    max_instructions: Option<u64>,
    /// Estimate the cycles of a long run from short timed windows
    #[arg(long)]
    sample: bool,
    /// Time one window in this many instructions
    #[arg(long, value_name = "COUNT", requires = "sample", default_value_t = DEFAULT_PERIOD, value_parser = parse_period)]
    sample_period: u64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
struct Outputs {
    /// Write the statistics here as JSON, instead of printing their table
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Also count each stretch of this many instructions by itself
    #[arg(long, value_name = "COUNT", value_parser = parse_limit)]
    interval: Option<u64>,
    /// Write what another program on the processor could see, for `tacit diff`
    #[arg(long, value_name = "TRACE")]
    observe: Option<PathBuf>,
    /// Also observe when a ciphertext in DRAM repeats, for `tacit diff --ciphertexts`
    #[arg(long)]
    watch_ciphertexts: bool,
    /// Write each instruction's way through the pipeline, for the Konata viewer
    #[arg(long, value_name = "FILE")]
    pipeline_trace: Option<PathBuf>,
    /// Show neither progress nor the table
    #[arg(short, long)]
    quiet: bool,
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    let units = [("k", 1_000), ("M", 1_000_000), ("G", 1_000_000_000), ("", 1)];
    let count =
        |(suffix, unit): (&str, u64)| text.strip_suffix(suffix)?.parse::<u64>().ok()?.checked_mul(unit);
    units.into_iter().find_map(count).ok_or("it is not a count like 5000 or 20M")
}

fn parse_limit(text: &str) -> Result<u64, &'static str> {
    Some(parse_count(text)?).filter(|&it| it > 0).ok_or("it must be at least 1")
}

fn parse_period(text: &str) -> Result<u64, String> {
    Some(parse_count(text)?)
        .filter(|&it| it >= SHORTEST_PERIOD)
        .ok_or(format!("it must be at least {SHORTEST_PERIOD}"))
}

/// The file of `--stats`.
#[derive(serde::Serialize)]
struct Stats<'a> {
    #[serde(flatten)]
    statistics: &'a Statistics,
    #[serde(skip_serializing_if = "Option::is_none")]
    estimate: Option<&'a Estimate>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    intervals: &'a [Interval],
}

impl SimArgs {
    pub fn prepare(&self) -> Result<(Config, Program)> {
        let config = Config::load(&self.core, &self.set)?;
        let path = match through_interpreter(&self.command)? {
            Some(_) => find_program(&self.command[0])?,
            None => resolve_program(&self.command[0])?,
        };
        let program = Program::new(path, &self.command);
        Ok((config, Program { steady_clock: self.steady_clock, ..program }))
    }

    /// Without the files to write.
    pub fn options(&self, config: Config) -> Options {
        Options {
            policies: self.policy.clone(),
            memory: self.memory,
            faults: self.fault.clone(),
            ignore_hints: self.ignore_hints,
            seed: self.seed,
            fast_forward: self.extent.fast_forward,
            region: self.extent.region.clone(),
            warm_up: self.extent.warm_up,
            max_instructions: self.extent.max_instructions,
            ..Options::new(config)
        }
    }

    pub fn plan(&self) -> Plan {
        let mut plan = Plan::default();
        plan.sample_period = self.extent.sample.then_some(self.extent.sample_period);
        (plan.interval, plan.drive) = (self.outputs.interval, self.drive.clone());
        plan.watches_ciphertexts = self.outputs.watch_ciphertexts;
        plan
    }
}

pub fn run(arguments: &SimArgs) -> Result<Verdict> {
    run_from(arguments, None)
}

pub fn run_from(arguments: &SimArgs, checkpoint: Option<Checkpoint>) -> Result<Verdict> {
    let SimArgs { extent, outputs, command, .. } = arguments;
    if arguments.print_core {
        return print(Config::preset_text(&arguments.core)?).map(|()| Verdict::Clean);
    }
    let (config, program) = arguments.prepare()?;
    let paths = [&outputs.stats, &outputs.observe, &outputs.pipeline_trace].map(Option::as_deref);
    let inputs =
        command[1..].iter().map(PathBuf::from).chain([program.path.clone(), arguments.core.clone().into()]);
    check_replaces_no_input(paths.into_iter().flatten(), inputs)?;
    let [stats, observations, trace] = paths.map(|path| path.map(OutputFile::private).transpose());
    let (stats, observations, trace) = (stats?, observations?, trace?);
    let options = Options {
        observations: observations.as_ref().map(OutputFile::writer).transpose()?,
        pipeline_trace: trace.as_ref().map(OutputFile::writer).transpose()?,
        ..arguments.options(config)
    };
    let bar = progress_bar(extent.max_instructions, outputs.quiet);
    let mut report = |progress: Progress| {
        bar.set_position(if extent.max_instructions.is_some() {
            progress.counted
        } else {
            progress.instructions
        });
    };
    let findings = match checkpoint {
        Some(checkpoint) => checkpoint.resume(options, &arguments.plan(), &mut report),
        None => simulate_planned(&program, options, &arguments.plan(), &mut report),
    };
    bar.finish_and_clear();
    let Findings { outcome, estimate, intervals, .. } = findings?;
    if let Some(stats) = &stats {
        let all =
            Stats { statistics: &outcome.statistics, estimate: estimate.as_ref(), intervals: &intervals };
        stats.write(&printable_json(&(serde_json::to_string_pretty(&all)? + "\n")))?;
    }
    OutputFile::commit_all([stats, observations, trace].into_iter().flatten())?;
    for (name, figures) in &outcome.statistics.defenses {
        if figures.get("marked_ranges") == Some(&0) && !outputs.quiet {
            say(&format!(
                "tacit: {name} had no secret memory to protect; harden the program with --defense non-transient"
            ));
        }
    }
    if outputs.stats.is_none() && !outputs.quiet {
        let text = estimate
            .iter()
            .map(summary::estimate)
            .chain([summary::table(&outcome.statistics), summary::intervals(&intervals)]);
        // With stderr closed, there is nobody to tell.
        let _ = io::stderr().write_all(text.collect::<String>().as_bytes());
    }
    Ok(match outcome.exit {
        Some(Exit::Status(status)) => Verdict::Status(status),
        Some(Exit::Killed { signal, description }) => {
            say(&format!("tacit: the simulated program was killed by {description}"));
            Verdict::Status(KILLED + signal)
        }
        None if outputs.quiet => Verdict::Clean,
        None => {
            say("tacit: stopped the program at the instruction limit");
            Verdict::Clean
        }
    })
}

/// It draws only on a terminal.
fn progress_bar(limit: Option<u64>, quiet: bool) -> ProgressBar {
    let (bar, template) = match limit {
        _ if quiet => return ProgressBar::hidden(),
        Some(limit) => {
            (ProgressBar::new(limit), "{wide_bar} {human_pos} of {human_len} instructions, {eta} left")
        }
        None => (ProgressBar::no_length(), "{spinner} {human_pos} instructions in {elapsed}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the templates are well formed"))
}

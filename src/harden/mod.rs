//! `tacit harden`: its options, the record of them for `tacit rebuild`, and the closing summary.

mod config;
mod configured;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::{Args, Command, FromArgMatches};
use tacit_analyzer::Level as CpuLevel;
use tacit_harden::{Hardened, Request};
use tacit_rewriter::{Defense, Defenses, Generator, Invocation, Level, Manifest, Options, Summary};

use crate::branch_traces::{BranchTraceArgs, OPTIONS_WITH_ARGUMENTS};
use crate::output::OutputFile;
use crate::training::{TrainingArgs, cpu_level};
use crate::{Verdict, say, usage_message};

/// What a manifest holds in place of a `--drive` command with a secret.
pub const WITHHELD_DRIVE: &str = "--drive=";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum DefenseName {
    /// Mask secret writes against ciphertext side channels
    Mask,
    /// Repair secret branches, addresses and divisions, for today's processors
    ConstantTime,
    /// Replay crypto code's branches instead of predicting them, on the modified core
    BranchTrace,
    /// Run secret branches both ways, on the modified core
    DualPath,
    /// Keep secret memory from transient execution, on the modified core or with the kernel module
    NonTransient,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LevelName {
    /// Mask only the bytes written
    Fast,
    /// As fast, with secrecy in a buffer of its own, as in Cipherfix; for comparison
    Base,
    /// Give every secret write at least 32 fresh mask bits
    Enhanced,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum GeneratorName {
    /// One AES round for each mask
    Aes,
    /// xorshift128+
    Xorshift,
    /// The processor's generator; very slow
    Rdrand,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OwnPath {
    /// Where the original does, so that it finds the files beside that
    Original,
    /// In the hardened folder
    Copy,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tacit harden --secret-file a.key -o out -- ./signer a.key message\n  out/signer b.key message"
)]
pub struct HardenArgs {
    /// The folder to write
    #[arg(short, long, value_name = "DIR", required_unless_present = "config")]
    output: Option<PathBuf>,
    /// Take the program, the options and any number of training runs from this TOML file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The defences to apply
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "mask")]
    defense: Vec<DefenseName>,
    /// How much of memory a secret write masks
    #[arg(long, default_value = "enhanced")]
    level: LevelName,
    /// Where masks come from
    #[arg(long, default_value = "aes")]
    rng: GeneratorName,
    /// What every machine that runs the folder has; the program is shown no more [default: avx2]
    #[arg(long, value_name = "LEVEL", value_parser = cpu_level(&[CpuLevel::Avx2, CpuLevel::Avx512]))]
    cpu_level: Option<CpuLevel>,
    /// Use this profile from `tacit analyze` instead of training
    #[arg(long, value_name = "FILE")]
    profile: Vec<PathBuf>,
    /// Take every module to handle secrets, without training
    #[arg(long)]
    mask_all: bool,
    /// For non-transient: leave the stacks unmarked, which is far faster with the kernel module
    #[arg(long)]
    public_stack: bool,
    /// For non-transient: run the calls that use no secret on a second, unmarked stack
    #[arg(long)]
    split_stack: bool,
    /// For constant-time: leave alone the findings that the rules in this file match
    #[arg(long, value_name = "FILE")]
    suppress: Vec<PathBuf>,
    /// Also harden this library, which training did not load, or all in this folder
    #[arg(long, value_name = "PATH")]
    library: Vec<PathBuf>,
    /// Also harden this helper, and have the program start that copy
    #[arg(long, value_name = "FILE")]
    program: Vec<OsString>,
    /// Where the program is told that it lies [default: original, if training sees it look for files from there]
    #[arg(long, value_name = "WHICH")]
    own_path: Option<OwnPath>,
    /// This module handles secrets, whatever training saw
    #[arg(long, value_name = "NAME")]
    secret_module: Vec<OsString>,
    /// Also print what masking did to each module
    #[arg(short, long)]
    verbose: bool,
    /// Write the closing summary as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Exit with status 1 if anything known is left unprotected
    #[arg(long)]
    strict: bool,
    /// The program and its arguments
    #[arg(last = true, required_unless_present_any = ["profile", "config"], value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    training: TrainingArgs,
    #[command(flatten)]
    traces: BranchTraceArgs,
}

/// The JSON of `--summary`.
#[derive(serde::Serialize)]
struct WholeSummary<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    #[serde(flatten)]
    repairs: BTreeMap<&'a str, serde_json::Value>,
}

fn command_of<Arguments: Args>() -> Command {
    Arguments::augment_args(Command::new("harden").no_binary_name(true))
}

/// Reads words that did not come from the command line.
pub fn parse<Arguments: Args + FromArgMatches>(words: &[OsString]) -> Result<Arguments> {
    let matches = command_of::<Arguments>().try_get_matches_from(words);
    matches.and_then(|it| Arguments::from_arg_matches(&it)).map_err(|error| anyhow!(usage_message(&error)))
}

/// Sets a variable of this process, or removes it.
pub fn set_variable(name: impl AsRef<OsStr>, value: Option<impl AsRef<OsStr>>) {
    // SAFETY: no other thread has been started yet.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// `words` is the command line after `harden`, to be recorded for `tacit rebuild`. That passes the `earlier` manifest.
pub fn run(given: HardenArgs, words: &[OsString], earlier: Option<Manifest>) -> Result<Verdict> {
    let (arguments, mut request, invocation) = match &given.config {
        Some(path) => {
            configured::check_command_line(words)?;
            let whole = std::path::absolute(path)?;
            let (arguments, request) =
                configured::read(&whole, &given).with_context(|| path.display().to_string())?;
            let options = [format!("--config={}", whole.display())]
                .into_iter()
                .chain(given.strict.then(|| "--strict".into()));
            let directory = std::env::current_dir()?;
            (arguments, request, Invocation { directory, options: options.collect(), command: Vec::new() })
        }
        None => {
            let request = given.request()?;
            let invocation = invocation(words, &request);
            (given, request, invocation)
        }
    };
    request.earlier = earlier;
    let output = arguments.output.as_deref().context("no folder is named; give -o")?;
    let summary_file = arguments.summary.as_deref().map(|path| summary_file(path, output)).transpose()?;
    let Hardened { program, summary, repairs, .. } = tacit_harden::harden(&request, output, invocation)?;
    if let Some(file) = summary_file {
        let repairs = BTreeMap::from_iter(repairs.map(|details| ("constant-time", details)));
        file.finish(&(serde_json::to_string_pretty(&WholeSummary { summary: &summary, repairs })? + "\n"))?;
    }
    print_summary(&summary, &program, arguments.verbose);
    Ok(if arguments.strict && !summary.unprotected.is_empty() { Verdict::Failed } else { Verdict::Clean })
}

impl HardenArgs {
    fn request(&self) -> Result<Request> {
        let mut defenses = Defenses::new(self.defense.iter().filter_map(|name| match name {
            DefenseName::Mask => Some(Defense::Mask),
            DefenseName::BranchTrace => Some(Defense::BranchTrace),
            DefenseName::DualPath => Some(Defense::DualPath),
            DefenseName::NonTransient => Some(Defense::NonTransient),
            DefenseName::ConstantTime => None,
        }))?;
        if self.defense.contains(&DefenseName::ConstantTime) {
            defenses = defenses.with_constant_time()?;
        }
        let mut request = Request::new(self.command.clone(), defenses);
        request.options = self.options();
        request.helpers = self.program.clone();
        request.tells_original_path = self.own_path.map(|it| it == OwnPath::Original);
        request.cpu_level = self.cpu_level;
        request.public_stack = self.public_stack;
        request.split_stack = self.split_stack;
        request.suppressions = self.suppress.clone();
        request.profiles = self.profile.clone();
        request.libraries = self.library.clone();
        request.secret_modules = self.secret_module.clone();
        request.trainer = self.training.trainer(true)?;
        request.traces = self.traces.options();
        Ok(request)
    }

    fn options(&self) -> Options {
        Options {
            level: match self.level {
                LevelName::Fast => Level::Fast,
                LevelName::Base => Level::Base,
                LevelName::Enhanced => Level::Enhanced,
            },
            generator: match self.rng {
                GeneratorName::Aes => Generator::Aes,
                GeneratorName::Xorshift => Generator::Xorshift,
                GeneratorName::Rdrand => Generator::Rdrand,
            },
            mask_all: self.mask_all,
        }
    }
}

/// The command line without its outputs, and without any arguments that may hold a secret.
fn invocation(words: &[OsString], request: &Request) -> Invocation {
    let command = request.command_to_record();
    let is_withheld = |option: &str| command.is_none() && OPTIONS_WITH_ARGUMENTS.contains(&option);
    let mut options = Vec::new();
    let mut words = words.iter().take_while(|word| *word != "--").map(|word| word.to_string_lossy());
    while let Some(word) = words.next() {
        match &*word {
            "-o" | "--output" | "--summary" => drop(words.next()),
            drive if request.trainer.drives_with_secret() && drive.split('=').next() == Some("--drive") => {
                if drive == "--drive" {
                    words.next();
                }
                options.push(WITHHELD_DRIVE.into());
            }
            option if is_withheld(option) => drop(words.next()),
            joined if joined.split_once('=').is_some_and(|(option, _)| is_withheld(option)) => {}
            joined if ["-o", "--output=", "--summary="].iter().any(|option| joined.starts_with(option)) => {}
            _ => options.push(word.into_owned()),
        }
    }
    let command =
        command.and_then(|words| words.iter().map(|word| word.to_str().map(String::from)).collect());
    Invocation {
        directory: std::env::current_dir().unwrap_or_default(),
        options,
        command: command.unwrap_or_default(),
    }
}

/// The file for `--summary`. It is made before the work, so that a bad path costs nothing.
fn summary_file(path: &Path, folder: &Path) -> Result<OutputFile> {
    if std::path::absolute(path)?.starts_with(std::path::absolute(folder)?) {
        bail!("cannot write the summary {}; choose a file outside the hardened folder", path.display());
    }
    OutputFile::private(path).context("--summary")
}

fn print_masking(summary: &Summary) {
    say(&format!("{:>9} {:>7} {:>9} {:>6}  module", "accesses", "secret", "presumed", "traps"));
    for module in &summary.modules {
        let (accesses, secret, presumed) =
            (module.memory_accesses, module.secret_stores, module.presumed_stores);
        say(&format!("{accesses:>9} {secret:>7} {presumed:>9} {:>6}  {}", module.trap_count(), module.name));
    }
    say("Every access decodes or keeps its mask. Secret and presumed stores draw fresh masks.");
    let traps: usize = summary.modules.iter().map(|module| module.trap_count()).sum();
    say(&format!("Instructions without a template, which stop the program if reached: {traps}."));
}

/// The verdict comes first.
fn print_summary(summary: &Summary, program: &Path, is_verbose: bool) {
    say(if summary.unprotected.is_empty() {
        "Nothing known is left unprotected."
    } else {
        "Left unprotected:"
    });
    summary.unprotected.iter().for_each(|line| say(&format!("  - {line}")));
    summary.lines.iter().for_each(|line| say(line));
    summary.notes.iter().for_each(|line| say(&format!("Note: {line}")));
    if is_verbose && summary.defenses.has(Defense::Mask) {
        print_masking(summary);
    }
    say(&format!("Next, run it with the original's arguments: {}", shell_word(program)));
}

fn shell_word(path: &Path) -> String {
    let is_plain = path
        .as_os_str()
        .as_bytes()
        .iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte));
    let text = path.to_string_lossy();
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

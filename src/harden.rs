//! `tacit harden`: trains, or reads profiles, then writes the hardened folder and a summary.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tacit_analyzer::ExecutableMemory;
use tacit_profile::Record;
use tacit_rewriter::{
    Defense, Defenses, Destination, Generator, Invocation, Job, Level, Options, Summary, check_can_harden,
    harden_knowing,
};

use crate::branch_traces::{BranchTraceArgs, OPTIONS_WITH_ARGUMENTS};
use crate::output::OutputFile;
use crate::training::{TrainingArgs, resolve_program, uninterruptibly};
use crate::{Verdict, say};

#[derive(Clone, Copy, clap::ValueEnum)]
enum DefenseName {
    /// Mask secret writes against ciphertext side channels
    Mask,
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

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tacit harden --secret-file a.key -o out -- ./signer a.key message\n  out/signer b.key message"
)]
pub struct HardenArgs {
    /// The folder to write
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The defences to apply
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "mask")]
    defense: Vec<DefenseName>,
    /// How much of memory a secret write masks
    #[arg(long, default_value = "enhanced")]
    level: LevelName,
    /// Where masks come from
    #[arg(long, default_value = "aes")]
    rng: GeneratorName,
    /// Use this profile from `tacit analyze` instead of training
    #[arg(long, value_name = "FILE")]
    profile: Vec<PathBuf>,
    /// Treat every store as secret, without training
    #[arg(long)]
    mask_all: bool,
    /// For non-transient: leave the stacks unmarked, which is far faster with the kernel module
    #[arg(long)]
    public_stack: bool,
    /// Also harden this library, which training did not load
    #[arg(long, value_name = "PATH")]
    library: Vec<PathBuf>,
    /// Write the closing summary as JSON
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Exit with status 1 if anything known is left unprotected
    #[arg(long)]
    strict: bool,
    /// The program and its arguments
    #[arg(last = true, required_unless_present = "profile", value_name = "PROGRAM")]
    command: Vec<OsString>,
    #[command(flatten)]
    training: TrainingArgs,
    #[command(flatten)]
    traces: BranchTraceArgs,
}

/// `words` is the command line after `harden`, to be recorded for `tacit rebuild`.
pub fn run(arguments: &HardenArgs, words: &[OsString]) -> Result<Verdict> {
    let defenses = arguments.defenses()?;
    let trains = arguments.profile.is_empty() && !arguments.mask_all;
    let records = defenses.has(Defense::BranchTrace);
    if !trains && !records && arguments.training.names_a_secret() {
        bail!(
            "secrets are named for training, which --profile and --mask-all skip; leave out one or the other"
        );
    }
    let mut record = arguments.stored_record()?;
    check_can_harden(&record.profile.program)?;
    let destination = Destination::check(&arguments.output)?;
    let summary_file =
        arguments.summary.as_deref().map(|path| summary_file(path, &arguments.output)).transpose()?;
    let plan = records
        .then(|| arguments.traces.plan(&arguments.training, &arguments.command, trains))
        .transpose()?;
    if trains {
        let training = &arguments.training;
        // Training should take the paths that the hardened program will.
        let memory =
            if defenses.has(Defense::Mask) { ExecutableMemory::Denied } else { ExecutableMemory::Allowed };
        record = match &plan {
            Some(plan) => plan.train(memory)?,
            None => training.train(&arguments.command, training.secrets(true)?, None, memory)?,
        };
    }
    let Record { profile, conduct, .. } = record;

    // A program may act on the name that it is started by, so a link's name is kept.
    let name = arguments
        .command
        .first()
        .map_or(profile.program.as_path(), Path::new)
        .file_name()
        .unwrap_or_default()
        .to_owned();
    let job = Job {
        name,
        libraries: arguments.library.clone(),
        defenses,
        options: arguments.options(),
        public_stack: arguments.public_stack,
        invocation: arguments.invocation(words, trains || records),
        profile,
    };
    let mut draft = harden_knowing(&job, &conduct)?;
    plan.map(|plan| plan.apply(&mut draft)).transpose()?;
    let summary = uninterruptibly(|| draft.install(&destination))?;
    if let Some(file) = summary_file {
        file.finish(&(serde_json::to_string_pretty(&summary)? + "\n"))?;
    }
    print_summary(&summary, &arguments.output.join(&job.name));
    Ok(if arguments.strict && !summary.unprotected.is_empty() { Verdict::Failed } else { Verdict::Clean })
}

impl HardenArgs {
    /// The merged profiles. Without any, the result only names the program.
    fn stored_record(&self) -> Result<Record> {
        let mut merged =
            self.command.first().map(|name| resolve_program(name)).transpose()?.map(Record::untrained);
        for path in &self.profile {
            let record = Record::load(path)?;
            record.profile.check_modules_unchanged()?;
            match &mut merged {
                Some(merged) => merged.merge(record)?,
                None => merged = Some(record),
            }
        }
        merged.context("no program was given; name it after --")
    }

    fn defenses(&self) -> Result<Defenses> {
        let defenses = Defenses::new(self.defense.iter().map(|name| match name {
            DefenseName::Mask => Defense::Mask,
            DefenseName::BranchTrace => Defense::BranchTrace,
            DefenseName::DualPath => Defense::DualPath,
            DefenseName::NonTransient => Defense::NonTransient,
        }))?;
        if let Some(other) = defenses.iter().find(|&defense| self.mask_all && defense != Defense::Mask) {
            bail!("{other} needs training, which --mask-all skips; leave out one or the other");
        }
        if self.traces.is_used() && !defenses.has(Defense::BranchTrace) {
            bail!("an option for branch traces is given without that defence; add --defense branch-trace");
        }
        if self.public_stack && !defenses.has(Defense::NonTransient) {
            bail!("--public-stack is given without its defence; add --defense non-transient");
        }
        Ok(defenses)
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

    fn invocation(&self, words: &[OsString], runs: bool) -> Invocation {
        let used = &self.command[..if runs { self.command.len() } else { self.command.len().min(1) }];
        let holds_secret =
            self.traces.commands(used).iter().any(|(_, words)| self.training.puts_secret_in(words));
        let is_withheld = |option: &str| holds_secret && OPTIONS_WITH_ARGUMENTS.contains(&option);
        let mut options = Vec::new();
        let mut words = words.iter().take_while(|word| *word != "--").map(|word| word.to_string_lossy());
        while let Some(word) = words.next() {
            match &*word {
                "-o" | "--output" | "--summary" => drop(words.next()),
                option if is_withheld(option) => drop(words.next()),
                joined if joined.split_once('=').is_some_and(|(option, _)| is_withheld(option)) => {}
                joined
                    if ["-o", "--output=", "--summary="].iter().any(|option| joined.starts_with(option)) => {}
                _ => options.push(word.into_owned()),
            }
        }
        let command = used.iter().map(|word| word.to_str().map(String::from)).collect::<Option<_>>();
        Invocation {
            directory: std::env::current_dir().unwrap_or_default(),
            options,
            command: command.filter(|_| !holds_secret).unwrap_or_default(),
        }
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

fn print_summary(summary: &Summary, program: &Path) {
    if summary.defenses.has(Defense::Mask) {
        print_masking(summary);
    }
    summary.lines.iter().for_each(|line| say(line));
    say(if summary.unprotected.is_empty() {
        "Nothing known is left unprotected."
    } else {
        "Left unprotected:"
    });
    summary.unprotected.iter().for_each(|line| say(&format!("  - {line}")));
    summary.notes.iter().for_each(|line| say(&format!("Note: {line}")));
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

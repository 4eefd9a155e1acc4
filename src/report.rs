//! `tacit report`: writes a profile's findings, and says whether they fail the run.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::ValueEnum;
use tacit_profile::{Kind, Profile, Record};
use tacit_report::{BASELINE_HEADER, Format, Options, Pattern, Report, parse_kinds};

use crate::output::{OutputFile, deliver, format_of};
use crate::{Verdict, say};

#[derive(clap::Args)]
#[command(after_help = "\
A suppression is a line such as: branch,address function:bn_* module:libcrypto.so*
Its conditions are function:, by: (the next caller), under: (any caller), file:, line:, module:, part:,
max: and calls:. Valgrind's .supp files are read too.

Examples:
  tacit report sign.profile -o report.html
  tacit report sign.profile --fail-on branch,address --suppress known.txt")]
pub struct ReportArgs {
    /// A profile from `tacit analyze`
    profile: PathBuf,
    /// The default follows the extension of --output, and is otherwise text
    #[arg(long)]
    format: Option<FormatName>,
    /// Where to write the report, instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// In text, show every finding in full
    #[arg(long)]
    all: bool,
    /// Report only these kinds: any of branch,address,latency,collision, or all
    #[arg(long, value_name = "KINDS", value_parser = kinds)]
    kinds: Vec<Vec<Kind>>,
    /// Exit with 1 on findings of these kinds, and if no secret was seen or something ran unchecked
    #[arg(long, value_name = "KINDS", value_parser = kinds)]
    fail_on: Vec<Vec<Kind>>,
    /// Let --fail-on pass although a started program, generated code or a crashed process was not checked
    #[arg(long, requires = "fail_on")]
    allow_unchecked: bool,
    /// Leave out the findings that the rules in this file match
    #[arg(long, value_name = "FILE")]
    suppress: Vec<PathBuf>,
    /// Write the findings as a file for --suppress, so that only new ones fail later runs
    #[arg(long, value_name = "FILE")]
    write_baseline: Option<PathBuf>,
    /// Exit with 1 unless a secret reached this function, or one that it called
    #[arg(long, value_name = "FUNCTION")]
    require_secret: Vec<Pattern>,
    /// Show what happens under this function as key parsing
    #[arg(long, value_name = "FUNCTION")]
    parser: Vec<Pattern>,
    /// Look for separate debug files in this folder too
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    Text,
    Json,
    Sarif,
    Html,
}

pub fn kinds(list: &str) -> Result<Vec<Kind>, &'static str> {
    parse_kinds(list).ok_or("the kinds are branch, address, latency, collision and all")
}

pub fn run(arguments: &ReportArgs) -> Result<Verdict> {
    let record = Record::load(&arguments.profile)?;
    arguments.check_outputs(&record.profile)?;
    let mut report = Report::of_record(&record, &arguments.options()?)?;
    // A kind that is not shown still fails the gate.
    let causes = causes_of_failure(&report, arguments);
    if !arguments.kinds.is_empty() {
        report.keep_only(&arguments.kinds.concat());
    }
    let (format, baseline) = (arguments.format(), &arguments.write_baseline);
    let rendered = report.render(format)?;

    // Both files are complete before either replaces an old one. Counts can reveal a key; names cannot.
    let baseline_file =
        baseline.as_ref().map(|path| OutputFile::new(path, tacit_output::SHARED)).transpose()?;
    deliver(arguments.output.as_deref(), &rendered)?;
    baseline_file.map(|file| file.finish(&report.baseline())).transpose()?;

    if arguments.output.is_some() || !matches!(format, Format::Text { .. }) {
        report.warnings().iter().for_each(|warning| say(warning));
    }
    if let Some(path) = baseline {
        say(&format!("Wrote the baseline {0}. Use it with --suppress {0}.", path.display()));
    }
    if causes.is_empty() {
        return Ok(Verdict::Clean);
    }
    say(&format!("Failed: {}.", causes.join("; ")));
    Ok(Verdict::Failed)
}

fn causes_of_failure(report: &Report, arguments: &ReportArgs) -> Vec<String> {
    let fail_on = arguments.fail_on.concat();
    let failing = Kind::ALL.into_iter().filter(|kind| fail_on.contains(kind) && report.count(&[*kind]) > 0);
    let mut causes: Vec<String> =
        failing.map(|kind| format!("{} {}", report.count(&[kind]), kind.name())).collect();
    if !causes.is_empty() {
        causes = vec![format!("--fail-on found {}", causes.join(", "))];
    }
    causes.extend(report.unreached_functions.iter().map(|name| format!("no secret reached {name}")));
    if !fail_on.is_empty() && !report.saw_secret {
        causes.push("no secret was seen".into());
    }
    if !fail_on.is_empty() && !report.unchecked().is_empty() && !arguments.allow_unchecked {
        let gaps = report.unchecked().join(" ");
        causes.push(format!("not all was checked. {gaps} Analyse started programs with --follow-exec, or pass --allow-unchecked"));
    }
    causes
}

impl ReportArgs {
    fn format(&self) -> Format {
        match self.format.or_else(|| format_of(self.output.as_deref())) {
            None | Some(FormatName::Text) => Format::Text { is_complete: self.all },
            Some(FormatName::Json) => Format::Json,
            Some(FormatName::Sarif) => Format::Sarif,
            Some(FormatName::Html) => Format::Html,
        }
    }

    fn options(&self) -> Result<Options> {
        if let Some(folder) = self.debug_dir.iter().find(|folder| !folder.is_dir()) {
            bail!(
                "{} is not a folder; give --debug-dir the one that holds the debug files",
                folder.display()
            );
        }
        let mut options = Options {
            required: self.require_secret.clone(),
            parsers: self.parser.clone(),
            debug_folders: self.debug_dir.clone(),
            ..Options::default()
        };
        self.suppress.iter().try_for_each(|path| options.suppressions.read(path))?;
        Ok(options)
    }

    fn check_outputs(&self, profile: &Profile) -> Result<()> {
        let identity =
            |path: &Path| fs::metadata(path).ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
        let is_same = |one: &Path, other: &Path| {
            one == other || identity(one).is_some_and(|it| Some(it) == identity(other))
        };
        for output in self.output.iter().chain(&self.write_baseline) {
            let modules = profile.modules.iter().map(|module| &module.path);
            if [&self.profile]
                .into_iter()
                .chain(&self.suppress)
                .chain(modules)
                .any(|input| is_same(output, input))
            {
                bail!("{} is an input of this report; write to another file", output.display());
            }
        }
        let Some(baseline) = &self.write_baseline else { return Ok(()) };
        if self.output.as_ref().is_some_and(|output| is_same(output, baseline)) {
            bail!(
                "the report and the baseline would both be {}; give them different names",
                baseline.display()
            );
        }
        let is_other =
            |old: Vec<u8>| !old.is_empty() && !String::from_utf8_lossy(&old).contains(BASELINE_HEADER);
        if baseline.is_file() && fs::read(baseline).is_ok_and(is_other) {
            bail!("{} exists and is not a baseline; remove it, or choose another name", baseline.display());
        }
        Ok(())
    }
}

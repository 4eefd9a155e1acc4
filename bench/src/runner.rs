//! Runs commands and simulations in a scratch folder. Any that fails ends the benchmark.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tacit_plot::{Chart, Style};
use tacit_simcore::{Config, Exit, Options, Program, Statistics, simulate};
use tempfile::TempDir;

/// Scripts find `$TACIT` and `$SAMPLES` set.
pub struct Runner {
    folder: TempDir,
    tacit: PathBuf,
    pub plots: PathBuf,
    /// The user's choice of tables or rows.
    choices: Vec<String>,
    /// Keys of the core to change, as `KEY=VALUE`.
    pub settings: Vec<String>,
}

/// Runs a command that must succeed.
pub fn output_of(command: &mut Command) -> Result<Output> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output)
}

pub fn save_plot(folder: &Path, name: &str, charts: &[Chart], style: Style) -> Result<()> {
    fs::create_dir_all(folder)?;
    Ok(fs::write(folder.join(name).with_extension("svg"), tacit_plot::draw(charts, style)?)?)
}

/// A figure of some JSON, which must be there.
pub fn number(value: &Value) -> Result<f64> {
    value.as_f64().with_context(|| format!("a figure is missing: found {value}"))
}

/// From a run's statistics: those of all of it, if it was sampled.
pub fn cycles_of(statistics: &Value) -> Result<f64> {
    number(&statistics.get("estimate").filter(|estimate| !estimate.is_null()).unwrap_or(statistics)["cycles"])
}

impl Runner {
    pub fn new(tacit: &Path, plots: PathBuf, words: Vec<String>) -> Result<Self> {
        let tacit = fs::canonicalize(tacit).with_context(|| format!("cannot find {}", tacit.display()))?;
        let (settings, choices) = words.into_iter().partition(|word| word.contains('='));
        Ok(Self { folder: TempDir::new()?, tacit, plots, choices, settings })
    }

    /// Whether the user asked for this table or row by a part of its name.
    pub fn names(&self, name: &str) -> bool {
        self.choices.iter().any(|choice| name.contains(choice))
    }

    /// As `names`, and true of everything if the user chose no more than the level of the processor.
    pub fn wants(&self, name: &str) -> bool {
        self.choices.iter().all(|choice| choice == "avx512") || self.names(name)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.path(name), contents)?)
    }

    pub fn text(&self, name: &str) -> Result<String> {
        fs::read_to_string(self.path(name)).with_context(|| format!("cannot read {name}"))
    }

    pub fn json(&self, name: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(name)?)?)
    }

    /// A program and its arguments, to be run in the folder without a shell.
    pub fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&self.folder).stdin(Stdio::null());
        command.env("TACIT", &self.tacit).env("SAMPLES", concat!(env!("CARGO_MANIFEST_DIR"), "/../samples"));
        // Cargo's would make every program search its folders for libraries.
        command.env_remove("LD_LIBRARY_PATH");
        command
    }

    /// Returns the script's standard output.
    pub fn run(&self, script: &str) -> Result<Vec<u8>> {
        Ok(output_of(&mut self.command(&["sh", "-ec", script]))?.stdout)
    }

    /// The cycles of a script that runs `tacit sim --stats stats.json`, and must print `expected`.
    pub fn cycles(&self, script: &str, expected: &[u8]) -> Result<f64> {
        ensure!(self.run(script)? == expected, "{script} gave another result");
        cycles_of(&self.json("stats.json")?)
    }

    /// The whole program on a preset, with the user's settings.
    pub fn options_for(&self, core: &str) -> Result<Options> {
        Ok(Options::new(Config::load(core, &self.settings)?))
    }

    /// Simulates in this process. Returns the statistics, and what the program wrote to its standard error.
    pub fn simulate(&self, command: &[String], options: Options) -> Result<(Statistics, String)> {
        let mut program = Program::new(&command[0], command);
        for (stream, name) in program.streams.iter_mut().zip(["in", "out", "err"]) {
            *stream = Some(File::create(self.path(name))?);
        }
        let outcome = simulate(&program, options)?;
        ensure!(outcome.exit.is_none_or(|exit| exit == Exit::Status(0)), "{command:?} failed");
        Ok((outcome.statistics, self.text("err")?))
    }
}

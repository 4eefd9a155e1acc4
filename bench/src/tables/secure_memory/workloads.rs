//! The memory-bound programs, their inputs, and which of their instructions are timed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, RngCore, SeedableRng};
use tacit_simcore::{Config, Options, Program, Statistics, Stepper, simulate};

use crate::runner::Runner;

const SORTED_LINES: usize = 32 << 10;
const LINE_BYTES: usize = 256;
const REPEATED_BYTES: usize = 64 << 10;
const REPEATS: usize = 4;
/// Instructions at a program's end that are left out, as they only clean up.
const EPILOGUE: u64 = 500_000;

pub struct Workload {
    pub name: &'static str,
    /// A kernel is timed from its start, and any other program shortly before its end.
    pub is_kernel: bool,
    /// Whether it is a kernel with the page locality of the paper's programs.
    pub is_local: bool,
    pub warm_up: u64,
    pub counted: u64,
    fast_forward: u64,
    command: Vec<OsString>,
}

impl Workload {
    fn kernel(program: &Path, name: &'static str, warm_up: u64, counted: u64) -> Self {
        let command = vec![program.into(), name.into()];
        Self { name, is_kernel: true, is_local: false, warm_up, counted, fast_forward: 0, command }
    }

    fn installed(name: &'static str, options: &[&str], input: PathBuf) -> Result<Self> {
        let mut command = vec![Path::new("/usr/bin").join(name).into()];
        command.extend(options.iter().map(OsString::from).chain([input.into()]));
        let mut workload = Self {
            name,
            is_kernel: false,
            is_local: false,
            warm_up: 2_000_000,
            counted: 1_500_000,
            fast_forward: 0,
            command,
        };
        let (mut stepper, mut length) = (Stepper::new(&workload.program()?, 0)?, 0u64);
        while let Some(retired) = stepper.step()? {
            // The steps of a repeated string instruction count as one.
            length += u64::from(retired.next != retired.instruction.ip());
        }
        let skipped = length.checked_sub(workload.warm_up + workload.counted + EPILOGUE);
        workload.fast_forward = skipped.with_context(|| format!("{name} ended early"))?;
        Ok(workload)
    }

    fn program(&self) -> Result<Program> {
        let mut program = Program::new(&self.command[0], &self.command);
        program.environment = vec!["LC_ALL=C".into()];
        program.streams[1] = Some(File::create("/dev/null")?);
        Ok(program)
    }

    pub fn run(&self, policy: &str, settings: &[String]) -> Result<Statistics> {
        let options = Options {
            memory: policy.parse().map_err(anyhow::Error::msg)?,
            fast_forward: self.fast_forward,
            region: self.is_kernel.then(|| "kernel".into()),
            warm_up: self.warm_up,
            max_instructions: Some(self.counted),
            ..Options::new(Config::load("poisonivy", settings)?)
        };
        let outcome = simulate(&self.program()?, options)?;
        ensure!(outcome.exit.is_none(), "{} ended within its region", self.name);
        Ok(outcome.statistics)
    }
}

/// Builds the kernels and writes the inputs.
pub fn prepare(runner: &Runner) -> Result<Vec<Workload>> {
    let [kernels, lines, repeats] = ["kernels", "lines", "repeats"].map(|name| runner.path(name));
    runner.run("cc -O2 -static \"$SAMPLES/secure-memory/kernels.c\" -o kernels")?;

    let mut random = StdRng::seed_from_u64(1);
    let line = |_| format!("{:<1$}\n", random.random::<u64>(), LINE_BYTES - 1);
    fs::write(&lines, (0..SORTED_LINES).map(line).collect::<String>())?;
    let mut repeated = vec![0; REPEATED_BYTES];
    random.fill_bytes(&mut repeated);
    fs::write(&repeats, repeated.repeat(REPEATS))?;

    let local = |name| Workload { is_local: true, ..Workload::kernel(&kernels, name, 600_000, 300_000) };
    Ok(vec![
        local("gate"),
        local("stencil"),
        local("butterflies"),
        local("walk"),
        Workload::kernel(&kernels, "stream", 800_000, 500_000),
        Workload::kernel(&kernels, "chase", 40_000, 60_000),
        Workload::kernel(&kernels, "join", 600_000, 300_000),
        Workload::kernel(&kernels, "search", 700_000, 400_000),
        Workload::installed("xz", &["-T1", "-c", "--lzma2=preset=3,dict=64M"], repeats)?,
        Workload::installed("sort", &["--parallel=1", "-S", "64M"], lines)?,
    ])
}

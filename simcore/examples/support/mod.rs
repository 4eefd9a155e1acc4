//! Builds `samples/workloads` in a scratch folder, for the benchmarks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tacit_simcore::{Config, Exit, Options, Program, Statistics, simulate};
use tempfile::TempDir;

const LIBRARIES: [(&str, &str); 5] = [
    ("bearssl", "bearssl"),
    ("mbedtls", ":libmbedcrypto.a"),
    ("openssl", "crypto"),
    ("sodium", "sodium"),
    ("wolfssl", "wolfssl"),
];

pub struct Workloads(TempDir);

impl Workloads {
    pub fn build() -> Self {
        let workloads = Self(TempDir::new().unwrap());
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("../samples/workloads");
        for (name, library) in LIBRARIES {
            workloads.shell(&format!("cc -O2 -o {name} '{}/{name}.c' -l{library}", sources.display()));
        }
        fs::write(workloads.path("key"), b"a throwaway key of 32 bytes, yes").unwrap();
        workloads.shell("openssl genrsa 2048 | openssl rsa -traditional -outform DER -out rsa-key");
        workloads
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn shell(&self, script: &str) {
        let output = Command::new("sh").args(["-c", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// The command line for so many rounds of a primitive, which is named like `sodium eddsa`.
    pub fn command(&self, name: &str, rounds: u64) -> Vec<String> {
        let (program, primitive) = name.split_once(' ').unwrap();
        let [program, key] = [program, if primitive == "rsa" { "rsa-key" } else { "key" }]
            .map(|it| self.path(it).display().to_string());
        vec![program, primitive.into(), key, rounds.to_string()]
    }

    /// Returns the statistics, and what the program wrote to its standard error.
    pub fn simulate(&self, command: &[String], options: Options) -> (Statistics, String) {
        let mut program = Program::new(&command[0], command);
        program.streams = ["in", "out", "err"].map(|it| Some(fs::File::create(self.path(it)).unwrap()));
        let outcome = simulate(&program, options).unwrap();
        assert!(outcome.exit.is_none_or(|it| it == Exit::Status(0)), "{command:?} failed");
        (outcome.statistics, fs::read_to_string(self.path("err")).unwrap())
    }
}

/// The whole program on a preset, with this benchmark's `KEY=VALUE` arguments as settings.
pub fn options_for(core: &str) -> Options {
    let settings: Vec<_> = std::env::args().skip(1).filter(|it| it.contains('=')).collect();
    Options::new(Config::load(core, &settings).unwrap())
}

/// Whether the benchmark's other arguments, if there are any, select this row.
pub fn is_selected(name: &str) -> bool {
    let filters: Vec<_> = std::env::args().skip(1).filter(|it| !it.contains('=')).collect();
    filters.is_empty() || filters.iter().any(|it| name.contains(it))
}

pub fn usage(whose: i32) -> libc::rusage {
    // SAFETY: the structure holds only numbers, and the call fills it.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(whose, &mut usage);
        usage
    }
}

/// The CPU time of some work, in this process or its children, and its result.
pub fn cpu_nanoseconds<T>(whose: i32, work: impl FnOnce() -> T) -> (f64, T) {
    let total = |it: libc::rusage| {
        [it.ru_utime, it.ru_stime].map(|it| it.tv_sec as f64 * 1e9 + it.tv_usec as f64 * 1e3)
    };
    let (start, result) = (total(usage(whose)), work());
    (total(usage(whose)).iter().sum::<f64>() - start.iter().sum::<f64>(), result)
}

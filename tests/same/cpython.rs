//! Each of CPython's own tests must end as it does in the original, or stop with a message.

use std::fs;
use std::time::Duration;

use crate::data;
use crate::run::{Run, stop_line};
use crate::settings::Mode;
use crate::suite::{self, Finding, NAME_SERVICES, Verdict};
use crate::support::Scratch;

const PYTHON: &str = "/usr/bin/python3.11";
const EXTENSIONS: &str = "/usr/lib/python3.11/lib-dynload";
/// A test of `ctypes` loads it.
const LIBGL: &str = "/usr/lib/x86_64-linux-gnu/libGL.so.1";
const ENVIRONMENT: &str = "PYTHONHOME=/usr PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1 LC_ALL=C.UTF-8";

/// One test, and what was written to standard error while it ran.
struct Test {
    name: String,
    /// `None` if the interpreter ended first.
    outcome: Option<String>,
    log: String,
}

/// A run of `run_module.py`.
struct Attempt {
    run: Run,
    tests: Vec<Test>,
    finished: bool,
}

impl Attempt {
    /// `entry` is a line of `modules.txt`.
    fn of(interpreters: &Scratch, folder: &str, entry: &str, first: usize, limit: Duration) -> Self {
        let scratch = Scratch::new();
        fs::copy(data("cpython/run_module.py"), scratch.path("run_module.py")).unwrap();
        let (module, left_out) = entry.split_once(' ').unwrap_or((entry, ""));
        let python = interpreters.path(folder).join("python3.11");
        let script = format!(
            "cd tmp && exec env {ENVIRONMENT} '{}' ../run_module.py {module} {first} {left_out}",
            python.display()
        );
        let run = Run::of(&scratch, &script, limit);
        let (mut tests, mut finished) = (Vec::<Test>::new(), false);
        for line in run.stderr.lines() {
            if let Some(name) = line.strip_prefix("@@ begin ") {
                tests.push(Test { name: name.into(), outcome: None, log: String::new() });
            } else if line == "@@ finished" {
                finished = true;
            } else if let Some(test) = tests.last_mut().filter(|test| test.outcome.is_none()) {
                match line.strip_prefix("@@ end ") {
                    Some(outcome) => test.outcome = Some(outcome.into()),
                    None => test.log += &format!("{line}\n"),
                }
            }
        }
        Self { run, tests, finished }
    }

    /// The verdict on an interpreter that did not get to its end.
    fn cut_short(&self) -> Verdict {
        let last_words = self.run.stderr.rsplit("\n@@ ").next().unwrap();
        // A test may wait for ever for a child that stopped.
        match stop_line(last_words).filter(|_| self.run.aborted() || self.run.timed_out) {
            Some(line) => Verdict::Stopped(line.into()),
            None if self.run.timed_out => Verdict::Different(format!("no end after {:.0?}", self.run.took)),
            None => Verdict::Different(format!("{}: {}", self.run.status, last_line(last_words))),
        }
    }
}

fn last_line(log: &str) -> &str {
    log.trim_end().lines().last().unwrap_or("")
}

fn judge(expected: &Test, test: &Test, attempt: &Attempt) -> Verdict {
    let (Some(wanted), Some(outcome)) = (&expected.outcome, &test.outcome) else {
        return attempt.cut_short();
    };
    if test.name != expected.name {
        Verdict::Different(format!("{} ran in its place", test.name))
    } else if let Some(line) = stop_line(&test.log) {
        Verdict::Stopped(line.into())
    } else if outcome == wanted {
        Verdict::Same
    } else {
        Verdict::Different(format!("{outcome}, not {wanted}: {}", last_line(&test.log)))
    }
}

/// Starts the hardened interpreter again behind each test that ends it.
fn run_hardened(interpreters: &Scratch, mode: Mode, entry: &str, original: &Attempt) -> Vec<Finding> {
    let mut findings = Vec::new();
    while let Some(remaining) = original.tests.get(findings.len()..).filter(|tests| !tests.is_empty()) {
        let limit = original.run.hardened_limit();
        let attempt = Attempt::of(interpreters, &mode.to_string(), entry, findings.len(), limit);
        let mut find = |name: &str, verdict| findings.push(Finding { mode, name: name.into(), verdict });
        if attempt.tests.is_empty() {
            remaining.iter().for_each(|test| find(&test.name, attempt.cut_short()));
            break;
        }
        for (expected, test) in remaining.iter().zip(&attempt.tests) {
            find(&expected.name, judge(expected, test, &attempt));
        }
        let between_tests = attempt.tests.iter().all(|test| test.outcome.is_some());
        if between_tests && !(attempt.finished && attempt.run.status.success()) {
            find(&format!("{}, on its way out", module_of(entry)), attempt.cut_short());
            remaining.iter().skip(attempt.tests.len()).for_each(|test| find(&test.name, attempt.cut_short()));
        } else if attempt.tests.len() > remaining.len() {
            find(module_of(entry), Verdict::Different("it has more tests than in the original".into()));
        }
    }
    findings
}

fn module_of(entry: &str) -> &str {
    entry.split(' ').next().unwrap()
}

#[test]
#[ignore = "takes many minutes, and needs libpython3.11-testsuite"]
fn suite_ends_alike() {
    let interpreters = Scratch::new();
    fs::copy(data("cpython/train.py"), interpreters.path("train.py")).unwrap();
    // The original runs from a folder like the copy's, since tests notice where the interpreter lies.
    interpreters.succeed(&format!("mkdir original && cp {PYTHON} original"));
    for mode in Mode::chosen() {
        let options = mode.options("--secret-file a.key");
        interpreters.succeed(&format!(
            "{ENVIRONMENT} \"$TACIT\" harden {options} $(printf ' --library %s' {EXTENSIONS}/*.so) \
             {NAME_SERVICES} --library {LIBGL} -o {mode} -- {PYTHON} train.py a.key"
        ));
    }

    let entries = suite::read_list("cpython/modules.txt");
    assert!(entries.len() >= 40);
    let check = |entry: &String, modes: &[Mode]| {
        let original = Attempt::of(&interpreters, "original", entry, 0, Duration::from_secs(600));
        if !original.finished || !original.run.status.success() {
            return Err(original.run.ending());
        }
        if !original.tests.iter().any(|test| test.outcome.as_deref() == Some("ok")) {
            return Err("no test passes".into());
        }
        Ok(modes.iter().flat_map(|&mode| run_hardened(&interpreters, mode, entry, &original)).collect())
    };
    suite::compare("cpython", entries, |entry| module_of(entry), check);
}

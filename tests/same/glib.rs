//! Each of GLib's installed test programs must report what the original does, or stop with a message.

use std::time::Duration;

use crate::run::{Run, first_difference, stop_line};
use crate::settings::Mode;
use crate::suite::{self, Finding, Verdict};
use crate::support::{Scratch, text};

const INSTALLED: &str = "/usr/libexec/installed-tests/glib";
/// Training takes the seed for the secret, and with it every random number that a test draws.
const TRAINING_ARGUMENTS: &str = "--seed R02S5ac1f3e29b7d48c6a0e1d2734f8b9c65 --tap";
const ARGUMENTS: &str = "--seed R02S17d3b9a4c08e62f5d4a7391be6c2508f --tap";

/// A script that runs `command` in an empty folder.
fn in_fresh_folder(command: &str) -> String {
    format!(
        "rm -rf work && mkdir work && cd work && exec env HOME=\"$PWD\" LC_ALL=C.UTF-8 \
         G_TEST_SRCDIR={INSTALLED} G_TEST_BUILDDIR={INSTALLED} {command}"
    )
}

/// The plan and the results of a TAP stream, without its comments.
fn results(run: &Run) -> String {
    let is_result =
        |line: &&str| ["ok ", "not ok ", "1..", "Bail out!"].iter().any(|it| line.starts_with(it));
    text(&run.stdout).split_inclusive('\n').filter(is_result).collect()
}

fn check(name: &str, modes: &[Mode]) -> Result<Vec<Finding>, String> {
    let scratch = Scratch::new();
    let run_copy =
        |limit| Run::of(&scratch, &in_fresh_folder(&format!("\"$PWD/../out/{name}\" {ARGUMENTS}")), limit);
    // The original runs from the copy's place, since tests look for their helpers beside themselves.
    let helpers = format!(
        "for helper in test-spawn-echo spawn-test-helper echo-script; do ln -s {INSTALLED}/$helper out; done"
    );
    scratch.run(&format!("mkdir out && cp {INSTALLED}/{name} out && {helpers}"));
    let original = run_copy(Duration::from_secs(300));
    let expected = results(&original);
    if !original.status.success() {
        return Err(original.ending());
    }
    if !expected.lines().any(|line| line.starts_with("ok ") && !line.contains("# SKIP")) {
        return Err("no test passes".into());
    }

    let judge = |mode: Mode| {
        let options = mode.options("--secret-arg 2 --allow-failure --timeout 60");
        let harden =
            format!("\"$TACIT\" harden {options} -o ../out -- {INSTALLED}/{name} {TRAINING_ARGUMENTS}");
        if let Err(verdict) = suite::harden(&scratch, &format!("rm -rf out && {}", in_fresh_folder(&harden)))
        {
            return verdict;
        }
        scratch.succeed(&helpers);
        let run = run_copy(original.hardened_limit());
        let difference = first_difference(&expected, &results(&run));
        match run.stop_line().or(stop_line(&text(&run.stdout))) {
            Some(line) => Verdict::Stopped(line.into()),
            None if difference.is_none() && run.status.success() => Verdict::Same,
            None => Verdict::Different(format!("{}; {}", difference.unwrap_or_default(), run.ending())),
        }
    };
    Ok(modes.iter().map(|&mode| Finding { mode, name: name.into(), verdict: judge(mode) }).collect())
}

#[test]
#[ignore = "takes many minutes, and needs libglib2.0-tests"]
fn suite_reports_the_same() {
    let programs = suite::read_list("glib/programs.txt");
    assert!(programs.len() >= 46);
    suite::compare("glib", programs, |name| name, |name, modes| check(name, modes));
}

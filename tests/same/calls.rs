//! Random sequences of mapping and I/O calls, which `calls/calls.c` makes from a seed, must give the
//! original's results.

use std::fs;
use std::time::Duration;

use crate::run::{Run, first_difference};
use crate::settings::{self, Mode};
use crate::support::{Scratch, text};
use crate::{cores, data};

const LIMIT: Duration = Duration::from_secs(60);

#[test]
fn random_calls_give_the_same_results() {
    check(100);
}

#[test]
#[ignore = "takes minutes"]
fn suite_of_further_seeds_does_too() {
    check(1500);
}

fn check(rounds: u64) {
    let _cores = cores::share();
    let (scratch, modes, seeds) = (Scratch::new(), Mode::chosen(), settings::seeds(rounds));
    for entry in fs::read_dir(data("calls")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), scratch.path("").join(entry.file_name())).unwrap();
    }
    scratch.succeed("gcc -O2 -g -Wall -Wextra -Werror -I\"$SAMPLES/behaviour\" -o calls calls.c");
    for mode in &modes {
        let options = mode.options("--secret-file a.key");
        scratch.succeed(&format!("\"$TACIT\" harden {options} -o {mode} -- ./calls a.key 0"));
    }

    let mut stops = Vec::new();
    for seed in seeds.clone() {
        let run_in = |folder: &str| Run::of(&scratch, &format!("exec {folder}/calls b.key {seed}"), LIMIT);
        let original = run_in(".");
        let expected = text(&original.stdout);
        assert!(
            original.status.success() && expected.ends_with("\ndone\n"),
            "TACIT_TEST_SEED={seed}: the original fails: {:?}, {}",
            expected.lines().last(),
            original.ending()
        );
        for mode in &modes {
            let run = run_in(&mode.to_string());
            let (got, place) = (text(&run.stdout), format!("TACIT_TEST_SEED={seed}, {mode}"));
            if let Some(line) = run.stop_line().filter(|_| run.aborted() && expected.starts_with(&got)) {
                assert!(!line.contains("the runtime faulted"), "{place}: {line}");
                stops.push(format!("{place}: at {:?}: {line}", expected[got.len()..].lines().next()));
                continue;
            }
            if let Some(difference) = first_difference(&expected, &got) {
                let steady =
                    if run_in(".").stdout == original.stdout { "" } else { " (the original varies too)" };
                panic!("{place}{steady}: {difference}; {}", run.ending());
            }
            assert!(run.status.success(), "{place}: {}", run.ending());
        }
    }
    // A stop keeps the promise, but leaves the rest of its sequence untested.
    println!("{}", stops.join("\n"));
    assert!(10 * stops.len() <= seeds.count() * modes.len(), "more than a tenth of the runs stopped");
}

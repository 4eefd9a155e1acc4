//! `tacit harden --defense constant-time`, judged by the instructions and cache lines that valgrind sees.

#[path = "../support/generator.rs"]
mod generator;
mod libraries;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;
use support::{KEY_A, Scratch, assert_holds_no_secret, list, sample, text};

const HARDEN: &str = "$TACIT harden --secret-file a.key --summary summary.json -o out";
const KEYS: [&str; 4] = ["a", "b", "0", "1"];
const SHAPES: [&str; 10] =
    ["calls", "cases", "pointers", "loops", "tables", "chosen", "divisions", "strings", "faults", "floats"];
const COMPILERS: [&str; 12] = [
    "gcc -O2",
    "clang -O2",
    "gcc -O0",
    "clang -O0",
    "gcc -O1",
    "clang -O1",
    "gcc -O3",
    "clang -O3",
    "gcc -Os",
    "clang -Os",
    "gcc -O2 -no-pie -fno-pie -fstack-protector-all -D_FORTIFY_SOURCE=2",
    "gcc -O3 -mavx2 -mbmi2",
];

/// Besides the usual keys, it has one of zeros and one of ones.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("0.key", [0; 32]);
    scratch.write("1.key", [0xff; 32]);
    scratch
}

fn built(compiler: &str, name: &str, libraries: &str) -> Scratch {
    let scratch = scratch();
    scratch.succeed(&format!(
        "{compiler} -gdwarf-4 -Wall -Wextra -Werror \"$SAMPLES/{name}\" {libraries} -o program"
    ));
    scratch
}

/// Repairs `program` into `out`, and returns the summary's part on that. `KEY` in the arguments stands for the key file.
fn harden(scratch: &Scratch, options: &str, arguments: &str) -> Value {
    scratch.succeed(&format!(
        "{HARDEN} --defense constant-time {options} -- ./program {}",
        arguments.replace("KEY", "a.key")
    ));
    scratch.json("summary.json")["constant-time"].clone()
}

fn assert_same(scratch: &Scratch, arguments: &str) {
    for key in KEYS {
        let [expected, found] = [".", "out"].map(|folder| {
            scratch.run(&format!("{folder}/program {}", arguments.replace("KEY", &format!("{key}.key"))))
        });
        assert!(!expected.stdout.is_empty());
        assert_eq!(
            (found.status, found.stdout),
            (expected.status, expected.stdout),
            "{arguments}, key {key}: {}",
            text(&found.stderr)
        );
    }
}

/// Whether these keys give one trace, from the moment that the program's own code starts.
fn is_flat(scratch: &Scratch, folder: &str, arguments: &str, keys: &[&str]) -> bool {
    let digest = |key: &&str| {
        let log = scratch.succeed(&format!(
            "cp {key}.key key; valgrind -q --tool=lackey --basic-counts=no --trace-mem=yes --log-fd=9 {folder}/program {} 9>&1 >printed",
            arguments.replace("KEY", "key")
        ));
        let (mut digest, mut count) = (DefaultHasher::new(), 0);
        for line in log.lines().skip_while(|line| !line.starts_with("I  00")) {
            let address = u64::from_str_radix(line[3..].split(',').next().unwrap(), 16).unwrap();
            (&line[..2], if line.starts_with('I') { address } else { address / 64 }).hash(&mut digest);
            count += 1;
        }
        assert!(count > 1000, "{log}");
        digest.finish()
    };
    keys.iter().map(digest).collect::<BTreeSet<_>>().len() == 1
}

fn assert_repaired(scratch: &Scratch, arguments: &str) {
    harden(scratch, "--strict", arguments);
    assert_same(scratch, arguments);
    assert!(is_flat(scratch, "out", arguments, &KEYS[1..]), "{arguments}");
}

/// Nothing is found in the result for a key that it was not made with, and something in the original.
fn assert_analysed_clean(scratch: &Scratch, arguments: &str) {
    for (folder, status) in [(".", 1), ("out", 0)] {
        let analyze = format!(
            "$TACIT analyze --secret-file b.key -o profile -- {folder}/program {}",
            arguments.replace("KEY", "b.key")
        );
        let report =
            scratch.run(&format!("{analyze} && $TACIT report profile --fail-on branch,address,latency"));
        assert_eq!(
            report.status.code(),
            Some(status),
            "{arguments}: {}{}",
            text(&report.stdout),
            text(&report.stderr)
        );
    }
}

fn check_square_and_multiply(compiler: &str) {
    let scratch = built(compiler, "dual-path/modexp.c", "");
    assert_repaired(&scratch, "KEY");
    assert!(!is_flat(&scratch, ".", "KEY", &KEYS[..2]), "{compiler}");
}

fn check_shapes(compiler: &str) {
    let scratch = built(compiler, "constant-time/shapes.c", "");
    for arguments in SHAPES.map(|shape| format!("{shape} KEY")) {
        eprintln!("{compiler}: {arguments}");
        assert_repaired(&scratch, &arguments);
        assert_analysed_clean(&scratch, &arguments);
    }
}

/// Returns whether all of it was repaired.
fn check_generated(seed: u64) -> bool {
    let (scratch, compiler) = (scratch(), COMPILERS[seed as usize % COMPILERS.len()]);
    eprintln!("seed {seed}, {compiler}");
    scratch.write("program.c", generator::program(seed, generator::Leaks::All));
    scratch.succeed(&format!("{compiler} -gdwarf-4 -w -I\"$SAMPLES\" program.c -o program"));
    let repairs = harden(&scratch, "", "KEY");
    assert_same(&scratch, "KEY");
    let unprotected = list(&repairs["unprotected"]);
    unprotected.iter().for_each(|entry| eprintln!("  {entry}"));
    assert!(
        !unprotected.is_empty() || is_flat(&scratch, "out", "KEY", &KEYS),
        "seed {seed} leaks: {repairs}"
    );
    unprotected.is_empty() && !is_flat(&scratch, ".", "KEY", &KEYS[1..])
}

#[test]
fn square_and_multiply_is_flat() {
    check_square_and_multiply("clang -O2");
}

#[test]
fn every_shape_of_leak_is_flat() {
    check_shapes("gcc -O2");
}

#[test]
fn generated_programs_keep_their_results_and_are_flat() {
    assert!((0..3).filter(|&seed| check_generated(seed)).count() >= 2);
}

/// The first merges two overlapping calls of `memmove`. The second has two functions' jump tables side by side.
#[test]
fn secret_overlaps_and_neighbouring_switches_are_repaired() {
    assert!([16, 58].into_iter().all(check_generated));
}

#[test]
#[ignore = "takes minutes; run by `make test-constant-time`"]
fn every_compilers_code_is_flat() {
    COMPILERS.into_iter().for_each(check_shapes);
    COMPILERS.into_iter().for_each(check_square_and_multiply);
}

#[test]
#[ignore = "takes minutes; run by `make test-constant-time`"]
fn many_generated_programs_keep_their_results_and_are_flat() {
    let repaired = (3..99).filter(|&seed| check_generated(seed)).count();
    println!("{repaired} of 96 generated programs leaked, and were repaired whole");
    assert!(repaired >= 90);
}

#[test]
fn threads_signals_and_exceptions_work_and_see_no_unwanted_path() {
    let scratch = built("g++ -O2 -pthread", "constant-time/company.cc", "");
    assert!(list(&harden(&scratch, "--strict", "KEY")["repaired"]).len() >= 4);
    assert_same(&scratch, "KEY");
    let thrown = scratch.succeed("THROW=1 ./program b.key");
    assert_ne!(thrown, scratch.succeed("./program b.key"));
    assert_eq!(scratch.succeed("THROW=1 out/program b.key"), thrown);
}

#[test]
fn what_is_left_is_listed_with_its_line_and_fails_strict_unless_it_is_suppressed() {
    let scratch = built("gcc -O1", "constant-time/refused.c", "");
    scratch.write("a.key", [&[1, 0, 1][..], &KEY_A[3..]].concat());
    let strict = |options: &str| {
        scratch.run(&format!("{HARDEN} --defense constant-time --strict {options} -- ./program a.key"))
    };
    let run = strict("");
    assert_eq!(run.status.code(), Some(1), "{}", text(&run.stderr));
    let source = std::fs::read_to_string(sample("constant-time/refused.c")).unwrap();
    let marked = (1..)
        .zip(source.lines())
        .filter_map(|(line, text)| Some((line, text.split_once(" /* ")?.1.strip_suffix(" */")?)));
    let summary = scratch.json("summary.json");
    let left = list(&summary["constant-time"]["unprotected"]).iter();
    let left = left.map(|it| (it["line"].as_u64().unwrap(), it["cause"].as_str().unwrap()));
    assert_eq!(left.collect::<BTreeSet<_>>(), marked.collect(), "{summary:#}");
    assert_holds_no_secret("summary.json", &scratch.read("summary.json"), KEY_A);

    // The key of ones takes the loop past its bound, and the analysis finds that.
    assert!(
        text(&run.stderr).contains("in long_loop")
            && text(&run.stderr).contains("stays right, but would leak")
    );
    assert_same(&scratch, "KEY");
    let leaks_in_loop = |key: &str| {
        scratch.succeed(&format!("$TACIT analyze --secret-file {key} -o profile -- out/program {key} && $TACIT report --all --kinds branch profile")).contains("long_loop")
    };
    assert!(leaks_in_loop("1.key") && !leaks_in_loop("0.key"));

    scratch.write(
        "rules",
        "all function:parse_key\nall function:untrained_call\nall function:atomic\nall function:ending\n",
    );
    assert_eq!(strict("--suppress rules").status.code(), Some(1));
    scratch.write("more", "latency function:root\naddress function:follows_pointer\n");
    assert_eq!(strict("--suppress rules --suppress more").status.code(), Some(0));
    assert_eq!(list(&scratch.json("summary.json")["constant-time"]["suppressed"]).len(), 7);
    assert_same(&scratch, "KEY");
}

#[test]
fn it_stacks_with_mask_so_that_no_kind_of_leak_is_left() {
    let scratch = built("gcc -O2", "constant-time/shapes.c", "");
    for shape in ["calls", "tables", "divisions"] {
        scratch
            .succeed(&format!("{HARDEN} --defense constant-time,mask --strict -- ./program {shape} a.key"));
        assert_same(&scratch, &format!("{shape} KEY"));
        scratch.succeed(&format!("$TACIT check out --secret-file b.key --fail-on all -- {shape} b.key"));
    }
    scratch.succeed(&format!("{HARDEN} -- ./program calls a.key"));
    assert_eq!(
        scratch.run("$TACIT check out --secret-file b.key --fail-on all -- calls b.key").status.code(),
        Some(1)
    );
}

#[test]
fn the_result_runs_under_check_and_on_the_model_and_can_be_made_again() {
    let scratch = built("gcc -O2", "constant-time/shapes.c", "");
    scratch.succeed("cat a.key | $TACIT harden --defense constant-time --strict --secret-stdin -o out -- ./program faults /dev/stdin");
    harden(&scratch, "", "faults KEY");
    scratch.succeed(
        "$TACIT verify out && $TACIT rebuild out && $TACIT check out --secret-file b.key -- faults b.key",
    );
    assert_eq!(scratch.run("$TACIT check out --secret-file b.key -- cases b.key").status.code(), Some(1));
    for (folder, status) in [(".", 1), ("out", 0)] {
        for key in ["a", "b"] {
            let printed = scratch.succeed(&format!("cp {key}.key key; $TACIT sim -q --region main --observe {key}.obs -- {folder}/program faults key"));
            assert_eq!(printed, scratch.succeed("./program faults key"));
        }
        assert_eq!(scratch.run("$TACIT diff a.obs b.obs").status.code(), Some(status), "{folder}");
    }
}

#[test]
fn bad_requests_are_refused() {
    let scratch = built("gcc -O2", "dual-path/modexp.c", "");
    scratch
        .succeed("$TACIT analyze --secret-file a.key -o profile -- ./program a.key; echo nonsense > rules");
    for (options, cause) in [
        ("--defense constant-time,dual-path --secret-file a.key -- ./program a.key", "choose one"),
        ("--defense constant-time --profile profile", "give the program"),
        (
            "--defense constant-time --profile profile --no-secret-random -- ./program a.key",
            "name the secrets again",
        ),
        (
            "--defense constant-time --suppress rules --secret-file a.key -- ./program a.key",
            "line 1 of rules",
        ),
        ("--suppress rules --secret-file a.key -- ./program a.key", "add --defense constant-time"),
    ] {
        scratch.refuse(&format!("$TACIT harden -o out {options}"), cause);
    }
}

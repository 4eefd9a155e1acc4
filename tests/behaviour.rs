//! Each program in `samples/behaviour` must do, once hardened, what the original does on a key and
//! a number of rounds that training never saw. `common.h` there explains their directives.

mod support;

use std::os::unix::process::ExitStatusExt;

use support::{Scratch, sample, text};

fn check(name: &str) {
    let source = sample("behaviour").join(name);
    let contents = std::fs::read_to_string(&source).unwrap();
    let directives =
        |prefix: &'static str| contents.lines().filter_map(move |line| line.strip_prefix(prefix));
    let warnings = if name.ends_with(".rs") { "-D warnings" } else { "-Wall -Wextra -Werror" };
    let mut compared = 0;
    for build in directives("// build: ") {
        let scratch = Scratch::new();
        scratch.succeed(
            &build.replace("$IN", &format!("{warnings} '{}'", source.display())).replace("$OUT", "program"),
        );
        let outcome = |program: &str| {
            let output = scratch.run(&format!("exec {program} b.key 40"));
            (text(&output.stdout), text(&output.stderr), output.status.code(), output.status.signal())
        };
        let expected = outcome("./program");
        assert!(!expected.0.is_empty() && !expected.0.contains(" failed: "), "{build}: {expected:?}");
        for options in directives("// harden: ") {
            let options = if options == "train" { "--secret-file a.key" } else { options };
            scratch.succeed(&format!("\"$TACIT\" harden {options} -o out -- ./program a.key"));
            assert_eq!(outcome("out/program"), expected, "{build}, hardened with {options}");
            compared += 1;
        }
    }
    assert!(compared > 0);
}

macro_rules! samples {
    ($($test:ident: $file:literal,)*) => {
        $(#[test]
        fn $test() {
            check($file);
        })*

        #[test]
        fn every_sample_is_listed() {
            let listed = ["common.h", $($file),*];
            for entry in std::fs::read_dir(sample("behaviour")).unwrap() {
                let name = entry.unwrap().file_name();
                assert!(listed.contains(&name.to_str().unwrap()), "{name:?} has no test");
            }
        }
    };
}

samples! {
    assembly: "assembly.c",
    cancellation: "cancellation.c",
    elf_kinds: "elf_kinds.c",
    exceptions: "exceptions.cc",
    mappings: "mappings.c",
    panics: "panics.rs",
    plug_ins: "plug_ins.c",
    processes: "processes.c",
    signals: "signals.c",
    system_calls: "system_calls.c",
    threads: "threads.c",
}

//! Each program in `samples/behaviour` must do, once hardened, what the original does on a key and
//! a number of rounds that training never saw. `common.h` there explains their directives.

use std::fs;
use std::time::Duration;

use crate::cores;
use crate::run::{Run, first_difference};
use crate::suite::{self, Verdict};
use crate::support::{Scratch, sample, text};

const LIMIT: Duration = Duration::from_secs(400);

/// One `// build:` line of a sample.
pub struct Variant {
    pub file: &'static str,
    pub build: String,
    /// The options of each `// harden:` line.
    pub hardenings: Vec<String>,
}

impl Variant {
    pub fn all_of(file: &'static str) -> Vec<Self> {
        let contents = fs::read_to_string(sample("behaviour").join(file)).unwrap();
        let directives = |prefix| contents.lines().filter_map(move |line| line.strip_prefix(prefix));
        let hardenings: Vec<String> = directives("// harden: ")
            .map(|options| if options == "train" { "--secret-file a.key" } else { options }.into())
            .collect();
        let variants: Vec<_> = directives("// build: ")
            .map(|build| Self { file, build: build.into(), hardenings: hardenings.clone() })
            .collect();
        assert!(!variants.is_empty() && !hardenings.is_empty(), "{file} lacks directives");
        variants
    }

    /// Builds `program` with these further compiler arguments, and runs it.
    pub fn run_original(&self, scratch: &Scratch, arguments: &str) -> Result<Run, String> {
        let inputs = format!("\"$SAMPLES/behaviour/{}\" {arguments}", self.file);
        let build = Run::of(scratch, &self.build.replace("$IN", &inputs).replace("$OUT", "program"), LIMIT);
        if !build.status.success() {
            return Err(format!("it does not build: {}", build.stderr));
        }
        let run = Run::of(scratch, "exec ./program b.key 40", LIMIT);
        let printed = text(&run.stdout);
        if run.timed_out || printed.is_empty() || printed.contains(" failed: ") {
            return Err(format!(
                "the original fails: {}: {}",
                printed.lines().last().unwrap_or(""),
                run.ending()
            ));
        }
        Ok(run)
    }
}

/// Hardens `program` into `out`, and compares the copy's run with the original's.
pub fn judge(scratch: &Scratch, options: &str, original: &Run) -> Verdict {
    if let Err(verdict) =
        suite::harden(scratch, &format!("\"$TACIT\" harden {options} -o out -- ./program a.key"))
    {
        return verdict;
    }
    let run = Run::of(scratch, "exec out/program b.key 40", original.hardened_limit());
    let outcome = |run: &Run| format!("{}{}{}\n", text(&run.stdout), run.stderr, run.status);
    match (first_difference(&outcome(original), &outcome(&run)), run.stop_line()) {
        (None, _) => Verdict::Same,
        (Some(_), Some(line)) => Verdict::Stopped(line.into()),
        (Some(difference), None) => Verdict::Different(format!("{difference}; {}", run.ending())),
    }
}

fn check(file: &'static str) {
    let _cores = cores::share();
    let warnings = if file.ends_with(".rs") { "-D warnings" } else { "-Wall -Wextra -Werror" };
    for variant in Variant::all_of(file) {
        let (scratch, build) = (Scratch::new(), &variant.build);
        let original =
            variant.run_original(&scratch, warnings).unwrap_or_else(|why| panic!("{build}: {why}"));
        for options in &variant.hardenings {
            if let Verdict::Stopped(why) | Verdict::Different(why) = judge(&scratch, options, &original) {
                panic!("{build}, hardened with {options}: {why}");
            }
        }
    }
}

macro_rules! samples {
    ($($test:ident: $file:literal,)*) => {
        pub const SAMPLES: &[&str] = &[$($file),*];

        $(#[test]
        fn $test() {
            check($file);
        })*
    };
}

samples! {
    assembly: "assembly.c",
    cancellation: "cancellation.c",
    elf_kinds: "elf_kinds.c",
    exceptions: "exceptions.cc",
    frames: "frames.c",
    mappings: "mappings.c",
    panics: "panics.rs",
    plug_ins: "plug_ins.c",
    processes: "processes.c",
    signals: "signals.c",
    system_calls: "system_calls.c",
    threads: "threads.c",
}

#[test]
fn every_sample_is_listed() {
    for entry in fs::read_dir(sample("behaviour")).unwrap() {
        let name = entry.unwrap().file_name();
        assert!(name == "common.h" || SAMPLES.contains(&name.to_str().unwrap()), "{name:?} has no test");
    }
}

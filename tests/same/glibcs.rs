//! The C samples of `samples/behaviour` must also hold on an older and a newer glibc than the system's.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::behaviour::{self, SAMPLES, Variant};
use crate::data;
use crate::settings::Mode;
use crate::suite::{self, Finding, Verdict};
use crate::support::{Scratch, text};

struct Glibc {
    version: &'static str,
    sysroot: PathBuf,
}

impl Glibc {
    fn fetch(version: &'static str) -> Self {
        let sysroot = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("glibc-{version}"));
        let script = data("../../scripts/fetch-glibc");
        let status = Command::new(script).arg(version).arg(&sysroot).status().unwrap();
        assert!(status.success(), "glibc {version} could not be fetched");
        Self { version, sysroot }
    }

    fn compiler_arguments(&self, variant: &Variant) -> String {
        let (root, probe) = (self.sysroot.display(), data("glibcs/version.c"));
        // Before 2.34, threads and `dlopen` have libraries of their own.
        let common = format!(
            "'{}' --sysroot='{root}' -B'{root}/libraries' -L'{root}/libraries' -pthread -ldl \
             -DCHARACTER_SETS='\"{root}/libraries/gconv\"'",
            probe.display()
        );
        if variant.build.contains(" -static") {
            return common;
        }
        let loader = format!("--dynamic-linker='{root}/lib64/ld-linux-x86-64.so.2'");
        format!("{common} -Wl,{loader},--disable-new-dtags,-rpath,'{root}/runtime'")
    }

    fn confirm_loaded(&self, scratch: &Scratch, program: &str) -> Result<(), String> {
        let printed = text(&scratch.run(&format!("PRINT_GLIBC_VERSION=1 {program}")).stdout);
        if printed.trim_end() == self.version {
            Ok(())
        } else {
            Err(format!("{program} runs on glibc {printed:?}"))
        }
    }

    fn check(&self, variant: &Variant, modes: &[Mode]) -> Result<Vec<Finding>, String> {
        let scratch = Scratch::new();
        let original = variant.run_original(&scratch, &self.compiler_arguments(variant));
        if original.is_ok() {
            self.confirm_loaded(&scratch, "./program")?;
        }
        let mut findings = Vec::new();
        for options in &variant.hardenings {
            let mode = if options.contains("--mask-all") { Mode::MaskAll } else { Mode::Trained };
            if !modes.contains(&mode) {
                continue;
            }
            let verdict = match original.as_ref().map(|run| behaviour::judge(&scratch, options, run)) {
                Ok(Verdict::Same) => self
                    .confirm_loaded(&scratch, "out/program")
                    .map_or_else(Verdict::Different, |()| Verdict::Same),
                Ok(verdict) => verdict,
                Err(why) => Verdict::Skipped(cause(why).into()),
            };
            findings.push(Finding {
                mode,
                name: format!("{} [{}] [{options}]", variant.file, variant.build),
                verdict,
            });
        }
        Ok(findings)
    }
}

/// The line that matters among a compiler's messages.
fn cause(messages: &str) -> &str {
    let matters = |line: &&str| line.contains("error") || line.contains("undefined");
    messages.lines().find(matters).unwrap_or(messages.trim_end())
}

fn check_samples_on(version: &'static str) {
    let glibc = Glibc::fetch(version);
    let files = SAMPLES.iter().filter(|file| file.ends_with(".c"));
    let variants = files.flat_map(|file| Variant::all_of(file)).collect();
    let tallies = suite::compare(
        &format!("glibc {version}"),
        variants,
        |variant| variant.file.trim_end_matches(".c"),
        |variant, modes| glibc.check(variant, modes),
    );
    assert!(tallies.iter().all(|tally| tally.stopped == 0), "a sample stopped");
}

#[test]
#[ignore = "downloads a glibc, and needs micromamba"]
fn suite_holds_on_2_28() {
    check_samples_on("2.28");
}

#[test]
#[ignore = "downloads a glibc"]
fn suite_holds_on_2_41() {
    check_samples_on("2.41");
}

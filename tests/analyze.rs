//! `tacit analyze`, end to end. The samples in `samples/taint` carry their own expectations.

mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use support::{KEY_A, Scratch, assert_holds_no_secret, sample, text};
use tacit_profile::{Module, Profile};

const TOKEN: &str = "t0ken-in-the-environment";

/// A scratch folder with a program `sample`, and the files `key` and `key.hex`.
struct Folder(Scratch);

impl Deref for Folder {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

impl Folder {
    fn with_program(source: &str, flags: &str) -> Self {
        let scratch = Scratch::new();
        scratch.write("key", KEY_A);
        scratch.write("key.hex", KEY_A.map(|byte| format!("{byte:02x}")).concat() + "\n");
        scratch.succeed(&format!("cc -O2 -Wall -Wextra -Werror \"$SAMPLES/{source}\" {flags} -o sample"));
        Self(scratch)
    }

    fn analyze(&self, arguments: &str) -> Profile {
        self.succeed(&format!(
            "echo input | TOKEN={TOKEN} OTHER=public \"$TACIT\" analyze --cpu-level avx2 -o profile {arguments} 7<key"
        ));
        self.assert_no_temporary_files();
        Profile::load(&self.path("profile")).unwrap()
    }

    fn refuse(&self, arguments: &str, cause: &str) {
        self.0.refuse(&format!("\"$TACIT\" analyze {arguments}"), cause);
    }

    fn assert_no_temporary_files(&self) {
        assert_eq!(fs::read_dir(self.path("tmp")).unwrap().count(), 0);
    }

    /// The expectations of `samples/taint/expect.h` that the profile does not meet.
    fn unmet_expectations(&self, profile: &Profile) -> Vec<String> {
        let program = module(profile, "sample");
        let symbols = self.succeed("nm sample | grep ' expect[.]'");
        let unmet = symbols.lines().filter_map(|line| {
            let [address, _, _, kind, line, _] = line.split([' ', '.']).collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let address = u64::from_str_radix(address, 16).unwrap();
            let ran = program
                .blocks
                .range(..=address)
                .any(|(start, block)| address < start + u64::from(block.bytes));
            let is_met = match kind {
                "secret_store" => program.secret_stores.contains_key(&address),
                "public_store" => !program.secret_stores.contains_key(&address),
                "secret_load" => program.secret_loads.contains_key(&address),
                "secret_branch" => program.secret_branches.contains_key(&address),
                "public_branch" => !program.secret_branches.contains_key(&address),
                "secret_address" => program.secret_addresses.contains_key(&address),
                "atomic_store" => program.atomic_stores.contains(&address),
                "ordinary_store" => !program.atomic_stores.contains(&address),
                _ => panic!("unknown expectation {kind}"),
            };
            (!ran || !is_met).then(|| format!("line {line}: {kind}{}", if ran { "" } else { " never ran" }))
        });
        unmet.collect()
    }
}

fn module<'a>(profile: &'a Profile, name: &str) -> &'a Module {
    let is_named = |module: &&Module| module.path.file_name().unwrap().to_str().unwrap().starts_with(name);
    profile.modules.iter().find(is_named).unwrap_or_else(|| panic!("no module {name}"))
}

/// Checks a sample under each of its directives, and returns the last profile.
fn check(name: &str) -> Profile {
    let source = format!("taint/{name}.c");
    let text = fs::read_to_string(sample(&source)).unwrap();
    let directives = |key: &str| -> Vec<&str> {
        let values = text.lines().filter_map(|line| line.strip_prefix(" * ")?.strip_prefix(key));
        values.map(|value| value.trim_end_matches("*/")).collect()
    };
    let builds = Some(directives("build:")).filter(|it| !it.is_empty()).unwrap_or(vec![""]);
    let mut last = None;
    for flags in builds {
        let folder = Folder::with_program(&source, flags);
        for directive in directives("analyze:") {
            let (options, arguments) = directive.split_once(" -- ").unwrap_or((directive, ""));
            let profile = folder.analyze(&format!("--timeout 120 {options} -- ./sample {arguments}"));
            assert_eq!(folder.unmet_expectations(&profile), [""; 0], "{source}, built with{flags}");
            assert!(!profile.ran_generated_code);
            assert_eq!(profile.crashed_workers, 0);
            last = Some(profile);
        }
    }
    last.expect("an analyze directive")
}

#[test]
fn secret_file() {
    let profile = check("file");
    let reads = [libc::SYS_read, libc::SYS_pread64, libc::SYS_readv].map(|number| number as u32);
    assert_eq!(profile.secret_syscalls, reads.into());
    assert_eq!(profile.unmasked_sources.len(), 1, "the mapping");
    assert!(!profile.threaded);
}

#[test]
fn secret_stdin_descriptor_variable_and_argument() {
    let unmasked = check("inherited").unmasked_sources;
    assert_eq!(Vec::from_iter(unmasked), ["argument 2", "the environment variable TOKEN"]);
}

#[test]
fn secret_random() {
    assert!(check("random").secret_syscalls.contains(&(libc::SYS_getrandom as u32)));

    let profile = Folder::with_program("taint/random.c", "-mrdrnd").analyze("-- ./sample");
    assert!(profile.modules.iter().all(|module| module.secret_stores.is_empty()), "it is off by default");
}

#[test]
fn secret_value() {
    assert_eq!(Vec::from_iter(check("value").unmasked_sources), ["the value in key.hex"]);
}

#[test]
fn classification() {
    check("declassify");
}

#[test]
fn flows() {
    check("flows");
}

#[test]
fn heap() {
    check("heap");
}

#[test]
fn threads() {
    assert!(check("threads").threaded);
}

#[test]
fn processes() {
    let profile = check("processes");
    assert_eq!(profile.executed_programs, [fs::canonicalize("/bin/sh").unwrap()].into());
    assert!(!profile.threaded);
}

#[test]
fn a_worker_that_crashes_is_mentioned() {
    let folder = Folder::with_program("taint/outcomes.c", "");
    let output = folder.run("ulimit -c 0; \"$TACIT\" analyze -o profile -- ./sample workers");
    assert!(output.status.success());
    assert!(text(&output.stderr).contains("2 of the program's forked processes died"), "{output:?}");
}

#[test]
fn signals() {
    check("signals");
}

#[test]
fn driven_server() {
    check("server");
    let folder = Folder::with_program("taint/server.c", "");
    // The server replaces this socket with its own, which leaves the folder as it was.
    drop(UnixListener::bind(folder.path("socket")).unwrap());
    folder.refuse("-o profile --drive false -- ./sample", "the --drive command failed");
    folder.refuse("-o profile --drive true -- true", "ended before the --drive command");
}

#[test]
fn table_lookups_are_found_and_constant_time_code_is_clean() {
    let folder = Folder::with_program("workloads/bearssl.c", "-lbearssl");
    let tables = folder.analyze("--secret-file key -- ./sample aes-big key 2");
    assert!(module(&tables, "libbearssl").secret_addresses.len() >= 16);

    let bitsliced = folder.analyze("--secret-file key -- ./sample aes-ct key 2");
    let library = module(&bitsliced, "libbearssl");
    assert!(library.secret_stores.len() >= 16);
    assert!(library.opened_as.iter().any(|path| path.ends_with("libbearssl.so.0")));
    assert!(
        bitsliced.modules.iter().all(|it| it.secret_addresses.is_empty() && it.secret_branches.is_empty())
    );
    bitsliced.check_modules_unchanged().unwrap();
}

#[test]
fn the_profile_is_private_and_holds_no_secret() {
    let folder = Folder::with_program("taint/inherited.c", "");
    folder.analyze("--secret-file key --secret-env TOKEN --secret-arg 2 -- ./sample an-argument hunter2");
    let stored = fs::read(folder.path("profile")).unwrap();
    assert_holds_no_secret("the profile", &stored, KEY_A);
    assert!(![TOKEN, "an-argument", "hunter2"].iter().any(|secret| text(&stored).contains(secret)));
    assert_eq!(folder.path("profile").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn append_merges_runs_of_the_same_files() {
    let folder = Folder::with_program("taint/outcomes.c", "");
    let first = folder.analyze("--append --secret-file key -- ./sample succeed");
    assert_ne!(folder.unmet_expectations(&first), [""; 0]);
    let both = folder.analyze("--append --secret-file key --allow-failure -- ./sample fail");
    assert_eq!(folder.unmet_expectations(&both), [""; 0]);

    folder.refuse("--append -o profile -- true", "different programs");
    folder.succeed("echo >>sample");
    folder.refuse("--append -o profile -- ./sample succeed", "has changed");
}

#[test]
fn output_is_discarded_unless_asked_for() {
    let folder = Folder::with_program("taint/outcomes.c", "");
    assert_eq!(folder.succeed("\"$TACIT\" analyze -o profile -- ./sample succeed"), "");
    assert_eq!(folder.succeed("\"$TACIT\" analyze --show-output -o profile -- ./sample succeed"), "output\n");
}

#[test]
fn what_is_not_a_program_is_refused() {
    let folder = Folder::with_program("taint/outcomes.c", "");
    let program = fs::read(folder.path("sample")).unwrap();
    let patched = |offset: usize, byte: u8| [&program[..offset], &[byte], &program[offset + 1..]].concat();
    for (contents, mode, cause) in [
        (Vec::new(), 0o755, "not an ELF file"),
        (b"#!./bad\n".to_vec(), 0o755, "is a script"),
        (program[..10].to_vec(), 0o755, "truncated"),
        (program[..program.len() / 2].to_vec(), 0o755, "truncated"),
        (patched(4, 1), 0o755, "32-bit"),
        (patched(18, 183), 0o755, "another architecture"),
        (patched(16, 1), 0o755, "not a program"),
        (program.clone(), 0o644, "not executable"),
    ] {
        fs::write(folder.path("bad"), contents).unwrap();
        fs::set_permissions(folder.path("bad"), fs::Permissions::from_mode(mode)).unwrap();
        folder.refuse("-o profile -- ./bad", cause);
    }
    folder.refuse("-o profile -- ./tmp", "not a regular file");
    folder.refuse("-o profile -- sample", "in PATH");
    folder.refuse("-o profile -- './new\nline\x1b[31m'", r"new\nline\u{1b}[31m");
}

#[test]
fn bad_options_are_refused() {
    let folder = Folder::with_program("taint/outcomes.c", "");
    for (options, cause) in [
        ("", "--output"),
        ("-o profile --secret-fil key", "--secret-file"),
        ("-o profile --timeout 0", "positive"),
        ("-o profile --secret-file key:8..4", "range"),
        ("-o profile --secret-file absent", "cannot use the secret file"),
        ("-o profile --secret-fd 55", "not open"),
        ("-o profile --secret-env ABSENT", "unset"),
        ("-o profile --secret-arg 2", "argument 2"),
        ("-o profile --secret-value key", "in hex"),
        ("-o key", "is not a profile"),
        ("-o tmp", "is not a profile"),
        ("-o absent/profile", "cannot write"),
    ] {
        folder.refuse(&format!("{options} -- ./sample succeed"), cause);
    }
}

#[test]
fn bad_runs_are_refused_and_leave_the_old_profile() {
    let folder = Folder::with_program("taint/outcomes.c", "");
    folder.analyze("--allow-failure --drive 'sleep 600' --timeout 3 -- ./sample wait");
    for (arguments, cause) in [
        ("--allow-failure -- ./sample crash", "died of SIGSEGV"),
        ("-- ./sample fail", "status 3; fix its arguments, or pass --allow-failure"),
        ("--timeout 0.5 -- ./sample wait", "timed out"),
        ("--secret-file profile -- ./sample succeed", "never read the secret file profile"),
        ("--secret-file key:1.. -- ./sample succeed", "never read the secret part of key"),
        ("--secret-value key.hex -- ./sample succeed", "never read the value in key.hex"),
        ("--secret-stdin -- ./sample succeed", "never read its standard input"),
        ("--secret-random -- ./sample succeed", "never read random numbers"),
        ("--declassify absent -- ./sample succeed", "the function absent"),
    ] {
        folder.refuse(&format!("-o profile {arguments}"), cause);
    }
}

#[test]
fn an_interrupt_leaves_nothing_behind() {
    let folder = Folder::with_program("taint/outcomes.c", "");
    let mut command = folder.shell("exec \"$TACIT\" analyze -o profile -- ./sample wait aloud");
    let mut tacit = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(tacit.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "waiting");
    // Not SIGINT, which takes the same path, but which a test run in the background may inherit as ignored.
    folder.succeed(&format!("kill -TERM {}", tacit.id()));
    // The pipe ends only once the program is gone too.
    assert_eq!(lines.collect::<Vec<_>>(), ["tacit: training was interrupted; nothing was written"]);
    assert_eq!(tacit.wait().unwrap().code(), Some(2));
    assert!(!folder.path("profile").exists());
    folder.assert_no_temporary_files();
}

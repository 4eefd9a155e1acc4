//! Debian's own programs, on the commands in `debian/commands.txt`, must print, write and end as the
//! originals do. A few may stop with a message.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::data;
use crate::run::{Run, first_difference};
use crate::settings::Mode;
use crate::suite::{self, Finding, Verdict};
use crate::support::{Scratch, text};

const PATH: &str = "/usr/bin:/usr/sbin";
const ENVIRONMENT: &str = "HOME=\"$PWD\" TMPDIR=\"$TMPDIR\" LC_ALL=C.UTF-8 TZ=UTC TERM=xterm \
                           SOURCE_DATE_EPOCH=1700000000 E2FSPROGS_FAKE_TIME=1700000000";
const LIST_FILES: &str =
    "cd work && find . -printf '%p %y %m %n %l\\n' | sort && find . -type f -exec cksum {} + | sort -k 3";

/// A line of the list.
struct Entry {
    program: String,
    /// As the shell takes them.
    arguments: String,
    harden_options: String,
    succeeds: bool,
}

impl Entry {
    fn parse(line: &str) -> Self {
        let (succeeds, line) = line.strip_prefix("! ").map_or((true, line), |rest| (false, rest));
        let (options, command) =
            if line.starts_with("--") { line.split_once(" -- ").unwrap() } else { ("", line) };
        let (program, arguments) = command.split_once(' ').unwrap_or((command, ""));
        Self {
            program: program.into(),
            arguments: arguments.into(),
            harden_options: options.into(),
            succeeds,
        }
    }

    fn installed_file(&self) -> Option<PathBuf> {
        PATH.split(':').map(|folder| Path::new(folder).join(&self.program)).find(|path| path.exists())
    }

    /// Options that name the command's inputs as secret, the most telling first.
    fn training_options(&self, inputs: &Path) -> Vec<String> {
        let words = shlex::split(&self.arguments).unwrap();
        let mut options: Vec<_> = words
            .iter()
            .filter(|word| !word.starts_with('/') && inputs.join(word).is_file())
            .map(|file| format!("--secret-file {file}"))
            .collect();
        if words.iter().any(|word| word.starts_with('<')) {
            options.insert(0, "--secret-stdin".into());
        }
        options.push("--secret-env HOME".into());
        options
    }
}

/// A script that runs `command` in a fresh copy of a folder of inputs.
fn among(inputs: &Path, command: &str) -> String {
    let inputs = inputs.display();
    format!(
        "rm -rf work && cp -a '{inputs}' work && cd work && exec env -i PATH={PATH} {ENVIRONMENT} {command}"
    )
}

struct Outcome {
    run: Run,
    files: String,
}

impl Outcome {
    fn of(entry: &Entry, scratch: &Scratch, inputs: &Path, limit: Duration) -> Self {
        let command = format!("../out/{} {}", entry.program, entry.arguments);
        Self { run: Run::of(scratch, &among(inputs, &command), limit), files: scratch.succeed(LIST_FILES) }
    }

    fn difference_from(&self, original: &Self) -> Option<String> {
        if self.run.status != original.run.status {
            Some(self.run.ending())
        } else if self.run.stdout != original.run.stdout {
            let lines = first_difference(&text(&original.run.stdout), &text(&self.run.stdout));
            Some(format!("output: {}", lines.unwrap_or("bytes that are no text".into())))
        } else {
            first_difference(&original.files, &self.files).map(|lines| format!("files: {lines}"))
        }
    }
}

/// A program that never reads one of its arguments, as `chmod`, is trained on the next choice of secret.
fn harden(entry: &Entry, scratch: &Scratch, inputs: &Path, mode: Mode) -> Result<(), Verdict> {
    let Entry { program, arguments, harden_options, succeeds } = entry;
    let mut result = Ok(());
    for secret in entry.training_options(inputs) {
        let training = format!("{secret} --timeout 600 {}", if *succeeds { "" } else { "--allow-failure" });
        let options = mode.options(&training);
        let command =
            format!("\"$TACIT\" harden {options} {harden_options} -o ../out -- {program} {arguments}");
        result = suite::harden(scratch, &format!("rm -rf out && {}", among(inputs, &command)));
        if !matches!(&result, Err(Verdict::Stopped(line)) if line.contains("never read")) {
            break;
        }
    }
    result
}

fn check(entry: &Entry, inputs: &Scratch, modes: &[Mode]) -> Result<Vec<Finding>, String> {
    let (scratch, seen, unseen) = (Scratch::new(), inputs.path("a"), inputs.path("b"));
    // The original runs from the copy's place, since programs notice where they lie.
    fs::create_dir(scratch.path("out")).unwrap();
    fs::copy(entry.installed_file().unwrap(), scratch.path("out").join(&entry.program)).unwrap();
    let [original, again] = [(); 2].map(|()| Outcome::of(entry, &scratch, &unseen, Duration::from_secs(120)));
    if original
        .run
        .status
        .code()
        .is_none_or(|code| (126..255).contains(&code) || (code == 0) != entry.succeeds)
    {
        return Err(original.run.ending());
    }
    if let Some(difference) = again.difference_from(&original) {
        return Err(format!("two runs differ: {difference}"));
    }

    let judge = |mode| {
        if let Err(verdict) = harden(entry, &scratch, &seen, mode) {
            return verdict;
        }
        let outcome = Outcome::of(entry, &scratch, &unseen, original.run.hardened_limit());
        match outcome.run.stop_line() {
            Some(line) => Verdict::Stopped(line.into()),
            None => outcome.difference_from(&original).map_or(Verdict::Same, Verdict::Different),
        }
    };
    Ok(modes
        .iter()
        .map(|&mode| Finding { mode, name: entry.program.clone(), verdict: judge(mode) })
        .collect())
}

fn assert_are_different_programs(entries: &[Entry]) {
    let missing: Vec<_> =
        entries.iter().filter(|it| it.installed_file().is_none()).map(|it| &it.program).collect();
    assert!(missing.is_empty(), "not installed: {missing:?}");
    let mut seen = HashSet::new();
    for path in entries.iter().filter_map(Entry::installed_file) {
        let contents = fs::read(&path).unwrap();
        assert!(contents.starts_with(b"\x7fELF"), "{path:?} is no ELF file");
        assert_eq!(
            fs::metadata(&path).unwrap().permissions().mode() & 0o6000,
            0,
            "{path:?} changes its user"
        );
        assert!(seen.insert(contents), "{path:?} is listed under another name too");
    }
    assert!(seen.len() >= 200);
}

#[test]
#[ignore = "takes many minutes, and needs the packages that its list names"]
fn suite_does_the_same() {
    let entries: Vec<_> =
        suite::read_list("debian/commands.txt").iter().map(|line| Entry::parse(line)).collect();
    assert_are_different_programs(&entries);
    let inputs = Scratch::new();
    fs::copy(data("debian/make-inputs.sh"), inputs.path("make-inputs.sh")).unwrap();
    for key in ["a", "b"] {
        inputs.succeed(&format!("mkdir {key} && cd {key} && PATH={PATH} sh ../make-inputs.sh ../{key}.key"));
    }
    let check = |entry: &Entry, modes: &[Mode]| check(entry, &inputs, modes);
    for tally in suite::compare("debian", entries, |entry| &entry.program, check) {
        assert!(100 * tally.same >= 97 * (tally.same + tally.stopped), "under 97% ran without a stop");
    }
}

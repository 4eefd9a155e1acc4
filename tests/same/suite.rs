//! Works through the entries of a long suite on two cores, and tallies the verdicts of each mode.

use std::fs;
use std::sync::Mutex;
use std::time::Duration;

use crate::run::Run;
use crate::settings::{self, Mode};
use crate::support::Scratch;
use crate::{cores, data};

const WORKERS: usize = 2;
const HARDENING_LIMIT: Duration = Duration::from_secs(1200);

/// A shell word for the options that add the system's name services, which glibc loads on first use.
pub const NAME_SERVICES: &str = "$(printf ' --library %s' /usr/lib/x86_64-linux-gnu/libnss_*.so.2)";

#[derive(Clone)]
pub enum Verdict {
    Same,
    Stopped(String),
    Different(String),
    Skipped(String),
}

pub struct Finding {
    pub mode: Mode,
    pub name: String,
    pub verdict: Verdict,
}

pub struct Tally {
    pub same: usize,
    pub stopped: usize,
}

/// The lines of a list file, without comments.
pub fn read_list(name: &str) -> Vec<String> {
    let contents = fs::read_to_string(data(name)).unwrap();
    contents.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}

/// Runs a script that ends in `tacit harden`. A refusal counts as a stop, but a crash does not.
pub fn harden(scratch: &Scratch, script: &str) -> Result<(), Verdict> {
    let run = Run::of(scratch, script, HARDENING_LIMIT);
    match (run.status.code(), run.stop_line()) {
        (Some(0), _) => Ok(()),
        (Some(2), Some(line)) => Err(Verdict::Stopped(format!("harden: {line}"))),
        _ => Err(Verdict::Different(format!("harden: {}", run.ending()))),
    }
}

/// `check` fails if the original gives nothing to compare with. That, or any difference, fails the suite
/// once all entries have run.
pub fn compare<T: Sync>(
    suite: &str,
    entries: Vec<T>,
    name: impl Fn(&T) -> &str + Sync,
    check: impl Fn(&T, &[Mode]) -> Result<Vec<Finding>, String> + Sync,
) -> Vec<Tally> {
    let (modes, entries) = (Mode::chosen(), settings::chosen_entries(entries, &name));
    let _cores = cores::take_all();
    let (waiting, results) = (Mutex::new(entries.iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                while let Some(entry) = next() {
                    let result = check(entry, &modes).map_err(|why| format!("{}: {why}", name(entry)));
                    results.lock().unwrap().push(result);
                }
            });
        }
    });

    let (mut findings, mut failures) = (Vec::new(), Vec::new());
    for result in results.into_inner().unwrap() {
        match result {
            Ok(found) => findings.extend(found),
            Err(why) => failures.push(format!("nothing to compare with for {why}")),
        }
    }
    findings.sort_by(|a, b| a.name.cmp(&b.name));
    let tallies = modes.iter().map(|&mode| report(suite, mode, &findings, &mut failures)).collect();
    assert!(failures.is_empty(), "{suite}:\n{}", failures.join("\n"));
    tallies
}

fn report(suite: &str, mode: Mode, findings: &[Finding], failures: &mut Vec<String>) -> Tally {
    let (mut same, mut stopped, mut different, mut skipped) = (0, 0, 0, 0);
    let mut details = String::new();
    for Finding { name, verdict, .. } in findings.iter().filter(|finding| finding.mode == mode) {
        let (count, kind, message) = match verdict {
            Verdict::Same => {
                same += 1;
                continue;
            }
            Verdict::Stopped(message) => (&mut stopped, "stopped", message),
            Verdict::Different(message) => (&mut different, "different", message),
            Verdict::Skipped(message) => (&mut skipped, "skipped", message),
        };
        *count += 1;
        details += &format!("  {kind}: {name}: {message}\n");
    }
    let skipped = if skipped > 0 { format!(", {skipped} skipped") } else { String::new() };
    print!("{suite}, {mode}: {same} same, {stopped} stopped, {different} different{skipped}\n{details}");
    if same == 0 || different > 0 {
        failures.push(format!("{mode}: {same} same, {different} different"));
    }
    Tally { same, stopped }
}

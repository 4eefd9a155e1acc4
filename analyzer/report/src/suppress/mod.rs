//! Suppression files: reading them, and applying them.
//!
//! Rules hold names and never addresses, so that they survive a rebuild.

mod baseline;
mod rule;
mod valgrind;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rule::Rule;
use tacit_profile::Kind;

use crate::Error;
use crate::model::{Finding, Frame, Location, Report, Stack};

/// The first line of a baseline.
pub const BASELINE_HEADER: &str = "# tacit baseline, version 1";
const MAX_FILE_BYTES: u64 = 16 << 20;

/// Rules for the findings that the user accepts.
#[derive(Default)]
pub struct Suppressions(Vec<Rule>);

/// The executions of a finding under one of its stacks, or those whose stack is not known.
type Acceptance<'a> = (&'a Finding, Option<&'a Stack>);

/// Reads a list such as `branch,address`, or `all`.
pub fn parse_kinds(list: &str) -> Option<Vec<Kind>> {
    let mut kinds = Vec::new();
    for name in list.to_lowercase().trim_end_matches([',', ' ']).split(',').map(str::trim) {
        match name {
            "all" | "any" | "*" => kinds.extend(Kind::ALL),
            _ => kinds.push(Kind::ALL.into_iter().find(|kind| kind.name() == name)?),
        }
    }
    Some(kinds)
}

impl Suppressions {
    /// Adds the rules of a file.
    pub fn read(&mut self, path: &Path) -> Result<(), Error> {
        let bytes =
            read_bounded(path).map_err(|cause| Error::Suppressions { path: path.to_owned(), cause })?;
        self.add_bytes(&bytes, path)
    }

    /// Adds the rules of a file that is in memory. `path` only names it in messages.
    pub fn add_bytes(&mut self, bytes: &[u8], path: &Path) -> Result<(), Error> {
        let text = encoding_rs::UTF_8.decode(bytes).0;
        let text = text.replace("\r\n", "\n").replace('\u{a0}', " ").replace('\u{feff}', "");
        let (mut lines, file) =
            (text.split(['\n', '\r']).map(str::trim).zip(1..), path.display().to_string());
        while let Some((line, number)) = lines.next() {
            // No message quotes a bad line, because the file could be a key that was given by mistake.
            let rule = match line {
                "{" => valgrind::parse_entry(&mut lines, number, &file),
                _ => {
                    Rule::parse(line, format!("{file}:{number}: {line}")).map_err(|problem| (number, problem))
                }
            };
            self.0.extend(rule.map_err(|(line, problem)| Error::Rule {
                path: path.to_owned(),
                line,
                problem,
            })?);
        }
        Ok(())
    }

    /// A finding that is accepted under only some of its stacks stays, with the others.
    pub(crate) fn apply(&self, report: &mut Report) {
        let findings = std::mem::take(&mut report.findings);
        // Each as the position of a finding, and of one of its stacks.
        let mut accepted: HashSet<(usize, usize)> = HashSet::new();
        // What a rule without a limit covers does not count against a limit, as when the baseline was written.
        let (unlimited, limited): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|it| it.most_places.or(it.most_calls).is_none());
        for rules in [unlimited, limited] {
            let was_accepted = accepted.clone();
            for rule in rules {
                let of_finding =
                    |(index, finding)| rule.accepted(finding).into_iter().map(move |stack| (index, stack));
                let matching: Vec<(usize, usize)> =
                    findings.iter().enumerate().flat_map(of_finding).collect();
                let new = matching.iter().filter(|it| !was_accepted.contains(it));
                let new = Vec::from_iter(
                    new.map(|&(index, stack)| (&findings[index], findings[index].stacks.get(stack))),
                );
                let limits = [
                    (rule.most_places, places(&new), "places"),
                    (rule.most_calls, calls(&new, rule.depth()), "calls"),
                ];
                match limits.into_iter().find(|&(most, found, _)| most.is_some_and(|most| found > most)) {
                    _ if matching.is_empty() => report.unused_suppressions.push(rule.origin.clone()),
                    Some((_, found, noun)) => {
                        report
                            .exceeded_suppressions
                            .push(format!("Not applied, as it now matches {found} {noun}: {}", rule.origin));
                    }
                    None => accepted.extend(matching),
                }
            }
        }
        for (index, finding) in findings.into_iter().enumerate() {
            let [suppressed, left] = [true, false]
                .map(|wanted| finding.with_stacks(|stack| accepted.contains(&(index, stack)) == wanted));
            report.suppressed.extend(suppressed);
            report.findings.extend(left);
        }
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

/// Source lines stand for places where they are known, because unrolling and inlining multiply instructions.
fn place_of(location: &Location, frame: &Frame) -> String {
    frame.position().unwrap_or_else(|| location.address())
}

fn places(accepted: &[Acceptance]) -> usize {
    let places = accepted
        .iter()
        .map(|(finding, _)| (finding.kind, place_of(&finding.location, &finding.location.source)));
    places.collect::<HashSet<_>>().len()
}

/// How many different chains of places the innermost `depth` callers have called from.
fn calls(accepted: &[Acceptance], depth: usize) -> usize {
    let chain = |&(finding, stack): &Acceptance| -> Vec<String> {
        let callers = stack.into_iter().flat_map(|stack| finding.callers(stack)).take(depth.max(1));
        callers.map(|(location, frame)| place_of(location, frame)).collect()
    };
    accepted.iter().map(chain).collect::<HashSet<_>>().len()
}

#[test]
fn mutated_files_are_read_or_fail_in_one_line() {
    use rand::{Rng, SeedableRng};
    let clean = b"# known\nbranch,address function:'a b*' max:3\r\nall file:[a-c]/?.c part:parsing # why\n{\nn\nMemcheck:Cond\nfun:f\n}";
    let mut random = rand::rngs::SmallRng::seed_from_u64(1);
    let refusals = (0..3000).filter_map(|_| {
        let mut bytes = clean.to_vec();
        for _ in 0..random.random_range(1..4) {
            let [at, other] = [(); 2].map(|()| random.random_range(0..clean.len()));
            bytes[at] = if random.random() { random.random() } else { clean[other] };
        }
        Suppressions::default().add_bytes(&bytes, Path::new("rules")).err()
    });
    let refused = refusals.inspect(|error| assert!(!error.to_string().contains(char::is_control))).count();
    assert!((300..2900).contains(&refused), "{refused} refused");
}

//! Suppression files: reading them, applying them, and writing today's findings as one.
//!
//! Rules hold names and never addresses, so that they survive a rebuild.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tacit_profile::Kind;

use crate::model::{Finding, Part, Report};
use crate::{Error, Pattern};

/// The first line of a baseline.
pub const BASELINE_HEADER: &str = "# tacit baseline, version 1";
const MAX_FILE_BYTES: u64 = 16 << 20;

/// Rules for the findings that the user accepts.
#[derive(Default)]
pub struct Suppressions(Vec<Rule>);

struct Rule {
    /// `FILE:LINE: TEXT`.
    origin: String,
    kinds: Vec<Kind>,
    conditions: Vec<Condition>,
    /// The rule applies only while it matches no more places than this.
    most_places: Option<usize>,
}

enum Condition {
    Function(Pattern),
    Under(Pattern),
    File(Pattern),
    Module(Pattern),
    Part(Part),
}

/// Reads a list such as `branch,address`, or `all`.
pub fn parse_kinds(list: &str) -> Option<Vec<Kind>> {
    let mut kinds = Vec::new();
    for name in list.to_lowercase().split(',').map(str::trim) {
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
        let text = decode(bytes).replace("\r\n", "\n").replace('\u{a0}', " ").replace('\u{feff}', "");
        for (line, number) in text.split(['\n', '\r']).map(str::trim).zip(1..) {
            // No message quotes a bad line, because the file could be a key that was given by mistake.
            let rule = Rule::parse(line, format!("{}:{number}: {line}", path.display()))
                .map_err(|problem| Error::Rule { path: path.to_owned(), line: number, problem })?;
            self.0.extend(rule);
        }
        Ok(())
    }

    pub(crate) fn apply(&self, report: &mut Report) {
        let findings = std::mem::take(&mut report.findings);
        let mut is_suppressed = vec![false; findings.len()];
        // What a rule without a limit covers does not count against a limit, as when the baseline was written.
        let (unlimited, limited): (Vec<_>, Vec<_>) = self.0.iter().partition(|it| it.most_places.is_none());
        for rules in [unlimited, limited] {
            let was_suppressed = is_suppressed.clone();
            for rule in rules {
                let matching: Vec<usize> =
                    (0..findings.len()).filter(|&it| rule.matches(&findings[it])).collect();
                let found =
                    places(matching.iter().filter(|&&it| !was_suppressed[it]).map(|&it| &findings[it]));
                if matching.is_empty() {
                    report.unused_suppressions.push(rule.origin.clone());
                } else if rule.most_places.is_some_and(|most| found > most) {
                    let sentence = format!("Not applied, as it now matches {found} places: {}", rule.origin);
                    report.exceeded_suppressions.push(sentence);
                } else {
                    matching.into_iter().for_each(|index| is_suppressed[index] = true);
                }
            }
        }
        for (finding, is_suppressed) in findings.into_iter().zip(is_suppressed) {
            if is_suppressed { &mut report.suppressed } else { &mut report.findings }.push(finding);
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

/// UTF-8, or UTF-16 with a byte order mark, as Windows tools write it.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
}

impl Rule {
    /// `None` for a line that is blank or only a comment.
    fn parse(line: &str, origin: String) -> Result<Option<Self>, &'static str> {
        const NO_KINDS: &str =
            "does not start with kinds of finding; write a rule such as `branch,address function:NAME`";
        const NO_CONDITION: &str = "has a word that is no condition; use function:, under:, file:, module:, part: or max:, and quote spaces";
        let words = shlex::split(line).ok_or("has an unclosed quote; close it")?;
        let Some((kinds, conditions)) = words.split_first() else { return Ok(None) };
        let kinds = parse_kinds(kinds).ok_or(NO_KINDS)?;
        let mut rule = Self { origin, kinds, conditions: Vec::new(), most_places: None };
        for word in conditions {
            let (key, value) = word.split_once(':').ok_or(NO_CONDITION)?;
            let pattern = || {
                value
                    .parse()
                    .map_err(|_| "has a bad pattern; put it right after the colon, and write [ as [[]")
            };
            rule.conditions.push(match key.to_lowercase().as_str() {
                "function" => Condition::Function(pattern()?),
                "under" => Condition::Under(pattern()?),
                "file" => Condition::File(pattern()?),
                "module" => Condition::Module(pattern()?),
                "part" => {
                    let part = Part::ALL.into_iter().find(|part| part.name().eq_ignore_ascii_case(value));
                    Condition::Part(part.ok_or("names no part; use algorithm, assertion or parsing")?)
                }
                "max" => {
                    rule.most_places =
                        Some(value.parse().map_err(|_| "has a bad limit; write one as max:3")?);
                    continue;
                }
                _ => return Err(NO_CONDITION),
            });
        }
        Ok(Some(rule))
    }

    fn matches(&self, finding: &Finding) -> bool {
        let location = &finding.location;
        let holds = |condition: &Condition| match condition {
            Condition::Function(name) => name.matches_function(finding.function()),
            Condition::Under(name) => finding.is_always_under(|function| name.matches_function(function)),
            Condition::File(path) => {
                location.source.file.as_ref().is_some_and(|file| path.matches_path(file))
            }
            Condition::Module(path) => location.module_paths.iter().any(|module| path.matches_path(module)),
            Condition::Part(part) => finding.part == *part,
        };
        self.kinds.contains(&finding.kind) && self.conditions.iter().all(holds)
    }
}

/// Counts source lines where they are known, because unrolling and inlining multiply instructions.
fn places<'a>(findings: impl Iterator<Item = &'a Finding>) -> usize {
    let places = findings.map(|finding| {
        let location = &finding.location;
        (finding.kind, location.source.position().unwrap_or_else(|| location.address()))
    });
    places.collect::<HashSet<_>>().len()
}

impl Report {
    /// A suppression file that covers the findings which are not suppressed yet, and as little else as it can.
    pub fn baseline(&self) -> String {
        let quoted = |pattern: String| shlex::try_quote(&pattern).map_or(pattern.clone(), Into::into);
        let mut rules: BTreeMap<_, Vec<&Finding>> = BTreeMap::new();
        for finding in &self.findings {
            // A library's version is in its file name.
            let module = match finding.location.module.split_once(".so.") {
                Some((stem, _)) => Pattern::literal(stem) + ".so*",
                None => Pattern::literal(&finding.location.module),
            };
            rules
                .entry((finding.kind, module, Pattern::literal(finding.function())))
                .or_default()
                .push(finding);
        }
        let mut text = format!("{BASELINE_HEADER}\n# Known findings. Pass this file to --suppress.\n");
        for ((kind, module, function), findings) in rules {
            text += &format!("{} module:{} function:{}", kind.name(), quoted(module), quoted(function));
            // How many stores a function has is up to the register allocator.
            if kind != Kind::Collision {
                text += &format!(" max:{}", places(findings.into_iter()));
            }
            text.push('\n');
        }
        text
    }
}

#[test]
fn mutated_files_are_read_or_fail_in_one_line() {
    use rand::{Rng, SeedableRng};
    let clean = b"# known\nbranch,address function:'a b*' max:3\r\nall file:[a-c]/?.c part:parsing # why\n";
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

//! What a report says, apart from its format. Serialised, these types are the JSON report.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde::Serialize;
pub use tacit_elf::Frame;
use tacit_output::counted;
use tacit_profile::{Kind, Place, Quantity};

use crate::parts::is_parser;

/// What suppressions call a function that has no symbol.
pub const UNNAMED: &str = "unnamed";

/// The leaks of one profile, named, ranked and filtered.
#[derive(Serialize)]
pub struct Report {
    pub(crate) program: String,
    /// Ranked, with those of one function and part together.
    #[serde(serialize_with = "listed")]
    pub(crate) findings: Vec<Finding>,
    #[serde(serialize_with = "listed")]
    pub(crate) suppressed: Vec<Finding>,
    pub(crate) onsets: Vec<Onset>,
    /// Of the functions that a secret had to reach, those that none did.
    pub unreached_functions: Vec<String>,
    /// Each as `FILE:LINE: RULE`.
    pub unused_suppressions: Vec<String>,
    /// Sentences on the suppressions that did not apply because they matched too much.
    pub exceeded_suppressions: Vec<String>,
    /// Whether any instruction handled a secret. If none did, a clean report means nothing.
    pub saw_secret: bool,
    /// What the report does not cover.
    pub(crate) notes: Vec<String>,
    /// Those of the notes that say what ran without being checked.
    pub(crate) unchecked: Vec<String>,
    pub(crate) cpu_levels: CpuLevels,
    /// The kinds that it lists.
    pub(crate) kinds: Vec<Kind>,
}

/// The levels of features that the program was shown, and the others, each from the highest down.
#[derive(Default, Serialize)]
pub struct CpuLevels {
    pub checked: Vec<&'static str>,
    pub unchecked: Vec<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct Location {
    pub module: String,
    pub offset: u64,
    /// The innermost frame outside the compiler's and the system's headers.
    #[serde(flatten)]
    pub source: Frame,
    /// If there was inlining, every frame, innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inlined: Vec<Frame>,
    /// Where the compiled function starts.
    #[serde(skip)]
    pub function_start: Option<u64>,
    /// The module's canonical path, then those under which it was opened.
    #[serde(skip)]
    pub module_paths: Rc<[String]>,
    /// The compiled function's, as the file spells them.
    #[serde(skip)]
    pub symbols: Vec<String>,
    /// In a stack: this function left by a jump, so it has no return address there.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_tail_call: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Algorithm,
    Assertion,
    Parsing,
}

#[derive(Clone, Serialize)]
pub struct Stack {
    pub count: u64,
    /// Innermost first.
    pub calls: Rc<[Rc<Location>]>,
}

/// One line of disassembly.
#[derive(Clone, Serialize)]
pub struct Line {
    pub offset: u64,
    pub text: String,
}

#[derive(Clone, Serialize)]
pub struct Finding {
    /// In the profile.
    #[serde(skip)]
    pub place: Place,
    pub kind: Kind,
    #[serde(flatten)]
    pub location: Rc<Location>,
    pub count: u64,
    pub part: Part,
    pub secrets: BTreeSet<String>,
    pub instruction: String,
    #[serde(flatten)]
    pub advice: Advice,
    pub context: Vec<Line>,
    /// Without any constant that could be a key.
    #[serde(skip)]
    pub source_line: Option<String>,
    /// Those outside key parsing first, then one for each caller, then by count.
    #[serde(skip)]
    pub stacks: Vec<Stack>,
}

/// A finding as JSON has it.
#[derive(Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    finding: &'a Finding,
    stacks: &'a [Stack],
    count_under_other_stacks: u64,
}

fn listed<S: serde::Serializer>(findings: &[Finding], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(findings.iter().map(|finding| {
        let (stacks, count_under_other_stacks) = finding.leading_stacks(finding.stacks_to_list());
        Listed { finding, stacks, count_under_other_stacks }
    }))
}

#[derive(Clone, Copy, Serialize)]
pub struct Advice {
    /// What the instruction gives away.
    pub detail: &'static str,
    /// The change that removes the finding.
    pub remedy: &'static str,
    /// The `--defense` of `tacit harden` that answers it.
    pub defense: Option<&'static str>,
    /// The one that repairs a timing leak on today's processors.
    pub repair: Option<&'static str>,
    /// Zero for timing leaks, then higher for collisions that are harder to exploit.
    #[serde(skip)]
    pub rank: u8,
}

#[derive(Serialize)]
pub struct Onset {
    pub reached: Quantity,
    pub secret: String,
    #[serde(flatten)]
    pub location: Rc<Location>,
    pub instruction: String,
    pub calls: Rc<[Rc<Location>]>,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Algorithm, Self::Assertion, Self::Parsing];

    pub fn name(self) -> &'static str {
        ["algorithm", "assertion", "parsing"][self as usize]
    }

    pub fn title(self) -> &'static str {
        ["Algorithm", "Assertions", "Key parsing and encoding"][self as usize]
    }
}

impl Location {
    /// Innermost first.
    pub fn frames(&self) -> &[Frame] {
        if self.inlined.is_empty() { std::slice::from_ref(&self.source) } else { &self.inlined }
    }

    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.frames().iter().filter_map(|frame| frame.function.as_deref())
    }

    pub fn address(&self) -> String {
        format!("{}+{:#x}", self.module, self.offset)
    }
}

impl Stack {
    pub fn passes_through(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.calls.iter().flat_map(|call| call.functions()).any(is_wanted)
    }
}

impl Finding {
    pub fn is_timing(&self) -> bool {
        self.kind != Kind::Collision
    }

    pub fn function(&self) -> &str {
        self.location.source.function.as_deref().unwrap_or(UNNAMED)
    }

    /// All the stacks of all the stores would make a report of many megabytes.
    pub fn stacks_to_list(&self) -> usize {
        if self.is_timing() && self.part != Part::Parsing { 32 } else { 3 }
    }

    /// At most so many stacks, and how often it leaked under the others.
    pub fn leading_stacks(&self, most: usize) -> (&[Stack], u64) {
        let leading = &self.stacks[..most.min(self.stacks.len())];
        (leading, leading.iter().fold(self.count, |rest, stack| rest.saturating_sub(stack.count)))
    }

    pub fn count_without_stack(&self) -> u64 {
        self.leading_stacks(usize::MAX).1
    }

    /// Whether it also happened under calls that were not recorded.
    pub(crate) fn has_unknown_stack(&self) -> bool {
        self.count_without_stack() > 0 || self.stacks.is_empty()
    }

    /// The finding as it is under some of its stacks, if it ran under any. Those go by their positions, and the one
    /// after the last stands for the executions without a stack.
    pub fn with_stacks(&self, is_kept: impl Fn(usize) -> bool) -> Option<Self> {
        let stacks =
            Vec::from_iter(self.stacks.iter().enumerate().filter(|it| is_kept(it.0)).map(|it| it.1.clone()));
        let has_rest = self.has_unknown_stack() && is_kept(self.stacks.len());
        let rest = if has_rest { self.count_without_stack() } else { 0 };
        let count = stacks.iter().fold(rest, |sum, stack| sum.saturating_add(stack.count));
        (has_rest || !stacks.is_empty()).then(|| Self { count, stacks, ..self.clone() })
    }

    /// Every frame under one of its stacks, from its own innermost on.
    pub fn frames<'a>(&'a self, stack: &'a Stack) -> impl Iterator<Item = (&'a Location, &'a Frame)> {
        let locations = [&self.location].into_iter().chain(stack.calls.iter());
        locations.flat_map(|location| location.frames().iter().map(move |frame| (&**location, frame)))
    }

    /// Of those, the ones beyond its function that have names.
    pub fn callers<'a>(&'a self, stack: &'a Stack) -> impl Iterator<Item = (&'a Location, &'a Frame)> {
        let own = self.location.frames().iter().position(|frame| *frame == self.location.source);
        self.frames(stack).skip(own.unwrap_or(0) + 1).filter(|(_, frame)| frame.function.is_some())
    }

    /// Equal for the findings that are shown together.
    pub fn group(&self) -> (Part, &str, Result<&str, Option<u64>>) {
        let location = &self.location;
        (
            self.part,
            &location.module_paths[0],
            location.source.function.as_deref().ok_or(location.function_start),
        )
    }

    /// Whether every execution was in or under a function that `is_wanted`, as far as the stacks show.
    pub fn is_always_under(&self, is_wanted: impl Fn(&str) -> bool) -> bool {
        let under = self.stacks.iter().take_while(|stack| stack.passes_through(&is_wanted));
        self.location.functions().any(&is_wanted)
            || under.fold(0, |sum: u64, stack| sum.saturating_add(stack.count)) >= self.count
    }

    /// The function's name, or else where it starts and the nearest caller that has one.
    pub fn heading(&self) -> String {
        self.location.source.function.clone().unwrap_or_else(|| {
            let start = self.location.function_start;
            let name = start.map_or("unnamed code".into(), |start| format!("function at {start:#x}"));
            let calls = self.stacks.iter().take(1).flat_map(|stack| stack.calls.iter());
            let mut callers = calls.filter_map(|call| call.source.function.as_deref());
            // A decoder that derives the public key is a misleading landmark for the algorithm.
            let is_telling = |caller: &&str| {
                !caller.starts_with("__libc_start") && (self.part == Part::Parsing || !is_parser(caller))
            };
            match callers.next().filter(is_telling) {
                Some(caller) => format!("{name}, under {caller}"),
                None => name,
            }
        })
    }
}

impl Onset {
    pub fn sentence(&self) -> String {
        let reached = match self.reached {
            Quantity::Length => "a length",
            Quantity::Pointer => "a pointer",
        };
        format!("Taint from {} first reached {reached}", self.secret)
    }
}

impl Report {
    /// How many findings of these kinds no suppression covers.
    pub fn count(&self, kinds: &[Kind]) -> usize {
        self.findings.iter().filter(|finding| kinds.contains(&finding.kind)).count()
    }

    /// The findings that suppressions cover under every one of their stacks.
    pub fn wholly_suppressed(&self) -> BTreeSet<(Place, Kind)> {
        let places =
            |findings: &[Finding]| BTreeSet::from_iter(findings.iter().map(|it| (it.place, it.kind)));
        &places(&self.suppressed) - &places(&self.findings)
    }

    /// Leaves out the findings of all other kinds.
    pub fn keep_only(&mut self, kinds: &[Kind]) {
        self.kinds.retain(|kind| kinds.contains(kind));
        let before = self.findings.len();
        for findings in [&mut self.findings, &mut self.suppressed] {
            findings.retain(|finding| kinds.contains(&finding.kind));
        }
        if let left_out @ 1.. = before - self.findings.len() {
            self.notes.push(format!("Left out by --kinds: {}.", counted(left_out as u64, "finding")));
        }
    }

    /// Sentences on what ran without being checked, such as a program that was started and not followed.
    pub fn unchecked(&self) -> &[String] {
        &self.unchecked
    }

    /// "2 timing leaks and 970 collisions".
    pub(crate) fn headline(&self) -> String {
        let timing = self.findings.iter().filter(|finding| finding.is_timing()).count();
        let counts = [
            self.kinds
                .iter()
                .any(|&kind| kind != Kind::Collision)
                .then(|| counted(timing as u64, "timing leak")),
            self.kinds
                .contains(&Kind::Collision)
                .then(|| counted((self.findings.len() - timing) as u64, "collision")),
        ];
        let suppressed =
            (!self.suppressed.is_empty()).then(|| format!(", and {} suppressed", self.suppressed.len()));
        Vec::from_iter(counts.into_iter().flatten()).join(" and ") + &suppressed.unwrap_or_default()
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = &[Finding]> {
        self.findings.chunk_by(|one, next| one.group() == next.group())
    }

    /// The number of findings of each kind.
    pub(crate) fn totals(&self, part: Part) -> [usize; 4] {
        Kind::ALL.map(|kind| self.findings.iter().filter(|it| (it.part, it.kind) == (part, kind)).count())
    }

    /// What the user must know even when there is no finding.
    pub fn warnings(&self) -> Vec<String> {
        let no_secret = "No instruction handled a secret, so nothing was checked. Name one to `tacit analyze`, or mark one in the source.";
        let mut warnings = Vec::from_iter((!self.saw_secret).then(|| no_secret.to_owned()));
        warnings.extend(self.unreached_functions.iter().map(|name| format!("No secret reached {name}.")));
        warnings.extend(self.exceeded_suppressions.iter().cloned());
        warnings.extend(self.unused_suppressions.iter().map(|rule| format!("Unused suppression: {rule}")));
        warnings
    }
}

pub fn executions<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> u64 {
    findings.into_iter().fold(0, |sum, finding| sum.saturating_add(finding.count))
}

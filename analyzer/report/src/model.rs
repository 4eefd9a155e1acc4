//! What a report says, apart from its format. Serialised, these types are the JSON report.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde::Serialize;
pub use tacit_elf::Frame;
use tacit_profile::{Kind, Quantity};

use crate::parts::is_parser;

/// What suppressions call a function that has no symbol.
pub const UNNAMED: &str = "unnamed";

/// The leaks of one profile, named, ranked and filtered.
#[derive(Serialize)]
pub struct Report {
    pub(crate) program: String,
    /// Ranked, with those of one function and part together.
    pub(crate) findings: Vec<Finding>,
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

#[derive(Serialize)]
pub struct Finding {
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
    /// Those outside key parsing first, then by count.
    #[serde(serialize_with = "leading")]
    pub stacks: Vec<Stack>,
}

/// All the stacks of all the stores would make a report of many megabytes.
pub const SHOWN_STACKS: usize = 3;

fn leading<S: serde::Serializer>(stacks: &[Stack], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(stacks.iter().take(SHOWN_STACKS))
}

#[derive(Clone, Copy, Serialize)]
pub struct Advice {
    /// What the instruction gives away.
    pub detail: &'static str,
    /// The change that removes the finding.
    pub remedy: &'static str,
    /// The `--defense` of `tacit harden` that answers it.
    pub defense: Option<&'static str>,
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

    pub(crate) fn groups(&self) -> impl Iterator<Item = &[Finding]> {
        self.findings.chunk_by(|one, next| one.group() == next.group())
    }

    /// The number of findings of each kind.
    pub(crate) fn totals(&self, part: Part) -> [usize; 4] {
        Kind::ALL.map(|kind| self.findings.iter().filter(|it| (it.part, it.kind) == (part, kind)).count())
    }

    /// What the user must know even when there is no finding.
    pub fn warnings(&self) -> Vec<String> {
        let no_secret =
            "No instruction handled a secret, so nothing was checked. Name one to `tacit analyze`.";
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

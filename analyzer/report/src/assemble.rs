//! Builds a report from a profile and the files that it lists.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

use tacit_platform::cpuid::Level;
use tacit_profile::{Coverage, Kind, Module, Place, Profile, Record, StackId};

use crate::advice::advise;
use crate::binary::Binary;
use crate::model::{CpuLevels, Finding, Location, Onset, Part, Report, Stack, executions};
use crate::parts::{is_assertion, is_parser};
use crate::reach::was_reached;
use crate::source::Sources;
use crate::{Error, Pattern, Suppressions};
use tacit_output::counted;

/// What a report leaves out, and what it insists on.
#[derive(Default)]
pub struct Options {
    /// Findings that the user accepts.
    pub suppressions: Suppressions,
    /// Functions that a secret must have reached.
    pub required: Vec<Pattern>,
    /// Functions to count as key parsing, besides those whose names say so.
    pub parsers: Vec<Pattern>,
    /// Where to look for separate debug files, besides the usual places.
    pub debug_folders: Vec<PathBuf>,
}

struct Assembler<'a> {
    profile: &'a Profile,
    options: &'a Options,
    binaries: &'a [Binary],
    locations: HashMap<Place, Rc<Location>>,
    stacks: HashMap<StackId, Rc<[Rc<Location>]>>,
    /// For a call and the place that its frame had reached, the function in between.
    tail_calls: HashMap<(Place, Place), Option<Rc<Location>>>,
    sources: Sources,
}

impl Report {
    /// Reads the profile's modules, which must be unchanged, to name and rank its findings.
    pub fn new(profile: &Profile, options: &Options) -> Result<Self, Error> {
        Self::covering(profile, &Coverage::default(), options)
    }

    /// As `new`, and says what the record's runs have covered.
    pub fn of_record(record: &Record, options: &Options) -> Result<Self, Error> {
        Self::covering(&record.profile, &record.coverage, options)
    }

    fn covering(profile: &Profile, coverage: &Coverage, options: &Options) -> Result<Self, Error> {
        let modules = &profile.modules;
        let has_findings =
            modules.iter().any(|it| !it.findings.is_empty() || !it.reached_by_secret.is_empty());
        let has_sites =
            |it: &Module| it.secret_stores.len() + it.secret_branches.len() + it.secret_addresses.len() > 0;
        if !has_findings && coverage.cpu_levels.is_empty() && modules.iter().any(has_sites) {
            return Err(Error::NoFindings);
        }
        let saw_secret = has_findings || modules.iter().any(|module| !module.secret_loads.is_empty());
        profile.check_modules_unchanged()?;
        let binaries = modules.iter().map(|module| Binary::open(module, &options.debug_folders));
        let binaries = &binaries.collect::<Result<Vec<_>, _>>()?;
        let mut assembler = Assembler {
            profile,
            options,
            binaries,
            locations: HashMap::new(),
            stacks: HashMap::new(),
            tail_calls: HashMap::new(),
            sources: Sources::default(),
        };

        let mut findings = Vec::new();
        for (index, module) in modules.iter().enumerate() {
            findings.extend(module.findings.iter().map(|finding| assembler.finding(index, finding)));
        }
        let mut unreached_functions = Vec::new();
        for function in &options.required {
            if !was_reached(function, modules, binaries)? {
                unreached_functions.push(function.as_str().to_owned());
            }
        }
        let names = Level::ALL.into_iter().rev().map(Level::name);
        let (checked, unchecked) = names.partition(|name| coverage.cpu_levels.contains(*name));
        let cpu_levels = CpuLevels { checked, unchecked };
        let mut report = Report {
            program: profile.program.display().to_string(),
            notes: notes(profile, coverage, &cpu_levels, &findings),
            unchecked: profile.gaps(),
            cpu_levels,
            kinds: Kind::ALL.to_vec(),
            findings,
            suppressed: Vec::new(),
            onsets: profile.onsets.iter().map(|onset| assembler.onset(onset)).collect(),
            unreached_functions,
            unused_suppressions: Vec::new(),
            exceeded_suppressions: Vec::new(),
            saw_secret,
        };
        options.suppressions.apply(&mut report);
        report.findings = ranked(std::mem::take(&mut report.findings));
        Ok(report)
    }
}

impl Assembler<'_> {
    fn location(&mut self, place: Place) -> Rc<Location> {
        self.locations.entry(place).or_insert_with(|| Rc::new(self.binaries[place.0].locate(place.1))).clone()
    }

    fn calls(&mut self, stack: StackId) -> Rc<[Rc<Location>]> {
        if !self.stacks.contains_key(&stack) {
            let mut calls: Vec<_> = self.profile.stacks[stack].iter().map(|&it| self.location(it)).collect();
            // What calls `main` is the same in every program.
            if let Some(main) = calls.iter().rposition(|call| call.functions().last() == Some("main")) {
                calls.truncate(main + 1);
            }
            self.stacks.insert(stack, calls.into());
        }
        self.stacks[&stack].clone()
    }

    /// As `calls`, with the functions that went on to the next by a jump.
    fn calls_and_jumps(&mut self, mut inner: Place, stack: StackId) -> Rc<[Rc<Location>]> {
        let mut all = Vec::new();
        for (call, &place) in self.calls(stack).iter().zip(&self.profile.stacks[stack]) {
            let reached = self.location(inner);
            let between = || self.binaries[place.0].tail_call(place.1, &reached).map(Rc::new);
            all.extend(self.tail_calls.entry((place, inner)).or_insert_with(between).clone());
            all.push(call.clone());
            inner = place;
        }
        all.into()
    }

    fn finding(&mut self, module: usize, recorded: &tacit_profile::Finding) -> Finding {
        let (binary, executed) = (&self.binaries[module], &self.profile.modules[module]);
        let instruction = binary.instruction_at(recorded.address);
        let preceding = binary.preceding(recorded.address, executed);
        let place = Place(module, recorded.address);
        let location = self.location(place);
        let is_in_main = location.functions().last() == Some("main");
        let stacks = recorded.stacks.iter().map(|(&stack, &count)| {
            let calls = match recorded.kind {
                _ if is_in_main => Rc::default(),
                Kind::Collision => self.calls(stack),
                _ => self.calls_and_jumps(place, stack),
            };
            Stack { count, calls }
        });
        let stacks = stacks.collect();
        let line = self.sources.line(&location.source);
        let mut finding = Finding {
            place,
            kind: recorded.kind,
            stacks,
            location,
            count: recorded.count,
            part: Part::Algorithm,
            secrets: recorded.secrets.clone(),
            instruction: binary.show(&instruction),
            advice: advise(
                recorded,
                &instruction,
                &preceding,
                line.as_ref().is_some_and(|line| line.is_selection),
            ),
            source_line: line.map(|line| line.text),
            context: binary.context(recorded.address, &preceding),
        };
        let named = &self.options.parsers;
        let parses = |name: &str| is_parser(name) || named.iter().any(|it| it.matches_function(name));
        finding.stacks.sort_by_cached_key(|stack| (stack.passes_through(parses), Reverse(stack.count)));
        let mut callers = HashSet::new();
        let is_repeated = |stack: &Stack| !callers.insert(stack.calls.first().map(|call| call.address()));
        let mut keyed =
            Vec::from_iter(finding.stacks.iter().map(is_repeated).zip(finding.stacks.iter().cloned()));
        keyed.sort_by_cached_key(|(is_repeated, stack)| (stack.passes_through(parses), *is_repeated));
        finding.stacks = keyed.into_iter().map(|(_, stack)| stack).collect();
        if finding.is_always_under(parses) {
            finding.part = Part::Parsing;
        } else if finding.kind == Kind::Branch && is_assertion(&instruction, binary, executed) {
            finding.part = Part::Assertion;
        }
        Finding { advice: finding.advice.within(finding.part), ..finding }
    }

    fn onset(&mut self, onset: &tacit_profile::Onset) -> Onset {
        let binary = &self.binaries[onset.place.0];
        Onset {
            reached: onset.reached,
            secret: onset.secret.clone(),
            location: self.location(onset.place),
            instruction: binary.show(&binary.instruction_at(onset.place.1)),
            calls: self.calls(onset.stack),
        }
    }
}

/// Orders functions by part, then by their worst findings and how often those ran.
fn ranked(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by(|one, other| one.group().cmp(&other.group()));
    let mut groups: Vec<Vec<Finding>> = Vec::new();
    for finding in findings {
        match groups.last_mut() {
            Some(group) if group[0].group() == finding.group() => group.push(finding),
            _ => groups.push(vec![finding]),
        }
    }
    for group in &mut groups {
        group.sort_by_key(|it| (it.advice.rank, Reverse(it.count), it.kind, it.location.offset));
    }
    groups.sort_by_cached_key(|group| {
        let worst = group[0].advice.rank;
        let executions = executions(group.iter().filter(|it| it.advice.rank == worst));
        (group[0].part, worst, Reverse(executions))
    });
    groups.into_iter().flatten().collect()
}

fn notes(profile: &Profile, coverage: &Coverage, levels: &CpuLevels, findings: &[Finding]) -> Vec<String> {
    let mut notes = vec![
        "Only code that ran was checked. A collision is a write that can repeat a block; `tacit diff` shows \
         which do."
            .to_owned(),
    ];
    notes.push(match [&levels.checked, &levels.unchecked].map(|names| names.join(", ")) {
        [checked, _] if checked.is_empty() => "The profile does not say which processor features the program was shown.".into(),
        [checked, unchecked] if unchecked.is_empty() => format!("Checked at every level of processor features: {checked}."),
        [checked, unchecked] => format!(
            "Checked with the processor features of {checked}. Not checked: {unchecked}. `tacit analyze --all-cpu-levels` adds the lower ones."
        ),
    });
    if coverage.shortened_stacks > 0 {
        notes.push(format!(
            "Cut short: {} of timing leaks, which were very deep or very many. They have only their innermost calls.",
            counted(coverage.shortened_stacks, "call stack")
        ));
    }
    let stores: usize = profile.modules.iter().map(|module| module.secret_stores.len()).sum();
    let unlisted = stores.saturating_sub(findings.iter().filter(|it| !it.is_timing()).count());
    if unlisted > 0 {
        notes.push(format!(
            "Not listed: {} of data that depends on a secret only through a pointer, or in no bit. `tacit harden` masks those too.",
            counted(unlisted as u64, "store")
        ));
    }
    let without_lines = findings.iter().filter(|it| it.location.source.file.is_none());
    let modules: BTreeSet<&str> = without_lines.map(|it| it.location.module.as_str()).collect();
    if !modules.is_empty() {
        notes.push(format!(
            "No source lines for {}. Build with -g, install the debug package, or pass --debug-dir.",
            Vec::from_iter(modules).join(", ")
        ));
    }
    notes.extend(profile.gaps());
    notes
}

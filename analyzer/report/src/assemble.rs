//! Builds a report from a profile and the files that it lists.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::rc::Rc;

use tacit_profile::{Kind, Module, Place, Profile, StackId};

use crate::advice::advise;
use crate::binary::Binary;
use crate::model::{Finding, Location, Onset, Part, Report, Stack, executions};
use crate::parts::{is_assertion, is_parser};
use crate::reach::was_reached;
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
}

impl Report {
    /// Reads the profile's modules, which must be unchanged, to name and rank its findings.
    pub fn new(profile: &Profile, options: &Options) -> Result<Self, Error> {
        let modules = &profile.modules;
        let has_findings =
            modules.iter().any(|it| !it.findings.is_empty() || !it.reached_by_secret.is_empty());
        let has_sites =
            |it: &Module| it.secret_stores.len() + it.secret_branches.len() + it.secret_addresses.len() > 0;
        if !has_findings && modules.iter().any(has_sites) {
            return Err(Error::NoFindings);
        }
        let saw_secret = has_findings || modules.iter().any(|module| !module.secret_loads.is_empty());
        profile.check_modules_unchanged()?;
        let binaries = modules.iter().map(|module| Binary::open(module, &options.debug_folders));
        let binaries = &binaries.collect::<Result<Vec<_>, _>>()?;
        let mut assembler =
            Assembler { profile, options, binaries, locations: HashMap::new(), stacks: HashMap::new() };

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
        let mut report = Report {
            program: profile.program.display().to_string(),
            notes: notes(profile, &findings),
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

    fn finding(&mut self, module: usize, recorded: &tacit_profile::Finding) -> Finding {
        let (binary, executed) = (&self.binaries[module], &self.profile.modules[module]);
        let instruction = binary.instruction_at(recorded.address);
        let preceding = binary.preceding(recorded.address, executed);
        let location = self.location(Place(module, recorded.address));
        let is_in_main = location.functions().last() == Some("main");
        let stacks = recorded.stacks.iter().map(|(&stack, &count)| {
            let calls = Some(self.calls(stack)).filter(|_| !is_in_main).unwrap_or_default();
            Stack { count, calls }
        });
        let mut finding = Finding {
            kind: recorded.kind,
            stacks: stacks.collect(),
            location,
            count: recorded.count,
            part: Part::Algorithm,
            secrets: recorded.secrets.clone(),
            instruction: binary.show(&instruction),
            advice: advise(recorded, &instruction, &preceding),
            context: binary.context(recorded.address, &preceding),
        };
        let named = &self.options.parsers;
        let parses = |name: &str| is_parser(name) || named.iter().any(|it| it.matches_function(name));
        finding.stacks.sort_by_cached_key(|stack| (stack.passes_through(parses), Reverse(stack.count)));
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

fn notes(profile: &Profile, findings: &[Finding]) -> Vec<String> {
    let mut notes = vec![
        "Only code that ran was checked. A collision is a write that can repeat a block; `tacit diff` shows \
         which do."
            .to_owned(),
    ];
    let stores: usize = profile.modules.iter().map(|module| module.secret_stores.len()).sum();
    let unlisted = stores.saturating_sub(findings.iter().filter(|it| !it.is_timing()).count());
    if unlisted > 0 {
        notes.push(format!(
            "Not listed: {} whose secret came through an address in writable memory. `tacit harden` masks those too.",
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

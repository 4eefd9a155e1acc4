//! The report for a terminal: totals first, then the worst functions, then a line for each of the rest.

use std::rc::Rc;

use super::{kind_counts, other_stacks, stack_lines};
use crate::model::{Finding, Location, Part, Report, executions};
use tacit_output::{counted, printable};

/// How much of each list is shown.
struct Limits {
    functions: usize,
    sites: usize,
    stacks: usize,
    frames: usize,
}

struct Page {
    lines: Vec<String>,
    limits: Limits,
    is_complete: bool,
}

pub fn render(report: &Report, is_complete: bool) -> String {
    let limits = if is_complete {
        Limits { functions: usize::MAX, sites: usize::MAX, stacks: usize::MAX, frames: usize::MAX }
    } else {
        Limits { functions: 8, sites: 4, stacks: 1, frames: 5 }
    };
    let mut page = Page { lines: Vec::new(), limits, is_complete };
    page.summary(report);
    let select = |is_wanted: &dyn Fn(&Finding) -> bool| -> Vec<Vec<&Finding>> {
        let groups = report.groups().map(|group| group.iter().filter(|it| is_wanted(it)).collect::<Vec<_>>());
        groups.filter(|group| !group.is_empty()).collect()
    };
    let timing = select(&|it| it.part == Part::Algorithm && it.is_timing());
    page.section("Timing leaks in the algorithm", &timing, true);
    let mut collisions = select(&|it| it.part == Part::Algorithm && !it.is_timing());
    collisions.sort_by_key(|group| group[0].advice.rank);
    page.section("Collisions in the algorithm", &collisions, is_complete);
    for part in [Part::Assertion, Part::Parsing] {
        page.section(part.title(), &select(&|it| it.part == part), is_complete);
    }
    for onset in &report.onsets {
        page.lines.extend([String::new(), format!("{}: {}", onset.sentence(), onset.instruction)]);
        page.stack(&onset.location, &onset.calls);
    }
    page.lines.push(String::new());
    page.lines.extend(report.notes.iter().cloned());
    page.lines.iter().map(|line| printable(line.trim_end()) + "\n").collect()
}

impl Page {
    fn summary(&mut self, report: &Report) {
        self.lines.push(format!("{}: {}", report.program, report.headline()));
        if !report.findings.is_empty() {
            self.lines.extend([String::new(), format!("{:26}  branch  address  latency  collision", "")]);
        }
        for part in Part::ALL {
            if let totals @ [branch, address, latency, collision] = report.totals(part)
                && totals != [0; 4]
            {
                self.lines
                    .push(format!("  {:24}{branch:8}{address:9}{latency:9}{collision:11}", part.title()));
            }
        }
        let warnings = report.warnings();
        self.lines.extend(warnings.first().map(|_| String::new()));
        self.lines.extend(warnings);
    }

    fn section(&mut self, title: &str, groups: &[Vec<&Finding>], in_detail: bool) {
        let Some(first) = groups.first() else { return };
        self.lines
            .extend([String::new(), format!("== {title}: {} ==", counted(groups.len() as u64, "function"))]);
        if !in_detail {
            self.lines.push(format!("   fix: {}", first[0].advice.answer()));
        }
        for group in groups.iter().take(self.limits.functions) {
            self.lines.extend(in_detail.then(String::new));
            self.lines.push(format!(
                "{}{} in {}: {}, {}",
                if in_detail { "" } else { "   " },
                group[0].heading(),
                group[0].location.module,
                kind_counts(group.iter().copied()),
                counted(executions(group.iter().copied()), "time")
            ));
            if in_detail {
                self.sites(group);
            } else {
                self.lines.push(format!("      {}: {}", place(group[0]), group[0].advice.detail));
            }
        }
        self.more(groups.len(), self.limits.functions, "function");
    }

    fn sites(&mut self, group: &[&Finding]) {
        let mut explained = Vec::new();
        for finding in group.iter().take(self.limits.sites) {
            let (kind, times) = (finding.kind.name(), counted(finding.count, "time"));
            self.lines.push(format!("   {kind} at {}, {times}: {}", place(finding), finding.instruction));
            if self.is_complete || !explained.contains(&finding.kind) {
                explained.push(finding.kind);
                self.explain(finding);
            }
        }
        self.more(group.len(), self.limits.sites, "site");
    }

    fn explain(&mut self, finding: &Finding) {
        let secrets = Vec::from_iter(finding.secrets.iter().map(String::as_str)).join(", ");
        self.lines.push(format!("      leak: {}", finding.advice.detail));
        self.lines.push(format!("      from: {secrets}"));
        self.lines.push(format!("      fix:  {}", finding.advice.answer()));
        for line in &finding.context {
            let mark = if line.offset == finding.location.offset { '>' } else { ' ' };
            self.lines.push(format!("      {mark} {:6x}  {}", line.offset, line.text));
        }
        let most = if finding.is_timing() { usize::MAX } else { finding.stacks_to_list() };
        let (stacks, others) = finding.leading_stacks(most.min(self.limits.stacks));
        stacks.iter().for_each(|stack| self.stack(&finding.location, &stack.calls));
        let hint = if self.is_complete { "" } else { " (--all)" };
        self.lines.extend(other_stacks(others).map(|others| format!("      and {others}{hint}")));
    }

    fn stack(&mut self, location: &Location, calls: &[Rc<Location>]) {
        // A bare address says little, so a short stack keeps the callers that have names.
        let calls = calls.iter().filter(|call| self.is_complete || call.source.function.is_some());
        let frames = stack_lines(location, &Vec::from_iter(calls.cloned()));
        for (depth, frame) in frames.iter().take(self.limits.frames).enumerate() {
            self.lines.push(format!("      {} {frame}", if depth == 0 { "in" } else { "by" }));
        }
        if frames.len() > self.limits.frames {
            self.lines.push(format!(
                "      by {} (--all)",
                counted((frames.len() - self.limits.frames) as u64, "more caller")
            ));
        }
    }

    fn more(&mut self, total: usize, limit: usize, noun: &str) {
        if total > limit {
            self.lines
                .push(format!("   and {} (--all)", counted((total - limit) as u64, &format!("more {noun}"))));
        }
    }
}

/// The stack has the file's whole path.
fn place(finding: &Finding) -> String {
    let location = &finding.location;
    match location.source.position() {
        Some(position) => {
            format!("{} (+{:#x})", position.rsplit('/').next().unwrap_or_default(), location.offset)
        }
        None => format!("+{:#x}", location.offset),
    }
}

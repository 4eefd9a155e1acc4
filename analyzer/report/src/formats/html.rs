//! The report as one page that needs no other file. The template escapes every value.

use std::collections::BTreeMap;

use minijinja::{Value, context};
use tacit_profile::Kind;

use super::{frame_lines, other_stacks, stack_lines};
use crate::model::{Finding, Part, Report, executions};
use tacit_output::{counted, html};

/// How many of the leading functions start unfolded.
const OPEN_FUNCTIONS: usize = 1;

pub fn render(report: &Report) -> Result<String, minijinja::Error> {
    let parts = Part::ALL.map(|part| {
        let groups = report.groups().enumerate().filter(|(_, group)| group[0].part == part);
        context! {
            name => part.name(),
            title => part.title(),
            totals => report.totals(part),
            functions => Vec::from_iter(groups.map(|(rank, group)| function(group, rank < OPEN_FUNCTIONS))),
        }
    });
    let onsets = report.onsets.iter().map(|onset| {
        let frames = stack_lines(&onset.location, &onset.calls);
        context! { sentence => onset.sentence(), instruction => onset.instruction, frames }
    });
    html::render(
        include_str!("page.html"),
        context! {
            program => report.program,
            total => report.headline(),
            kinds => Kind::ALL,
            parts,
            onsets => Vec::from_iter(onsets),
            warnings => report.warnings(),
            notes => report.notes,
        },
    )
}

fn function(group: &[Finding], is_open: bool) -> Value {
    let counts = Kind::ALL.map(|kind| (kind, group.iter().filter(|it| it.kind == kind).count()));
    let mut findings: Vec<&Finding> = group.iter().collect();
    findings.sort_by_key(|finding| (finding.location.offset, finding.kind));
    // Findings whose contexts overlap share one stretch of disassembly.
    let excerpts = findings.chunk_by(|one, next| {
        one.context.last().zip(next.context.first()).is_some_and(|(end, start)| start.offset <= end.offset)
    });
    let mut answers = BTreeMap::new();
    group
        .iter()
        .for_each(|finding| _ = answers.entry(finding.kind).or_insert_with(|| finding.advice.answer()));
    context! {
        heading => group[0].heading(),
        module => group[0].location.module,
        file => group[0].location.source.file.as_deref().unwrap_or_default(),
        counts => Vec::from_iter(counts.into_iter().filter(|(_, count)| *count > 0)),
        times => counted(executions(group), "time"),
        answers => Vec::from_iter(answers),
        excerpts => Vec::from_iter(excerpts.map(excerpt)),
        is_open,
    }
}

fn excerpt(findings: &[&Finding]) -> Vec<Value> {
    let lines = findings.iter().flat_map(|finding| &finding.context);
    let lines: BTreeMap<u64, &str> = lines.map(|line| (line.offset, line.text.as_str())).collect();
    let mut last_position = None;
    let rows = lines.into_iter().map(|(offset, text)| {
        let here = findings.iter().filter(|finding| finding.location.offset == offset);
        // A source line stands before the first of its findings.
        let source = here.clone().find_map(|it| Some((it.location.source.position()?, it.location.source.line?, it.source_line.as_ref()?)));
        let source = source.filter(|(position, ..)| last_position.replace(position.clone()).as_ref() != Some(position));
        let source = source.map(|(_, number, text)| context! { number, text });
        context! { source, offset => format!("{offset:x}"), text, findings => Vec::from_iter(here.map(|it| annotation(it))) }
    });
    rows.collect()
}

fn annotation(finding: &Finding) -> Value {
    let (shown, others) =
        finding.leading_stacks(if finding.is_timing() { finding.stacks_to_list() } else { 1 });
    let mut stacks =
        Vec::from_iter(shown.iter().map(|it| (it.count, stack_lines(&finding.location, &it.calls))));
    if stacks.is_empty() {
        stacks.push((finding.count, frame_lines(&finding.location).collect()));
    }
    let position = finding.location.source.position().unwrap_or_default();
    context! {
        kind => finding.kind,
        times => counted(finding.count, "time"),
        line => position.rsplit('/').next(),
        other_stacks => other_stacks(others).filter(|_| !shown.is_empty()),
        detail => finding.advice.detail,
        answer => finding.advice.answer(),
        secrets => finding.secrets,
        stacks => Vec::from_iter(stacks.into_iter().map(|(count, frames)| (counted(count, "time"), frames))),
    }
}

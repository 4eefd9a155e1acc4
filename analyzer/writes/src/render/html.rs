//! A comparison as one page without scripts, which draws blocks against time.

use tacit_output::html::escape;

use super::{evidence, parting_story, place_name, remarks, trace_name, verdict};
use crate::WINDOW;
use crate::diff::{Comparison, Finding, Mode, Panel, Timeline};
use crate::file::Outcome;

const STYLE: &str = include_str!("page.css");
const ROW_PIXELS: usize = 14;
/// So that a site with a few writes does not get huge cells.
const MIN_COLUMNS: usize = 64;
const OPEN_TIMELINES: usize = 4;

fn class_of(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Changed => "changed",
        Outcome::Stayed => "stayed",
        Outcome::Returned => "returned",
    }
}

/// `differences` has the columns to mark in each row.
fn drawing(panel: &Panel, differences: &[Vec<usize>], columns: usize) -> String {
    let paths = [Outcome::Changed, Outcome::Stayed, Outcome::Returned].map(|outcome| {
        let mut outline = String::new();
        for (row, cells) in panel.rows.values().enumerate() {
            let stretches = cells.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 == b.1);
            for stretch in stretches.filter(|stretch| stretch[0].1 == outcome) {
                outline +=
                    &format!("M{} {row}h{length}v.86h-{length}z", stretch[0].0, length = stretch.len());
            }
        }
        format!("<path class=\"{}\" d=\"{outline}\"/>", class_of(outcome))
    });
    let mut marks = String::new();
    for (row, columns) in differences.iter().enumerate() {
        for stretch in columns.chunk_by(|a, b| a + 1 == *b) {
            marks += &format!("M{} {row}.6h{length}v.26h-{length}z", stretch[0], length = stretch.len());
        }
    }
    let marks = (!marks.is_empty()).then(|| format!("<path class=\"differs\" d=\"{marks}\"/>"));
    let rows = panel.rows.len();
    format!(
        "<svg role=\"img\" aria-label=\"blocks against time\" viewBox=\"0 0 {columns} {rows}\" height=\"{}\" \
         preserveAspectRatio=\"none\">{}</svg>",
        rows * ROW_PIXELS,
        paths.concat() + &marks.unwrap_or_default()
    )
}

fn figure(panel: &Panel, differences: &[Vec<usize>], name: &str, columns: usize) -> String {
    let label = |&(is_mask, block): &(bool, u64)| {
        format!("<span>{} {:x}0</span>", if is_mask { "mask" } else { "data" }, block & 0xfff_ffff)
    };
    let labels: String = panel.rows.keys().map(label).collect();
    let extent = match panel.columns {
        0 => "did not run",
        _ if panel.is_cut => "its first writes",
        _ => "all its writes",
    };
    format!(
        "<figure><figcaption>{}: {extent}</figcaption><div class=\"blocks\">{labels}</div>{}</figure>\n",
        escape(name),
        drawing(panel, differences, columns)
    )
}

fn timelines(comparison: &Comparison) -> String {
    if comparison.timelines.is_empty() {
        return String::new();
    }
    let mut findings = comparison.findings_of_writes();
    let has_marks = comparison.mode == Mode::Secrets;
    let mut section = format!(
        "<h2>Blocks against time</h2><p>Each row is a 16-byte block, and time runs to the right. A write left its block \
         <b class=\"changed\"></b> changed, <b class=\"stayed\"></b> as it was, or <b class=\"returned\"></b> back at \
         one of its last {WINDOW} contents.{}</p>\n",
        if has_marks { " A <b class=\"differs\"></b> bar marks where the two runs differ." } else { "" }
    );
    for (nth, timeline @ Timeline { place, panels }) in comparison.timelines.iter().enumerate() {
        let columns = panels.iter().map(|panel| panel.columns).fold(MIN_COLUMNS, usize::max);
        let figures = [0, 1].map(|side| {
            let differences = if has_marks { timeline.differences(side) } else { Vec::new() };
            figure(&panels[side], &differences, &trace_name(&comparison.traces[side]), columns)
        });
        section += &format!(
            "<details{}><summary><code>{}</code> {}</summary>\n{}</details>\n",
            if nth < OPEN_TIMELINES { " open" } else { "" },
            escape(&place_name(place)),
            escape(&findings.next().map_or("one of the busiest masked sites".into(), evidence)),
            figures.concat()
        );
    }
    section
}

/// A table of two columns, with all its text escaped.
pub fn table(title: &str, rows: impl Iterator<Item = (String, String)>) -> String {
    let row = |(place, detail): (String, String)| {
        format!("<tr><td><code>{}</code></td><td>{}</td></tr>\n", escape(&place), escape(&detail))
    };
    let rows: String = rows.map(row).collect();
    if rows.is_empty() { rows } else { format!("<h2>{title}</h2><table>\n{rows}</table>\n") }
}

/// One page that needs no other file.
pub fn html(comparison: &Comparison) -> String {
    let findings = |title, findings: &[Finding]| {
        table(title, findings.iter().map(|it| (place_name(&it.place), evidence(it))))
    };
    let partings = comparison.partings.iter().map(|it| (place_name(&it.place), parting_story(it)));
    let sections = [
        table("Where control flow parted", partings),
        timelines(comparison),
        findings(
            if comparison.mode == Mode::Hardening { "Remaining sites" } else { "Sites" },
            &comparison.sites,
        ),
        findings("Closed sites", &comparison.closed),
    ];
    let [first, second] = comparison.traces.each_ref().map(trace_name);
    page(
        [&first, &second],
        comparison.is_clean(),
        &verdict(comparison),
        &remarks(comparison),
        &sections.concat(),
    )
}

/// The frame of every page of `tacit diff`. Only `body` is taken as HTML.
pub fn page(traces: [&str; 2], is_clean: bool, verdict: &str, remarks: &[String], body: &str) -> String {
    let [first, second] = traces.map(escape);
    let remarks: String = remarks.iter().map(|it| format!("<li>{}</li>", escape(it))).collect();
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>tacit diff: {first} against {second}</title><style>\n{STYLE}</style></head>\n\
         <body><p class=\"subject\">tacit diff: {first} against {second}</p><h1 class=\"{}\">{}</h1>\n\
         <ul>{remarks}</ul>\n{body}</body></html>\n",
        if is_clean { "clean" } else { "leaks" },
        escape(verdict),
    )
}

//! A comparison for a terminal: the verdict, then the worst of each list.

use super::{evidence, parting_story, place_name, remarks, trace_name, verdict};
use crate::diff::{Comparison, Finding, Mode};

const MAX_LINES_PER_LIST: usize = 20;

fn push_list(lines: &mut Vec<String>, title: &str, entries: Vec<(String, String)>) {
    let shown = &entries[..entries.len().min(MAX_LINES_PER_LIST)];
    let Some(width) = shown.iter().map(|(place, _)| place.chars().count().min(60)).max() else { return };
    lines.push(format!("\n{title}"));
    lines.extend(shown.iter().map(|(place, detail)| format!("  {place:width$}  {detail}")));
    if entries.len() > shown.len() {
        lines.push(format!("  and {} more, which --format json or html lists", entries.len() - shown.len()));
    }
}

/// For a terminal.
pub fn text(comparison: &Comparison) -> String {
    let [first, second] = comparison.traces.each_ref().map(trace_name);
    let mut lines = vec![format!("{first} against {second}"), verdict(comparison)];
    let entries =
        |findings: &[Finding]| findings.iter().map(|it| (place_name(&it.place), evidence(it))).collect();
    let partings = comparison.partings.iter().map(|it| (place_name(&it.place), parting_story(it))).collect();
    push_list(&mut lines, "Control flow parted at:", partings);
    let title = if comparison.mode == Mode::Hardening { "Remaining:" } else { "Sites:" };
    push_list(&mut lines, title, entries(&comparison.sites));
    push_list(&mut lines, "Closed:", entries(&comparison.closed));
    lines.push(String::new());
    lines.extend(remarks(comparison));
    lines.join("\n") + "\n"
}

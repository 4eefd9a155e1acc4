//! A comparison as text, JSON, or one HTML page.

use minijinja::context;
use tacit_output::{printable, printable_json};

use crate::comparison::{Check, Comparison, Output, Row, Sites, Verdict, View};

const HEADINGS: [&str; 7] =
    ["Defence", "Closes", "Sites left", "Output", "Native", "Simulated", "Two secrets"];
const NOT_MEASURED: &str = "-";

fn sites(sites: &Sites) -> String {
    let present = sites.iter().filter(|(_, count)| **count > 0);
    let parts: Vec<_> = present.map(|(kind, count)| format!("{count} {}", kind.name())).collect();
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

fn view_name(view: View) -> &'static str {
    match view {
        View::Writes => "writes",
        View::Core => "core",
        View::Bus => "bus",
        View::Ciphertexts => "ciphertexts",
    }
}

fn check(check: &Check) -> String {
    let view = view_name(check.view);
    match check.verdict {
        Verdict::Closed => format!("{view}: closed"),
        Verdict::NoneSeen => format!("{view}: equal before too"),
        Verdict::Hidden => format!("{view}: differ by what is left"),
        Verdict::Open => format!("{view}: STILL DIFFER"),
    }
}

fn cells(row: &Row) -> [String; 7] {
    let closes = row.closes.iter().map(|(kind, count)| match count {
        Some(count) => format!("{count} {}", kind.name()),
        None => kind.name(),
    });
    let ratio = |ratio: Option<f64>| ratio.map_or(NOT_MEASURED.into(), |ratio| format!("{ratio:.2}x"));
    let output = match row.output {
        Some(Output::Same) => "same",
        Some(Output::Changed) => "CHANGED",
        _ => "unchecked",
    };
    let unchecked = row.unchecked.iter().map(|&view| format!("{}: UNCHECKED", view_name(view)));
    let checks: Vec<_> = row.checks.iter().map(check).chain(unchecked).collect();
    [
        row.name.into(),
        closes.collect::<Vec<_>>().join(", "),
        sites(&row.left),
        output.into(),
        ratio(row.native_slowdown),
        ratio(row.simulated_slowdown),
        if checks.is_empty() { NOT_MEASURED.into() } else { checks.join("; ") },
    ]
}

fn applied(comparison: &Comparison) -> impl Iterator<Item = &Row> + Clone {
    comparison.defenses.iter().filter(|row| row.skipped.is_none())
}

/// What a reader must know first: which of the defences can be used now.
fn opening(comparison: &Comparison) -> [String; 2] {
    let describe = |name: &str, hides: &str| match comparison.defenses.iter().find(|row| row.name == name) {
        Some(Row { skipped: Some(why), .. }) => {
            format!("The defence {name} was not applied, as {}.", printable(why))
        }
        Some(Row { native_slowdown: Some(ratio), .. }) => {
            format!("The defence {name} hides {hides}; here the program takes {ratio:.2} times as long.")
        }
        _ => format!("The defence {name} hides {hides}."),
    };
    let today = [
        describe("mask", "what is written to memory"),
        describe("constant-time", "branches, addresses and divisions"),
    ];
    [
        format!("On today's processors, mask and constant-time work as they are. {}", today.join(" ")),
        "The others need a changed processor, which Tacit simulates; non-transient also has a slower form that needs a kernel module.".into(),
    ]
}

/// Everything that does not fit in the table. A remark that several rows share stands once.
fn footnotes(comparison: &Comparison) -> Vec<String> {
    let mut remarks: Vec<(String, Vec<&str>)> = Vec::new();
    for row in &comparison.defenses {
        for remark in
            row.skipped.iter().map(|why| format!("Not applied, as {why}.")).chain(row.remarks.clone())
        {
            match remarks.iter_mut().find(|(known, _)| *known == remark) {
                Some((_, names)) => names.push(row.name),
                None => remarks.push((remark, vec![row.name])),
            }
        }
    }
    let core = comparison
        .core
        .as_ref()
        .map(|core| format!("Native is wall time on this machine. Simulated is cycles on the {core} model."));
    let remarks = remarks.into_iter().map(|(remark, names)| format!("{}: {remark}", names.join("; ")));
    core.into_iter().chain(comparison.notes.clone()).chain(remarks).map(|line| printable(&line)).collect()
}

/// For a terminal.
pub fn text(comparison: &Comparison) -> String {
    let rows: Vec<_> =
        [HEADINGS.map(String::from)].into_iter().chain(applied(comparison).map(cells)).collect();
    let widths: [usize; 7] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let mut lines = Vec::from(opening(comparison));
    let leaks = format!("Leaking sites in {}: {}.", printable(&comparison.program), sites(&comparison.leaks));
    lines.extend([String::new(), leaks, String::new()]);
    for row in &rows {
        let padded: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        lines.push(padded.trim_end().into());
    }
    lines.push(String::new());
    lines.extend(footnotes(comparison));
    lines.join("\n") + "\n"
}

/// For scripts.
pub fn json(comparison: &Comparison) -> String {
    printable_json(&format!("{:#}\n", serde_json::json!(comparison)))
}

/// One page with charts, which needs no other file.
pub fn html(comparison: &Comparison) -> Result<String, minijinja::Error> {
    let mut slowdowns = Vec::new();
    for row in applied(comparison) {
        let figures = [("native", row.native_slowdown), ("simulated", row.simulated_slowdown)];
        slowdowns.extend(figures.into_iter().filter_map(|(source, ratio)| Some((row.name, source, ratio?))));
    }
    let longest = slowdowns.iter().map(|bar| bar.2).fold(1.0, f64::max);
    let slowdowns = slowdowns.into_iter().map(|(name, source, ratio)| {
        context! { name, source, label => format!("{ratio:.2}x {source}"), percent => 100.0 * ratio / longest }
    });
    let most_sites = comparison.leaks.values().copied().max().unwrap_or(0).max(1);
    let leaks = comparison.leaks.iter().map(|(kind, &count)| {
        context! { name => kind.name(), source => "sites", label => count, percent => 100.0 * count as f64 / most_sites as f64 }
    });
    tacit_output::html::render(
        include_str!("page.html"),
        context! {
            program => printable(&comparison.program),
            opening => opening(comparison),
            holds => comparison.holds(),
            headings => HEADINGS,
            rows => Vec::from_iter(applied(comparison).map(cells)),
            leaks => Vec::from_iter(leaks),
            slowdowns => Vec::from_iter(slowdowns),
            footnotes => footnotes(comparison),
        },
    )
}

//! An outcome as text, JSON, or one HTML page.

use minijinja::context;
use serde::Serialize;
use tacit_output::{counted, printable, printable_json};
use tacit_profile::Kind;

use crate::{OpenSite, Outcome, Part, Results, SecretVerdict, Site, Verdict};

/// Of each list, text shows so many.
const MOST_LISTED: usize = 10;

/// A sentence, and the sites behind it.
#[derive(Serialize)]
struct Section {
    heading: String,
    items: Vec<String>,
}

fn named(site: &Site) -> String {
    let function = site.function.as_ref().map(|function| format!(" in {function}")).unwrap_or_default();
    let source = site.source.as_ref().map(|source| format!(" ({source})")).unwrap_or_default();
    format!("{}+{:#x}{function}{source}", site.module, site.offset)
}

fn of_secret(secret: &SecretVerdict) -> Section {
    let SecretVerdict { name, writes, open, plain_copies, .. } = secret;
    let count = |part| open.iter().filter(|site| site.part == part).count();
    let in_parsing = count(Part::Parsing);
    let heading = match secret.verdict {
        Verdict::Safe if !open.is_empty() => {
            format!("SAFE: {name}. Only output that was made from it lacks fresh bits.")
        }
        Verdict::Safe => {
            format!("SAFE: {name}. Each of its {} had at least 32 fresh bits.", counted(*writes, "write"))
        }
        Verdict::Unchecked => format!("UNCHECKED: {name}. The run did not use it, or did not finish."),
        Verdict::Open => format!(
            "OPEN: {name}. It is written without fresh bits at {} in the algorithm, and {in_parsing} in key parsing.",
            counted(count(Part::Algorithm) as u64, "site")
        ),
    };
    let item = |OpenSite { site, weakness, part, writes }: &OpenSite| {
        let part = match part {
            Part::Algorithm => "",
            Part::Parsing => ", in key parsing",
            Part::Output => ", of output",
        };
        format!("{}: {} with {weakness}{part}", named(site), counted(*writes, "write"))
    };
    let copies = plain_copies.iter().map(|copy| format!("The first copy has no mask: {copy}"));
    Section { heading, items: copies.chain(open.iter().map(item)).collect() }
}

fn of_timing(outcome: &Outcome) -> Section {
    let (algorithm, parsing): (Vec<_>, Vec<_>) =
        outcome.timing.iter().partition(|leak| leak.part == Part::Algorithm);
    let heading = format!(
        "Timing leaks{}: {} in the algorithm, and {} in key parsing and output.",
        if outcome.is_constant_time { " that are left" } else { ", which masking does not hide" },
        algorithm.len(),
        parsing.len()
    );
    Section {
        heading,
        items: algorithm.iter().map(|leak| format!("{}: {}", named(&leak.site), leak.kind.name())).collect(),
    }
}

fn sections(outcome: &Outcome) -> Vec<Section> {
    let results = match outcome.results {
        Results::Same => "The output and the exit status are the original's.",
        Results::SameStatus => {
            "The exit status is the original's. The output was not compared, as the original's varies between runs."
        }
        Results::Driven => "The --drive command succeeded against the original and the hardened program.",
        Results::Different => "DIFFERENT: the output or the exit status is not the original's.",
    };
    let sentence = |heading: String| Section { heading, items: Vec::new() };
    let mut sections: Vec<_> = outcome.secrets.iter().map(of_secret).collect();
    sections.extend(outcome.unchecked.iter().map(|gap| sentence(format!("UNCHECKED: {gap}"))));
    sections.extend([sentence(results.into()), of_timing(outcome)]);
    sections.extend(outcome.notes.iter().map(|note| sentence(format!("Note: {note}"))));
    sections
}

fn headline(outcome: &Outcome, fail_on: &[Kind]) -> String {
    format!(
        "{} {} the check on this input.",
        outcome.program,
        if outcome.holds(fail_on) { "passes" } else { "FAILS" }
    )
}

/// For a terminal. `fail_on` is as for [`Outcome::holds`].
pub fn text(outcome: &Outcome, fail_on: &[Kind]) -> String {
    let mut lines = vec![headline(outcome, fail_on)];
    for Section { heading, items } in sections(outcome) {
        lines.push(heading);
        lines.extend(items.iter().take(MOST_LISTED).map(|item| format!("  {item}")));
        if items.len() > MOST_LISTED {
            lines.push(format!("  and {} more, which --format json lists", items.len() - MOST_LISTED));
        }
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// For scripts.
pub fn json(outcome: &Outcome, fail_on: &[Kind]) -> String {
    let mut fields = serde_json::json!(outcome);
    fields["passed"] = outcome.holds(fail_on).into();
    printable_json(&format!("{fields:#}\n"))
}

/// One page that needs no other file.
pub fn html(outcome: &Outcome, fail_on: &[Kind]) -> Result<String, minijinja::Error> {
    let values = context! { headline => headline(outcome, fail_on), holds => outcome.holds(fail_on), sections => sections(outcome) };
    tacit_output::html::render(include_str!("page.html"), values)
}

//! Presents a comparison as text, JSON or a page. The wording that they share is here.

mod html;
mod text;

use serde::Serialize;
use tacit_output::{counted, printable, printable_json};

pub use html::{html, page, table};
pub use text::text;

use crate::WINDOW;
use crate::diff::{Comparison, FALSE_ALARM_RATE, Finding, Mode, NamedSite, Parting, Reason, TraceSummary};

/// For scripts.
pub fn json(comparison: &Comparison) -> String {
    #[derive(Serialize)]
    struct Document<'a> {
        format: &'a str,
        version: u32,
        window: usize,
        false_alarm_rate: f64,
        #[serde(flatten)]
        comparison: &'a Comparison,
    }
    let document = Document {
        format: "tacit-diff",
        version: 1,
        window: WINDOW,
        false_alarm_rate: FALSE_ALARM_RATE,
        comparison,
    };
    printable_json(&serde_json::to_string_pretty(&document).expect("every key is a string")) + "\n"
}

fn place_name(place: &NamedSite) -> String {
    let runtime = if place.in_runtime { " (Tacit's runtime)" } else { "" };
    let function = place.function.as_ref().map(|name| format!(" in {name}")).unwrap_or_default();
    let file_name = place.file.as_ref().and_then(|file| file.rsplit('/').next());
    let line = file_name.zip(place.line).map(|(file, line)| format!(" ({file}:{line})")).unwrap_or_default();
    printable(&format!("{}+{:#x}{function}{line}{runtime}", place.module, place.offset))
}

fn trace_name(trace: &TraceSummary) -> String {
    let kind = if trace.hardened { "hardened" } else { "original" };
    printable(&format!("{} ({kind} {})", trace.path, trace.program))
}

fn verdict(comparison: &Comparison) -> String {
    let sites = comparison.sites.len() as u64;
    match comparison.mode {
        Mode::Hardening => {
            let closed = counted(comparison.closed.len() as u64, "site");
            format!("Hardening closed {closed}, and left {sites} open.")
        }
        Mode::Secrets if comparison.is_clean() => "No site's pattern depends on the secret.".into(),
        Mode::Secrets => {
            let parted = !comparison.partings.is_empty() || !comparison.unmatched_threads.is_empty();
            let control_flow = if parted { "Control flow parted." } else { "Control flow is the same." };
            let writes = comparison.findings_of_writes().count() as u64;
            let loads = match sites - writes {
                0 => String::new(),
                loads => format!(", and that of loads at {loads}"),
            };
            format!("The pattern of writes leaks at {}{loads}. {control_flow}", counted(writes, "site"))
        }
    }
}

fn evidence(finding: &Finding) -> String {
    let what = match finding.reason {
        Reason::LoadsDiffer => {
            return format!("the cache lines of {} differ", counted(finding.count, "load"));
        }
        Reason::Differs => "differ",
        Reason::MaskRepeats => "repeat under masks",
        Reason::Unmasked => "repeat without a mask",
        Reason::Closed => "repeated before",
    };
    let chance = finding.chance.map(|it| format!(" (chance < {:.0e})", it.max(1e-99))).unwrap_or_default();
    format!("{} of {} writes {what}{chance}", finding.count, finding.writes)
}

fn parting_story(parting: &Parting) -> String {
    let [first, second] =
        parting.targets.each_ref().map(|it| it.as_ref().map_or("its end".into(), place_name));
    let joined = if parting.rejoined { "" } else { ", and did not join again" };
    let times = counted(parting.count, "time");
    format!("{times}; first to {first} and to {second}{joined}")
}

/// What was compared, what chance explains, and what to do.
fn remarks(comparison: &Comparison) -> Vec<String> {
    let mut remarks = Vec::new();
    if comparison.mode == Mode::Secrets {
        remarks.push(format!(
            "Compared {} pairs of block writes, each against the block's last {WINDOW} contents; {} writes had no counterpart.",
            comparison.compared_writes, comparison.uncompared_writes
        ));
    }
    if let Some(masks) = comparison.masks {
        remarks.push(format!(
            "{} of {} masked block writes repeated; with 32 fresh bits each, chance gives at most {:.1e}.",
            masks.repeated_blocks, masks.writes, masks.expected_by_chance
        ));
    }
    if comparison.chance_differences > 0 {
        remarks.push(format!(
            "Random masks explain {} other differences (false alarm rate {FALSE_ALARM_RATE:e}).",
            comparison.chance_differences
        ));
    }
    if !comparison.unmatched_threads.is_empty() {
        remarks.push(printable(&format!(
            "Only one run has these threads: {}.",
            comparison.unmatched_threads.join(", ")
        )));
    }
    remarks.extend(comparison.notes.iter().cloned());
    let has = |reason| comparison.sites.iter().any(|finding| finding.reason == reason);
    if has(Reason::MaskRepeats) {
        remarks.push("Narrow masks repeat. Level `enhanced` widens them, unless another thread could be using the word.".into());
    }
    if has(Reason::LoadsDiffer) {
        remarks.push(
            "Masks do not hide which memory is loaded. Read every entry of such a table, and select.".into(),
        );
    }
    if comparison.masks.is_none() && has(Reason::Differs) {
        remarks.push("`tacit harden` masks these writes.".into());
    } else if has(Reason::Differs) || has(Reason::Unmasked) {
        remarks.push("Train on inputs that bring a secret to these sites, or harden with --mask-all. Masks do not hide addresses.".into());
    }
    remarks
}

//! How two files of observations differ, as text, JSON or a page.

use tacit_output::{counted, printable, printable_json};
use tacit_simcore::{Difference, DifferingSite};
use tacit_writes::render::{page, table};

const JSON_VERSION: u32 = 1;
const SITES_SHOWN: usize = 30;

fn verdict(difference: &Difference) -> Vec<String> {
    let Difference { observations, cycles, sites, .. } = difference;
    let Some(first) = &difference.first else {
        return vec![format!(
            "No difference in {} over {}.",
            counted(observations[0], "observation"),
            counted(cycles[0], "cycle")
        )];
    };
    vec![
        format!("The observations differ at {}.", counted(sites.len() as u64, "site")),
        format!(
            "The first difference is in cycle {}: {} by {}.",
            first.cycle,
            first.event,
            printable(&first.site.to_string())
        ),
        format!("The runs took {} and {} cycles.", cycles[0], cycles[1]),
    ]
}

fn columns(site: &DifferingSite) -> [String; 3] {
    let events: Vec<_> = site.events.iter().copied().collect();
    [site.count.to_string(), printable(&site.site.to_string()), events.join(", ")]
}

pub fn text(difference: &Difference) -> String {
    let mut lines = verdict(difference);
    let shown = difference.sites.iter().take(SITES_SHOWN).map(columns);
    lines.extend(shown.map(|[count, site, events]| format!("{count:>10}  {site}: {events}")));
    if difference.sites.len() > SITES_SHOWN {
        lines.push(format!("and {} more, which --format json lists", difference.sites.len() - SITES_SHOWN));
    }
    lines.join("\n") + "\n"
}

pub fn json(difference: &Difference) -> String {
    let mut fields = serde_json::json!(difference);
    fields["version"] = JSON_VERSION.into();
    printable_json(&format!("{fields:#}\n"))
}

pub fn html(difference: &Difference, names: [&str; 2]) -> String {
    let rows = difference
        .sites
        .iter()
        .map(columns)
        .map(|[count, site, events]| (site, format!("{count}: {events}")));
    let lines = verdict(difference);
    page(names, difference.first.is_none(), &lines[0], &lines[1..], &table("Sites", rows))
}

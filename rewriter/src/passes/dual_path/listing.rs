//! Lists the protected and the unprotected branches, with their source lines.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tacit_profile::{Kind, Module as Trained};

use crate::defense::Defense;
use crate::facts::procedures::Site;
use crate::folder::Summary;
use crate::passes::constant_time::{self, Repaired};
use crate::passes::locator::{Locator, NamedSite, listed};
use crate::plan::dual_path::{Choice, Evidence, Refusal};

/// Why each branch is secret, and why it is not protected, if it is not.
pub type Verdicts = BTreeMap<Site, (Evidence, Option<Refusal>)>;

pub struct Found<'a> {
    pub verdicts: &'a Verdicts,
    pub choices: &'a BTreeMap<Site, Choice>,
    /// Other branches, which may depend on what the unprotected branches and addresses leave behind.
    pub suspected: BTreeSet<Site>,
}

#[derive(Serialize)]
struct Entry {
    #[serde(flatten)]
    place: NamedSite,
    evidence: Evidence,
    /// How often training saw it depend on a secret.
    count: u64,
    /// Whether it runs under a predicate, on any processor, and not by sJMP.
    predicated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

#[derive(Serialize)]
struct Details {
    protected: Vec<Entry>,
    unprotected: Vec<Entry>,
    chosen: Vec<Chosen>,
    suspected: Vec<NamedSite>,
}

#[derive(Serialize)]
struct Chosen {
    #[serde(flatten)]
    place: NamedSite,
    what: Choice,
}

impl std::fmt::Display for Entry {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let remark = match self.evidence {
            Evidence::Observed => "",
            Evidence::Nested | Evidence::Untrained => ", which training never ran",
            Evidence::Derived => ", which may depend on what a region wrote",
        };
        write!(out, "{}{remark}", self.place)
    }
}

/// Enters what became of the branches that were left to predication. Returns those that it protects.
pub fn take_predicated(verdicts: &mut Verdicts, predicated: &constant_time::Verdicts) -> Vec<Site> {
    for (&(site, _), refusal) in predicated.left.iter().filter(|it| it.0.1 == Kind::Branch) {
        let verdict = verdicts.entry(site).or_insert((Evidence::Derived, None));
        verdict.1 = Some(Refusal::Unrepaired(Box::new(verdict.1.take()), refusal.clone()));
    }
    let protected: Vec<_> =
        predicated.repaired.iter().filter(|it| it.1 == Kind::Branch).map(|it| it.0).collect();
    protected.iter().for_each(|&site| verdicts.entry(site).or_insert((Evidence::Derived, None)).1 = None);
    protected
}

pub fn summarise(
    locator: &Locator,
    trained: &[&Trained],
    Found { verdicts, choices, suspected }: Found,
    predicated: Option<&Repaired>,
    summary: &mut Summary,
) {
    let entries = verdicts.iter().map(|(&site, (evidence, refusal))| Entry {
        place: locator.place(site),
        evidence: *evidence,
        count: trained[site.module].secret_branches.get(&site.address).copied().unwrap_or(0),
        predicated: predicated.is_some_and(|it| it.verdicts.repaired.contains(&(site, Kind::Branch))),
        cause: refusal.as_ref().map(Refusal::kind),
        reason: refusal
            .as_ref()
            .map(|refusal| refusal.explain(evidence.is_sure(), &|site| locator.place(site).to_string())),
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.evidence));
    let (protected, unprotected): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|entry| entry.cause.is_none());

    let mut lines = vec![format!("Secret branches protected: {} of {}.", protected.len(), verdicts.len())];
    lines.extend(listed(&protected, |entry| format!("{entry}")).map(|line| format!("  + {line}")));
    summary.unprotected.extend(listed(&unprotected, |entry| {
        format!("The branch at {entry}: {}.", entry.reason.as_deref().unwrap_or_default())
    }));
    let chosen =
        Vec::from_iter(choices.iter().map(|(&site, &what)| Chosen { place: locator.place(site), what }));
    summary.unprotected.extend(listed(&chosen, |Chosen { place, what }| {
        let what = match what {
            Choice::Target => "target of the call or jump",
            Choice::Address => "address of the access",
        };
        format!("The {what} at {place}, which may depend on what a region wrote.")
    }));
    let addresses: usize = trained.iter().map(|module| module.secret_addresses.len()).sum();
    let addresses = predicated.map_or(addresses, |it| {
        it.other_addresses.len() + it.verdicts.left.keys().filter(|left| left.1 == Kind::Address).count()
    });
    predicated.into_iter().for_each(|it| it.verdicts.add_notes(locator, summary));
    if addresses > 0 {
        summary.unprotected.push(format!(
                "Accesses at a secret address, which dual-path does not hide: {addresses}; `tacit report` lists them."
            ));
    }
    let suspected = Vec::from_iter(suspected.into_iter().map(|site| locator.place(site)));
    summary.unprotected.extend(suspected.first().map(|first| {
        format!(
            "Further branches that may depend on what those leave behind: {}, such as {first}; --summary lists them.",
            suspected.len()
        )
    }));
    if !protected.is_empty() {
        summary
            .notes
            .push("What a region wrote is followed by a static guess, and not into the C library.".into());
        summary.notes.push("Only a core that honours the hints runs both paths, as `tacit sim` does.".into());
    }
    summary.add(Defense::DualPath, &Details { protected, unprotected, chosen, suspected }, lines);
}

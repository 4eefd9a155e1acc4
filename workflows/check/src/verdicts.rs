//! Joins the taint of the hardened run with the audit of its writes.

use std::collections::{BTreeMap, BTreeSet};

use tacit_profile::{Finding, Kind, Profile};
use tacit_writes::{Audit, Weakness};

use crate::naming::Namer;
use crate::{Error, OpenSite, Part, SecretVerdict, Site, TimingLeak, Verdict};

/// Whether a finding's label, which may stand for several secrets, covers this one.
fn concerns(finding: &Finding, secret: &str) -> bool {
    finding.secrets.iter().any(|label| label == secret || label.split(" or ").any(|name| name == secret))
}

/// `after` is the profile of the hardened run, if that came to its end.
pub fn judge(
    mut names: Vec<String>,
    before: &Profile,
    after: Option<&Profile>,
    audit: &Audit,
) -> Result<Vec<SecretVerdict>, Error> {
    let findings = before.modules.iter().flat_map(|module| &module.findings);
    // Those that the program marks itself.
    let seen: BTreeSet<_> =
        findings.flat_map(|finding| &finding.secrets).filter(|label| !label.contains(" or ")).collect();
    let unnamed: Vec<_> = seen.into_iter().filter(|label| !names.contains(label)).cloned().collect();
    names.extend(unnamed);
    let is_used = before.modules.iter().any(|module| !module.secret_loads.is_empty());
    let stores = after.map(|after| secret_stores(after, audit)).transpose()?;

    let verdict = |name: String| {
        let own: Vec<_> = stores.iter().flatten().filter(|store| concerns(store.finding, &name)).collect();
        // A template has several instructions, and one line stands for them all.
        let mut open = BTreeMap::new();
        for Store { finding, site, weakness, part } in &own {
            if let Some(weakness) = *weakness {
                let entry = OpenSite { site: site.clone(), weakness, part: *part, writes: 0 };
                open.entry((site.module.clone(), site.offset)).or_insert(entry).writes += finding.count;
            }
        }
        let mut open: Vec<_> = open.into_values().collect();
        open.sort_by_key(|site| (site.part, u64::MAX - site.writes));
        let is_about = |source: &&String| {
            source.strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with(','))
        };
        let plain_copies: Vec<_> = before.unmasked_sources.iter().filter(is_about).cloned().collect();
        let verdict = if open.iter().any(|site| site.part != Part::Output) || !plain_copies.is_empty() {
            Verdict::Open
        } else if stores.is_none() || !is_used {
            Verdict::Unchecked
        } else {
            Verdict::Safe
        };
        let writes = own.iter().map(|store| store.finding.count).sum();
        SecretVerdict { name, verdict, writes, open, plain_copies }
    };
    Ok(names.into_iter().map(verdict).collect())
}

/// An instruction of the hardened code that wrote a secret.
struct Store<'a> {
    finding: &'a Finding,
    site: Site,
    weakness: Option<Weakness>,
    part: Part,
}

fn secret_stores<'a>(profile: &'a Profile, audit: &Audit) -> Result<Vec<Store<'a>>, Error> {
    let weaknesses = audit.weaknesses();
    let namer = Namer::new(profile)?;
    let mut stores = Vec::new();
    for (index, module) in profile.modules.iter().enumerate() {
        for finding in module.findings.iter().filter(|finding| finding.kind == Kind::Collision) {
            // The runtime saves registers under masks of its own, and decodes only what the program sends out.
            let Some(offset) = namer.original(index, finding.address) else { continue };
            let weakness = weaknesses.get(&(module.path.clone(), finding.address)).copied();
            let (site, part) = match weakness {
                Some(_) => (namer.site(index, finding.address, offset), namer.part(index, finding)),
                None => (Site::default(), Part::Algorithm),
            };
            stores.push(Store { finding, site, weakness, part });
        }
    }
    Ok(stores)
}

pub fn timing_leaks(profile: &Profile) -> Result<Vec<TimingLeak>, Error> {
    let namer = Namer::new(profile)?;
    let mut leaks = Vec::new();
    for (index, module) in profile.modules.iter().enumerate() {
        for finding in module.findings.iter().filter(|finding| finding.kind != Kind::Collision) {
            let offset = namer.original(index, finding.address).unwrap_or(finding.address);
            leaks.push(TimingLeak {
                site: namer.site(index, finding.address, offset),
                kind: finding.kind,
                part: namer.part(index, finding),
                secrets: finding.secrets.iter().cloned().collect(),
            });
        }
    }
    leaks.sort_by_key(|leak| (leak.part, leak.kind));
    Ok(leaks)
}

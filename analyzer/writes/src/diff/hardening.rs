//! Compares an original program's run with its hardened copy's, site by site.

use tacit_output::counted;

use super::chance::is_beyond_chance;
use super::cursor::visit_writes;
use super::places::Places;
use super::tally::Writes;
use super::{Comparison, Finding, Masks, Mode, Reason};
use crate::Error;
use crate::file::{SiteId, Trace};

/// A one-byte mask is zero once in 256 draws. A site with more zero masks than this does not draw them.
const MASKS_PER_ZERO_MASK: u64 = 16;

fn count_writes(trace: &Trace, places: &Places, side: usize) -> Result<Vec<Writes>, Error> {
    let mut sites = vec![Writes::default(); places.all.len()];
    visit_writes(trace, places, side, |write| {
        sites[write.site as usize].add(write);
        true
    })?;
    Ok(sites)
}

/// Also returns each site's writes in the hardened run.
pub fn compare(traces: [&Trace; 2], places: &Places) -> Result<(Comparison, Vec<Writes>), Error> {
    let original = usize::from(traces[0].index.is_hardened());
    let before = count_writes(traces[original], places, original)?;
    let after = count_writes(traces[1 - original], places, 1 - original)?;
    let knows_secrets = traces[original].index.knows_secrets;
    let tests = after.iter().filter(|writes| writes.masked > 0).count();

    let mut comparison = Comparison::empty(Mode::Hardening, traces);
    let mut not_run = 0_u64;
    for (site, (before, after)) in (0 as SiteId..).zip(before.iter().zip(&after)) {
        let place = places.get(site);
        let matters = if knows_secrets { place.stores_secret } else { after.masked > 0 };
        let is_unmasked = after.masked == 0 || after.cleared > 1 + after.masked / 2 / MASKS_PER_ZERO_MASK;
        let chance = after.chance_of_masked_repeats();
        let finding = |reason, count, writes, chance| Finding {
            place: place.clone(),
            reason,
            count,
            writes,
            chance,
            site,
        };
        if matters {
            comparison.compared_writes += before.total;
        }
        if is_beyond_chance(chance, tests) {
            comparison.sites.push(finding(
                Reason::MaskRepeats,
                after.masked_repeats,
                after.masked,
                Some(chance),
            ));
        } else if !matters || before.data_repeats == 0 {
            continue;
        } else if after.total == 0 {
            not_run += 1;
        } else if is_unmasked && after.data_repeats > 0 {
            comparison.sites.push(finding(
                Reason::Unmasked,
                after.data_repeats,
                after.total - after.cleared,
                None,
            ));
        } else {
            comparison.closed.push(finding(Reason::Closed, before.data_repeats, before.total, None));
        }
    }
    // A site that always repeats tells less than one that does so half the time.
    comparison.closed.sort_by_key(|it| (u64::MAX - it.count.min(it.writes - it.count), it.place.offset));
    comparison.masks = Some(Masks::of(&after));
    if !knows_secrets {
        comparison.notes.push(
            "The original's trace names no secret, so only masked sites were judged, and an unmasked one that \
             stores a secret is missed. Trace the original with --secret-file or its kin."
                .into(),
        );
    }
    if not_run > 0 {
        comparison
            .notes
            .push(format!("The hardened program did not run {} that repeated.", counted(not_run, "site")));
    }
    Ok((comparison, after))
}

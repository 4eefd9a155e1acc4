//! Compares two runs of one program, to find what depends on the secret.

use std::collections::HashMap;

use super::align::Alignment;
use super::chance::is_beyond_chance;
use super::cursor::Cursor;
use super::join::LOOK_AHEAD_EVENTS;
use super::places::Places;
use super::tally::Writes;
use super::{Comparison, Finding, Masks, Mode, Parting, Reason};
use crate::Error;
use crate::file::{Index, SiteId, Trace};

/// Also returns each site's writes.
pub fn compare(traces: [&Trace; 2], places: &Places) -> Result<(Comparison, Vec<Writes>), Error> {
    let indices = traces.map(|trace| &trace.index);
    let mut comparison = Comparison::empty(Mode::Secrets, traces);
    let mut alignment = Alignment::new(places, indices[0].layout == indices[1].layout);
    let numbers: [HashMap<&str, usize>; 2] = indices
        .map(|index| index.threads.iter().enumerate().map(|(number, it)| (&*it.name, number)).collect());
    for side in 0..2 {
        for (number, thread) in indices[side].threads.iter().enumerate() {
            let mut cursor = Cursor::new(traces[side], number, places, side);
            match numbers[1 - side].get(&*thread.name) {
                Some(&other) if side == 0 => {
                    alignment.compare_threads([cursor, Cursor::new(traces[1], other, places, 1)])?;
                }
                Some(_) => {}
                None => {
                    comparison.unmatched_threads.push(thread.name.clone());
                    alignment.skip(&mut cursor, usize::MAX)?;
                }
            }
        }
    }
    judge_sites(&mut comparison, &alignment, places, indices[0].is_hardened());

    let mut forks: Vec<_> = alignment.forks.iter().collect();
    forks.sort_by_key(|(_, fork)| fork.order);
    comparison.partings.extend(forks.into_iter().map(|(&site, fork)| Parting {
        place: places.get(site).clone(),
        count: fork.count,
        targets: fork.targets.map(|target| target.map(|site| places.get(site).clone())),
        rejoined: fork.always_joined,
    }));
    judge_loads(&mut comparison, places, indices);
    comparison.compared_writes = alignment.pairs.iter().map(|pairs| pairs.total).sum();
    comparison.uncompared_writes = alignment.uncompared;
    comparison.masks = indices[0].is_hardened().then(|| Masks::of(&alignment.writes));
    comparison.notes = notes(&comparison, indices);
    Ok((comparison, alignment.writes))
}

fn judge_sites(comparison: &mut Comparison, alignment: &Alignment, places: &Places, has_masks: bool) {
    let sites = || alignment.pairs.iter().zip(&alignment.writes);
    let tests = sites().map(|(pairs, writes)| pairs.tests() + usize::from(writes.masked > 0)).sum();
    for (site, (pairs, writes)) in (0 as SiteId..).zip(sites()) {
        // Each write of a mask goes with one of data. The runtime also copies masked bytes as they are.
        let with_masks = if places.get(site).in_runtime { u64::MAX } else { 2 * writes.changed_masks };
        let chance_of_differences = has_masks.then(|| pairs.chance_of_differences(with_masks));
        let chance_of_repeats = writes.chance_of_masked_repeats();
        let (reason, count, writes, chance) = if pairs.differences() > 0
            && chance_of_differences.is_none_or(|it| is_beyond_chance(it, tests))
        {
            (Reason::Differs, pairs.differences(), pairs.total, chance_of_differences)
        } else if is_beyond_chance(chance_of_repeats, tests) {
            (Reason::MaskRepeats, writes.masked_repeats, writes.masked, Some(chance_of_repeats))
        } else {
            comparison.chance_differences += pairs.differences();
            continue;
        };
        comparison.sites.push(Finding {
            place: places.get(site).clone(),
            reason,
            count,
            writes,
            chance,
            site,
        });
    }
}

fn has_loads(index: &Index) -> bool {
    index.sites.iter().any(|site| site.loads.is_some())
}

/// Once the runs have parted, their heaps may have too, and only equally many loads can be taken for the same ones.
fn judge_loads(comparison: &mut Comparison, places: &Places, indices: [&Index; 2]) {
    let went_alike = comparison.partings.is_empty() && comparison.unmatched_threads.is_empty();
    let has_one_layout = went_alike && indices[0].layout == indices[1].layout;
    for (site, place) in (0..).zip(&places.all).filter(|_| indices.into_iter().all(has_loads)) {
        let [first, second] = place.loads;
        let is_comparable = first.count == second.count || went_alike && first.count.min(second.count) > 0;
        if is_comparable
            && (first.in_modules != second.in_modules
                || has_one_layout && first.elsewhere != second.elsewhere)
        {
            let (reason, count) = (Reason::LoadsDiffer, first.count);
            comparison.sites.push(Finding {
                place: place.clone(),
                reason,
                count,
                writes: count,
                chance: None,
                site,
            });
        }
    }
}

fn notes(comparison: &Comparison, indices: [&Index; 2]) -> Vec<String> {
    let either = |holds: fn(&Index) -> bool| indices.into_iter().any(holds);
    let gave_up = format!(
        "Control flow did not join again within {LOOK_AHEAD_EVENTS} events, so the rest of that thread was not compared."
    );
    let notes = [
        (comparison.partings.iter().any(|parting| !parting.rejoined), &*gave_up),
        (
            !comparison.partings.is_empty(),
            "After control flow parted, only outcomes were compared, not addresses.",
        ),
        (
            !comparison.partings.is_empty() && indices.into_iter().all(has_loads),
            "Of loads, only those from a module's own tables that ran equally often were compared.",
        ),
        (
            indices[0].layout != indices[1].layout,
            "The runs' memory layouts differ, so addresses were not compared, and alignment may cause differences. \
             Use arguments and variables of equal lengths, on a system that lets address randomisation be turned off.",
        ),
        (
            either(|index| !has_loads(index)),
            "A trace has no record of its loads, so they were not compared. Trace again.",
        ),
        (either(|index| !index.has_fixed_clock), "A run read the real clock, which may cause differences."),
        (
            either(|index| index.drew_random_numbers),
            "The program drew random numbers, which may cause differences whatever the secret.",
        ),
        (
            either(|index| index.threads.len() > 1),
            "The program ran several threads or processes, whose scheduling may cause differences.",
        ),
    ];
    notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()).collect()
}

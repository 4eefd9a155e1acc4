//! Decides, from one analysis of the result, what the next round does otherwise.

use tacit_profile::Kind;

use super::sightings::{Event, Round, Sighting};
use crate::facts::procedures::{Site, Step};
use crate::lower::constant_time::Role;
use crate::plan::constant_time::{Callees, Ending, Knowledge, Refusal, Repair, Spot};

/// A table or a bound grows at most so often.
const MOST_OVERRUNS: u32 = 6;
/// The ways to split an address into a start and an offset.
const MOST_FALSE_STARTS: u32 = 2;
/// A secret pointer is followed up through so many calls.
const MOST_CALLERS: usize = 3;

pub struct Learner<'a> {
    pub callees: &'a Callees<'a>,
    pub knowledge: &'a mut Knowledge,
    pub round: &'a Round,
}

/// The calls of `memcmp` or its kin under which a leak happened, if it did in the C library's own.
pub fn library_calls(callees: &Callees, sighting: &Sighting) -> Vec<Site> {
    let program = callees.program;
    let callee_at = |call: &Site| {
        let code = program.modules().find(|it| it.0 == call.module)?.1;
        let block = code.graph.block_containing(code.graph.index_of(call.address)?);
        Some((*call, program.callee(call.module, &code.graph.blocks[block])))
    };
    let Some((call, callee)) =
        sighting.calls.iter().find_map(callee_at).filter(|_| sighting.within.is_none())
    else {
        return Vec::new();
    };
    if callees.stand_in(&callee).is_some() {
        return vec![call];
    }
    // A tail call leaves no mark on the stack.
    let Some(procedure) = callee.site().map(|site| program.procedure(site)) else { return Vec::new() };
    let site = sighting.spot.site;
    if site.module == procedure.entry.module
        && procedure.nodes.iter().any(|node| node.addresses.contains(&site.address))
    {
        return Vec::new();
    }
    let is_tail = |&id: &usize| matches!(&procedure.nodes[id].step, Step::Call { callee, is_tail: true } if callees.stand_in(callee).is_some());
    (0..procedure.nodes.len())
        .filter(|&id| procedure.nodes[id].ran)
        .filter(is_tail)
        .map(|id| procedure.site_of(id))
        .collect()
}

pub fn refusal_of<'a>(round: &'a Round, sighting: &Sighting) -> Option<&'a Refusal> {
    let Spot { site, call } = sighting.spot;
    let twins = |spot: Spot| {
        let repairs = round.values().flat_map(|it| &it.repairs).flat_map(|repair| &repair.steps.contexts);
        let mut nodes =
            repairs.filter(|it| it.procedure.entry.module == site.module).flat_map(|it| &it.procedure.nodes);
        spot.site == site
            || nodes.any(|node| {
                node.addresses.contains(&site.address) && node.addresses.contains(&spot.site.address)
            })
    };
    let mut refusals = round.values().flat_map(|it| &it.refusals);
    refusals
        .find(|it| {
            it.0 == sighting.kind && it.1.call == call && it.1.site.module == site.module && twins(it.1)
        })
        .map(|it| &it.2)
}

fn raise(count: &mut u32, most: u32) -> bool {
    std::mem::replace(count, most.min(*count + 1)) < most
}

impl Learner<'_> {
    fn can_change(&self, site: Site) -> bool {
        self.callees.program.modules().any(|it| it.0 == site.module)
    }

    /// Returns whether anything is new.
    pub fn learn(&mut self, sightings: &[Sighting], events: &[Event]) -> bool {
        let mut is_new = self.bound_loops(events);
        // One leak under several stacks counts once.
        let (known, mut counted) = (self.knowledge.leaks.clone(), Vec::new());
        for sighting in sightings {
            let Sighting { kind, spot, .. } = *sighting;
            let calls = library_calls(self.callees, sighting);
            if !calls.is_empty() {
                let was_tried = self.round.values().any(|it| it.bytes.is_some());
                for call in calls {
                    is_new |= self.knowledge.calls.insert(call)
                        || (was_tried && self.knowledge.entrances.insert(call));
                }
            } else if !self.can_change(spot.site) {
                continue;
            } else if !known.contains(&(kind, spot)) && !known.contains(&(kind, Spot::anywhere(spot.site))) {
                is_new |= self.knowledge.leaks.insert((kind, spot));
            } else if refusal_of(self.round, sighting) == Some(&Refusal::NoTable) {
                let callers =
                    sighting.calls.iter().take(MOST_CALLERS).take_while(|&&call| self.can_change(call));
                let next = callers.copied().find(|call| !self.knowledge.calls.contains(call));
                is_new |= next.is_some_and(|call| self.knowledge.calls.insert(call));
            } else if sighting.within.is_none() {
                is_new |=
                    refusal_of(self.round, sighting).is_none() && self.knowledge.entrances.insert(spot.site);
            } else if kind == Kind::Address && !counted.contains(&spot) {
                counted.push(spot);
                is_new |= raise(self.knowledge.false_starts.entry(spot).or_default(), MOST_FALSE_STARTS);
            }
        }
        counted.clear();
        for &Event { repair, step, role } in events {
            let spot_of = |bound: usize| repair.steps.spot_of(repair.bounds[bound].branch);
            let overrun = match role {
                Role::PastTable => repair.steps.spot_of(step),
                Role::PastBound(bound) => spot_of(bound),
                _ => continue,
            };
            if !counted.contains(&overrun) {
                counted.push(overrun);
                is_new |= raise(self.knowledge.overruns.entry(overrun).or_default(), MOST_OVERRUNS);
            }
        }
        is_new || self.end_trials(events)
    }

    /// Gives a bound of their own to the loops that no public test has ended. Returns whether there were any.
    fn bound_loops(&mut self, events: &[Event]) -> bool {
        let mut is_new = false;
        for &Event { repair, role, .. } in events {
            match role {
                Role::AtBound(bound) if repair.bounds[bound].is_trial => {
                    let spot = repair.steps.spot_of(repair.bounds[bound].branch);
                    is_new |= self.knowledge.endings.insert(spot, Ending::Bound).is_none();
                }
                Role::OutOfFuel => is_new |= self.distrust_public_endings(repair),
                _ => {}
            }
        }
        is_new
    }

    /// Returns whether the repair had any.
    fn distrust_public_endings(&mut self, repair: &Repair) -> bool {
        let mut is_new = false;
        for spot in (0..repair.steps.all.len()).map(|id| repair.steps.spot_of(id)) {
            if let Some(ending @ Ending::Public) = self.knowledge.endings.get_mut(&spot) {
                (*ending, is_new) = (Ending::Bound, true);
            }
        }
        is_new
    }

    /// Answers a run that went over its budget with tighter bounds. Returns whether there are any.
    pub fn economise(&mut self, sightings: &[Sighting], events: &[Event], costliest: &Repair) -> bool {
        // A loop that only an unwanted path has entered gets its bound once its test is known to be secret.
        let mut is_new = self.bound_loops(events);
        for sighting in sightings.iter().filter(|it| it.kind == Kind::Branch) {
            let is_inside = sighting.within.is_some_and(|within| within.0.entry() == costliest.entry());
            is_new |= is_inside && self.knowledge.leaks.insert((Kind::Branch, sighting.spot));
        }
        is_new || self.distrust_public_endings(costliest)
    }

    /// Once all else is settled, a loop on trial that has turned and never reached its bound needs none.
    fn end_trials(&mut self, events: &[Event]) -> bool {
        let turned = events.iter().filter(|event| event.role == Role::Step).flat_map(|event| {
            let bounds =
                event.repair.bounds.iter().filter(|bound| bound.is_trial && *bound.steps.end() == event.step);
            bounds.map(|bound| event.repair.steps.spot_of(bound.branch))
        });
        let turned: Vec<_> = turned.collect();
        self.knowledge.endings.extend(turned.iter().map(|&spot| (spot, Ending::Public)));
        !turned.is_empty()
    }
}

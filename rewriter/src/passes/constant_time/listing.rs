//! Says what was repaired, what was left and why, and beyond which bounds a repair would leak.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tacit_profile::Kind;

use super::learning::{library_calls, refusal_of};
use super::sightings::{Event, Round, Sighting};
use crate::facts::procedures::Site;
use crate::folder::Summary;
use crate::lower::constant_time::Role;
use crate::passes::locator::{Locator, NamedSite, listed};
use crate::plan::constant_time::{Bound, Callees, Knowledge, Op, Place, Refusal, Spot, Term};
use crate::plan::dual_path::Obstacle;

/// Where a repair stops being one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase", tag = "what", content = "bound")]
pub enum Limit {
    /// So many turns.
    Loop(u64),
    /// So many bytes.
    Table(i64),
    /// A path that training never took leaves the repair there.
    Path,
}

/// How the last round stands. Its sites are all in the program's own modules.
#[derive(Default)]
pub struct Verdicts {
    pub repaired: BTreeSet<(Site, Kind)>,
    pub left: BTreeMap<(Site, Kind), Refusal>,
    pub suppressed: BTreeSet<(Site, Kind)>,
    /// Each with whether the code itself gives it, and not training.
    pub limits: BTreeSet<(Site, Limit, bool)>,
    /// Whether any repair may ask the kernel about a page.
    pub asks_kernel: bool,
}

#[derive(Serialize)]
struct Entry {
    #[serde(flatten)]
    place: NamedSite,
    kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

#[derive(Serialize)]
struct Bounded {
    #[serde(flatten)]
    place: NamedSite,
    #[serde(flatten)]
    limit: Limit,
    is_trained: bool,
}

#[derive(Serialize)]
struct Details {
    rounds: usize,
    repaired: Vec<Entry>,
    unprotected: Vec<Entry>,
    suppressed: Vec<Entry>,
    bounds: Vec<Bounded>,
}

/// What happens in a stand-in is told of its call.
pub fn told_at(callees: &Callees, spot: Spot) -> Site {
    spot.call.filter(|_| spot.site.module == callees.stand_in_module).unwrap_or(spot.site)
}

impl Verdicts {
    /// `is_bypassed` says whether a module ran as the original, although it has a repaired copy.
    pub fn new(
        callees: &Callees,
        knowledge: &Knowledge,
        round: &Round,
        (sightings, events): (&[Sighting], &[Event]),
        is_bypassed: impl Fn(usize) -> bool,
    ) -> Self {
        let mut verdicts = Self::default();
        for &Event { repair, step, role } in events {
            let (spot, op) = (repair.steps.spot_of(step), &repair.steps.all[step].op);
            let (spot, kind, refusal) = match (role, op) {
                (Role::Escapes, Op::Leave(Some(Obstacle::Pointer))) => {
                    (spot, Kind::Branch, Refusal::UnknownTarget)
                }
                (Role::Abandons, Op::Leave(Some(Obstacle::Pointer | Obstacle::Ending))) => continue,
                (Role::Escapes | Role::Abandons, Op::Leave(obstacle)) => {
                    (spot, Kind::Branch, Refusal::WouldReach(obstacle.clone().unwrap_or(Obstacle::Ending)))
                }
                (Role::Faults, _) => (spot, Kind::Branch, Refusal::WouldReach(Obstacle::Fault)),
                (Role::PastTable, _) => (spot, Kind::Address, Refusal::NoTable),
                (Role::PastBound(bound), _) => {
                    (repair.steps.spot_of(repair.bounds[bound].branch), Kind::Branch, Refusal::Unbounded)
                }
                (Role::OutOfFuel, _) => (spot, Kind::Branch, Refusal::Unbounded),
                _ => continue,
            };
            verdicts.left.insert((told_at(callees, spot), kind), refusal);
        }
        for sighting in sightings {
            let (site, code) =
                (sighting.spot.site, callees.program.modules().find(|it| it.0 == sighting.spot.site.module));
            let instruction =
                code.and_then(|(_, code)| Some(&code.graph.instructions[code.graph.index_of(site.address)?]));
            let call = library_calls(callees, sighting).first().copied();
            let refusal_of_call = || {
                let mut refusals = round.values().flat_map(|it| &it.refusals);
                refusals.find(|it| Some(it.1.site) == call).map(|it| &it.2)
            };
            let refusal = match (refusal_of(round, sighting).or_else(refusal_of_call), instruction) {
                _ if is_bypassed(call.unwrap_or(site).module) => Refusal::Bypassed,
                (Some(refusal), _) => refusal.clone(),
                (None, None) if call.is_none() => Refusal::SystemLibrary,
                (None, Some(it))
                    if call.is_none()
                        && (sighting.within.is_none() || sighting.kind == Kind::Latency)
                        && !is_repairable(it, sighting.kind) =>
                {
                    Refusal::Form(it.mnemonic())
                }
                (None, _) => Refusal::Unsettled,
            };
            verdicts
                .left
                .entry((call.unwrap_or(told_at(callees, sighting.spot)), sighting.kind))
                .or_insert(refusal);
        }
        // What leaked only through a repair that was given up has none of its own.
        let contexts = round.values().flat_map(|it| &it.repairs).flat_map(|it| &it.steps.contexts);
        let planned: BTreeSet<_> = contexts
            .flat_map(|context| {
                let addresses = context.procedure.nodes.iter().flat_map(|node| &node.addresses);
                addresses.map(|&address| Site { address, ..context.procedure.entry })
            })
            .collect();
        let leaks = knowledge.leaks.iter().filter(|leak| planned.contains(&leak.1.site));
        let leaks = leaks.map(|&(kind, spot)| (told_at(callees, spot), kind));
        let is_library_call = |call: &&Site| {
            round.values().flat_map(|it| &it.repairs).flat_map(|it| &it.steps.contexts).any(|it| {
                it.procedure.entry.module == callees.stand_in_module
                    && it.caller.is_some_and(|caller| caller.site == **call)
            })
        };
        let calls = knowledge.calls.iter().filter(is_library_call).map(|&call| (call, Kind::Branch));
        verdicts.repaired = leaks.chain(calls).filter(|it| !verdicts.left.contains_key(it)).collect();
        verdicts.find_limits(callees, round);
        verdicts
    }

    fn find_limits(&mut self, callees: &Callees, round: &Round) {
        for repair in round.values().flat_map(|it| &it.repairs).filter(|repair| !repair.entrances.is_empty())
        {
            let site_of = |id| told_at(callees, repair.steps.spot_of(id));
            self.limits.extend(
                repair.bounds.iter().map(|it| (site_of(it.branch), Limit::Loop(it.turns), it.is_derived)),
            );
            // A longer copy than any in training may overlap, and then goes the other way.
            for (id, step) in repair.steps.all.iter().enumerate().filter(|(_, step)| step.join.is_none()) {
                let has_secret_length = |it: &Bound| repair.steps.all[it.branch].context == step.context;
                if callees.tests_overlap(&repair.steps.contexts[step.context].procedure, step.node)
                    && repair.bounds.iter().any(has_secret_length)
                {
                    self.limits.insert((site_of(id), Limit::Path, false));
                }
            }
            for (&id, tables) in &repair.tables {
                self.limits.extend(
                    tables
                        .iter()
                        .filter(|it| !it.is_proved)
                        .map(|it| (site_of(id), Limit::Table(it.bytes), false)),
                );
                self.asks_kernel |=
                    tables.iter().any(|it| it.terms != [(Term::Module, 1)] && it.terms != [(Term::Frame, 1)]);
            }
            for (id, step) in
                repair.steps.all.iter().enumerate().filter(|(id, _)| !repair.paths.waiting[*id].is_empty())
            {
                self.asks_kernel |= step.access.is_some_and(|it| it.place == Place::Anywhere);
                if step.leaves() && step.op != Op::Leave(Some(Obstacle::Ending)) {
                    self.limits.insert((site_of(id), Limit::Path, false));
                }
            }
        }
    }

    /// Says what holds only within bounds, or only on some systems.
    pub fn add_notes(&self, locator: &Locator, summary: &mut Summary) {
        let (paths, bounds): (Vec<_>, Vec<_>) = self.limits.iter().partition(|limit| limit.1 == Limit::Path);
        summary.notes.extend(listed(&bounds, |&&(site, limit, is_derived)| {
            let source = if is_derived { "the range of its count" } else { "training" };
            match limit {
                Limit::Loop(turns) => format!("The loop at {} always turns {turns} times, a bound from {source}. Beyond that it stays right, but would leak.", locator.place(site)),
                Limit::Table(bytes) => format!("The access at {} always touches {bytes} bytes, a bound that only training confirms. Beyond that it stays right, but would leak.", locator.place(site)),
                Limit::Path => String::new(),
            }
        }));
        summary.notes.extend(paths.first().map(|first| {
            format!(
                "Places under a secret branch that training never reached, where the result stays right but would leak: {}, such as {}.",
                paths.len(),
                locator.place(first.0)
            )
        }));
        if self.asks_kernel {
            summary.notes.push("Repaired code asks with madvise whether a page exists. That needs Linux 5.14, and a seccomp filter must allow it.".into());
        }
    }

    /// Returns the details for the summary's JSON.
    pub fn summarise(&self, rounds: usize, locator: &Locator, summary: &mut Summary) -> serde_json::Value {
        let entry = |&(site, kind): &(Site, Kind), refusal: Option<&Refusal>| Entry {
            place: locator.place(site),
            kind,
            cause: refusal.map(Refusal::kind),
            reason: refusal.map(|refusal| refusal.explain(&|site| locator.place(site).to_string())),
        };
        let bounded = |&(site, limit, is_derived): &(Site, Limit, bool)| Bounded {
            place: locator.place(site),
            limit,
            is_trained: !is_derived,
        };
        let details = Details {
            rounds,
            repaired: self.repaired.iter().map(|it| entry(it, None)).collect(),
            unprotected: self.left.iter().map(|(it, refusal)| entry(it, Some(refusal))).collect(),
            suppressed: self.suppressed.iter().map(|it| entry(it, None)).collect(),
            bounds: self.limits.iter().map(bounded).collect(),
        };
        let count = |kind| details.repaired.iter().filter(|entry| entry.kind == kind).count();
        let [branches, addresses, divisions] = [Kind::Branch, Kind::Address, Kind::Latency].map(count);
        summary.lines.push(format!(
            "Made constant-time: branches {branches}, addresses {addresses}, divisions {divisions}."
        ));
        if !details.suppressed.is_empty() {
            summary.lines.push(format!("Left alone, as suppressions ask: {}.", details.suppressed.len()));
        }
        summary.unprotected.extend(listed(&details.unprotected, |entry| {
            let what = match entry.kind {
                Kind::Branch => "branch",
                Kind::Address => "address",
                _ => "operand",
            };
            format!("The secret {what} at {}: {}.", entry.place, entry.reason.as_deref().unwrap_or_default())
        }));
        self.add_notes(locator, summary);
        serde_json::to_value(details).expect("details are plain data")
    }
}

/// Whether an instruction is of a kind for which there is a repair.
fn is_repairable(instruction: &iced_x86::Instruction, kind: Kind) -> bool {
    use iced_x86::Mnemonic::{Div, Idiv, Mov, Movzx};
    match kind {
        Kind::Latency => matches!(instruction.mnemonic(), Div | Idiv),
        Kind::Branch => instruction.is_jcc_short_or_near(),
        _ => {
            matches!(instruction.mnemonic(), Mov | Movzx)
                && instruction.op0_register() != iced_x86::Register::RSP
        }
    }
}

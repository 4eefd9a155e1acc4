//! Reads the analysis of a repaired program in terms of the original.

use std::collections::BTreeMap;

use tacit_profile::{Finding, Kind, Module as Trained, Place, Profile};

use super::module::Rewritten;
use crate::facts::procedures::Site;
use crate::lower::constant_time::{Origin, Role};
use crate::plan::constant_time::{Op, Repair, Spot, StepId};

/// The repairs that were run, by module.
pub type Round = BTreeMap<usize, Rewritten>;

/// A leak, by the instruction of the original that it stands for.
pub struct Sighting<'a> {
    pub kind: Kind,
    pub spot: Spot,
    /// The calls that were in progress, innermost first, as the original would have made them.
    pub calls: Vec<Site>,
    /// Where it happened, if that was in a repair.
    pub within: Option<(&'a Repair, StepId)>,
    pub finding: &'a Finding,
}

/// A way out of a repair, or the end of an unwanted path, that ran.
pub struct Event<'a> {
    pub repair: &'a Repair,
    pub step: StepId,
    pub role: Role,
}

/// One analysis of one round's result.
pub struct Run<'a> {
    pub profile: &'a Profile,
    /// For each of its modules, the index of the source, if it is one of those.
    pub sources: Vec<Option<usize>>,
    pub round: &'a Round,
}

impl<'a> Run<'a> {
    fn origin_of(&self, Place(module, address): Place) -> Option<(usize, Origin)> {
        let source = (*self.sources.get(module)?)?;
        let piece = self.round.get(&source).and_then(|it| it.pieces.range(..=address).next_back());
        Some((source, piece.map_or(Origin::Moved(address), |piece| *piece.1)))
    }

    fn sighting(&self, finding: &'a Finding, place: Place, stack: &[Place]) -> Option<Sighting<'a>> {
        let origins = [place].into_iter().chain(stack.iter().copied()).filter_map(|it| self.origin_of(it));
        // A routine leaks for the step that called it.
        let mut origins = origins.skip_while(|origin| matches!(origin.1, Origin::Shared));
        let (module, origin) = origins.next()?;
        let outer = origins.filter_map(|(module, it)| {
            if let Origin::Moved(address) = it { Some(Site { module, address }) } else { None }
        });
        match origin {
            Origin::Moved(address) => {
                let spot = Spot::anywhere(Site { module, address });
                Some(Sighting { kind: finding.kind, spot, calls: outer.collect(), within: None, finding })
            }
            Origin::Step { repair, step, role: Role::Step } => {
                let repair = &self.round[&module].repairs[repair];
                let kind = match (&repair.steps.all[step].op, finding.kind) {
                    (Op::Branch(_), kind) | (_, kind @ Kind::Latency) => kind,
                    // What tests an access's address branches on it.
                    _ => Kind::Address,
                };
                let calls = repair.steps.callers(step).map(|it| it.1.site).chain(outer).collect();
                Some(Sighting {
                    kind,
                    spot: repair.steps.spot_of(step),
                    calls,
                    within: Some((repair, step)),
                    finding,
                })
            }
            // These are events.
            Origin::Step { .. } | Origin::Shared => None,
        }
    }

    pub fn sightings(&self) -> Vec<Sighting<'a>> {
        let mut all = Vec::new();
        for (index, module) in self.profile.modules.iter().enumerate() {
            for finding in module.findings.iter().filter(|finding| finding.kind != Kind::Collision) {
                let stacks =
                    finding.stacks.keys().filter_map(|&id| self.profile.stacks.get(id).map(Vec::as_slice));
                let stacks = stacks.chain(finding.stacks.is_empty().then_some(&[][..]));
                all.extend(
                    stacks.filter_map(|stack| self.sighting(finding, Place(index, finding.address), stack)),
                );
            }
        }
        all
    }

    pub fn events(&self) -> Vec<Event<'a>> {
        let has_run = |trained: &Trained, address: u64| {
            let block = trained.blocks.range(..=address).next_back();
            block.is_some_and(|(&start, block)| address - start < block.bytes.into() && block.runs > 0)
        };
        let mut all = Vec::new();
        for (trained, source) in self.profile.modules.iter().zip(&self.sources) {
            let Some(rewritten) = source.and_then(|source| self.round.get(&source)) else { continue };
            for (&address, origin) in &rewritten.pieces {
                if let Origin::Step { repair, step, role } = *origin
                    && (role != Role::Step || rewritten.repairs[repair].steps.all[step].op == Op::Latch)
                    && has_run(trained, address)
                {
                    all.push(Event { repair: &rewritten.repairs[repair], step, role });
                }
            }
        }
        all
    }
}

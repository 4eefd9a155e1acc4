//! Puts the evidence of all blocks into a profile, in terms of modules and their own addresses.

use std::collections::HashMap;

use tacit_profile::{Finding, Kind, Onset, Place, Profile, Quantity, StackId, consolidate};

use crate::blocks::Blocks;
use crate::calls::BlockIndex;
use crate::sources::Sources;

/// Gives each distinct stack one id.
struct Stacks<'a> {
    blocks: &'a Blocks,
    ids: HashMap<Vec<Place>, StackId>,
}

impl Stacks<'_> {
    /// Calls from generated code and the vDSO are left out.
    fn id(&mut self, callers: &[BlockIndex]) -> StackId {
        let calls = callers.iter().map(|&index| &self.blocks.all[index]);
        let places = calls.filter_map(|block| block.place_of(block.last_site())).collect();
        let next = self.ids.len();
        *self.ids.entry(places).or_insert(next)
    }
}

pub fn add_evidence(profile: &mut Profile, blocks: &Blocks, sources: &Sources) {
    let mut stacks = Stacks { blocks, ids: HashMap::new() };
    for block in &blocks.all {
        let Some(Place(module, start)) = block.place_of(block.source.address) else { continue };
        let module = &mut profile.modules[module];
        let in_module = |address: u64| start.wrapping_add(address - block.source.address);
        module.reached_by_secret.extend(block.used_secret.then_some(start));
        module.reached_by_secret.extend(block.led_to_secret.then(|| in_module(block.last_site())));

        let contexts = &block.evidence.contexts;
        let ids: Vec<StackId> = contexts.iter().map(|context| stacks.id(&context.callers)).collect();
        for (index, tally) in block.evidence.tallies.iter().enumerate() {
            let site = usize::from(tally.leak.site);
            let mut finding = Finding {
                kind: tally.leak.kind,
                address: in_module(block.summary.sites[site]),
                count: tally.count,
                secrets: sources.names(tally.leak.taint).collect(),
                secret_bytes: tally.leak.secret_bytes,
                overwrites_secret: tally.leak.kind == Kind::Collision && block.counts[site].overwrote_secret,
                is_in_place: tally.is_in_place,
                ..Finding::default()
            };
            for (context, &id) in contexts.iter().zip(&ids) {
                if let Some(&count @ 1..) = context.counts.get(index) {
                    *finding.stacks.entry(id).or_default() += count;
                }
            }
            module.findings.push(finding);
        }
    }
    profile.modules.iter_mut().for_each(|module| consolidate(&mut module.findings));

    for (reached, first) in [(Quantity::Length, &blocks.lengths), (Quantity::Pointer, &blocks.pointers)] {
        for sight in &first.sights {
            let Some(place) = blocks.all[sight.block].place_of(sight.address) else { continue };
            let stack = stacks.id(&sight.callers);
            let secrets = sources.names(sight.taint);
            profile.onsets.extend(secrets.map(|secret| Onset { reached, secret, place, stack }));
        }
    }
    profile.stacks = vec![Vec::new(); stacks.ids.len()];
    stacks.ids.into_iter().for_each(|(places, id)| profile.stacks[id] = places);
}

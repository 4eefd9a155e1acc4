//! Guesses which further branches show the secret, through what the unprotected ones write.
//!
//! Taint follows data. A count that a secret loop leaves behind is no less secret, and a later branch on it leaks too.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::guesses::{Pointees, Secrecy, Taint};
use super::{Branch, Region};
use crate::facts::procedures::{CallGraph, Node, Program, Site};

/// The branch at a site, in each procedure that training entered and that holds it.
fn branches_at(program: &Program, site: Site) -> Vec<Branch> {
    let procedures = program.entries_around(site).into_iter().map(|entry| program.procedure(entry));
    let entered = procedures.filter(|procedure| procedure.nodes[0].ran);
    entered.filter_map(|procedure| Some((procedure.entry, procedure.node_at(site.address)?))).collect()
}

/// What a branch controls, over the nodes that `count`. `None` if only one of its ways does.
fn governed(program: &Program, (entry, id): Branch, counts: impl Fn(&Node) -> bool) -> Option<Region> {
    let procedure = program.procedure(entry);
    let ways = procedure.nodes[id].successors.iter().filter(|&&next| counts(&procedure.nodes[next])).count();
    let mut region = Region::governed_by(&procedure, id, counts).ok().filter(|_| ways > 1)?;
    // A loop has one way out, yet all that it changes depends on its count.
    if region.nodes.contains(&id) {
        for &inner in &region.nodes {
            region.difference.registers |= procedure.nodes[inner].effects.writes;
            let store = procedure.values.stores[inner];
            region.difference.slots.extend(store.and_then(|store| Some((store.slot?, store.size))));
        }
    }
    Some(region)
}

/// Adds all that a region calls, as a buffer's position shows how often it was refilled.
fn with_callees(program: &Program, pointees: &Pointees, mut region: Region) -> Region {
    let (mut seen, mut pending) =
        (BTreeSet::new(), vec![(region.procedure.clone(), Vec::from_iter(region.nodes.clone()))]);
    while let Some((procedure, nodes)) = pending.pop() {
        for id in nodes
            .into_iter()
            .filter(|&id| program.may_follow_leak(procedure.entry.module, &procedure.nodes[id]))
        {
            let callees = pointees.followed_callees(program, &procedure, id).into_iter();
            for callee in callees.filter(|&it| seen.insert(it)).map(|it| program.procedure(it)) {
                region.callees.push(callee.clone());
                pending.push((callee.clone(), Vec::from_iter(0..callee.nodes.len())));
            }
        }
    }
    region
}

/// Returns the branches that ran in training, and that may depend on the way that `open` ones went.
pub fn suspects(program: &Program, open: &BTreeSet<Site>) -> BTreeSet<Site> {
    let is_read = |site: &&Site| program.modules().any(|it| it.0 == site.module);
    let mut known: BTreeSet<_> =
        open.iter().filter(is_read).flat_map(|&site| branches_at(program, site)).collect();
    let seeds: BTreeSet<_> = known.iter().map(|branch| branch.0).collect();
    let (near, is_all) = CallGraph::new(program).around(&Vec::from_iter(seeds));
    let procedures: Vec<_> = near.into_iter().map(|entry| program.procedure(entry)).collect();
    let pointees = Pointees::find(program, &procedures);
    let regions = known.iter().filter_map(|&branch| governed(program, branch, |_| true));
    let mut writers: Vec<_> =
        regions.map(|region| Rc::new(with_callees(program, &pointees, region))).collect();
    loop {
        let steering = Secrecy::follow(program, &procedures, &pointees, &writers).steering;
        let derived = steering.into_iter().filter(|it| it.1.has(Taint::DERIVED)).map(|it| it.0);
        let ran = derived.filter(|&(entry, id)| program.procedure(entry).nodes[id].ran);
        let new: Vec<_> = ran.filter(|&branch| known.insert(branch)).collect();
        // In a large program, the guess would spread without end.
        if new.is_empty() || !is_all {
            break;
        }
        // A suspect answers neither for its callees nor for untrained paths, or soon all branches would be suspects.
        let region = |branch: Branch| {
            governed(program, branch, |node| node.ran && program.may_follow_leak(branch.0.module, node))
        };
        writers.extend(new.into_iter().filter_map(region).map(Rc::new));
    }
    let addresses = |(entry, id): Branch| {
        let all = program.procedure(entry).nodes[id].addresses.clone();
        all.into_iter().map(move |address| Site { address, ..entry })
    };
    known.into_iter().flat_map(addresses).collect()
}

//! Guesses which further branches show the secret, through what the unprotected ones write.
//!
//! Taint follows data. A count that a secret loop leaves behind is no less secret, and a later branch on it leaks too.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::guesses::{Pointees, Secrecy, Taint};
use super::{Branch, Region};
use crate::facts::procedures::{CallGraph, Program, Site};

/// The branch at a site, in each procedure that training entered and that holds it.
fn branches_at(program: &Program, site: Site) -> Vec<Branch> {
    let code = program.code(site.module);
    let blocks = code.graph.function_at(site.address).map_or(&[][..], |it| &code.graph.functions[it].blocks);
    let entries =
        blocks.iter().map(|&block| code.graph.address_of(block)).filter(|it| code.entered.contains(it));
    let branch = |address: u64| {
        let procedure = program.procedure(Site { address, ..site });
        Some((
            procedure.entry,
            procedure.nodes.iter().position(|node| node.addresses.contains(&site.address))?,
        ))
    };
    entries.filter_map(branch).collect()
}

/// Returns the branches that ran in training, and that may depend on the way that `open` ones went.
pub fn suspects(program: &Program, open: &BTreeSet<Site>) -> BTreeSet<Site> {
    let is_read = |site: &&Site| program.modules().any(|it| it.0 == site.module);
    let mut new: Vec<_> = open.iter().filter(is_read).flat_map(|&site| branches_at(program, site)).collect();
    let (calls, mut known) = (CallGraph::new(program), BTreeMap::new());
    while !new.is_empty() {
        for (entry, id) in new {
            known.insert((entry, id), Region::governed_by(&program.procedure(entry), id).ok().map(Rc::new));
        }
        let seeds: BTreeSet<_> = known.keys().map(|branch| branch.0).collect();
        let (near, is_all) = calls.around(&Vec::from_iter(seeds));
        let procedures: Vec<_> = near.into_iter().map(|entry| program.procedure(entry)).collect();
        let pointees = Pointees::find(program, &procedures);
        let writers: Vec<_> = known.values().flatten().cloned().collect();
        let steering = Secrecy::follow(program, &procedures, &pointees, &writers).steering;
        let is_new = |&(entry, id): &Branch| {
            program.procedure(entry).nodes[id].ran && !known.contains_key(&(entry, id))
        };
        new = steering
            .into_iter()
            .filter(|it| it.1.has(Taint::DERIVED))
            .map(|it| it.0)
            .filter(is_new)
            .collect();
        // In a large program, the guess would spread without end.
        if !is_all {
            known.extend(new.drain(..).map(|branch| (branch, None)));
        }
    }
    let sites = known.into_keys().flat_map(|(entry, id)| {
        program.procedure(entry).nodes[id]
            .addresses
            .clone()
            .into_iter()
            .map(move |address| Site { address, ..entry })
    });
    sites.collect()
}

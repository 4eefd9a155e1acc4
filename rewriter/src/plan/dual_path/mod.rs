//! Decides which branches are secret, and which of those can be protected.
//!
//! Protecting a branch makes more of them secret, so this goes round until nothing is added.

mod aftermath;
mod guesses;
mod refusal;
mod region;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::facts::procedures::{CallGraph, NodeId, Procedure, Program, Site};
pub use aftermath::suspects;
use guesses::{Pointees, Secrecy, Taint};
use refusal::MOST_DEPTH;
pub use refusal::{Obstacle, Refusal};
pub use region::{RED_ZONE, Region};

/// Code that both paths of a nested branch reach is copied for each, which can multiply.
const MOST_COPIED: usize = 50_000;

/// A node of the procedure with this entry.
pub type Branch = (Site, NodeId);

/// Why a branch counts as secret, from the weakest reason to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Evidence {
    /// It is in a region, training never ran it, and nothing says that it is public.
    Untrained,
    /// It may depend on what a region wrote.
    Derived,
    /// It is in a region, training never ran it, and a secret flows to it.
    Nested,
    /// Training saw it depend on a secret.
    Observed,
}

impl Evidence {
    pub fn is_sure(self) -> bool {
        self >= Self::Nested
    }
}

/// What a region may have chosen, and a later instruction shows.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    /// Of a call or a jump.
    Target,
    /// Of a load or a store.
    Address,
}

#[derive(Clone)]
pub struct Protected {
    pub region: Rc<Region>,
    depth: usize,
    copied: usize,
}

#[derive(Default)]
pub struct Plan {
    pub evidence: BTreeMap<Branch, Evidence>,
    pub verdicts: FxHashMap<Branch, Result<Protected, Refusal>>,
    pub choices: BTreeMap<Site, Choice>,
    /// Whether data was followed through only a part of what ran.
    pub is_partial: bool,
    regions: FxHashMap<Branch, Result<Rc<Region>, Refusal>>,
}

impl Plan {
    pub fn new(program: &Program) -> Self {
        let mut plan = Self::default();
        let calls = CallGraph::new(program);
        plan.observe(program, &calls);
        let has_region = |&&(entry, id): &&Branch| {
            Region::find(program, &Pointees::default(), &program.procedure(entry), id).is_ok()
        };
        let seeds: Vec<_> = plan.evidence.keys().filter(has_region).map(|branch| branch.0).collect();
        let (near, is_all) = calls.around(&seeds);
        plan.is_partial = !is_all;
        let mut procedures: Vec<_> = near.into_iter().map(|entry| program.procedure(entry)).collect();
        let mut pointees = Pointees::find(program, &procedures);
        let (mut writers, mut marked) = (Vec::new(), FxHashSet::default());
        loop {
            for &(entry, id) in plan.evidence.keys() {
                let find = || Region::find(program, &pointees, &program.procedure(entry), id).map(Rc::new);
                plan.regions.entry((entry, id)).or_insert_with(find);
            }
            plan.verdicts.clear();
            let branches: Vec<_> = plan.evidence.keys().copied().collect();
            let protected =
                branches.iter().filter_map(|&branch| Some((branch, plan.decide(branch).ok()?.region)));
            let new: Vec<_> =
                protected.filter(|(branch, _)| marked.insert(*branch)).map(|(_, region)| region).collect();
            if new.is_empty() {
                return plan;
            }
            let mut known: FxHashSet<_> = procedures.iter().map(|procedure| procedure.entry).collect();
            let count = procedures.len();
            procedures.extend(
                new.iter().flat_map(|region| &region.callees).filter(|it| known.insert(it.entry)).cloned(),
            );
            if procedures.len() > count {
                pointees = Pointees::find(program, &procedures);
            }
            writers.extend(new);
            plan.infer(program, &Secrecy::follow(program, &procedures, &pointees, &writers), &writers);
        }
    }

    pub fn region(&self, branch: Branch) -> Option<&Rc<Region>> {
        self.verdicts.get(&branch)?.as_ref().ok().map(|protected| &protected.region)
    }

    /// Takes the branches from the profile.
    fn observe(&mut self, program: &Program, calls: &CallGraph) {
        for (module, code) in program.modules() {
            let secret = &code.trained.secret_branches;
            let mut missing: BTreeSet<_> =
                secret.keys().filter(|&&it| code.graph.index_of(it).is_some()).collect();
            let mut entries = code
                .entered
                .iter()
                .copied()
                .filter(|&address| calls.has_secret_branch(Site { module, address }));
            // A branch that no entry leads to, as in an exception handler, starts a procedure itself.
            while let Some(address) = entries.next().or_else(|| missing.pop_first().copied()) {
                let procedure = program.procedure(Site { module, address });
                for (id, node) in procedure.nodes.iter().enumerate() {
                    for address in node.addresses.iter().filter(|address| secret.contains_key(address)) {
                        missing.remove(address);
                        self.evidence.insert((procedure.entry, id), Evidence::Observed);
                    }
                }
            }
        }
    }

    fn infer(&mut self, program: &Program, secrecy: &Secrecy, regions: &[Rc<Region>]) {
        self.choices.extend(&secrecy.choices);
        let contents = regions.iter().flat_map(|region| region.contents());
        let nested: FxHashSet<_> = contents.map(|(procedure, id)| (procedure.entry, id)).collect();
        for (&branch, taint) in &secrecy.steering {
            let procedure = program.procedure(branch.0);
            let node = &procedure.nodes[branch.1];
            // Training does not see the lengths that the stand-ins for `memcpy` and its kin are given.
            let is_unseen = nested.contains(&branch) && !node.ran;
            let is_stand_in = nested.contains(&branch) && node.callee().is_some();
            let evidence = match () {
                () if (is_unseen || is_stand_in) && taint.has(Taint::SECRET) => Evidence::Nested,
                () if taint.has(Taint::DERIVED) => Evidence::Derived,
                () if is_unseen && taint.has(Taint::UNKNOWN) => Evidence::Untrained,
                () => continue,
            };
            let known = self.evidence.entry(branch).or_insert(evidence);
            *known = evidence.max(*known);
        }
    }

    /// A region must not hold a secret branch that goes one way only: on a false path, a loop with a
    /// secret count may never end. A branch that is only suspected does not stop one that is sure.
    fn decide(&mut self, branch: Branch) -> Result<Protected, Refusal> {
        if let Some(verdict) = self.verdicts.get(&branch) {
            return verdict.clone();
        }
        self.verdicts.insert(branch, Err(Refusal::Recursion));
        let verdict = self.regions[&branch].clone().and_then(|region| {
            if let Some(exit) = self.suspected_loop_around(&region) {
                return Err(Refusal::InLoop(region.procedure.site_of(exit)));
            }
            if !self.evidence[&branch].is_sure() && region.guards_pointer() {
                return Err(Refusal::Guard);
            }
            let mut depth = 1;
            for (procedure, id) in region.contents() {
                let Some(&evidence) = self.evidence.get(&(procedure.entry, id)) else { continue };
                match self.decide((procedure.entry, id)) {
                    Ok(inner) => depth = depth.max(inner.depth + 1),
                    Err(_) if self.evidence[&branch].is_sure() && !evidence.is_sure() => {}
                    Err(cause @ Refusal::Nested(..)) => return Err(cause),
                    Err(cause) => return Err(Refusal::Nested(Box::new(cause), procedure.site_of(id))),
                }
            }
            let starts = &region.procedure.nodes[branch.1].successors;
            let inner = |id| self.verdicts.get(&(branch.0, id)).and_then(|verdict| verdict.as_ref().ok());
            let paths = starts.iter().flat_map(|&start| self.path(&region, start, region.join));
            let copied = paths.map(|id| 1 + inner(id).map_or(0, |inner| inner.copied)).sum();
            match () {
                () if depth > MOST_DEPTH => Err(Refusal::TooDeep),
                () if copied > MOST_COPIED => Err(Refusal::TooLarge),
                () => Ok(Protected { region, depth, copied }),
            }
        });
        self.verdicts.insert(branch, verdict.clone());
        verdict
    }

    /// A loop whose count depends on the same data leaks it anyway, as a sort does. More often the guess
    /// is wrong, and a region only refills an array that it uses as scratch space.
    fn suspected_loop_around(&self, region: &Region) -> Option<NodeId> {
        let procedure = &region.procedure;
        let own = self.evidence.range((procedure.entry, 0)..(procedure.entry, procedure.nodes.len()));
        let mut exits = own
            .filter(|(branch, evidence)| {
                **evidence == Evidence::Derived && matches!(self.regions[branch], Err(Refusal::Loop))
            })
            .map(|(branch, _)| branch.1)
            .take_while(|_| self.evidence[&(procedure.entry, region.branch)] == Evidence::Derived);
        exits.find(|&exit| {
            procedure.leading_to(Some(exit))[region.branch] && procedure.leading_to(Some(region.branch))[exit]
        })
    }

    /// The nodes of one path of a region, in which each nested region counts as its branch alone.
    pub fn path(&self, region: &Region, start: NodeId, join: NodeId) -> Vec<NodeId> {
        self.walk(&region.procedure, start, Some(join), |id| region.nodes.contains(&id))
    }

    /// The nodes that `start` leads to before `end`, in the order of their addresses.
    pub fn walk(
        &self,
        procedure: &Procedure,
        start: NodeId,
        end: Option<NodeId>,
        stays: impl Fn(NodeId) -> bool,
    ) -> Vec<NodeId> {
        let (mut found, mut pending) = (FxHashSet::default(), vec![start]);
        while let Some(id) = pending.pop() {
            if Some(id) != end && stays(id) && found.insert(id) {
                match self.region((procedure.entry, id)) {
                    Some(inner) => pending.push(inner.join_within(end)),
                    None => pending.extend(&procedure.nodes[id].successors),
                }
            }
        }
        let mut found: Vec<_> = found.into_iter().collect();
        found.sort_by_key(|&id| procedure.nodes[id].instruction.ip());
        found
    }
}

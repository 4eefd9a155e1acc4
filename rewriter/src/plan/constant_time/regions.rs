//! Finds the code that runs under a procedure's secret branches.

use rustc_hash::{FxHashMap, FxHashSet};
use tacit_profile::Kind;

use super::callees::{Callees, Target};
use super::knowledge::Knowledge;
use super::obstacles::{self, Refusal};
use crate::facts::procedures::{NodeId, Procedure, Site, Step};
use crate::plan::dual_path::Obstacle;

#[derive(Default)]
pub struct Regions {
    /// Each secret branch that is repaired, with the node at which its paths meet again.
    pub joins: FxHashMap<NodeId, NodeId>,
    /// The nodes between those.
    pub guarded: FxHashSet<NodeId>,
    /// The edges from there after which no join is reached, as to a failed assertion.
    pub dead_ends: FxHashSet<(NodeId, NodeId)>,
    pub refusals: Vec<(NodeId, Refusal)>,
}

impl Regions {
    pub fn find(callees: &Callees, knowledge: &Knowledge, procedure: &Procedure, call: Option<Site>) -> Self {
        let mut regions = Self::default();
        let leaks = |kind, node| knowledge.has(kind, procedure.entry.module, node, call);
        // The analysis is told that ranges overlap for all secrets or for none. That fails if they lie at secret
        // addresses, or if the test has turned out secret when it was made again.
        let overlap_is_secret = |id: NodeId| {
            let comparison = &procedure.nodes[procedure.nodes[id].successors[1]];
            leaks(Kind::Branch, &procedure.nodes[comparison.successors[0]])
                || procedure.nodes.iter().any(|node| leaks(Kind::Address, node))
        };
        for (id, node) in procedure.nodes.iter().enumerate() {
            if (leaks(Kind::Branch, node) || (callees.tests_overlap(procedure, id) && overlap_is_secret(id)))
                && let Err(refusal) = regions.add(callees, procedure, id)
            {
                regions.refusals.push((id, refusal));
            }
        }
        regions
    }

    fn add(&mut self, callees: &Callees, procedure: &Procedure, branch: NodeId) -> Result<(), Refusal> {
        let node = &procedure.nodes[branch];
        let form = Refusal::Form(node.instruction.mnemonic());
        if obstacles::of_instruction(procedure, branch).is_some() {
            return Err(form);
        }
        let join = match node.step {
            Step::Branch | Step::Switch(_) => procedure.join_of(branch).ok_or(Refusal::NoJoin)?,
            Step::Call { .. } if callees.targets(procedure, branch).is_err() => {
                return Err(Refusal::UnknownTarget);
            }
            Step::Call { .. } => *node.successors.first().ok_or(Refusal::NoJoin)?,
            Step::Plain if node.repeats() => node.successors[0],
            Step::Plain | Step::Return => return Err(form),
        };
        let (leads_there, mut nodes, mut dead_ends) =
            (procedure.leading_to(Some(join)), Vec::new(), Vec::new());
        if node.step == Step::Branch && !node.successors.iter().all(|&next| leads_there[next]) {
            return Err(Refusal::NoJoin);
        }
        let (mut pending, mut seen) = (vec![branch], FxHashSet::from_iter([join]));
        while let Some(id) = pending.pop() {
            for &next in &procedure.nodes[id].successors {
                if !leads_there[next] {
                    dead_ends.push((id, next));
                } else if seen.insert(next) {
                    pending.push(next);
                    nodes.push(next);
                }
            }
        }
        let own = matches!(node.step, Step::Call { .. }).then_some(branch);
        check_trained(
            callees,
            procedure,
            nodes.iter().copied().chain(own).collect(),
            &mut vec![procedure.entry],
            &mut FxHashSet::default(),
        )?;
        self.joins.insert(branch, join);
        self.guarded.extend(nodes);
        self.dead_ends.extend(dead_ends);
        Ok(())
    }
}

/// Fails if training ran, among these nodes or under their calls, what cannot run on an unwanted path.
fn check_trained(
    callees: &Callees,
    procedure: &Procedure,
    nodes: Vec<NodeId>,
    callers: &mut Vec<Site>,
    checked: &mut FxHashSet<Site>,
) -> Result<(), Refusal> {
    const DEEPEST: usize = 200;
    for id in nodes.into_iter().filter(|&id| procedure.nodes[id].ran) {
        let node = &procedure.nodes[id];
        // A tail call is a jump in the PLT, which has no source line.
        let jump = procedure.predecessors[id]
            .first()
            .filter(|_| matches!(node.step, Step::Call { is_tail: true, .. }));
        let holds = |obstacle| Refusal::Holds(obstacle, procedure.site_of(jump.copied().unwrap_or(id)));
        if let Some(obstacle) = obstacles::of_instruction(procedure, id) {
            return Err(holds(obstacle));
        }
        let targets =
            node.callee().map_or(Ok(Vec::new()), |_| callees.targets(procedure, id)).map_err(holds)?;
        // Which of a pointer's targets ran here is not known.
        for site in targets.into_iter().filter(|it| !matches!(it, Target::Pointed(_))).map(Target::site) {
            if callers.contains(&site) || callers.len() > DEEPEST {
                return Err(holds(Obstacle::Recursion));
            } else if checked.insert(site) {
                let callee = callees.program.procedure(site);
                callers.push(site);
                check_trained(
                    callees,
                    &callee,
                    (0..callee.nodes.len()).filter(|&id| callee.returns[id]).collect(),
                    callers,
                    checked,
                )?;
                callers.pop();
            }
        }
    }
    Ok(())
}

//! Merges equal instructions that have equal successors.

use std::hash::{Hash, Hasher};

use iced_x86::Instruction;
use rustc_hash::{FxHashMap, FxHasher};

use super::procedure::{Node, NodeId, Step};
use super::program::Code;

/// Nodes with the same likeness do the same from here on.
fn likeness(code: &Code, node: &Node, mut successors: Vec<NodeId>) -> (Instruction, Vec<NodeId>, u64) {
    let mut instruction = node.instruction;
    let address = instruction.ip();
    if instruction.is_jcc_short_or_near() {
        // Conditions come in pairs that differ in the opcode's lowest bit.
        if instruction.code().op_code().op_code() & 1 != 0 {
            instruction.negate_condition_code();
            successors.reverse();
        }
        instruction.as_near_branch();
        instruction.set_near_branch64(0);
    }
    let mut distinction = FxHasher::default();
    match &node.step {
        Step::Return => instruction = Node::exit().instruction,
        Step::Switch(cases) => cases.hash(&mut distinction),
        // Where a call stands decides which handler catches what it throws.
        Step::Call { .. } if code.handling.iter().any(|range| range.contains(&address)) => {
            address.hash(&mut distinction)
        }
        _ if instruction.is_invalid() => address.hash(&mut distinction),
        _ => {}
    }
    (instruction, successors, distinction.finish())
}

/// Merges nodes that are alike, and returns those that `first` leads to, in reverse postorder.
pub fn merge_tails(code: &Code, mut nodes: Vec<Node>, first: NodeId) -> Vec<Node> {
    let mut merged_into: Vec<_> = (0..nodes.len()).collect();
    let survivor = |merged_into: &[NodeId], mut id: NodeId| {
        while merged_into[id] != id {
            id = merged_into[id];
        }
        id
    };
    let (mut order, mut changed) = (postorder(&nodes, first), true);
    while std::mem::take(&mut changed) {
        let mut seen = FxHashMap::default();
        order.retain(|&id| {
            let successors = nodes[id].successors.iter().map(|&next| survivor(&merged_into, next)).collect();
            let twin = *seen.entry(likeness(code, &nodes[id], successors)).or_insert(id);
            if twin != id {
                let Node { addresses, live, ran, .. } = nodes[id].clone();
                nodes[twin].addresses.extend(addresses);
                nodes[twin].live |= live;
                nodes[twin].ran |= ran;
                (merged_into[id], changed) = (twin, true);
            }
            twin == id
        });
    }
    nodes
        .iter_mut()
        .flat_map(|node| &mut node.successors)
        .for_each(|next| *next = survivor(&merged_into, *next));
    let mut order = postorder(&nodes, survivor(&merged_into, first));
    order.reverse();
    let position: FxHashMap<_, _> = order.iter().enumerate().map(|(new, &old)| (old, new)).collect();
    let renumber = |&old: &NodeId| Node {
        successors: nodes[old].successors.iter().map(|next| position[next]).collect(),
        ..nodes[old].clone()
    };
    order.iter().map(renumber).collect()
}

fn postorder(nodes: &[Node], first: NodeId) -> Vec<NodeId> {
    let (mut order, mut seen) = (Vec::new(), vec![false; nodes.len()]);
    let mut path = vec![(first, nodes[first].successors.iter())];
    seen[first] = true;
    while let Some((id, successors)) = path.last_mut() {
        match successors.next_back() {
            Some(&next) if !std::mem::replace(&mut seen[next], true) => {
                path.push((next, nodes[next].successors.iter()))
            }
            Some(_) => {}
            None => {
                order.push(*id);
                path.pop();
            }
        }
    }
    order
}

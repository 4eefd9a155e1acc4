//! Finds the loops that make no calls.

use super::{BlockId, Graph};

/// The strongly connected components that contain a cycle, among the blocks reachable from `roots`.
pub fn loops(graph: &Graph, roots: impl Iterator<Item = BlockId>) -> Vec<Vec<BlockId>> {
    const UNSEEN: usize = 0;
    const DONE: usize = usize::MAX;
    // Tarjan's algorithm, numbering blocks by their depth on `open`.
    let mut lowest = vec![UNSEEN; graph.blocks.len()];
    let (mut open, mut found) = (Vec::new(), Vec::new());
    for root in roots {
        let mut path = Vec::new();
        let mut entering = (lowest[root] == UNSEEN).then_some(root);
        loop {
            if let Some(block) = entering.take() {
                open.push(block);
                lowest[block] = open.len();
                path.push((block, open.len(), graph.blocks[block].local_successors()));
            }
            let Some((block, depth, successors)) = path.last_mut() else { break };
            let (block, depth) = (*block, *depth);
            match successors.next() {
                Some(next) if lowest[next] == UNSEEN => entering = Some(next),
                Some(next) => lowest[block] = lowest[block].min(lowest[next]),
                None => {
                    path.pop();
                    if lowest[block] == depth {
                        let component = open.split_off(depth - 1);
                        component.iter().for_each(|&member| lowest[member] = DONE);
                        if component.len() > 1
                            || graph.blocks[block].local_successors().any(|next| next == block)
                        {
                            found.push(component);
                        }
                    } else if let Some(&(parent, ..)) = path.last() {
                        lowest[parent] = lowest[parent].min(lowest[block]);
                    }
                }
            }
        }
    }
    found
}

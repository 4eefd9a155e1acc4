//! Finds where the paths of a branch meet again.

use super::procedure::{NodeId, Procedure, Step};

impl Procedure {
    /// The first node that every way from `branch` to the procedure's end must pass. In a loop that never
    /// ends, that may be the branch itself. A `switch` may have cases that lead nowhere.
    pub fn join_of(&self, branch: NodeId) -> Option<NodeId> {
        let nodes = &self.nodes;
        // Without a return, the end is the branch's own next turn, or a call such as `exit`.
        let endings =
            |ran| (0..nodes.len()).filter(move |&id| nodes[id].successors.is_empty() && nodes[id].ran == ran);
        let ends: Vec<_> = match self.exit.filter(|_| self.returns[branch]) {
            Some(exit) => vec![exit],
            None => endings(true).chain([branch]).chain(endings(false)).collect(),
        };
        let mut reached = ends.into_iter().map(|end| (end, self.leading_to(Some(end))));
        let (end, _) = reached.find(|(_, leads)| {
            let mut leading = nodes[branch].successors.iter().map(|&next| leads[next]);
            if matches!(nodes[branch].step, Step::Switch(_)) {
                leading.any(|it| it)
            } else {
                leading.all(|it| it)
            }
        })?;

        // Take one way to the end. The join is its first node that no detour from an earlier one passes by.
        let mut onward = vec![None; nodes.len()];
        let mut queue = std::collections::VecDeque::from([end]);
        while let Some(id) = queue.pop_front() {
            for &from in &self.predecessors[id] {
                if onward[from].is_none() {
                    onward[from] = Some(id);
                    queue.push_back(from);
                }
            }
        }
        let mut way = Vec::from_iter(onward[branch]);
        while let Some(&last) = way.last().filter(|&&last| last != end) {
            way.extend(onward[last]);
        }
        let mut position = vec![None; nodes.len()];
        way.iter().enumerate().for_each(|(index, &id)| position[id] = Some(index));
        let (mut seen, mut furthest) = (vec![false; nodes.len()], 0);
        for (index, &from) in [branch].iter().chain(&way).enumerate() {
            let mut pending = nodes[from].successors.clone();
            while let Some(id) = pending.pop() {
                match position[id] {
                    Some(reached) => furthest = furthest.max(reached),
                    None if !std::mem::replace(&mut seen[id], true) => pending.extend(&nodes[id].successors),
                    None => {}
                }
            }
            if furthest == index {
                return way.get(index).copied();
            }
        }
        None
    }
}

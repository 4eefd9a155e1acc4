//! Puts steps in an order in which every edge leads forward, but for one from the end of each loop to its head.
//!
//! Paths that wait go on in this order, so they meet again as early as they can, and a loop ends before what follows it.

use std::ops::RangeInclusive;

use super::steps::{Op, Step, StepId, Steps};

struct Ordering<'a> {
    steps: &'a mut Steps,
    order: Vec<StepId>,
    /// As positions in the order.
    loops: Vec<RangeInclusive<usize>>,
}

/// Renumbers the steps, and returns each loop from its head to its latch.
pub fn arrange(steps: &mut Steps) -> Vec<RangeInclusive<StepId>> {
    let all: Vec<_> = (0..steps.all.len()).collect();
    let mut ordering = Ordering { steps, order: Vec::new(), loops: Vec::new() };
    ordering.place(&all);
    let Ordering { order, loops, .. } = ordering;
    let mut position = vec![0; order.len()];
    order.iter().enumerate().for_each(|(new, &old)| position[old] = new);
    let renumbered = order.iter().map(|&old| {
        let step = &steps.all[old];
        Step {
            next: step.next.iter().map(|&it| position[it]).collect(),
            join: step.join.map(|it| position[it]),
            ..step.clone()
        }
    });
    (steps.all, steps.first) = (renumbered.collect(), position[steps.first]);
    loops
}

impl Ordering<'_> {
    fn place(&mut self, members: &[StepId]) {
        for component in self.components(members).into_iter().rev() {
            let all = &mut self.steps.all;
            if let [only] = component[..]
                && !all[only].next.contains(&only)
            {
                self.order.push(only);
                continue;
            }
            // With a head on one of a secret branch's paths, the other would be a loop of its own.
            let head = *component.iter().find(|&&id| !all[id].is_guarded).unwrap_or(&component[0]);
            let latch = all.len();
            for &id in &component {
                all[id].next.iter_mut().filter(|next| **next == head).for_each(|next| *next = latch);
            }
            let blank = Step {
                effects: Default::default(),
                access: None,
                join: None,
                is_first_of_node: false,
                needs_repair: false,
                ..all[head].clone()
            };
            all.push(Step { op: Op::Latch, next: vec![head], ..blank });
            let start = self.order.len();
            self.order.push(head);
            self.place(&Vec::from_iter(component.into_iter().filter(|&id| id != head)));
            self.loops.push(start..=self.order.len());
            self.order.push(latch);
        }
    }

    /// Tarjan's strongly connected components of some steps: the last first, and each in the order of its discovery.
    fn components(&self, members: &[StepId]) -> Vec<Vec<StepId>> {
        const UNSEEN: usize = 0;
        const DONE: usize = usize::MAX;
        let mut numbers: rustc_hash::FxHashMap<_, _> = members.iter().map(|&id| (id, UNSEEN)).collect();
        let (mut open, mut components) = (Vec::new(), Vec::new());
        for &root in members {
            // Each with its successors so far, and the lowest number that they reach.
            let mut path = Vec::from_iter((numbers[&root] == UNSEEN).then_some((root, 0, DONE)));
            while let Some((id, followed, lowest)) = path.pop() {
                if followed == 0 {
                    open.push(id);
                    numbers.insert(id, open.len());
                }
                match self.steps.all[id]
                    .next
                    .iter()
                    .rev()
                    .nth(followed)
                    .map(|next| (*next, numbers.get(next)))
                {
                    Some((next, Some(&UNSEEN))) => path.extend([(id, followed + 1, lowest), (next, 0, DONE)]),
                    Some((_, number)) => path.push((id, followed + 1, lowest.min(*number.unwrap_or(&DONE)))),
                    None if lowest >= numbers[&id] => {
                        let component = open.split_off(numbers[&id] - 1);
                        numbers.extend(component.iter().map(|&member| (member, DONE)));
                        components.push(component);
                    }
                    None => path.last_mut().into_iter().for_each(|parent| parent.2 = parent.2.min(lowest)),
                }
            }
        }
        components
    }
}

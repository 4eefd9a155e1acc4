//! Chooses the functions through which data is followed.
//!
//! In a small program that is all that ran. In a large one the guesses about pointers would soon tie
//! everything together, so only the neighbours of the regions are taken.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::program::{Code, Program, Site};
use crate::facts::Exit;

const MOST_INSTRUCTIONS: usize = 20_000;

/// What training ran of one function, with the functions that it jumps to.
#[derive(Default)]
struct Outline {
    instructions: usize,
    has_secret_branch: bool,
    callees: Vec<Site>,
    callers: Vec<Site>,
}

pub struct CallGraph(FxHashMap<Site, Outline>);

impl CallGraph {
    pub fn new(program: &Program) -> Self {
        let mut outlines = FxHashMap::default();
        for (module, code) in program.modules() {
            let entries = code.entered.iter().map(|&address| Site { module, address });
            outlines.extend(entries.map(|entry| (entry, outline(program, code, entry))));
        }
        let calls =
            outlines.iter().flat_map(|(&caller, it)| it.callees.iter().map(move |&callee| (callee, caller)));
        let mut calls: Vec<_> = calls.collect();
        calls.sort_unstable();
        for (callee, caller) in calls {
            outlines.entry(callee).and_modify(|outline| outline.callers.push(caller));
        }
        Self(outlines)
    }

    pub fn has_secret_branch(&self, entry: Site) -> bool {
        self.0.get(&entry).is_some_and(|outline| outline.has_secret_branch)
    }

    /// The seeds, their callers and so on up, and what all those call, nearest first. It also says
    /// whether that is all of them.
    pub fn around(&self, seeds: &[Site]) -> (Vec<Site>, bool) {
        let mut queue: VecDeque<_> = seeds.iter().map(|&seed| (seed, true)).collect();
        let (mut chosen, mut seen, mut instructions) = (Vec::new(), FxHashSet::default(), 0);
        while let Some((entry, goes_up)) = queue.pop_front() {
            if instructions > MOST_INSTRUCTIONS && !seeds.contains(&entry) {
                return (chosen, false);
            }
            let outline = self.0.get(&entry);
            if goes_up && seen.insert((entry, true)) {
                queue.extend(outline.iter().flat_map(|it| &it.callers).map(|&caller| (caller, true)));
            }
            if seen.insert((entry, false)) {
                chosen.push(entry);
                instructions += outline.map_or(0, |outline| outline.instructions);
                queue.extend(outline.iter().flat_map(|it| &it.callees).map(|&callee| (callee, false)));
            }
        }
        (chosen, true)
    }
}

fn outline(program: &Program, code: &Code, entry: Site) -> Outline {
    let (graph, mut outline, mut seen) = (&code.graph, Outline::default(), FxHashSet::default());
    let mut pending =
        Vec::from_iter(graph.index_of(entry.address).map(|index| graph.block_containing(index)));
    while let Some(id) = pending.pop() {
        let block = &graph.blocks[id];
        if !code.ran[block.instructions.start] || !seen.insert(id) {
            continue;
        }
        let mut body = graph.instructions[block.instructions.clone()].iter();
        outline.instructions += body.len();
        outline.has_secret_branch |= body.any(|it| code.trained.secret_branches.contains_key(&it.ip()));
        if matches!(block.exit, Exit::Call(_) | Exit::IndirectCall | Exit::IndirectJump) {
            let callee = program.callee(entry.module, block);
            outline.callees.extend(callee.site());
            outline.callees.extend(program.further_callees(entry.module, graph.last_of(block), &callee));
        }
        if block.exit == Exit::IndirectJump && !graph.last_of(block).is_ip_rel_memory_operand() {
            pending.extend(&graph.functions[block.function].jump_targets);
        }
        pending.extend(block.local_successors().chain(block.next));
    }
    outline
}

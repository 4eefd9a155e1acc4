//! Finds the calls that can run on an unmarked stack, and the system calls that may give a static program memory.

use iced_x86::Mnemonic;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::facts::procedures::{
    Callee, NodeId, Procedure, Program, RAX, RSP, Site, Step, Value, inputs, members,
};
use crate::facts::{Exit, Gpr, Registers};

/// Changing the stack takes about 16 accesses to the marked one, so the callee must have many more.
const FEWEST_STACK_ACCESSES: u64 = 48;
const R11: Gpr = Gpr(11);

/// A direct call from code that uses secrets, under which training saw none used.
pub struct QuietCall {
    pub address: u64,
    pub target: u64,
    /// The registers that the callee may read, or that its caller expects it to keep.
    pub live: Registers,
}

/// What a function does with the stack, apart from its callees.
#[derive(Clone)]
struct Conduct {
    /// It follows the calling convention, and training saw it put no secret in its frame.
    is_quiet: bool,
    looks_at_callers_frame: bool,
    /// For each time that training entered it.
    stack_accesses: u64,
    callees: Vec<(Site, bool)>,
}

fn conduct(program: &Program, procedure: &Procedure) -> Conduct {
    let (values, code) = (&procedure.values, program.code(procedure.entry.module));
    // The values at entry have their registers' numbers.
    let is_callers = |value: u32| {
        value as usize != RSP && value < 16 && Registers::CALLEE_SAVED.intersects(Gpr(value as u8))
    };
    let saves = |id: NodeId| values.stores[id].is_some_and(|it| it.slot.is_some() && is_callers(it.value));
    let is_quiet = |id: NodeId| {
        let node = &procedure.nodes[id];
        let uses_callers = members(inputs(node)).any(|it| is_callers(values.before[id].registers[it]));
        let stores_secret =
            node.is_in(&code.trained.secret_stores) && values.stores[id].is_some_and(|it| it.slot.is_some());
        saves(id) || !(uses_callers || stores_secret)
    };
    let held = |id: NodeId| {
        (0..16).filter(|&it| it != RSP).filter_map(move |it| values.slot(values.after[id].registers[it]))
    };
    let looks_up = |id: NodeId| {
        let mut accessed = values.loads[id].iter().chain(&values.stores[id]).filter_map(|it| it.slot);
        let passes_on = matches!(
            procedure.nodes[id].step,
            Step::Call { callee: Callee::Pointer | Callee::Foreign(_), is_tail: true }
        );
        passes_on || accessed.any(|it| values.is_callers(it)) || held(id).any(|it| values.is_callers(it))
    };
    let ids = || 0..procedure.nodes.len();
    let has_array = ids().any(|id| held(id).next().is_some());
    let on_stack = |&id: &NodeId| {
        values.loads[id].iter().chain(&values.stores[id]).any(|it| has_array || it.slot.is_some())
    };
    let accesses: u64 =
        ids().filter(on_stack).map(|id| code.runs_of(procedure.nodes[id].instruction.ip())).sum();
    let calls = procedure.nodes.iter().filter_map(|node| {
        let is_tail = matches!(node.step, Step::Call { is_tail: true, .. });
        Some((node.callee()?.site()?, is_tail)).filter(|_| node.ran || is_tail)
    });
    Conduct {
        is_quiet: ids().all(is_quiet),
        looks_at_callers_frame: ids().any(looks_up),
        stack_accesses: accesses / code.runs_of(procedure.entry.address).max(1),
        callees: calls.collect(),
    }
}

pub struct QuietCalls<'a> {
    program: &'a Program<'a>,
    known: FxHashMap<Site, Conduct>,
}

impl<'a> QuietCalls<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        Self { program, known: FxHashMap::default() }
    }

    /// Whether a function and all that it calls may move, and gain by it.
    fn can_move(&mut self, entry: Site) -> bool {
        let (mut pending, mut seen, mut accesses) = (vec![(entry, true)], FxHashSet::default(), 0);
        while let Some((site, has_callers_frame)) = pending.pop() {
            if !seen.insert((site, has_callers_frame)) {
                continue;
            }
            let it = self
                .known
                .entry(site)
                .or_insert_with(|| conduct(self.program, &self.program.procedure(site)));
            if !it.is_quiet || (has_callers_frame && it.looks_at_callers_frame) {
                return false;
            }
            accesses += it.stack_accesses;
            pending
                .extend(it.callees.iter().map(|&(callee, is_tail)| (callee, is_tail && has_callers_frame)));
        }
        accesses >= FEWEST_STACK_ACCESSES
    }

    pub fn of_module(&mut self, module: usize) -> Vec<QuietCall> {
        let code = self.program.code(module);
        let (graph, reached) = (&code.graph, &code.trained.reached_by_secret);
        let with_secrets: FxHashSet<_> = reached.iter().filter_map(|&it| graph.function_at(it)).collect();
        let mut calls = Vec::new();
        for block in graph.blocks.iter().filter(|block| with_secrets.contains(&block.function)) {
            let (Exit::Call(Some(target)), call) = (block.exit, graph.last_of(block)) else { continue };
            let live = code.live[graph.blocks[target].instructions.start];
            if code.ran[block.instructions.end - 1]
                && !reached.contains(&call.ip())
                && call.len() == 5
                && !live.intersects(Registers::FLAGS | R11)
                && self.program.callee(module, block).site().is_some_and(|callee| self.can_move(callee))
            {
                calls.push(QuietCall { address: call.ip(), target: call.near_branch64(), live });
            }
        }
        calls
    }
}

/// The system calls whose number is one of `numbers`, or is not known.
pub fn system_calls(program: &Program, module: usize, numbers: &[i64]) -> Vec<u64> {
    let graph = &program.code(module).graph;
    let calls = graph.instructions.iter().enumerate().filter(|(_, it)| it.mnemonic() == Mnemonic::Syscall);
    let may_matter = |&(index, call): &(usize, &iced_x86::Instruction)| {
        let first = graph.functions[graph.blocks[graph.block_containing(index)].function].blocks[0];
        let procedure = program.procedure(Site { module, address: graph.address_of(first) });
        let id = procedure.nodes.iter().position(|node| node.addresses.contains(&call.ip()));
        let number = id.map(|id| &procedure.values.all[procedure.values.before[id].registers[RAX] as usize]);
        !matches!(number, Some(Value::Constant(number)) if !numbers.contains(number))
    };
    calls.filter(may_matter).map(|(_, call)| call.ip()).collect()
}

//! Finds the functions of a crypto library that compute on secrets, as opposed to managing what threads share.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashSet;

use crate::facts::{Block, BlockId, Exit, Facts, Graph, Provenance};

/// How the names of functions start that synchronise threads.
const SYNCHRONISING: [&[u8]; 4] = [b"pthread_", b"mtx_", b"sem_", b"sched_yield"];

/// How much a function has to do with cryptographic arithmetic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Involvement {
    /// It takes a lock or uses an atomic instruction, so it may work on what other threads see.
    Synchronises,
    Apart,
    /// It calls a function that mixes, or is called by one. It keeps a number's length, say.
    Helps,
    Mixes,
}

impl Involvement {
    /// Whether a store of such a function can be taken for no lock-free one. Those write an `int` or a pointer.
    pub fn rules_out_race(self, store: &Instruction, value: Provenance) -> bool {
        let (bytes, is_copy) = (store.memory_size().size(), value == Provenance::Copied);
        match self {
            _ if store.is_ip_rel_memory_operand() => false,
            Self::Synchronises => false,
            Self::Apart => bytes < 4 || (!is_copy && (bytes == 8 || store.memory_index() != Register::None)),
            Self::Helps => bytes < 8 || !is_copy,
            Self::Mixes => true,
        }
    }
}

/// The block that this one calls or jumps to directly.
fn target(block: &Block) -> Option<BlockId> {
    if let Exit::Call(target) | Exit::Jump(target) = block.exit { target } else { None }
}

/// Each direct call or jump from one of the module's functions to another, through the PLT too.
fn calls(graph: &Graph) -> Vec<(usize, usize)> {
    let call = |block: &Block| {
        let target = target(block)?;
        let callee = graph.import_behind(target).map_or(Some(target), |import| Some(import.own?.0))?;
        Some((block.function, graph.blocks[callee].function))
    };
    graph.blocks.iter().filter_map(call).filter(|(caller, callee)| caller != callee).collect()
}

fn is_atomic(instruction: &Instruction) -> bool {
    instruction.has_lock_prefix()
        || instruction.mnemonic() == Mnemonic::Mfence
        || (instruction.mnemonic() == Mnemonic::Xchg && instruction.op0_kind() == OpKind::Memory)
}

/// One for each function.
pub fn find(facts: &Facts, results: &[Provenance]) -> Vec<Involvement> {
    let (graph, calls) = (&facts.graph, calls(&facts.graph));
    let with_callers = |marked: Vec<bool>| {
        let mut more = marked.clone();
        calls.iter().for_each(|&(caller, callee)| more[caller] |= marked[callee]);
        more
    };
    let having = |is_wanted: &dyn Fn(usize) -> bool| -> Vec<bool> {
        graph.functions.iter().map(|function| graph.indices_of(function).any(is_wanted)).collect()
    };
    let is_synchronising = |name: &[u8]| SYNCHRONISING.iter().any(|start| name.starts_with(start));
    let slots: FxHashSet<_> = (facts.linkage.relocations(&facts.image))
        .filter_map(|(slot, symbol, _)| is_synchronising(symbol?.name).then_some(slot))
        .collect();
    let mut synchronises = having(&|index| {
        let instruction = &graph.instructions[index];
        is_atomic(instruction)
            || (instruction.is_ip_rel_memory_operand()
                && slots.contains(&instruction.ip_rel_memory_address()))
    });
    for block in &graph.blocks {
        let import = target(block).and_then(|stub| graph.import_behind(stub));
        synchronises[block.function] |= import.is_some_and(|import| slots.contains(&import.slot));
    }
    // A lock is usually taken through a wrapper.
    let synchronises = with_callers(synchronises);

    let mixes = having(&|index| results[index] == Provenance::Mixed);
    let mut helps = with_callers(mixes.clone());
    calls.iter().for_each(|&(caller, callee)| helps[callee] |= mixes[caller]);
    let involvement = |function: usize| match () {
        () if synchronises[function] => Involvement::Synchronises,
        () if mixes[function] => Involvement::Mixes,
        () if helps[function] => Involvement::Helps,
        () => Involvement::Apart,
    };
    (0..graph.functions.len()).map(involvement).collect()
}

//! Decides which stores draw fresh masks.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use tacit_abi::{RED_ZONE, tls};

use super::copies::CopyRoutines;
use super::suspicion::suspects;
use super::{Action, Form, Freshness, Knowledge, memory_operand};
use crate::facts::{Facts, FrameUse, Gpr, Graph, Registers};

fn writes_memory(instruction: &Instruction) -> bool {
    match Form::of(instruction) {
        Form::Store | Form::Update => true,
        Form::Stack => instruction.mnemonic() == Mnemonic::Push || memory_operand(instruction).is_some(),
        Form::String | Form::Selective => {
            matches!(instruction.op0_kind(), OpKind::MemoryESRDI | OpKind::Memory)
        }
        _ => false,
    }
}

/// Whether the instruction saves a register for its caller, whose value may be a secret in any run.
/// `position` counts the function's instructions before it.
fn saves_register(instruction: &Instruction, frame: &FrameUse, position: usize) -> bool {
    const PROLOGUE: usize = 12;
    let is_callee_saved = |register: Register| {
        register.is_gpr64() && (Registers::CALLEE_SAVED - Gpr::RSP).intersects(Gpr::of(register))
    };
    match instruction.mnemonic() {
        Mnemonic::Push => is_callee_saved(instruction.op0_register()),
        Mnemonic::Mov => {
            position < PROLOGUE && frame.contains(instruction) && is_callee_saved(instruction.op1_register())
        }
        _ => false,
    }
}

/// Gives each store its freshness. Returns how many are fresh although training saw no secret there.
pub fn decide(
    actions: &mut [Action],
    facts: &Facts,
    knowledge: Knowledge,
    runs: &[u64],
    mask_all: bool,
) -> usize {
    let (graph, trained) = (&facts.graph, knowledge.trained);
    let suspects = suspects(&facts.image, graph, &facts.linkage, knowledge, runs);
    let mut presumed = 0;
    for ((function, is_suspect), frame) in graph.functions.iter().zip(suspects).zip(&facts.stack_frames) {
        let sets_direction =
            |instruction: &Instruction| matches!(instruction.mnemonic(), Mnemonic::Std | Mnemonic::Popfq);
        let may_run_backwards = graph.instructions_of(function).any(sets_direction);
        let may_see_secrets = is_suspect || mask_all;
        for (position, index) in graph.indices_of(function).enumerate() {
            let instruction = &graph.instructions[index];
            let action = &mut actions[index];
            action.may_run_backwards = may_run_backwards;
            action.expects_no_mask = !may_see_secrets;
            action.is_private = frame.is_private(instruction);
            if !may_see_secrets || !writes_memory(instruction) {
                continue;
            }
            let is_atomic = trained.atomic_stores.contains(&instruction.ip());
            let without_tearing = if action.is_private { Freshness::Always } else { Freshness::WhileAlone };
            if trained.secret_stores.contains_key(&instruction.ip()) {
                action.freshness = if is_atomic { without_tearing } else { Freshness::Always };
            } else if !is_atomic
                && (mask_all || runs[index] == 0 || saves_register(instruction, frame, position))
            {
                action.freshness = without_tearing;
                presumed += 1;
            }
        }
    }
    presumed
}

/// The kernel reads and changes robust and priority-inheriting mutexes unasked, and knows no masks. So
/// `pthread_mutex_init` removes them, and the functions that link robust mutexes into a list add none.
pub fn leave_mutexes_plain(actions: &mut [Action], facts: &Facts) {
    let graph = &facts.graph;
    let names_pending_mutex = |instruction: &Instruction| {
        (instruction.segment_prefix(), instruction.memory_base()) == (Register::FS, Register::None)
            && instruction.memory_displacement64() == u64::from(tls::ROBUST_PENDING)
    };
    let initialisers: Vec<_> = facts
        .symbols()
        .filter(|symbol| symbol.is_defined && symbol.name == b"pthread_mutex_init")
        .filter_map(|symbol| graph.function_at(symbol.address))
        .collect();
    for (id, function) in graph.functions.iter().enumerate() {
        let is_initialiser = initialisers.contains(&id);
        if !is_initialiser && !graph.instructions_of(function).any(names_pending_mutex) {
            continue;
        }
        for index in graph.indices_of(function) {
            if !facts.stack_frames[id].contains(&graph.instructions[index]) {
                actions[index].freshness = Freshness::Public;
                actions[index].is_private = is_initialiser;
            }
        }
    }
}

/// Has `memcpy` and its kin follow their source. That applies to every variant if training saw any copy a
/// secret, as another processor picks another.
pub fn follow_sources(actions: &mut [Action], facts: &Facts) {
    let graph = &facts.graph;
    let copies = CopyRoutines::find(&facts.image, graph, facts.symbols());
    let indices = || copies.blocks.iter().flat_map(|&block| graph.blocks[block].instructions.clone());
    let firsts = || copies.entries.iter().map(|&entry| graph.blocks[entry].instructions.start);
    // The look at the source is part of the first instruction's template, and a jump has none.
    let can_look = firsts().all(|index| graph.instructions[index].flow_control() == FlowControl::Next);
    if !can_look || indices().all(|index| actions[index].freshness == Freshness::Public) {
        return;
    }
    for index in indices().filter(|&index| writes_memory(&graph.instructions[index])) {
        let action = &mut actions[index];
        action.freshness = if action.is_private { Freshness::Always } else { Freshness::AsSource };
    }
    for index in firsts() {
        actions[index].starts_copy = true;
    }
}

/// Has the first of each run of public pushes clear the masks of them all.
pub fn group_pushes(actions: &mut [Action], graph: &Graph) {
    for block in &graph.blocks {
        let mut first = None;
        for index in block.instructions.clone() {
            let instruction = &graph.instructions[index];
            let action = &mut actions[index];
            if instruction.code() == Code::Push_r64
                && action.expects_no_mask
                && action.freshness == Freshness::Public
            {
                action.slots_to_clear = Some(0);
                let count = actions[*first.get_or_insert(index)].slots_to_clear.get_or_insert(0);
                *count += 1;
                // Beyond the red zone, a signal handler could mask a slot again.
                first = first.filter(|_| u32::from(*count) < RED_ZONE / 8);
            } else if Form::of(instruction) != Form::Unchanged
                || graph.effects[index].writes.intersects(Gpr::RSP)
            {
                first = None;
            }
        }
    }
}

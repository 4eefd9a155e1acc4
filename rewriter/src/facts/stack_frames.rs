//! Which stores go to a stack frame that no other thread can reach.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::{Exit, Gpr, Graph, Groups};

/// How a function, with the parts that were split off it, uses its stack frame.
#[derive(Clone, Copy, Default)]
pub struct FrameUse {
    has_frame_pointer: bool,
    /// Its address is put in another register, or in memory.
    escapes: bool,
}

fn sets_frame_pointer(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Mov
        && (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP)
}

/// Joins each function with the parts that only jumps lead to, which run in its frame.
fn frame_sharers(graph: &Graph) -> Groups {
    let mut is_whole = vec![false; graph.functions.len()];
    for block in &graph.blocks {
        if let Exit::Call(Some(callee)) = block.exit {
            is_whole[graph.blocks[callee].function] = true;
        }
    }
    for (function, whole) in graph.functions.iter().zip(&mut is_whole) {
        // A pointer to a later block may be a label of the function that this part was split off.
        *whole |= function.blocks.first().is_some_and(|&first| graph.blocks[first].is_pointed_to);
    }
    let mut groups = Groups::new(graph.functions.len());
    for (id, function) in graph.functions.iter().enumerate() {
        let jumps = function.blocks.iter().flat_map(|&block| graph.blocks[block].local_successors());
        for target in jumps.chain(function.jump_targets.iter().copied()) {
            let other = graph.blocks[target].function;
            if !is_whole[other] || !graph.blocks[target].is_entry {
                groups.join(id, other);
            }
        }
    }
    groups
}

impl FrameUse {
    /// One for each function.
    pub fn of_all(graph: &Graph) -> Vec<Self> {
        let mut groups = frame_sharers(graph);
        let mut members = vec![Vec::new(); graph.functions.len()];
        for (id, function) in graph.functions.iter().enumerate() {
            members[groups.root(id)].extend(&function.blocks);
        }
        let of_group = |blocks: &Vec<usize>| {
            Self::of(graph, blocks.iter().flat_map(|&block| graph.blocks[block].instructions.clone()))
        };
        let uses: Vec<_> = members.iter().map(of_group).collect();
        (0..uses.len()).map(|id| uses[groups.root(id)]).collect()
    }

    fn of(graph: &Graph, indices: impl Iterator<Item = usize> + Clone) -> Self {
        let instructions = || indices.clone().map(|index| &graph.instructions[index]);
        let keeps_frame_pointer = |index: usize| {
            let instruction = &graph.instructions[index];
            !graph.effects[index].writes.intersects(Gpr::RBP)
                || sets_frame_pointer(instruction)
                || matches!(instruction.mnemonic(), Mnemonic::Pop | Mnemonic::Leave)
        };
        let prologues = instructions().filter(|it| sets_frame_pointer(it)).count();
        let has_frame_pointer = prologues > 0 && indices.clone().all(keeps_frame_pointer);
        let is_frame = |register: Register| {
            register == Register::RSP || (has_frame_pointer && register == Register::RBP)
        };
        let takes_address = |instruction: &Instruction| match instruction.mnemonic() {
            Mnemonic::Push => instruction.op0_register() == Register::RSP,
            Mnemonic::Xchg => (0..2).any(|operand| is_frame(instruction.op_register(operand))),
            _ if instruction.op0_kind() == OpKind::Register && is_frame(instruction.op0_register()) => false,
            Mnemonic::Lea => is_frame(instruction.memory_base()) || is_frame(instruction.memory_index()),
            _ => (1..instruction.op_count()).any(|operand| is_frame(instruction.op_register(operand))),
        };
        // Each prologue pushes the caller's frame pointer. Any further push passes this frame's.
        let pushes =
            instructions().filter(|it| it.mnemonic() == Mnemonic::Push && it.op0_register() == Register::RBP);
        let escapes = instructions().any(takes_address) || (has_frame_pointer && pushes.count() > prologues);
        Self { has_frame_pointer, escapes }
    }

    pub fn contains(&self, store: &Instruction) -> bool {
        let base = store.memory_base();
        matches!(store.mnemonic(), Mnemonic::Push | Mnemonic::Pushfq)
            || (store.segment_prefix() == Register::None
                && (base == Register::RSP || (self.has_frame_pointer && base == Register::RBP)))
    }

    /// Whether no other thread can be using the bytes that `store` writes. A push fills a new slot.
    pub fn is_private(&self, store: &Instruction) -> bool {
        matches!(store.mnemonic(), Mnemonic::Push | Mnemonic::Pushfq)
            || (self.contains(store) && !self.escapes)
    }
}

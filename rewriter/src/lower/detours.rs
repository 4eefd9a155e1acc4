//! Takes only some instructions through a `Lower`, for a pass that leaves the rest of a module where it is.

use std::ops::Range;

use iced_x86::Code::{Jmp_rel32_64, Jmp_rm64, Lea_r64_m, Mov_rm64_r64, Pop_r64, Push_r64, Retnq};
use iced_x86::{Instruction, Register};
use rustc_hash::FxHashMap;

use super::assembler::{Assembler, Label, Memory, Target, emit};
use super::{Entrances, Lower, Original, Outcome, Stretch};
use crate::facts::falls_through;
use crate::facts::procedures::Code;
use crate::plan::Detours;

/// The new code of one detour.
pub struct Diverted {
    /// The address of its first original instruction.
    pub original: u64,
    pub entrance: Label,
    pub extent: Range<usize>,
}

/// Where each instruction that has moved now is.
pub struct Moved(FxHashMap<u64, Label>);

impl Moved {
    pub fn new(asm: &mut Assembler, detours: &Detours) -> Self {
        let moved = detours.all.values().flat_map(|detour| detours.moved(detour));
        Self(moved.map(|instruction| (instruction.ip(), asm.new_label())).collect())
    }

    /// For an instruction that has moved.
    pub fn label_of(&self, instruction: &Instruction) -> Label {
        self.0[&instruction.ip()]
    }

    pub fn place_of(&self, address: u64) -> Target {
        self.0.get(&address).map_or(Target::Original(address), |&label| Target::Label(label))
    }

    /// Emits an original instruction anew. A call returns to the original code, where unwinding finds its way.
    pub fn copy(&self, asm: &mut Assembler, code: &Code, instruction: &Instruction) {
        if instruction.is_jcc_short_or_near() || instruction.is_jmp_short_or_near() {
            asm.branch(instruction.code().as_near_branch(), self.place_of(instruction.near_branch64()));
        } else if instruction.is_call_near() || instruction.is_call_near_indirect() {
            emit!(asm, Lea_r64_m, Register::RSP, Memory::at(Register::RSP, -8).data());
            emit!(asm, Push_r64, Register::RAX);
            asm.load_address(Register::RAX, Target::Original(instruction.next_ip()));
            emit!(asm, Mov_rm64_r64, Memory::at(Register::RSP, 8).data(), Register::RAX);
            emit!(asm, Pop_r64, Register::RAX);
            if instruction.is_call_near() {
                return asm.branch(Jmp_rel32_64, self.place_of(instruction.near_branch64()));
            }
            let mut jump = *instruction;
            jump.set_code(Jmp_rm64);
            if jump.memory_base() == Register::RSP {
                jump.set_memory_displacement64(jump.memory_displacement64().wrapping_add(8));
                jump.set_memory_displ_size(1);
            }
            asm.put(jump);
        } else if instruction.is_ip_rel_memory_operand() || instruction.code() == Retnq {
            asm.put(*instruction);
        } else {
            asm.bytes(code.image.bytes(instruction.ip(), instruction.len() as u64));
        }
    }
}

/// Copies each instruction that moves, after whatever a hook puts before it.
pub struct Hooked<'a, Hook> {
    asm: &'a mut Assembler,
    code: &'a Code<'a>,
    moved: &'a Moved,
    hook: Hook,
}

impl<'a, Hook: FnMut(&mut Assembler, &Instruction)> Hooked<'a, Hook> {
    pub fn new(asm: &'a mut Assembler, code: &'a Code<'a>, moved: &'a Moved, hook: Hook) -> Self {
        Self { asm, code, moved, hook }
    }
}

impl<Hook: FnMut(&mut Assembler, &Instruction)> Lower for Hooked<'_, Hook> {
    fn assembler(&mut self) -> &mut Assembler {
        self.asm
    }

    fn enter(&mut self, stretch: Stretch) -> Entrances {
        let label = self.moved.label_of(&self.code.graph.instructions[stretch.first.index]);
        Entrances { outer: label, body: label }
    }

    fn instruction(&mut self, original: Original) -> Outcome {
        let instruction = &self.code.graph.instructions[original.index];
        self.asm.bind(self.moved.label_of(instruction));
        (self.hook)(self.asm, instruction);
        self.moved.copy(self.asm, self.code, instruction);
        if self.asm.failed { Outcome::Failed } else { Outcome::Done }
    }

    fn leave(&mut self, last: Original, _: bool) {
        let last = &self.code.graph.instructions[last.index];
        if falls_through(last) {
            self.asm.jump(self.moved.place_of(last.next_ip()));
        }
    }
}

/// In order of address.
pub fn divert(code: &Code, detours: &Detours, lower: &mut impl Lower) -> Vec<Diverted> {
    let original = |index: usize| {
        let block = code.graph.block_containing(index);
        let live = code.liveness.through(&code.graph, block);
        let position = index - code.graph.blocks[block].instructions.start;
        Original { block, index, live_before: live[position], live_after: live[position + 1] }
    };
    let mut all = Vec::new();
    for indices in detours.all.values().map(|detour| detour.instructions.clone()) {
        let (start, first) = (lower.assembler().position(), original(indices.start));
        let entrances = lower.enter(Stretch { first, is_fallen_into: false, is_hot_loop: false });
        for index in indices.clone() {
            let is_whole = matches!(lower.instruction(original(index)), Outcome::Done | Outcome::Borrows);
            lower.assembler().failed |= !is_whole;
        }
        lower.leave(original(indices.end - 1), false);
        all.push(Diverted {
            original: code.graph.instructions[first.index].ip(),
            entrance: entrances.outer,
            extent: start..lower.assembler().position(),
        });
    }
    all
}

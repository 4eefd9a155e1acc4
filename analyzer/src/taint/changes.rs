//! What a block has done to its registers so far, which says whether a capture of one still holds, and what it has
//! yet to do with the flags.

use iced_x86::{Instruction, InstructionInfo, Mnemonic, Register};
use rustc_hash::FxHashMap;

use super::builder::writes;

#[derive(Default)]
pub struct Changes {
    /// How far rsp has moved since it was last captured.
    pub stack_moved: u64,
    /// The `RflagsBits` that the rest of the block reads of those that the present instruction leaves.
    pub flags_read_later: u32,
    /// For each whole register, the address that follows the last instruction to write it.
    written: FxHashMap<Register, u64>,
    /// The same, for an instruction that writes all vectors and opmasks.
    all_restored: u64,
}

impl Changes {
    /// The earliest address at which a capture of this register has its present value.
    pub fn last_of(&self, register: Register) -> u64 {
        let own = self.written.get(&register.full_register()).copied().unwrap_or(0);
        if register.is_gpr() { own } else { own.max(self.all_restored) }
    }

    pub fn add(&mut self, instruction: &Instruction, info: &InstructionInfo) {
        let step = stack_step(instruction);
        self.stack_moved = self.stack_moved.wrapping_add(step.unwrap_or(0));
        let written = info.used_registers().iter().filter(|used| writes(used.access()));
        for register in written.map(|used| used.register().full_register()) {
            if register != Register::RSP || step.is_none() {
                self.written.insert(register, instruction.next_ip());
            }
        }
        if instruction.is_save_restore_instruction() {
            self.all_restored = instruction.next_ip();
        }
    }
}

/// What an instruction adds to rsp, if it is one after which the tracer does not capture that again.
fn stack_step(instruction: &Instruction) -> Option<u64> {
    let is_on_stack_pointer = instruction.op0_register() == Register::RSP;
    let constant = instruction.try_immediate(1).ok().filter(|_| is_on_stack_pointer);
    match instruction.mnemonic() {
        Mnemonic::Pop if is_on_stack_pointer => None,
        Mnemonic::Push | Mnemonic::Pop => Some(instruction.stack_pointer_increment() as u64),
        Mnemonic::Add => constant,
        Mnemonic::Sub => constant.map(u64::wrapping_neg),
        _ => None,
    }
}

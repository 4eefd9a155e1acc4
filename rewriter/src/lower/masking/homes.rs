//! Templates for the slots that the plan has given homes, and the moves between those and the stack frame.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use tacit_abi::{masks, tls};

use super::access::{Value, vector_load, vector_store};
use super::operands::{is_high_byte, with_memory, with_register};
use super::stack::top;
use super::{BySize, Freshness, Masker, Step};
use crate::facts::{Gpr, Slot, SlotSet, Vector};
use crate::lower::assembler::{Memory, emit};
use crate::plan::{Action, Class, Form, Home, Household, register_class};

fn salted(number: u8) -> Memory {
    Memory::thread(tls::salted_slot(number.into()))
}

/// Which slots of a frame to move, while the stack pointer is at some depth.
#[derive(Clone, Copy)]
pub struct Removal<'a> {
    pub household: &'a Household,
    pub slots: SlotSet,
    pub depth: i32,
}

impl Removal<'_> {
    fn places(&self) -> impl Iterator<Item = (Memory, usize, Home)> {
        let place =
            |(slot, home): (Slot, Home)| (top((slot.offset + self.depth).into()), slot.bytes.into(), home);
        self.household.homes_in(self.slots).map(place)
    }
}

impl Masker<'_> {
    /// The template of an instruction whose slot has this home.
    pub(super) fn at_home(&mut self, step: Step, form: Form, home: Home) {
        let instruction = step.instruction;
        if home == Home::InPlace {
            return self.asm.put(*instruction);
        } else if form != Form::Stack {
            return self.access_home(instruction, form, home);
        }
        let (slot, register) = (top(0).data(), instruction.op0_register());
        let (access, form, stack) = match (instruction.mnemonic(), instruction.op0_kind()) {
            (Mnemonic::Push, OpKind::Register) => {
                (Instruction::with2(Code::Mov_rm64_r64, slot, register), Form::Store, top(-8))
            }
            (Mnemonic::Push, _) => {
                let constant = instruction.immediate(0) as i32;
                (Instruction::with2(Code::Mov_rm64_imm32, slot, constant), Form::Store, top(-8))
            }
            (Mnemonic::Leave, _) => {
                emit!(self.asm, Code::Mov_r64_rm64, Register::RSP, Register::RBP);
                (Instruction::with2(Code::Mov_r64_rm64, Register::RBP, slot), Form::Load, top(8))
            }
            _ => (Instruction::with2(Code::Mov_r64_rm64, register, slot), Form::Load, top(8)),
        };
        self.access_home(&access.expect("a move takes these operands"), form, home);
        emit!(self.asm, Code::Lea_r64_m, Register::RSP, stack.data());
    }

    fn access_home(&mut self, instruction: &Instruction, form: Form, home: Home) {
        let bytes = instruction.memory_size().size();
        let other = instruction.op_register(u32::from(form == Form::Store));
        let is_move =
            instruction.mnemonic() == Mnemonic::Mov && other.is_gpr() && !is_high_byte(other) && bytes >= 4;
        match (home, form) {
            (Home::Salted(number), Form::Load) => self.asm.put(with_memory(instruction, salted(number))),
            (Home::Salted(number), Form::Store) => {
                self.salt(number);
                self.asm.put(with_memory(instruction, salted(number)));
            }
            (_, Form::Load) if is_move => self.fetch(Gpr::of(other), home, bytes),
            (_, Form::Store) if is_move => self.deposit(home, Gpr::of(other), bytes),
            _ => {
                let value = self.stand_in(instruction);
                if form != Form::Store {
                    self.fetch(value, home, bytes.max(4));
                }
                let size =
                    if let Some(Class::General(size)) = register_class(instruction) { size } else { bytes };
                self.asm.put(with_register(instruction, value.sized(size)));
                if form != Form::Load {
                    self.flags_matter = true;
                    self.deposit(home, value, bytes);
                }
            }
        }
    }

    /// Loads 4 or 8 bytes from a home that is not in place.
    fn fetch(&mut self, to: Gpr, home: Home, bytes: usize) {
        let transfer = if bytes == 8 { Code::VEX_Vmovq_rm64_xmm } else { Code::VEX_Vmovd_rm32_xmm };
        match home {
            Home::Vector(vector) => emit!(self.asm, transfer, to.sized(bytes), vector.xmm()),
            Home::Salted(number) => {
                emit!(self.asm, BySize::LOAD.of(bytes), to.sized(bytes), salted(number).data())
            }
            Home::InPlace => unreachable!("the instruction runs as it is"),
        }
    }

    fn deposit(&mut self, home: Home, value: Gpr, bytes: usize) {
        let transfer = if bytes == 8 { Code::VEX_Vmovq_xmm_rm64 } else { Code::VEX_Vmovd_xmm_rm32 };
        match home {
            Home::Vector(vector) => emit!(self.asm, transfer, vector.xmm(), value.sized(bytes)),
            Home::Salted(number) => {
                self.salt(number);
                emit!(self.asm, BySize::STORE.of(bytes), salted(number).data(), value.sized(bytes));
            }
            Home::InPlace => unreachable!("the instruction runs as it is"),
        }
    }

    /// Fills a block with fresh bytes, of which the word that is stored next leaves at least eight.
    fn salt(&mut self, number: u8) {
        let salt = self.briefly(|masker| masker.salt_for(number));
        self.asm.bytes(&masks::SALT);
        emit!(self.asm, vector_store(16), salted(number).data(), salt.xmm());
    }

    /// As a function starts, or a call returns to it.
    pub(super) fn park_spares(&mut self, household: &Household) {
        household
            .spares
            .iter()
            .for_each(|&(register, vector)| self.deposit(Home::Vector(vector), register, 8));
    }

    /// Brings the frame up to date, and gives the spare registers back. The homes stay as they are.
    pub(super) fn move_out(&mut self, removal: Removal) {
        let private = Action { freshness: Freshness::Always, is_private: true, ..Action::default() };
        let action = std::mem::replace(&mut self.action, private);
        for (place, bytes, home) in removal.places() {
            self.briefly(|masker| match home {
                Home::InPlace => masker.clear_mask(place, bytes),
                Home::Vector(register) => {
                    masker.store_vector(place, Value { register, is_spare: false }, bytes)
                }
                Home::Salted(number) => {
                    let value = masker.vector();
                    emit!(masker.asm, vector_load(bytes), value.xmm(), salted(number).data());
                    masker.store_vector(place, Value::spare(value), bytes);
                }
            });
        }
        self.action = action;
        self.settle();
        for &(register, vector) in &removal.household.spares {
            self.fetch(register, Home::Vector(vector), 8);
        }
    }

    /// Fills the homes from the frame, which a callee may have changed.
    pub(super) fn move_in(&mut self, removal: Removal) {
        self.park_spares(removal.household);
        for (place, bytes, home) in removal.places() {
            self.briefly(|masker| match home {
                Home::InPlace if masker.flags_matter => masker.unmask_slot(place, bytes),
                Home::InPlace => masker.if_masked(place, bytes, |it| it.unmask_slot(place, bytes), |_| {}),
                Home::Vector(vector) => masker.load_vector(vector, place, bytes),
                Home::Salted(number) => {
                    let value = masker.decoded_slot(place, bytes);
                    masker.salt(number);
                    emit!(masker.asm, vector_store(bytes), salted(number).data(), value.xmm());
                }
            });
        }
        self.settle();
    }

    fn decoded_slot(&mut self, place: Memory, bytes: usize) -> Vector {
        let value = self.vector();
        self.load_vector(value, place, bytes);
        value
    }

    fn unmask_slot(&mut self, place: Memory, bytes: usize) {
        let value = self.decoded_slot(place, bytes);
        emit!(self.asm, vector_store(bytes), place.data(), value.xmm());
        self.clear_mask(place, bytes);
    }
}

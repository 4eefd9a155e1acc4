//! Encodes instructions, and the comparisons and writes of taint that replays are made of.
//!
//! Every method returns `None` if something does not fit, and the block then goes without new code.

use std::mem::offset_of;

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};
use rustc_hash::FxHashMap;

use super::{Outcome, State};
use crate::taint::replay::Selection;

// The arguments of `super::Code`, which stay where they arrive.
pub const STATE: Register = Register::RDI;
pub const RUN: Register = Register::RSI;
pub const REGISTERS: Register = Register::RDX;
pub const PAGES: Register = Register::RCX;
pub const ENTRIES: Register = Register::R8;
pub const END: Register = Register::R9;
/// Holds an address, or a pointer into shadow memory.
pub const ADDRESS: Register = Register::RAX;
pub const SCRATCH: Register = Register::R10;
pub const SECOND_SCRATCH: Register = Register::R11;

/// An offset in the arena. Code is emitted last step first, so every jump has a known target.
pub type Label = u32;
/// The arena starts with code that stops without having applied anything.
pub const STOP: Label = 0;

pub fn at(base: Register, offset: usize) -> MemoryOperand {
    MemoryOperand::with_base_displ(base, offset as i64)
}

pub struct Emitter<'a> {
    encoder: Encoder,
    pub here: Label,
    state: &'a mut State,
    constants: &'a mut FxHashMap<u128, usize>,
}

impl<'a> Emitter<'a> {
    pub(super) fn new(here: Label, state: &'a mut State, constants: &'a mut FxHashMap<u128, usize>) -> Self {
        Self { encoder: Encoder::new(64), here, state, constants }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.encoder.take_buffer()
    }

    pub fn emit(&mut self, instruction: Result<Instruction, IcedError>) -> Option<()> {
        let encoded = instruction.and_then(|it| self.encoder.encode(&it, self.here.into()));
        debug_assert!(encoded.is_ok(), "{encoded:?}");
        self.here += encoded.ok()? as Label;
        Some(())
    }

    pub fn jump(&mut self, code: Code, target: Label) -> Option<()> {
        self.emit(Instruction::with_branch(code, target.into()))
    }

    pub fn load(&mut self, to: Register, from: MemoryOperand) -> Option<()> {
        self.emit(Instruction::with2(Code::Mov_r64_rm64, to, from))
    }

    /// Returns to the caller, with a `Stop` at the current run.
    pub fn stop(&mut self, outcome: Outcome) -> Option<()> {
        self.emit(Instruction::with2(Code::Mov_r64_rm64, Register::RAX, RUN))?;
        self.emit(Instruction::with2(Code::Mov_r32_imm32, Register::EDX, outcome.encode()))?;
        self.emit(Ok(Instruction::with(Code::Retnq)))
    }

    pub fn constant(&mut self, value: u128) -> Option<MemoryOperand> {
        let index = self.constants.get(&value).copied().unwrap_or(self.constants.len());
        *self.state.constants.get_mut(index)? = value;
        self.constants.insert(value, index);
        Some(at(STATE, offset_of!(State, constants) + index * size_of::<u128>()))
    }

    pub fn add(&mut self, to: Register, value: u64) -> Option<()> {
        if value == 0 {
            Some(())
        } else {
            self.with_constant([Code::Add_rm64_imm32, Code::Add_r64_rm64], to, value)
        }
    }

    /// Applies an operation with a constant. The codes are its forms for an immediate and for memory.
    pub fn with_constant(&mut self, [short, long]: [Code; 2], register: Register, value: u64) -> Option<()> {
        match i32::try_from(value as i64) {
            Ok(small) => self.emit(Instruction::with2(short, register, small)),
            Err(_) => {
                let large = self.constant(value.into())?;
                self.emit(Instruction::with2(long, register, large))
            }
        }
    }

    /// Jumps if a flag of the state is not as expected.
    pub fn expect_flag(&mut self, offset: usize, expected: bool, otherwise: Label) -> Option<()> {
        self.emit(Instruction::with2(Code::Cmp_rm8_imm8, at(STATE, offset), i32::from(expected)))?;
        self.jump(Code::Jne_rel32_64, otherwise)
    }

    /// Jumps unless the bytes at `base + offset` have this taint. It reads within the selection's type.
    pub fn expect(
        &mut self,
        base: Register,
        offset: usize,
        bytes: Selection<u128>,
        otherwise: Label,
    ) -> Option<()> {
        if bytes.mask == 0 {
            return Some(());
        }
        // A narrow read can take its value from a narrow write that is still on its way.
        let (first, last) = (bytes.mask.trailing_zeros() as usize / 8, bytes.mask.ilog2() as usize / 8);
        let width = [1, 2, 4, 8, 16].into_iter().find(|width| first / width == last / width)?;
        let skipped = first / width * width;
        let [mask, taint] = [bytes.mask, bytes.taint].map(|it| it >> (8 * skipped));
        let place = at(base, offset + skipped);
        let is_whole = mask.count_ones() as usize == 8 * width;
        match width {
            1 if is_whole => self.emit(Instruction::with2(Code::Cmp_rm8_imm8, place, taint as u32))?,
            4 if is_whole => self.emit(Instruction::with2(Code::Cmp_rm32_imm32, place, taint as u32))?,
            8 if is_whole && taint as i64 == i64::from(taint as i32) => {
                self.emit(Instruction::with2(Code::Cmp_rm64_imm32, place, taint as i32))?
            }
            8 if is_whole => {
                self.emit(Instruction::with2(Code::Mov_r64_imm64, SCRATCH, taint as u64))?;
                self.emit(Instruction::with2(Code::Cmp_r64_rm64, SCRATCH, place))?;
            }
            1 if taint == 0 => self.emit(Instruction::with2(Code::Test_rm8_imm8, place, mask as u32))?,
            4 if taint == 0 => self.emit(Instruction::with2(Code::Test_rm32_imm32, place, mask as u32))?,
            1 | 2 | 4 => {
                let load = [Code::Movzx_r32_rm8, Code::Movzx_r32_rm16, Code::Mov_r32_rm32][width / 2];
                self.emit(Instruction::with2(load, Register::R10D, place))?;
                if !is_whole {
                    self.emit(Instruction::with2(Code::And_rm32_imm32, Register::R10D, mask as u32))?;
                }
                self.emit(Instruction::with2(Code::Cmp_rm32_imm32, Register::R10D, taint as u32))?;
            }
            8 => {
                let (mask, taint) = (self.constant(mask)?, self.constant(taint)?);
                self.load(SCRATCH, place)?;
                self.emit(Instruction::with2(Code::And_r64_rm64, SCRATCH, mask))?;
                self.emit(Instruction::with2(Code::Cmp_r64_rm64, SCRATCH, taint))?;
            }
            _ => {
                let (mask, taint, vector) = (self.constant(mask)?, self.constant(taint)?, Register::XMM0);
                self.emit(Instruction::with2(Code::VEX_Vmovdqu_xmm_xmmm128, vector, place))?;
                self.emit(Instruction::with3(Code::VEX_Vpxor_xmm_xmm_xmmm128, vector, vector, taint))?;
                self.emit(Instruction::with2(Code::VEX_Vptest_xmm_xmmm128, vector, mask))?;
            }
        }
        self.jump(Code::Jne_rel32_64, otherwise)
    }

    /// Gives the bytes at `base + offset` this taint, and touches no others.
    pub fn write(&mut self, base: Register, offset: usize, mut bytes: Selection<u128>) -> Option<()> {
        while bytes.mask != 0 {
            let skipped = bytes.mask.trailing_zeros() / 8 * 8;
            let bits = 1 << (bytes.mask >> skipped).trailing_ones().ilog2();
            let part = u128::MAX >> (u128::BITS - bits);
            let (place, taint) = (at(base, offset + skipped as usize / 8), bytes.taint >> skipped & part);
            match bits {
                8 => self.emit(Instruction::with2(Code::Mov_rm8_imm8, place, taint as u32))?,
                16 => self.emit(Instruction::with2(Code::Mov_rm16_imm16, place, taint as u32))?,
                32 => self.emit(Instruction::with2(Code::Mov_rm32_imm32, place, taint as u32))?,
                64 if taint as i64 == i64::from(taint as i32) => {
                    self.emit(Instruction::with2(Code::Mov_rm64_imm32, place, taint as i32))?
                }
                64 => {
                    let taint = self.constant(taint)?;
                    self.load(SCRATCH, taint)?;
                    self.emit(Instruction::with2(Code::Mov_rm64_r64, place, SCRATCH))?;
                }
                _ => {
                    let taint = self.constant(taint)?;
                    self.emit(Instruction::with2(Code::VEX_Vmovdqu_xmm_xmmm128, Register::XMM0, taint))?;
                    self.emit(Instruction::with2(Code::VEX_Vmovdqu_xmmm128_xmm, place, Register::XMM0))?;
                }
            }
            bytes.mask &= !(part << skipped);
        }
        Some(())
    }
}

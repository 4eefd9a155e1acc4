//! Registers and flags for the new code to work with.

use iced_x86::Code::*;
use iced_x86::{Code, MemoryOperand, Register, RflagsBits};

use super::{Emitter, frame};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Memory, emit};

/// Each with the instruction that saves it, and its bit in what `sahf` takes.
const FLAGS: [(u32, Code, u32); 4] = [
    (RflagsBits::SF, Sets_rm8, 7),
    (RflagsBits::ZF, Sete_rm8, 6),
    (RflagsBits::PF, Setp_rm8, 2),
    (RflagsBits::CF, Setb_rm8, 0),
];
const OVERFLOW_BYTE: i64 = 4;
const NEARBY_STEPS: usize = 8;

pub fn word(offset: i64) -> MemoryOperand {
    Memory::at(Register::RSP, offset).data()
}

pub fn spill_of(register: Gpr) -> i64 {
    frame::SPILLS + 8 * i64::from(register.0)
}

/// What has been put aside.
#[derive(Clone, Default)]
pub struct Borrowed {
    pub registers: Vec<Gpr>,
    pub flags: Registers,
}

impl Emitter<'_, '_> {
    /// What the present step, and the paths that wait meanwhile, expect to find in registers.
    pub(super) fn in_use(&self) -> Registers {
        let paths = &self.repair.paths;
        paths.live[self.at] | paths.left_in_place(&paths.waiting[self.at])
    }

    /// Takes registers other than `reserved`, and puts aside those of them that are `in_use`.
    pub(super) fn borrow<const N: usize>(
        &mut self,
        in_use: Registers,
        reserved: Registers,
    ) -> ([Gpr; N], Borrowed) {
        let mut free: Vec<_> =
            (0..16).map(Gpr).filter(|&it| it != Gpr::RSP && !reserved.intersects(it)).collect();
        // Putting aside what nearby steps compute with would lengthen their chain of dependencies.
        let nearby =
            self.repair.steps.all.iter().skip(self.at.saturating_sub(NEARBY_STEPS)).take(2 * NEARBY_STEPS);
        let busy = nearby.fold(Registers::NONE, |all, step| all | step.effects.touched());
        free.sort_by_key(|&register| (in_use.intersects(register), (in_use & busy).intersects(register)));
        let taken: [Gpr; N] = std::array::from_fn(|index| free[index]);
        let registers: Vec<_> = taken.into_iter().filter(|&it| in_use.intersects(it)).collect();
        registers.iter().for_each(|&it| emit!(self.asm, Mov_rm64_r64, word(spill_of(it)), it.full()));
        (taken, Borrowed { registers, flags: Registers::NONE })
    }

    /// As `borrow`, for code before the present step that changes the flags.
    pub(super) fn borrow_with_flags<const N: usize>(&mut self, reserved: Registers) -> ([Gpr; N], Borrowed) {
        let (taken, borrowed) = self.borrow(self.in_use(), reserved | self.step().effects.touched());
        (taken, Borrowed { flags: self.save_flags(self.repair.paths.live[self.at]), ..borrowed })
    }

    pub(super) fn give_back(&mut self, borrowed: &Borrowed) {
        self.restore_flags(borrowed.flags, frame::FLAGS);
        borrowed
            .registers
            .iter()
            .for_each(|&it| emit!(self.asm, Mov_r64_rm64, it.full(), word(spill_of(it))));
    }

    /// Saves each flag by itself, so that a secret one does not make the others look secret. Returns which there are.
    pub(super) fn save_flags(&mut self, live: Registers) -> Registers {
        let all = FLAGS.into_iter().map(|it| (it.0, it.1)).chain([(RflagsBits::OF, Seto_rm8)]);
        for (byte, (_, set)) in
            (0..).zip(all).filter(|(_, (flag, _))| live.intersects(Registers::flags(*flag)))
        {
            emit!(self.asm, set, word(frame::FLAGS + byte));
        }
        live & Registers::FLAGS
    }

    pub(super) fn restore_flags(&mut self, saved: Registers, from: i64) {
        if !saved.intersects(Registers::FLAGS) {
            return;
        }
        emit!(self.asm, Mov_rm64_r64, word(spill_of(Gpr::RSP)), Register::RAX);
        emit!(self.asm, Xor_r32_rm32, Register::EAX, Register::EAX);
        for (byte, (_, _, bit)) in (0..).zip(FLAGS).filter(|(_, it)| saved.intersects(Registers::flags(it.0)))
        {
            emit!(self.asm, Mov_r8_rm8, Register::AL, word(from + byte));
            emit!(self.asm, Shl_rm8_imm8, Register::AL, bit);
            emit!(self.asm, Or_r8_rm8, Register::AH, Register::AL);
        }
        if saved.intersects(Registers::flags(RflagsBits::OF)) {
            // This overflows if `seto` gave 1.
            emit!(self.asm, Mov_r8_rm8, Register::AL, word(from + OVERFLOW_BYTE));
            emit!(self.asm, Add_AL_imm8, Register::AL, 0x7f);
        }
        emit!(self.asm, Sahf);
        emit!(self.asm, Mov_r64_rm64, Register::RAX, word(spill_of(Gpr::RSP)));
    }

    pub(super) fn set(&mut self, offset: i64, value: i64) {
        emit!(self.asm, Mov_rm64_imm32, word(offset), value as i32);
    }

    /// Loads 1, 2, 4 or 8 bytes, extended with zeros.
    pub(super) fn load(&mut self, to: Gpr, from: MemoryOperand, bytes: usize) {
        match bytes {
            1 => emit!(self.asm, Movzx_r32_rm8, to.dword(), from),
            2 => emit!(self.asm, Movzx_r32_rm16, to.dword(), from),
            4 => emit!(self.asm, Mov_r32_rm32, to.dword(), from),
            _ => emit!(self.asm, Mov_r64_rm64, to.full(), from),
        }
    }

    pub(super) fn store(&mut self, to: MemoryOperand, from: Gpr, bytes: usize) {
        self.asm.put(crate::plan::constant_time::operands::store(to, from.sized(bytes)));
    }
}

/// Some bytes as pieces that a general register can hold: each with its distance from the first.
pub fn pieces(bytes: usize) -> impl Iterator<Item = (i64, usize)> {
    let piece = move |done: usize| (done < bytes).then(|| (done as i64, 1 << (bytes - done).min(8).ilog2()));
    std::iter::successors(piece(0), move |&(at, size)| piece(at as usize + size))
}

//! Divisions that take the same time for all operands, and that trap only on the wanted path.

use iced_x86::Code::*;
use iced_x86::Register::{AH, AL, EAX, EDX, RAX, RDX};
use iced_x86::{Instruction, MemoryOperand};

use super::scratch::{Borrowed, spill_of, word};
use super::{Emitter, Role, frame};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::emit;

const HIGH: Gpr = Gpr(2);

impl Emitter<'_, '_> {
    /// Loads 1, 2, 4 or 8 bytes, extended as a division of that kind does.
    fn load_operand(&mut self, to: Gpr, from: MemoryOperand, bytes: usize, is_signed: bool) {
        let extending = match bytes {
            1 if is_signed => Movsx_r64_rm8,
            2 if is_signed => Movsx_r64_rm16,
            4 if is_signed => Movsxd_r64_rm32,
            _ => return self.load(to, from, bytes),
        };
        self.asm.try_put(Instruction::with2(extending, to.full(), from));
    }

    /// Puts a result where the division would, and leaves what that would of the register.
    fn put_result(&mut self, to: Gpr, from: Gpr, bytes: usize) {
        let code = match bytes {
            2 => Mov_r16_rm16,
            4 => Mov_r32_rm32,
            _ => Mov_r64_rm64,
        };
        emit!(self.asm, code, to.sized(bytes), from.sized(bytes));
    }

    pub(super) fn divide(&mut self, bytes: usize, is_signed: bool) {
        if let (Some(&divisor), 4, false) = (self.repair.divisors.get(&self.at), bytes, is_signed) {
            return self.by_exact_reciprocal(divisor);
        }
        let ([first, second, third], borrowed) = self.borrow_with_flags(Registers::from(Gpr::RAX) | HIGH);
        match self.repair.divisors.get(&self.at) {
            Some(&divisor) => {
                self.by_reciprocal(divisor, bytes, is_signed, [first, second, third], &borrowed)
            }
            None => self.bit_by_bit(bytes, is_signed, [first, second], &borrowed),
        }
        // A division leaves no flag defined.
        self.give_back(&Borrowed { flags: Registers::NONE, ..borrowed });
    }

    fn bit_by_bit(&mut self, bytes: usize, is_signed: bool, [low, high]: [Gpr; 2], borrowed: &Borrowed) {
        self.load_operand(low, word(frame::CARRIED), bytes, is_signed);
        self.store(word(frame::CARRIED), low, 8);
        self.store(word(frame::ADDRESS), Gpr::RAX, 8);
        if bytes > 1 {
            self.store(word(frame::ADDRESS + bytes as i64), HIGH, bytes);
        }
        if bytes < 8 {
            self.load_operand(low, word(frame::ADDRESS), 2 * bytes, is_signed);
            self.store(word(frame::ADDRESS), low, 8);
            emit!(self.asm, Sar_rm64_imm8, low.full(), 63);
            emit!(self.asm, And_rm64_imm8, low.full(), -i32::from(is_signed));
            self.store(word(frame::START), low, 8);
        }
        self.set(frame::SIZE, 8 * bytes as i64);
        self.set(frame::MODE, -i64::from(is_signed));
        self.call(self.shared.routines.divide);
        self.load(low, word(frame::FOUND), 8);
        emit!(self.asm, Not_rm64, low.full());
        emit!(self.asm, Test_rm64_r64, word(frame::WANTED), low.full());
        self.escape_unless_zero(Role::Faults, borrowed);
        if bytes == 1 {
            emit!(self.asm, Mov_r8_rm8, AL, word(frame::ADDRESS));
            return emit!(self.asm, Mov_r8_rm8, AH, word(frame::START));
        }
        for (to, through, from) in [(Gpr::RAX, low, frame::ADDRESS), (HIGH, high, frame::START)] {
            self.load(through, word(from), 8);
            self.put_result(to, through, bytes);
        }
    }

    /// For 32 bits without a sign, a reciprocal of 64 that is rounded up gives the quotient at once.
    fn by_exact_reciprocal(&mut self, divisor: u32) {
        let ([dividend], borrowed) = self.borrow_with_flags(Registers::from(Gpr::RAX) | HIGH);
        self.load(dividend, word(frame::CARRIED), 4);
        emit!(self.asm, Xor_rm32_imm32, dividend.dword(), divisor);
        emit!(self.asm, Or_r32_rm32, dividend.dword(), EDX);
        emit!(self.asm, Test_rm64_r64, word(frame::WANTED), dividend.full());
        self.escape_unless_zero(Role::PastTable, &borrowed);

        emit!(self.asm, Mov_r32_rm32, dividend.dword(), EAX);
        emit!(self.asm, Mov_r64_imm64, RAX, u64::MAX / u64::from(divisor) + 1);
        emit!(self.asm, Mul_rm64, dividend.full());
        emit!(self.asm, Mov_r32_rm32, EAX, EDX);
        emit!(self.asm, Imul_r32_rm32_imm32, EDX, EDX, -(divisor as i32));
        emit!(self.asm, Add_r32_rm32, EDX, dividend.dword());
        self.give_back(&Borrowed { flags: Registers::NONE, ..borrowed });
    }

    /// The product with the reciprocal, rounded down, falls short of the quotient by at most one.
    fn by_reciprocal(
        &mut self,
        divisor: u32,
        bytes: usize,
        is_signed: bool,
        [rest, sign, spare]: [Gpr; 3],
        borrowed: &Borrowed,
    ) {
        let [low, high] = [Gpr::RAX, HIGH].map(|register| word(spill_of(register)));
        self.store(low, Gpr::RAX, 8);
        self.store(high, HIGH, 8);
        // The divisor must be the one that was expected, and the dividend no more than its low word.
        self.load_operand(rest, low, bytes, is_signed);
        self.load_operand(spare, high, bytes, is_signed);
        if is_signed {
            emit!(self.asm, Mov_r64_rm64, sign.full(), rest.full());
            emit!(self.asm, Sar_rm64_imm8, sign.full(), 63);
            emit!(self.asm, Xor_r64_rm64, spare.full(), sign.full());
            emit!(self.asm, Xor_r64_rm64, rest.full(), sign.full());
            emit!(self.asm, Sub_r64_rm64, rest.full(), sign.full());
        }
        emit!(self.asm, Xor_rm64_imm32, word(frame::CARRIED), divisor as i32);
        emit!(self.asm, Or_r64_rm64, spare.full(), word(frame::CARRIED));
        emit!(self.asm, Test_rm64_r64, word(frame::WANTED), spare.full());
        self.escape_unless_zero(Role::PastTable, borrowed);

        emit!(self.asm, Mov_r64_imm64, RAX, u64::MAX / u64::from(divisor));
        emit!(self.asm, Mul_rm64, rest.full());
        emit!(self.asm, Imul_r64_rm64_imm32, RAX, RDX, divisor as i32);
        emit!(self.asm, Sub_r64_rm64, rest.full(), RAX);
        emit!(self.asm, Mov_r64_rm64, RAX, rest.full());
        emit!(self.asm, Sub_rm64_imm32, RAX, divisor as i32);
        emit!(self.asm, Cmovae_r64_rm64, rest.full(), RAX);
        emit!(self.asm, Sbb_rm64_imm8, RDX, -1);
        emit!(self.asm, Mov_r64_rm64, spare.full(), RDX);
        for result in [spare, rest].into_iter().filter(|_| is_signed) {
            emit!(self.asm, Xor_r64_rm64, result.full(), sign.full());
            emit!(self.asm, Sub_r64_rm64, result.full(), sign.full());
        }
        if bytes == 2 {
            self.load(Gpr::RAX, low, 8);
            self.load(HIGH, high, 8);
        }
        self.put_result(Gpr::RAX, spare, bytes);
        self.put_result(HIGH, rest, bytes);
    }
}

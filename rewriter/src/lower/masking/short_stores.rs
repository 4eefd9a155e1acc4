//! Secret stores of one or two bytes. So few mask bits repeat often, so such a store re-masks the aligned word around
//! it, unless another thread could be using that word.

use iced_x86::{Code, Register};

use super::access::Value;
use super::{BySize, Level, Masker};
use crate::facts::{Gpr, Vector};
use crate::lower::assembler::{Memory, Target, emit};

/// The registers of one such store.
#[derive(Clone, Copy)]
struct Short {
    to: Memory,
    value: Value<Gpr>,
    bytes: usize,
    mask: Vector,
    spare: Gpr,
}

impl Masker<'_> {
    pub(super) fn store_short(&mut self, to: Memory, value: Value<Gpr>, bytes: usize) {
        let store = Short { to, value, bytes, mask: self.unshared_mask(), spare: self.gpr() };
        if self.options.level != Level::Enhanced {
            return self.store_narrowly(store);
        }
        // Borrowed before the paths part, these stay so for the next store, and each path can have them for nothing.
        let [address, _] = self.briefly(|masker| masker.widening_registers(store));
        let (may_widen, owned_words) = (self.asm.new_label(), self.action.owned_words);
        let with_company = |masker: &mut Self| {
            if owned_words != 0 {
                emit!(masker.asm, Code::Lea_r32_m, address.dword(), to.data());
                // The test takes its position modulo 32.
                emit!(
                    masker.asm,
                    Code::Mov_r32_imm32,
                    store.spare.dword(),
                    u32::from(owned_words) * 0x1111_1111
                );
                emit!(masker.asm, Code::Bt_rm32_r32, store.spare.dword(), address.dword());
                masker.asm.branch(Code::Jb_rel32_64, Target::Label(may_widen));
            }
            masker.store_narrowly(store);
        };
        let alone = |masker: &mut Self| {
            masker.asm.bind(may_widen);
            if bytes == 1 {
                return masker.store_in_word(store, 0, 1);
            }
            emit!(masker.asm, Code::Lea_r32_m, address.dword(), to.plus(1).data());
            emit!(masker.asm, Code::Test_rm8_imm8, address.sized(1), 3);
            masker.fork(
                Code::Je_rel32_64,
                |it| it.store_in_two_words(store),
                |it| it.store_in_word(store, 0, 2),
            );
        };
        if owned_words == 0b1111 { alone(self) } else { self.unless_alone(to, with_company, alone) }
    }

    /// One for the word's address, and one for the change to its data.
    fn widening_registers(&mut self, Short { to, value, bytes, .. }: Short) -> [Gpr; 2] {
        let is_spare = value.is_spare && bytes == 1 && !to.uses(value.register);
        [self.gpr(), if is_spare { value.register } else { self.gpr() }]
    }

    fn store_narrowly(&mut self, Short { to, value, bytes, mask, spare }: Short) {
        emit!(self.asm, Code::VEX_Vmovd_rm32_xmm, spare.dword(), mask.xmm());
        self.store_consuming(to, value.register, spare, bytes);
    }

    fn store_in_two_words(&mut self, store: Short) {
        let [unwritable, done] = [(); 2].map(|()| self.asm.new_label());
        // The second byte must not fault once the first has been written.
        self.require_writable(store.to, 2, unwritable);
        (0..2).for_each(|byte| self.isolated(|masker| masker.store_in_word(store, byte, 1)));
        self.asm.jump(Target::Label(done));
        self.asm.bind(unwritable);
        self.isolated(|masker| masker.store_narrowly(store));
        self.asm.bind(done);
    }

    /// Stores `bytes` of the value, from its byte `first` on. They must lie in one aligned word.
    fn store_in_word(&mut self, store: Short, first: usize, bytes: usize) {
        let Short { to, value, mask, spare, .. } = store;
        let [word, change] = self.widening_registers(store);
        let (asm, at) = (&mut self.asm, Memory::at(word.full(), 0));
        emit!(asm, Code::Lea_r64_m, word.full(), to.plus(first).data());
        emit!(asm, BySize::LOAD.of(first + bytes), change.dword(), value.register.sized(first + bytes));
        if first != 0 {
            emit!(asm, Code::Shr_rm32_imm8, change.dword(), 8);
        }
        emit!(asm, BySize::XOR.of(bytes), change.sized(bytes), at.mask());
        emit!(asm, BySize::XOR.of(bytes), change.sized(bytes), at.data());
        // The shift takes its count modulo 32, which leaves the byte's place in its word.
        emit!(
            asm,
            Code::Lea_r32_m,
            spare.dword(),
            Memory::at(Register::None, 0).indexed(word.full(), 8).data()
        );
        emit!(asm, Code::VEX_Shlx_r32_rm32_r32, change.dword(), change.dword(), spare.dword());
        emit!(asm, Code::And_rm64_imm8, word.full(), -4);
        if first == 0 {
            emit!(asm, Code::VEX_Vmovd_rm32_xmm, spare.dword(), mask.xmm());
        } else {
            emit!(asm, Code::VEX_Vpextrd_rm32_xmm_imm8, spare.dword(), mask.xmm(), 1);
        }
        emit!(asm, Code::Xor_r32_rm32, change.dword(), spare.dword());
        emit!(asm, Code::Xor_rm32_r32, at.mask(), spare.dword());
        emit!(asm, Code::Xor_rm32_r32, at.data(), change.dword());
    }
}

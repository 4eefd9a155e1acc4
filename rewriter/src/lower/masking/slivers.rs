//! Stores at an address that is no multiple of four, which may leave a block a sliver of one to three bytes.
//!
//! So few mask bits repeat, and the block's ciphertext would then show whether the sliver's value did. Such a
//! store first gives the aligned word at each of its ends a fresh mask, and puts random bytes where it is
//! about to write. Whatever repeats after that says nothing of the old value or the new.

use iced_x86::{Code, Register};
use tacit_abi::tls;

use super::access::vector_load;
use super::{Level, Masker};
use crate::facts::Gpr;
use crate::lower::assembler::{Memory, emit};

const WORD: i64 = 4;

/// What the address shows of its alignment before it runs.
enum Alignment {
    Certain,
    /// That of this register.
    AsRegister(Gpr),
    Unknown,
}

fn alignment(place: Memory) -> Alignment {
    if place.displacement % WORD != 0 || (place.index != Register::None && i64::from(place.scale) < WORD) {
        return Alignment::Unknown;
    }
    match place.base {
        Register::None | Register::RIP | Register::RSP => Alignment::Certain,
        base => Alignment::AsRegister(Gpr::of(base)),
    }
}

impl Masker<'_> {
    /// Comes before a fresh store of four bytes or more. Leaves the flags, the generator and its last mask as they are.
    pub(super) fn prepare_slivers(&mut self, to: Memory, bytes: usize) {
        let alignment = alignment(to);
        if self.options.level != Level::Enhanced
            || self.is_frugal
            || !self.action.may_straddle
            || matches!(alignment, Alignment::Certain)
        {
            return;
        }
        self.briefly(|masker| {
            if let Some(copy) = masker.mask_copy() {
                masker.pin(copy);
            }
            let draw = masker.borrowed.draw.take();
            masker.with_flags_saved(|masker| {
                let low = match alignment {
                    Alignment::AsRegister(base) => base,
                    _ => {
                        let address = masker.briefly(Self::gpr);
                        emit!(masker.asm, Code::Lea_r64_m, address.full(), to.data());
                        address
                    }
                };
                emit!(masker.asm, Code::Test_rm8_imm8, low.sized(1), WORD as i32 - 1);
                // The words at the ends hold other bytes too, which another thread may be using.
                let rare = |masker: &mut Self| {
                    masker.unless_alone(to, |_| {}, |masker| masker.refresh_ends(to, bytes))
                };
                masker.fork(Code::Jne_rel32_64, rare, |_| {});
            });
            masker.borrowed.draw = draw;
        });
    }

    fn refresh_ends(&mut self, to: Memory, bytes: usize) {
        let state = self.vector();
        let [word, shift, mask, change] = [(); 4].map(|()| self.gpr());
        let done = self.asm.new_label();
        // Otherwise the store could fault once its old bytes are gone.
        self.require_writable(to, bytes, done);
        let asm = &mut self.asm;
        emit!(asm, Code::Lea_r64_m, word.full(), to.data());
        emit!(
            asm,
            Code::Lea_r32_m,
            shift.dword(),
            Memory::at(Register::None, 0).indexed(word.full(), 8).data()
        );
        emit!(asm, Code::And_rm32_imm8, shift.dword(), 8 * (WORD as i32 - 1));
        emit!(asm, Code::And_rm64_imm8, word.full(), -WORD as i32);
        // The store covers the high bytes of its first word, and the low bytes of its last.
        for (offset, random, keep_covered) in
            [(0, 0, Code::VEX_Shlx_r32_rm32_r32), (bytes, 8, Code::VEX_Bzhi_r32_rm32_r32)]
        {
            let at = Memory::at(word.full(), 0).plus(offset);
            emit!(asm, Code::Mov_r32_rm32, mask.dword(), Memory::thread(tls::HOME + random).data());
            emit!(
                asm,
                keep_covered,
                change.dword(),
                Memory::thread(tls::HOME + random + 4).data(),
                shift.dword()
            );
            emit!(asm, Code::Xor_r32_rm32, change.dword(), mask.dword());
            emit!(asm, Code::Xor_rm32_r32, at.mask(), mask.dword());
            emit!(asm, Code::Xor_rm32_r32, at.data(), change.dword());
        }
        emit!(asm, vector_load(16), state.xmm(), Memory::thread(tls::HOME).data());
        self.advance_home(state, 0);
        self.asm.bind(done);
    }
}

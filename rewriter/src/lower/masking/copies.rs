//! The start of `memcpy` and its kin, or of a `rep movs`, which looks at the source's masks. The plan's `copies` says why.

use iced_x86::{Code, Instruction, Register};
use tacit_abi::tls;

use super::Masker;
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Memory, Target, emit};

impl Masker<'_> {
    /// Sets `tls::COPIES_SECRET` from the masks of the words that hold the source.
    pub(super) fn inspect_source(&mut self, first: &Instruction) {
        let (count, element_bytes) = match first.is_string_instruction() {
            true => (Register::RCX, first.memory_size().size() as u32),
            false => (Register::RDX, 1),
        };
        self.isolated(|masker| {
            masker.pin(Registers::from(Gpr::RSI) | Gpr::of(count));
            masker.with_flags_saved(|masker| {
                let (word, end) = (masker.gpr().full(), masker.gpr().full());
                if masker.keeps_secrecy() {
                    // Nothing may be parked inside the loop.
                    masker.briefly(Self::gpr);
                }
                let (asm, verdict) = (&mut masker.asm, Memory::thread(tls::COPIES_SECRET).data());
                let (public, done) = (asm.new_label(), asm.new_label());
                // An empty copy may be given any pointer.
                emit!(asm, Code::Test_rm64_r64, count, count);
                asm.branch(Code::Je_rel32_64, Target::Label(public));
                emit!(
                    asm,
                    Code::Lea_r64_m,
                    end,
                    Memory::at(Register::RSI, 0).indexed(count, element_bytes).data()
                );
                emit!(asm, Code::Lea_r64_m, word, Memory::at(Register::RSI, -8).data());
                emit!(asm, Code::And_rm64_imm8, word, -8);
                let again = asm.label_here();
                emit!(asm, Code::Add_rm64_imm8, word, 8);
                emit!(asm, Code::Cmp_r64_rm64, word, end);
                asm.branch(Code::Jae_rel32_64, Target::Label(public));
                if masker.keeps_secrecy() {
                    masker.applied_mask(Memory::at(word, 0), 8);
                } else {
                    emit!(masker.asm, Code::Cmp_rm64_imm8, Memory::at(word, 0).mask(), 0);
                }
                let asm = &mut masker.asm;
                asm.branch(Code::Je_rel32_64, Target::Label(again));
                emit!(asm, Code::Mov_rm64_imm32, verdict, -1);
                asm.jump(Target::Label(done));
                asm.bind(public);
                emit!(asm, Code::Mov_rm64_imm32, verdict, 0);
                asm.bind(done);
            });
        });
    }
}

//! What a few functions do before their first instruction.

use iced_x86::{Code, Instruction, Register};
use tacit_abi::request;

use super::Masker;
use crate::lower::assembler::{Memory, Target, emit};
use crate::plan::Prelude;

const NO_RUNTIME: &[u8] =
    b"tacit: a masked library was loaded by a program that is not hardened; harden that program with it\n";

impl Masker<'_> {
    /// Changes only the flags, and the arguments that it is about.
    pub fn prelude(&mut self, prelude: Prelude) {
        self.settle();
        match prelude {
            Prelude::RequireRuntime => self.require_runtime(),
            Prelude::OriginalAddress => self.request(request::ORIGINAL_ADDRESS),
            Prelude::OriginalAddresses => self.request(request::ORIGINAL_ADDRESSES),
        }
    }

    /// Code has no masks. Without the runtime, `gs` is zero, and so leads to the code itself.
    fn require_runtime(&mut self) {
        let missing = self.asm.new_label();
        let test = Instruction::with2(Code::Cmp_rm8_imm8, Memory::at(Register::RIP, 0).mask(), 0);
        self.asm.try_put_referring(test, Target::CodeStart);
        self.asm.branch(Code::Jne_rel32_64, Target::Label(missing));
        self.out_of_line(missing, Self::stop_without_runtime);
    }

    fn stop_without_runtime(&mut self) {
        use tacit_platform::calls::nr;
        const STANDARD_ERROR: u32 = 2;
        const SIGABRT: u32 = 6;
        let asm = &mut self.asm;
        for piece in NO_RUNTIME.chunks(8).rev() {
            let word = piece.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
            emit!(asm, Code::Mov_r64_imm64, Register::RAX, word);
            emit!(asm, Code::Push_r64, Register::RAX);
        }
        emit!(asm, Code::Mov_r64_rm64, Register::RSI, Register::RSP);
        let mut call = |number: u64, arguments: &[(Register, u32)], first_is_result: bool| {
            if first_is_result {
                emit!(asm, Code::Mov_r32_rm32, Register::EDI, Register::EAX);
            }
            for &(register, value) in arguments.iter().chain(&[(Register::EAX, number as u32)]) {
                emit!(asm, Code::Mov_r32_imm32, register, value);
            }
            emit!(asm, Code::Syscall);
        };
        call(nr::WRITE, &[(Register::EDI, STANDARD_ERROR), (Register::EDX, NO_RUNTIME.len() as u32)], false);
        call(nr::GETPID, &[], false);
        call(nr::KILL, &[(Register::ESI, SIGABRT)], true);
        call(nr::EXIT_GROUP, &[(Register::EDI, 128 + SIGABRT)], false);
    }
}

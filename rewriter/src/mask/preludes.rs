//! What a few functions do before their first instruction.

use iced_x86::{Code, Instruction, Register};
use tacit_abi::request;

use super::Masker;
use crate::assembler::{Memory, Target, emit};
use crate::elf::{Image, Linkage, Symbol};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prelude {
    /// It may be the first of its module to run, so it checks that the process has masks.
    RequireRuntime,
    /// It looks up the symbol at its first argument, which may be a return address in the copy.
    OriginalAddress,
    /// It does that for an array of addresses.
    OriginalAddresses,
}

const NO_RUNTIME: &[u8] =
    b"tacit: a masked library was loaded by a program that is not hardened; harden that program with it\n";

/// The addresses of a module's functions that need one. The program starts in the runtime, and needs no check.
pub fn find(image: &Image, linkage: &Linkage, is_program: bool) -> Vec<(u64, Prelude)> {
    let is_function = |symbol: &&Symbol| symbol.is_function && symbol.is_defined;
    let exported = || linkage.symbols.iter().filter(is_function);
    let mut first = Vec::new();
    if !is_program {
        match linkage.first_initialiser(image) {
            Some(initialiser) => first.push(initialiser),
            // The loader's own functions run only after its entry point, and keep the flags.
            None if linkage.is_c_library() => {}
            None => first.extend(exported().map(|symbol| symbol.address)),
        }
        first.extend(exported().filter(|symbol| symbol.is_resolver).map(|symbol| symbol.address));
        first.extend(linkage.resolvers.iter().chain([&image.entry()]));
    }
    let looks_up = |symbol: &Symbol| match symbol.name {
        b"dladdr" | b"dladdr1" => Some((symbol.address, Prelude::OriginalAddress)),
        b"backtrace_symbols" | b"backtrace_symbols_fd" => Some((symbol.address, Prelude::OriginalAddresses)),
        _ => None,
    };
    let lookups = exported().filter(|_| linkage.is_from_glibc()).filter_map(looks_up);
    first.into_iter().map(|address| (address, Prelude::RequireRuntime)).chain(lookups).collect()
}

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
        use tacit_abi::calls::nr;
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

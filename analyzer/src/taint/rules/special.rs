//! Rules that leave their work to run time, and the markers of `tacit.h`.

use iced_x86::{CodeSize, MemorySize, Mnemonic, OpAccess, OpKind, Register, UsedMemory};

use crate::taint::builder::{Builder, writes};
use crate::taint::registers::{ALWAYS_PUBLIC, FLAGS};
use crate::taint::summary::{Access, Flow, Op, Repeat, Special, StringKind, StringOp};

/// The displacements in `nopl DISPLACEMENT(%rdi,%rsi,1)`: "TACS" and "TACP" in the code's bytes.
const CLASSIFY: u64 = 0x5343_4154;
const DECLASSIFY: u64 = 0x5043_4154;
/// "TACF": constant-time code says that the flags are the same for every secret within its bounds.
const PUBLIC_FLAGS: u64 = 0x4643_4154;

impl Builder<'_> {
    pub(super) fn marker(&mut self) {
        let instruction = self.instruction;
        let displacement = instruction.memory_displacement64();
        if (instruction.memory_base(), instruction.memory_index()) != (Register::RDI, Register::RSI) {
            return;
        }
        if displacement == PUBLIC_FLAGS {
            self.flow(Flow::new(FLAGS, ALWAYS_PUBLIC));
        } else if matches!(displacement, CLASSIFY | DECLASSIFY) {
            let (pointer, length) = (self.captured(Register::RDI), self.captured(Register::RSI));
            self.emit(Op::Special(Special::Mark { pointer, length, is_secret: displacement == CLASSIFY }));
        }
    }

    /// A load of no bytes: only its address can be a finding.
    pub(super) fn prefetch(&mut self) {
        let instruction = self.instruction;
        let memory = UsedMemory::new2(
            instruction.memory_segment(),
            instruction.memory_base(),
            instruction.memory_index(),
            instruction.memory_index_scale(),
            instruction.memory_displacement64(),
            MemorySize::Unknown,
            OpAccess::Read,
            CodeSize::Code64,
            0,
        );
        let (access, to) = (self.access(&memory), self.temporary(0).word());
        self.emit(Op::Load { to, access });
    }

    pub(super) fn random(&mut self) {
        let value = self.temporary(8);
        self.emit(Op::Special(Special::Random { to: value.word() }));
        self.write(0, value);
        self.write_flags(ALWAYS_PUBLIC, ALWAYS_PUBLIC, 0);
    }

    pub(super) fn string(&mut self, kind: StringKind) {
        let instruction = self.instruction;
        let bytes = instruction.memory_size().size() as u16;
        let memories = self.info.used_memory();
        let [source, destination] = [Register::RSI, Register::RDI].map(|pointer| {
            let memory =
                memories.iter().find(|it| it.base().full_register() == pointer).or(memories.first())?;
            let access = Access { bytes, ..self.describe(memory) };
            Some(self.add_access(access))
        });
        let (Some(source), Some(destination)) = (source, destination) else { return };
        let repeat = (instruction.has_rep_prefix() || instruction.has_repne_prefix()).then(|| {
            let pointer = if kind == StringKind::Load { Register::RSI } else { Register::RDI };
            let [count, pointer] = [Register::RCX, pointer].map(|register| {
                [instruction.ip(), instruction.next_ip()].map(|at| self.captured_at(register, at))
            });
            Repeat { count, pointer }
        });
        self.emit(Op::Special(Special::String(StringOp { kind, source, destination, repeat })));
    }

    pub(super) fn extended_state(&mut self, is_save: bool) {
        use Mnemonic::{Fxrstor, Fxrstor64, Fxsave, Fxsave64};
        let Some(access) = self.first_access(|_| true) else { return };
        let is_legacy = matches!(self.instruction.mnemonic(), Fxsave | Fxsave64 | Fxrstor | Fxrstor64);
        let components = (!is_legacy).then(|| self.captured(Register::RAX));
        self.emit(Op::Special(if is_save {
            Special::SaveState { access, components }
        } else {
            Special::RestoreState { access, components }
        }));
    }

    /// Notes the word that a locked instruction uses. On the top of the stack, it is only a fence.
    pub(super) fn mark_atomic(&mut self) {
        let instruction = self.instruction;
        let is_locked = instruction.has_lock_prefix()
            || instruction.mnemonic() == Mnemonic::Xchg && instruction.op0_kind() == OpKind::Memory;
        if is_locked
            && instruction.memory_base() != Register::RSP
            && let Some(access) = self.first_access(writes)
        {
            self.emit(Op::Special(Special::Atomic { access }));
        }
    }
}

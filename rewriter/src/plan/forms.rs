//! Sorts instructions by the kind of template that they need.

use iced_x86::{
    Code, EncodingKind, FlowControl, Instruction, InstructionInfoFactory, InstructionInfoOptions,
};
use iced_x86::{Mnemonic, OpAccess, OpCodeOperandKind, OpKind, Register};

use super::evex_forms::{is_covered, is_evex, is_selective};
use crate::facts::procedures::marks_public_flags;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Does nothing, or marks a landing pad that nothing checks any more.
    Padding,
    /// Touches no memory.
    Unchanged,
    Load,
    Store,
    /// A store that has no register form, such as x87's. It is always public.
    PlainStore,
    Update,
    /// Atomics and state saving, which must reach memory themselves.
    InPlace,
    Stack,
    String,
    /// Gathers, scatters, masked moves, and what else touches only the elements that an opmask selects.
    Selective,
    Return,
    Indirect,
    Syscall,
    Cpuid,
    Unsupported,
}

/// The kind of register that can stand in for a memory operand.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    General(usize),
    Vector(usize),
}

/// The position of the explicit memory operand.
pub fn memory_operand(instruction: &Instruction) -> Option<u32> {
    (0..instruction.op_count()).find(|&operand| instruction.op_kind(operand) == OpKind::Memory)
}

/// Whether a register says which bit to test, so that the instruction may reach beyond its operand.
pub fn has_bit_offset(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc)
        && instruction.op1_kind() == OpKind::Register
}

/// The kind of register that the instruction takes in place of its memory operand, if it has such a form.
pub fn register_class(instruction: &Instruction) -> Option<Class> {
    use OpCodeOperandKind::*;
    Some(match instruction.op_code().op_kind(memory_operand(instruction)?) {
        r8_or_mem => Class::General(1),
        r16_or_mem => Class::General(2),
        r32_or_mem => Class::General(4),
        r64_or_mem => Class::General(8),
        xmm_or_mem => Class::Vector(16),
        ymm_or_mem => Class::Vector(32),
        zmm_or_mem => Class::Vector(64),
        _ => return Option::None,
    })
}

/// The size of the vector that stands in for the memory operand of a vector instruction.
pub fn vector_class(instruction: &Instruction) -> usize {
    if let Some(Class::Vector(bytes)) = register_class(instruction) { bytes } else { 16 }
}

impl Form {
    /// Whether the instruction writes memory without giving it a fresh mask.
    pub fn stores_publicly(self) -> bool {
        matches!(self, Self::PlainStore | Self::InPlace)
    }

    pub fn accesses_memory(self) -> bool {
        !matches!(
            self,
            Self::Padding
                | Self::Unchanged
                | Self::Indirect
                | Self::Return
                | Self::Syscall
                | Self::Cpuid
                | Self::Unsupported
        )
    }

    pub fn of(instruction: &Instruction) -> Self {
        use Mnemonic::*;
        if is_unsupported(instruction) {
            return Self::Unsupported;
        }
        let has_memory = memory_operand(instruction).is_some();
        match instruction.mnemonic() {
            Nop if marks_public_flags(instruction) => Self::Unchanged,
            // A one-byte nop may keep a landing pad off the start of its function.
            Nop | Endbr64 if instruction.len() > 1 => Self::Padding,
            Syscall => Self::Syscall,
            Cpuid => Self::Cpuid,
            Ret => Self::Return,
            Jmp | Call => Self::Indirect,
            Push | Pop | Pushfq | Popfq | Leave => Self::Stack,
            _ if instruction.is_string_instruction() => Self::String,
            Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => Self::Selective,
            _ if instruction.is_vsib() || (has_memory && is_selective(instruction)) => Self::Selective,
            Lea | Clflush | Clflushopt | Clwb | Ud0 | Ud1 => Self::Unchanged,
            Xchg | Xadd | Cmpxchg | Cmpxchg8b | Cmpxchg16b if has_memory => Self::InPlace,
            Fxsave | Fxsave64 | Fxrstor | Fxrstor64 | Fnsave | Frstor => Self::InPlace,
            _ if instruction.has_lock_prefix() || instruction.is_save_restore_instruction() => Self::InPlace,
            _ if has_memory => Self::by_access(instruction),
            _ => Self::Unchanged,
        }
    }

    fn by_access(instruction: &Instruction) -> Self {
        thread_local!(static FACTORY: std::cell::RefCell<InstructionInfoFactory> = InstructionInfoFactory::new().into());
        let operand = memory_operand(instruction).unwrap_or_default();
        let options = InstructionInfoOptions::NO_MEMORY_USAGE | InstructionInfoOptions::NO_REGISTER_USAGE;
        let access =
            FACTORY.with_borrow_mut(|factory| factory.info_options(instruction, options).op_access(operand));
        // Only AVX-512 has larger operands, and never needs the slot for them.
        let fits = is_evex(instruction)
            || (1..=tacit_abi::tls::OPERAND_BYTES).contains(&instruction.memory_size().size());
        let has_class = register_class(instruction).is_some();
        match access {
            OpAccess::None | OpAccess::NoMemAccess => Self::Unchanged,
            OpAccess::Read | OpAccess::CondRead if fits => Self::Load,
            OpAccess::Write
                if fits && (has_class || super::vector_forms::has_store_template(instruction)) =>
            {
                Self::Store
            }
            OpAccess::Write if fits => Self::PlainStore,
            OpAccess::ReadWrite | OpAccess::ReadCondWrite if has_class => Self::Update,
            _ => Self::Unsupported,
        }
    }
}

fn is_unsupported(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_usual_transfer = matches!(
        instruction.code(),
        Code::Jmp_rm64 | Code::Call_rm64 | Code::Retnq | Code::Retnq_imm16 | Code::Syscall | Code::Int3
    );
    let transfers = !matches!(instruction.flow_control(), FlowControl::Next | FlowControl::Exception);
    let sets_segment =
        instruction.op0_kind() == OpKind::Register && instruction.op0_register().is_segment_register();
    let is_odd_stack = instruction.is_stack_instruction()
        && !is_usual_transfer
        && instruction.stack_pointer_increment().abs() != 8
        && instruction.code() != Code::Leaveq;
    let is_short_string = instruction.is_string_instruction()
        && (0..2).any(|operand| {
            matches!(instruction.op_kind(operand), OpKind::MemorySegESI | OpKind::MemoryESEDI)
        });
    let uses_segment = instruction.segment_prefix() == Register::GS
        || (instruction.segment_prefix() == Register::FS
            && (instruction.is_string_instruction() || instruction.is_vsib()));
    let is_known = match instruction.encoding() {
        EncodingKind::Legacy | EncodingKind::VEX | EncodingKind::XOP => true,
        EncodingKind::EVEX => memory_operand(instruction).is_none() || is_covered(instruction),
        _ => false,
    };
    !is_known
        || (transfers && !is_usual_transfer)
        || sets_segment
        || is_odd_stack
        || is_short_string
        || uses_segment
        || instruction.memory_base() == Register::EIP
        || (instruction.is_privileged() && instruction.mnemonic() != Hlt)
        || matches!(
            instruction.mnemonic(),
            // They move or reveal the bases that masking relies on.
            Wrfsbase | Wrgsbase | Rdgsbase | Lfs | Lgs | Lss
            // Their memory operands are implicit, or conditional in ways that no template covers.
            | Enter | Xlatb | Maskmovq | Maskmovdqu | Vmaskmovdqu | Clzero | Movdir64b | Enqcmd | Xstore | Xsha1 | Xsha256
            | Xcryptecb | Xcryptcbc | Xcryptctr | Xcryptcfb | Xcryptofb | Montmul | Tileloadd | Tileloaddt1 | Tilestored
        )
}

/// Whether the instruction moves a word from memory to a register of that word's own address.
pub fn chases_pointer(instruction: &Instruction) -> bool {
    let destination = instruction.op0_register();
    matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movzx | Mnemonic::Movsxd)
        && destination.is_gpr()
        && [instruction.memory_base(), instruction.memory_index()].contains(&destination.full_register())
}

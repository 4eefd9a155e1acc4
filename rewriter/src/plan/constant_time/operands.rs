//! Small questions about one instruction's operands, and the moves that steps are made of.

use iced_x86::{Code as Opcode, IcedError, Instruction, MemoryOperand, OpKind, Register};

use super::steps::{Context, Place};
use crate::facts::Gpr;
use crate::facts::procedures::{Code, NodeId, RBP};

pub fn built(instruction: Result<Instruction, IcedError>) -> Instruction {
    instruction.expect("the operands fit the opcode")
}

/// Loads one of an instruction's operands into rax, extended with zeros.
pub fn fetch(instruction: &Instruction, operand: u32, bytes: usize) -> Instruction {
    let mut load = *instruction;
    load.set_code(match bytes {
        1 => Opcode::Movzx_r32_rm8,
        2 => Opcode::Movzx_r32_rm16,
        4 => Opcode::Mov_r32_rm32,
        _ => Opcode::Mov_r64_rm64,
    });
    load.set_op1_kind(instruction.op_kind(operand));
    load.set_op1_register(instruction.op_register(operand));
    load.set_op0_kind(OpKind::Register);
    load.set_op0_register(Gpr::RAX.sized(bytes.max(4)));
    // Of an indirect jump, these are `bnd` and `notrack`.
    load.set_has_repne_prefix(false);
    load.set_segment_prefix(Some(load.segment_prefix()).filter(|&it| it == Register::FS).unwrap_or_default());
    load
}

pub fn store(to: MemoryOperand, from: Register) -> Instruction {
    let opcode = match from.size() {
        1 => Opcode::Mov_rm8_r8,
        2 => Opcode::Mov_rm16_r16,
        4 => Opcode::Mov_rm32_r32,
        _ => Opcode::Mov_rm64_r64,
    };
    built(Instruction::with2(opcode, to, from))
}

/// Whether it may raise a floating-point exception.
pub fn computes_floats(instruction: &Instruction) -> bool {
    const ONLY_MOVING: [&str; 13] = [
        "mov",
        "and",
        "or",
        "xor",
        "shuf",
        "unpck",
        "blend",
        "broadcast",
        "perm",
        "insert",
        "extract",
        "test",
        "p",
    ];
    let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
    let name = name.strip_prefix('v').unwrap_or(&name);
    let is_typed = ["ss", "sd", "ps", "pd"].iter().any(|end| name.ends_with(end));
    name.starts_with("cvt") || (is_typed && !ONLY_MOVING.iter().any(|start| name.starts_with(start)))
}

/// Whether a vector access faults at an address that is not a multiple of its size.
pub fn needs_alignment(instruction: &Instruction) -> bool {
    let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    instruction.memory_size().size() >= 16
        && if name.starts_with('v') {
            has(&["movap", "movdqa", "movnt"])
        } else {
            !has(&["movup", "dqu", "str"])
        }
}

/// Whether the module's writable data keeps its protection. A program that changes protections may change that too.
pub fn keeps_data_mapped(code: &Code) -> bool {
    let imports = || code.linkage.symbols.iter().filter(|it| !it.is_defined).map(|it| it.name);
    let changes = |name: &[u8]| memchr::memmem::find(name, b"mprotect").is_some();
    code.linkage.needed().next().is_some() && !imports().any(changes)
}

/// The height of the frame pointer before a node, if rbp is one.
pub fn frame_pointer(context: &Context, node: NodeId) -> Option<i64> {
    let values = &context.procedure.values;
    let (base, at) = values.slot(values.before[node].registers[RBP])?;
    (at == -8 && values.is_callers((base, 0)) && base == values.stack_at(node).0).then_some(context.base + at)
}

pub fn place_of(
    code: &Code,
    context: &Context,
    node: NodeId,
    instruction: &Instruction,
    bytes: usize,
    writes: bool,
) -> Place {
    let displacement = instruction.memory_displacement64();
    let in_frame = |height: i64| Place::Frame(height + displacement as i64);
    match (instruction.memory_segment(), instruction.memory_base(), instruction.memory_index()) {
        (Register::FS, Register::None, Register::None) => Place::Mapped,
        (Register::FS, ..) => Place::Anywhere,
        (_, Register::RSP, Register::None) => {
            in_frame(context.base + context.procedure.values.stack_at(node).1)
        }
        (_, Register::RBP, Register::None) => frame_pointer(context, node).map_or(Place::Anywhere, in_frame),
        (_, base @ (Register::RIP | Register::None), Register::None)
            if base == Register::RIP || !code.image.is_position_independent() =>
        {
            let range = displacement..displacement.wrapping_add(bytes as u64);
            let is_within = |it: &std::ops::Range<u64>| {
                it.start <= range.start && range.start < range.end && range.end <= it.end
            };
            if mapped_ranges(code, writes).iter().any(is_within) { Place::Mapped } else { Place::Anywhere }
        }
        _ => Place::Anywhere,
    }
}

/// The module's pages that can always be read, or written.
pub fn mapped_ranges(code: &Code, writes: bool) -> Vec<std::ops::Range<u64>> {
    let image = &code.image;
    let fixed_end = image.segment(tacit_elf::constants::PT_GNU_RELRO).map_or(0, |it| it.range().end);
    let readable = image.loadable().filter(|it| it.flags & tacit_elf::constants::PF_R != 0);
    let ranges = readable.map(|segment| {
        let (start, end) =
            (segment.address & !(tacit_elf::PAGE - 1), tacit_elf::page_up(segment.range().end));
        match (segment.is_writable(), writes, keeps_data_mapped(code)) {
            (false, false, _) | (true, false, true) => start..end,
            (true, false, false) => start..end.min(fixed_end),
            (true, true, true) => start.max(fixed_end)..end,
            (_, true, _) => 0..0,
        }
    });
    let mut joined: Vec<std::ops::Range<u64>> = Vec::new();
    for range in ranges.filter(|range| !range.is_empty()) {
        match joined.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}

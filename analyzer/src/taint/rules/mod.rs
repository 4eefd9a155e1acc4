//! Compiles a block into a summary, by the rule of each of its instructions.

mod mix;
mod scalar;
mod shuffle;
mod special;
mod table;
mod vector;

use iced_x86::{
    Decoder, DecoderOptions, EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register,
};
use tacit_pintools::{Block, Captured};

use self::table::Rule;
use super::builder::Builder;
use super::optimise::optimise;
use super::registers::{RSP, Span};
use super::summary::{Exit, StringKind, Summary};

/// An instruction whose effect on taint cannot be worked out.
#[derive(Debug)]
pub struct Unsupported {
    pub address: u64,
    pub instruction: String,
}

/// Summarises the instructions of `block` that start before `end`.
pub fn compile(block: &Block, end: u64) -> Result<Summary, Unsupported> {
    let mut summary = Summary::default();
    let mut factory = InstructionInfoFactory::new();
    let mut stack_moved = 0;
    for instruction in Decoder::with_ip(64, &block.code, block.address, DecoderOptions::NONE) {
        // An invalid instruction faults, so nothing after it runs.
        if instruction.ip() >= end || instruction.is_invalid() {
            break;
        }
        if block.captures_at(Captured::General(RSP), (instruction.ip() - block.address) as usize) {
            stack_moved = 0;
        }
        let mut builder =
            Builder::new(block, &instruction, factory.info(&instruction), &mut summary, stack_moved);
        stack_moved = stack_moved.wrapping_add(stack_step(&instruction));
        builder.apply(rule_for(&instruction));
        builder.mark_atomic();
        if !builder.is_supported {
            return Err(Unsupported { address: instruction.ip(), instruction: instruction.to_string() });
        }
    }
    optimise(&mut summary);
    Ok(summary)
}

/// What an instruction adds to rsp, if it is one after which the tracer does not capture that again.
fn stack_step(instruction: &Instruction) -> u64 {
    let constant = instruction.try_immediate(1).ok().filter(|_| instruction.op0_register() == Register::RSP);
    match (instruction.mnemonic(), constant) {
        (Mnemonic::Push | Mnemonic::Pop, _) => instruction.stack_pointer_increment() as u64,
        (Mnemonic::Add, Some(constant)) => constant,
        (Mnemonic::Sub, Some(constant)) => constant.wrapping_neg(),
        _ => 0,
    }
}

fn rule_for(instruction: &Instruction) -> Rule {
    let has_own_taint = |operand| {
        instruction.op_kind(operand) != OpKind::Register
            || Span::of(instruction.op_register(operand)).is_some()
    };
    let is_precise = matches!(instruction.encoding(), EncodingKind::Legacy | EncodingKind::VEX)
        && (0..instruction.op_count()).all(has_own_taint);
    match instruction.mnemonic() {
        mnemonic if !is_precise && table::row(mnemonic).rule != Rule::Float => Rule::Mix,
        Mnemonic::Movsd if instruction.is_string_instruction() => Rule::String(StringKind::Move),
        Mnemonic::Cmpsd if instruction.is_string_instruction() => Rule::String(StringKind::Compare),
        // The one-operand form has a result of twice the width.
        Mnemonic::Imul if instruction.op_count() == 1 => Rule::Mix,
        mnemonic => table::row(mnemonic).rule,
    }
}

impl Builder<'_> {
    fn apply(&mut self, rule: Rule) {
        match rule {
            Rule::Mix => _ = self.mix(),
            Rule::Float => self.float(),
            Rule::Nothing => {}
            Rule::Nop => self.marker(),
            Rule::Prefetch => self.prefetch(),
            Rule::Move => {
                let value = self.read(1);
                self.write(0, value);
            }
            Rule::SignExtend => self.rearrange_operand(|value, index| value.byte(index.min(value.len - 1))),
            Rule::ReverseBytes => self.rearrange_operand(|value, index| value.byte(value.len - 1 - index)),
            Rule::Exchange => self.exchange(),
            Rule::ConditionalMove => self.conditional_move(),
            Rule::Bitwise => self.bitwise(),
            Rule::Arithmetic => self.arithmetic(),
            Rule::LoadAddress => self.load_address(),
            Rule::Shift(shift) => self.shift(shift),
            Rule::BitTest => self.bit_test(),
            Rule::Translate => self.translate(),
            Rule::Push => {
                let value = self.read(0);
                self.store(value);
            }
            Rule::Pop => {
                let value = self.load();
                self.write(0, value);
            }
            Rule::Leave => {
                let value = self.load();
                self.write_register(if value.len == 8 { Register::RBP } else { Register::BP }, value);
            }
            Rule::Call => self.call(),
            Rule::Return => self.ret(),
            Rule::Jump => {
                self.jump();
                self.summary.exit = Exit::Jump;
            }
            Rule::Syscall => self.syscall(),
            Rule::Random => self.random(),
            Rule::String(kind) => self.string(kind),
            Rule::Lanes(width) => self.lanes(width),
            Rule::ShiftLanes(width) if self.immediate().is_some() => self.lanes(width),
            Rule::ShiftLanes(_) => _ = self.mix(),
            Rule::MoveMask(width) => self.move_mask(width),
            Rule::Shuffle(shuffle) => self.shuffle(shuffle),
            Rule::Gather => self.gather(),
            Rule::MaskedMove(width) => self.masked_move(width),
            Rule::ZeroUpper => self.zero_vectors(16),
            Rule::ZeroAll => self.zero_vectors(0),
            Rule::LoadMxcsr => self.load_mxcsr(),
            Rule::StoreMxcsr => self.store_mxcsr(),
            Rule::SaveState => self.extended_state(true),
            Rule::RestoreState => self.extended_state(false),
        }
    }

    /// The values that the result depends on: none for a zeroing idiom such as `xor eax, eax`.
    fn effective_sources(&mut self) -> Vec<Span> {
        let count = self.instruction.op_count();
        let is_cancelled = table::row(self.instruction.mnemonic()).cancels
            && self.register(count - 1).is_some()
            && self.register(count - 1) == self.register(count - 2);
        if is_cancelled { Vec::new() } else { self.sources() }
    }

    /// Computes the first operand's bytes from the last operand's.
    fn rearrange_operand(&mut self, source: impl Fn(Span, usize) -> Option<usize>) {
        let last = self.instruction.op_count() - 1;
        let value = self.read(last);
        let result = self.arrange(self.size(0), |index| source(value, index));
        self.write(0, result);
    }
}

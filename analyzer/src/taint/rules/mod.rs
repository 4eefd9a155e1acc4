//! Compiles a block into a summary, by the rule of each of its instructions.

mod bits;
mod masks;
mod mix;
mod scalar;
mod shuffle;
mod special;
mod table;
mod vector;

use iced_x86::{Decoder, DecoderOptions, EncodingKind, InstructionInfoFactory, Mnemonic, Register};
use tacit_pintools::{Block, Captured};

use self::shuffle::Shuffle;
use self::table::Rule;
use super::builder::Builder;
use super::changes::Changes;
use super::optimise::optimise;
use super::registers::{RSP, Span};
use super::summary::{Exit, StringKind, Summary};

/// An instruction whose effect on taint cannot be worked out.
#[derive(Debug)]
pub struct Unsupported {
    pub address: u64,
    pub instruction: String,
}

/// What a summary follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Only the taint of each byte, which is enough for masking.
    Bytes,
    /// The secret bits too, for which runs should hold operands.
    Bits,
}

/// Summarises the instructions of `block` that start before `end`.
pub fn compile(block: &Block, end: u64, precision: Precision) -> Result<Summary, Unsupported> {
    let mut summary = Summary { by_bits: precision == Precision::Bits, ..Summary::default() };
    let [mut factory, mut second_factory] = [(); 2].map(|()| InstructionInfoFactory::new());
    let mut changes = Changes::default();
    let instructions = Vec::from_iter(Decoder::with_ip(64, &block.code, block.address, DecoderOptions::NONE));
    let mut flags_read = vec![0; instructions.len() + 1];
    for (index, instruction) in instructions.iter().enumerate().rev() {
        flags_read[index] =
            flags_read[index + 1] & !instruction.rflags_modified() | instruction.rflags_read();
    }
    for (instruction, &flags_read_later) in instructions.into_iter().zip(&flags_read[1..]) {
        changes.flags_read_later = flags_read_later;
        // An invalid instruction faults, so nothing after it runs.
        if instruction.ip() >= end || instruction.is_invalid() {
            break;
        }
        if block.captures_at(Captured::General(RSP as u8), (instruction.ip() - block.address) as usize) {
            changes.stack_moved = 0;
        }
        let (info, mut unmasked) = (factory.info(&instruction), instruction);
        unmasked.set_op_mask(Register::None);
        let infos = [if instruction.has_op_mask() { second_factory.info(&unmasked) } else { info }, info];
        let mut builder = Builder::new(block, &instruction, infos, &mut summary, &changes);
        let rule = builder.rule();
        if precision == Precision::Bits {
            builder.for_bits(|builder| {
                builder.touch_under_opmask();
                builder.apply_to_bits(rule);
            });
        }
        builder.touch_under_opmask();
        builder.apply(rule);
        builder.mark_atomic();
        if !builder.is_supported {
            return Err(Unsupported { address: instruction.ip(), instruction: instruction.to_string() });
        }
        summary.uses_avx512 |= instruction.encoding() == EncodingKind::EVEX;
        changes.add(&instruction, info);
    }
    optimise(&mut summary);
    Ok(summary)
}

impl Builder<'_> {
    /// Whether each of its registers has taint of its own, unlike those of x87 and MMX.
    fn has_own_taint(&self) -> bool {
        let is_own = |operand| self.register(operand).is_none_or(|register| Span::of(register).is_some());
        matches!(self.instruction.encoding(), EncodingKind::Legacy | EncodingKind::VEX | EncodingKind::EVEX)
            && (0..self.instruction.op_count()).all(is_own)
    }

    fn rule(&self) -> Rule {
        let instruction = self.instruction;
        match (instruction.mnemonic(), table::row(instruction.mnemonic()).rule) {
            (_, rule) if !self.has_own_taint() && rule != Rule::Float => Rule::Mix,
            (Mnemonic::Movsd, _) if instruction.is_string_instruction() => Rule::String(StringKind::Move),
            (Mnemonic::Cmpsd, _) if instruction.is_string_instruction() => Rule::String(StringKind::Compare),
            // The one-operand form has a result of twice the width.
            (Mnemonic::Imul, _) if instruction.op_count() == 1 => Rule::Mix,
            (Mnemonic::Vpermq | Mnemonic::Vpermpd, _) if self.immediate().is_none() => Rule::Permute(8),
            // Its opmask applies to one element only.
            (_, Rule::Shuffle(Shuffle::MovePart { .. })) if instruction.has_op_mask() => Rule::Mix,
            (_, rule) => rule,
        }
    }

    fn apply(&mut self, rule: Rule) {
        match rule {
            Rule::Mix | Rule::Permute(_) => _ = self.mix(),
            Rule::Float => self.float(),
            Rule::Nothing => {}
            Rule::Nop => self.marker(),
            Rule::Prefetch => self.prefetch(),
            Rule::Move => {
                let value = self.read(1);
                self.write(0, value);
            }
            Rule::MoveLow(bytes) => {
                let value = self.read(1);
                self.write(0, value.part(0, bytes.min(value.len)));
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
            Rule::Logic => self.lanes(0),
            Rule::Lanes(width) => self.lanes(width),
            Rule::ShiftLanes(width, _) if self.immediate().is_some() => self.lanes(width),
            Rule::ShiftLanes(..) => _ = self.mix(),
            Rule::MoveMask(width) => self.move_mask(width),
            Rule::Shuffle(shuffle) => self.shuffle(shuffle),
            Rule::Blend(width) => self.blend(width),
            Rule::SpreadOpmask(width) => self.spread_opmask(width),
            Rule::Gather => self.gather(),
            Rule::Scatter => self.scatter(),
            Rule::MaskedMove(width) => self.masked_move(width),
            Rule::ZeroUpper => self.zero_vectors(16),
            Rule::ZeroAll => self.zero_vectors(0),
            Rule::LoadMxcsr => self.load_mxcsr(),
            Rule::StoreMxcsr => self.store_mxcsr(),
            Rule::SaveState => self.extended_state(true),
            Rule::RestoreState => self.extended_state(false),
        }
    }

    /// Whether it is an idiom such as `xor eax, eax`, whose result does not depend on its sources.
    fn cancels(&self) -> bool {
        let count = self.instruction.op_count();
        table::row(self.instruction.mnemonic()).cancels
            && self.register(count - 1).is_some()
            && self.register(count - 1) == self.register(count - 2)
    }

    fn effective_sources(&mut self) -> Vec<Span> {
        if self.cancels() { Vec::new() } else { self.sources() }
    }

    /// Computes the first operand's bytes from the last operand's.
    fn rearrange_operand(&mut self, source: impl Fn(Span, usize) -> Option<usize>) {
        let last = self.instruction.op_count() - 1;
        let value = self.read(last);
        let result = self.arrange(self.size(0), |index| source(value, index));
        self.write(0, result);
    }
}

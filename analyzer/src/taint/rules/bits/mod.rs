//! Rules for the secret bits, where they can say more than the rule for the taint does.
//!
//! They are as precise as memcheck's, and seldom more, so that both tools give one verdict. Any other instruction
//! follows its rule for the taint, in which a flow that mixes bytes then mixes all their bits.

mod arithmetic;
mod opmasks;
mod shifts;
mod vector;

use iced_x86::{ConditionCode, Mnemonic, OpKind, Register, RflagsBits};
use tacit_pintools::Captured;

use super::table::Rule;
use crate::taint::bits::{How, Operand, Operation, Refinement, Value};
use crate::taint::builder::{Builder, flag_bytes, writes};
use crate::taint::registers::{ALWAYS_PUBLIC, FLAGS, Span, Word};
use crate::taint::summary::{Flow, Op, Spread};

/// An operand's secret bits, with its value if runs hold that.
#[derive(Clone, Copy)]
struct Source {
    bits: Word,
    value: Option<Value>,
}

impl Source {
    const fn constant(value: u64) -> Self {
        Self { bits: ALWAYS_PUBLIC, value: Some(Value::constant(value)) }
    }

    fn known(self) -> Option<Operand> {
        Some(Operand { bits: self.bits, value: self.value? })
    }
}

const UNUSED: Operand = Operand::constant(0);

impl Builder<'_> {
    pub(super) fn apply_to_bits(&mut self, rule: Rule) {
        let handled = match rule {
            Rule::Bitwise => self.logic_bits(),
            Rule::Arithmetic => self.sum_bits(),
            Rule::LoadAddress => self.address_bits(),
            Rule::SignExtend => self.sign_extend_bits(),
            Rule::ConditionalMove => self.conditional_move_bits(),
            Rule::Shift(shift) => self.shift_bits(shift),
            Rule::BitTest => self.bit_test_bits(),
            Rule::Logic => self.vector_logic_bits(),
            Rule::ShiftLanes(element, shift) => self.lane_shift_bits(element, shift),
            Rule::Lanes(_) | Rule::Permute(_) => self.vector_bits(),
            Rule::Mix if self.has_own_taint() => {
                self.scalar_bits().or_else(|| self.opmask_bits()).or_else(|| self.vector_bits())
            }
            _ => None,
        };
        if handled.is_none() {
            self.apply(rule);
        }
    }

    /// The instructions whose rule for the taint mixes everything.
    fn scalar_bits(&mut self) -> Option<()> {
        use Mnemonic::*;
        match self.instruction.mnemonic() {
            Cbw | Cwde | Cdqe | Cwd | Cdq | Cqo => self.extend_accumulator_bits(),
            Bsf | Bsr | Tzcnt | Lzcnt => self.scan_bits(),
            Shlx | Shrx | Sarx | Bzhi | Bextr => self.bmi_shift_bits(),
            Mul | Mulx | Imul => self.wide_product_bits(),
            _ if self.instruction.op_count() == 1
                && self.instruction.condition_code() != ConditionCode::None
                && matches!(self.instruction.op0_kind(), OpKind::Register | OpKind::Memory) =>
            {
                let condition = self.condition();
                let lowest_bit = self.masked(condition, 1);
                self.write(0, Span::at(lowest_bit, 1));
                Some(())
            }
            _ => None,
        }
    }

    // Values.

    /// One word of a register's value before the instruction, if runs hold it.
    pub fn register_value(&self, register: Register, word: usize) -> Option<Value> {
        let number = register.full_register().number() as u8;
        let name = match register {
            _ if register.is_gpr() => Captured::General(number),
            _ if register.is_k() => Captured::opmask(number),
            _ => Captured::vector_half(number, word >= 4),
        };
        let first = self.fresh_capture(name, self.changes.last_of(register))?;
        let shift = if (Register::AH..=Register::BH).contains(&register) { 8 } else { 0 };
        let moved = if register.full_register() == Register::RSP { self.changes.stack_moved } else { 0 };
        Some(Value { shift, ..Value::captured(first + word as u16 % 4) }.plus(moved))
    }

    fn memory_value(&self, word: usize) -> Option<Value> {
        let now = self.instruction.ip();
        match self.instruction.memory_size().size() {
            4 if self.instruction.is_broadcast() => {
                let scaled = self.fresh_capture(Captured::MEMORY_WORD, now)?;
                Some(Value { scaled, scale: 1 | 1 << 32, ..Value::constant(0) })
            }
            ..=8 => self.fresh_capture(Captured::MEMORY_WORD, now).map(Value::captured),
            _ => Some(Value::captured(
                self.fresh_capture(Captured::memory_half(word >= 4), now)? + word as u16 % 4,
            )),
        }
    }

    fn value_of(&self, operand: u32, word: usize) -> Option<Value> {
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.register_value(self.instruction.op_register(operand), word),
            OpKind::Memory => self.memory_value(word),
            _ => self.instruction.try_immediate(operand).ok().map(Value::constant),
        }
    }

    fn source(&mut self, operand: u32) -> Source {
        Source { bits: self.read(operand).word(), value: self.value_of(operand, 0) }
    }

    // Words of bits. Each of these returns a new one.

    pub fn refine_into(&mut self, to: Word, how: How, operands: [Operand; 3], width: u64) {
        self.summary.refinements.push(Refinement { to, how, operands, width });
        self.emit(Op::Refine((self.summary.refinements.len() - 1) as u16));
    }

    pub fn refine(&mut self, how: How, operands: [Operand; 3], width: u64) -> Word {
        let to = self.temporary(8).word();
        self.refine_into(to, how, operands, width);
        to
    }

    fn derive(&mut self, flow: impl FnOnce(Word) -> Flow) -> Word {
        let to = self.temporary(8).word();
        self.flow(flow(to));
        to
    }

    fn masked(&mut self, word: Word, take: u64) -> Word {
        self.derive(|to| Flow { take, ..Flow::new(to, word) })
    }

    fn either(&mut self, a: Word, b: Word, take: u64) -> Word {
        self.derive(|to| Flow { b, take, ..Flow::new(to, a) })
    }

    /// All ones if the instruction's condition is secret.
    fn condition(&mut self) -> Word {
        let condition = self.accumulator();
        self.absorb_flags_read(condition);
        condition
    }

    /// `a & b`, with either negated first.
    fn and(&mut self, [a, b]: [Source; 2], negates: [bool; 2], width: u64) -> Word {
        // A value that is not known is taken to hide nothing.
        let [a, b] = [(a, negates[0]), (b, negates[1])].map(|(source, is_negated)| Operand {
            bits: source.bits,
            value: source.value.unwrap_or(Value::constant(if is_negated { 0 } else { !0 })),
        });
        self.refine(How::And { negates, is_blunt: false }, [a, b, UNUSED], width)
    }

    /// Not zero if it is secret whether the operation gives zero. `result` has the secret bits of what it gives.
    fn is_zero(&mut self, operation: Operation, [a, b]: [Source; 2], result: Word, width: u64) -> Word {
        match a.known().zip(b.known()) {
            Some((a, b)) => self.refine(How::IsZero(operation), [a, b, Operand::unread(result)], width),
            None => self.masked(result, width),
        }
    }

    // Flags.

    /// Makes those of `flags` that the instruction computes secret if any of these bits is.
    fn set_flags(&mut self, flags: u32, [a, b]: [Word; 2], take: u64) {
        let put =
            flag_bytes(flags & (self.instruction.rflags_written() | self.instruction.rflags_undefined()));
        if put != 0 {
            self.flow(Flow { b, spread: Spread::All, take, put, keep: !put, ..Flow::new(FLAGS, a) });
        }
    }

    /// Sets the flags by all bits of the inputs. The sign, the parity and the zero flag go by the result instead, if
    /// they are likely to be read. That saves a question about values where they are not.
    fn set_flags_by(&mut self, inputs: [Word; 2], result: Word, is_zero: Word, width: u64) {
        let mut wanted = self.changes.flags_read_later;
        // A comparison may also serve the block that follows.
        if !writes(self.info.op_access(0)) && wanted & RflagsBits::CF == 0 {
            wanted |= RflagsBits::ZF;
        }
        if wanted & RflagsBits::OF != 0
            && self.instruction.mnemonic() == Mnemonic::Cmp
            && self.immediate() != Some(0)
        {
            wanted &= !RflagsBits::SF;
        }
        self.write_flags(inputs[0], inputs[1], width);
        self.set_flags(wanted & RflagsBits::SF, [result, ALWAYS_PUBLIC], width & !(width >> 1));
        self.set_flags(wanted & RflagsBits::PF, [result, ALWAYS_PUBLIC], 0xff);
        self.set_flags(wanted & RflagsBits::ZF, [is_zero, ALWAYS_PUBLIC], !0);
    }
}

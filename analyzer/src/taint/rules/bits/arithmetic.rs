//! The secret bits of logic, sums and comparisons in general registers.

use iced_x86::{Mnemonic, Register, RflagsBits};
use tacit_pintools::Captured;

use super::{Source, UNUSED};
use crate::taint::address::ABSENT;
use crate::taint::bits::{How, Operand, Operation, Value};
use crate::taint::builder::{Builder, writes};
use crate::taint::low_bytes;
use crate::taint::registers::{ALWAYS_PUBLIC, CARRY_FLAG, FLAGS, RAX, Span, Word, ZERO_FLAG};
use crate::taint::summary::{Flow, Spread};

impl Builder<'_> {
    pub(super) fn width(&self) -> u64 {
        low_bytes(self.size(0))
    }

    /// Writes the first operand, unless the instruction only compares.
    pub(super) fn write_result(&mut self, result: Word) -> Option<()> {
        if writes(self.info.op_access(0)) {
            self.write(0, Span::at(result, self.size(0)));
        }
        Some(())
    }

    fn last_two_sources(&mut self) -> [Source; 2] {
        let last = self.instruction.op_count() - 1;
        if self.cancels() { [Source::constant(0); 2] } else { [self.source(last - 1), self.source(last)] }
    }

    pub(super) fn logic_bits(&mut self) -> Option<()> {
        let mnemonic = Some(self.instruction.mnemonic()).filter(|&it| it != Mnemonic::Not)?;
        let (width, sources) = (self.width(), self.last_two_sources());
        let (result, operation) = match mnemonic {
            Mnemonic::Xor => (self.either(sources[0].bits, sources[1].bits, width), Some(Operation::Xor)),
            Mnemonic::Or => (self.and(sources, [true; 2], width), Some(Operation::Or)),
            Mnemonic::Andn => (self.and(sources, [true, false], width), None),
            _ => (self.and(sources, [false; 2], width), Some(Operation::And)),
        };
        let is_zero = match operation {
            Some(operation) => self.is_zero(operation, sources, result, width),
            None => result,
        };
        self.set_flags_by([result; 2], result, is_zero, width);
        self.write_result(result)
    }

    /// Without values, a secret bit may carry into every bit above it.
    fn sum(&mut self, [a, b]: [Source; 2], subtracts: bool, carry: Option<Word>, width: u64) -> Word {
        let (carries, carry) = (carry.is_some(), carry.unwrap_or(ALWAYS_PUBLIC));
        if let Some((a, b)) = a.known().zip(b.known()) {
            return self.refine(How::Sum { subtracts, carries }, [a, b, Operand::unread(carry)], width);
        }
        let both = self.either(a.bits, b.bits, width);
        self.derive(|to| Flow { b: carry, spread: Spread::Carry, put: width, ..Flow::new(to, both) })
    }

    pub(super) fn sum_bits(&mut self) -> Option<()> {
        use Mnemonic::*;
        let (mnemonic, width) = (self.instruction.mnemonic(), self.width());
        let sources = match mnemonic {
            Imul => return None,
            Blsi | Blsmsk | Blsr => return self.lowest_bit_bits(),
            Inc | Dec => [self.source(0), Source::constant(1)],
            Neg => [Source::constant(0), self.source(0)],
            _ => self.last_two_sources(),
        };
        let subtracts = matches!(mnemonic, Sub | Sbb | Cmp | Dec | Neg);
        let carry = (self.instruction.rflags_read() != 0).then(|| self.condition());
        let result = self.sum(sources, subtracts, carry, width);
        let inputs = self.either(sources[0].bits, sources[1].bits, width);
        let is_zero = match carry {
            Some(_) => result,
            None if subtracts => self.is_zero(Operation::Xor, sources, inputs, width),
            None => match sources[1].value.filter(Value::is_constant) {
                Some(added) => {
                    let opposite = Source::constant(added.constant.wrapping_neg());
                    self.is_zero(Operation::Xor, [sources[0], opposite], inputs, width)
                }
                None => self.is_zero(Operation::Add, sources, result, width),
            },
        };
        self.set_flags_by([inputs, carry.unwrap_or(ALWAYS_PUBLIC)], result, is_zero, width);
        if let (Cmp | Sub, Some(constant)) = (mnemonic, self.immediate()) {
            self.compare_with_bound(sources[0], constant & width, is_zero);
        }
        self.write_result(result)
    }

    /// A comparison with zero, or with the edge of a power of two, depends only on some high bits.
    fn compare_with_bound(&mut self, compared: Source, constant: u64, is_equal: Word) {
        if constant == 0 {
            return self.set_flags(RflagsBits::OF | RflagsBits::CF, [ALWAYS_PUBLIC; 2], 0);
        }
        let is_inclusive = !constant.is_power_of_two();
        let low = constant - u64::from(!is_inclusive);
        if let Some(compared) = compared.known().filter(|_| low & low.wrapping_add(1) == 0) {
            let operands = [compared, Operand::unread(is_equal), UNUSED];
            let flags = self.refine(How::Bound { is_inclusive }, operands, self.width() & !low);
            let put = CARRY_FLAG | ZERO_FLAG;
            self.flow(Flow { put, keep: !put, ..Flow::new(FLAGS, flags) });
        }
    }

    /// Each of these combines a number with that number less one.
    fn lowest_bit_bits(&mut self) -> Option<()> {
        let (width, number) = (self.width(), self.source(1));
        let bits = self.sum([number, Source::constant(1)], true, None, width);
        let less_one = Source { bits, value: number.value.map(|value| value.plus(!0)) };
        let mut result = match self.instruction.mnemonic() {
            Mnemonic::Blsmsk => self.either(number.bits, bits, width),
            mnemonic => self.and([number, less_one], [false, mnemonic == Mnemonic::Blsi], width),
        };
        // These two say where the lowest set bit is, and nothing else.
        let is_position = self.instruction.mnemonic() != Mnemonic::Blsr;
        if let Some(number) = number.known().filter(|_| is_position) {
            let bits = self.refine(How::Scan { from_top: false }, [number, UNUSED, UNUSED], width);
            result = self.and(
                [result, bits].map(|bits| Source { bits, value: Some(Value::constant(0)) }),
                [false; 2],
                width,
            );
        }
        self.set_flags_by([number.bits; 2], result, result, width);
        self.write_result(result)
    }

    pub(super) fn address_bits(&mut self) -> Option<()> {
        let (instruction, width) = (self.instruction, self.width());
        let width = if instruction.memory_base().is_gpr32() || instruction.memory_index().is_gpr32() {
            width & low_bytes(4)
        } else {
            width
        };
        let [base, index] = [instruction.memory_base(), instruction.memory_index()].map(|register| {
            match Span::of(register) {
                Some(span) => Source { bits: span.word(), value: self.register_value(register, 0) },
                None => Source::constant(0),
            }
        });
        let (scale, shift) =
            (instruction.memory_index_scale().into(), instruction.memory_index_scale().ilog2());
        let scaled = Source {
            bits: self.derive(|to| Flow {
                take: !0 >> shift,
                rotate: shift as u8,
                ..Flow::new(to, index.bits)
            }),
            value: index.value.map(|value| Value { word: ABSENT, scaled: value.word, scale, ..value }),
        };
        let mut result = match (base.bits, index.bits) {
            (ALWAYS_PUBLIC, _) => scaled.bits,
            (_, ALWAYS_PUBLIC) => base.bits,
            _ => self.sum([base, scaled], false, None, width),
        };
        if instruction.memory_displacement64() != 0 {
            let value =
                base.value.zip(scaled.value).map(|(base, it)| Value { scaled: it.scaled, scale, ..base });
            let displacement = Source::constant(instruction.memory_displacement64());
            result = self.sum([Source { bits: result, value }, displacement], false, None, width);
        }
        let result = self.masked(result, width);
        self.write_result(result)
    }

    /// A word with the top bit of the first `bytes` bytes in that bit and all above it.
    pub(super) fn sign_of(&mut self, word: Word, bytes: usize) -> Word {
        self.derive(|to| Flow { take: 1 << (8 * bytes - 1), spread: Spread::Carry, ..Flow::new(to, word) })
    }

    fn sign_extended(&mut self, value: Span) -> Word {
        let (low, sign) =
            (self.masked(value.word(), low_bytes(value.len)), self.sign_of(value.word(), value.len));
        self.either(low, sign, !0)
    }

    pub(super) fn sign_extend_bits(&mut self) -> Option<()> {
        let value = self.read(1);
        let result = self.sign_extended(value);
        self.write_result(result)
    }

    pub(super) fn extend_accumulator_bits(&mut self) -> Option<()> {
        let (bytes, target) = match self.instruction.mnemonic() {
            Mnemonic::Cbw => (1, Register::AX),
            Mnemonic::Cwde => (2, Register::EAX),
            Mnemonic::Cdqe => (4, Register::RAX),
            Mnemonic::Cwd => (2, Register::DX),
            Mnemonic::Cdq => (4, Register::EDX),
            _ => (8, Register::RDX),
        };
        let result = if target.size() > bytes {
            self.sign_extended(Span::at(RAX, bytes))
        } else {
            self.derive(|to| Flow { take: 1 << (8 * bytes - 1), spread: Spread::All, ..Flow::new(to, RAX) })
        };
        self.write_register(target, Span::at(result, 8));
        Some(())
    }

    pub(super) fn conditional_move_bits(&mut self) -> Option<()> {
        let holds = Value::captured(self.fresh_capture(Captured::CONDITION, self.instruction.ip())?);
        let [old, new] = [0, 1].map(|operand| Operand::unread(self.read(operand).word()));
        let condition = Operand { bits: self.condition(), value: holds };
        let result =
            self.refine(How::Select { element: 8, first_bit: 0, stride: 0 }, [old, new, condition], !0);
        self.write_result(result)
    }

    pub(super) fn scan_bits(&mut self) -> Option<()> {
        let (mnemonic, width, target) =
            (self.instruction.mnemonic(), self.width(), self.instruction.op0_register());
        let value = self.value_of(1, 0)?;
        let source = Source { bits: self.read(1).word(), value: Some(value) };
        // These leave their destination alone when the source is zero.
        let may_keep = matches!(mnemonic, Mnemonic::Bsf | Mnemonic::Bsr);
        let kept = Operand::unread(if may_keep { self.read(0).word() } else { ALWAYS_PUBLIC });
        let how = How::Scan { from_top: matches!(mnemonic, Mnemonic::Bsr | Mnemonic::Lzcnt) };
        let result = self.refine(how, [source.known()?, kept, UNUSED], width);
        let is_zero = self.is_zero(Operation::Or, [source; 2], source.bits, width);
        self.write_flags(source.bits, ALWAYS_PUBLIC, width);
        self.set_flags(RflagsBits::ZF, [if may_keep { is_zero } else { result }, ALWAYS_PUBLIC], !0);
        self.set_flags(RflagsBits::CF, [is_zero, ALWAYS_PUBLIC], !0);
        self.write_register(
            if may_keep && target.is_gpr32() { target.full_register() } else { target },
            Span::at(result, 8),
        );
        Some(())
    }

    /// The low half of a product has no secret below its factors' lowest.
    pub(super) fn wide_product_bits(&mut self) -> Option<()> {
        let last = self.instruction.op_count() - 1;
        let (low, high, other) = match self.size(last) {
            _ if last == 2 => {
                (self.instruction.op1_register(), self.instruction.op0_register(), Register::RDX)
            }
            8 => (Register::RAX, Register::RDX, Register::RAX),
            4 => (Register::EAX, Register::EDX, Register::RAX),
            _ => return None,
        };
        let (take, b, a) = (low_bytes(self.size(last)), self.read(last).word(), Span::of(other)?.word());
        let [low_bits, high_bits] = [Spread::Carry, Spread::All]
            .map(|spread| self.derive(|to| Flow { b, take, spread, ..Flow::new(to, a) }));
        self.write_flags(high_bits, ALWAYS_PUBLIC, !0);
        self.write_register(low, Span::at(low_bits, 8));
        self.write_register(high, Span::at(high_bits, 8));
        Some(())
    }
}

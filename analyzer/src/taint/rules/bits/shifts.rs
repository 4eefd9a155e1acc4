//! The secret bits of shifts, rotations and tests of one bit, in general registers.

use iced_x86::{Mnemonic, OpKind, RflagsBits};

use super::UNUSED;
use crate::taint::bits::{How, Operand, Value};
use crate::taint::builder::Builder;
use crate::taint::registers::{ALWAYS_PUBLIC, FLAGS, Word};
use crate::taint::rules::table::Shift;
use crate::taint::summary::{Flow, Spread};

impl Builder<'_> {
    /// The bits of a count that the processor uses.
    fn count_bits(&self) -> u8 {
        if self.size(0) == 8 { 63 } else { 31 }
    }

    /// `value` shifted, with the bits of `fill` coming in if it is given.
    fn shifted(&mut self, shift: Shift, value: Word, fill: Option<Word>, count: Operand) -> Word {
        let (wraps, sign) =
            (matches!(shift, Shift::RotateLeft | Shift::RotateRight), self.width() & !(self.width() >> 1));
        let fill = match shift {
            _ if wraps => value,
            Shift::RightSigned => {
                self.derive(|to| Flow { take: sign, spread: Spread::All, ..Flow::new(to, value) })
            }
            _ => fill.unwrap_or(ALWAYS_PUBLIC),
        };
        let how = How::Shift {
            is_left: matches!(shift, Shift::Left | Shift::RotateLeft),
            count_bits: self.count_bits(),
            wraps,
        };
        self.refine(how, [Operand::unread(value), Operand::unread(fill), count], self.width())
    }

    pub(super) fn shift_bits(&mut self, shift: Shift) -> Option<()> {
        let (last, width) = (self.instruction.op_count() - 1, self.width());
        let (shift, is_double) = match self.instruction.mnemonic() {
            // On 16 bits, a larger count gives a result that is not defined.
            Mnemonic::Shld if self.size(0) > 2 => (Shift::Left, true),
            Mnemonic::Shrd if self.size(0) > 2 => (Shift::Right, true),
            _ if shift == Shift::Other => return None,
            _ => (shift, false),
        };
        let count = self.source(last).known();
        let value = self.read(if is_double { 0 } else { last - 1 }).word();
        let fill = is_double.then(|| self.read(1).word());
        let count_bits = self.read(last).word();
        let result = match count {
            Some(count) => self.shifted(shift, value, fill, count),
            None => {
                let all = self.either(value, fill.unwrap_or(ALWAYS_PUBLIC), width);
                let count = self.masked(count_bits, 0xff);
                self.derive(|to| Flow { b: count, spread: Spread::All, put: width, ..Flow::new(to, all) })
            }
        };
        let old_flags = self.masked(FLAGS, !0);
        let inputs = self.either(value, result, width);
        self.set_flags_by([inputs; 2], result, result, width);
        // A count of zero leaves the flags as they were.
        if self.immediate().is_none() {
            self.flow(Flow { spread: Spread::Lanes(1), keep: !0, ..Flow::new(FLAGS, old_flags) });
        }
        self.write_result(result)
    }

    pub(super) fn bmi_shift_bits(&mut self) -> Option<()> {
        let (width, count) = (self.width(), self.source(2).known()?);
        let value = self.read(1).word();
        let result = match self.instruction.mnemonic() {
            Mnemonic::Shlx => self.shifted(Shift::Left, value, None, count),
            Mnemonic::Shrx => self.shifted(Shift::Right, value, None, count),
            Mnemonic::Sarx => self.shifted(Shift::RightSigned, value, None, count),
            Mnemonic::Bzhi => self.refine(How::LowBits, [Operand::unread(value), UNUSED, count], width),
            _ => {
                let how = How::Shift { is_left: false, count_bits: 0xff, wraps: false };
                let moved = self.refine(how, [Operand::unread(value), UNUSED, count], width);
                let bits = self.derive(|to| Flow { take: 0xff00, rotate: 56, ..Flow::new(to, count.bits) });
                let length = Operand { bits, value: Value { shift: 8, ..count.value } };
                self.refine(How::LowBits, [Operand::unread(moved), UNUSED, length], width)
            }
        };
        self.set_flags_by([result; 2], result, result, width);
        self.write_result(result)
    }

    /// On memory, an offset in a register reaches beyond the operand, which is left to the rule for the taint.
    pub(super) fn bit_test_bits(&mut self) -> Option<()> {
        if self.instruction.op0_kind() == OpKind::Memory && self.register(1).is_some() {
            return None;
        }
        let (width, position) = (self.width(), self.source(1).known()?);
        let (value, count_bits) = (self.read(0).word(), self.size(0) as u8 * 8 - 1);
        let how = How::Shift { is_left: false, count_bits, wraps: false };
        let moved = self.refine(how, [Operand::unread(value), UNUSED, position], width);
        let anywhere = self.derive(|to| Flow {
            take: count_bits.into(),
            spread: Spread::All,
            ..Flow::new(to, position.bits)
        });
        let result = self.either(value, anywhere, width);
        self.write_flags(result, ALWAYS_PUBLIC, !0);
        self.set_flags(RflagsBits::CF, [moved, ALWAYS_PUBLIC], 1);
        self.write_result(result)
    }
}

//! Rules for the general-purpose instructions.

use iced_x86::{Mnemonic, OpKind, Register};

use super::table::Shift;
use crate::taint::address::Field;
use crate::taint::builder::{Builder, NOTHING, reads, writes};
use crate::taint::low_bytes;
use crate::taint::registers::{ALWAYS_PUBLIC, ARITHMETIC_FLAGS, FLAGS, RAX, Span, Word};
use crate::taint::summary::{Exit, Flow, Op, Spread};

impl Builder<'_> {
    fn two_sources(&mut self) -> [Word; 2] {
        let sources = self.effective_sources();
        [0, 1].map(|index| sources.get(index).map_or(ALWAYS_PUBLIC, |value| value.word()))
    }

    /// Sets the flags, and the first operand unless the instruction only compares.
    fn combine(&mut self, [a, b]: [Word; 2], take: u64, spread: Spread) {
        self.write_flags(a, b, take);
        if writes(self.info.op_access(0)) {
            let result = self.temporary(self.size(0));
            self.flow(Flow { b, take, spread, ..Flow::new(result.word(), a) });
            self.write(0, result);
        }
    }

    pub(super) fn bitwise(&mut self) {
        // A byte of the immediate may fix the result's byte.
        let deciding_byte = match self.instruction.mnemonic() {
            Mnemonic::And | Mnemonic::Test => Some(0),
            Mnemonic::Or => Some(0xff),
            _ => None,
        };
        let open_bytes = self.immediate().map_or(!0, |immediate| {
            u64::from_le_bytes(
                immediate.to_le_bytes().map(|it| if Some(it) == deciding_byte { 0 } else { 0xff }),
            )
        });
        let sources = self.two_sources();
        self.combine(sources, open_bytes & low_bytes(self.size(0)), Spread::None);
    }

    pub(super) fn arithmetic(&mut self) {
        let [mut a, b] = self.two_sources();
        if self.instruction.rflags_read() != 0 {
            let with_carry = self.temporary(8).word();
            self.flow(Flow { take: low_bytes(self.size(0)), ..Flow::new(with_carry, a) });
            self.absorb_flags_read(with_carry);
            a = with_carry;
        }
        self.combine([a, b], low_bytes(self.size(0)), Spread::Upwards);
    }

    pub(super) fn load_address(&mut self) {
        let parts = [self.instruction.memory_base(), self.instruction.memory_index()];
        let words = parts.map(|part| Span::of(part).map_or(ALWAYS_PUBLIC, Span::word));
        self.combine(words, low_bytes(self.size(0)), Spread::Upwards);
    }

    pub(super) fn exchange(&mut self) {
        let [first, second] = [0, 1].map(|operand| {
            let value = self.read(operand);
            self.arrange(value.len, |index| value.byte(index))
        });
        // Memory is the first operand, and is written while the registers of its address are unchanged.
        self.write(0, second);
        self.write(1, first);
    }

    pub(super) fn conditional_move(&mut self) {
        let (old, new) = (self.read(0), self.read(1));
        let result = self.temporary(old.len);
        self.flow(Flow { b: new.word(), ..Flow::new(result.word(), old.word()) });
        self.absorb_flags_read(result.word());
        self.write(0, result);
    }

    pub(super) fn shift(&mut self, shift: Shift) {
        let bits = self.size(0) * 8;
        let count = self.immediate().map(|count| count as usize & if bits == 64 { 63 } else { 31 });
        let Some(count) = count.filter(|_| shift != Shift::Other) else {
            // A count of zero leaves the flags as they were.
            let old_flags = self.arrange(8, |index| Span::at(FLAGS, 8).byte(index));
            let inputs = self.mix();
            // So does a rotation through all of a narrow register and the carry, except for OF.
            if count.is_none() || bits < 32 {
                let (put, spread) =
                    (ARITHMETIC_FLAGS, if count.is_some() { Spread::All } else { Spread::None });
                self.flow(Flow { b: inputs, spread, put, keep: !0, ..Flow::new(FLAGS, old_flags.word()) });
            }
            return;
        };
        let source_bit = |bit: usize| match shift {
            Shift::Left => bit.checked_sub(count),
            Shift::Right => Some(bit + count),
            Shift::RightSigned => Some((bit + count).min(bits - 1)),
            Shift::RotateLeft => Some((bit + bits - count % bits) % bits),
            Shift::RotateRight | Shift::Other => Some((bit + count) % bits),
        };
        let value = self.read(self.instruction.op_count() - 2);
        self.write_flags(value.word(), ALWAYS_PUBLIC, low_bytes(value.len));
        let result = self.arrange(value.len, |index| {
            [8 * index, 8 * index + 7].into_iter().filter_map(|bit| value.byte(source_bit(bit)? / 8))
        });
        self.write(0, result);
    }

    /// On memory, a bit offset in a register reaches beyond the operand.
    pub(super) fn bit_test(&mut self) {
        let (Some(offset), [memory]) = (self.register(1), self.info.used_memory()) else {
            self.mix();
            return;
        };
        let mut access = self.describe(memory);
        let low_bit = (offset.size() * 8).ilog2() as u8;
        let bits = offset.size() as u8 * 8 - low_bit;
        let word = self.captured(offset);
        access.address.field =
            Some(Field { word, low_bit, bits, is_signed: true, scale: offset.size() as u8 });

        let (inputs, position) = (self.accumulator(), self.read(1));
        self.absorb(inputs, position);
        let with_index = self.temporary(8).word();
        self.flow(Flow { b: access.depends_on[1], ..Flow::new(with_index, inputs) });
        access.depends_on[1] = with_index;

        let (access, loaded) = (self.add_access(access), self.temporary(8));
        self.emit(Op::LoadUnion { to: loaded.word(), access });
        self.absorb(inputs, loaded);
        if writes(memory.access()) {
            self.emit(Op::StoreUnion { from: inputs, access, is_certain: true });
        }
        self.write_flags(inputs, ALWAYS_PUBLIC, !0);
    }

    pub(super) fn translate(&mut self) {
        let [memory] = self.info.used_memory() else { return };
        let mut access = self.describe(memory);
        let word = self.captured(Register::RAX);
        access.address.field = Some(Field { word, low_bit: 0, bits: 8, is_signed: false, scale: 1 });
        access.depends_on[1] = self.arrange(1, |_| Span::at(RAX, 1).byte(0)).word();
        let (access, value) = (self.add_access(access), self.temporary(1));
        self.emit(Op::Load { to: value.word(), access });
        self.write_register(Register::AL, value);
    }

    pub(super) fn jump(&mut self) {
        if matches!(self.instruction.op0_kind(), OpKind::Register | OpKind::Memory) {
            let target = self.read(0);
            self.emit(Op::Branch { on: target.word(), site: self.site() });
            self.summary.exits_by_pointer = true;
        }
    }

    pub(super) fn call(&mut self) {
        self.jump();
        self.store(NOTHING);
        if let Some(access) = self.summary.accesses.last() {
            self.summary.exit = Exit::Call { slot: access.address };
        }
    }

    pub(super) fn ret(&mut self) {
        let Some(memory) = self.info.used_memory().iter().find(|memory| reads(memory.access())) else {
            return;
        };
        let target = self.load();
        self.emit(Op::Branch { on: target.word(), site: self.site() });
        self.summary.exit =
            Exit::Return { slot: self.describe(memory).address, result: self.captured(Register::RAX) };
    }

    /// The kernel's result is public, and r11 receives the flags.
    pub(super) fn syscall(&mut self) {
        let flags = self.accumulator();
        self.absorb(flags, Span::at(FLAGS, 8));
        self.write_register(Register::R11, Span::at(flags, 2));
        self.write_register(Register::RAX, NOTHING);
        self.write_register(Register::RCX, NOTHING);
    }
}

//! Instructions that choose among elements by a mask: blends, masked moves, gathers, and all of AVX-512.

use iced_x86::{OpKind, Register};
use tacit_pintools::Captured;
use tacit_profile::Kind;

use super::table;
use crate::taint::address::Field;
use crate::taint::bits::{How, Operand, whole_bytes};
use crate::taint::builder::{Builder, NOTHING, writes};
use crate::taint::registers::{Span, Word};
use crate::taint::summary::{Access, Flow, Op, Spread};

/// What chooses.
#[derive(Clone, Copy)]
pub enum Mask {
    /// The top bit of each element of a vector register.
    Signs(Register),
    /// The low bits of a `k` register.
    Opmask(Register),
}

impl Builder<'_> {
    pub fn opmask(&self) -> Option<Register> {
        Some(self.instruction.op_mask()).filter(|&mask| mask != Register::None)
    }

    /// Each element comes from `on` where the mask is set, and otherwise from `off`.
    pub(super) fn choose(&mut self, len: usize, element: usize, [off, on]: [Span; 2], mask: Mask) -> Span {
        let result = self.temporary(len);
        for (index, (to, _)) in result.words().enumerate() {
            let (register, word, first_bit, stride) = match mask {
                Mask::Signs(register) => (register, index, 8 * element - 1, 8 * element),
                Mask::Opmask(register) => (register, 0, index * 8 / element, 1),
            };
            let bits = Span::of(register).unwrap_or(NOTHING).nth_word(word);
            let [a, b] = [off, on].map(|value| value.nth_word(index));
            if let Some(value) = self.register_value(register, word).filter(|_| self.is_for_bits) {
                let how =
                    How::Select { element: element as u8, first_bit: first_bit as u8, stride: stride as u8 };
                self.refine_into(
                    to,
                    how,
                    [Operand::unread(a), Operand::unread(b), Operand { bits, value }],
                    !0,
                );
            } else {
                let spread = if stride == 1 { Spread::All } else { Spread::within(element) };
                self.flow(Flow { b, ..Flow::new(to, a) });
                self.flow(Flow { spread, keep: !0, ..Flow::new(to, bits) });
            }
        }
        result
    }

    /// Which memory an instruction touches depends on its mask.
    pub(super) fn touch_under(&mut self, mask: Mask, lanes: usize, element: usize) {
        let on = self.accumulator();
        match mask {
            Mask::Signs(register) => {
                let signs = (1..=8 / element).fold(0, |all, lane| all | 0x80 << (8 * (lane * element - 1)));
                for (word, _) in Span::of(register).unwrap_or(NOTHING).part(0, lanes * element).words() {
                    self.absorb_bits(on, word, signs);
                }
            }
            Mask::Opmask(register) => {
                let word = Span::of(register).unwrap_or(NOTHING).word();
                self.absorb_bits(on, word, !u64::MAX.unbounded_shl(lanes as u32));
            }
        }
        self.emit(Op::Leak { kind: Kind::Address, on, site: self.site() });
    }

    /// For any instruction of AVX-512 that has both an opmask and a memory operand, but for a comparison. There the mask
    /// serves as an `and`, as in the C library's `strcmp`.
    pub(super) fn touch_under_opmask(&mut self) {
        let has_memory = self.instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        if let Some(mask) = self.opmask().filter(|_| has_memory && !self.instruction.op0_register().is_k()) {
            let widest =
                (0..self.instruction.op_count()).map(|operand| self.size(operand)).max().unwrap_or(0);
            let element = self.masked_element();
            self.touch_under(Mask::Opmask(mask), widest / element, element);
        }
    }

    /// The size of the elements to which an opmask's bits belong.
    fn masked_element(&self) -> usize {
        table::row(self.instruction.mnemonic()).masked_element.into()
    }

    /// Writes the first operand of an instruction that has this opmask.
    pub fn write_under(&mut self, mask: Register, value: Span) {
        let (element, len) = (self.masked_element(), self.size(0));
        match self.register(0) {
            Some(target) if target.is_k() => {
                let (result, bits) = (self.temporary(8), Span::of(mask).unwrap_or(NOTHING).word());
                match self.register_value(mask, 0).filter(|_| self.is_for_bits) {
                    // The comparison's own value is not known, so it is taken to hide nothing.
                    Some(known) => {
                        let compared = Operand { bits: value.word(), ..Operand::constant(!0) };
                        let operands = [compared, Operand { bits, value: known }, Operand::constant(0)];
                        self.refine_into(
                            result.word(),
                            How::And { negates: [false; 2], is_blunt: false },
                            operands,
                            !0,
                        );
                    }
                    None => self.flow(Flow { b: bits, ..Flow::new(result.word(), value.word()) }),
                }
                self.write_register(target, result);
            }
            Some(target) => {
                let old = if self.instruction.zeroing_masking() { NOTHING } else { self.read(0) };
                let merged = self.choose(len, element, [old, value], Mask::Opmask(mask));
                self.write_register(target, merged);
            }
            None => {
                let Some(memory) = self.info.used_memory().iter().find(|it| writes(it.access())) else {
                    return;
                };
                let access = self.describe(memory);
                self.store_under(access, element, value, Mask::Opmask(mask));
            }
        }
    }

    /// The taint knows no values, so for it each element may be the old one or the new.
    fn store_under(&mut self, whole: Access, element: usize, value: Span, mask: Mask) {
        let len = usize::from(whole.bytes);
        if self.is_for_bits {
            let (access, old) = (self.add_access(whole), self.temporary(len));
            self.emit(Op::Load { to: old.word(), access });
            let from = self.choose(len, element, [old, value], mask).word();
            return self.emit(Op::Store { from, access });
        }
        let (value, piece) = (self.choose(len, element, [NOTHING, value], mask), element.max(4).min(len));
        for offset in (0..len).step_by(piece) {
            let mut access = Access { bytes: piece as u16, ..whole };
            access.address.displacement = whole.address.displacement.wrapping_add(offset as u64);
            let from = self.arrange(piece, |index| value.byte(offset + index)).word();
            let access = self.add_access(access);
            self.emit(Op::StoreUnion { from, access, is_certain: false });
        }
    }

    pub(super) fn masked_move(&mut self, element: usize) {
        let [memory] = self.info.used_memory() else { return };
        // `maskmovdqu` names its mask last, and the others before the value.
        let (mask, value) = if element == 1 { (2, 1) } else { (1, 2) };
        let Some(mask) = self.register(mask).map(Mask::Signs) else { return };
        let value = self.read(value);
        self.touch_under(mask, value.len / element, element);
        if writes(memory.access()) {
            let access = self.describe(memory);
            self.store_under(access, element, value, mask);
        } else {
            let loaded = self.choose(value.len, element, [NOTHING, value], mask);
            self.write(0, loaded);
        }
    }

    pub(super) fn blend(&mut self, element: usize) {
        let (count, len) = (self.instruction.op_count(), self.size(0));
        let first = u32::from(count > 2);
        let (mut off, on) = (self.read(first), self.read(first + 1));
        let mask = match self.opmask() {
            Some(mask) => Mask::Opmask(mask),
            None if count == 3 => return self.write(0, on),
            None => Mask::Signs(if count == 4 { self.instruction.op3_register() } else { Register::XMM0 }),
        };
        if self.instruction.zeroing_masking() {
            off = NOTHING;
        }
        let result = self.choose(len, element, [off, on], mask);
        self.write_register(self.instruction.op0_register(), result);
    }

    /// `vpmovm2b` and its kin.
    pub(super) fn spread_opmask(&mut self, element: usize) {
        let result =
            self.choose(self.size(0), element, [NOTHING; 2], Mask::Opmask(self.instruction.op1_register()));
        self.write(0, result);
    }

    /// One access for each element of a gather or a scatter, whose vector of data is this operand.
    fn element_accesses(&mut self, data: u32) -> Option<(Vec<Access>, Mask)> {
        let [memory] = self.info.used_memory() else { return None };
        let indices = Span::of(memory.index())?;
        let (index_bytes, element) = (memory.vsib_size() as usize, memory.memory_size().size());
        let count = (indices.len / index_bytes).min(self.size(data) / element);
        let mask = self.opmask().map(Mask::Opmask).or(self.register(2).map(Mask::Signs))?;
        if let Mask::Signs(_) = mask {
            self.touch_under(mask, count, element);
        }
        let (common, number) = (self.describe(memory), memory.index().number() as u8);
        let accesses = (0..count).map(|lane| lane * index_bytes).map(|offset| {
            let mut access = common;
            let half = self.captured_as(Captured::vector_half(number, offset >= 32), self.instruction.ip());
            access.address.field = Some(Field {
                word: half.saturating_add((offset % 32 / 8) as u16),
                low_bit: (offset % 8 * 8) as u8,
                bits: index_bytes as u8 * 8,
                is_signed: true,
                scale: memory.scale() as u8,
            });
            access.depends_on[1] = self.arrange(index_bytes, |index| indices.byte(offset + index)).word();
            access
        });
        Some((accesses.collect(), mask))
    }

    fn clear(&mut self, (Mask::Signs(register) | Mask::Opmask(register)): Mask) {
        self.write_register(register, NOTHING);
    }

    pub(super) fn gather(&mut self) {
        let Some((accesses, mask)) = self.element_accesses(0) else { return };
        let (element, mut loaded) = (usize::from(accesses[0].bytes), Vec::new());
        for access in accesses {
            let (access, value) = (self.add_access(access), self.temporary(element));
            self.emit(Op::Load { to: value.word(), access });
            loaded.push(value);
        }
        let loaded =
            self.arrange(loaded.len() * element, |index| loaded[index / element].byte(index % element));
        let old = self.read(0);
        let result = self.choose(loaded.len, element, [old, loaded], mask);
        self.write_register(self.instruction.op0_register(), result);
        self.clear(mask);
    }

    /// Each element is taken as one that may be stored, with what its bit of the mask adds.
    pub(super) fn scatter(&mut self) {
        let Some((accesses, mask)) = self.element_accesses(1) else { return };
        let (element, data) = (usize::from(accesses[0].bytes), self.read(1));
        let stored = self.choose(data.len, element, [NOTHING, data], mask);
        for (lane, access) in accesses.into_iter().enumerate() {
            let value = self.arrange(element, |index| stored.byte(lane * element + index));
            let access = self.add_access(access);
            self.emit(Op::StoreUnion { from: value.word(), access, is_certain: false });
        }
        self.clear(mask);
    }

    /// Adds some bits of a word to an accumulator. The taint has only whole bytes.
    fn absorb_bits(&mut self, accumulator: Word, word: Word, bits: u64) {
        let take = if self.is_for_bits { bits } else { whole_bytes(bits) };
        self.flow(Flow { spread: Spread::All, take, keep: !0, ..Flow::new(accumulator, word) });
    }
}

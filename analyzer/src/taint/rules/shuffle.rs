//! Rules for the vector instructions that only move bytes, in a pattern known from their encoding.

use crate::taint::builder::{Builder, NOTHING};
use crate::taint::registers::Span;

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shuffle {
    UnpackLow(usize),
    UnpackHigh(usize),
    HighToLow,
    /// Four elements that start at byte `from` of each lane, chosen by two bits each.
    Pick {
        element: usize,
        from: usize,
    },
    PickDoubles,
    PickHalves,
    /// Each 16 bytes come from any of one operand's: the lower half from the first, and the upper from the second.
    PickQuarters,
    Align,
    /// As `Align`, over whole registers, by elements of this size.
    AlignElements(usize),
    BytesLeft,
    BytesRight,
    Blend(usize),
    Insert(usize),
    Extract(usize),
    /// Part of a register, from or to memory or the start of another register.
    MovePart {
        bytes: usize,
        at: usize,
    },
    Broadcast(usize),
    Widen {
        from: usize,
        to: usize,
    },
    Narrow {
        from: usize,
        to: usize,
    },
}

/// With one source, `a` and `b` are the same.
struct Operands {
    a: Span,
    b: Span,
    immediate: usize,
    result_len: usize,
}

impl Shuffle {
    /// Where byte `index` of the result comes from. It is zero if from nowhere.
    fn source(self, index: usize, &Operands { a, b, immediate, result_len }: &Operands) -> Option<usize> {
        let (lane, within) = (index / 16 * 16, index % 16);
        let unpack = |element: usize, from: usize| {
            [a, b][within / element % 2]
                .byte(lane + from + within / (2 * element) * element + within % element)
        };
        let insert = |bytes: usize, at: usize| match index.checked_sub(at) {
            Some(offset) if offset < bytes => b.byte(offset),
            _ => a.byte(index),
        };
        match self {
            Self::UnpackLow(element) => unpack(element, 0),
            Self::UnpackHigh(element) => unpack(element, 8),
            Self::HighToLow => [b, a][index / 8].byte(8 + index % 8),
            Self::Pick { element, from } => {
                let lane_len = (4 * element).max(16);
                let Some(offset) = (index % lane_len).checked_sub(from).filter(|it| *it < 4 * element) else {
                    return a.byte(index);
                };
                let choice = immediate >> (offset / element * 2) & 3;
                [a, b][offset / element / 2].byte(index - offset + choice * element + offset % element)
            }
            Self::PickDoubles => {
                [a, b][within / 8].byte(lane + (immediate >> (index / 8) & 1) * 8 + index % 8)
            }
            Self::PickHalves => {
                let choice = immediate >> (lane / 4);
                [a, b][choice >> 1 & 1].byte((choice & 1) * 16 + within).filter(|_| choice & 8 == 0)
            }
            Self::Align => [b, a].get((within + immediate) / 16)?.byte(lane + (within + immediate) % 16),
            Self::PickQuarters => {
                let (quarters, source) = (result_len / 16, [a, b][2 * index / result_len]);
                source.byte((immediate >> (lane / 16 * quarters / 2)) % quarters * 16 + within)
            }
            Self::AlignElements(element) => {
                let position = index + immediate * element % result_len;
                [b, a][position / result_len].byte(position % result_len)
            }
            Self::BytesLeft => a.byte(lane + within.checked_sub(immediate)?),
            Self::BytesRight => a.part(lane, 16).byte(within + immediate),
            Self::Blend(element) => [a, b][immediate >> (index / element % 8) & 1].byte(index),
            Self::Insert(element) => insert(element, immediate * element % result_len),
            Self::Extract(element) => a.part(immediate * element % a.len, element).byte(index),
            Self::MovePart { bytes, at } if result_len == bytes => b.byte(at + index),
            Self::MovePart { bytes, at } => insert(bytes, at),
            Self::Broadcast(element) => a.byte(index % element),
            Self::Widen { from, to } => a.part(index / to * from, from).byte(index % to),
            Self::Narrow { from, to } => a.byte(index / to * from + index % to),
        }
    }
}

impl Builder<'_> {
    pub(super) fn shuffle(&mut self, shuffle: Shuffle) {
        let immediate = self.immediate();
        let count = self.instruction.op_count() - u32::from(immediate.is_some());
        let b = self.read(count - 1);
        // Without VEX, the destination is also the first of two sources.
        let a = match shuffle {
            _ if count == 3 => self.read(1),
            _ if count == 2 && self.keeps_or_reads_destination() => self.read(0),
            Shuffle::MovePart { .. } => NOTHING,
            _ => b,
        };
        let operands =
            Operands { a, b, immediate: immediate.unwrap_or(0) as u8 as usize, result_len: self.size(0) };
        let result = self.arrange(operands.result_len, |index| shuffle.source(index, &operands));
        self.write(0, result);
    }

    fn keeps_or_reads_destination(&self) -> bool {
        use iced_x86::Mnemonic::{Movhlps, Movhpd, Movhps, Movlhps, Movlpd, Movlps};
        let is_half_move =
            matches!(self.instruction.mnemonic(), Movhlps | Movlhps | Movhps | Movhpd | Movlps | Movlpd);
        self.register(0).is_some() && (is_half_move || crate::taint::builder::reads(self.info.op_access(0)))
    }
}

//! The taint of a thread's registers, as an array of words, and where each register sits in it.

use std::ops::{Index, IndexMut};

use iced_x86::Register;

use super::{Taint, union};

/// An index into [`Registers`].
pub type Word = u8;

pub const RAX: Word = 0;
pub const RCX: Word = 1;
pub const RSP: Word = 4;
pub const RSI: Word = 6;
pub const RDI: Word = 7;
/// Sixteen registers of four words each.
pub const VECTORS: Word = 16;
/// A byte for each of the first seven `RflagsBits`.
pub const FLAGS: Word = 80;
/// All x87 and MMX state. Its registers rotate, so they share one taint, which accumulates.
pub const X87: Word = 81;
/// The exception flags, which accumulate too.
pub const MXCSR: Word = 82;
/// AVX-512 state, which only a program that ignores CPUID uses, and segment registers.
pub const OTHER: Word = 83;
/// Never written.
pub const ALWAYS_PUBLIC: Word = 84;
/// Words from here on hold values within one instruction.
pub const TEMPORARIES: Word = 85;

/// Masks of the `FLAGS` word.
pub const ARITHMETIC_FLAGS: u64 = super::low_bytes(6);
pub const DIRECTION_FLAG: u64 = 0xff << 48;

/// Consecutive bytes in [`Registers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub const fn at(word: Word, len: usize) -> Self {
        Self { start: word as usize * 8, len }
    }

    /// The bytes of a register that has its own, unlike those in `X87` and `OTHER`.
    pub fn of(register: Register) -> Option<Self> {
        if register.is_gpr() {
            let is_high_byte = (Register::AH..=Register::BH).contains(&register);
            let start = register.full_register().number() * 8 + usize::from(is_high_byte);
            Some(Self { start, len: register.size() })
        } else if register.is_vector_register() && register.number() < 16 {
            Some(Self::at(VECTORS + 4 * register.number() as Word, register.size().min(32)))
        } else {
            None
        }
    }

    pub fn word(self) -> Word {
        (self.start / 8) as Word
    }

    /// The position of the span's byte `index`, if it has one.
    pub fn byte(self, index: usize) -> Option<usize> {
        (index < self.len).then(|| self.start + index)
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { start: self.start + offset, len }
    }

    /// Each word that the span touches, with the mask of its bytes there.
    pub fn words(self) -> impl Iterator<Item = (Word, u64)> {
        let end = self.start + self.len;
        (self.start / 8..end.div_ceil(8)).map(move |word| {
            let mask =
                super::low_bytes(end - word * 8) & !super::low_bytes(self.start.saturating_sub(word * 8));
            (word as Word, mask)
        })
    }
}

#[derive(Clone)]
#[repr(transparent)]
pub struct Registers([u64; 256]);

impl Default for Registers {
    fn default() -> Self {
        Self([0; 256])
    }
}

impl Registers {
    pub fn taint_of(&self, register: Register) -> Taint {
        let words = Span::of(register).into_iter().flat_map(Span::words);
        union(words.fold(0, |all, (word, mask)| all | self[word] & mask))
    }

    pub fn declassify(&mut self, registers: &[Register]) {
        for (word, mask) in registers.iter().filter_map(|&it| Span::of(it)).flat_map(Span::words) {
            self[word] &= !mask;
        }
    }

    /// The kernel gives a signal handler fresh vector and x87 registers.
    pub fn reset_extended_state(&mut self) {
        self.0[VECTORS.into()..FLAGS.into()].fill(0);
        self.0[X87.into()..=OTHER.into()].fill(0);
    }
}

impl Index<Word> for Registers {
    type Output = u64;

    #[inline(always)]
    fn index(&self, word: Word) -> &u64 {
        &self.0[word as usize]
    }
}

impl IndexMut<Word> for Registers {
    #[inline(always)]
    fn index_mut(&mut self, word: Word) -> &mut u64 {
        &mut self.0[word as usize]
    }
}

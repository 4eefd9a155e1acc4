//! The taint of a thread's registers, as an array of words, and where each register sits in it.

use std::ops::{Index, IndexMut};

use iced_x86::Register;

use super::bits::{meaningful, whole_bytes};
use super::{Taint, union};

/// An index into [`Registers`].
pub type Word = u16;

pub const RAX: Word = 0;
pub const RCX: Word = 1;
pub const RSP: Word = 4;
pub const RSI: Word = 6;
pub const RDI: Word = 7;
/// Thirty-two registers of `VECTOR_WORDS` each.
pub const VECTORS: Word = 16;
pub const VECTOR_WORDS: Word = 8;
/// AVX-512's eight.
pub const OPMASKS: Word = VECTORS + 32 * VECTOR_WORDS;
/// A byte for each of the first seven `RflagsBits`.
pub const FLAGS: Word = OPMASKS + 8;
/// All x87 and MMX state. Its registers rotate, so they share one taint, which accumulates.
pub const X87: Word = FLAGS + 1;
/// The exception flags, which accumulate too.
pub const MXCSR: Word = FLAGS + 2;
/// Any other register, such as one for bounds or a tile.
pub const OTHER: Word = FLAGS + 3;
/// Never written.
pub const ALWAYS_PUBLIC: Word = FLAGS + 4;
/// Words from here on hold values within one instruction.
pub const TEMPORARIES: Word = FLAGS + 5;
/// This far on from each of the words above lie its secret bits.
pub const BITS: Word = 512;

/// Masks of the `FLAGS` word.
pub const ARITHMETIC_FLAGS: u64 = super::low_bytes(6);
pub const ZERO_FLAG: u64 = 0xff << 16;
pub const CARRY_FLAG: u64 = 0xff << 32;
pub const DIRECTION_FLAG: u64 = 0xff << 48;

/// The size of this processor's vector registers. Taint beyond that never needs clearing.
pub fn vector_bytes() -> usize {
    if is_x86_feature_detected!("avx512f") { 64 } else { 32 }
}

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
        } else if register.is_vector_register() {
            Some(Self::at(VECTORS + VECTOR_WORDS * register.number() as Word, register.size()))
        } else if register.is_k() {
            Some(Self::at(OPMASKS + register.number() as Word, 8))
        } else {
            None
        }
    }

    pub fn word(self) -> Word {
        (self.start / 8) as Word
    }

    /// For a span that starts at a word's first byte. All beyond its end is public.
    pub fn nth_word(self, index: usize) -> Word {
        if 8 * index < self.len { self.word() + index as Word } else { ALWAYS_PUBLIC }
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
pub struct Registers([u64; 2 * BITS as usize]);

impl Default for Registers {
    fn default() -> Self {
        Self([0; 2 * BITS as usize])
    }
}

impl Registers {
    /// The taint of those bytes of a register that have a secret bit, or without `by_bits`, of all.
    pub fn taint_of(&self, register: Register, by_bits: bool) -> Taint {
        let words = Span::of(register).into_iter().flat_map(Span::words);
        let counted = |word| if by_bits { whole_bytes(self.secret_bits(word)) } else { !0 };
        union(words.fold(0, |all, (word, mask)| all | self[word] & mask & counted(word)))
    }

    #[inline(always)]
    pub fn secret_bits(&self, word: Word) -> u64 {
        self[word + BITS] & meaningful(self[word])
    }

    /// Clears the bits that mean nothing, so that operations can read the word as it is.
    #[inline(always)]
    pub fn trim(&mut self, word: Word) {
        self[word + BITS] = self.secret_bits(word);
    }

    pub fn declassify(&mut self, registers: &[Register]) {
        for (word, mask) in registers.iter().filter_map(|&it| Span::of(it)).flat_map(Span::words) {
            self[word] &= !mask;
        }
    }

    /// Clears a general register's secret bits, and leaves its taint for masking.
    pub fn excuse(&mut self, register: Register) {
        self[BITS + register.number() as Word] = 0;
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
        &self.0[usize::from(word % (2 * BITS))]
    }
}

impl IndexMut<Word> for Registers {
    #[inline(always)]
    fn index_mut(&mut self, word: Word) -> &mut u64 {
        &mut self.0[usize::from(word % (2 * BITS))]
    }
}

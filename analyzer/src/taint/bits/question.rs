//! The only way in which taint depends on the program's values: by the answers to a few kinds of question.
//!
//! A replay asks the questions of its recorded run again, and applies only if the answers are the same.

use crate::taint::address::{ABSENT, captured};

/// A number that follows from what a run captured: `(word + scaled * scale >> shift) + constant`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Value {
    pub word: u16,
    pub scaled: u16,
    pub scale: u64,
    pub shift: u8,
    pub constant: u64,
}

impl Value {
    pub const fn constant(constant: u64) -> Self {
        Self { word: ABSENT, scaled: ABSENT, scale: 0, shift: 0, constant }
    }

    pub const fn captured(word: u16) -> Self {
        Self { word, ..Self::constant(0) }
    }

    pub fn plus(self, more: u64) -> Self {
        Self { constant: self.constant.wrapping_add(more), ..self }
    }

    pub fn is_constant(&self) -> bool {
        self.word == ABSENT && self.scaled == ABSENT
    }

    #[inline(always)]
    fn resolve(&self, words: &[u64]) -> u64 {
        let sum =
            captured(words, self.word).wrapping_add(captured(words, self.scaled).wrapping_mul(self.scale));
        (sum >> self.shift).wrapping_add(self.constant)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    And,
    Or,
    Xor,
    Add,
    Subtract,
}

/// What is asked about the result of the operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Test {
    /// All of it.
    Bits,
    /// Whether any of these bits is set: 1 or 0.
    AnyOf(u64),
    /// Whether it is this: 1 or 0.
    Equals(u64),
    /// Which of the bits in `of` differ between the result plus `least`, and that plus `range`.
    Differences { least: u64, range: u64, of: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Question {
    /// Each with the bits of it that count.
    pub operands: [(Value, u64); 2],
    pub operation: Operation,
    pub test: Test,
}

impl Question {
    /// Asks for some bits of one value.
    pub fn bits(value: Value, bits: u64) -> Self {
        Self {
            operands: [(value, bits), (Value::constant(0), 0)],
            operation: Operation::Or,
            test: Test::Bits,
        }
    }

    /// Asks whether any of some bits of one value is set.
    pub fn any(value: Value, bits: u64) -> Self {
        Self { test: Test::AnyOf(!0), ..Self::bits(value, bits) }
    }

    /// Whether every run gives the same answer.
    pub fn is_settled(&self) -> bool {
        matches!(self.test, Test::AnyOf(0) | Test::Differences { of: 0, .. })
            || self.operands.iter().all(|(value, bits)| value.is_constant() || *bits == 0)
    }

    #[inline(always)]
    pub fn answer(&self, words: &[u64]) -> u64 {
        let [(first, first_bits), (second, second_bits)] = &self.operands;
        let (first, second) = (first.resolve(words) & first_bits, second.resolve(words) & second_bits);
        let result = match self.operation {
            Operation::And => first & second,
            Operation::Or => first | second,
            Operation::Xor => first ^ second,
            Operation::Add => first.wrapping_add(second),
            Operation::Subtract => first.wrapping_sub(second),
        };
        match self.test {
            Test::Bits => result,
            Test::AnyOf(bits) => u64::from(result & bits != 0),
            Test::Equals(other) => u64::from(result == other),
            Test::Differences { least, range, of } => {
                let least = result.wrapping_add(least);
                (least ^ least.wrapping_add(range)) & of
            }
        }
    }
}

//! Operations on secret bits whose result depends on the values of the public bits around them.

use super::question::{Operation, Question, Test, Value};
use crate::taint::registers::{ALWAYS_PUBLIC, CARRY_FLAG, Registers, Word, ZERO_FLAG};
use crate::taint::{low_bytes, repeat};

/// The carry and zero flags have just these bits when each is secret, but "below or equal" is not.
const DECIDED_TOGETHER: u64 = (CARRY_FLAG | ZERO_FLAG) & repeat(1);

/// One word of an instruction's operand.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// Where its secret bits are.
    pub bits: Word,
    pub value: Value,
}

impl Operand {
    pub const fn constant(value: u64) -> Self {
        Self { bits: ALWAYS_PUBLIC, value: Value::constant(value) }
    }

    /// For an operand whose value the operation does not ask for.
    pub const fn unread(bits: Word) -> Self {
        Self { bits, value: Value::constant(0) }
    }
}

/// Replaces `to` with the secret bits of one word of a result.
#[derive(Clone, Copy, Debug)]
pub struct Refinement {
    pub to: Word,
    pub how: How,
    /// `How` calls them a, b and c.
    pub operands: [Operand; 3],
    /// The bits that the operation works on.
    pub width: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum How {
    /// `a & b`, with either negated first. A public zero hides the other's bit, or with `is_blunt`, only if the
    /// public bits hide all that they meet.
    And { negates: [bool; 2], is_blunt: bool },
    /// Any function of three bits, as `vpternlog` gives it.
    Logic { table: u8 },
    /// `a + b` or `a - b`. With `carries`, c is a carry whose value is not known.
    Sum { subtracts: bool, carries: bool },
    /// All ones if it is secret whether the operation on a and b gives zero. c has the secret bits of that result.
    IsZero(Operation),
    /// The carry and zero flags after a is compared with a constant that is `!width`, or with `is_inclusive` false,
    /// one more. `width` has the bits from some position up. b has the zero flag.
    Bound { is_inclusive: bool },
    /// All ones if "below or equal" is secret, by the flags in a.
    BelowOrEqual,
    /// All ones if the position of a's first set bit is secret. If it has none, the result is b.
    Scan { from_top: bool },
    /// a, shifted by `c & count_bits`, with b's bits coming in. With `wraps`, the count is taken modulo the width.
    Shift { is_left: bool, count_bits: u8, wraps: bool },
    /// As many low bits of a as c's lowest byte says.
    LowBits,
    /// Each element comes from b if its bit of c is set, and otherwise from a.
    Select { element: u8, first_bit: u8, stride: u8 },
    /// Each element of c is an index into the table that starts at a. With `can_zero`, its top bit gives a zero.
    Permute { element: u8, entries: u8, can_zero: bool },
    /// The smaller of each two bytes. A public zero hides the other.
    Minimum,
    /// The bytes of a before the first public zero, and none if b has one.
    BeforeZero,
}

/// All ones in each byte that is not zero.
pub const fn whole_bytes(word: u64) -> u64 {
    let tops = (((word & repeat(0x7f)) + repeat(0x7f)) | word) & repeat(0x80);
    (tops >> 7) * 0xff
}

const fn all_if(condition: bool) -> u64 {
    (condition as u64).wrapping_neg()
}

impl Refinement {
    /// The words whose secret bits it reads.
    pub fn inputs(&self) -> impl Iterator<Item = Word> {
        let table_words = match self.how {
            How::Permute { element, entries, .. } => Word::from(element) * Word::from(entries) / 8,
            _ => 0,
        };
        let first = self.operands[0].bits;
        self.operands.map(|operand| operand.bits).into_iter().chain(first..first + table_words)
    }

    /// The bits of those words that can matter.
    pub fn bits_read(&self) -> u64 {
        match self.how {
            How::And { .. } | How::Sum { .. } | How::IsZero(_) | How::Shift { .. } | How::LowBits => {
                self.width
            }
            How::Bound { .. } => self.width | ZERO_FLAG,
            How::BelowOrEqual => CARRY_FLAG | ZERO_FLAG,
            _ => !0,
        }
    }

    #[inline(always)]
    pub fn result(&self, registers: &Registers, mut ask: impl FnMut(Question) -> u64) -> u64 {
        let (width, [first, second, third]) = (self.width, &self.operands);
        let [a, b, c] = [first, second, third].map(|operand| registers[operand.bits] & self.bits_read());
        if a | b | c == 0 && !matches!(self.how, How::Permute { .. }) {
            return 0;
        }
        let both = |bits: [u64; 2], operation, test| Question {
            operands: [(first.value, bits[0] & width), (second.value, bits[1] & width)],
            operation,
            test,
        };
        match self.how {
            How::And { negates, is_blunt } => {
                let deciding = [b & !a, a & !b];
                let hiding = deciding[0] & all_if(negates[0]) | deciding[1] & all_if(negates[1]);
                if is_blunt {
                    a & b | (a | b) & all_if(ask(both(deciding, Operation::Or, Test::Equals(hiding))) == 0)
                } else {
                    a & b | ask(both(deciding, Operation::Or, Test::Bits)) ^ hiding
                }
            }
            How::Logic { table } => {
                let (secret, mut possible) = ([a, b, c], [0; 2]);
                let values = [0, 1, 2]
                    .map(|it| ask(Question::bits(self.operands[it].value, (a | b | c) & !secret[it])));
                for row in 0..8 {
                    let fits = |it: usize| secret[it] | values[it] ^ all_if(row >> (2 - it) & 1 == 0);
                    possible[usize::from(table >> row & 1)] |= fits(0) & fits(1) & fits(2);
                }
                possible[0] & possible[1]
            }
            // A carry grows with the operands, so one that is the same for the least and the greatest is public.
            How::Sum { subtracts, carries } => {
                let carry = u64::from(carries);
                let secret = a | b | u64::from(c != 0);
                let least = if subtracts { b.wrapping_add(carry).wrapping_neg() } else { 0 };
                let range = a.wrapping_add(b).wrapping_add(carry);
                let test = Test::Differences { least, range, of: secret.wrapping_neg() & !secret & width };
                secret
                    | ask(both([!a, !b], if subtracts { Operation::Subtract } else { Operation::Add }, test))
            }
            How::IsZero(operation) => {
                all_if(c != 0 && ask(both([!a, !b], operation, Test::AnyOf(!c & width))) == 0)
            }
            How::Bound { is_inclusive } => match a & width {
                _ if ask(Question::any(first.value, width & !a)) != 0 => b & ZERO_FLAG,
                0 => all_if(is_inclusive && b != 0) & DECIDED_TOGETHER,
                _ => CARRY_FLAG | b & ZERO_FLAG,
            },
            How::BelowOrEqual => all_if(!matches!(a & (CARRY_FLAG | ZERO_FLAG), 0 | DECIDED_TOGETHER)),
            How::Scan { from_top } => {
                let a = a & width;
                let before = match a {
                    0 => width,
                    _ if from_top => width & !(u64::MAX >> a.leading_zeros()),
                    _ => !a & (a - 1),
                };
                if ask(Question::any(first.value, before)) != 0 { 0 } else { all_if(a != 0) | b }
            }
            How::Shift { count_bits, .. } if c & u64::from(count_bits) != 0 => width,
            How::Shift { is_left, count_bits, wraps } => {
                let (bits, count) =
                    (width.count_ones(), ask(Question::bits(third.value, count_bits.into())) as u32);
                let count = if wraps { count % bits } else { count.min(bits) };
                let (a, b) = (u128::from(a), u128::from(b));
                let shifted =
                    if is_left { (a << bits | b) >> (bits - count) } else { (b << bits | a) >> count };
                shifted as u64 & width
            }
            How::LowBits if c & 0xff != 0 => width,
            How::LowBits => a & !u64::MAX.unbounded_shl(ask(Question::bits(third.value, 0xff)) as u32),
            How::Select { element, first_bit, stride } => {
                let lanes = || {
                    (0..8 / element).map(|it| {
                        (low_bytes(element.into()) << (8 * element * it), 1 << (first_bit + stride * it))
                    })
                };
                let deciding = lanes().filter(|(lane, bit)| (a ^ b) & lane != 0 && c & bit == 0);
                let set = ask(Question::bits(third.value, deciding.fold(0, |all, (_, bit)| all | bit)));
                let chosen = |bit: u64| {
                    if c & bit != 0 {
                        !0
                    } else if set & bit != 0 {
                        b
                    } else {
                        a
                    }
                };
                lanes().fold(0, |all, (lane, bit)| all | chosen(bit) & lane)
            }
            How::Permute { element, entries, can_zero } => {
                self.permute(registers, (element, entries), can_zero, ask)
            }
            How::Minimum => {
                let (a, b) = (whole_bytes(a), whole_bytes(b));
                a & b | whole_bytes(ask(both([b & !a, a & !b], Operation::Or, Test::Bits)))
            }
            How::BeforeZero if a == 0 => 0,
            How::BeforeZero => {
                let mut zeros = |operand: &Operand, secret: u64| {
                    !whole_bytes(ask(Question::bits(operand.value, !secret)) | secret)
                };
                if zeros(second, b) != 0 {
                    0
                } else {
                    a & !u64::MAX.unbounded_shl(zeros(first, a).trailing_zeros())
                }
            }
        }
    }

    fn permute(
        &self,
        registers: &Registers,
        (element, entries): (u8, u8),
        can_zero: bool,
        mut ask: impl FnMut(Question) -> u64,
    ) -> u64 {
        let (bytes, [table, _, control]) = (u64::from(element), &self.operands);
        let (lane, zeroing) = (low_bytes(element.into()), u64::from(can_zero) << 7);
        let entry = |index: u64| {
            registers[table.bits + (index * bytes / 8) as Word] >> (index * bytes % 8 * 8) & lane
        };
        let index_bits = u64::from(entries) - 1;
        // A table whose entries are all alike gives the same whichever is picked.
        let deciding = if (1..=index_bits).any(|index| entry(index) != entry(0)) {
            index_bits | zeroing
        } else {
            zeroing & all_if(entry(0) != 0)
        };
        let shifts = || (0..64).step_by(8 * usize::from(element));
        let secret = registers[control.bits];
        let indices = ask(Question::bits(
            control.value,
            shifts().fold(0, |all, shift| all | deciding << shift) & !secret,
        ));
        let picked = |shift: u64| match indices >> shift {
            _ if secret >> shift & (index_bits | zeroing) != 0 => lane,
            index if index & zeroing != 0 => 0,
            index => entry(index & index_bits),
        };
        shifts().fold(0, |all, shift| all | picked(shift) << shift)
    }
}

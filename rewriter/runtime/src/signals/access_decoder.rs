//! Decodes the few kinds of access to memory that templates emit around a masked store.

use tacit_abi::masks::{DISPLACEMENT, PROBE};

use super::context::{BY_NUMBER, Context, RSP};
use crate::raw::peek;
use crate::sys;

/// What a store writes, or where a load goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// Every byte is this one.
    Constant(u8),
    General(usize),
    Vector(u64),
}

impl Source {
    /// Where a byte of the register lies in a signal's frame.
    pub fn byte_in(self, context: &mut Context, index: u64) -> Option<u64> {
        const LOWER_HALVES: u64 = 160;
        const UPPER_HALVES: u64 = 576;
        match self {
            Self::Constant(_) => None,
            Self::General(number) => {
                Some(sys::address_of_mut(&mut context.registers[BY_NUMBER[number]]) + index)
            }
            Self::Vector(number) => {
                let halves = if index < 16 { LOWER_HALVES } else { UPPER_HALVES };
                Some(context.vectors + halves + 16 * number + index % 16)
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    /// Into a vector register.
    Load,
    Store,
    /// Into memory.
    Xor,
    /// See `tacit_abi::masks::PROBE`.
    Probe,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub operation: Operation,
    pub source: Source,
    /// Whether it is behind `gs`.
    pub is_mask: bool,
    /// For a mask, that of its data.
    pub address: u64,
    pub len: u64,
    /// This instruction's address, and the next one's.
    pub start: u64,
    pub next: u64,
}

/// The bits of a REX prefix, which a VEX prefix has too.
const WIDE: u8 = 8;
const HIGH_REGISTER: u8 = 4;
const HIGH_INDEX: u8 = 2;
const HIGH_BASE: u8 = 1;

struct Reader(u64);

impl Reader {
    fn take<T: crate::raw::Plain>(&mut self) -> T {
        self.0 += size_of::<T>() as u64;
        // SAFETY: this is the program's code, which is never borrowed.
        unsafe { peek(self.0 - size_of::<T>() as u64) }
    }
}

impl Access {
    pub fn is_store(&self) -> bool {
        matches!(self.operation, Operation::Store | Operation::Xor)
    }

    /// `context` has the registers of its address.
    pub fn decode(start: u64, context: &Context) -> Option<Self> {
        /// The two bits of a VEX prefix that stand for the prefix 0xf3.
        const REPEAT: u8 = 2;
        let is_probe = Reader(start).take::<[u8; 2]>() == PROBE;
        let mut code = Reader(start + if is_probe { PROBE.len() as u64 } else { 0 });
        let (mut opcode, mut is_mask, mut is_short, mut rex) = (code.take::<u8>(), false, false, 0);
        while matches!(opcode, 0x65 | 0x66 | 0x40..=0x4f) {
            is_mask |= opcode == 0x65;
            is_short |= opcode == 0x66;
            rex = if opcode < 0x50 { opcode } else { 0 };
            opcode = code.take();
        }
        // A vector instruction's opcode map, implied prefix, and size.
        let mut vector = None;
        if matches!(opcode, 0xc4 | 0xc5) {
            let first: u8 = code.take();
            let (map, last) = if opcode == 0xc4 { (first & 31, code.take()) } else { (1, first) };
            rex = !first >> 5 & if opcode == 0xc4 { 7 } else { HIGH_REGISTER };
            vector = Some((map, last & 3, if last & 4 != 0 { 32 } else { 16 }));
            opcode = code.take();
        }
        let extended = |bits: u8, flag: u8| usize::from(bits & 7) + if rex & flag != 0 { 8 } else { 0 };
        if vector.is_none() && matches!(opcode, 0x50..=0x57) {
            let (source, address) =
                (Source::General(extended(opcode, HIGH_BASE)), context.registers[RSP].wrapping_sub(8));
            return Some(Self {
                operation: Operation::Store,
                source,
                is_mask: false,
                address,
                len: 8,
                start,
                next: code.0,
            });
        }
        let modrm: u8 = code.take();
        let (mode, register) = (modrm >> 6, extended(modrm >> 3, HIGH_REGISTER));
        let word = if rex & WIDE != 0 { 8 } else { 4 >> u8::from(is_short) };
        let (operation, len) = match (vector, opcode) {
            _ if mode == 3 => return None,
            (Some((1, _, _)), 0x6e) => (Operation::Load, 4),
            (Some((1, REPEAT, _)), 0x7e) => (Operation::Load, 8),
            (Some((1, _, len)), 0x6f) => (Operation::Load, len),
            (Some((2, _, _)), 0x78) => (Operation::Load, 1),
            (Some((2, _, _)), 0x79) => (Operation::Load, 2),
            (Some((1, _, _)), 0x7e) => (Operation::Store, 4),
            (Some((1, _, _)), 0xd6) => (Operation::Store, 8),
            (Some((1, _, len)), 0x7f) => (Operation::Store, len),
            (None, 0x88 | 0xc6) => (Operation::Store, 1),
            (None, 0x89 | 0xc7) => (Operation::Store, word),
            (None, 0x31) => (Operation::Xor, word),
            (None, 0x80) if is_probe => (Operation::Probe, 1),
            _ => return None,
        };

        let value = |number: usize| context.registers[BY_NUMBER[number]];
        let scaled: Option<u8> = (modrm & 7 == 4).then(|| code.take());
        let index = scaled.map_or(0, |scaled| match extended(scaled >> 3, HIGH_INDEX) {
            4 => 0,
            index => value(index) << (scaled >> 6),
        });
        let base = extended(scaled.unwrap_or(modrm), HIGH_BASE);
        let has_base = mode != 0 || base & 7 != 5;
        let displacement: i64 = match mode {
            0 if has_base => 0,
            1 => code.take::<i8>().into(),
            _ => code.take::<i32>().into(),
        };
        let is_constant = matches!(opcode, 0x80 | 0xc6 | 0xc7);
        let source = match vector {
            Some(_) => Source::Vector(register as u64),
            // SAFETY: this is the program's code, which is never borrowed.
            None if is_constant => Source::Constant(unsafe { peek(code.0) }),
            None => Source::General(register),
        };
        let next = code.0 + if is_constant { len.min(4) } else { 0 };
        let origin = match scaled {
            _ if has_base => value(base),
            Some(_) => 0,
            None => next,
        };
        let displacement = displacement - if is_mask { DISPLACEMENT } else { 0 };
        let address = origin.wrapping_add(index).wrapping_add_signed(displacement);
        Some(Self { operation, source, is_mask, address, len, start, next })
    }
}

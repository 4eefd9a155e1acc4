//! Decodes the few kinds of store that templates emit.

use super::context::{BY_NUMBER, Context};
use crate::raw::peek;

#[derive(Clone, Copy)]
pub enum Source {
    /// Every byte is this one.
    Constant(u8),
    General(usize),
    Vector(u64),
}

pub struct Store {
    pub source: Source,
    /// Without the segment's base.
    pub address: u64,
    pub len: u64,
    /// The next instruction's address.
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

impl Store {
    /// `context` has the registers of its address.
    pub fn decode(at: u64, context: &Context) -> Option<Self> {
        let mut code = Reader(at);
        let (mut opcode, mut is_short, mut rex) = (code.take::<u8>(), false, 0);
        while matches!(opcode, 0x65 | 0x66 | 0x40..=0x4f) {
            is_short |= opcode == 0x66;
            rex = if opcode < 0x50 { opcode } else { 0 };
            opcode = code.take();
        }
        let mut vector_len = None;
        if matches!(opcode, 0xc4 | 0xc5) {
            let first: u8 = code.take();
            let last = if opcode == 0xc4 { code.take() } else { first };
            rex = !first >> 5 & if opcode == 0xc4 { 7 } else { HIGH_REGISTER };
            vector_len = Some(if last & 4 != 0 { 32 } else { 16 });
            opcode = code.take();
        }
        let extended = |bits: u8, flag: u8| usize::from(bits & 7) + if rex & flag != 0 { 8 } else { 0 };
        let modrm: u8 = code.take();
        let (mode, register) = (modrm >> 6, extended(modrm >> 3, HIGH_REGISTER));
        let word = if rex & WIDE != 0 { 8 } else { 4 >> u8::from(is_short) };
        let len = match (vector_len, opcode) {
            _ if mode == 3 => return None,
            (Some(_), 0x7e) => 4,
            (Some(_), 0xd6) => 8,
            (Some(len), 0x7f) => len,
            (None, 0x88 | 0xc6) => 1,
            (None, 0x89 | 0x31 | 0xc7) => word,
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
        let displacement = match mode {
            0 if has_base => 0,
            1 => code.take::<i8>().into(),
            _ => code.take::<i32>().into(),
        };
        let is_constant = matches!(opcode, 0xc6 | 0xc7);
        let source = match vector_len {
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
        Some(Self {
            source,
            address: origin.wrapping_add(index).wrapping_add_signed(displacement),
            len,
            next,
        })
    }
}

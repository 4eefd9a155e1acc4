//! Turns a store into a shared file into a public one, as a file must never hold masked bytes.
//!
//! The masks of such pages are read-only, so the store of the mask faults. A secret store comes in
//! two shapes: the mask's store and then the masked value's, or the mask's store and then an XOR
//! of the value into the mask's register.

use super::context::{BY_NUMBER, Context, RIP};
use crate::modules::Place;
use crate::stop::stop;
use crate::sys::{peek, poke};

#[derive(Clone, Copy)]
enum Source {
    Constant,
    General(usize),
    Vector(u64),
}

/// Decodes the stores that templates emit. Returns the source and the next instruction's address.
fn decode_store(mut at: u64) -> Option<(Source, u64)> {
    let mut next = || {
        at += 1;
        peek::<u8>(at - 1)
    };
    let (mut byte, mut word_sized, mut high) = (next(), false, 0);
    while matches!(byte, 0x65..=0x67 | 0x40..=0x4f) {
        word_sized |= byte == 0x66;
        high = if byte & 0xf4 == 0x44 { 8 } else { 0 };
        byte = next();
    }
    let is_vector = matches!(byte, 0xc4 | 0xc5);
    if is_vector {
        let first = next();
        high = !first >> 4 & 8;
        if byte == 0xc4 {
            next();
        }
        byte = next();
    }
    let modrm = next();
    let (mode, register) = (modrm >> 6, high | modrm >> 3 & 7);
    let (source, immediate) = match (is_vector, byte) {
        (true, 0x7e | 0x7f | 0xd6) => (Source::Vector(register.into()), 0),
        (false, 0x88 | 0x89) => (Source::General(register.into()), 0),
        (false, 0xc6) => (Source::Constant, 1),
        (false, 0xc7) => (Source::Constant, if word_sized { 2 } else { 4 }),
        _ => return None,
    };
    let base = if modrm & 7 == 4 { next() } else { modrm } & 7;
    let displacement = match mode {
        0 if base != 5 => 0,
        0 | 2 => 4,
        1 => 1,
        _ => return None,
    };
    Some((source, at + displacement + immediate))
}

pub fn make_public(context: &mut Context) {
    let pc = context.registers[RIP];
    let Some((mask, next)) = decode_store(pc) else {
        stop!("the store at {} cannot write to a shared file mapping under masking", Place(pc));
    };
    context.registers[RIP] = next;
    match (mask, decode_store(next)) {
        (Source::General(mask), Some((Source::General(value), _))) => {
            context.registers[BY_NUMBER[value]] ^= context.registers[BY_NUMBER[mask]];
        }
        (Source::General(mask), _) => context.registers[BY_NUMBER[mask]] = 0,
        (Source::Vector(mask), Some((Source::Vector(value), _))) => {
            const LOWER_HALVES: u64 = 160;
            const UPPER_HALVES: u64 = 576;
            for halves in [LOWER_HALVES, UPPER_HALVES].map(|offset| context.vectors + offset) {
                poke(
                    halves + 16 * value,
                    peek::<u128>(halves + 16 * value) ^ peek::<u128>(halves + 16 * mask),
                );
            }
        }
        _ => {}
    }
}

//! Turns a store into a public one where memory must never hold masked bytes, as in a mapped file.
//!
//! The masks of such pages are read-only, so the store of the mask faults. A masked store comes in
//! three shapes: the mask's store and then the masked value's, the mask's store and then an XOR of
//! the value into the mask's register, or an XOR into the mask and then one into the data.

use super::context::{BY_NUMBER, Context, RIP};
use super::store_decoder::{Source, Store};
use crate::layout;
use crate::modules::Described;
use crate::probe::through_kernel;
use crate::raw::{peek, poke};
use crate::regions::Regions;
use crate::stop::stop;
use crate::sys::{self};

/// Where a byte of a register lies in a signal's frame.
fn byte_of(source: Source, index: u64, context: &mut Context) -> Option<u64> {
    const LOWER_HALVES: u64 = 160;
    const UPPER_HALVES: u64 = 576;
    match source {
        Source::Constant(_) => None,
        Source::General(number) => {
            Some(sys::address_of_mut(&mut context.registers[BY_NUMBER[number]]) + index)
        }
        Source::Vector(number) => Some(
            context.vectors + if index < 16 { LOWER_HALVES } else { UPPER_HALVES } + 16 * number + index % 16,
        ),
    }
}

/// Does what the mask's store would have done on any page that has masks, as it may straddle two, and takes
/// the rest of the mask out of the value. Fails with the address at which the original would have faulted.
pub fn make_public(context: &mut Context, regions: &Regions) -> Result<(), u64> {
    let pc = context.pc();
    let Some(store) = Store::decode(pc, context) else {
        stop!("the store at {} cannot write to a mapped file under masking", Described(pc));
    };
    let shadow = layout::mask_of(store.address);
    let start = layout::data_of(shadow).ok_or(store.address)?;
    let last_page = sys::page_down(start + store.len - 1);
    let kinds = [start, last_page.max(start)].map(|address| (address, regions.kind_at(address)));
    for (address, kind) in kinds.into_iter().filter(|_| last_page > start) {
        if !kind.is_some_and(|kind| kind.is_writable()) || !through_kernel::is_readable(address) {
            return Err(address);
        }
    }
    let value = match (store.source, Store::decode(store.next, context).map(|next| next.source)) {
        (Source::General(_), Some(value @ Source::General(_))) => Some(value),
        (Source::Vector(_), Some(value @ Source::Vector(_))) => Some(value),
        (Source::General(_), _) => Some(store.source),
        _ => None,
    };
    for index in 0..store.len {
        let mask = match store.source {
            Source::Constant(filling) => filling,
            // SAFETY: these are the program's bytes, their masks, or its saved registers.
            register => byte_of(register, index, context).map_or(0, |at| unsafe { peek(at) }),
        };
        if kinds[usize::from(start + index >= last_page)].1.is_some_and(|kind| kind.has_masks) {
            // SAFETY: these are the program's bytes, their masks, or its saved registers.
            unsafe { poke(shadow + index, mask) };
        } else if let Some(byte) = value.and_then(|value| byte_of(value, index, context)) {
            // SAFETY: these are the program's bytes, their masks, or its saved registers.
            unsafe { poke(byte, peek::<u8>(byte) ^ mask) };
        }
    }
    context.registers[RIP] = store.next;
    Ok(())
}

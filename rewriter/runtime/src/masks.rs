//! Reads and writes the program's memory, each byte of which is XORed with its mask.

use crate::sys::{peek, poke};
use crate::{layout, lock, shared_pages, thread};

/// Calls `visit` with the address and size, 8 or 1, of each piece of a range.
fn pieces(start: u64, len: u64, mut visit: impl FnMut(u64, u64)) {
    let (mut at, end) = (start, start + len);
    while at < end {
        let size = if at.is_multiple_of(8) && end - at >= 8 { 8 } else { 1 };
        visit(at, size);
        at += size;
    }
}

fn load(address: u64, size: u64) -> u64 {
    if size == 8 { peek(address) } else { peek::<u8>(address).into() }
}

fn store(address: u64, size: u64, value: u64) {
    if size == 8 { poke(address, value) } else { poke(address, value as u8) }
}

fn applied_mask(address: u64, size: u64) -> u64 {
    load(layout::mask_of(address), size) & !layout::secrecy_of(address).map_or(0, |at| load(at, size))
}

pub fn any_in(start: u64, len: u64) -> bool {
    let mut bits = 0;
    if layout::covers(start, len) {
        pieces(start, len, |at, size| bits |= load(layout::mask_of(at), size));
    }
    bits != 0
}

pub fn decode_to(destination: u64, source: u64, len: u64) {
    pieces(source, len, |at, size| {
        store(destination + (at - source), size, load(at, size) ^ applied_mask(at, size));
    });
}

/// Reads plain data from the program.
pub fn read<T: Copy>(address: u64) -> T {
    let mut value: T = peek(address);
    decode_to(crate::sys::address_of_mut(&mut value), address, size_of::<T>() as u64);
    value
}

/// Writes a public value for the program.
pub fn write<T: Copy>(address: u64, value: T) {
    poke(address, value);
    clear(address, size_of::<T>() as u64);
}

/// The length of the string at `address`, with its NUL.
pub fn string_len(address: u64) -> u64 {
    (0..).take_while(|&index| read::<u8>(address + index) != 0).count() as u64 + 1
}

/// Makes bytes that the kernel wrote mean what they say.
pub fn clear(start: u64, len: u64) {
    // Untouched mask pages stay unallocated, and those of shared files are read-only.
    pieces(start, len, |at, size| {
        if load(layout::mask_of(at), size) != 0 {
            store(layout::mask_of(at), size, 0);
        }
    });
}

/// Removes the masks from a range and keeps its values.
pub fn unmask(start: u64, len: u64) {
    if !any_in(start, len) {
        return;
    }
    lock::unmasking(|| {
        pieces(start, len, |at, size| {
            // Data first: whoever sees a zero mask goes ahead without the lock.
            if let mask @ 1.. = applied_mask(at, size) {
                store(at, size, load(at, size) ^ mask);
            }
            clear(at, size);
        });
    });
}

/// Gives fresh masks to bytes that the kernel wrote.
pub fn mask_arrivals(start: u64, len: u64) {
    pieces(start, len, |at, size| {
        if !shared_pages::is_file(at) {
            let mask = thread::fresh_mask() as u64;
            store(layout::mask_of(at), size, mask);
            layout::secrecy_of(at).into_iter().for_each(|secrecy| store(secrecy, size, 0));
            store(at, size, load(at, size) ^ mask);
        }
    });
}

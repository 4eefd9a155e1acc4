//! Reads and writes the program's memory, each byte of which is XORed with its mask.

use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicU64, Ordering};

use crate::raw::{Plain, peek, poke};
use crate::sys::{self, address_of, address_of_mut};
use crate::{company, layout, probe, regions, shadows, thread};

/// The program gave an address that it could not have used itself.
pub struct Fault;

/// The address and size of each piece of a range. Pieces are aligned, so no word is split that need not be.
fn pieces(start: u64, len: u64) -> impl Iterator<Item = (u64, u64)> {
    let (mut at, end) = (start, start + len);
    core::iter::from_fn(move || {
        let size = 1 << (at | 8).trailing_zeros().min((end - at).checked_ilog2()?);
        at += size;
        Some((at - size, size))
    })
}

// The functions of this module take addresses in the program's memory or its masks, of a system call's
// buffer, or of a local that the caller has given up with `address_of`. None of these is borrowed.

fn load(address: u64, size: u64) -> u64 {
    // SAFETY: see above.
    unsafe {
        match size {
            8 => peek(address),
            4 => peek::<u32>(address).into(),
            2 => peek::<u16>(address).into(),
            _ => peek::<u8>(address).into(),
        }
    }
}

fn store(address: u64, size: u64, value: u64) {
    // SAFETY: see above.
    unsafe {
        match size {
            8 => poke(address, value),
            4 => poke(address, value as u32),
            2 => poke(address, value as u16),
            _ => poke(address, value as u8),
        }
    }
}

/// As `store`, for an address among the masks.
fn store_shadow(address: u64, size: u64, value: u64) {
    let is_done = shadows::has_closed_any()
        && regions::with(|regions| {
            let is_closed = shadows::is_closed(regions, address);
            if is_closed {
                shadows::write(regions, address, &value.to_le_bytes()[..size as usize]);
            }
            is_closed
        });
    if !is_done {
        store(address, size, value);
    }
}

/// The mask of 1, 2, 4 or 8 bytes. Secrecy is read first, as a store that keeps a mask writes it last.
pub fn applied(address: u64, size: u64) -> u64 {
    let cancelled = layout::secrecy_of(address).map_or(0, |at| load(at, size));
    load(layout::mask_of(address), size) & !cancelled
}

/// Whether any of these bytes has a mask. It does not look far beyond memory that cannot be read.
pub fn any_in(start: u64, len: u64) -> bool {
    const STRETCH: u64 = 1 << 20;
    let range = layout::covered_part(start, len);
    let stretches = range.clone().step_by(STRETCH as usize);
    stretches.take_while(|&at| at == range.start || probe::readable_len(at, 1) == 1).any(|at| {
        pieces(at, STRETCH.min(range.end - at)).any(|(at, size)| load(layout::mask_of(at), size) != 0)
    })
}

/// The source must be readable.
pub fn decode_to(destination: u64, source: u64, len: u64) {
    for (at, size) in pieces(source, len) {
        store(destination + (at - source), size, load(at, size) ^ applied(at, size));
    }
}

/// Reads plain data from the program.
pub fn read<T: Plain>(address: u64) -> Result<T, Fault> {
    let (mut value, len) = (MaybeUninit::<T>::uninit(), size_of::<T>() as u64);
    if probe::readable_len(address, len) < len {
        return Err(Fault);
    }
    decode_to(address_of_mut(&mut value), address, len);
    // SAFETY: every byte has just been written, and any bytes are a `T`.
    Ok(unsafe { peek(address_of(&value)) })
}

/// As `read`, for a pointer that may be null.
pub fn read_optional<T: Plain>(address: u64) -> Result<Option<T>, Fault> {
    (address != 0).then(|| read(address)).transpose()
}

/// Writes a public value for the program.
pub fn write<T: Copy>(address: u64, value: T) -> Result<(), Fault> {
    let len = size_of::<T>() as u64;
    if probe::writable_len(address, len) < len {
        return Err(Fault);
    }
    encode_from(address, address_of(&value), len);
    Ok(())
}

/// As `write`, for a pointer that may be null.
pub fn write_optional<T: Copy>(address: u64, value: T) -> Result<(), Fault> {
    if address == 0 { Ok(()) } else { write(address, value) }
}

/// Stores public bytes as rewritten code does: where another thread may be looking, under the masks
/// that are there. The destination must be writable.
pub fn encode_from(destination: u64, source: u64, len: u64) {
    if company::is_alone() {
        clear(destination, len);
    }
    for (at, size) in pieces(destination, len) {
        store(at, size, load(source + (at - destination), size) ^ applied(at, size));
    }
}

/// Stores the bytes in which `after` differs from `before`, and leaves the masks and all other bytes
/// to whoever else is using them.
pub fn apply_changes(destination: u64, before: u64, after: u64, len: u64) {
    for (at, size) in pieces(destination, len) {
        let new = load(after + (at - destination), size);
        let difference = new ^ load(before + (at - destination), size);
        if difference != 0 {
            let changed =
                u64::from_le_bytes(difference.to_le_bytes().map(|byte| if byte == 0 { 0 } else { !0 }));
            let flips = (load(at, size) ^ applied(at, size) ^ new) & changed;
            // SAFETY: the word is aligned, and the kernel could write a copy of it with the same permissions.
            let word = unsafe { AtomicU64::from_ptr((at & !7) as *mut u64) };
            word.fetch_xor(flips << (8 * (at % 8)), Ordering::Relaxed);
        }
    }
}

/// The length of the string at `address`, with its NUL, or else the length that can be read.
pub fn string_len(address: u64) -> Result<u64, u64> {
    let mut len = 0;
    loop {
        let at = address.wrapping_add(len);
        if (len == 0 || at.is_multiple_of(sys::PAGE)) && probe::readable_len(at, 1) == 0 {
            return Err(len);
        }
        len += 1;
        if load(at, 1) == applied(at, 1) {
            return Ok(len);
        }
    }
}

/// Makes bytes that the kernel wrote mean what they say.
pub fn clear(start: u64, len: u64) {
    // Untouched mask pages stay unallocated, and those of mapped files are read-only.
    for (at, size) in pieces(start, len) {
        if load(layout::mask_of(at), size) != 0 {
            store_shadow(layout::mask_of(at), size, 0);
        }
    }
}

/// Removes the masks from a range and keeps its values. No other thread may be using it.
pub fn unmask(start: u64, len: u64) {
    if !any_in(start, len) {
        return;
    }
    for (at, size) in pieces(start, probe::writable_len(start, len)) {
        if let mask @ 1.. = applied(at, size) {
            store(at, size, load(at, size) ^ mask);
        }
        clear(at, size);
    }
}

/// Gives fresh masks to a range and keeps its values. It must be writable, and have masks.
pub fn refresh(start: u64, len: u64) {
    for (at, size) in pieces(start, len) {
        let mask = thread::fresh_mask() as u64;
        let change = applied(at, size) ^ mask;
        store_shadow(layout::mask_of(at), size, mask);
        if let Some(secrecy) = layout::secrecy_of(at) {
            store(secrecy, size, 0);
        }
        store(at, size, load(at, size) ^ change);
    }
}

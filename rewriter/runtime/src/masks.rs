//! Reads and writes the program's memory, each byte of which is XORed with its mask.
//!
//! Any address may be given for the program's side. What is not the program's has no masks, and is left alone.

use core::mem::MaybeUninit;

use crate::ranges::{Layer, Piece, load, store};
use crate::raw::{Plain, peek};
use crate::sys::{self, address_of, address_of_mut};
use crate::{company, layout, probe, regions, shadows, thread};

/// The program gave an address that it could not have used itself.
pub struct Fault;

fn set_mask(piece: Piece, mask: u64) {
    let at = layout::mask_of(piece.address());
    let is_done = shadows::has_closed_any()
        && regions::with(|regions| {
            let is_closed = shadows::is_closed(regions, at);
            if is_closed {
                shadows::write(regions, at, &mask.to_le_bytes()[..piece.size() as usize]);
            }
            is_closed
        });
    if !is_done {
        piece.set(Layer::Mask, mask);
    }
}

/// Secrecy is read first, as a store that keeps a mask writes it last.
fn mask_of(piece: Piece) -> u64 {
    let cancelled = piece.get(Layer::Secrecy);
    piece.get(Layer::Mask) & !cancelled
}

fn value_of(piece: Piece) -> u64 {
    piece.get(Layer::Data) ^ mask_of(piece)
}

/// The mask of 1, 2, 4 or 8 bytes.
pub fn applied(address: u64, size: u64) -> u64 {
    Piece::new(address, size).map_or(0, mask_of)
}

/// Whether any of these bytes has a mask. It does not look far beyond memory that cannot be read.
pub fn any_in(start: u64, len: u64) -> bool {
    const STRETCH: u64 = 1 << 20;
    layout::covered_parts(start, len).next().is_some_and(|range| {
        let stretches = range.clone().step_by(STRETCH as usize);
        stretches
            .take_while(|&at| at == range.start || probe::readable_len(at, 1) == 1)
            .any(|at| Piece::all_in(at, STRETCH.min(range.end - at)).any(|piece| piece.get(Layer::Mask) != 0))
    })
}

/// The source must be readable.
///
/// # Safety
/// `destination` has room for `len` bytes, and no reference to them is in use.
pub unsafe fn decode_to(destination: u64, source: u64, len: u64) {
    Piece::all_in(source, len).for_each(|piece| {
        // SAFETY: the piece lies within `len` bytes of `source`.
        unsafe { store(destination + (piece.address() - source), piece.size(), value_of(piece)) };
    });
}

/// Reads plain data from the program.
pub fn read<T: Plain>(address: u64) -> Result<T, Fault> {
    let (mut value, len) = (MaybeUninit::<T>::uninit(), size_of::<T>() as u64);
    if probe::readable_len(address, len) < len {
        return Err(Fault);
    }
    // SAFETY: `value` has that length. Every byte of it is written, and any bytes are a `T`.
    unsafe {
        decode_to(address_of_mut(&mut value), address, len);
        Ok(peek(address_of(&value)))
    }
}

/// As `read`, for a pointer that may be null.
pub fn read_optional<T: Plain>(address: u64) -> Result<Option<T>, Fault> {
    (address != 0).then(|| read(address)).transpose()
}

/// Writes a public value for the program.
pub fn write<T: Plain>(address: u64, value: T) -> Result<(), Fault> {
    let len = size_of::<T>() as u64;
    if probe::writable_len(address, len) < len {
        return Err(Fault);
    }
    // SAFETY: `value` has that length.
    unsafe { encode_from(address, address_of(&value), len) };
    Ok(())
}

/// As `write`, for a pointer that may be null.
pub fn write_optional<T: Plain>(address: u64, value: T) -> Result<(), Fault> {
    if address == 0 { Ok(()) } else { write(address, value) }
}

/// Stores public bytes as rewritten code does: where another thread may be looking, under the masks
/// that are there. The destination must be writable.
///
/// # Safety
/// `source` holds `len` bytes that nothing is changing.
pub unsafe fn encode_from(destination: u64, source: u64, len: u64) {
    if company::is_alone() {
        clear(destination, len);
    }
    Piece::all_in(destination, len).for_each(|piece| {
        // SAFETY: the piece lies within `len` bytes of `destination`.
        let value = unsafe { load(source + (piece.address() - destination), piece.size()) };
        piece.set(Layer::Data, value ^ mask_of(piece));
    });
}

/// Stores the bytes in which `after` differs from `before`, and leaves the masks and all other bytes
/// to whoever else is using them.
///
/// # Safety
/// `before` and `after` each hold `len` bytes that nothing is changing.
pub unsafe fn apply_changes(destination: u64, before: u64, after: u64, len: u64) {
    Piece::all_in(destination, len).for_each(|piece| {
        // SAFETY: the piece lies within `len` bytes of `destination`.
        let [old, new] =
            [before, after].map(|copy| unsafe { load(copy + (piece.address() - destination), piece.size()) });
        if old != new {
            let changed = (old ^ new).to_le_bytes().map(|byte| if byte == 0 { 0 } else { !0 });
            piece.flip((value_of(piece) ^ new) & u64::from_le_bytes(changed));
        }
    });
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
        if Piece::new(at, 1).map(value_of) == Some(0) {
            return Ok(len);
        }
    }
}

/// Untouched mask pages stay unallocated, and those of mapped files are read-only, so this writes only if it must.
fn clear_piece(piece: Piece) {
    if piece.get(Layer::Mask) != 0 {
        set_mask(piece, 0);
    }
}

/// Makes bytes that the kernel wrote mean what they say.
pub fn clear(start: u64, len: u64) {
    Piece::all_in(start, len).for_each(clear_piece);
}

/// Removes the masks from a range and keeps its values. No other thread may be using it.
pub fn unmask(start: u64, len: u64) {
    if !any_in(start, len) {
        return;
    }
    Piece::all_in(start, probe::writable_len(start, len)).for_each(|piece| {
        if mask_of(piece) != 0 {
            piece.set(Layer::Data, value_of(piece));
        }
        clear_piece(piece);
    });
}

/// Gives fresh masks to a range and keeps its values. It must be writable, and have masks.
pub fn refresh(start: u64, len: u64) {
    Piece::all_in(start, len).for_each(|piece| {
        let mask = thread::fresh_mask() as u64;
        let change = mask_of(piece) ^ mask;
        set_mask(piece, mask);
        piece.set(Layer::Secrecy, 0);
        piece.set(Layer::Data, piece.get(Layer::Data) ^ change);
    });
}

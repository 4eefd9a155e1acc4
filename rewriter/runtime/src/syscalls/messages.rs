//! Transfers through arrays of `iovec`, and through the messages of sockets, which hold such arrays.

use core::ops::Range;

use super::buffers::{Buffers, Copied, outside_masks};
use super::files;
use super::transfer::{MOST_BYTES, Transfer, may_write_part};
use crate::masks;
use crate::raw::{peek, plain, poke};

/// The kernel refuses longer arrays, and takes no more messages at once.
pub const MOST_PIECES: u64 = 1024;
const PIECE_BYTES: u64 = 16;
const MESSAGE_BYTES: u64 = 56;
/// A `struct mmsghdr`: a message, then the length that the kernel fills in.
const BATCH_ENTRY_BYTES: u64 = 64;
/// The size of a `sockaddr_storage`. The kernel uses no more of a longer name.
const LONGEST_NAME: u64 = 128;

/// A `struct msghdr`, but for its flags.
#[repr(C)]
#[derive(Clone, Copy)]
struct Message {
    name: u64,
    name_len: u32,
    padding: u32,
    pieces: u64,
    piece_count: u64,
    control: u64,
    control_len: u64,
}

plain!(unsafe Message);

type Replace = fn(&mut Buffers, u64, u64) -> u64;

/// The start and length of each piece of one of the program's arrays.
fn pieces(array: u64, count: u64) -> impl Iterator<Item = [u64; 2]> {
    (0..count.min(MOST_PIECES))
        .map_while(move |index| masks::read(array.wrapping_add(PIECE_BYTES * index)).ok())
}

/// The bytes of a message, or of a batch of them.
fn messages_len(batch: Option<u64>) -> u64 {
    batch.map_or(MESSAGE_BYTES, |count| count * BATCH_ENTRY_BYTES)
}

/// The address of each message that lies whole in these bytes.
fn messages(start: u64, len: u64) -> impl Iterator<Item = u64> {
    let offsets = (0..len).step_by(BATCH_ENTRY_BYTES as usize);
    offsets.filter(move |offset| offset + MESSAGE_BYTES <= len).map(move |offset| start.wrapping_add(offset))
}

/// A copy of an array, with each piece replaced.
fn copy_pieces(buffers: &mut Buffers, array: u64, count: u64, replace: Replace) -> u64 {
    if count == 0 || count > MOST_PIECES {
        return array;
    }
    let copy = buffers.copy(array, PIECE_BYTES * count);
    for at in (0..copy.len / PIECE_BYTES).map(|index| copy.address + PIECE_BYTES * index) {
        // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
        let [start, len]: [u64; 2] = unsafe { peek(at) };
        // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
        unsafe { poke(at, replace(buffers, start, len.min(MOST_BYTES))) };
    }
    copy.address
}

/// Replaces the pointers in a copy of some messages.
fn edit_messages(buffers: &mut Buffers, copy: Copied, replace_details: Replace, replace_payload: Replace) {
    for at in messages(copy.address, copy.len) {
        // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
        let mut message: Message = unsafe { peek(at) };
        message.name = replace_details(buffers, message.name, u64::from(message.name_len).min(LONGEST_NAME));
        message.control = replace_details(buffers, message.control, message.control_len.min(MOST_BYTES));
        message.pieces = copy_pieces(buffers, message.pieces, message.piece_count, replace_payload);
        // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
        unsafe { poke(at, message) };
    }
}

impl Transfer<'_> {
    pub(super) fn gather(&mut self, array: u64, count: u64) -> u64 {
        copy_pieces(self.buffers, array, count, Buffers::decoded)
    }

    fn consider_output(&mut self, array: u64, count: u64) {
        self.is_vague |= pieces(array, count).any(|[start, len]| {
            files::may_write_beyond_result(len) || may_write_part(start, len.min(MOST_BYTES))
        });
    }

    /// Where pieces overlap, has the kernel work on one copy of them all.
    fn join_overlaps(&mut self, array: u64, count: u64) {
        let spans =
            || pieces(array, count).map(|[start, len]| start..start.saturating_add(len.min(MOST_BYTES)));
        if !self.is_vague || spans().zip(spans().skip(1)).all(|(one, next)| one.end <= next.start) {
            return;
        }
        for own in spans().filter(|span| !span.is_empty()) {
            let mut all = own.clone();
            let widens = |all: &Range<u64>, other: &Range<u64>| {
                other.start < all.end
                    && all.start < other.end
                    && (other.start < all.start || all.end < other.end)
            };
            while let Some(other) = spans().find(|other| widens(&all, other)) {
                all = all.start.min(other.start)..all.end.max(other.end);
            }
            if all != own {
                self.buffers.updated(all.start, all.end - all.start);
            }
        }
    }

    fn output_replacement(&self) -> Replace {
        if self.is_vague { Buffers::updated } else { |_, start, _| outside_masks(start) }
    }

    pub(super) fn scatter(&mut self, array: u64, count: u64) -> u64 {
        self.consider_output(array, count);
        self.join_overlaps(array, count);
        let replace = self.output_replacement();
        copy_pieces(self.buffers, array, count, replace)
    }

    pub(super) fn send(&mut self, start: u64, batch: Option<u64>) -> u64 {
        let edit =
            |buffers: &mut Buffers, copy| edit_messages(buffers, copy, Buffers::decoded, Buffers::decoded);
        if batch.is_some() {
            return self.buffers.updated_copy(start, messages_len(batch), edit).address;
        }
        let copy = self.buffers.copy(start, MESSAGE_BYTES);
        edit(self.buffers, copy);
        copy.address
    }

    pub(super) fn receive(&mut self, start: u64, batch: Option<u64>) -> u64 {
        let all = || messages(start, messages_len(batch)).map_while(|at| masks::read::<Message>(at).ok());
        all().for_each(|message| self.consider_output(message.pieces, message.piece_count));
        all().for_each(|message| self.join_overlaps(message.pieces, message.piece_count));
        let payload = self.output_replacement();
        let edit = |buffers: &mut Buffers, copy| edit_messages(buffers, copy, Buffers::updated, payload);
        self.buffers.updated_copy(start, messages_len(batch), edit).address
    }

    /// The kernel has filled `len` bytes of the pieces in the program's `array`. `given` is the copy it had.
    pub(super) fn scattered(
        &self,
        array: u64,
        given: u64,
        count: u64,
        mut len: u64,
        visit: &impl Fn(u64, u64),
    ) {
        for index in 0..count.min(MOST_PIECES) {
            // Input may have overwritten the program's array, but where it went in place, the copy says where.
            let at = PIECE_BYTES * index;
            // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
            let copied = || unsafe { peek(given + at) };
            let piece = if self.is_vague { masks::read(array + at).ok() } else { Some(copied()) };
            let Some([start, room]): Option<[u64; 2]> = piece.filter(|_| len > 0) else { return };
            visit(start, room.min(len));
            len -= room.min(len);
        }
    }

    /// The kernel has filled one message with `len` bytes, or as many as `batch` says with their own lengths.
    pub(super) fn received(
        &self,
        start: u64,
        given: u64,
        batch: Option<u64>,
        len: u64,
        visit: &impl Fn(u64, u64),
    ) {
        for (at, copy) in messages(start, messages_len(batch)).zip(messages(given, messages_len(batch))) {
            // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
            let len = if batch.is_some() { unsafe { peek::<u32>(copy + MESSAGE_BYTES) }.into() } else { len };
            // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
            let (own, kernels) = (masks::read::<Message>(at), unsafe { peek::<Message>(copy) });
            self.scattered(
                own.map_or(0, |message| message.pieces),
                kernels.pieces,
                kernels.piece_count,
                len,
                visit,
            );
        }
    }
}

//! Decoded copies of what a system call uses. They are wiped when it returns.
//!
//! A copy has the permissions of its original, page by page, so the kernel meets a bad pointer where it
//! would have, and reports it as it would have.

use core::ops::Range;

use crate::raw::{peek, plain, poke};
use crate::stop::stop;
use crate::sys::{self, PAGE, nr, page_up};
use crate::thread::Thread;
use crate::{kernel, layout, limits, lock, masks, probe};

/// An address at which the kernel finds nothing.
pub const NOWHERE: u64 = 1;

/// Opens a mapping for what does not fit in the thread's own space.
#[derive(Clone, Copy)]
struct Chunk {
    previous: u64,
    len: u64,
}

plain!(unsafe Chunk);

/// Bytes that the kernel may change, in place or in a copy.
#[derive(Clone, Copy)]
struct Update {
    next: u64,
    original: u64,
    len: u64,
    /// Its length is what could be written. That is zero for bytes that are changed in place.
    copy: Copied,
    /// A second copy, which shows what the kernel changed.
    before: u64,
}

plain!(unsafe Update);

#[derive(Clone, Copy)]
pub struct Copied {
    pub address: u64,
    /// How much of it could be read.
    pub len: u64,
}

/// Its state lies at the start of the thread's space, where the parent finds that of a child of `vfork`.
pub struct Buffers {
    space: Range<u64>,
    /// How far `space` has been used.
    used_end: u64,
    /// What is left of `space`, or of the last chunk that had room to spare.
    free: Range<u64>,
    last_chunk: u64,
    first_update: u64,
    last_update: u64,
}

/// A pointer that the kernel can be given as it is. Where the masks are, the original has nothing.
pub fn outside_masks(address: u64) -> u64 {
    if address == 0 || address >= layout::TOP || layout::covers(address, 1) { address } else { NOWHERE }
}

/// Changes the protection of the pages of a copy that hold these bytes.
///
/// # Safety
/// Nothing else lies on them.
unsafe fn restrict(start: u64, len: u64, protection: u64) {
    // SAFETY: as the caller promises.
    if sys::failed(unsafe {
        sys::call(nr::MPROTECT, [sys::page_down(start), start % PAGE + len, protection])
    }) {
        limits::stop_at_shortage();
    }
}

impl Buffers {
    /// The thread's buffers, with nothing in them.
    pub fn of(thread: &Thread) -> &'static mut Self {
        let whole = thread.buffer_space();
        // SAFETY: zeros are a valid state, and only one system call at a time uses a thread's space.
        let buffers = unsafe { &mut *(whole.start as *mut Self) };
        buffers.space = whole.start + size_of::<Self>() as u64..whole.end;
        buffers.wipe();
        buffers
    }

    pub fn wipe(&mut self) {
        // SAFETY: that part of the space holds only copies, which are no longer needed.
        unsafe {
            core::ptr::write_bytes(
                self.space.start as *mut u8,
                0,
                self.used_end.saturating_sub(self.space.start) as usize,
            )
        };
        while self.last_chunk != 0 {
            // SAFETY: chunks and records lie in the thread's buffers, and are only ever copied.
            let chunk: Chunk = unsafe { peek(self.last_chunk) };
            // SAFETY: the call that used these copies has returned.
            unsafe { sys::unmap(self.last_chunk, chunk.len) };
            self.last_chunk = chunk.previous;
        }
        self.used_end = self.space.start;
        self.free = self.space.clone();
        self.first_update = 0;
    }

    /// Maps whole pages.
    fn map(&mut self, len: u64) -> u64 {
        let len = PAGE + page_up(len);
        // Without the lock, it might land where the masks of a moving mapping have just been.
        let chunk = lock::holding(|| kernel::map_new(0, len, sys::READ_WRITE, sys::MAP_PRIVATE))
            .unwrap_or_else(|| limits::stop_at_shortage());
        // SAFETY: chunks and records lie in the thread's buffers, and are only ever copied.
        unsafe { poke(chunk, Chunk { previous: self.last_chunk, len }) };
        self.last_chunk = chunk;
        chunk + PAGE
    }

    /// Room for a copy of the `len` bytes at `original`. Direct I/O asks for alignment, and for whole
    /// sectors, so a copy of those lies at the same place in its page.
    pub fn allocate(&mut self, original: u64, len: u64) -> u64 {
        const SECTOR: u64 = 512;
        const SMALLEST_CHUNK: u64 = 1 << 16;
        let alignment = if len.is_multiple_of(SECTOR) { PAGE } else { 8 };
        let place = |from: u64| from + original.wrapping_sub(from) % alignment;
        if place(self.free.start) + len > self.free.end {
            let room = page_up(len + alignment).max(SMALLEST_CHUNK);
            let start = self.map(room);
            self.free = start..start + room;
        }
        let start = place(self.free.start);
        self.free.start = start + len;
        if self.free.end == self.space.end {
            self.used_end = self.free.start;
        }
        start
    }

    /// With `own_pages`, nothing else lies on its pages.
    fn copy_to(&mut self, start: u64, len: u64, own_pages: bool) -> Copied {
        if start >= layout::TOP {
            return Copied { address: start, len: 0 };
        }
        let readable = probe::readable_len(start, len);
        let address = if readable == len && !own_pages {
            self.allocate(start, len)
        } else {
            self.map(start % PAGE + readable + PAGE) + start % PAGE
        };
        // SAFETY: that room has just been set aside.
        unsafe { masks::decode_to(address, start, readable) };
        if readable < len {
            // SAFETY: a copy that ends early has pages of its own.
            unsafe { restrict(address + readable, 1, sys::PROT_NONE) };
        }
        Copied { address, len: readable }
    }

    /// A decoded copy that the runtime may edit.
    pub fn copy(&mut self, start: u64, len: u64) -> Copied {
        self.copy_to(start, len, false)
    }

    /// Whether the kernel needs a copy. It refuses a range that ends beyond all addresses without looking.
    fn needs_copy(start: u64, len: u64) -> bool {
        start != 0 && layout::covers(start, 1) && len < layout::TOP - start && masks::any_in(start, len)
    }

    /// Where the kernel finds these bytes decoded: in place if they have no masks.
    pub fn decoded(&mut self, start: u64, len: u64) -> u64 {
        if Self::needs_copy(start, len) { self.copy(start, len).address } else { outside_masks(start) }
    }

    pub fn decoded_string(&mut self, start: u64) -> u64 {
        match start {
            0 => 0,
            // One byte more than can be read, so that the copy ends in a fault too.
            _ => self.decoded(start, masks::string_len(start).unwrap_or_else(|readable| readable + 1)),
        }
    }

    /// As `decoded`, for bytes that the kernel may also write. `write_back` passes its changes on.
    /// Bytes that are given twice get one copy, so that the kernel's last write counts.
    pub fn updated(&mut self, start: u64, len: u64) -> u64 {
        let (end, needs_copy) = (start.saturating_add(len), Self::needs_copy(start, len));
        let overlaps = |it: &Update| start.max(it.original) < end.min(it.original.saturating_add(it.len));
        if let Some(earlier) = self.updates().filter(overlaps).find(|it| needs_copy || it.before != 0) {
            let offset = start.wrapping_sub(earlier.original);
            if earlier.before == 0 || offset > earlier.copy.len || len > earlier.len - offset {
                stop!(
                    "a system call is given overlapping buffers to write at {start:#x}, which is not supported under masking"
                );
            }
            return earlier.copy.address + offset;
        }
        if needs_copy {
            return self.updated_copy(start, len, |_, _| {}).address;
        }
        self.record(Update {
            next: 0,
            original: start,
            len,
            copy: Copied { address: start, len: 0 },
            before: 0,
        });
        outside_masks(start)
    }

    /// As `updated`, but always a copy, which `edit` changes first. Those changes are not passed on.
    pub fn updated_copy(&mut self, start: u64, len: u64, edit: impl FnOnce(&mut Self, Copied)) -> Copied {
        let writable = probe::writable_len(start, len);
        let copy = self.copy_to(start, len, writable < len);
        edit(self, copy);
        if writable < copy.len {
            // SAFETY: it was given pages of its own.
            unsafe { restrict(copy.address + writable, copy.len - writable, sys::PROT_READ) };
        }
        let before = self.allocate(start, writable);
        // SAFETY: both are the runtime's own, and apart.
        unsafe {
            core::ptr::copy_nonoverlapping(copy.address as *const u8, before as *mut u8, writable as usize)
        };
        self.record(Update { next: 0, original: start, len, copy: Copied { len: writable, ..copy }, before });
        copy
    }

    fn record(&mut self, update: Update) {
        let record = self.allocate(0, size_of::<Update>() as u64);
        // SAFETY: chunks and records lie in the thread's buffers, and are only ever copied.
        unsafe { poke(record, update) };
        match self.first_update {
            0 => self.first_update = record,
            // SAFETY: chunks and records lie in the thread's buffers, and are only ever copied.
            _ => unsafe { poke(self.last_update, Update { next: record, ..peek(self.last_update) }) },
        }
        self.last_update = record;
    }

    fn updates(&self) -> impl Iterator<Item = Update> + use<> {
        // SAFETY: chunks and records lie in the thread's buffers, and are only ever copied.
        let at = |record: u64| (record != 0).then(|| unsafe { peek::<Update>(record) });
        core::iter::successors(at(self.first_update), move |update| at(update.next))
    }

    pub fn write_back(&self) {
        for Update { original, copy, before, .. } in self.updates() {
            // SAFETY: both copies have that length, and the call has returned.
            unsafe { masks::apply_changes(original, before, copy.address, copy.len) };
        }
    }
}

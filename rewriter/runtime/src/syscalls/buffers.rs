//! Decoded copies of what a system call reads. They are wiped when it returns.

use core::mem::MaybeUninit;

use crate::stop::stop;
use crate::sys::{self, peek, poke};
use crate::{lock, masks};

const ON_STACK: usize = 64;
/// A mapped chunk begins with the address of the previous one and its own length.
const CHUNK_HEADER: u64 = 16;

pub struct Buffers {
    first: MaybeUninit<[u64; ON_STACK]>,
    used: u64,
    last_chunk: u64,
}

impl Buffers {
    pub fn new() -> Self {
        Self { first: MaybeUninit::uninit(), used: 0, last_chunk: 0 }
    }

    fn allocate(&mut self, len: u64) -> u64 {
        let len = len.next_multiple_of(8);
        let (start, capacity) = match self.last_chunk {
            0 => (self.first.as_mut_ptr() as u64, 8 * ON_STACK as u64),
            chunk => (chunk, peek(chunk + 8)),
        };
        if self.used + len <= capacity {
            self.used += len;
            return start + self.used - len;
        }
        let size = sys::page_up(CHUNK_HEADER + len).max(1 << 16);
        let chunk = lock::mappings(|| sys::map_zeros(0, size, sys::READ_WRITE, sys::MAP_PRIVATE))
            .unwrap_or_else(|| stop!("out of memory for a system call's {len} bytes"));
        poke(chunk, [self.last_chunk, size]);
        (self.last_chunk, self.used) = (chunk, CHUNK_HEADER + len);
        chunk + CHUNK_HEADER
    }

    /// A decoded copy that the runtime may edit.
    pub fn copy(&mut self, start: u64, len: u64) -> u64 {
        let copy = self.allocate(len);
        masks::decode_to(copy, start, len);
        copy
    }

    /// Where the kernel finds these bytes decoded: in place if they have no masks.
    pub fn decoded(&mut self, start: u64, len: u64) -> u64 {
        if start != 0 && masks::any_in(start, len) { self.copy(start, len) } else { start }
    }

    pub fn decoded_string(&mut self, start: u64) -> u64 {
        if start == 0 { 0 } else { self.decoded(start, masks::string_len(start)) }
    }

    /// Does `decoded` to each pointer and length in a copy of an `iovec` array.
    pub fn decode_pieces(&mut self, array: u64, count: u64) {
        for at in (array..array + 16 * count).step_by(16) {
            poke(at, self.decoded(peek(at), peek(at + 8)));
        }
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        if self.used != 0 {
            poke(self.first.as_mut_ptr() as u64, [0u64; ON_STACK]);
        }
        while self.last_chunk != 0 {
            let [previous, size]: [u64; 2] = peek(self.last_chunk);
            sys::call(sys::nr::MUNMAP, [self.last_chunk, size]);
            self.last_chunk = previous;
        }
    }
}

//! Executable memory that only grows.

use std::ptr;

/// Only the part in use takes room. Once it is full, blocks keep the code that they have.
const BYTES: usize = 64 << 20;

pub struct Arena {
    start: *mut u8,
    used: u32,
}

impl Arena {
    pub fn new() -> Option<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel chooses an unused address.
        let start = unsafe { libc::mmap(ptr::null_mut(), BYTES, protection, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start.cast(), used: 0 })
    }

    pub fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    pub fn used(&self) -> u32 {
        self.used
    }

    #[inline(always)]
    pub fn at(&self, offset: u32) -> *const u8 {
        self.start.wrapping_add(offset as usize)
    }

    pub fn append(&mut self, code: &[u8]) -> Option<()> {
        let end = Some(self.used as usize + code.len()).filter(|&end| end <= BYTES)?;
        // SAFETY: the mapping has room up to `end`, and no code lies there yet.
        unsafe { self.start.add(self.used as usize).copy_from_nonoverlapping(code.as_ptr(), code.len()) };
        self.used = end as u32;
        Some(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the mapping is this arena's own, and none of its code is running.
        unsafe { libc::munmap(self.start.cast(), BYTES) };
    }
}

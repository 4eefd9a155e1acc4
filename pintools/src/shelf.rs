//! Shared memory in which the client leaves its long messages, which spares the kernel copying them twice.
//!
//! The socket then carries only a ticket: the number of a slot, and the message's length in words.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Answer;
use crate::launch::checked;

/// As in shelf.c.
const SLOTS: usize = 16;
const FREE: u64 = 0;
const ANSWERED: u64 = 2;
pub const MAX_MESSAGE_WORDS: usize = 8192;
/// No process has the id zero.
const TICKET_MARK: u64 = 0;

#[repr(C, align(4096))]
struct Slots {
    messages: [[u64; MAX_MESSAGE_WORDS]; SLOTS],
    states: [AtomicU64; SLOTS],
}

pub struct Shelf {
    file: File,
    slots: *mut Slots,
}

impl Shelf {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the name ends in a zero.
        let fd = checked(unsafe { libc::memfd_create(c"tacit-stream".as_ptr(), libc::MFD_CLOEXEC) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(size_of::<Slots>() as u64)?;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses an unused address.
        match unsafe { libc::mmap(ptr::null_mut(), size_of::<Slots>(), protection, libc::MAP_SHARED, fd, 0) }
        {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            slots => Ok(Self { file, slots: slots.cast() }),
        }
    }

    /// How the client finds it: a process, a descriptor there, and the file's device and inode.
    pub fn description(&self) -> io::Result<String> {
        let metadata = self.file.metadata()?;
        // Of one length, because it lies in the program's environment, above its stack.
        let numbers =
            [std::process::id().into(), self.file.as_raw_fd() as u64, metadata.dev(), metadata.ino()];
        Ok(numbers.map(|number| format!("{number:020}")).join(":"))
    }

    /// Lends `read` the message that `received` is, or that it is the ticket for.
    pub fn redeem<T>(&self, received: &[u64], read: impl FnOnce(&[u64]) -> T) -> T {
        let &[TICKET_MARK, slot, words] = received else { return read(received) };
        // SAFETY: the mapping lives as long as `self`, and the sender leaves a slot alone until it is released.
        let (message, state) = unsafe {
            let slot = slot as usize % SLOTS;
            (&(*self.slots).messages[slot], &(*self.slots).states[slot])
        };
        let result = read(message.get(..words as usize).unwrap_or_default());
        state.store(FREE, Ordering::Release);
        result
    }

    /// Leaves an answer in the slot that the client has taken for it.
    pub fn answer(&self, slot: u64, answer: &Answer) {
        let slot = slot as usize % SLOTS;
        let bits = &answer.bits[..answer.bits.len().min(8 * (MAX_MESSAGE_WORDS - 1))];
        // SAFETY: the mapping lives as long as `self`, the answer fits, and the client waits for the slot's state.
        unsafe {
            let message = (&raw mut (*self.slots).messages[slot]).cast::<u64>();
            message.write(answer.value);
            message.add(1).cast::<u8>().copy_from(bits.as_ptr(), bits.len());
            (*self.slots).states[slot].store(ANSWERED, Ordering::Release);
        }
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        // SAFETY: the mapping is this shelf's own, and nothing borrows from it any more.
        unsafe { libc::munmap(self.slots.cast(), size_of::<Slots>()) };
    }
}

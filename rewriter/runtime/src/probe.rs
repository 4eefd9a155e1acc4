//! Finds out whether the program's memory can be read or written, by trying.

use crate::layout;
use crate::sys::{self, PAGE, address_of, nr, symbol};

core::arch::global_asm!(
    ".globl tacit_probe_read, tacit_probe_write, tacit_probe_failed",
    ".hidden tacit_probe_read, tacit_probe_write, tacit_probe_failed",
    "tacit_probe_read: cmp byte ptr [rdi], 0; mov eax, 1; ret",
    // Locked, so that it cannot undo another thread's store.
    "tacit_probe_write: lock or byte ptr [rdi], 0; mov eax, 1; ret",
    "tacit_probe_failed: xor eax, eax; ret",
);

// SAFETY: neither changes memory, and `recovery` has a fault in either return false.
unsafe extern "C" {
    safe fn tacit_probe_read(address: u64) -> bool;
    safe fn tacit_probe_write(address: u64) -> bool;
}

/// Where to go on after a fault at `pc`, if that was a probe.
pub fn recovery(pc: u64) -> Option<u64> {
    [symbol!("tacit_probe_read"), symbol!("tacit_probe_write")]
        .contains(&pc)
        .then(|| symbol!("tacit_probe_failed"))
}

fn passing_len(start: u64, len: u64, passes: impl Fn(u64) -> bool) -> u64 {
    let mut done = 0;
    while done < len && layout::covers(start + done, 1) && passes(start + done) {
        done += PAGE - (start + done) % PAGE;
    }
    done.min(len)
}

/// How many of these bytes can be read before the first that cannot.
pub fn readable_len(start: u64, len: u64) -> u64 {
    passing_len(start, len, |address| tacit_probe_read(address))
}

pub fn writable_len(start: u64, len: u64) -> u64 {
    passing_len(start, len, |address| tacit_probe_write(address))
}

/// Probes for the runtime's signal handler, which cannot take a fault itself. The kernel tries instead,
/// and grows a stack as it would for the program.
pub mod through_kernel {
    use super::*;

    pub fn is_readable(address: u64) -> bool {
        // The kernel reads the set before it refuses the operation.
        const NO_SUCH_OPERATION: u64 = 99;
        layout::covers(address, 1)
            && address >= PAGE
            // SAFETY: the kernel only reads.
            && unsafe { sys::call(nr::SIGPROCMASK, [NO_SUCH_OPERATION, address & !7, 0, 8]) } != sys::EFAULT
    }

    /// Overwrites some of the bytes, which start and end on a multiple of eight.
    pub fn can_overwrite(start: u64, len: u64) -> bool {
        let overwrite = |address| {
            // SAFETY: the kernel writes one word, and `passing_len` has found its page to be the program's.
            unsafe { sys::call(nr::SIGPROCMASK, [sys::SIG_BLOCK, address_of(&0u64), address & !7, 8]) == 0 }
        };
        start >= PAGE && passing_len(start, len, overwrite) == len
    }
}

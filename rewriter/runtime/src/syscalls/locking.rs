//! `mlockall`, for the mappings that the original has. The kernel would count terabytes of masks against the
//! limit. Masks need no lock: without their data, they say nothing.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::regions::{self, Region};
use crate::sys::{self, failed};
use crate::{kernel, limits, probe};

const CURRENT: u64 = 1;
const FUTURE: u64 = 2;
const ON_FAULT: u64 = 4;

/// The flags of the last `mlockall`.
static FLAGS: AtomicU64 = AtomicU64::new(0);

fn lock(pages: &Range<u64>, flags: u64) -> u64 {
    let result = kernel::lock_pages(pages, true);
    if !failed(result) && flags & ON_FAULT == 0 {
        // Like `mlockall`, this ignores pages that cannot be brought in.
        kernel::lock_pages(pages, false);
    }
    result
}

/// Locks a new mapping if `mlockall` asked for that. Returns false if the limit forbids it.
pub fn lock_if_asked(pages: &Range<u64>) -> bool {
    let flags = FLAGS.load(Relaxed);
    flags & FUTURE == 0 || !failed(lock(pages, flags))
}

/// The pages of a region that are certain to be mapped. A stack starts smaller than it may become.
fn mapped_part(region: &Region) -> Range<u64> {
    const FIRST_STACK: u64 = 128 << 10;
    let start = if region.kind.is_stack {
        region.start.max(region.end.saturating_sub(FIRST_STACK))
    } else {
        region.start
    };
    start..region.end
}

pub fn mlockall(flags: u64) -> u64 {
    let flags = u64::from(flags as u32);
    if flags & (CURRENT | FUTURE) == 0 || flags & !(CURRENT | FUTURE | ON_FAULT) != 0 {
        return sys::EINVAL;
    }
    // This locks nothing, and fails if the program may lock nothing.
    let permission = kernel::lock_pages(&(0..0), false);
    if failed(permission) {
        return permission;
    }
    regions::with(|regions| {
        for region in
            regions.all().iter().filter(|region| flags & CURRENT != 0 && limits::is_originals(region))
        {
            let pages = mapped_part(region);
            if region.kind.is_stack {
                probe::readable_len(pages.start, 1);
            }
            if failed(lock(&pages, flags)) {
                kernel::unlock_all_pages();
                return sys::ENOMEM;
            }
        }
        FLAGS.store(flags, Relaxed);
        0
    })
}

pub fn munlockall() -> u64 {
    forget();
    kernel::unlock_all_pages()
}

/// A child inherits no locks.
pub fn forget() {
    FLAGS.store(0, Relaxed);
}

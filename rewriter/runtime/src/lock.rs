//! The runtime's two locks. Signal handlers wait while either is held.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::signals::without_handlers;
use crate::stop::stop;
use crate::sys::{self, nr};

static MAPPINGS: AtomicU32 = AtomicU32::new(0);
/// The address of the unmasking lock, which forked processes share as they may share masks.
static UNMASKING: AtomicU64 = AtomicU64::new(0);

pub fn init() {
    let Some(page) = sys::map_zeros(0, sys::PAGE, sys::READ_WRITE, sys::MAP_SHARED) else {
        stop!("out of memory at start-up");
    };
    UNMASKING.store(page, Ordering::Relaxed);
}

/// Runs `work` while no other thread changes the address space.
pub fn mappings<T>(work: impl FnOnce() -> T) -> T {
    holding(&MAPPINGS, work)
}

/// Runs `work` while no other thread or process clears a mask in place.
pub fn unmasking<T>(work: impl FnOnce() -> T) -> T {
    holding(unmasking_lock(), work)
}

/// As `unmasking`, for a call that returns twice. The parent alone releases the shared lock.
pub fn across_fork(fork: impl FnOnce() -> u64) -> u64 {
    acquire(unmasking_lock());
    let child = fork();
    if child != 0 {
        unmasking_lock().store(0, Ordering::Release);
    }
    child
}

fn unmasking_lock() -> &'static AtomicU32 {
    // SAFETY: `init` mapped the page for good, and it holds nothing but this word.
    unsafe { AtomicU32::from_ptr(UNMASKING.load(Ordering::Relaxed) as *mut u32) }
}

fn acquire(lock: &AtomicU32) {
    while lock.swap(1, Ordering::Acquire) != 0 {
        sys::call(nr::SCHED_YIELD, []);
    }
}

fn holding<T>(lock: &AtomicU32, work: impl FnOnce() -> T) -> T {
    without_handlers(|| {
        acquire(lock);
        let result = work();
        lock.store(0, Ordering::Release);
        result
    })
}

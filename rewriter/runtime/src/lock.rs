//! The runtime's one lock, over the address space and the signal handlers. It belongs to one process,
//! so a relative that is killed cannot leave it held.

use core::sync::atomic::{AtomicU32, Ordering};

use crate::kernel;
use crate::sys::{self, address_of};
use crate::thread::{self, Thread};

/// Set beside the holder's id while another thread may be waiting.
const CONTENDED: u32 = 1 << 31;

/// The holder's id, or zero.
static LOCK: AtomicU32 = AtomicU32::new(0);

pub fn holding<T>(work: impl FnOnce() -> T) -> T {
    let mut claim = thread::current().id;
    while LOCK.compare_exchange(0, claim, Ordering::Acquire, Ordering::Relaxed).is_err() {
        claim |= CONTENDED;
        let contend = |held: u32| (held != 0).then_some(held | CONTENDED);
        if let Ok(held) = LOCK.fetch_update(Ordering::Relaxed, Ordering::Relaxed, contend) {
            kernel::wait(&LOCK, held | CONTENDED);
        }
    }
    let result = work();
    release();
    result
}

fn release() {
    if LOCK.swap(0, Ordering::Release) & CONTENDED != 0 {
        sys::insist("futex", kernel::wake(address_of(&LOCK), 1, true));
    }
}

/// Frees the lock if a child of `vfork`, which shares it, was killed while holding it.
pub fn recover_from(child: &Thread) {
    if LOCK.load(Ordering::Relaxed) & !CONTENDED == child.id {
        release();
    }
}

//! Catches Ctrl-C and its kin while there is something to clean up.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
static LAST_SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Runs `work`, which watches a flag for Ctrl-C.
pub fn interruptibly<T>(work: impl FnOnce(&AtomicBool) -> T) -> T {
    let _catching = CatchInterrupts::start();
    work(&INTERRUPTED)
}

/// Runs `work`, which must not be cut short, and only then obeys Ctrl-C.
pub fn uninterruptibly<T>(work: impl FnOnce() -> T) -> T {
    let result = interruptibly(|_| work());
    if INTERRUPTED.load(Ordering::Relaxed) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::raise(LAST_SIGNAL.load(Ordering::Relaxed)) };
    }
    result
}

/// While it lives, Ctrl-C and its kin end training in good order, so that nothing is left behind.
struct CatchInterrupts([(libc::c_int, libc::sighandler_t); 3]);

impl CatchInterrupts {
    fn start() -> Self {
        extern "C" fn note(signal: libc::c_int) {
            LAST_SIGNAL.store(signal, Ordering::Relaxed);
            INTERRUPTED.store(true, Ordering::Relaxed);
        }
        Self([libc::SIGINT, libc::SIGTERM, libc::SIGHUP].map(|signal| {
            // SAFETY: the handler only stores to atomics.
            let previous = unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
            if previous == libc::SIG_IGN {
                // SAFETY: ignoring a signal runs no code. `nohup` asked for it.
                unsafe { libc::signal(signal, previous) };
            }
            (signal, previous)
        }))
    }
}

impl Drop for CatchInterrupts {
    fn drop(&mut self) {
        for (signal, previous) in self.0 {
            // SAFETY: this puts back the disposition that the signal had.
            unsafe { libc::signal(signal, previous) };
        }
    }
}

//! The program's signal handlers, as it believes them to be.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{RESERVED, UNBLOCKABLE, bit, on_signal, state};
use crate::masks::{self, Fault};
use crate::raw::plain;
use crate::sys::{self, address_of, address_of_mut, nr, symbol};
use crate::{lock, thread};

pub const SIG_DFL: u64 = 0;
pub const SIG_IGN: u64 = 1;
const SA_SIGINFO: u64 = 4;
const SA_RESTORER: u64 = 0x0400_0000;
const SA_ONSTACK: u64 = 0x0800_0000;
const SA_RESTART: u64 = 0x1000_0000;
const SA_NODEFER: u64 = 0x4000_0000;
const SA_RESETHAND: u64 = 0x8000_0000;
/// The flags that the kernel keeps. A program may set others to learn that they are not supported.
const KNOWN_FLAGS: u64 = 0x807 | SA_RESTORER | SA_ONSTACK | SA_RESTART | SA_NODEFER | SA_RESETHAND;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Action {
    pub handler: u64,
    flags: u64,
    pub restorer: u64,
    mask: u64,
}

plain!(unsafe Action);

impl Action {
    pub fn is_handler(&self) -> bool {
        self.handler > SIG_IGN
    }

    pub fn wants_alternate_stack(&self) -> bool {
        self.flags & SA_ONSTACK != 0
    }

    pub fn blocked_during(&self, signal: u64) -> u64 {
        self.mask | if self.flags & SA_NODEFER == 0 { bit(signal) } else { 0 }
    }
}

/// What the program last asked for, for each signal. It holds wherever the kernel has the runtime's handler.
pub struct Actions([[AtomicU64; 4]; 64]);

impl Actions {
    pub const fn new() -> Self {
        Self([const { [const { AtomicU64::new(0) }; 4] }; 64])
    }
}

fn slot(signal: u64) -> &'static [AtomicU64; 4] {
    &thread::current().process.actions.0[signal as usize - 1]
}

/// Without the lock, only the handler is certain to be whole.
fn recorded(signal: u64) -> Action {
    let [handler, flags, restorer, mask] = slot(signal).each_ref().map(|word| word.load(Relaxed));
    Action { handler, flags, restorer, mask }
}

pub fn is_ignored(signal: u64) -> bool {
    recorded(signal).handler == SIG_IGN
}

fn each_reserved() -> impl Iterator<Item = u64> {
    (1..=64).filter(|&signal| RESERVED & bit(signal) != 0)
}

pub fn catch_reserved() {
    for signal in each_reserved() {
        sys::insist("rt_sigaction", install(signal, current(signal)));
    }
}

/// Runs `exec` with the reserved signals really ignored where the program ignores them, as that is inherited.
pub fn with_true_ignoring(exec: impl FnOnce() -> u64) -> u64 {
    let ignored = || each_reserved().filter(|&signal| is_ignored(signal));
    ignored().for_each(|signal| set_real(signal, SIG_IGN));
    let result = exec();
    for signal in ignored() {
        install(signal, recorded(signal));
    }
    result
}

/// Has the kernel ignore a signal, or take its default action, whatever the runtime needs.
pub fn set_real(signal: u64, handler: u64) {
    let action = Action { handler, ..Action::default() };
    assert!(!action.is_handler());
    // SAFETY: the kernel reads the action, which names no code.
    sys::insist("rt_sigaction", unsafe { sys::call(nr::SIGACTION, [signal, address_of(&action), 0, 8]) });
}

fn current(signal: u64) -> Action {
    let mut action = Action::default();
    // SAFETY: the kernel writes an action.
    sys::insist("rt_sigaction", unsafe {
        sys::call(nr::SIGACTION, [signal, 0, address_of_mut(&mut action), 8])
    });
    if action.handler == on_signal as *const () as u64 { recorded(signal) } else { action }
}

/// Records `action`, and returns the one that the kernel gets in its place.
fn wrap(signal: u64, action: Action) -> Action {
    let words = [action.handler, action.flags & KNOWN_FLAGS, action.restorer, action.mask & !UNBLOCKABLE];
    slot(signal).iter().zip(words).for_each(|(slot, word)| slot.store(word, Relaxed));
    if !action.is_handler() && RESERVED & bit(signal) == 0 {
        return action;
    }
    let flags = if action.is_handler() { action.flags & !(SA_NODEFER | SA_RESETHAND) } else { SA_RESTART };
    Action {
        handler: on_signal as *const () as u64,
        flags: flags | SA_SIGINFO | SA_RESTORER | SA_ONSTACK,
        restorer: symbol!("tacit_sigreturn"),
        mask: !0,
    }
}

fn install(signal: u64, action: Action) -> u64 {
    // SAFETY: the kernel reads the action, which names no handler but the runtime's.
    unsafe { sys::call(nr::SIGACTION, [signal, address_of(&wrap(signal, action)), 0, 8]) }
}

/// The action for a signal that is being delivered now.
pub fn take(signal: u64) -> Action {
    lock::holding(|| {
        let action = recorded(signal);
        if action.is_handler() && action.flags & SA_RESETHAND != 0 {
            install(signal, Action { handler: SIG_DFL, ..action });
        }
        action
    })
}

pub fn sigaction([signal, new, old, size, ..]: [u64; 6]) -> Result<u64, Fault> {
    let signal = u64::from(signal as u32);
    if size != 8 {
        return Ok(sys::EINVAL);
    }
    let wanted = masks::read_optional::<Action>(new)?;
    if !(1..=64).contains(&signal) {
        return Ok(sys::EINVAL);
    }
    let (previous, result) =
        lock::holding(|| (current(signal), wanted.map_or(0, |action| install(signal, action))));
    if wanted.is_some_and(|action| action.handler == SIG_IGN) {
        state().parked.discard(signal);
    }
    if !sys::failed(result) {
        masks::write_optional(old, previous)?;
    }
    Ok(result)
}

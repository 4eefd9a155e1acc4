//! The program's signal handlers and mask, as it believes them to be.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{BLOCKED_RESERVED, RESERVED, bit, finish_call, interruptible_call};
use crate::sys::{self, SIGSEGV, SIGTRAP, address_of, address_of_mut, nr, symbol};
use crate::{lock, masks, thread};

const SIG_DFL: u64 = 0;
const SIG_IGN: u64 = 1;
const SA_SIGINFO: u64 = 4;
const SA_RESTORER: u64 = 0x0400_0000;
const SA_NODEFER: u64 = 0x4000_0000;
const SA_RESETHAND: u64 = 0x8000_0000;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Action {
    pub handler: u64,
    flags: u64,
    pub restorer: u64,
    mask: u64,
}

impl Action {
    pub fn blocked_during(&self, signal: u64) -> u64 {
        self.mask | if self.flags & SA_NODEFER == 0 { bit(signal) } else { 0 }
    }
}

/// What the program asked for, wherever the kernel was given the runtime's handler instead.
static ACTIONS: [[AtomicU64; 4]; 64] = [const { [const { AtomicU64::new(0) }; 4] }; 64];
/// The process that `ACTIONS` describes. A `vfork` child shares the memory, but not the handlers.
static OWNER: AtomicU64 = AtomicU64::new(0);

pub fn init() {
    const SIG_UNBLOCK: u64 = 1;
    note_fork();
    for signal in [SIGSEGV, SIGTRAP] {
        install(signal, current(signal));
    }
    let mut inherited = 0;
    sys::call(nr::SIGPROCMASK, [SIG_UNBLOCK, address_of(&RESERVED), address_of_mut(&mut inherited), 8]);
    set_blocked_reserved(inherited);
}

pub fn note_fork() {
    OWNER.store(sys::call(nr::GETPID, []), Relaxed);
}

pub fn blocked_reserved() -> u64 {
    thread::get::<u32>(BLOCKED_RESERVED).into()
}

pub fn set_blocked_reserved(mask: u64) {
    thread::set(BLOCKED_RESERVED, (mask & RESERVED) as u32);
}

fn recorded(signal: u64) -> Action {
    let [handler, flags, restorer, mask] =
        ACTIONS[signal as usize - 1].each_ref().map(|word| word.load(Relaxed));
    Action { handler, flags, restorer, mask }
}

fn current(signal: u64) -> Action {
    let mut action = Action::default();
    sys::call(nr::SIGACTION, [signal, 0, address_of_mut(&mut action), 8]);
    if action.handler == symbol!("tacit_signal") { recorded(signal) } else { action }
}

fn install(signal: u64, action: Action) -> u64 {
    let is_handler = action.handler > SIG_IGN;
    if !is_handler && RESERVED & bit(signal) == 0 {
        return sys::call(nr::SIGACTION, [signal, address_of(&action), 0, 8]);
    }
    if is_handler || sys::call(nr::GETPID, []) == OWNER.load(Relaxed) {
        let words = [action.handler, action.flags, action.restorer, action.mask];
        ACTIONS[signal as usize - 1].iter().zip(words).for_each(|(slot, word)| slot.store(word, Relaxed));
    }
    let wrapper = Action {
        handler: symbol!("tacit_signal"),
        flags: action.flags & !(SA_NODEFER | SA_RESETHAND) | SA_SIGINFO | SA_RESTORER,
        restorer: symbol!("tacit_sigreturn"),
        mask: !0,
    };
    sys::call(nr::SIGACTION, [signal, address_of(&wrapper), 0, 8])
}

/// The handler to run for a signal that has arrived. Without one, takes the default action.
pub fn take(signal: u64, is_fault: bool) -> Option<Action> {
    let action = recorded(signal);
    let unhandled_fault = is_fault && (action.handler == SIG_IGN || blocked_reserved() & bit(signal) != 0);
    if action.handler == SIG_DFL || unhandled_fault {
        sys::die_of(signal);
    }
    if action.flags & SA_RESETHAND != 0 {
        install(signal, Action { handler: SIG_DFL, ..action });
    }
    (action.handler != SIG_IGN).then_some(action)
}

pub fn sigaction([signal, new, old, size, ..]: [u64; 6]) -> u64 {
    let signal = u64::from(signal as u32);
    if !(1..=64).contains(&signal) || size != 8 {
        return sys::EINVAL;
    }
    let wanted = (new != 0).then(|| masks::read::<Action>(new));
    let (previous, result) =
        lock::mappings(|| (current(signal), wanted.map_or(0, |action| install(signal, action))));
    if old != 0 && !sys::failed(result) {
        masks::write(old, previous);
    }
    result
}

pub fn sigprocmask([how, new, old, size, ..]: [u64; 6]) -> u64 {
    let wanted = (new != 0).then(|| masks::read::<u64>(new));
    let (real, hidden, mut previous) = (wanted.map(|set| set & !RESERVED), blocked_reserved(), 0);
    if old != 0 {
        masks::write(old, 0u64);
    }
    let arguments = [how, real.as_ref().map_or(0, address_of), address_of_mut(&mut previous), size, 0, 0];
    let result = interruptible_call(nr::SIGPROCMASK, &arguments);
    if !sys::failed(result) {
        match (how as u32, wanted) {
            (0, Some(set)) => set_blocked_reserved(hidden | set),
            (1, Some(set)) => set_blocked_reserved(hidden & !set),
            (_, Some(set)) => set_blocked_reserved(set),
            (_, None) => {}
        }
        if old != 0 {
            masks::write(old, previous | hidden);
        }
    }
    finish_call();
    result
}

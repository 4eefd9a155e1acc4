//! The program's alternate signal stack. The kernel has the runtime's in its place.

use super::state;
use crate::masks::{self, Fault};
use crate::raw::plain;
use crate::sys::{self, address_of, nr};
use crate::thread;

const SS_ONSTACK: u32 = 1;
const SS_DISABLE: u32 = 2;
/// The stack is disabled while a handler runs.
const SS_AUTODISARM: u32 = 1 << 31;

/// A `stack_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Stack {
    start: u64,
    flags: u32,
    padding: u32,
    len: u64,
}

plain!(unsafe Stack);

impl Stack {
    pub const DISABLED: Self = Self { start: 0, flags: SS_DISABLE, padding: 0, len: 0 };

    /// The runtime's own, for this thread.
    pub fn own() -> Self {
        let stack = thread::current().signal_stack();
        Self { start: stack.start, flags: 0, padding: 0, len: stack.end - stack.start }
    }

    pub fn top(&self) -> Option<u64> {
        (self.len != 0).then(|| self.start.wrapping_add(self.len))
    }

    pub fn holds(&self, pointer: u64) -> bool {
        pointer > self.start && pointer - self.start <= self.len
    }

    pub fn disarms(&self) -> bool {
        self.flags & SS_AUTODISARM != 0
    }

    pub fn is_in_use(&self, pointer: u64) -> bool {
        !self.disarms() && self.holds(pointer)
    }
}

pub fn install_own() {
    // SAFETY: that stack is kept for this use, for as long as the thread runs.
    sys::insist("sigaltstack", unsafe { sys::call(nr::SIGALTSTACK, [address_of(&Stack::own()), 0]) });
}

/// Sets the program's stack, by the kernel's rules for a thread whose stack pointer is `pointer`.
pub fn set(new: Stack, pointer: u64) -> u64 {
    const SMALLEST: u64 = 2048;
    let stack = &state().alternate_stack;
    match new.flags & !SS_AUTODISARM {
        _ if stack.get().is_in_use(pointer) => return sys::EPERM,
        SS_DISABLE => stack.set(Stack { flags: new.flags, ..Stack::DISABLED }),
        0 | SS_ONSTACK if new.len < SMALLEST => return sys::ENOMEM,
        0 | SS_ONSTACK => stack.set(Stack { padding: 0, ..new }),
        _ => return sys::EINVAL,
    }
    0
}

pub fn sigaltstack([new, old, ..]: [u64; 6]) -> Result<u64, Fault> {
    let (previous, pointer) = (state().alternate_stack.get(), thread::program_stack());
    let result = masks::read_optional(new)?.map_or(0, |new| set(new, pointer));
    if !sys::failed(result) {
        let usage =
            if previous.len == 0 { SS_DISABLE } else { SS_ONSTACK * u32::from(previous.is_in_use(pointer)) };
        masks::write_optional(old, Stack { flags: usage | previous.flags & SS_AUTODISARM, ..previous })?;
    }
    Ok(result)
}

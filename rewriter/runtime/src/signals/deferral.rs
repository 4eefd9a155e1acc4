//! Holds a signal back until its handler would find data and masks in agreement.
//!
//! The signal is queued again and everything is blocked. Rewritten code is then single-stepped to
//! the end of its template; the runtime unblocks by itself when it has finished.

use core::sync::atomic::{Ordering, compiler_fence};

use super::context::{Context, FLAGS, Info, RAX, RIP};
use super::{DEFERRED, DEFERRED_MASK, EXCLUSIONS, FAULTS, bit};
use crate::stop::stop;
use crate::sys::{self, symbol};
use crate::{gate, modules, thread};

const TRAP_FLAG: u64 = 0x100;

core::arch::global_asm!(
    ".globl tacit_interruptible_call, tacit_call_returned",
    ".hidden tacit_interruptible_call, tacit_call_returned",
    "tacit_interruptible_call:",
    "    mov rax, rdi; mov rdi, [rsi]; mov rdx, [rsi + 16]; mov r10, [rsi + 24]",
    "    mov r8, [rsi + 32]; mov r9, [rsi + 40]; mov rsi, [rsi + 8]",
    "    syscall",
    "tacit_call_returned:",
    "    inc byte ptr fs:[{exclusions}]",
    "    ret",
    exclusions = const EXCLUSIONS,
);

unsafe extern "C" {
    fn tacit_interruptible_call(number: u64, arguments: &[u64; 6]) -> u64;
}

/// Makes a system call that signals may interrupt. From its return until `finish_call`, handlers
/// are held back, so that none sees what the kernel wrote under a stale mask.
pub fn interruptible_call(number: u64, arguments: &[u64; 6]) -> u64 {
    // SAFETY: the call is the program's own, with some buffers replaced by decoded copies.
    unsafe { tacit_interruptible_call(number, arguments) }
}

pub fn finish_call() {
    compiler_fence(Ordering::SeqCst);
    let open = thread::get::<u8>(EXCLUSIONS) - 1;
    thread::set(EXCLUSIONS, open);
    if open == 0 && thread::get(DEFERRED) {
        thread::set(DEFERRED, false);
        sys::set_signal_mask(thread::get(DEFERRED_MASK));
    }
}

pub fn without_handlers<T>(work: impl FnOnce() -> T) -> T {
    thread::set(EXCLUSIONS, thread::get::<u8>(EXCLUSIONS) + 1);
    compiler_fence(Ordering::SeqCst);
    let result = work();
    finish_call();
    result
}

pub fn handlers_excluded() -> bool {
    thread::get::<u8>(EXCLUSIONS) != 0
}

fn is_mid_template(pc: u64) -> bool {
    gate::contains(pc)
        || modules::containing(pc).is_some_and(|module| module.in_code(pc) && !module.is_safe_point(pc))
}

/// Defers the signal if it came at a bad moment.
pub fn postpone(signal: u64, info: &Info, context: &mut Context) -> bool {
    let pc = context.registers[RIP];
    // An interrupted call wrote nothing, and may have had a mask of its own, as `sigsuspend` has.
    let just_returned = pc == symbol!("tacit_call_returned") && context.registers[RAX] != sys::EINTR;
    let must_step = is_mid_template(pc);
    if !(just_returned || must_step || handlers_excluded()) {
        return false;
    }
    // One that was sent, not raised by an instruction, cannot be blocked, as stepping needs it.
    if must_step && signal == sys::SIGTRAP {
        return false;
    }
    if !info.requeue(signal) {
        stop!("too many signals are pending to defer another; raise `ulimit -i`");
    }
    if !thread::get::<bool>(DEFERRED) {
        thread::set(DEFERRED, true);
        thread::set(DEFERRED_MASK, context.mask);
    }
    context.mask = !FAULTS | bit(signal);
    if must_step {
        context.registers[FLAGS] |= TRAP_FLAG;
    }
    true
}

/// Handles the trap after one step.
pub fn step(context: &mut Context) {
    if thread::get(DEFERRED) && is_mid_template(context.registers[RIP]) {
        context.registers[FLAGS] |= TRAP_FLAG;
    } else if handlers_excluded() {
        context.registers[FLAGS] &= !TRAP_FLAG;
    } else {
        end(context);
    }
}

/// Stops stepping, and lets the deferred signal through when `context` resumes.
pub fn end(context: &mut Context) {
    context.registers[FLAGS] &= !TRAP_FLAG;
    if thread::get(DEFERRED) {
        thread::set(DEFERRED, false);
        context.mask = thread::get(DEFERRED_MASK);
    }
}

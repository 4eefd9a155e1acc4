//! Starts the program's handler on a frame of the runtime's making, and returns from it.

use tacit_abi::{MAGIC, RED_ZONE, tls};

use super::actions::{Action, blocked_reserved, set_blocked_reserved};
use super::context::{BY_NUMBER, Context, Info, RIP, RSP};
use super::{RESERVED, in_runtime};
use crate::gate::{Frame, Saved};
use crate::modules::{self, Place};
use crate::stop::stop;
use crate::sys::{self, address_of, peek, poke};
use crate::{masks, thread};

/// Lies below the kernel's frame, and begins as such a frame does.
#[repr(C)]
pub struct Record {
    restorer: u64,
    context: Context,
    /// The C library's `ucontext_t` has a longer signal mask than the kernel's.
    rest_of_mask: [u64; 15],
    pub info: Info,
    magic: [u8; 8],
    real_context: u64,
    scratch: [u8; (tls::END - tls::SCRATCH) as usize],
}

/// The gate's frame, if the signal came while the runtime was serving the program.
fn interrupted_request(context: &Context, frame: u64) -> Option<&'static Frame> {
    // SAFETY: the gate's frame stays on the stack above while the runtime serves its request.
    (in_runtime(context.registers[RIP]) && frame != 0).then(|| unsafe { &*(frame as *const Frame) })
}

/// Shows the program the state it had at the gate, so that it can unwind from its handler.
fn show_frame(shown: &mut Context, frame: &Frame) {
    use Saved::*;
    let numbers = (0..16).filter(|&number| BY_NUMBER[number] != RSP);
    for (number, saved) in
        numbers.zip([Rax, Rcx, Rdx, Rbx, Rbp, Rsi, Rdi, R8, R9, R10, R11, R12, R13, R14, R15])
    {
        shown.registers[BY_NUMBER[number]] = frame.get(saved);
    }
    shown.registers[RSP] = frame.stack_pointer();
    shown.registers[RIP] = frame.return_address;
}

/// Fills the record at `address`, and returns the handler to jump to.
pub fn enter(signal: u64, action: &Action, info: &Info, context: &Context, address: u64) -> u64 {
    // SAFETY: the entry code set this space aside, and every bit pattern is a valid record.
    let record = unsafe { &mut *(address as *mut Record) };
    record.restorer = action.restorer;
    record.context = *context;
    record.context.mask |= blocked_reserved();
    record.rest_of_mask = [0; 15];
    record.info = *info;
    record.magic = MAGIC;
    record.real_context = address_of(context);
    record.scratch = thread::get(tls::SCRATCH);
    if let Some(frame) = interrupted_request(context, thread::get(tls::FRAME)) {
        show_frame(&mut record.context, frame);
        masks::clear(
            context.registers[RSP] - u64::from(RED_ZONE),
            frame.stack_pointer() - context.registers[RSP],
        );
    }
    masks::clear(address, context.vectors + context.vectors_len() - address);
    thread::set(tls::FRAME, 0u64);
    // The interrupted code may be about to store a generator state that it has already read.
    thread::reseed_home();

    let blocked = record.context.mask | action.blocked_during(signal);
    set_blocked_reserved(blocked);
    sys::set_signal_mask(blocked & !RESERVED);
    action.handler
}

pub fn sigreturn(frame: &Frame) -> ! {
    sys::set_signal_mask(!0);
    let address = frame.stack_pointer() - 8;
    let field = |offset: usize| address + offset as u64;
    if peek::<[u8; 8]>(field(core::mem::offset_of!(Record, magic))) != MAGIC {
        stop!("the program returns from a signal frame that it made itself, which is not supported");
    }
    let shown: Context = masks::read(field(core::mem::offset_of!(Record, context)));
    // SAFETY: the magic number shows that `enter` filled this record.
    let record = unsafe { &*(address as *const Record) };
    let mut real: Context = peek(record.real_context);
    thread::set(tls::SCRATCH, record.scratch);

    match interrupted_request(&real, thread::get(tls::FRAME)) {
        Some(frame) if shown.registers[RIP] == frame.return_address => {}
        _ => {
            check_resumption(real.registers[RIP], shown.registers[RIP]);
            real.registers = shown.registers;
        }
    }
    real.alternate_stack = shown.alternate_stack;
    real.mask = shown.mask & !RESERVED;
    set_blocked_reserved(shown.mask);
    masks::unmask(real.vectors, real.vectors_len());
    poke(record.real_context, real);
    // SAFETY: that is the frame which the kernel made for this signal, and nothing below it is live.
    unsafe {
        core::arch::asm!("mov rsp, {}", "jmp tacit_sigreturn", in(reg) record.real_context, options(noreturn))
    }
}

/// A handler that skips an instruction counts the original's bytes, not the copy's.
fn check_resumption(interrupted: u64, resumed: u64) {
    const LONGEST_INSTRUCTION: u64 = 15;
    let in_copy = modules::containing(resumed).is_some_and(|module| module.in_code(resumed));
    if in_copy && (1..=LONGEST_INSTRUCTION).contains(&resumed.abs_diff(interrupted)) {
        stop!("a signal handler steps over the instruction at {}, which was rewritten", Place(interrupted));
    }
}

//! Every signal comes here first. The runtime keeps the faults that are its own, and starts the
//! program's handler only where data and masks agree.

mod actions;
mod context;
mod deferral;
mod delivery;
mod shared_store;

pub use actions::{init, note_fork, sigaction, sigprocmask};
pub use deferral::{finish_call, interruptible_call, without_handlers};
pub use delivery::sigreturn;

use tacit_abi::{request, tls};

use crate::gate::Frame;
use crate::shared_pages::{self, Sharing};
use crate::stop::stop;
use crate::sys::{self, SIGSEGV, SIGTRAP, peek, poke, symbol};
use crate::{layout, modules, thread};
use context::{Context, Info, RBX, RIP, RSP};
use delivery::Record;

/// The mask to restore once a deferred signal can be delivered.
const DEFERRED_MASK: u32 = tls::SIGNALS;
/// How many sections that exclude handlers are open.
const EXCLUSIONS: u32 = tls::SIGNALS + 8;
const DEFERRED: u32 = tls::SIGNALS + 9;
/// Which of `RESERVED` the program believes that it has blocked.
const BLOCKED_RESERVED: u32 = tls::SIGNALS + 12;

const fn bit(signal: u64) -> u64 {
    1 << (signal - 1)
}

/// The runtime needs these itself, so they are always caught and never blocked.
const RESERVED: u64 = bit(SIGSEGV) | bit(SIGTRAP);
/// With SIGILL, SIGBUS and SIGFPE: what an instruction can raise.
const FAULTS: u64 = RESERVED | bit(4) | bit(7) | bit(8);

core::arch::global_asm!(
    ".globl tacit_signal, tacit_sigreturn; .hidden tacit_signal, tacit_sigreturn",
    "tacit_signal:",
    "    sub rsp, {record}; mov rcx, rsp; mov ebx, edi",
    "    lea rsp, [rsp - 8]; call {on_signal}; lea rsp, [rsp + 8]",
    "    test rax, rax; jz 2f",
    // The record now looks like a frame that the kernel made for the program's handler.
    "    mov r11, rax; mov edi, ebx; lea rsi, [rsp + {info}]; lea rdx, [rsp + 8]; xor eax, eax; jmp r11",
    "2:  add rsp, {record} + 8",
    "tacit_sigreturn:",
    "    mov eax, 15; syscall",
    record = const size_of::<Record>().next_multiple_of(16),
    info = const core::mem::offset_of!(Record, info),
    on_signal = sym on_signal,
);

fn in_runtime(address: u64) -> bool {
    (symbol!("tacit_code")..symbol!("tacit_code_end")).contains(&address)
}

/// Runs with all signals blocked. Returns the handler to start on `record`, or zero to resume.
extern "C" fn on_signal(signal: u32, info: &mut Info, context: &mut Context, record: u64) -> u64 {
    let signal = u64::from(signal);
    let is_fault = FAULTS & bit(signal) != 0 && info.code > 0;
    if is_fault {
        if handle_own_fault(signal, info, context) {
            return 0;
        }
        deferral::end(context);
    } else if deferral::postpone(signal, info, context) {
        return 0;
    }
    match actions::take(signal, is_fault) {
        Some(action) => delivery::enter(signal, &action, info, context, record),
        None => 0,
    }
}

fn handle_own_fault(signal: u64, info: &mut Info, context: &mut Context) -> bool {
    const TRAP_TRACE: i32 = 2;
    const SEGV_ACCERR: i32 = 2;
    let pc = context.registers[RIP];
    match signal {
        SIGTRAP if info.code == TRAP_TRACE => deferral::step(context),
        SIGTRAP => {
            let trap = pc - 1;
            let Some(module) = modules::containing(trap).filter(|module| module.in_text(trap)) else {
                return false;
            };
            context.registers[RIP] =
                module.copy_of(trap).unwrap_or_else(|| modules::stop_at_undiscovered(trap));
        }
        _ if in_runtime(pc) => fail_syscall(context),
        SIGSEGV if info.code == SEGV_ACCERR && info.address == pc => {
            stop!(
                "the program runs code at {pc:#x} that it generated or mapped itself, which cannot be hardened"
            )
        }
        SIGSEGV => {
            let Some(address) = layout::data_of(info.address) else { return false };
            if shared_pages::of(address) == Sharing::WritableFile {
                shared_store::make_public(context);
                return true;
            }
            info.restate_fault(address);
            return false;
        }
        _ => return false,
    }
    true
}

/// The program passed a bad pointer to a system call, and the runtime met it before the kernel did.
fn fail_syscall(context: &mut Context) {
    let frame: u64 = thread::get(tls::FRAME);
    if frame == 0 || thread::get::<u32>(tls::REQUEST) != request::SYSCALL || deferral::handlers_excluded() {
        stop!(
            "the runtime faulted at {:#x} on the program's memory",
            context.registers[RIP] - symbol!("tacit_image")
        );
    }
    let mut saved: Frame = peek(frame);
    saved.complete_syscall(sys::EFAULT);
    poke(frame, saved);
    context.registers[RBX] = frame;
    context.registers[RSP] = frame & !15;
    context.registers[RIP] = symbol!("tacit_gate_leave");
}

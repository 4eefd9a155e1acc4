//! Signals that an instruction raises: tells those that masking caused from those that the original would
//! have had too.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::access_decoder::Access;
use super::context::{Context, ERROR, FAULT_ADDRESS, Info, RIP};
use super::resumption::Watch;
use super::{delivery, holding, plain_store, undo};
use crate::probe::{self, through_kernel};
use crate::stop::stop;
use crate::sys::{self, SIGBUS, SIGSEGV, SIGTRAP, symbol};
use crate::{layout, modules, regions, shadows, syscalls};

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;
const BUS_ADRERR: i32 = 2;

static WAS_DENIED_EXECUTION: AtomicBool = AtomicBool::new(false);

pub fn note_denied_execution() {
    WAS_DENIED_EXECUTION.store(true, Relaxed);
}

/// To be called when a fault is about to end the program.
pub fn stop_if_denied_execution() {
    if WAS_DENIED_EXECUTION.load(Relaxed) {
        stop!(
            "the program crashed after it was denied executable memory, as generated code cannot be hardened; turn its JIT off"
        );
    }
}

pub fn on_fault(info: &mut Info, context: &mut Context) {
    let (faulted_on, is_write) =
        (info.address, info.signal() == SIGSEGV && context.registers[ERROR] & 2 != 0);
    let is_own = match info.signal() {
        SIGTRAP => follow_trap(context),
        _ if holding::is_in_runtime(context) => recover(info, context),
        SIGSEGV | SIGBUS if undo::skip_probe(context) => true,
        SIGSEGV => handle_access(info, context),
        _ => false,
    };
    if is_own {
        return holding::advance(context);
    }
    let is_on_data = matches!(info.signal(), SIGSEGV | SIGBUS) && layout::covers(faulted_on, 1);
    let is_undone = is_on_data && undo::take_back_mask(context).is_some();
    let watch = is_write.then(|| Watch::of_store(info.address, is_undone || !is_on_data)).flatten();
    if holding::is_holding() {
        // That signal came first. The instruction is run again when its handler returns.
        context.registers[RIP] -= u64::from(info.signal() == SIGTRAP);
        holding::deliver_held(context, watch);
    } else {
        delivery::deliver_fault(info, watch, context);
    }
}

/// The gate's trap, or one in original code that has no room for a jump to its copy.
fn follow_trap(context: &mut Context) -> bool {
    let trap = context.pc() - 1;
    context.registers[RIP] = match modules::containing(trap) {
        _ if trap == symbol!("tacit_gate_trap") => trap,
        Some(module) if module.in_text(trap) => {
            module.copy_of(trap).unwrap_or_else(|| modules::stop_at_undiscovered(trap))
        }
        _ => return false,
    };
    true
}

fn recover(info: &Info, context: &mut Context) -> bool {
    let Some(recovery) = probe::recovery(context.pc()).filter(|_| matches!(info.signal(), SIGSEGV | SIGBUS))
    else {
        stop!(
            "the runtime faulted at {:#x} on {:#x}; the program may have unmapped memory that a system call was using",
            context.pc().wrapping_sub(symbol!("tacit_image")),
            info.address
        );
    };
    context.registers[RIP] = recovery;
    true
}

/// Returns false, with `info` as the original would have got it, if the fault is the program's.
fn handle_access(info: &mut Info, context: &mut Context) -> bool {
    let pc = context.pc();
    if info.code == SEGV_ACCERR && info.address == pc {
        if syscalls::is_in_vdso(pc) {
            stop!("the program calls the vDSO, which knows no masks");
        }
        if layout::covers(pc, 1) {
            stop!(
                "the program runs code at {pc:#x} that it generated or mapped itself, which cannot be hardened"
            );
        }
        info.code = SEGV_MAPERR;
        return false;
    }
    let Some(address) = layout::data_of(info.address) else {
        // Where the masks are, the original has nothing.
        if info.code == SEGV_ACCERR && !layout::covers(info.address, 1) {
            info.code = SEGV_MAPERR;
        }
        return false;
    };
    regions::with(|regions| {
        if regions.stack_above(address).is_some() && through_kernel::is_readable(address) {
            regions.grow_stack_to(address);
        }
        let outcome = match regions.kind_at(address) {
            // A stack has grown, or another thread has just made the page writable.
            Some(kind) if kind.is_writable() && shadows::settle(regions, info.address) => Ok(()),
            Some(kind) if kind.is_writable() => plain_store::make_public(context, regions),
            // The mask's store may have begun in a page that it could write.
            _ => Err(Access::decode(pc, context)
                .map(|store| store.address)
                .filter(|&start| (sys::page_down(address)..address).contains(&start))
                .unwrap_or(address)),
        };
        let Err(address) = outcome else { return true };
        *info = match regions.kind_at(address) {
            // The page lies beyond the end of its file.
            Some(kind) if kind.is_writable() => Info::of_fault(SIGBUS, BUS_ADRERR, address),
            None if !modules::is_in_any(sys::page_down(address)) => {
                Info::of_fault(SIGSEGV, SEGV_MAPERR, address)
            }
            _ => Info::of_fault(SIGSEGV, SEGV_ACCERR, address),
        };
        context.registers[FAULT_ADDRESS] = address;
        false
    })
}

//! Starts the program's handler, on a frame like the one that the kernel would have made for the original.

use tacit_abi::RED_ZONE;

use super::actions::{self, Action, SIG_DFL, SIG_IGN};
use super::alternate_stack::Stack;
use super::context::{Context, FLAGS, Frame, Info, RAX, RDI, RDX, RIP, RSI, RSP};
use super::resumption::{self, Watch};
use super::{RESERVED, bit, blocking, faults, homes, state};
use crate::probe::through_kernel;
use crate::raw::poke;
use crate::sys::SIGSEGV;
use crate::{masks, modules, thread};

/// Delivers a signal that no instruction raised. `context` has the real mask that it arrived under.
pub fn deliver_sent(info: &Info, waiting_mask: Option<u64>, watch: Option<Watch>, context: &mut Context) {
    let (signal, action) = (info.signal(), actions::take(info.signal()));
    match action.handler {
        SIG_DFL if RESERVED & bit(signal) != 0 => take_default_action(info, context),
        // The program has changed its mind since, so the kernel knows what to do.
        SIG_DFL => info.requeue(),
        SIG_IGN => {}
        _ => return enter(info, &action, waiting_mask, watch, context),
    }
    blocking::believe(state().blocked_reserved.get());
}

/// Delivers a signal that the instruction in `context` raised. Such a one is neither blocked nor ignored.
pub fn deliver_fault(info: &Info, watch: Option<Watch>, context: &mut Context) {
    let action = actions::take(info.signal());
    if action.is_handler() && state().blocked_reserved.get() & bit(info.signal()) == 0 {
        enter(info, &action, None, watch, context);
    } else {
        faults::stop_if_denied_execution();
        take_default_action(info, context);
    }
}

/// Has the program die as it resumes, so that a core file shows where it was.
fn take_default_action(info: &Info, context: &mut Context) {
    actions::set_real(info.signal(), SIG_DFL);
    info.requeue();
    context.mask = !bit(info.signal());
}

/// Where the kernel would put the frame and the vector state, if they fit there.
fn place(action: &Action, context: &Context) -> Option<(u64, u64)> {
    let (stack, pointer) = (state().alternate_stack.get(), context.registers[RSP]);
    let below_red_zone = pointer.wrapping_sub(RED_ZONE.into());
    let other_top =
        stack.top().filter(|_| action.wants_alternate_stack() && !stack.is_in_use(below_red_zone));
    let top = other_top.unwrap_or(below_red_zone);
    let vectors = top.wrapping_sub(context.vectors_len()) & !63;
    let frame = (vectors.wrapping_sub(size_of::<Frame>() as u64) & !15).wrapping_sub(8);
    let must_fit = other_top.is_some() || stack.is_in_use(pointer);
    let len = (vectors.wrapping_sub(frame) + context.vectors_len()).next_multiple_of(8);
    ((!must_fit || stack.holds(frame)) && through_kernel::can_overwrite(frame, len))
        .then_some((frame, vectors))
}

fn enter(
    info: &Info,
    action: &Action,
    waiting_mask: Option<u64>,
    watch: Option<Watch>,
    context: &mut Context,
) {
    /// The direction, trap and resume flags.
    const CLEARED_FLAGS: u64 = 0x1_0500;
    let Some((address, vectors)) = place(action, context) else {
        // The kernel answers a frame that does not fit with SIGSEGV.
        let overflow = Info::from_kernel(SIGSEGV);
        return match info.signal() {
            SIGSEGV => take_default_action(&overflow, context),
            _ => deliver_fault(&overflow, None, context),
        };
    };
    let original = modules::original_of(context.pc());
    let has_moved_out = homes::move_out(context.pc(), context);
    let note = resumption::note(context, original, watch, has_moved_out);
    homes::swap_spares(context.pc(), context);
    let mut frame = Frame { restorer: action.restorer, context: *context, info: *info };
    if info.code > 0 && info.address == context.pc() {
        frame.info.address = original;
    }
    let shown = &mut frame.context;
    shown.registers[RIP] = original;
    shown.reserved = note;
    shown.mask |= state().blocked_reserved.get();
    shown.alternate_stack = state().alternate_stack.get();
    shown.vectors = vectors;
    if shown.alternate_stack.disarms() {
        state().alternate_stack.set(Stack::DISABLED);
    }

    masks::clear(address, vectors + context.vectors_len() - address);
    // SAFETY: the frame goes on the program's stack, which is never borrowed.
    unsafe { poke(address, frame) };
    // SAFETY: the kernel wrote the source, and `place` found the destination writable.
    unsafe {
        core::ptr::copy_nonoverlapping(
            context.vectors as *const u8,
            vectors as *mut u8,
            context.vectors_len() as usize,
        )
    };
    // The interrupted code may be about to store a generator state that it has already read.
    thread::reseed_home();

    context.mask =
        blocking::believe(waiting_mask.unwrap_or(frame.context.mask) | action.blocked_during(info.signal()));
    context.reset_vectors();
    let registers = &mut context.registers;
    registers[RIP] = action.handler;
    registers[RSP] = address;
    registers[RDI] = info.signal();
    registers[RSI] = address + core::mem::offset_of!(Frame, info) as u64;
    registers[RDX] = address + core::mem::offset_of!(Frame, context) as u64;
    registers[RAX] = 0;
    registers[FLAGS] &= !CLEARED_FLAGS;
}

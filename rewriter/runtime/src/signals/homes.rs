//! Shows a signal handler the stack frame and the registers that the original would have had.
//!
//! The interrupted function may keep some of its slots elsewhere, as the rewriter's `plan::homes` describes. They
//! go to the frame before the handler runs, which may unwind or scan it, and come back from there afterwards.

use tacit_abi::homes::Resident;
use tacit_abi::{RED_ZONE, tls};

use super::access_decoder::Source;
use super::context::{BY_NUMBER, Context, RSP};
use crate::probe::through_kernel;
use crate::raw::{peek, poke};
use crate::{layout, masks, modules, regions, shadows, thread};

/// What the function at `pc` keeps elsewhere, and the address of its return address.
fn household(pc: u64, context: &Context) -> (&'static [Resident], u64) {
    let (residents, depth) = modules::running(pc).map_or((&[][..], 0), |module| module.residents_at(pc));
    (residents, context.registers[RSP].wrapping_add(depth))
}

/// Each slot that may hold something, and its address.
fn slots(pc: u64, context: &Context) -> impl Iterator<Item = (Resident, u64)> + use<> {
    let ((residents, base), lowest) =
        (household(pc, context), context.registers[RSP].wrapping_sub(RED_ZONE.into()));
    let slots = residents.iter().filter(|resident| resident.kind != Resident::SPARE);
    slots
        .map(move |&slot| (slot, base.wrapping_add_signed(slot.place.into())))
        .filter(move |&(_, at)| at >= lowest)
}

/// Where a resident's value is, while its function runs.
fn home_of(resident: Resident, slot: u64, context: &mut Context) -> u64 {
    match resident.kind {
        Resident::IN_PLACE => slot,
        Resident::SALTED => thread::field(tls::salted_slot(resident.number.into())),
        _ => Source::Vector(resident.number.into()).byte_in(context, 0).unwrap_or_default(),
    }
}

/// Exchanges each spare register with the vector that holds the program's value of it.
pub fn swap_spares(pc: u64, context: &mut Context) {
    for &spare in household(pc, context).0.iter().filter(|resident| resident.kind == Resident::SPARE) {
        let (home, register) = (home_of(spare, 0, context), BY_NUMBER[spare.place as usize]);
        // SAFETY: these are the program's saved registers.
        unsafe { poke(home, core::mem::replace(&mut context.registers[register], peek(home))) };
    }
}

/// Writes the slots to the frame. Returns false, and does nothing, if the stack has overflowed.
pub fn move_out(pc: u64, context: &mut Context) -> bool {
    let is_writable = |at: u64| {
        regions::with(|regions| {
            if regions.stack_above(at).is_some() && through_kernel::is_readable(at) {
                regions.grow_stack_to(at);
            }
            regions.kind_at(at).is_some_and(|kind| kind.is_writable())
        })
    };
    if !slots(pc, context).all(|(slot, at)| is_writable(at) && is_writable(at + u64::from(slot.bytes) - 1)) {
        return false;
    }
    for (slot, at) in slots(pc, context) {
        let (home, len) = (home_of(slot, at, context), u64::from(slot.bytes));
        masks::clear(at, len);
        if slot.kind == Resident::IN_PLACE {
            continue;
        }
        let mask = regions::with(|regions| {
            let has_masks =
                [at, at + len - 1].iter().all(|&end| regions.kind_at(end).is_some_and(|it| it.has_masks));
            let mask = if has_masks { thread::fresh_mask() as u64 } else { 0 };
            if has_masks {
                shadows::write(regions, layout::mask_of(at), &mask.to_le_bytes()[..len as usize]);
                if let Some(secrecy) = layout::secrecy_of(at) {
                    shadows::write(regions, secrecy, &[0; 8][..len as usize]);
                }
            }
            mask
        });
        // SAFETY: the home has eight bytes, and the slot is the program's memory, which is never borrowed.
        unsafe {
            match (peek::<u64>(home) ^ mask, len) {
                (masked, 8) => poke(at, masked),
                (masked, _) => poke(at, masked as u32),
            }
        }
    }
    true
}

/// Reads the slots back from the frame, where the handler may have changed them.
pub fn move_in(pc: u64, context: &mut Context) {
    for (slot, at) in slots(pc, context) {
        let (home, len) = (home_of(slot, at, context), u64::from(slot.bytes));
        if slot.kind == Resident::IN_PLACE {
            masks::unmask(at, len);
            continue;
        }
        if slot.kind == Resident::SALTED {
            thread::set(tls::salted_slot(slot.number.into()), thread::fresh_mask());
        }
        // SAFETY: the home has eight bytes, in the thread's header or among the saved vectors.
        unsafe { masks::decode_to(home, at, len) };
    }
}

//! Returns from the program's handler.
//!
//! The handler is shown the original's address, so a note in the frame's unused words says where the
//! rewritten code really was. A change that the copy cannot follow stops the program.

use core::cell::Cell;
use core::mem::{MaybeUninit, transmute};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tacit_abi::{MAGIC, tls};

use super::alternate_stack::{self, Stack};
use super::context::{Context, FLAGS, Frame, Info, RIP, RSP, TRAP_FLAG, VECTORS_DESCRIPTION, vectors_len};
use super::{CANCELLED, blocking, homes, state};
use crate::masks::{self, Fault};
use crate::modules::{self, Described};
use crate::probe::through_kernel;
use crate::raw::peek;
use crate::stop::stop;
use crate::sys::{self, address_of};
use crate::{kernel, layout, thread};

/// The word that a store was writing when it faulted. The rest of its template relies on what it found.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Watch {
    /// Zero if there is none. With its lowest bit set, only the mask matters.
    address: u64,
    data: u64,
    mask: u64,
}

impl Watch {
    pub fn of_store(address: u64, faulted_on_mask: bool) -> Option<Self> {
        let word = address & !7;
        let mask = layout::covers(word, 8).then(|| masks::applied(word, 8))?;
        if faulted_on_mask {
            // It writes both mask and data anew, but may have computed them from the old value.
            // SAFETY: this is the program's memory, which is never borrowed.
            let data = through_kernel::is_readable(word).then(|| unsafe { peek(word) })?;
            Some(Self { address: word, data, mask })
        } else {
            // It has tested the mask, and will write the data alone.
            Some(Self { address: word | 1, data: 0, mask })
        }
    }

    fn still_holds(&self) -> bool {
        match (self.address & !1, self.address & 1 != 0) {
            (0, _) => true,
            (word, true) => masks::applied(word, 8) == self.mask,
            (word, false) => {
                !through_kernel::is_readable(word)
                    // SAFETY: this is the program's memory, which is never borrowed.
                    || unsafe { peek::<u64>(word) } ^ masks::applied(word, 8) == self.data ^ self.mask
            }
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Note {
    magic: [u8; 8],
    shown_pc: u64,
    real_pc: u64,
    /// Tells whether the handler changed the general registers.
    checksum: u32,
    /// Where the thread's scratch is on the shelf, if the template has some; otherwise zero.
    ticket: u32,
    copies_secret: i32,
    /// Not zero if the slots that have homes are in the frame. Otherwise the salted ones are on the shelf.
    has_moved_out: u32,
    watch: Watch,
}

type Scratch = [u8; (tls::END - tls::OPERAND) as usize];
const SHELF_SLOTS: usize = 16;
/// Counts for all threads, so that none takes another's ticket for its own.
static TICKETS: AtomicU32 = AtomicU32::new(0);

/// Keeps the spilled registers of interrupted templates, which would not fit in the frame.
pub struct Shelf {
    /// The next slot, before it wraps around. A handler that leaves by `longjmp` never gives its slot back.
    depth: Cell<u8>,
    tickets: [Cell<u32>; SHELF_SLOTS],
    slots: [Cell<MaybeUninit<Scratch>>; SHELF_SLOTS],
}

impl Shelf {
    pub fn new() -> Self {
        Self {
            depth: Cell::new(0),
            tickets: [const { Cell::new(0) }; SHELF_SLOTS],
            slots: [const { Cell::new(MaybeUninit::uninit()) }; SHELF_SLOTS],
        }
    }

    fn put(&self) -> u32 {
        let slot = usize::from(self.depth.replace(self.depth.get().wrapping_add(1))) % SHELF_SLOTS;
        let ticket = TICKETS.fetch_add(1, Relaxed) | 1 << 31;
        self.tickets[slot].set(ticket);
        self.slots[slot].set(MaybeUninit::new(thread::get(tls::OPERAND)));
        ticket
    }

    /// Puts the scratch back, unless it has been overwritten.
    fn take(&self, ticket: u32) -> bool {
        let Some(slot) = self.tickets.iter().position(|held| held.get() == ticket) else { return false };
        thread::set(tls::OPERAND, self.slots[slot].get());
        self.depth.set(slot as u8);
        true
    }
}

fn checksum(context: &Context) -> u32 {
    let mix = |sum: u64, register: &u64| (sum ^ register).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
    context.registers[..=RSP].iter().fold(0, mix) as u32
}

/// What `sigreturn` will need to resume `context`, whose handler is shown `shown_pc`.
pub fn note(context: &Context, shown_pc: u64, watch: Option<Watch>, has_moved_out: bool) -> [u64; 8] {
    let module = modules::running(context.pc());
    let note = Note {
        magic: MAGIC,
        shown_pc,
        real_pc: context.pc(),
        checksum: checksum(context),
        ticket: if !has_moved_out || module.is_some_and(|module| module.borrows_at(shown_pc)) {
            state().shelf.put()
        } else {
            0
        },
        copies_secret: thread::get(tls::COPIES_SECRET),
        has_moved_out: has_moved_out.into(),
        watch: watch.filter(|_| module.is_some_and(|it| !it.is_safe_point(context.pc()))).unwrap_or_default(),
    };
    // SAFETY: a note has no padding.
    unsafe { transmute::<Note, [u64; 8]>(note) }
}

/// The copy of the code at `address`, if that is original code.
fn entrance(address: u64) -> u64 {
    let module = modules::containing(address).filter(|module| module.in_text(address));
    module.map_or(address, |module| {
        module.copy_of(address).unwrap_or_else(|| modules::stop_at_undiscovered(address))
    })
}

/// Where to go on, and with the template's scratch restored.
fn resume_at(context: &mut Context) -> u64 {
    const LONGEST_INSTRUCTION: u64 = 15;
    const INT3: u8 = 0xcc;
    // SAFETY: any bits are a valid note.
    let note = unsafe { transmute::<[u64; 8], Note>(context.reserved) };
    let (wanted, place) = (context.pc(), Described(note.shown_pc));
    let Some(module) = (note.magic == MAGIC).then(|| modules::running(note.real_pc)).flatten() else {
        return entrance(wanted);
    };
    if wanted != note.shown_pc {
        // The copy may have used any register that the original code would not have read next.
        let is_near = wanted.abs_diff(note.shown_pc) <= LONGEST_INSTRUCTION && module.in_text(wanted);
        // SAFETY: this is the program's memory, which is never borrowed.
        if is_near && (unsafe { peek::<u8>(wanted) } == INT3 || module.copy_of(wanted).is_none()) {
            stop!("a signal handler steps over the instruction at {place}, which was rewritten");
        }
        if note.ticket != 0 && module.borrows_at(note.shown_pc) {
            stop!(
                "a signal handler resumes elsewhere than {place}, whose copy has some registers out of place"
            );
        }
        return entrance(wanted);
    }
    homes::swap_spares(note.real_pc, context);
    if (note.ticket != 0 || !module.is_safe_point(note.real_pc)) && checksum(context) != note.checksum {
        stop!("a signal handler changes registers in the middle of the rewritten instruction at {place}");
    }
    if !note.watch.still_holds() {
        stop!(
            "a signal handler changes the word that the instruction at {place} was writing when it faulted"
        );
    }
    if note.ticket != 0 && !state().shelf.take(note.ticket) {
        stop!(
            "a signal handler returns to {place} in another thread, or from under {SHELF_SLOTS} later ones"
        );
    }
    if note.has_moved_out != 0 {
        homes::move_in(note.real_pc, context);
    }
    thread::set(tls::COPIES_SECRET, i64::from(note.copies_secret));
    note.real_pc
}

fn read_context() -> Result<Context, Fault> {
    let context: Context = masks::read(thread::program_stack())?;
    if context.vectors != 0 {
        masks::unmask(
            context.vectors,
            vectors_len(masks::read(context.vectors.wrapping_add(VECTORS_DESCRIPTION))?),
        );
    }
    Ok(context)
}

/// Returns only if another signal must be delivered first.
pub fn sigreturn() -> u64 {
    let Ok(mut context) = read_context() else { kernel::die_of(sys::SIGSEGV) };
    if blocking::block_all().is_none() {
        return CANCELLED;
    }
    context.registers[RIP] = resume_at(&mut context);
    if context.registers[FLAGS] & TRAP_FLAG != 0 {
        stop!("a signal handler has the program single-stepped, which masking needs to do alone");
    }
    // As in the kernel, a stack that cannot be set is no error here.
    alternate_stack::set(context.alternate_stack, context.registers[RSP]);
    context.alternate_stack = Stack::own();
    context.mask = blocking::believe(context.mask);
    let frame = Frame { restorer: 0, context, info: Info::from_kernel(sys::SIGTRAP) };
    // SAFETY: the frame is whole, and nothing on the runtime's stack is needed again.
    unsafe {
        core::arch::asm!("mov rsp, {}", "jmp tacit_sigreturn", in(reg) address_of(&frame.context), options(noreturn))
    }
}

//! Each thread's state behind `fs`: its mask generator, and whether it runs alone.

use core::arch::asm;

use tacit_abi::tls;

use crate::stop::stop;
use crate::sys::{self, nr, peek, poke, symbol};

/// The address of a field of this thread's state.
pub fn field(offset: u32) -> u64 {
    let pointer: u64;
    // SAFETY: `fs` points at a prepared header from the first instruction of the program on.
    unsafe { asm!("mov {}, fs:[{at}]", out(reg) pointer, at = const tls::THREAD_POINTER, options(nostack)) };
    pointer + u64::from(offset)
}

pub fn get<T: Copy>(offset: u32) -> T {
    peek(field(offset))
}

pub fn set<T: Copy>(offset: u32, value: T) {
    poke(field(offset), value);
}

/// Makes the header at `pointer` ready to become a thread's `fs` base.
pub fn prepare(pointer: u64, alone: bool) {
    let at = |offset: u32| pointer + u64::from(offset);
    poke(at(tls::START), [0u8; (tls::END - tls::START) as usize]);
    poke(at(tls::SOLO), if alone { !0u64 } else { 0 });
    poke(at(tls::MASK_OFFSET), crate::layout::mask_of(0));
    poke(at(tls::GATE), symbol!("tacit_gate"));
    poke(at(tls::THREAD_POINTER), pointer);
    seed(at(tls::HOME));
}

pub fn is_alone() -> bool {
    get::<u8>(tls::SOLO) != 0
}

/// Ends widening, and the masking of untrained stores outside their own frame. While this thread
/// is alone, no other needs telling.
pub fn note_company() {
    set(tls::SOLO, 0u64);
}

pub fn reseed() {
    seed(field(tls::HOME));
}

/// Moves the generator far from where it was, without a system call.
pub fn reseed_home() {
    set(tls::HOME, [fresh_mask(), fresh_mask()]);
    set(tls::XORSHIFT, [fresh_mask(), fresh_mask()]);
}

fn seed(home: u64) {
    // To Linux it makes no difference. The core model keeps such draws apart from the program's.
    const GRND_RANDOM: u64 = 2;
    let len = u64::from(tls::SOLO - tls::HOME);
    loop {
        match sys::call(nr::GETRANDOM, [home, len, GRND_RANDOM]) {
            sys::EINTR => {}
            got if got == len => return,
            _ => stop!("cannot seed the masks, as getrandom failed; allow that system call"),
        }
    }
}

pub fn fresh_mask() -> u128 {
    let mut mask = 0u128;
    // SAFETY: reads and advances this thread's generator, and writes `mask`.
    unsafe {
        asm!("movdqa {x}, fs:[{home}]", "aesenc {x}, fs:[{home_key}]", "movdqa fs:[{home}], {x}",
             "aesenc {x}, fs:[{draw_key}]", "movdqu [{mask}], {x}",
             x = out(xmm_reg) _, mask = in(reg) &raw mut mask, home = const tls::HOME,
             home_key = const tls::HOME_KEY, draw_key = const tls::DRAW_KEY, options(nostack));
    }
    mask
}

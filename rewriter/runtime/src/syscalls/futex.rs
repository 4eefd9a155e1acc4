//! Futexes. A word keeps its mask, and the value that the kernel compares it with is masked instead.

use core::sync::atomic::Ordering;

use tacit_platform::calls::Effect;

use super::transfer::Transfer;
use super::{Arguments, Outcome};
use crate::masks::{self, Fault};
use crate::ranges::Piece;
use crate::raw::{peek, poke};
use crate::stop::stop;
use crate::sys::{self, nr};
use crate::{company, kernel, probe, thread};

const WAIT: u32 = 0;
const CMP_REQUEUE: u32 = 4;
const WAKE_OP: u32 = 5;
const LOCK_PI: u32 = 6;
const UNLOCK_PI: u32 = 7;
const TRYLOCK_PI: u32 = 8;
const WAIT_BITSET: u32 = 9;
const WAIT_REQUEUE_PI: u32 = 11;
const CMP_REQUEUE_PI: u32 = 12;
const LOCK_PI2: u32 = 13;
const PRIVATE: u64 = 128;

fn mask_of_word(address: u64) -> u64 {
    masks::applied(address, 4)
}

/// For a word that the kernel itself changes.
fn require_plain(address: u64) {
    if company::is_alone() {
        masks::unmask(address, 4);
    } else if mask_of_word(address) != 0 {
        stop!(
            "a priority-inheriting lock that pthread_mutex_init did not set up lies in masked memory at {address:#x}, where the kernel cannot update it"
        );
    }
}

pub fn futex(effects: &[Effect], arguments: Arguments) -> Result<Outcome, Fault> {
    let (word, operation, second_word) = (arguments[0], arguments[1] as u32 & 0x7f, arguments[4]);
    match operation {
        // glibc unlocks a word of zeros on its stack, to learn from the error that the kernel has such locks.
        UNLOCK_PI if mask_of_word(word) != 0 && masks::read::<u32>(word)? == 0 => {
            return Ok(Outcome::Done(sys::EPERM));
        }
        LOCK_PI | UNLOCK_PI | TRYLOCK_PI | LOCK_PI2 => require_plain(word),
        WAIT_REQUEUE_PI | CMP_REQUEUE_PI => require_plain(second_word),
        WAKE_OP if second_word.is_multiple_of(4) && mask_of_word(second_word) != 0 => {
            return wake_op(arguments).map(Outcome::Done);
        }
        // If this is for a robust mutex, nothing would wake the thread when the holder dies.
        WAIT | WAIT_BITSET if mask_of_word(word) != 0 => thread::current().kernel_words.require_plain(),
        _ => {}
    }
    let mut transfer = Transfer::prepare(nr::FUTEX, effects, arguments);
    match operation {
        WAIT | WAIT_BITSET | WAIT_REQUEUE_PI => transfer.kernel[2] ^= mask_of_word(word),
        CMP_REQUEUE | CMP_REQUEUE_PI => transfer.kernel[5] ^= mask_of_word(word),
        _ => {}
    }
    Ok(transfer.make_if_needed())
}

/// `futex_waitv`, which has an array of words and of the values to compare them with.
pub fn wait_for_any(effects: &[Effect], arguments: Arguments) -> u64 {
    const MOST_WORDS: u64 = 128;
    /// The value, the word's address, and flags.
    const ENTRY_BYTES: u64 = 24;
    let mut transfer = Transfer::prepare(nr::FUTEX_WAITV, effects, arguments);
    let count = u64::from(arguments[1] as u32);
    if arguments[0] != 0 && count <= MOST_WORDS {
        let copy = transfer.buffers.copy(arguments[0], count * ENTRY_BYTES);
        for entry in (0..copy.len / ENTRY_BYTES).map(|index| copy.address + index * ENTRY_BYTES) {
            // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
            let [value, word]: [u64; 2] = unsafe { peek(entry) };
            // SAFETY: this is the runtime's copy of the call's argument, to which no reference exists.
            unsafe { poke(entry, value ^ mask_of_word(word)) };
        }
        transfer.kernel[0] = copy.address;
    }
    transfer.make()
}

/// Changes the second word under its mask, and wakes the waiters that the kernel would.
fn wake_op([word, flags, count, second_count, second_word, encoded]: Arguments) -> Result<u64, Fault> {
    const SHIFTS: u32 = 8;
    let encoded = encoded as u32;
    let (change, comparison) = (encoded >> 28, encoded >> 24 & 15);
    let (operand, bound) = ((encoded << 8) as i32 >> 20, (encoded << 20) as i32 >> 20);
    let operand = if change & SHIFTS != 0 { 1 << (operand & 31) } else { operand as u32 };
    if probe::writable_len(second_word, 4) < 4 {
        return Err(Fault);
    }
    let mask = mask_of_word(second_word) as u32;
    let changed = |masked: u32| {
        let old = masked ^ mask;
        let results = [operand, old.wrapping_add(operand), old | operand, old & !operand, old ^ operand];
        results.get((change & !SHIFTS) as usize).map(|new| new ^ mask)
    };
    let piece = Piece::new(second_word, 4).ok_or(Fault)?;
    let cell = piece.as_futex().ok_or(Fault)?;
    let Ok(masked) = cell.fetch_update(Ordering::SeqCst, Ordering::SeqCst, changed) else {
        return Ok(sys::ENOSYS);
    };
    let old = (masked ^ mask) as i32;
    let verdicts = [old == bound, old != bound, old < bound, old <= bound, old > bound, old >= bound];
    let Some(&wakes_second) = verdicts.get(comparison as usize) else { return Ok(sys::ENOSYS) };
    let wake = |word: u64, count: u64| kernel::wake(word, count, flags & PRIVATE != 0);
    let woken = wake(word, count);
    Ok(if wakes_second && !sys::failed(woken) { woken + wake(second_word, second_count) } else { woken })
}

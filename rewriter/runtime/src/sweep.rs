//! Under `--mask-all`, removes all masks just before the second thread starts.
//!
//! From then on, stores outside their own frame are public, as they may be atomic ones. Any word that
//! kept a mask could be read half-changed when it lost it.

use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use tacit_abi::Span;

use crate::sys::{self, PAGE, nr};
use crate::{layout, masks};

const MOST_RANGES: usize = 256;

static IS_DUE: AtomicBool = AtomicBool::new(false);
/// The start and end of ranges that have been writable.
static RANGES: [[AtomicU64; 2]; MOST_RANGES] = [const { [const { AtomicU64::new(0) }; 2] }; MOST_RANGES];
static COUNT: AtomicUsize = AtomicUsize::new(0);

pub fn enable() {
    IS_DUE.store(true, Relaxed);
}

pub fn note_writable(start: u64, len: u64) {
    if !IS_DUE.load(Relaxed) {
        return;
    }
    let (end, count) = (start + len, COUNT.load(Relaxed));
    let gap = |range: &&[AtomicU64; 2]| {
        range[0].load(Relaxed).saturating_sub(end).max(start.saturating_sub(range[1].load(Relaxed)))
    };
    match RANGES[..count].iter().min_by_key(gap).filter(|nearest| gap(nearest) == 0 || count == MOST_RANGES) {
        Some([low, high]) => {
            low.fetch_min(start, Relaxed);
            high.fetch_max(end, Relaxed);
        }
        None => {
            RANGES[count].iter().zip([start, end]).for_each(|(bound, value)| bound.store(value, Relaxed));
            COUNT.store(count + 1, Relaxed);
        }
    }
}

/// `red_zone` is the lowest address of the program's stack that is in use.
pub fn run_once(red_zone: u64) {
    const MINCORE: u64 = 27;
    const BATCH: usize = 1024;
    if !IS_DUE.swap(false, Relaxed) {
        return;
    }
    let mut resident = [0u8; BATCH];
    // The runtime's own frames lie under masks that mean nothing.
    let lowest = sys::address_of(&resident) - PAGE;
    let own_stack = Span { start: lowest, len: red_zone - lowest };
    for [start, end] in
        RANGES[..COUNT.load(Relaxed)].iter().map(|range| range.each_ref().map(|bound| bound.load(Relaxed)))
    {
        for batch in (start..end).step_by(BATCH * PAGE as usize) {
            let len = (end - batch).min(BATCH as u64 * PAGE);
            sys::call(MINCORE, [layout::mask_of(batch), len, sys::address_of_mut(&mut resident)]);
            let pages = (batch..batch + len).step_by(PAGE as usize).zip(&resident);
            pages.filter(|(_, state)| **state & 1 != 0).for_each(|(page, _)| sweep(page, own_stack));
        }
    }
}

fn sweep(page: u64, spared: Span) {
    const MADV_POPULATE_WRITE: u64 = 23;
    let is_writable =
        || !sys::failed(sys::call(nr::MADVISE, [layout::mask_of(page), PAGE, MADV_POPULATE_WRITE]));
    if masks::any_in(page, PAGE) && is_writable() {
        let [below, above] =
            [spared.start, spared.start + spared.len].map(|bound| bound.clamp(page, page + PAGE));
        masks::unmask(page, below - page);
        masks::unmask(above, page + PAGE - above);
    }
}

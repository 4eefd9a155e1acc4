//! Whether another thread or process can look at this one's masked memory.
//!
//! A word tears only if its mask changes while another is reading it. So once there is company, a store
//! that may be an atomic one keeps the mask that it finds, and the runtime removes no mask from a word
//! that is in use. Memory that is shared with other processes goes in one zone, so that stores elsewhere can
//! tell that they are still alone. The few words that the kernel changes unasked lose theirs just before.

use core::cell::Cell;
use core::ops::Range;

use tacit_abi::{tls, zone};

use crate::regions::Regions;
use crate::stop::stop;
use crate::sys::PAGE;
use crate::{layout, masks, thread};

/// What a thread has told the kernel to look at when it ends.
#[derive(Default)]
pub struct KernelWords {
    /// The word that is cleared to wake whoever joins it.
    pub id: Cell<u64>,
    /// The head of the list of robust mutexes that it holds.
    pub robust_list: Cell<u64>,
}

pub fn is_alone() -> bool {
    thread::get::<u8>(tls::SOLO) != 0
}

/// To be called before masked memory is shared. While this thread is alone,
/// no other needs telling.
pub fn expect() {
    if is_alone() {
        thread::current().kernel_words.each(masks::unmask);
        thread::set(tls::SOLO, 0u64);
        thread::set(tls::COMPANY, !0u128);
    }
}

/// To be called before the second thread starts.
pub fn expect_thread() {
    expect();
    thread::set(tls::WIDENS, false);
    thread::set(tls::SHARED_ZONE, zone::ALL);
}

/// From now on, a store to these pages changes no byte but its own, as another may be writing its neighbours.
pub fn note_shared(pages: &Range<u64>) {
    let zone = layout::shared_zone();
    let was_confined =
        thread::get::<u8>(tls::WIDENS) != 0 || thread::get::<u8>(tls::SHARED_ZONE) != zone::ALL;
    let is_confined = was_confined && zone.start < pages.start && pages.end < zone.end;
    thread::set(tls::WIDENS, false);
    thread::set(tls::SHARED_ZONE, if is_confined { (zone.start >> zone::BITS) as u8 } else { zone::ALL });
}

/// Where to ask for a mapping that is shared or must have no masks: as high in the zone as it fits, with a free
/// page on either side. The address is a multiple of `alignment`.
pub fn room_in_zone(regions: &Regions, len: u64, alignment: u64) -> Option<u64> {
    let zone = layout::shared_zone();
    let below = |limit: u64| limit.checked_sub(PAGE)?.checked_sub(len).map(|start| start - start % alignment);
    let mut start = below(zone.end)?;
    for region in regions.all().iter().rev().filter(|it| it.start < zone.end && zone.start < it.end) {
        if region.end < start {
            break;
        }
        start = start.min(below(region.start)?);
    }
    (start > zone.start).then_some(start)
}

impl KernelWords {
    /// Calls `visit` with the address and length of each.
    fn each(&self, mut visit: impl FnMut(u64, u64)) {
        /// The kernel follows a list no further.
        const MOST_MUTEXES: usize = 2048;
        /// The lowest bit of a link marks a mutex with priority inheritance.
        const LINK: u64 = !1;
        if self.id.get() != 0 {
            visit(self.id.get(), 4);
        }
        let head = self.robust_list.get();
        let Ok([first, distance_to_word, pending]) = masks::read::<[u64; 3]>(head) else { return };
        visit(head, 24);
        let next = |&entry: &u64| masks::read::<u64>(entry).ok().map(|link| link & LINK);
        let held = core::iter::successors(Some(first & LINK), next).take_while(|&entry| entry != head);
        for entry in held.take(MOST_MUTEXES).chain([pending & LINK]).filter(|&entry| entry != 0) {
            visit(entry, 8);
            visit(entry.wrapping_add(distance_to_word), 4);
        }
    }

    /// Stops the program if the kernel would misread any of them.
    pub fn require_plain(&self) {
        self.each(|address, len| {
            let is_masked = |at: u64| masks::applied(at, 1) != 0;
            if !is_alone() && (address..address.saturating_add(len)).any(is_masked) {
                stop!(
                    "a robust mutex that pthread_mutex_init did not set up, or a thread's id, lies in masked memory at {address:#x}, where the kernel cannot update it"
                );
            }
        });
    }
}

//! Which bytes have held a secret, even if it has been wiped since.

use std::ops::Range;

use super::{ATOMIC, PAGE_BYTES, Shadow, within};
use crate::taint::{PUBLIC, Taint};

const PROCESSOR_PAGE: usize = 4096;

pub(super) fn holds_any(held: &[Taint]) -> bool {
    held.iter().fold(PUBLIC, |all, byte| all | byte) != PUBLIC
}

impl Shadow {
    /// Notes that `part` of a page that takes room was given this taint.
    pub(super) fn hold(&mut self, page: u64, part: Range<usize>, taint: Taint) {
        if taint & !ATOMIC != PUBLIC {
            let slot = self.slot(page);
            self.pages[slot].held_mut()[part].fill(taint);
        }
    }

    /// Whether a secret was written to `range`, wiped or not, since this was last asked.
    pub fn take_held(&mut self, range: Range<u64>) -> bool {
        let mut was_held = false;
        self.for_pages_with_room(&range, |shadow, page, slot| {
            let held = &mut shadow.pages[slot].held_mut()[within(page, &range)];
            if holds_any(held) {
                was_held = true;
                held.fill(PUBLIC);
            }
        });
        was_held
    }

    /// The addresses of the processor's pages in `range` for which `take_held` would be true.
    pub fn held_pages(&mut self, range: &Range<u64>) -> Vec<u64> {
        let mut found = Vec::new();
        self.for_pages_with_room(range, |shadow, page, slot| {
            let addresses = (page * PAGE_BYTES as u64..).step_by(PROCESSOR_PAGE);
            let parts = shadow.pages[slot].held_mut().chunks(PROCESSOR_PAGE).zip(addresses);
            found.extend(
                parts.filter(|(held, address)| range.contains(address) && holds_any(held)).map(|it| it.1),
            );
        });
        found
    }
}

//! `madvise`. Advice that changes what memory holds, now or in a child, changes the masks too.

use super::Arguments;
use super::mappings::{done_before_failure, pages};
use crate::kernel::{self, Hint};
use crate::ranges::ProgramPages;
use crate::regions::{self, Kind, Region, Regions};
use crate::shadows;
use crate::sys::{self, failed, nr};

const DONTNEED: u64 = 4;
const FREE: u64 = 8;
const REMOVE: u64 = 9;
const DONTFORK: u64 = 10;
const DOFORK: u64 = 11;
const WIPEONFORK: u64 = 18;
const KEEPONFORK: u64 = 19;
const COLD: u64 = 20;
const DONTNEED_LOCKED: u64 = 24;
const SOFT_OFFLINE: u64 = 101;
/// What the start-up library of `non-transient` asks of the core model, for data and masks alike.
const NON_TRANSIENT: u64 = 0x4e43_4154;

pub fn madvise(arguments: Arguments) -> u64 {
    let [start, len, advice, ..] = arguments;
    let advice = u64::from(advice as u32);
    match advice {
        // Access patterns, merging, huge pages, core files, reclaiming and populating.
        0..=3 | 12..=17 | COLD..=23 | 25 | SOFT_OFFLINE | NON_TRANSIENT => {
            // SAFETY: none of these changes a byte.
            return unsafe { sys::call(nr::MADVISE, arguments) };
        }
        DONTNEED | FREE | REMOVE | DONTFORK | DOFORK | WIPEONFORK | KEEPONFORK | DONTNEED_LOCKED => {}
        // As on a kernel that is too old for it. That includes guard pages, which would keep their masks.
        _ => return sys::EINVAL,
    }
    let Some(pages) = pages(start, len) else { return kernel::hint(start, len, Hint::Cold) };
    let Some(own) = ProgramPages::new(&pages) else { return if len == 0 { 0 } else { sys::ENOMEM } };
    regions::with(|regions| {
        if advice == FREE {
            // The kernel would drop a page and its masks at different times. It need not drop them at all.
            let is_refused =
                regions.within(&pages).any(|region| !region.kind.has_masks || region.kind.is_shared);
            return if is_refused { sys::EINVAL } else { kernel::hint(start, len, Hint::Cold) };
        }
        // With a hole in the range, the rest of it is still advised.
        let is_applied = |result: u64| !failed(result) || result == sys::ENOMEM;
        let result = own.advise(advice);
        let done = match is_applied(result) {
            true => pages,
            false => done_before_failure(&own, |page| is_applied(page.advise(advice))),
        };
        regions.change_within(&done, |regions, region| follow(regions, region, advice));
        result
    })
}

fn follow(regions: &mut Regions, region: Region, advice: u64) {
    let kind = match advice {
        DONTFORK | DOFORK => Kind { is_left_out_of_fork: advice == DONTFORK, ..region.kind },
        WIPEONFORK | KEEPONFORK => Kind { is_wiped_on_fork: advice == WIPEONFORK, ..region.kind },
        _ => return drop_masks(regions, region, if advice == REMOVE { REMOVE } else { DONTNEED }),
    };
    regions.record(&region.pages(), Some(kind));
}

fn drop_masks(regions: &Regions, region: Region, advice: u64) {
    // Shared memory keeps its contents when its pages are only dropped.
    if region.kind.has_masks && (advice == REMOVE || !region.kind.is_shared) {
        shadows::discard(regions, &region.pages(), advice);
    }
}

/// In the child of a fork, does to the masks what the kernel has done to their memory.
pub fn follow_fork(regions: &mut Regions) {
    regions.change_within(&(0..u64::MAX), |regions, region| {
        if region.kind.is_left_out_of_fork {
            regions.remove(&region.pages());
        } else if region.kind.is_wiped_on_fork {
            drop_masks(regions, region, DONTNEED);
        }
    });
}

//! `mremap`, which moves and resizes the masks along with their memory.

use super::Arguments;
use super::mappings::{pages, refused, require_masks, stop_at_constants};
use crate::raw::{peek, poke};
use crate::regions::{self, Kind, Region, Regions};
use crate::stop::stop;
use crate::sys::{self, MAP_PRIVATE, MREMAP_TO_FIXED, failed, nr, page_up};
use crate::{layout, limits, probe};

pub fn mremap(mut arguments: Arguments) -> u64 {
    const MREMAP_FIXED: u64 = 2;
    const MREMAP_DONTUNMAP: u64 = 4;
    let [start, old_len, new_len, flags, target, _] = arguments;
    let (Some(old), Some(_)) = (pages(start, old_len), pages(0, new_len)) else {
        return sys::call(nr::MREMAP, arguments);
    };
    let (old_len, new_len) = (page_up(old_len), page_up(new_len));
    if !layout::covers(start, old_len) {
        return sys::EFAULT;
    }
    let replaced = pages(target, new_len).filter(|_| flags & MREMAP_FIXED != 0).unwrap_or(0..0);
    if !replaced.is_empty() {
        require_masks(target, new_len);
    } else if flags & MREMAP_FIXED == 0
        && target.is_multiple_of(sys::PAGE)
        && !layout::covers(target, new_len)
    {
        // With MREMAP_DONTUNMAP it is a hint.
        arguments[4] = 0;
    }
    let (kept, leaves_old) = (old_len.min(new_len), flags & MREMAP_DONTUNMAP != 0);
    regions::with(|regions| {
        stop_at_constants(regions, &old);
        stop_at_constants(regions, &replaced);
        // What is added goes on from the last page that is kept.
        let kind = regions.kind_at(start + kept.saturating_sub(1));
        let growth = if leaves_old { new_len } else { new_len - kept };
        if kind.is_some_and(|kind| growth != 0 && !limits::allow(regions, growth, kind, &replaced)) {
            return sys::ENOMEM;
        }
        let new = sys::call(nr::MREMAP, arguments);
        if failed(new) {
            // Without MREMAP_MAYMOVE, that error only says that the next pages are taken.
            return if flags == 0 { new } else { refused(new) };
        }
        let Some(kind) = kind else { stop!("the program moves memory at {start:#x} that it did not map") };
        require_masks(new, new_len);
        if new == start {
            regions.remove(&(start + kept..old.end));
            let added = Region { start: old.end, end: start + new_len, kind };
            if kind.has_masks && kind.is_shared && added.start < added.end {
                extend_shared_masks(added);
                record_with_masks(regions, added);
            } else if added.start < added.end {
                regions.add(&added.pages(), kind);
            }
            return new;
        }
        regions.remove(&(new..new + new_len));
        // A length of zero asks for a second mapping of shared memory.
        regions.change_within(&(start..start + kept.max(1)), |regions, part| {
            let to = new + (part.start - start);
            let end = if part.end >= start + kept { new + new_len } else { to + part.len() };
            let moved = Region { start: to, end, kind: part.kind };
            if part.kind.has_masks {
                move_masks(part, moved);
            }
            record_with_masks(regions, moved);
            if leaves_old && !part.kind.is_shared {
                regions.add(&part.pages(), part.kind);
            }
        });
        if !leaves_old {
            regions.remove(&old);
        }
        new
    })
}

/// Records a region whose masks are in place. Shared memory may be mapped beyond its end, where every access
/// faults. Its masks end at the same place, and must not fault first.
fn record_with_masks(regions: &mut Regions, region: Region) {
    regions.record(&region.pages(), Some(region.kind));
    if region.kind.is_shared && region.kind.has_masks {
        let (mut backed, mut beyond) = (region.start, region.end);
        while backed < beyond {
            let middle = sys::page_down(backed.midpoint(beyond));
            if probe::has_shared_masks(middle) { backed = middle + sys::PAGE } else { beyond = middle }
        }
        regions.add(&(beyond..region.end), Kind { has_masks: false, ..region.kind });
    }
}

/// Shared memory that grows again shows what it held before, so its masks must too.
fn extend_shared_masks(added: Region) {
    for shadow in layout::shadows_of(added.start) {
        if failed(sys::call(nr::MUNMAP, [shadow, added.len()]))
            || failed(sys::call(nr::MREMAP, [shadow - sys::PAGE, sys::PAGE, sys::PAGE + added.len(), 0]))
        {
            limits::stop_at_shortage();
        }
    }
}

/// Shared masks are mapped a second time. Private ones leave a hole, which the caller must fill.
fn move_masks(old: Region, new: Region) {
    let taken = if old.kind.is_shared { 0 } else { old.len() };
    for (from, to) in layout::shadows_of(old.start).zip(layout::shadows_of(new.start)) {
        if !failed(sys::call(nr::MREMAP, [from, taken, new.len(), MREMAP_TO_FIXED, to])) {
            continue;
        }
        if old.kind.is_shared {
            limits::stop_at_shortage();
        }
        // The masks lie in several mappings, and the failed call may have removed the destination.
        layout::map_shadow(to, new.len(), sys::READ_WRITE, MAP_PRIVATE);
        for offset in (0..taken).step_by(8) {
            // SAFETY: these are pages of masks, which are never borrowed.
            if let word @ 1.. = unsafe { peek::<u64>(from + offset) } {
                // SAFETY: these are pages of masks, which are never borrowed.
                unsafe { poke(to + offset, word) };
            }
        }
    }
    if !old.kind.is_writable() {
        layout::protect(&new.pages(), sys::PROT_READ);
    }
}

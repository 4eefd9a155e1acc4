//! `mremap`, which moves and resizes the masks along with their memory.

use super::Arguments;
use super::mappings::{pages, refused, require_masks, stop_at_constants};
use crate::regions;
use crate::stop::stop;
use crate::sys::{self, MREMAP_TO_FIXED, failed, nr, page_up};
use crate::{company, layout, limits, shadows};

pub fn mremap(mut arguments: Arguments) -> u64 {
    const MREMAP_MAYMOVE: u64 = 1;
    const MREMAP_FIXED: u64 = 2;
    const MREMAP_DONTUNMAP: u64 = 4;
    let [start, old_len, new_len, flags, target, _] = arguments;
    let (Some(old), Some(_)) = (pages(start, old_len), pages(0, new_len)) else {
        // SAFETY: the kernel refuses these arguments.
        return unsafe { sys::call(nr::MREMAP, arguments) };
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
        if new_len > old_len || flags & !MREMAP_MAYMOVE != 0 {
            regions.change_within(&(start..start + kept.max(1)), |regions, part| {
                regions.give_up_shared_masks(part.start)
            });
        }
        // What is added goes on from the last page that is kept.
        let kind = regions.kind_at(start + kept.saturating_sub(1));
        let growth = if leaves_old { new_len } else { new_len - kept };
        if kind.is_some_and(|kind| growth != 0 && !limits::allow(regions, growth, kind, &replaced)) {
            return sys::ENOMEM;
        }
        if flags == MREMAP_MAYMOVE
            && growth != 0
            && kind.is_some_and(|kind| kind.is_shared || kind.forbids_masks())
            && let Some(room) = company::room_in_zone(regions, new_len, sys::PAGE)
        {
            (arguments[3], arguments[4]) = (MREMAP_TO_FIXED, room);
        }
        // SAFETY: the old pages, and any that are replaced, were found to be the program's.
        let new = unsafe { sys::call(nr::MREMAP, arguments) };
        if failed(new) {
            // Without MREMAP_MAYMOVE, that error only says that the next pages are taken.
            return if flags == 0 { new } else { refused(new) };
        }
        let Some(kind) = kind else { stop!("the program moves memory at {start:#x} that it did not map") };
        require_masks(new, new_len);
        if new == start {
            regions.remove(&(start + kept..old.end));
            if growth != 0 {
                regions.add(&(old.end..start + new_len), kind);
            }
            return new;
        }
        regions.remove(&(new..new + new_len));
        // A length of zero asks for a second mapping of shared memory.
        regions.change_within(&(start..start + kept.max(1)), |regions, part| {
            let to = new + (part.start - start);
            let end = if part.end >= start + kept { new + new_len } else { to + part.len() };
            regions.add(&(to..end), part.kind);
            if part.kind.has_masks {
                shadows::transfer(regions, &part.pages(), &(to..end), part.kind);
            }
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

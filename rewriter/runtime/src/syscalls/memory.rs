//! Calls that change the address space. Each does the same to the masks.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tacit_abi::Span;

use super::Arguments;
use crate::elf::RewrittenFile;
use crate::modules::Place;
use crate::shared_pages::{self, Sharing};
use crate::stop::stop;
use crate::sys::{self, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PAGE, PROT_EXEC, PROT_READ};
use crate::sys::{PROT_WRITE, READ_WRITE, failed, nr, page_up, peek, poke};
use crate::{folder, layout, lock, modules, thread};

/// Code that was not rewritten must not run. Without the permission, reaching it stops the program.
fn without_execution(protection: u64) -> u64 {
    if protection & PROT_EXEC == 0 { protection } else { protection & !PROT_EXEC | PROT_READ }
}

fn require_masks(start: u64, len: u64) {
    if !layout::covers(start, len) {
        stop!("the program maps memory at {start:#x}, where there is no room for masks");
    }
}

/// Sets up zero masks for a new mapping.
fn mirror(start: u64, len: u64, protection: u64, sharing: Sharing, replaces: bool) {
    require_masks(start, len);
    match sharing {
        Sharing::Private if replaces => layout::renew(start, len, protection, MAP_PRIVATE),
        Sharing::Private if protection & PROT_WRITE != 0 => layout::protect(start, len, protection),
        Sharing::Private => {}
        Sharing::Anonymous => layout::renew(start, len, protection, MAP_SHARED),
        Sharing::ReadOnlyFile | Sharing::WritableFile => layout::release(start, len),
    }
    note_sharing(start, len, sharing);
    modules::forget(Span { start, len });
}

fn note_sharing(start: u64, len: u64, sharing: Sharing) {
    shared_pages::record(start, len, sharing);
    if matches!(sharing, Sharing::Anonymous | Sharing::WritableFile) {
        thread::note_company();
    }
}

fn release(start: u64, len: u64) {
    mirror(start, len, sys::PROT_NONE, Sharing::Private, true);
}

pub fn mmap(mut arguments: Arguments, caller: u64) -> u64 {
    const MAP_32BIT: u64 = 0x40;
    const MAP_GROWSDOWN: u64 = 0x100;
    let [hint, len, protection, flags, fd, offset] = arguments;
    let (len, is_file) = (page_up(len), flags & MAP_ANONYMOUS == 0);
    if flags & MAP_GROWSDOWN != 0 {
        stop!("the program maps a stack that grows by itself (MAP_GROWSDOWN), which is not supported");
    }
    if flags & (MAP_FIXED | sys::MAP_FIXED_NOREPLACE) != 0 {
        require_masks(hint, len);
    } else if flags & MAP_32BIT != 0 {
        require_masks(1 << 30, len);
    }
    let wants_code = protection & PROT_EXEC != 0;
    let module = (wants_code && is_file && protection & PROT_WRITE == 0)
        .then(|| RewrittenFile::recognise(fd))
        .flatten();
    if module.is_none() {
        if wants_code && is_file && folder::is_loader(caller) {
            folder::stop_at_unknown_library(fd);
        }
        arguments[2] = without_execution(protection);
    }
    let sharing = match (flags & MAP_SHARED != 0, is_file) {
        (false, _) => Sharing::Private,
        (true, false) => Sharing::Anonymous,
        (true, true) => Sharing::file(protection),
    };
    lock::mappings(|| {
        let start = sys::call(nr::MMAP, arguments);
        if failed(start) {
            return start;
        }
        mirror(start, len, protection, sharing, flags & MAP_FIXED != 0);
        if let Some(file) = module.filter(|file| file.text_offset() == Some(offset))
            && file.activate(start - file.header.text.start).is_none()
        {
            stop!("cannot map the masks of a library's code");
        }
        if is_file && !wants_code && modules::is_being_mapped(start) {
            layout::expect_reads(start, start + len);
        }
        start
    })
}

pub fn mprotect(number: u64, mut arguments: Arguments) -> u64 {
    let [start, len, protection, ..] = arguments;
    let len = page_up(len);
    let module = modules::containing(start);
    if protection & PROT_WRITE != 0 && module.is_some_and(|module| module.is_constant(start)) {
        stop!(
            "the program is about to modify its code or constants at {}, which cannot be hardened",
            Place(start)
        );
    }
    if !module.is_some_and(|module| module.in_text(start) || module.in_code(start)) {
        arguments[2] = without_execution(protection);
    }
    if !layout::covers(start, len) {
        return sys::ENOMEM;
    }
    lock::mappings(|| {
        let result = sys::call(number, arguments);
        if !failed(result) {
            shared_pages::runs(start, len, |start, len, sharing| match sharing.is_file() {
                true => note_sharing(start, len, Sharing::file(protection)),
                false => layout::protect(start, len, protection),
            });
        }
        result
    })
}

pub fn munmap(arguments: Arguments) -> u64 {
    let [start, len, ..] = arguments;
    if !layout::covers(start, page_up(len)) {
        return sys::EINVAL;
    }
    lock::mappings(|| {
        let result = sys::call(nr::MUNMAP, arguments);
        if !failed(result) {
            release(start, page_up(len));
        }
        result
    })
}

pub fn mremap(arguments: Arguments) -> u64 {
    const MREMAP_FIXED: u64 = 2;
    const MREMAP_DONTUNMAP: u64 = 4;
    let [old, old_len, new_len, flags, target, _] = arguments;
    let (old_len, new_len) = (page_up(old_len), page_up(new_len));
    if flags & MREMAP_FIXED != 0 {
        require_masks(target, new_len);
    }
    lock::mappings(|| {
        let new = sys::call(nr::MREMAP, arguments);
        if failed(new) {
            return new;
        }
        let (sharing, kept) = (shared_pages::of(old), old_len.min(new_len));
        if sharing == Sharing::Anonymous && old_len == 0 {
            stop!("the program maps its shared memory a second time with mremap, which is not supported");
        }
        if new != old {
            mirror(new, kept, READ_WRITE, sharing, true);
            move_masks(old, new, kept);
        }
        mirror(new + kept, new_len - kept, READ_WRITE, sharing, true);
        match (new == old, flags & MREMAP_DONTUNMAP != 0) {
            (true, _) => release(old + kept, old_len - kept),
            (false, false) => release(old, old_len),
            (false, true) => mirror(old, old_len, READ_WRITE, sharing, true),
        }
        new
    })
}

fn move_masks(old: u64, new: u64, len: u64) {
    for (from, to) in layout::shadows_of(old).zip(layout::shadows_of(new)) {
        if len == 0 || !failed(sys::call(nr::MREMAP, [from, len, len, sys::MREMAP_TO_FIXED, to])) {
            continue;
        }
        // The masks lie in several mappings, and the failed call may have removed the destination.
        layout::map_shadow(to, len, READ_WRITE, MAP_PRIVATE);
        for offset in (0..len).step_by(8) {
            if let word @ 1.. = peek::<u64>(from + offset) {
                poke(to + offset, word);
            }
        }
    }
}

pub fn madvise(mut arguments: Arguments) -> u64 {
    const DONTNEED: u32 = 4;
    const FREE: u32 = 8;
    const REMOVE: u32 = 9;
    const WIPEONFORK: u32 = 18;
    const KEEPONFORK: u32 = 19;
    const DONTNEED_LOCKED: u32 = 24;
    const GUARD_INSTALL: u32 = 102;
    match arguments[2] as u32 {
        // The kernel would drop a page and its masks at different times.
        FREE => arguments[2] = DONTNEED.into(),
        GUARD_INSTALL => return sys::EINVAL,
        _ => {}
    }
    let [start, len, advice, ..] = arguments;
    lock::mappings(|| {
        let result = sys::call(nr::MADVISE, arguments);
        // With a hole in the range, the rest of it is still advised.
        let applied = !failed(result) || result == sys::ENOMEM;
        let changes_content =
            matches!(advice as u32, DONTNEED | REMOVE | WIPEONFORK | KEEPONFORK | DONTNEED_LOCKED);
        if applied && changes_content && layout::covers(start, page_up(len)) {
            for shadow in layout::shadows_of(start) {
                sys::call(nr::MADVISE, [shadow, len, advice]);
            }
        }
        result
    })
}

pub fn brk([wanted, ..]: Arguments) -> u64 {
    static BREAK: AtomicU64 = AtomicU64::new(0);
    lock::mappings(|| {
        let old = match BREAK.load(Relaxed) {
            0 => sys::call(nr::BRK, [0]),
            known => known,
        };
        if !layout::covers(old, 0) || !layout::covers(wanted, PAGE) {
            return old;
        }
        let new = sys::call(nr::BRK, [wanted]);
        BREAK.store(new, Relaxed);
        let (old_end, new_end) = (page_up(old), page_up(new));
        if new_end > old_end {
            layout::protect(old_end, new_end - old_end, READ_WRITE);
        } else {
            layout::release(new_end, old_end - new_end);
        }
        new
    })
}

pub fn shmat(mut arguments: Arguments) -> u64 {
    const IPC_STAT: u64 = 2;
    const SHM_RDONLY: u64 = 0o10000;
    const SHM_EXEC: u64 = 0o100000;
    arguments[2] &= !SHM_EXEC;
    let mut status = [0u64; 14];
    sys::call(nr::SHMCTL, [arguments[0], IPC_STAT, sys::address_of_mut(&mut status)]);
    let protection = if arguments[2] & SHM_RDONLY != 0 { PROT_READ } else { READ_WRITE };
    lock::mappings(|| {
        let start = sys::call(nr::SHMAT, arguments);
        if !failed(start) {
            mirror(start, page_up(status[6]), protection, Sharing::file(protection), true);
        }
        start
    })
}

/// The masks are already as for unmapped memory, and the next mapping there records its sharing.
pub fn shmdt(arguments: Arguments) -> u64 {
    lock::mappings(|| sys::call(nr::SHMDT, arguments))
}

pub fn mlockall([flags, ..]: Arguments) -> u64 {
    // Without it, the kernel would fill in terabytes of masks.
    const MCL_ONFAULT: u64 = 4;
    sys::call(nr::MLOCKALL, [flags | MCL_ONFAULT])
}

//! Calls that map, protect and unmap memory. Each does the same to the masks.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Arguments, locking};
use crate::elf::RewrittenFile;
use crate::modules::Described;
use crate::ranges::ProgramPages;
use crate::regions::{self, Kind, Regions};
use crate::stop::stop;
use crate::sys::{self, MAP_ANONYMOUS, MAP_FIXED, MAP_SHARED, PAGE, PROT_EXEC, PROT_READ, PROT_WRITE};
use crate::sys::{failed, nr, page_up};
use crate::{company, folder, kernel, layout, limits, modules, signals};

const MAP_DENYWRITE: u64 = 0x800;

/// The pages of a range that the kernel would accept.
pub fn pages(start: u64, len: u64) -> Option<Range<u64>> {
    let end = start.checked_add(len.checked_next_multiple_of(PAGE)?)?;
    (start.is_multiple_of(PAGE) && end <= layout::TOP).then_some(start..end)
}

pub fn require_masks(start: u64, len: u64) {
    if !layout::covers(start, len) {
        stop!("the program maps memory at {start:#x}, where there is no room for masks");
    }
}

pub fn stop_at_constants(regions: &Regions, pages: &Range<u64>) {
    if let Some(region) = regions.within(pages).find(|region| region.kind.is_constant) {
        stop!(
            "the program is about to modify its code or constants at {}, which cannot be hardened",
            Described(region.start)
        );
    }
}

/// Returns the kernel's refusal, unless the masks caused it.
pub fn refused(error: u64) -> u64 {
    if error == sys::ENOMEM {
        limits::stop_if_masks_are_to_blame();
    }
    error
}

/// Memory that could become code is denied as systemd's MemoryDenyWriteExecute denies it, so that a program
/// which can do without generated code does.
fn deny_execution() -> u64 {
    signals::note_denied_execution();
    sys::EPERM
}

/// After a call has failed on a range, finds how far it got, by repeating it on one page after another.
/// The call must be one that can be repeated.
pub fn done_before_failure(pages: &ProgramPages, succeeds_on: impl Fn(&ProgramPages) -> bool) -> Range<u64> {
    let failing = pages.each().find(|page| !succeeds_on(page));
    pages.range().start..failing.map_or(pages.range().end, |page| page.range().start)
}

fn is_zero_device(fd: u64) -> bool {
    const CHARACTER_DEVICE: u64 = 0o2_0000;
    const ZERO: u64 = 0x105;
    kernel::status_of(fd).is_some_and(|status| status[3] & 0o17_0000 == CHARACTER_DEVICE && status[5] == ZERO)
}

/// Makes the program's `mmap`, unless that would replace memory which is not the program's.
fn map(arguments: Arguments) -> u64 {
    let [start, len, _, flags, ..] = arguments;
    if flags & MAP_FIXED != 0
        && let Some(pages) = len.checked_next_multiple_of(page_size(flags)).and_then(|len| pages(start, len))
        && !pages.is_empty()
    {
        require_masks(start, pages.end - start);
    }
    // SAFETY: it replaces only the program's pages, or the kernel refuses the range.
    unsafe { sys::call(nr::MMAP, arguments) }
}

/// The size of the pages that these flags ask for.
fn page_size(flags: u64) -> u64 {
    const MAP_HUGETLB: u64 = 0x4_0000;
    match flags >> 26 & 63 {
        _ if flags & MAP_HUGETLB == 0 => PAGE,
        0 => 2 << 20,
        shift => PAGE.max(1 << shift),
    }
}

pub fn mmap(mut arguments: Arguments, is_loader: impl Fn() -> bool) -> u64 {
    const MAP_TYPE: u64 = 0xf;
    const MAP_DROPPABLE: u64 = 8;
    const MAP_32BIT: u64 = 0x40;
    /// The masks leave no larger hole for certain.
    const LARGEST_CERTAIN: u64 = 1 << 43;
    let [hint, len, protection, flags, fd, _] = arguments;
    let is_fixed = flags & (MAP_FIXED | sys::MAP_FIXED_NOREPLACE) != 0;
    let len = len.checked_next_multiple_of(page_size(flags)).unwrap_or(0);
    let Some(fixed) = pages(if is_fixed { hint } else { 0 }, len).filter(|_| len != 0) else {
        return map(arguments);
    };
    if flags & MAP_TYPE == MAP_DROPPABLE {
        // The kernel would drop a page and not its masks. Before Linux 6.11 it had no such type.
        return sys::EINVAL;
    }
    if protection & (PROT_EXEC | PROT_WRITE) == PROT_EXEC | PROT_WRITE {
        return deny_execution();
    }
    if is_fixed {
        require_masks(hint, len);
    } else if flags & MAP_32BIT != 0 {
        require_masks(1 << 30, len);
    } else if !layout::covers(hint, len) {
        arguments[0] = 0;
    }
    let (is_file, is_shared) = (flags & MAP_ANONYMOUS == 0, flags & MAP_SHARED != 0);
    if flags & MAP_FIXED != 0 && modules::is_in_any(hint) && is_loader() {
        return map_segment(arguments, &fixed);
    }
    if is_file && flags & MAP_DENYWRITE != 0 && is_loader() {
        match RewrittenFile::recognise(fd) {
            Some(file) => return map_module(arguments, len, &file),
            None if protection & PROT_EXEC != 0 => folder::stop_at_unknown_library(fd),
            None => {}
        }
    }
    // Code that was not rewritten must not run. Without the permission, reaching it stops the program.
    if protection & PROT_EXEC != 0 {
        arguments[2] = protection & !PROT_EXEC | PROT_READ;
    }
    let mut kind = Kind {
        has_masks: !is_file || (!is_shared && protection & PROT_WRITE != 0 && is_zero_device(fd)),
        is_shared,
        is_stack: flags & sys::MAP_GROWSDOWN != 0,
        ..Kind::private(arguments[2])
    };
    if is_shared && kind.has_masks {
        company::expect();
    }
    let replaced = if flags & MAP_FIXED != 0 { fixed } else { 0..0 };
    regions::with(|regions| {
        stop_at_constants(regions, &replaced);
        if !limits::allow(regions, len, kind, &replaced) {
            return sys::ENOMEM;
        }
        let is_anywhere = arguments[0] == 0 && !is_fixed && flags & MAP_32BIT == 0;
        let room = (is_anywhere && (is_shared || kind.forbids_masks()))
            .then(|| company::room_in_zone(regions, len, page_size(flags)))
            .flatten();
        arguments[0] = room.unwrap_or(arguments[0]);
        let start = map(arguments);
        if start == sys::ENOMEM && len > LARGEST_CERTAIN && protection & PROT_WRITE == 0 {
            stop!(
                "the program reserves {} TiB of address space, for which the masks leave no room",
                len >> 40
            );
        }
        if failed(start) {
            return refused(start);
        }
        require_masks(start, len);
        // Anywhere else, it could get neighbours at any time.
        kind.has_masks &= !is_shared || room == Some(start);
        regions.add(&(start..start + len), kind);
        if !locking::lock_if_asked(&(start..start + len)) {
            unmap(regions, &(start..start + len));
            return sys::EAGAIN;
        }
        start
    })
}

/// The loader's first mapping of a library, which spans all of it.
fn map_module(arguments: Arguments, len: u64, file: &RewrittenFile) -> u64 {
    regions::with(|regions| {
        let start = map(arguments);
        if failed(start) {
            return refused(start);
        }
        require_masks(start, len);
        regions.add(&(start..start + len), Kind::segment(arguments[2]));
        file.activate(regions, start - file.header.start);
        start
    })
}

/// One of the loader's further mappings, within the first.
fn map_segment(arguments: Arguments, pages: &Range<u64>) -> u64 {
    let [_, _, protection, flags, ..] = arguments;
    regions::with(|regions| {
        let start = map(arguments);
        if failed(start) {
            return refused(start);
        }
        regions.add_with_masks(pages, Kind::segment(protection));
        if flags & MAP_ANONYMOUS == 0 && protection & PROT_EXEC == 0 && !modules::is_addition(start) {
            layout::expect_reads(pages.start, pages.end);
        }
        start
    })
}

pub fn mprotect(number: u64, arguments: Arguments) -> u64 {
    const PROT_GROWSDOWN: u64 = 0x100_0000;
    let [start, len, protection, key, ..] = arguments;
    // A range that ends beyond all addresses has a hole, but the kernel would change what lies before that.
    if start.is_multiple_of(PAGE) && len != 0 && pages(start, len).is_none() {
        return sys::ENOMEM;
    }
    let Some(pages) = pages(start, len).filter(|pages| !pages.is_empty()) else {
        // SAFETY: the kernel refuses these arguments, or finds nothing to do.
        return unsafe { sys::call(number, arguments) };
    };
    regions::with(|regions| {
        if protection & PROT_WRITE != 0 {
            stop_at_constants(regions, &pages);
        }
        if protection & PROT_EXEC != 0 && regions.within(&pages).any(|region| !region.kind.is_code) {
            return deny_execution();
        }
        if protection & PROT_GROWSDOWN != 0 {
            stop!(
                "the program protects a whole stack with PROT_GROWSDOWN, which is not supported under masking"
            );
        }
        let Some(own) = ProgramPages::new(&pages) else { return sys::ENOMEM };
        let becomes_data =
            |kind: Kind| protection & PROT_WRITE != 0 && !kind.is_writable() && !kind.is_shared;
        let gained = regions.within(&pages).filter(|it| becomes_data(it.kind)).map(|it| it.len()).sum();
        if gained != 0 && !limits::allow_data(regions, gained) {
            return sys::ENOMEM;
        }
        let key = (number == nr::PKEY_MPROTECT).then_some(key);
        let result = own.protect(protection, key);
        let done = match failed(result) {
            true => done_before_failure(&own, |page| !failed(page.protect(protection, key))),
            false => pages.clone(),
        };
        regions.change_within(&done, |regions, region| regions.protect(region, protection));
        // A hole in the range gives the same error as a shortage.
        if regions.kind_at(done.end).is_some() || done == pages { refused(result) } else { result }
    })
}

/// Where the masks and the runtime's memory are, the original has nothing to unmap.
fn unmap(regions: &mut Regions, pages: &Range<u64>) -> u64 {
    for part in ProgramPages::all_in(pages) {
        let result = part.unmap();
        if failed(result) {
            return refused(result);
        }
        regions.remove(part.range());
    }
    0
}

pub fn munmap([start, len, ..]: Arguments) -> u64 {
    match pages(start, len).filter(|pages| !pages.is_empty()) {
        Some(pages) => regions::with(|regions| unmap(regions, &pages)),
        None => sys::EINVAL,
    }
}

pub fn brk(wanted: u64) -> u64 {
    static BREAK: AtomicU64 = AtomicU64::new(0);
    let kind = Kind::private(sys::READ_WRITE);
    regions::with(|regions| {
        let old = match BREAK.load(Relaxed) {
            0 => kernel::current_break(),
            known => known,
        };
        if !layout::covers(old, 0) || !layout::covers(wanted, PAGE) {
            return old;
        }
        let growth = page_up(wanted).saturating_sub(page_up(old));
        if growth != 0 && !limits::allow(regions, growth, kind, &(0..0)) {
            return old;
        }
        // SAFETY: the heap is the program's, and the kernel lets it replace no other mapping.
        let move_break = |to: u64| unsafe { sys::call(nr::BRK, [to]) };
        let mut new = move_break(wanted);
        if new == old && growth != 0 {
            limits::stop_if_masks_are_to_blame();
        } else if growth != 0 && !locking::lock_if_asked(&(page_up(old)..page_up(new))) {
            new = move_break(old);
        }
        BREAK.store(new, Relaxed);
        if page_up(new) > page_up(old) {
            regions.add(&(page_up(old)..page_up(new)), kind);
        } else {
            regions.remove(&(page_up(new)..page_up(old)));
        }
        new
    })
}

pub fn shmat(arguments: Arguments) -> u64 {
    const SHM_RDONLY: u64 = 0o1_0000;
    const SHM_REMAP: u64 = 0o4_0000;
    const SHM_EXEC: u64 = 0o10_0000;
    let [segment, address, flags, ..] = arguments;
    if flags & SHM_EXEC != 0 {
        return deny_execution();
    }
    let len = match kernel::segment_len(segment) {
        Ok(len) => page_up(len),
        Err(error) => return error,
    };
    if address != 0 {
        require_masks(address, len);
    }
    let protection = if flags & SHM_RDONLY != 0 { PROT_READ } else { sys::READ_WRITE };
    let kind = Kind { has_masks: false, is_shared: true, ..Kind::private(protection) };
    regions::with(|regions| {
        if !limits::allow(regions, len, kind, &(0..0)) {
            return sys::ENOMEM;
        }
        let room =
            (address == 0 && flags & SHM_REMAP == 0).then(|| company::room_in_zone(regions, len, PAGE));
        // SAFETY: it replaces pages only at an address that was asked for, and found to be the program's.
        let attach = |at: u64| unsafe { sys::call(nr::SHMAT, [segment, at, flags]) };
        let start = room.flatten().map(attach).and_then(sys::checked).unwrap_or_else(|| attach(address));
        if !failed(start) {
            require_masks(start, len);
            regions.add(&(start..start + len), Kind { attached_at: start / PAGE, ..kind });
        }
        refused(start)
    })
}

pub fn shmdt(start: u64) -> u64 {
    regions::with(|regions| {
        // SAFETY: only the program attaches such memory.
        let result = unsafe { sys::call(nr::SHMDT, [start]) };
        if !failed(result) {
            regions.change_within(&(start..u64::MAX), |regions, region| {
                if region.kind.attached_at == start / PAGE {
                    regions.remove(&region.pages());
                }
            });
        }
        result
    })
}

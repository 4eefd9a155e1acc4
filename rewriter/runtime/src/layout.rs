//! Divides the address space between the program and its masks.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use tacit_abi::masks::{DISPLACEMENT, SHIFT};

use crate::limits;
use crate::stop::stop;
use crate::sys::{self, MAP_FIXED, MAP_PRIVATE, PAGE, PROT_READ, nr, page_down, page_up};

const TIB: u64 = 1 << 40;
pub const TOP: u64 = 128 * TIB;
/// The kernel starts the heap of a position-independent program no lower than this.
const LOWEST_BREAK: u64 = 0x5555_5555_4000;
/// Keeps a byte and its mask apart in the caches and the store buffer. Zero is four times slower.
const SKEW: u64 = 0x5a_5000 + SHIFT;
/// Leaves the lowest pages, which the kernel does not hand out, without masks.
const MARGIN: u64 = 1 << 30;

static OFFSET: AtomicU64 = AtomicU64::new(0);
static START: AtomicU64 = AtomicU64::new(0);
static END: AtomicU64 = AtomicU64::new(0);
static NEXT_OWN: AtomicU64 = AtomicU64::new(0);
static KEEPS_SECRECY: AtomicBool = AtomicBool::new(false);

pub fn mask_of(address: u64) -> u64 {
    address.wrapping_add(OFFSET.load(Relaxed))
}

/// What `gs` must hold while rewritten code runs.
pub fn segment_base() -> u64 {
    mask_of(0).wrapping_add_signed(-DISPLACEMENT)
}

/// At level `base`, the byte whose set bits cancel the mask's.
pub fn secrecy_of(address: u64) -> Option<u64> {
    KEEPS_SECRECY.load(Relaxed).then(|| mask_of(mask_of(address)))
}

/// Everything that is kept for an address, and must follow its mapping.
pub fn shadows_of(address: u64) -> impl Iterator<Item = u64> {
    [mask_of(address)].into_iter().chain(secrecy_of(address))
}

/// Whether the range has masks.
pub fn covers(start: u64, len: u64) -> bool {
    start >= START.load(Relaxed) && start.checked_add(len).is_some_and(|end| end <= END.load(Relaxed))
}

/// The part of a range that has masks.
pub fn covered_part(start: u64, len: u64) -> Range<u64> {
    let clamp = |address: u64| address.clamp(START.load(Relaxed), END.load(Relaxed));
    clamp(start)..clamp(start.saturating_add(len))
}

/// The address that a faulting instruction meant, if it faulted on one of that address's shadows.
pub fn data_of(fault: u64) -> Option<u64> {
    let candidates = || shadows_of(0).map(|distance| fault.wrapping_sub(distance));
    // A low wild pointer has no shadows, but its mask, among the kernel's addresses, may be tried first.
    let wild = candidates().find(|&address| fault >= TOP && address < END.load(Relaxed));
    let address = candidates().find(|&address| covers(address, 1)).or(wild)?;
    (!covers(fault, 1)).then_some(address)
}

/// Reserves the masks for a program loaded at `image`, and points `gs` at them.
pub fn reserve(image: u64, keeps_secrecy: bool) {
    let (start, end, offset) = if image < 31 * TIB {
        (0, 32 * TIB, 32 * TIB + SKEW)
    } else if image >= 65 * TIB && !keeps_secrecy {
        (64 * TIB + MARGIN, TOP, SKEW.wrapping_sub(64 * TIB))
    } else if image >= LOWEST_BREAK {
        // Three buffers just fit in thirds, without the top, where the kernel puts only the stack.
        (LOWEST_BREAK, TOP - (127 << 20), SKEW.wrapping_sub(0x2aaa_a400_0000))
    } else {
        stop_at_layout();
    };
    START.store(start, Relaxed);
    END.store(end, Relaxed);
    NEXT_OWN.store(page_down(start + (end - start) / 8 * 5), Relaxed);
    OFFSET.store(offset, Relaxed);
    KEEPS_SECRECY.store(keeps_secrecy, Relaxed);
    for shadow in shadows_of(start) {
        let (first, len) = (page_down(shadow), page_up(shadow + (end - start)) - page_down(shadow));
        if sys::map_zeros(first, len, PROT_READ, MAP_PRIVATE | sys::MAP_FIXED_NOREPLACE) != Some(first) {
            limits::stop_if_inherited();
            stop_at_layout();
        }
        advise(first, len);
    }
    if start == 0 {
        fill_holes_above(end);
    }
    // SAFETY: the processor and kernel were checked, and nothing uses `gs` yet.
    unsafe { asm!("wrgsbase {}", in(reg) segment_base(), options(nostack)) };
}

fn stop_at_layout() -> ! {
    stop!(
        "no room for the masks in this address-space layout; give the stack a limit (RLIMIT_STACK, `ulimit -s 8192`), without `setarch -L`"
    )
}

/// Maps memory that the runtime keeps, far from where the kernel puts the program's mappings. So a
/// program that unmaps a range and then maps it again at a fixed address overwrites none of it.
pub fn map_own(len: u64) -> u64 {
    let hint = NEXT_OWN.fetch_add(len, Relaxed);
    sys::map_zeros(hint, len, sys::READ_WRITE, MAP_PRIVATE).unwrap_or_else(|| limits::stop_at_shortage())
}

/// The zone for shared mappings. It lies just below the runtime's own memory.
pub fn shared_zone() -> Range<u64> {
    let (start, end) = (START.load(Relaxed), END.load(Relaxed));
    let number = ((start + (end - start) / 8 * 5) >> tacit_abi::zone::BITS) - 1;
    number << tacit_abi::zone::BITS..(number + 1) << tacit_abi::zone::BITS
}

/// An address with masks, below which the kernel puts nothing unasked for a long way.
pub fn top_of_moved_stack() -> u64 {
    END.load(Relaxed) / 2
}

/// The kernel maps from the top down, so this makes it choose addresses that have masks.
fn fill_holes_above(limit: u64) {
    let mut size = 32 * TIB;
    while size >= PAGE {
        match sys::map_zeros(0, size, sys::PROT_NONE, MAP_PRIVATE) {
            Some(address) if address >= limit => {}
            Some(address) => {
                sys::call(nr::MUNMAP, [address, size]);
                size /= 2;
            }
            None => size /= 2,
        }
    }
}

/// Both pieces of advice only save memory or disk, so a kernel may refuse them.
pub fn advise(masks: u64, len: u64) {
    const MADV_NOHUGEPAGE: u64 = 15;
    const MADV_DONTDUMP: u64 = 16;
    sys::call(nr::MADVISE, [masks, len, MADV_NOHUGEPAGE]);
    sys::call(nr::MADVISE, [masks, len, MADV_DONTDUMP]);
}

/// Maps in one call the masks that the loader is about to read page by page, which is slow.
/// A kernel before 5.14 refuses, which costs only that time.
pub fn expect_reads(start: u64, end: u64) {
    const MADV_POPULATE_READ: u64 = 22;
    const MOST_BYTES: u64 = 2 << 20;
    let len = end.saturating_sub(start).min(MOST_BYTES);
    sys::call(nr::MADVISE, [page_down(mask_of(start)), len, MADV_POPULATE_READ]);
}

/// Replaces whole pages of masks by zeros. `sharing` is `MAP_PRIVATE` or `MAP_SHARED`.
pub fn map_shadow(pages: &Range<u64>, protection: u64, sharing: u64) {
    if pages.is_empty() {
        return;
    }
    if sys::map_zeros(pages.start, pages.end - pages.start, protection, sharing | MAP_FIXED).is_none() {
        limits::stop_at_shortage();
    }
    advise(pages.start, pages.end - pages.start);
}

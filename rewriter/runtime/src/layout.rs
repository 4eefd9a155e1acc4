//! Divides the address space between the program and its masks.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use tacit_abi::masks::{DISPLACEMENT, SHIFT};

use crate::kernel::{self, Hint};
use crate::limits;
use crate::ranges::ShadowBytes;
use crate::stop::stop;
use crate::sys::{self, MAP_FIXED, MAP_PRIVATE, PAGE, PROT_READ, page_down, page_up, symbol};

const TIB: u64 = 1 << 40;
pub const TOP: u64 = 128 * TIB;
/// The kernel starts the heap of a position-independent program no lower than this.
const LOWEST_BREAK: u64 = 0x5555_5555_4000;
/// Keeps a byte and its mask apart in the caches and the store buffer. Zero is four times slower.
const SKEW: u64 = 0x5a_5000 + SHIFT;
/// Leaves the lowest pages, which the kernel does not hand out, without masks.
const MARGIN: u64 = 1 << 30;
/// The room for what the runtime maps for itself. It holds the areas of over a million threads.
const OWN_BYTES: u64 = 1 << 38;

static OFFSET: AtomicU64 = AtomicU64::new(0);
static START: AtomicU64 = AtomicU64::new(0);
static END: AtomicU64 = AtomicU64::new(0);
static OWN_START: AtomicU64 = AtomicU64::new(0);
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

/// Where the runtime keeps its variables, and what it maps for itself, in order of address.
fn own_memory() -> [Range<u64>; 2] {
    let (variables, start) = (symbol!("tacit_image")..symbol!("tacit_code"), OWN_START.load(Relaxed));
    let mapped = start..start + OWN_BYTES;
    if variables.start < start { [variables, mapped] } else { [mapped, variables] }
}

/// Whether the range is the program's to use: it has masks, and none of it is the runtime's own.
pub fn covers(start: u64, len: u64) -> bool {
    let is_clear = |end: u64| own_memory().iter().all(|own| end <= own.start || own.end <= start);
    start >= START.load(Relaxed)
        && start.checked_add(len).is_some_and(|end| end <= END.load(Relaxed) && is_clear(end))
}

/// The parts of a range that are the program's to use.
pub fn covered_parts(start: u64, len: u64) -> impl Iterator<Item = Range<u64>> {
    let ([low, high], end) = (own_memory(), start.saturating_add(len));
    let all = [START.load(Relaxed)..low.start, low.end..high.start, high.end..END.load(Relaxed)];
    all.into_iter().map(move |part| part.start.max(start)..part.end.min(end)).filter(|part| !part.is_empty())
}

/// The pages that are reserved for masks, and for secrecy.
fn shadow_pages() -> impl Iterator<Item = Range<u64>> {
    let (start, end) = (START.load(Relaxed), END.load(Relaxed));
    shadows_of(start).map(move |shadow| page_down(shadow)..page_up(shadow + (end - start)))
}

pub fn is_shadow(bytes: &Range<u64>) -> bool {
    shadow_pages().any(|pages| pages.start <= bytes.start && bytes.end <= pages.end)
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
    let own = page_down(start + (end - start) / 8 * 5);
    OWN_START.store(own, Relaxed);
    NEXT_OWN.store(own, Relaxed);
    OFFSET.store(offset, Relaxed);
    KEEPS_SECRECY.store(keeps_secrecy, Relaxed);
    for pages in shadow_pages() {
        claim(&pages, PROT_READ);
        ShadowBytes::new(pages).spare_memory();
    }
    claim(&(own..own + OWN_BYTES), sys::PROT_NONE);
    if start == 0 {
        fill_holes_above(end);
    }
    // SAFETY: the processor and kernel were checked, and nothing uses `gs` yet.
    unsafe { asm!("wrgsbase {}", in(reg) segment_base(), options(nostack)) };
}

/// Maps pages where nothing is yet, so that the kernel never offers them to the program.
fn claim(pages: &Range<u64>, protection: u64) {
    let flags = MAP_PRIVATE | sys::MAP_FIXED_NOREPLACE;
    if kernel::map_new(pages.start, pages.end - pages.start, protection, flags) != Some(pages.start) {
        limits::stop_if_inherited();
        stop_at_layout();
    }
}

fn stop_at_layout() -> ! {
    stop!(
        "no room for the masks in this address-space layout; give the stack a limit (RLIMIT_STACK, `ulimit -s 8192`), without `setarch -L`"
    )
}

/// Maps whole pages that the runtime keeps for good, where no call of the program's can reach them.
pub fn map_own(len: u64) -> u64 {
    let start = NEXT_OWN.fetch_add(len, Relaxed);
    if start + len > OWN_START.load(Relaxed) + OWN_BYTES {
        stop!("the program has more threads at once than the runtime has room for");
    }
    // SAFETY: these pages were claimed for this, and are handed out once.
    unsafe { sys::map_zeros(start, len, sys::READ_WRITE, MAP_PRIVATE | MAP_FIXED) }
        .unwrap_or_else(|| limits::stop_at_shortage())
}

/// The zone for shared mappings. It lies just below the runtime's own memory.
pub fn shared_zone() -> Range<u64> {
    let number = (OWN_START.load(Relaxed) >> tacit_abi::zone::BITS) - 1;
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
        match kernel::map_new(0, size, sys::PROT_NONE, MAP_PRIVATE) {
            Some(address) if address >= limit => {}
            Some(address) => {
                // SAFETY: it was only a trial.
                unsafe { sys::unmap(address, size) };
                size /= 2;
            }
            None => size /= 2,
        }
    }
}

/// Maps in one call the masks that the loader is about to read page by page, which is slow.
/// A kernel before 5.14 refuses, which costs only that time.
pub fn expect_reads(start: u64, end: u64) {
    const MOST_BYTES: u64 = 2 << 20;
    let len = end.saturating_sub(start).min(MOST_BYTES);
    kernel::hint(page_down(mask_of(start)), len, Hint::PopulateToRead);
}

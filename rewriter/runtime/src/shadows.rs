//! Keeps the pages of masks in step with the program's mappings.
//!
//! Masks lie half a page on from their data, so one page of them serves two pages of the program. That page is
//! writable if either needs it. A store to the other then changes its mask before it faults, and `undo` takes
//! that back.
//!
//! One neighbour forbids it: memory that is writable and must have no masks, as a mapped file is. A fault on the
//! mask is all that keeps masked bytes out of it. Such a page of masks is *closed*: it stays read-only, and the
//! runtime makes each store to it. That is slow, so those mappings get a gap around them where that is possible.

use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tacit_abi::masks::SHIFT;

use crate::raw::{peek, poke};
use crate::regions::{Kind, Regions};
use crate::sys::{self, MAP_PRIVATE, MAP_SHARED, MREMAP_TO_FIXED, PAGE, PROT_READ, READ_WRITE};
use crate::sys::{failed, nr, page_down, page_up};
use crate::{layout, limits};

static HAS_CLOSED_ANY: AtomicBool = AtomicBool::new(false);

/// The masks of some of the program's pages, or at level `base`, their secrecy.
struct Shadow<'a> {
    pages: &'a Range<u64>,
    bytes: Range<u64>,
}

/// The part of a shadow that shares a page with that of the byte at `neighbour`.
struct Edge {
    bytes: Range<u64>,
    neighbour: u64,
}

fn shadows(pages: &Range<u64>) -> impl Iterator<Item = Shadow<'_>> {
    layout::shadows_of(pages.start)
        .map(move |start| Shadow { pages, bytes: start..start + (pages.end - pages.start) })
}

impl Shadow<'_> {
    /// The pages that are this shadow's alone.
    fn inner(&self) -> Range<u64> {
        self.span(|_| false)
    }

    /// Those, and each edge for which `is_taken` says so.
    fn span(&self, is_taken: impl Fn(&Edge) -> bool) -> Range<u64> {
        let mut span = page_up(self.bytes.start)..page_down(self.bytes.end);
        for edge in self.edges().filter(is_taken) {
            span = span.start.min(page_down(edge.bytes.start))..span.end.max(page_up(edge.bytes.end));
        }
        span
    }

    fn edges(&self) -> impl Iterator<Item = Edge> + use<> {
        let Range { start, end } = self.bytes;
        [
            Edge { bytes: start..page_up(start), neighbour: self.pages.start.wrapping_sub(1) },
            Edge { bytes: page_down(end)..end, neighbour: self.pages.end },
        ]
        .into_iter()
        .filter(|edge| !edge.bytes.is_empty())
    }
}

/// What is mapped at the two pages that the page of the shadow byte `at` serves.
fn served(regions: &Regions, at: u64) -> impl Iterator<Item = Kind> + Clone + use<> {
    let kind = |byte: u64| layout::data_of(byte).and_then(|address| regions.kind_at(address));
    [page_down(at), page_down(at) + PAGE - 1].map(kind).into_iter().flatten()
}

fn is_open(regions: &Regions, at: u64) -> bool {
    let mut kinds = served(regions, at);
    kinds.clone().any(Kind::changes_masks) && !kinds.any(Kind::forbids_masks)
}

/// Whether the shadow byte at `at` lies in a closed page.
pub fn is_closed(regions: &Regions, at: u64) -> bool {
    served(regions, at).any(Kind::changes_masks) && !is_open(regions, at)
}

/// False while the runtime can write the masks of any writable memory as they are.
pub fn has_closed_any() -> bool {
    HAS_CLOSED_ANY.load(Relaxed)
}

fn protect(pages: Range<u64>, is_writable: bool) {
    let arguments = [pages.start, pages.end - pages.start, if is_writable { READ_WRITE } else { PROT_READ }];
    if !pages.is_empty() && failed(sys::call(nr::MPROTECT, arguments)) {
        limits::stop_at_shortage();
    }
}

/// Gives the page of the shadow byte at `at` the permission that it should have, and says if that is to write.
pub fn settle(regions: &Regions, at: u64) -> bool {
    let is_writable = is_open(regions, at);
    protect(page_down(at)..page_down(at) + PAGE, is_writable);
    is_writable
}

/// Brings the masks' permissions in line with `kind`, which has just been recorded for `pages`.
pub fn follow(regions: &Regions, pages: &Range<u64>, kind: Kind, were_writable: bool) {
    let is_writable = kind.changes_masks();
    for shadow in shadows(pages) {
        if is_writable != were_writable {
            protect(shadow.span(|edge| is_open(regions, edge.bytes.start) == is_writable), is_writable);
        }
        for at in shadow.edges().map(|edge| edge.bytes.start) {
            // The first stack keeps out of the half page below its strings.
            if is_closed(regions, at) && !served(regions, at).all(|kind| kind.is_stack) {
                HAS_CLOSED_ANY.store(true, Relaxed);
            }
            if kind.forbids_masks() || has_closed_any() {
                settle(regions, at);
            }
        }
    }
}

/// Opens what the memory at `pages`, which has just gone, kept closed for its neighbours.
pub fn reopen(regions: &Regions, pages: &Range<u64>) {
    for edge in shadows(pages).flat_map(|shadow| shadow.edges()).filter(|_| has_closed_any()) {
        settle(regions, edge.bytes.start);
    }
}

/// Gives `pages` zero masks, as where nothing is mapped. `regions` must still hold what was there.
pub fn wipe(regions: &Regions, pages: &Range<u64>) {
    for shadow in shadows(pages) {
        let free = shadow.span(|edge| regions.kind_at(edge.neighbour).is_none());
        layout::map_shadow(&free, PROT_READ, MAP_PRIVATE);
        // Beside shared masks lie those of the same memory, which another process may still have mapped.
        let is_own = |edge: &Edge| regions.kind_at(edge.neighbour).is_some_and(|kind| !kind.shares_masks());
        shadow.edges().filter(is_own).for_each(|edge| clear(regions, edge.bytes));
    }
}

/// Gives `pages`, which have no neighbours, masks that a fork will share.
pub fn share(pages: &Range<u64>) {
    shadows(pages).for_each(|shadow| layout::map_shadow(&shadow.span(|_| true), READ_WRITE, MAP_SHARED));
}

/// Does to the masks what `advice` has done to `pages`, which now hold zeros.
pub fn discard(regions: &Regions, pages: &Range<u64>, advice: u64) {
    for shadow in shadows(pages) {
        let inner = shadow.inner();
        if failed(sys::call(nr::MADVISE, [inner.start, inner.end - inner.start, advice])) {
            limits::stop_at_shortage();
        }
        shadow.edges().for_each(|edge| clear(regions, edge.bytes));
    }
}

/// Moves the private masks of `old` to the start of `new`, whose masks are zero. Both must be recorded, as `kind`.
/// The old ones are left with a hole, and must be wiped.
pub fn transfer(regions: &Regions, old: &Range<u64>, new: &Range<u64>, kind: Kind) {
    for (from, to) in shadows(old).zip(shadows(new)) {
        let (source, destination) = (from.inner(), to.inner());
        let (len, new_len) = (source.end - source.start, destination.end - destination.start);
        // The move takes in what is added, so that the masks stay one mapping, and can be moved again.
        let arguments = [source.start, len, new_len, MREMAP_TO_FIXED, destination.start];
        if len != 0 && failed(sys::call(nr::MREMAP, arguments)) {
            // The masks lie in several mappings, and the failed call may have removed the destination.
            layout::map_shadow(&destination, READ_WRITE, MAP_PRIVATE);
            for offset in (0..len).step_by(8) {
                if let word @ 1.. = word_at(source.start + offset) {
                    // SAFETY: these are pages of masks, which are never borrowed.
                    unsafe { poke(destination.start + offset, word) };
                }
            }
            protect(destination, kind.changes_masks());
        }
        for Edge { bytes, .. } in from.edges().filter(|edge| !is_zero(edge.bytes.clone())) {
            // SAFETY: an edge is this long, and masks are never borrowed.
            let half: [u8; SHIFT as usize] = unsafe { peek(bytes.start) };
            write(regions, to.bytes.start + (bytes.start - from.bytes.start), &half);
        }
    }
}

fn word_at(shadow: u64) -> u64 {
    // SAFETY: every shadow byte can be read, and none is ever borrowed.
    unsafe { peek(shadow) }
}

/// For shadow bytes that start and end on a multiple of eight.
pub fn is_zero(bytes: Range<u64>) -> bool {
    bytes.step_by(8).all(|at| word_at(at) == 0)
}

fn clear(regions: &Regions, edge: Range<u64>) {
    if !is_zero(edge.clone()) {
        write(regions, edge.start, &[0; SHIFT as usize]);
    }
}

/// Writes shadow bytes, whether their pages are writable or not.
pub fn write(regions: &Regions, at: u64, bytes: &[u8]) {
    let (first, rest) = bytes.split_at(bytes.len().min((PAGE - at % PAGE) as usize));
    let put = |to: u64| {
        // SAFETY: the page is writable, and holds masks, which are never borrowed.
        unsafe { core::ptr::copy_nonoverlapping(first.as_ptr(), to as *mut u8, first.len()) }
    };
    if settle(regions, at) {
        put(at);
    } else {
        // Another thread's store must not find the page writable, so a changed copy takes its place.
        let copy =
            sys::map_zeros(0, PAGE, READ_WRITE, MAP_PRIVATE).unwrap_or_else(|| limits::stop_at_shortage());
        // SAFETY: the copy is new, and the original holds masks.
        unsafe { core::ptr::copy_nonoverlapping(page_down(at) as *const u8, copy as *mut u8, PAGE as usize) };
        put(copy + at % PAGE);
        layout::advise(copy, PAGE);
        protect(copy..copy + PAGE, false);
        if failed(sys::call(nr::MREMAP, [copy, PAGE, PAGE, MREMAP_TO_FIXED, page_down(at)])) {
            limits::stop_at_shortage();
        }
    }
    if !rest.is_empty() {
        write(regions, at + first.len() as u64, rest);
    }
}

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

use crate::layout;
use crate::ranges::ShadowBytes;
use crate::regions::{Kind, Regions};
use crate::sys::{MAP_PRIVATE, MAP_SHARED, PAGE, PROT_READ, READ_WRITE, page_down, page_up};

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
    fn inner(&self) -> ShadowBytes {
        ShadowBytes::new(self.span(|_| false))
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

/// Gives the page of the shadow byte at `at` the permission that it should have, and says if that is to write.
pub fn settle(regions: &Regions, at: u64) -> bool {
    let is_writable = is_open(regions, at);
    ShadowBytes::page_of(at).protect(is_writable);
    is_writable
}

/// Brings the masks' permissions in line with `kind`, which has just been recorded for `pages`.
pub fn follow(regions: &Regions, pages: &Range<u64>, kind: Kind, were_writable: bool) {
    let is_writable = kind.changes_masks();
    for shadow in shadows(pages) {
        if is_writable != were_writable {
            let agreeing = shadow.span(|edge| is_open(regions, edge.bytes.start) == is_writable);
            ShadowBytes::new(agreeing).protect(is_writable);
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
        ShadowBytes::new(free).map_zeros(PROT_READ, MAP_PRIVATE);
        // Beside shared masks lie those of the same memory, which another process may still have mapped.
        let is_own = |edge: &Edge| regions.kind_at(edge.neighbour).is_some_and(|kind| !kind.shares_masks());
        shadow.edges().filter(is_own).for_each(|edge| clear(regions, edge.bytes));
    }
}

/// Gives `pages`, which have no neighbours, masks that a fork will share.
pub fn share(pages: &Range<u64>) {
    shadows(pages)
        .for_each(|shadow| ShadowBytes::new(shadow.span(|_| true)).map_zeros(READ_WRITE, MAP_SHARED));
}

/// Does to the masks what `advice` has done to `pages`, which now hold zeros.
pub fn discard(regions: &Regions, pages: &Range<u64>, advice: u64) {
    for shadow in shadows(pages) {
        shadow.inner().advise(advice);
        shadow.edges().for_each(|edge| clear(regions, edge.bytes));
    }
}

/// Moves the private masks of `old` to the start of `new`, whose masks are zero. Both must be recorded, as `kind`.
/// The old ones are left with a hole, and must be wiped.
pub fn transfer(regions: &Regions, old: &Range<u64>, new: &Range<u64>, kind: Kind) {
    for (from, to) in shadows(old).zip(shadows(new)) {
        let (source, destination) = (from.inner(), to.inner());
        // The move takes in what is added, so that the masks stay one mapping, and can be moved again.
        if !destination.take_from(&source) {
            // The masks lie in several mappings, and the failed call may have removed the destination.
            destination.map_zeros(READ_WRITE, MAP_PRIVATE);
            for offset in (0..source.len()).step_by(8) {
                if let word @ 1.. = source.get::<u64>(offset) {
                    destination.set(offset, &word.to_le_bytes());
                }
            }
            destination.protect(kind.changes_masks());
        }
        for Edge { bytes, .. } in from.edges() {
            let edge = ShadowBytes::new(bytes.clone());
            if !edge.is_zero() {
                let half: [u8; SHIFT as usize] = edge.get(0);
                write(regions, to.bytes.start + (bytes.start - from.bytes.start), &half);
            }
        }
    }
}

fn clear(regions: &Regions, edge: Range<u64>) {
    if !ShadowBytes::new(edge.clone()).is_zero() {
        write(regions, edge.start, &[0; SHIFT as usize]);
    }
}

/// Writes shadow bytes, whether their pages are writable or not.
pub fn write(regions: &Regions, at: u64, bytes: &[u8]) {
    let (first, rest) = bytes.split_at(bytes.len().min((PAGE - at % PAGE) as usize));
    if settle(regions, at) {
        ShadowBytes::page_of(at).set(at % PAGE, first);
    } else {
        ShadowBytes::page_of(at).set_in_closed_page(at % PAGE, first);
    }
    if !rest.is_empty() {
        write(regions, at + first.len() as u64, rest);
    }
}

//! The taint of a process's memory. Only pages that have held some take room.

mod bits;
mod held;
mod pieces;

use std::ops::Range;

use rustc_hash::FxHashMap;

use self::held::holds_any;
pub use self::pieces::PIECE_BYTES;
use super::{PUBLIC, Taint, low_bytes, repeat, span, union};

/// Marks a byte that a locked instruction or a futex call has used. Loads do not see it.
pub const ATOMIC: Taint = 0x80;

/// Large, so that the accesses of a block seldom span two.
pub const PAGE_BYTES: usize = 1 << 16;
pub const CACHED_PAGES: usize = 2048;
/// The slot that stands for every page without taint.
const PUBLIC_SLOT: usize = 0;

/// The taint and marks of the bytes that a store replaced.
#[derive(Clone, Copy)]
pub struct Overwritten(pub u64);

impl Overwritten {
    pub fn was_atomic(self) -> bool {
        self.0 & repeat(ATOMIC) != 0
    }
}

/// Where a page has its secret bits.
pub const BITS_OFFSET: usize = 2 * PAGE_BYTES;

/// The taint of each byte, then for each some taint that it was given since `take_held`, and then its secret bits.
#[derive(Clone)]
struct Page(Box<[Taint; 3 * PAGE_BYTES]>);

impl Page {
    #[inline(always)]
    fn taint(&self) -> &[Taint] {
        &self.0[..PAGE_BYTES]
    }

    #[inline(always)]
    fn planes(&mut self) -> (&mut [Taint], &mut [Taint]) {
        self.0[..BITS_OFFSET].split_at_mut(PAGE_BYTES)
    }

    fn held_mut(&mut self) -> &mut [Taint] {
        self.planes().1
    }

    #[inline(always)]
    fn bits_mut(&mut self) -> &mut [u8] {
        &mut self.0[BITS_OFFSET..]
    }
}

/// Compiled replays read these too.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct CachedPage {
    /// The program's address. An unused entry has that of a page which belongs in another one.
    pub start: u64,
    /// The address of the `Page`.
    pub taint: u64,
    slot: usize,
}

pub struct Shadow {
    pages: Vec<Page>,
    slots: FxHashMap<u64, usize>,
    unused_slots: Vec<usize>,
    /// Direct-mapped.
    cache: Box<[CachedPage; CACHED_PAGES]>,
}

fn boxed<T: Clone, const LEN: usize>(value: T) -> Box<[T; LEN]> {
    vec![value; LEN].try_into().ok().expect("it has that length")
}

impl Default for Shadow {
    fn default() -> Self {
        let mut cache = boxed(CachedPage { start: 0, taint: 0, slot: PUBLIC_SLOT });
        cache[0].start = PAGE_BYTES as u64;
        Self {
            pages: vec![Page(boxed(PUBLIC))],
            slots: FxHashMap::default(),
            unused_slots: Vec::new(),
            cache,
        }
    }
}

impl Clone for Shadow {
    /// The cache points into the original's pages, so the copy starts without one.
    fn clone(&self) -> Self {
        Self {
            pages: self.pages.clone(),
            slots: self.slots.clone(),
            unused_slots: self.unused_slots.clone(),
            ..Self::default()
        }
    }
}

#[inline(always)]
fn split(address: u64) -> (u64, usize) {
    (address / PAGE_BYTES as u64, address as usize % PAGE_BYTES)
}

/// The part of `range` in one page.
fn within(page: u64, range: &Range<u64>) -> Range<usize> {
    let base = page * PAGE_BYTES as u64;
    range.start.saturating_sub(base) as usize..(range.end - base).min(PAGE_BYTES as u64) as usize
}

fn pages_of(range: &Range<u64>) -> Range<u64> {
    if range.is_empty() { 0..0 } else { split(range.start).0..split(range.end - 1).0 + 1 }
}

impl Shadow {
    /// The taint of up to eight bytes.
    #[inline(always)]
    pub fn load(&mut self, address: u64, bytes: usize) -> u64 {
        let (page, offset) = split(address);
        let slot = self.slot(page);
        let word = u64::from_le_bytes(match self.pages[slot].taint()[offset..].first_chunk() {
            Some(&word) => word,
            None => self.bytes_across_pages(address),
        });
        word & low_bytes(bytes) & !repeat(ATOMIC)
    }

    /// Sets the taint of up to eight bytes, and returns what they held.
    #[inline(always)]
    pub fn store(&mut self, address: u64, bytes: usize, taint: u64) -> Overwritten {
        let (page, offset) = split(address);
        let mask = low_bytes(bytes);
        let slot = self.slot(page);
        let (all_taint, all_held) = self.pages[slot].planes();
        match all_taint[offset..].first_chunk_mut() {
            Some(_) if slot == PUBLIC_SLOT && taint & mask == 0 => Overwritten(0),
            Some(word) if slot != PUBLIC_SLOT => {
                let old = u64::from_le_bytes(*word);
                *word = (old & !mask | taint & mask).to_le_bytes();
                if taint & mask != 0
                    && let Some(held) = all_held[offset..].first_chunk_mut()
                {
                    *held = (u64::from_le_bytes(*held) | taint & mask).to_le_bytes();
                }
                Overwritten(old & mask)
            }
            _ => self.store_bytewise(address, bytes, taint),
        }
    }

    pub fn union(&mut self, range: Range<u64>) -> Taint {
        let mut all = PUBLIC;
        for page in pages_of(&range) {
            let slot = self.slot(page);
            if slot != PUBLIC_SLOT {
                all |= self.pages[slot].taint()[within(page, &range)]
                    .iter()
                    .fold(PUBLIC, |all, byte| all | byte);
            }
        }
        all & !ATOMIC
    }

    pub fn byte(&mut self, address: u64) -> Taint {
        union(self.load(address, 1))
    }

    pub fn fill(&mut self, range: Range<u64>, taint: Taint) {
        if taint == PUBLIC {
            return self.remove(range, !0);
        }
        for page in pages_of(&range) {
            self.writable(page)[within(page, &range)].fill(taint);
            self.hold(page, within(page, &range), taint);
        }
    }

    pub fn add(&mut self, range: Range<u64>, taint: Taint) {
        for page in pages_of(&range).filter(|_| taint != PUBLIC) {
            self.writable(page)[within(page, &range)].iter_mut().for_each(|byte| *byte |= taint);
            self.hold(page, within(page, &range), taint);
        }
    }

    pub fn mark_atomic(&mut self, range: Range<u64>) {
        self.add(range, ATOMIC);
    }

    pub fn forget_atomics(&mut self, range: Range<u64>) {
        self.remove(range, ATOMIC);
    }

    fn remove(&mut self, range: Range<u64>, bits: Taint) {
        self.for_pages_with_room(&range, |shadow, page, slot| {
            let (part, (taint, held)) = (within(page, &range), shadow.pages[slot].planes());
            taint[part.clone()].iter_mut().for_each(|byte| *byte &= !bits);
            if part.len() == PAGE_BYTES && bits == !0 && !holds_any(held) {
                shadow.slots.remove(&page);
                shadow.unused_slots.push(slot);
                shadow.remember(page, PUBLIC_SLOT);
            }
        });
    }

    /// Visits each such page of `range`, with its slot.
    fn for_pages_with_room(&mut self, range: &Range<u64>, mut visit: impl FnMut(&mut Self, u64, usize)) {
        let pages = pages_of(range);
        // A mapping may span terabytes.
        if pages.end - pages.start > self.slots.len() as u64 {
            let present =
                self.slots.iter().map(|(&page, &slot)| (page, slot)).filter(|it| pages.contains(&it.0));
            return Vec::from_iter(present).into_iter().for_each(|(page, slot)| visit(self, page, slot));
        }
        for page in pages {
            match self.slot(page) {
                PUBLIC_SLOT => {}
                slot => visit(self, page, slot),
            }
        }
    }

    /// Gives the bytes at `to` the taint of those in `from`, which become public.
    pub fn move_pages(&mut self, from: Range<u64>, to: u64) {
        if from.start == to {
            return;
        }
        let mut moved = Vec::new();
        self.for_pages_with_room(&from, |shadow, page, slot| {
            let part = within(page, &from);
            let distance = page * PAGE_BYTES as u64 + part.start as u64 - from.start;
            moved.push((
                to.wrapping_add(distance),
                shadow.pages[slot].taint()[part.clone()].to_vec(),
                shadow.pages[slot].bits_mut()[part].to_vec(),
            ));
        });
        self.fill(span(to, from.end - from.start), PUBLIC);
        self.fill(from, PUBLIC);
        for (address, taint, bits) in
            moved.iter().filter(|(_, taint, _)| taint.iter().any(|&byte| byte != PUBLIC))
        {
            let (range, mut done) = (span(*address, taint.len() as u64), 0);
            for page in pages_of(&range) {
                let part = within(page, &range);
                self.writable(page)[part.clone()].copy_from_slice(&taint[done..][..part.len()]);
                let slot = self.slot(page);
                self.pages[slot].bits_mut()[part.clone()].copy_from_slice(&bits[done..][..part.len()]);
                done += part.len();
            }
        }
    }

    #[inline(always)]
    fn slot(&mut self, page: u64) -> usize {
        let cached = &self.cache[page as usize % CACHED_PAGES];
        if cached.start == page * PAGE_BYTES as u64 { cached.slot } else { self.look_up(page) }
    }

    fn remember(&mut self, page: u64, slot: usize) {
        let taint = self.pages[slot].0.as_mut_ptr().expose_provenance() as u64;
        self.cache[page as usize % CACHED_PAGES] =
            CachedPage { start: page * PAGE_BYTES as u64, taint, slot };
    }

    #[cold]
    fn look_up(&mut self, page: u64) -> usize {
        let slot = self.slots.get(&page).copied().unwrap_or(PUBLIC_SLOT);
        self.remember(page, slot);
        slot
    }

    fn writable(&mut self, page: u64) -> &mut [Taint] {
        let mut slot = self.slot(page);
        if slot == PUBLIC_SLOT {
            slot = self.unused_slots.pop().unwrap_or_else(|| {
                self.pages.push(Page(boxed(PUBLIC)));
                self.pages.len() - 1
            });
            self.slots.insert(page, slot);
            self.remember(page, slot);
        }
        self.pages[slot].planes().0
    }

    /// Includes the mark.
    pub fn raw_byte(&mut self, address: u64) -> Taint {
        let (page, offset) = split(address);
        let slot = self.slot(page);
        self.pages[slot].taint()[offset]
    }

    #[cold]
    fn bytes_across_pages<const BYTES: usize>(&mut self, address: u64) -> [Taint; BYTES] {
        std::array::from_fn(|index| self.raw_byte(address.wrapping_add(index as u64)))
    }

    #[cold]
    fn store_bytewise(&mut self, address: u64, bytes: usize, taint: u64) -> Overwritten {
        let mut all = PUBLIC;
        for (index, new) in taint.to_le_bytes().into_iter().enumerate().take(bytes) {
            let address = address.wrapping_add(index as u64);
            let old = self.raw_byte(address);
            all |= old;
            if old | new != PUBLIC {
                let (page, offset) = split(address);
                self.writable(page)[offset] = new;
                self.hold(page, offset..offset + 1, new);
            }
        }
        Overwritten(all.into())
    }
}

#[test]
fn moved_taint_keeps_its_place_in_the_mapping() {
    use super::{SECRET, WIDE};
    let (mut memory, from, to) = (Shadow::default(), 0x1_e000, 0x5_f000);
    memory.fill(span(from + 0xfff, 0x1002), SECRET);
    memory.fill(span(from + 0x4000, 1), WIDE);
    memory.fill(span(to, 0x4000), WIDE);
    memory.move_pages(span(from, 0x4000), to);
    let moved = [0xffe, 0xfff, 0x1000, 0x2000, 0x2001].map(|offset| memory.byte(to + offset));
    assert_eq!(moved, [PUBLIC, SECRET, SECRET, SECRET, PUBLIC]);
    assert_eq!((memory.union(span(from, 0x4000)), memory.byte(from + 0x4000)), (PUBLIC, WIDE));
}

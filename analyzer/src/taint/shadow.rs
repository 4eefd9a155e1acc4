//! The taint of a process's memory. Only pages that have held some take room.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{PUBLIC, Taint, low_bytes, repeat, union};

/// Marks a byte that a locked instruction or a futex call has used. Loads do not see it.
const ATOMIC: Taint = 0x80;

const PAGE_BYTES: usize = 4096;
const CACHED_PAGES: usize = 1024;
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

#[derive(Clone)]
pub struct Shadow {
    pages: Vec<[Taint; PAGE_BYTES]>,
    /// For each of `pages`, all the taint that was written there since `take_held`.
    held: Vec<[Taint; PAGE_BYTES]>,
    slots: FxHashMap<u64, usize>,
    unused_slots: Vec<usize>,
    /// Page numbers and their slots, direct-mapped.
    cache: Box<[(u64, usize); CACHED_PAGES]>,
}

impl Default for Shadow {
    fn default() -> Self {
        Self {
            pages: vec![[PUBLIC; PAGE_BYTES]],
            held: vec![[PUBLIC; PAGE_BYTES]],
            slots: FxHashMap::default(),
            unused_slots: Vec::new(),
            cache: Box::new([(u64::MAX, PUBLIC_SLOT); CACHED_PAGES]),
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

fn holds_any(taint: &[Taint]) -> bool {
    taint.iter().fold(PUBLIC, |all, byte| all | byte) != PUBLIC
}

impl Shadow {
    /// The taint of up to eight bytes.
    #[inline(always)]
    pub fn load(&mut self, address: u64, bytes: usize) -> u64 {
        let (page, offset) = split(address);
        let slot = self.slot(page);
        let word = match self.pages[slot][offset..].first_chunk() {
            Some(&word) => u64::from_le_bytes(word),
            None => self.load_across_pages(address),
        };
        word & low_bytes(bytes) & !repeat(ATOMIC)
    }

    /// Sets the taint of up to eight bytes, and returns what they held.
    #[inline(always)]
    pub fn store(&mut self, address: u64, bytes: usize, taint: u64) -> Overwritten {
        let (page, offset) = split(address);
        let mask = low_bytes(bytes);
        let slot = self.slot(page);
        match self.pages[slot][offset..].first_chunk_mut() {
            Some(_) if slot == PUBLIC_SLOT && taint & mask == 0 => Overwritten(0),
            Some(word) if slot != PUBLIC_SLOT => {
                let old = u64::from_le_bytes(*word);
                *word = (old & !mask | taint & mask).to_le_bytes();
                if taint & mask != 0
                    && let Some(held) = self.held[slot][offset..].first_chunk_mut()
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
                all |= self.pages[slot][within(page, &range)].iter().fold(PUBLIC, |all, byte| all | byte);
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

    fn hold(&mut self, page: u64, part: Range<usize>, taint: Taint) {
        let slot = self.slot(page);
        self.held[slot][part].iter_mut().for_each(|byte| *byte |= taint & !ATOMIC);
    }

    /// Whether a secret was written to `range`, wiped or not, since this was last asked.
    pub fn take_held(&mut self, range: Range<u64>) -> bool {
        let mut was_held = false;
        for page in self.pages_with_room(&range) {
            let held = &mut self.held[self.slots[&page]][within(page, &range)];
            was_held |= holds_any(held);
            held.fill(PUBLIC);
        }
        was_held
    }

    /// The addresses of the processor's pages in `range` for which `take_held` would be true.
    pub fn held_pages(&self, range: &Range<u64>) -> Vec<u64> {
        const PROCESSOR_PAGE: usize = 4096;
        let parts = self.pages_with_room(range).into_iter().flat_map(|page| {
            let addresses = (page * PAGE_BYTES as u64..).step_by(PROCESSOR_PAGE);
            self.held[self.slots[&page]].chunks(PROCESSOR_PAGE).zip(addresses)
        });
        parts.filter(|(held, address)| range.contains(address) && holds_any(held)).map(|it| it.1).collect()
    }

    fn pages_with_room(&self, range: &Range<u64>) -> Vec<u64> {
        let pages = pages_of(range);
        // A mapping may span terabytes.
        if pages.end - pages.start > self.slots.len() as u64 {
            self.slots.keys().copied().filter(|page| pages.contains(page)).collect()
        } else {
            pages.filter(|page| self.slots.contains_key(page)).collect()
        }
    }

    pub fn mark_atomic(&mut self, range: Range<u64>) {
        self.add(range, ATOMIC);
    }

    pub fn forget_atomics(&mut self, range: Range<u64>) {
        self.remove(range, ATOMIC);
    }

    fn remove(&mut self, range: Range<u64>, bits: Taint) {
        let pages = pages_of(&range);
        // A mapping may span terabytes.
        if pages.end - pages.start > self.slots.len() as u64 {
            let present: Vec<u64> = self.slots.keys().copied().filter(|page| pages.contains(page)).collect();
            present.into_iter().for_each(|page| self.remove_in_page(page, &range, bits));
        } else {
            pages.for_each(|page| self.remove_in_page(page, &range, bits));
        }
    }

    fn remove_in_page(&mut self, page: u64, range: &Range<u64>, bits: Taint) {
        let (slot, part) = (self.slot(page), within(page, range));
        if slot == PUBLIC_SLOT {
            return;
        }
        self.pages[slot][part.clone()].iter_mut().for_each(|byte| *byte &= !bits);
        if part.len() == PAGE_BYTES && bits == !0 && !holds_any(&self.held[slot]) {
            self.slots.remove(&page);
            self.unused_slots.push(slot);
            self.cache[page as usize % CACHED_PAGES] = (page, PUBLIC_SLOT);
        }
    }

    /// Gives the pages at `to` the taint of those in `from`, which become public.
    pub fn move_pages(&mut self, from: Range<u64>, to: u64) {
        let pages = pages_of(&from);
        let moved: Vec<_> = self.slots.extract_if(|page, _| pages.contains(page)).collect();
        self.cache.fill((u64::MAX, PUBLIC_SLOT));
        self.fill(to..to.saturating_add(from.end - from.start), PUBLIC);
        self.slots.extend(moved.into_iter().map(|(page, slot)| (page - pages.start + split(to).0, slot)));
        self.cache.fill((u64::MAX, PUBLIC_SLOT));
    }

    #[inline(always)]
    fn slot(&mut self, page: u64) -> usize {
        match self.cache[page as usize % CACHED_PAGES] {
            (cached, slot) if cached == page => slot,
            _ => self.look_up(page),
        }
    }

    #[cold]
    fn look_up(&mut self, page: u64) -> usize {
        let slot = self.slots.get(&page).copied().unwrap_or(PUBLIC_SLOT);
        self.cache[page as usize % CACHED_PAGES] = (page, slot);
        slot
    }

    fn writable(&mut self, page: u64) -> &mut [Taint; PAGE_BYTES] {
        let mut slot = self.slot(page);
        if slot == PUBLIC_SLOT {
            slot = self.unused_slots.pop().unwrap_or_else(|| {
                self.pages.push([PUBLIC; PAGE_BYTES]);
                self.held.push([PUBLIC; PAGE_BYTES]);
                self.pages.len() - 1
            });
            self.slots.insert(page, slot);
            self.cache[page as usize % CACHED_PAGES] = (page, slot);
        }
        &mut self.pages[slot]
    }

    fn raw_byte(&mut self, address: u64) -> Taint {
        let (page, offset) = split(address);
        let slot = self.slot(page);
        self.pages[slot][offset]
    }

    #[cold]
    fn load_across_pages(&mut self, address: u64) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.raw_byte(address.wrapping_add(index as u64))))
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

//! Finds where secrets have lived: in which static pages, in whose heap blocks, and in what else.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use tacit_profile::{Area, Place, Profile};

use crate::modules::Layout;
use crate::taint::{PUBLIC, Shadow, span};

/// A call of the allocator. Zero stands for no block.
#[derive(Clone, Copy)]
pub struct HeapCall {
    pub released: u64,
    pub bytes: u64,
}

/// What is known so far, of one process or of all.
#[derive(Clone, Default)]
pub struct Residents {
    areas: BTreeSet<Area>,
    pages: BTreeSet<Place>,
    /// Calls of the allocator, and whether any of their blocks held a secret.
    allocations: BTreeMap<Place, bool>,
}

/// The memory of one process that belongs to no module.
#[derive(Clone, Default)]
pub struct Residence {
    /// By address: each live block's end, and the call that made it.
    blocks: BTreeMap<u64, (u64, Option<Place>)>,
    /// Later ones override earlier ones.
    mappings: Vec<(Range<u64>, Area)>,
    heap: Option<Range<u64>>,
    found: Residents,
}

impl Residents {
    fn note_allocation(&mut self, site: Option<Place>, held_secret: bool) {
        self.areas.extend(held_secret.then_some(Area::Heap));
        if let Some(site) = site {
            *self.allocations.entry(site).or_default() |= held_secret;
        }
    }

    /// Adds what a process that has ended leaves behind.
    pub fn add(&mut self, mut layout: Layout, memory: &mut Shadow) {
        layout.vacate(0..u64::MAX, memory);
        let found = layout.residence.found;
        self.areas.extend(found.areas);
        self.pages.extend(found.pages);
        found.allocations.into_iter().for_each(|(site, held)| self.note_allocation(Some(site), held));
    }

    pub fn export(self, profile: &mut Profile) {
        profile.secret_areas = self.areas;
        for Place(module, page) in self.pages {
            profile.modules[module].secret_pages.insert(page);
        }
        for (Place(module, call), held_secret) in self.allocations {
            profile.modules[module].allocations.insert(call, held_secret);
        }
    }
}

impl Residence {
    pub fn map(&mut self, range: Range<u64>, area: Area) {
        self.mappings.retain(|(old, _)| old.start < range.start || range.end < old.end);
        self.mappings.push((range, area));
    }

    pub fn move_break(&mut self, end: u64) {
        let heap = self.heap.get_or_insert(end..end);
        heap.end = heap.end.max(end);
    }

    /// All that the program did not ask the kernel for is its first stack.
    pub fn area_of(&self, address: u64) -> Area {
        if self.heap.as_ref().is_some_and(|heap| heap.contains(&address)) {
            return Area::Heap;
        }
        self.mappings.iter().rev().find(|it| it.0.contains(&address)).map_or(Area::Stack, |it| it.1)
    }

    fn release(&mut self, block: u64, memory: &mut Shadow) {
        if let Some((end, site)) = self.blocks.remove(&block) {
            self.found.note_allocation(site, memory.take_held(block..end));
        }
    }
}

impl Layout {
    fn place_of(&self, address: u64) -> Option<Place> {
        let placement = self.at(address)?;
        Some(Place(placement.module?, address.wrapping_sub(placement.bias)))
    }

    /// Follows a call of the allocator, from `call_site`, that has returned `result`.
    pub fn finish_heap_call(&mut self, call: HeapCall, call_site: u64, result: u64, memory: &mut Shadow) {
        let (site, residence) = (self.place_of(call_site), &mut self.residence);
        if call.bytes == 0 || result != 0 {
            residence.release(call.released, memory);
        }
        if call.bytes == 0 || result == 0 {
            return;
        }
        // One allocator function may have got the block from another.
        residence.release(result, memory);
        let block = span(result, call.bytes);
        let was_used = memory.take_held(block.clone());
        residence.found.areas.extend(was_used.then_some(Area::Heap));
        let inherits_secret = call.released != 0 && memory.union(block.clone()) != PUBLIC;
        residence.found.note_allocation(site, inherits_secret);
        residence.blocks.insert(result, (block.end, site));
    }

    /// Settles what lived in memory that is about to be unmapped.
    pub fn vacate(&mut self, range: Range<u64>, memory: &mut Shadow) {
        let blocks: Vec<u64> = self.residence.blocks.range(range.clone()).map(|(&start, _)| start).collect();
        blocks.into_iter().for_each(|block| self.residence.release(block, memory));
        for page in memory.held_pages(&range) {
            match self.place_of(page) {
                Some(place) => self.residence.found.pages.insert(place),
                None => self.residence.found.areas.insert(self.residence.area_of(page)),
            };
        }
        memory.take_held(range);
    }
}

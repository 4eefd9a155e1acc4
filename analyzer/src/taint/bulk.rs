//! Instructions whose extent only a run tells: string instructions, and saves of the extended state.

use std::ops::Range;

use super::address::captured;
use super::machine::{Machine, Stored};
use super::registers::{
    ARITHMETIC_FLAGS, DIRECTION_FLAG, FLAGS, MXCSR, RAX, RCX, RDI, RSI, VECTORS, Word, X87,
};
use super::summary::{Access, Spread, StringKind, StringOp};
use super::{PUBLIC, Taint, WIDE, low_bytes, repeat, span, union};

const X87_COMPONENT: u64 = 1;
const SSE_COMPONENT: u64 = 2;
const AVX_COMPONENT: u64 = 4;
/// The standard and the compacted layout agree this far.
const XMM_OFFSET: u64 = 160;
const HEADER: Range<u64> = 512..528;
const YMM_HIGH_OFFSET: u64 = 576;

/// Where a string instruction's elements lie, relative to its first.
#[derive(Clone, Copy)]
struct Extent {
    element: u64,
    count: u64,
    is_backwards: bool,
}

impl Extent {
    fn range(self, first: u64) -> Range<u64> {
        let bytes = self.count.saturating_mul(self.element);
        span(
            if self.is_backwards { first.wrapping_add(self.element).wrapping_sub(bytes) } else { first },
            bytes,
        )
    }

    fn offsets(self) -> impl Iterator<Item = u64> {
        let step = if self.is_backwards { self.element.wrapping_neg() } else { self.element };
        (0..self.count).map(move |index| index.wrapping_mul(step))
    }
}

/// Each part of a save area: the word of its taint, its offset and its size.
fn state_parts(components: u64) -> impl Iterator<Item = (Word, u64, u64)> {
    let halves = |component, first_word, offset| {
        (0..32)
            .map(move |it: u8| (component, (first_word + it / 2 * 4 + it % 2, offset + 8 * u64::from(it), 8)))
    };
    [
        (X87_COMPONENT, (X87, 0, 24)),
        (X87_COMPONENT, (X87, 32, 128)),
        (SSE_COMPONENT | AVX_COMPONENT, (MXCSR, 24, 8)),
    ]
    .into_iter()
    .chain(halves(SSE_COMPONENT, VECTORS, XMM_OFFSET))
    .chain(halves(AVX_COMPONENT, VECTORS + 2, YMM_HIGH_OFFSET))
    .filter_map(move |(component, part)| (components & component != 0).then_some(part))
}

impl Machine<'_> {
    pub(super) fn string(&mut self, op: StringOp, source: &Access, destination: &Access) {
        let mut extent = Extent { element: source.bytes.into(), count: 1, is_backwards: false };
        // What decides which elements the instruction touches.
        let mut control = union(self.registers[FLAGS] & DIRECTION_FLAG);
        if let Some(repeat) = op.repeat {
            let [before, after] = repeat.count.map(|word| captured(self.words, word));
            extent.count =
                before.wrapping_sub(after) & if source.address.is_32_bit { 0xffff_ffff } else { !0 };
            extent.is_backwards =
                captured(self.words, repeat.pointer[1]) < captured(self.words, repeat.pointer[0]);
            control |= union(self.registers[RCX]);
            if self.registers[RCX] != 0 {
                self.observed.length = Some((source.site, union(self.registers[RCX])));
            }
        }
        let (from, to) = (source.address.resolve(self.words), destination.address.resolve(self.words));
        let accumulator = self.registers[RAX] & low_bytes(extent.element as usize);

        match op.kind {
            StringKind::Move => {
                let copied = self.load_union(source, extent.range(from));
                let gained = self.gained_by_copy(source, from) | control & WIDE;
                self.store_elements(destination, extent, gained, copied, |machine, offset| {
                    machine.memory.load(from.wrapping_add(offset), extent.element as usize)
                });
            }
            StringKind::Store => {
                self.store_elements(destination, extent, control & WIDE, union(accumulator), |_, _| {
                    accumulator
                });
            }
            StringKind::Load => {
                let loaded = repeat(self.load_union(source, extent.range(from)) | control);
                let mask = low_bytes(extent.element as usize);
                let kept = if op.repeat.is_some() { !0 } else { !mask };
                let extended = if extent.element == 4 && op.repeat.is_some() { repeat(control) } else { 0 };
                self.registers[RAX] = self.registers[RAX] & kept | loaded & mask | extended;
            }
            StringKind::Compare | StringKind::Scan => {
                let mut outcome = control | self.load_union(destination, extent.range(to));
                outcome |= match op.kind {
                    StringKind::Compare => self.load_union(source, extent.range(from)),
                    _ => union(accumulator),
                };
                let kept = if extent.count == 0 { !0 } else { !ARITHMETIC_FLAGS };
                self.registers[FLAGS] = self.registers[FLAGS] & kept | repeat(outcome) & ARITHMETIC_FLAGS;
                if op.repeat.is_some() {
                    control = outcome;
                    self.registers[RCX] = repeat(outcome);
                }
            }
        }
        if op.repeat.is_some() {
            self.branch(control, source.site);
        }
        let pointers: &[Word] = match op.kind {
            StringKind::Move | StringKind::Compare => &[RSI, RDI],
            StringKind::Load => &[RSI],
            StringKind::Store | StringKind::Scan => &[RDI],
        };
        for &pointer in pointers {
            self.registers[pointer] = Spread::Upwards.apply(self.registers[pointer] | u64::from(control));
        }
    }

    /// Like `taint_through_address`, without counting the access a second time.
    fn gained_by_copy(&mut self, source: &Access, address: u64) -> Taint {
        let (counted, leaks) = (self.counts[usize::from(source.site)], self.observed.leaks.len());
        let gained = self.taint_through_address(source, address);
        self.counts[usize::from(source.site)] = counted;
        self.observed.leaks.truncate(leaks);
        gained
    }

    fn store_elements(
        &mut self,
        access: &Access,
        extent: Extent,
        gained: Taint,
        elements: Taint,
        element_at: impl Fn(&mut Self, u64) -> u64,
    ) {
        let first = access.address.resolve(self.words);
        let gained = gained | self.address_taint(access) & WIDE;
        let stored = self.about_to_store(&extent.range(first), gained | elements);
        let is_secret = elements != PUBLIC;
        if is_secret {
            // One element at a time, as the CPU does, because the ranges may overlap.
            for offset in extent.offsets() {
                let taint = element_at(self, offset) | repeat(gained);
                self.memory.store(first.wrapping_add(offset), extent.element as usize, taint);
            }
        } else {
            self.memory.fill(extent.range(first), gained);
        }
        if gained != PUBLIC || is_secret && extent.count > 0 {
            self.stored_secret(access, extent.range(first), stored);
        }
    }

    fn components(&self, eax: Option<u16>) -> u64 {
        eax.map_or(X87_COMPONENT | SSE_COMPONENT, |word| captured(self.words, word))
    }

    pub(super) fn save_state(&mut self, access: &Access, eax: Option<u16>) {
        let area = access.address.resolve(self.words);
        let gained = self.address_taint(access) & WIDE;
        let (mut all, saved) = (gained, span(area, XMM_OFFSET + 256));
        let over = self.memory.union(saved.clone());
        for (word, offset, bytes) in state_parts(self.components(eax)) {
            let taint = self.registers[word] | repeat(gained);
            all |= union(taint);
            if word < FLAGS {
                self.memory.store(area.wrapping_add(offset), 8, taint);
            } else {
                self.memory.fill(span(area.wrapping_add(offset), bytes), union(taint));
            }
        }
        if eax.is_some() {
            self.memory.fill(span(area.wrapping_add(HEADER.start), HEADER.end - HEADER.start), gained);
        }
        if all != PUBLIC {
            self.stored_secret(access, saved, Stored { taint: all, secret_bytes: u64::MAX, over });
        }
    }

    pub(super) fn restore_state(&mut self, access: &Access, eax: Option<u16>) {
        let area = access.address.resolve(self.words);
        let gained = self.address_taint(access) & WIDE;
        state_parts(self.components(eax)).for_each(|(word, ..)| self.registers[word] = repeat(gained));
        let mut all = 0;
        for (word, offset, bytes) in state_parts(self.components(eax)) {
            let address = area.wrapping_add(offset);
            self.registers[word] |= if word < FLAGS {
                self.memory.load(address, 8)
            } else {
                repeat(self.memory.union(span(address, bytes)))
            };
            all |= self.registers[word];
        }
        self.loaded(access, all);
    }
}

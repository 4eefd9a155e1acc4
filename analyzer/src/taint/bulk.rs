//! Instructions whose extent only a run tells: string instructions, and saves of the extended state.

use std::ops::Range;

use tacit_profile::Kind;

use super::address::captured;
use super::machine::{Machine, Stored};
use super::registers::{
    ARITHMETIC_FLAGS, BITS, DIRECTION_FLAG, FLAGS, MXCSR, OPMASKS, RAX, RCX, RDI, RSI, VECTOR_WORDS, VECTORS,
    Word, X87, vector_bytes,
};
use super::summary::{Access, Spread, StringKind, StringOp};
use super::{PUBLIC, Taint, WIDE, low_bytes, repeat, span, union};

const X87_COMPONENT: u64 = 1;
const SSE_COMPONENT: u64 = 2;
const AVX_COMPONENT: u64 = 4;
const OPMASK_COMPONENT: u64 = 0x20;
const ZMM_HIGH_COMPONENT: u64 = 0x40;
const MORE_ZMM_COMPONENT: u64 = 0x80;
/// The standard and the compacted layout agree this far.
const XMM_OFFSET: u64 = 160;
const HEADER: Range<u64> = 512..528;
const EXTENSIONS_OFFSET: u64 = 576;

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
///
/// The later components are taken to lie as in the compacted layout, which is the smallest. Where they really lie
/// further on, their taint is restored all the same.
fn state_parts(components: u64) -> impl Iterator<Item = (Word, u64, u64)> {
    let present =
        components & if vector_bytes() > 32 { !0 } else { X87_COMPONENT | SSE_COMPONENT | AVX_COMPONENT };
    let of_vectors = |registers: Range<Word>, words: Range<Word>| -> Vec<Word> {
        registers
            .flat_map(|number| words.clone().map(move |word| VECTORS + VECTOR_WORDS * number + word))
            .collect()
    };
    let laid_out = |words: Vec<Word>, start: u64| {
        words.into_iter().zip((start..).step_by(8)).map(|(word, at)| (word, at, 8))
    };
    let extensions = [
        (AVX_COMPONENT, of_vectors(0..16, 2..4)),
        (OPMASK_COMPONENT, (OPMASKS..OPMASKS + 8).collect()),
        (ZMM_HIGH_COMPONENT, of_vectors(0..16, 4..8)),
        (MORE_ZMM_COMPONENT, of_vectors(16..32, 0..8)),
    ];
    let extensions =
        extensions.into_iter().filter(|(component, _)| present & component != 0).flat_map(|(_, words)| words);
    [
        (X87_COMPONENT, (X87, 0, 24)),
        (X87_COMPONENT, (X87, 32, 128)),
        (SSE_COMPONENT | AVX_COMPONENT, (MXCSR, 24, 8)),
    ]
    .into_iter()
    .chain(laid_out(of_vectors(0..16, 0..2), XMM_OFFSET).map(|part| (SSE_COMPONENT, part)))
    .filter_map(move |(component, part)| (present & component != 0).then_some(part))
    .chain(laid_out(extensions.collect(), EXTENSIONS_OFFSET))
}

/// The taint of up to eight bytes, and their secret bits.
#[derive(Clone, Copy)]
struct Element {
    taint: u64,
    bits: u64,
}

const fn all_if(bits: u64) -> u64 {
    if bits == 0 { 0 } else { !0 }
}

impl Machine<'_> {
    pub(super) fn string(&mut self, op: StringOp, source: &Access, destination: &Access) {
        [RAX, RCX, RSI, RDI, FLAGS].into_iter().for_each(|word| self.registers.trim(word));
        let mut extent = Extent { element: source.bytes.into(), count: 1, is_backwards: false };
        // What decides which elements the instruction touches.
        let mut control = union(self.registers[FLAGS] & DIRECTION_FLAG);
        let mut control_bits = self.registers[BITS + FLAGS] & DIRECTION_FLAG;
        if let Some(repeat) = op.repeat {
            let [before, after] = repeat.count.map(|word| captured(self.words, word));
            extent.count =
                before.wrapping_sub(after) & if source.address.is_32_bit { 0xffff_ffff } else { !0 };
            extent.is_backwards =
                captured(self.words, repeat.pointer[1]) < captured(self.words, repeat.pointer[0]);
            control |= union(self.registers[RCX]);
            control_bits |= self.registers[BITS + RCX];
            if self.registers[if self.gates.by_bits() { BITS + RCX } else { RCX }] != 0 {
                self.observed.length = Some((source.site, union(self.registers[RCX])));
            }
        }
        let (from, to) = (source.address.resolve(self.words), destination.address.resolve(self.words));
        let mask = low_bytes(extent.element as usize);
        let accumulator =
            Element { taint: self.registers[RAX] & mask, bits: self.registers[BITS + RAX] & mask };

        match op.kind {
            StringKind::Move => {
                let gained_bits = self.bits_through_address(source, from);
                let copied = self.load_union(source, extent.range(from));
                let gained = self.gained_by_copy(source, from) | control & WIDE;
                self.store_elements(destination, extent, gained, copied, |machine, offset| {
                    let (address, bytes) = (from.wrapping_add(offset), extent.element as usize);
                    let bits = machine.memory.load_bits(address, bytes) | gained_bits;
                    Element { taint: machine.memory.load(address, bytes), bits }
                });
            }
            StringKind::Store => {
                self.store_elements(destination, extent, control & WIDE, union(accumulator.taint), |_, _| {
                    accumulator
                });
            }
            StringKind::Load => {
                let bits = all_if(self.any_bits(source, extent.range(from)) | control_bits);
                let loaded = repeat(self.load_union(source, extent.range(from)) | control);
                let kept = if op.repeat.is_some() { !0 } else { !mask };
                let extended = if extent.element == 4 && op.repeat.is_some() { !0 } else { 0 };
                self.registers[RAX] = self.registers[RAX] & kept | loaded & mask | extended & repeat(control);
                self.registers[BITS + RAX] = self.registers[BITS + RAX] & kept | bits & (mask | extended);
            }
            StringKind::Compare | StringKind::Scan => {
                let mut bits = control_bits | self.any_bits(destination, extent.range(to));
                let mut outcome = control | self.load_union(destination, extent.range(to));
                if op.kind == StringKind::Compare {
                    bits |= self.any_bits(source, extent.range(from));
                    outcome |= self.load_union(source, extent.range(from));
                } else {
                    bits |= accumulator.bits;
                    outcome |= union(accumulator.taint);
                }
                let kept = if extent.count == 0 { !0 } else { !ARITHMETIC_FLAGS };
                self.registers[FLAGS] = self.registers[FLAGS] & kept | repeat(outcome) & ARITHMETIC_FLAGS;
                self.registers[BITS + FLAGS] =
                    self.registers[BITS + FLAGS] & kept | all_if(bits) & ARITHMETIC_FLAGS;
                if op.repeat.is_some() {
                    (control, control_bits) = (outcome, bits);
                    (self.registers[RCX], self.registers[BITS + RCX]) = (repeat(outcome), all_if(bits));
                }
            }
        }
        if op.repeat.is_some() {
            self.gates.open_if(control_bits, Kind::Branch, source.site);
            self.branch(control, source.site);
        }
        let pointers: &[Word] = match op.kind {
            StringKind::Move | StringKind::Compare => &[RSI, RDI],
            StringKind::Load => &[RSI],
            StringKind::Store | StringKind::Scan => &[RDI],
        };
        for &pointer in pointers {
            self.registers[pointer] = Spread::Upwards.apply(self.registers[pointer] | u64::from(control));
            self.registers[BITS + pointer] =
                Spread::Carry.apply(self.registers[BITS + pointer] | all_if(control_bits));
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
        element_at: impl Fn(&mut Self, u64) -> Element,
    ) {
        let first = access.address.resolve(self.words);
        self.address_bits(access);
        let gained = gained | self.address_taint(access) & WIDE;
        let stored = self.about_to_store(&extent.range(first), gained | elements);
        let is_secret = elements != PUBLIC;
        if is_secret {
            // One element at a time, as the CPU does, because the ranges may overlap.
            for offset in extent.offsets() {
                let element = element_at(self, offset);
                let element = Element { taint: element.taint | repeat(gained), ..element };
                self.store_element(access, first.wrapping_add(offset), extent.element as usize, element);
            }
        } else {
            self.memory.fill(extent.range(first), gained);
        }
        if gained != PUBLIC || is_secret && extent.count > 0 {
            self.stored_secret(access, extent.range(first), stored);
        }
    }

    fn store_element(&mut self, access: &Access, address: u64, bytes: usize, element: Element) {
        self.memory.store(address, bytes, element.taint);
        if self.gates.by_bits() {
            self.memory.store_bits(address, bytes, element.bits);
            self.gates.open_if(element.bits, Kind::Collision, access.site);
        }
    }

    fn components(&self, eax: Option<u16>) -> u64 {
        eax.map_or(X87_COMPONENT | SSE_COMPONENT, |word| captured(self.words, word))
    }

    pub(super) fn save_state(&mut self, access: &Access, eax: Option<u16>) {
        let area = access.address.resolve(self.words);
        self.address_bits(access);
        let gained = self.address_taint(access) & WIDE;
        let (mut all, saved) = (gained, span(area, XMM_OFFSET + 256));
        let over = self.memory.union(saved.clone());
        for (word, offset, bytes) in state_parts(self.components(eax)) {
            let mut element = Element {
                taint: self.registers[word] | repeat(gained),
                bits: self.registers.secret_bits(word),
            };
            all |= union(element.taint);
            if word > FLAGS {
                element = Element { taint: repeat(union(element.taint)), bits: all_if(element.bits) };
            }
            for at in (offset..offset + bytes).step_by(8) {
                self.store_element(access, area.wrapping_add(at), 8, element);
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
        self.address_bits(access);
        let gained = self.address_taint(access) & WIDE;
        for (word, ..) in state_parts(self.components(eax)) {
            (self.registers[word], self.registers[BITS + word]) = (repeat(gained), 0);
        }
        let mut all = 0;
        for (word, offset, bytes) in state_parts(self.components(eax)) {
            let part = span(area.wrapping_add(offset), bytes);
            let (taint, bits) = if word < FLAGS {
                (self.memory.load(part.start, 8), self.memory.load_bits(part.start, 8))
            } else {
                (repeat(self.memory.union(part.clone())), self.memory.first_secret(part).map_or(0, |_| !0))
            };
            self.registers[word] |= taint;
            self.registers[BITS + word] |= bits;
            all |= self.registers[word];
        }
        self.loaded(access, all);
    }
}

//! Rules for the vector instructions that compute, or that access memory by element.

use crate::taint::address::Field;
use crate::taint::builder::{Builder, writes};
use crate::taint::registers::{ALWAYS_PUBLIC, MXCSR, Span, VECTORS, Word};
use crate::taint::summary::{Access, Flow, Op, Spread};

impl Builder<'_> {
    pub(super) fn lanes(&mut self, width: usize) {
        let sources = self.effective_sources();
        let result = self.mix_lanes(self.size(0), width, &sources);
        self.write(0, result);
    }

    fn mix_lanes(&mut self, len: usize, width: usize, sources: &[Span]) -> Span {
        let result = self.temporary(len);
        let spread = match width {
            1 => Spread::None,
            2 => Spread::Within2,
            4 => Spread::Within4,
            _ => Spread::All,
        };
        let lane_words = width.div_ceil(8) as Word;
        for first in (0..(len / 8) as Word).step_by(lane_words.into()) {
            let to = result.word() + first;
            let mut inputs =
                sources.iter().flat_map(|it| (0..lane_words).map(move |word| it.word() + first + word));
            let mut keep = 0;
            while let Some(a) = inputs.next().or((keep == 0).then_some(ALWAYS_PUBLIC)) {
                self.flow(Flow {
                    b: inputs.next().unwrap_or(ALWAYS_PUBLIC),
                    spread,
                    keep,
                    ..Flow::new(to, a)
                });
                keep = !0;
            }
            (1..lane_words).for_each(|word| self.flow(Flow::new(to + word, to)));
        }
        result
    }

    pub(super) fn move_mask(&mut self, width: usize) {
        let value = self.read(1);
        let result = self.temporary(4);
        for (index, (word, _)) in value.words().enumerate() {
            let (put, keep) = (0xff << (index / width * 8), if index == 0 { 0 } else { !0 });
            self.flow(Flow { spread: Spread::All, put, keep, ..Flow::new(result.word(), word) });
        }
        self.write(0, result);
    }

    /// The mask's value is unknown, so each element may be the old one or the loaded one.
    pub(super) fn gather(&mut self) {
        let [memory] = self.info.used_memory() else { return };
        let Some(indices) = Span::of(memory.index()) else { return };
        let (index_bytes, element) = (memory.vsib_size() as usize, memory.memory_size().size());
        let count = (indices.len / index_bytes).min(self.size(0) / element);
        let (first_word, common) = (self.captured(memory.index()), self.describe(memory));

        let mut loaded = Vec::new();
        for offset in (0..count).map(|lane| lane * index_bytes) {
            let mut access = common;
            access.address.field = Some(Field {
                word: first_word.saturating_add((offset / 8) as u16),
                low_bit: (offset % 8 * 8) as u8,
                bits: index_bytes as u8 * 8,
                is_signed: true,
                scale: memory.scale() as u8,
            });
            access.depends_on[1] = self.arrange(index_bytes, |index| indices.byte(offset + index)).word();
            let (access, value) = (self.add_access(access), self.temporary(element));
            self.emit(Op::Load { to: value.word(), access });
            loaded.push(value);
        }
        let loaded = self.arrange(count * element, |index| loaded[index / element].byte(index % element));
        let (old, mask) = (self.read(0), self.read(2));
        let result = self.mix_lanes(loaded.len, element, &[loaded, old, mask]);
        self.write(0, result);
        self.write(2, result.part(0, 0));
    }

    /// The mask's value is unknown, so a store may leave each element as it was.
    pub(super) fn masked_move(&mut self, width: usize) {
        let [memory] = self.info.used_memory() else { return };
        let sources = [self.read(1), self.read(2)];
        let value = self.mix_lanes(sources[0].len, width, &sources);
        if !writes(memory.access()) {
            return self.write(0, value);
        }
        let whole = self.describe(memory);
        let piece = width.max(4);
        for offset in (0..value.len).step_by(piece) {
            let mut access = Access { bytes: piece as u16, ..whole };
            access.address.displacement = whole.address.displacement.wrapping_add(offset as u64);
            let from = self.arrange(piece, |index| value.byte(offset + index)).word();
            let access = self.add_access(access);
            self.emit(Op::StoreUnion { from, access, is_certain: false });
        }
    }

    pub(super) fn zero_vectors(&mut self, from_byte: usize) {
        for register in 0..16 {
            for (word, _) in Span::at(VECTORS + 4 * register, 32).part(from_byte, 32 - from_byte).words() {
                self.flow(Flow::new(word, ALWAYS_PUBLIC));
            }
        }
    }

    pub(super) fn load_mxcsr(&mut self) {
        let value = self.load();
        self.flow(Flow { spread: Spread::All, ..Flow::new(MXCSR, value.word()) });
    }

    pub(super) fn store_mxcsr(&mut self) {
        self.store(Span::at(MXCSR, 4));
    }
}

//! Rules for the vector instructions that compute.

use crate::taint::builder::Builder;
use crate::taint::registers::{ALWAYS_PUBLIC, MXCSR, Span, VECTOR_WORDS, VECTORS, Word, vector_bytes};
use crate::taint::summary::{Flow, Spread};

impl Builder<'_> {
    /// A `width` of zero is for logic, in which not even the bits of a byte mix.
    pub(super) fn lanes(&mut self, width: usize) {
        let sources = self.effective_sources();
        let is_to_opmask = self.register(0).is_some_and(|register| register.is_k());
        let mut result = self.mix_lanes(self.size(is_to_opmask.into()), width, &sources);
        if is_to_opmask {
            result = self.signs_of(result, width);
        }
        self.write(0, result);
    }

    fn mix_lanes(&mut self, len: usize, width: usize, sources: &[Span]) -> Span {
        let result = self.temporary(len);
        let spread = if width == 0 { Spread::None } else { Spread::within(width) };
        let lane_words = width.div_ceil(8).max(1) as Word;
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

    /// A word with one bit for each element of `value`: its top one.
    fn signs_of(&mut self, value: Span, width: usize) -> Span {
        let result = self.temporary(8);
        for (index, (word, _)) in value.words().enumerate() {
            let flow = Flow { keep: if index == 0 { 0 } else { !0 }, ..Flow::new(result.word(), word) };
            self.flow(if self.is_for_bits {
                Flow { spread: Spread::Signs(width as u8), rotate: (index * 8 / width) as u8, ..flow }
            } else {
                Flow { spread: Spread::All, put: 0xff << (index / width * 8), ..flow }
            });
        }
        result
    }

    pub(super) fn move_mask(&mut self, width: usize) {
        let value = self.read(1);
        let result = self.signs_of(value, width);
        self.write(0, result);
    }

    pub(super) fn zero_vectors(&mut self, from_byte: usize) {
        for register in 0..16 {
            let whole = Span::at(VECTORS + VECTOR_WORDS * register, vector_bytes());
            for (word, _) in whole.part(from_byte, whole.len - from_byte).words() {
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

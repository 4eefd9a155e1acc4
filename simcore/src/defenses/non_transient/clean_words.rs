//! The cache's taint bits: for each 8 bytes of a marked line, whether they are known to be public.
//!
//! The bits lie in a table beside the caches. A line's tag says whether they are still with it, which
//! they are not once it has left the last cache.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::memory::{Caches, LINE, Level};

const HAS_BITS: u32 = 1 << 9;
const WORD: u64 = 8;

#[derive(Default)]
pub struct CleanWords(FxHashMap<u64, u8>);

/// The words of `line` that `bytes` touch, and those that they fill.
fn words_of(line: u64, bytes: &Range<u64>) -> (u8, u8) {
    let offset = |address: u64| address.saturating_sub(line * LINE).min(LINE);
    let (start, end) = (offset(bytes.start), offset(bytes.end));
    let between = |first: u64, last: u64| (((1u16 << last) - 1) & !((1 << first) - 1)) as u8;
    (between(start / WORD, end.div_ceil(WORD)), between(start.div_ceil(WORD), end / WORD))
}

pub fn lines_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / LINE..bytes.end.div_ceil(LINE)
}

impl CleanWords {
    /// A public store to part of a word says nothing of the rest.
    pub fn store(&mut self, line: u64, bytes: &Range<u64>, is_tainted: bool) {
        let (clean, (touched, filled)) = (self.0.entry(line).or_default(), words_of(line, bytes));
        *clean = if is_tainted { *clean & !touched } else { *clean | filled };
    }

    /// Gives bits to a line of the L1D that has none. They start as tainted.
    pub fn attach(&mut self, caches: &mut Caches, line: u64) {
        if let Some(tag) = caches.tag_mut(Level::L1D, line).filter(|tag| tag.bits & HAS_BITS == 0) {
            tag.bits |= HAS_BITS;
            self.0.remove(&line);
        }
    }

    pub fn are_attached(caches: &mut Caches, line: u64) -> bool {
        caches.tag_mut(Level::L1D, line).is_some_and(|tag| tag.bits & HAS_BITS != 0)
    }

    pub fn holds(&self, line: u64, bytes: &Range<u64>) -> bool {
        self.0.get(&line).is_some_and(|clean| words_of(line, bytes).0 & !clean == 0)
    }

    pub fn forget(&mut self, bytes: &Range<u64>) {
        let lines = lines_of(bytes);
        let forget = |line: u64, clean: &mut u8| *clean &= !words_of(line, bytes).0;
        if lines.end - lines.start > self.0.len() as u64 {
            self.0
                .iter_mut()
                .filter(|(line, _)| lines.contains(line))
                .for_each(|(&line, clean)| forget(line, clean));
        } else {
            lines.for_each(|line| self.0.get_mut(&line).into_iter().for_each(|clean| forget(line, clean)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::CleanWords;

    #[test]
    fn only_whole_public_words_are_clean() {
        let mut words = CleanWords::default();
        words.store(1, &(68..92), false);
        assert!(words.holds(1, &(72..88)));
        assert!(!words.holds(1, &(68..72)) && !words.holds(1, &(88..92)));
        words.store(1, &(73..74), false);
        assert!(words.holds(1, &(72..80)));
        words.store(1, &(87..88), true);
        assert!(words.holds(1, &(72..80)) && !words.holds(1, &(80..81)));
        words.forget(&(0..1 << 40));
        assert!(!words.holds(1, &(72..80)));
    }
}

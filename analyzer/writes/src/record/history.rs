//! The recent contents of each written block. They stay in this process's memory.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::WINDOW;
use crate::file::{BlockWrite, Outcome};

const PAGE_BYTES: u64 = 4096;
const BLOCKS_PER_PAGE: u64 = 256;

/// For each block, its contents from the oldest to the present one.
type Page = [Vec<u128>; BLOCKS_PER_PAGE as usize];

#[derive(Default)]
pub struct History {
    pages: FxHashMap<u64, Box<Page>>,
}

/// The window counts writes, not distinct contents, so a coincidence does not move it.
fn remember(contents: &mut Vec<u128>, content: u128) {
    if contents.len() == WINDOW {
        contents.remove(0);
    }
    contents.push(content);
}

fn differing_bytes(a: u128, b: u128) -> u8 {
    const LOW_BITS: u128 = u128::from_ne_bytes([0x7f; 16]);
    let difference = a ^ b;
    ((((difference & LOW_BITS) + LOW_BITS) | difference) & !LOW_BITS).count_ones() as u8
}

impl History {
    /// Returns the write's outcome, and its [`BlockWrite::miss`] if `measures_miss`.
    pub fn write(&mut self, block: u64, before: u128, after: u128, measures_miss: bool) -> (Outcome, u8) {
        let page = self
            .pages
            .entry(block / BLOCKS_PER_PAGE)
            .or_insert_with(|| Box::new([const { Vec::new() }; BLOCKS_PER_PAGE as usize]));
        let contents = &mut page[(block % BLOCKS_PER_PAGE) as usize];
        // The first write, or the first since the kernel or another process wrote here.
        if contents.last() != Some(&before) {
            remember(contents, before);
        }
        let (outcome, missed) = if after == before {
            (Outcome::Stayed, &[][..])
        } else if contents.contains(&after) {
            (Outcome::Returned, &[before][..])
        } else {
            (Outcome::Changed, &contents[..])
        };
        let misses = missed.iter().filter(|_| measures_miss).map(|&content| differing_bytes(content, after));
        let miss = misses.fold(BlockWrite::FAR_MISS, u8::min);
        remember(contents, after);
        (outcome, miss)
    }

    /// For memory that was unmapped or replaced: new frames encrypt differently.
    pub fn forget(&mut self, bytes: Range<u64>) {
        let pages = bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES);
        if pages.end - pages.start < self.pages.len() as u64 {
            pages.for_each(|page| drop(self.pages.remove(&page)));
        } else {
            self.pages.retain(|page, _| !pages.contains(page));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The outcome of writing zero again after `between` other contents.
    fn return_after(between: u128) -> Outcome {
        let mut history = History::default();
        for content in 0..between {
            assert_eq!(history.write(7, content, content + 1, false).0, Outcome::Changed);
        }
        history.write(7, between, 0, false).0
    }

    #[test]
    fn the_window_has_its_stated_size() {
        assert_eq!(return_after(0), Outcome::Stayed);
        assert_eq!(return_after(1), Outcome::Returned);
        assert_eq!(return_after(WINDOW as u128 - 1), Outcome::Returned);
        assert_eq!(return_after(WINDOW as u128), Outcome::Changed);
    }

    #[test]
    fn a_miss_is_the_distance_to_the_nearest_content() {
        let mut history = History::default();
        assert_eq!(history.write(0, 0, u128::MAX, true), (Outcome::Changed, BlockWrite::FAR_MISS));
        assert_eq!(history.write(0, u128::MAX, 0x80 << 120 | 1, true), (Outcome::Changed, 2));
    }

    #[test]
    fn contents_that_others_wrote_count_until_the_page_is_unmapped() {
        let mut history = History::default();
        history.write(300, 1, 2, false);
        history.write(300, 3, 4, false);
        assert_eq!(history.write(300, 4, 3, false).0, Outcome::Returned);
        history.forget(4096..4097);
        assert_eq!(history.write(300, 3, 4, false).0, Outcome::Changed);
    }
}

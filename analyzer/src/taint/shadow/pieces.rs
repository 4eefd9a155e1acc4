//! What replays need of the shadow: sixteen bytes at a time, and the pages' addresses.

use super::{CachedPage, PUBLIC_SLOT, Shadow, split};
use crate::taint::PUBLIC;

pub const PIECE_BYTES: usize = size_of::<u128>();

impl Shadow {
    /// The taint and marks of sixteen bytes.
    #[inline(always)]
    pub fn piece(&mut self, address: u64) -> u128 {
        let (page, offset) = split(address);
        let slot = self.slot(page);
        u128::from_le_bytes(match self.pages[slot].taint()[offset..].first_chunk() {
            Some(&piece) => piece,
            None => self.bytes_across_pages(address),
        })
    }

    /// Replaces the taint and marks of those of sixteen bytes that `mask` selects, and adds to what they held.
    #[inline(always)]
    pub fn patch_piece(&mut self, address: u64, mask: u128, taint: u128, held: u128) {
        let (page, offset) = split(address);
        let slot = self.slot(page);
        let (all_taint, all_held) = self.pages[slot].planes();
        match (all_taint[offset..].first_chunk_mut(), all_held[offset..].first_chunk_mut()) {
            (Some(_), _) if slot == PUBLIC_SLOT && taint | held == 0 => {}
            (Some(piece), Some(was_held)) if slot != PUBLIC_SLOT => {
                *piece = (u128::from_le_bytes(*piece) & !mask | taint).to_le_bytes();
                *was_held = (u128::from_le_bytes(*was_held) | held).to_le_bytes();
            }
            _ => self.patch_bytewise(address, [mask, taint, held].map(u128::to_le_bytes)),
        }
    }

    #[cold]
    fn patch_bytewise(&mut self, address: u64, [mask, taint, held]: [[u8; PIECE_BYTES]; 3]) {
        for index in 0..PIECE_BYTES {
            let address = address.wrapping_add(index as u64);
            let old = self.raw_byte(address);
            if old | taint[index] | held[index] != PUBLIC {
                let (page, offset) = split(address);
                self.writable(page)[offset] = old & !mask[index] | taint[index];
                self.hold(page, offset..offset + 1, held[index]);
            }
        }
    }

    /// Compiled replays may write the pages until the next call of any method.
    #[inline(always)]
    pub fn cached_pages(&mut self) -> *const CachedPage {
        self.cache.as_ptr()
    }

    /// The address of the page that stands for every one without taint. It must stay public.
    #[inline(always)]
    pub fn public_page(&self) -> u64 {
        self.pages[PUBLIC_SLOT].taint().as_ptr().addr() as u64
    }
}

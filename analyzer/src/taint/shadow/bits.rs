//! The plane of the shadow that says which bits of each byte are secret.

use std::ops::Range;

use super::{BITS_OFFSET, PAGE_BYTES, PUBLIC_SLOT, Shadow, pages_of, split, within};
use crate::taint::bits::meaningful;
use crate::taint::{NARROW, Taint, low_bytes};

impl Shadow {
    /// Gives `range` this taint, in all its bits.
    pub fn classify(&mut self, range: Range<u64>, taint: Taint) {
        self.fill(range.clone(), taint);
        for page in pages_of(&range).filter(|_| taint & NARROW != 0) {
            let slot = self.slot(page);
            self.pages[slot].bits_mut()[within(page, &range)].fill(!0);
        }
    }

    /// Takes the narrow taint from `range`, and leaves the wide one.
    pub fn excuse(&mut self, range: Range<u64>) {
        self.remove(range, NARROW);
    }

    /// The secret bits of up to eight bytes.
    #[inline(always)]
    pub fn load_bits(&mut self, address: u64, bytes: usize) -> u64 {
        match meaningful(self.load(address, bytes)) {
            0 => 0,
            meaningful => u64::from_le_bytes(self.raw_bits(address)) & meaningful,
        }
    }

    /// The bits as they are stored, whether they mean anything or not.
    #[inline(always)]
    pub fn raw_bits<const BYTES: usize>(&mut self, address: u64) -> [u8; BYTES] {
        let (page, offset) = split(address);
        let slot = self.slot(page);
        match self.pages[slot].bits_mut()[offset..].first_chunk() {
            Some(&bits) => bits,
            None => std::array::from_fn(|index| {
                let (page, offset) = split(address.wrapping_add(index as u64));
                let slot = self.slot(page);
                self.pages[slot].bits_mut()[offset]
            }),
        }
    }

    /// Sets the secret bits of up to eight bytes. They mean something once the bytes have narrow taint.
    #[inline(always)]
    pub fn store_bits(&mut self, address: u64, bytes: usize, bits: u64) {
        let ((page, offset), mask) = (split(address), low_bytes(bytes));
        let slot = self.slot(page);
        match self.pages[slot].bits_mut()[offset..].first_chunk_mut() {
            Some(_) if slot == PUBLIC_SLOT && bits & mask == 0 => {}
            Some(word) if slot != PUBLIC_SLOT => {
                *word = (u64::from_le_bytes(*word) & !mask | bits & mask).to_le_bytes()
            }
            _ => self.store_bits_bytewise(address, &bits.to_le_bytes()[..bytes.min(8)]),
        }
    }

    #[cold]
    fn store_bits_bytewise(&mut self, start: u64, bits: &[u8]) {
        for (index, &bits) in bits.iter().enumerate() {
            let (page, offset) = split(start.wrapping_add(index as u64));
            if bits != 0 || self.slot(page) != PUBLIC_SLOT {
                self.writable(page);
                let slot = self.slot(page);
                self.pages[slot].bits_mut()[offset] = bits;
            }
        }
    }

    /// Replaces the bits of those of sixteen bytes that `mask` selects.
    #[inline(always)]
    pub fn patch_bits(&mut self, address: u64, mask: u128, bits: u128) {
        let bytes = (u128::from_le_bytes(self.raw_bits(address)) & !mask | bits).to_le_bytes();
        for (offset, word) in (0..).step_by(8).zip(bytes.as_chunks().0) {
            self.store_bits(address.wrapping_add(offset), 8, u64::from_le_bytes(*word));
        }
    }

    /// The address of the first byte in `range` with a secret bit.
    pub fn first_secret(&mut self, range: Range<u64>) -> Option<u64> {
        let mut first: Option<u64> = None;
        self.for_pages_with_room(&range, |shadow, page, slot| {
            let (whole, mut part) = (&shadow.pages[slot].0, within(page, &range));
            let found = part.find(|&at| whole[at] & NARROW != 0 && whole[BITS_OFFSET + at] != 0);
            let address = found.map(|offset| page * PAGE_BYTES as u64 + offset as u64);
            first = first.into_iter().chain(address).min();
        });
        first
    }
}

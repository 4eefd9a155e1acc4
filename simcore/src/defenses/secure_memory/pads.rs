//! AES-128 in counter mode, as the engine applies it to a 64-byte block.

use aes::Aes128;
use aes::cipher::{BlockEncrypt, KeyInit};

use super::counters::PageCounters;
use super::layout::BLOCKS_PER_PAGE;

pub type Bytes = [u8; 64];

pub struct Pads(Aes128);

impl Pads {
    pub fn new(key: [u8; 16]) -> Self {
        Self(Aes128::new(&key.into()))
    }

    /// Encrypts, or decrypts.
    pub fn add(&self, block: u64, counters: &PageCounters, mut bytes: Bytes) -> Bytes {
        for (part, chunk) in (0..).zip(bytes.chunks_mut(16)) {
            let mut pad = (nonce(block, counters) | part).to_le_bytes().into();
            self.0.encrypt_block(&mut pad);
            chunk.iter_mut().zip(pad).for_each(|(byte, pad)| *byte ^= pad);
        }
        bytes
    }
}

/// The page's counter, the address and the block's counter, over two bits for a pad's four parts.
pub fn nonce(block: u64, counters: &PageCounters) -> u128 {
    let own = counters.blocks[(block % BLOCKS_PER_PAGE) as usize];
    u128::from(counters.page) << 64 | u128::from(block) << 9 | u128::from(own) << 2
}

//! The bytes in DRAM, under AES-128 in counter mode, with HMAC-SHA-256 cut to 8 bytes for MACs and
//! for the Bonsai Merkle tree. It knows no caches and no time: every check goes up to the root.

use hmac::digest::KeyInit;
use hmac::{Hmac, Mac};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustc_hash::FxHashMap;
use sha2::Sha256;

use crate::defenses::secure_memory::counters::PageCounters;
use crate::defenses::secure_memory::layout::{ARITY, BLOCKS_PER_PAGE, page_around};
use crate::defenses::secure_memory::pads::{Bytes, Pads, nonce};

type Node = [u64; ARITY as usize];

/// Sets MACs apart from the hashes of the tree, which start with their level.
const DATA_DOMAIN: u8 = 0xff;

/// The check that a block failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    Mac,
    Tree,
}

#[derive(Clone, Copy)]
pub struct Sealed {
    pub ciphertext: Bytes,
    pub mac: u64,
}

/// The public fields are off the chip, where an attacker can change them.
pub struct Image {
    pub blocks: FxHashMap<u64, Sealed>,
    /// By page. Absent counters and nodes are zeros, whose hash is zero: the tree needs no setting up.
    pub counters: FxHashMap<u64, PageCounters>,
    pub nodes: FxHashMap<(u8, u64), Node>,
    root: Node,
    levels: u8,
    pads: Pads,
    hasher: Hmac<Sha256>,
}

impl Image {
    /// `levels` counts the counters and not the root.
    pub fn new(levels: u8, seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let (cipher_key, hash_key): ([u8; 16], [u8; 64]) = (random.random(), random.random());
        let (pads, hasher) = (Pads::new(cipher_key), KeyInit::new(&hash_key.into()));
        let (blocks, counters, nodes) = Default::default();
        Self { blocks, counters, nodes, root: Node::default(), levels, pads, hasher }
    }

    pub fn counters_of(&self, block: u64) -> PageCounters {
        self.counters.get(&(block / BLOCKS_PER_PAGE)).copied().unwrap_or_default()
    }

    /// Gives a block its first contents, as loading the program would have.
    pub fn load(&mut self, block: u64, plaintext: impl FnOnce() -> Bytes) {
        if !self.blocks.contains_key(&block) {
            self.seal(block, &self.counters_of(block), plaintext());
        }
    }

    /// What the engine makes of a loaded block, genuine or not.
    pub fn decrypt(&self, block: u64) -> Bytes {
        self.pads.add(block, &self.counters_of(block), self.blocks[&block].ciphertext)
    }

    pub fn verify(&self, block: u64) -> Result<(), Check> {
        let counters = self.counters_of(block);
        if self.blocks.get(&block).is_some_and(|it| it.mac != self.mac(block, &counters, &it.ciphertext)) {
            return Err(Check::Mac);
        }
        let (mut index, mut child) = (block / BLOCKS_PER_PAGE, counters.to_bytes());
        for level in 0..self.levels {
            let parent = *self.node(level + 1, index / ARITY);
            if parent[(index % ARITY) as usize] != self.hash_child(level, index, &child) {
                return Err(Check::Tree);
            }
            (index, child) = (index / ARITY, bytemuck::cast(parent));
        }
        Ok(())
    }

    /// All that a write builds on is verified first, so that it cannot make a forgery genuine: the
    /// block itself, as a write may be partial, and the page if that is encrypted again.
    pub fn write(&mut self, block: u64, plaintext: Bytes) -> Result<(), (u64, Check)> {
        self.verify(block).map_err(|check| (block, check))?;
        let mut counters = self.counters_of(block);
        if counters.advance(block) {
            let loaded: Vec<_> = page_around(block).filter(|it| self.blocks.contains_key(it)).collect();
            loaded.iter().try_for_each(|&it| self.verify(it).map_err(|check| (it, check)))?;
            for other in loaded.into_iter().filter(|&it| it != block) {
                self.seal(other, &counters, self.decrypt(other));
            }
        }
        self.seal(block, &counters, plaintext);
        let (mut index, mut child) = (block / BLOCKS_PER_PAGE, counters.to_bytes());
        self.counters.insert(index, counters);
        for level in 0..self.levels {
            let hash = self.hash_child(level, index, &child);
            let parent = match level + 1 == self.levels {
                true => &mut self.root,
                false => self.nodes.entry((level + 1, index / ARITY)).or_default(),
            };
            parent[(index % ARITY) as usize] = hash;
            (index, child) = (index / ARITY, bytemuck::cast(*parent));
        }
        Ok(())
    }

    fn node(&self, level: u8, index: u64) -> &Node {
        if level == self.levels { &self.root } else { self.nodes.get(&(level, index)).unwrap_or(&[0; 8]) }
    }

    fn seal(&mut self, block: u64, counters: &PageCounters, plaintext: Bytes) {
        let ciphertext = self.pads.add(block, counters, plaintext);
        self.blocks.insert(block, Sealed { ciphertext, mac: self.mac(block, counters, &ciphertext) });
    }

    fn mac(&self, block: u64, counters: &PageCounters, ciphertext: &Bytes) -> u64 {
        self.hash(DATA_DOMAIN, nonce(block, counters), ciphertext)
    }

    fn hash_child(&self, level: u8, index: u64, child: &Bytes) -> u64 {
        if *child == [0; 64] { 0 } else { self.hash(level, index.into(), child) }
    }

    fn hash(&self, domain: u8, position: u128, bytes: &Bytes) -> u64 {
        let hasher = self.hasher.clone().chain_update([domain]).chain_update(position.to_le_bytes());
        bytemuck::pod_read_unaligned(&hasher.chain_update(bytes).finalize().into_bytes()[..8])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const LEVELS: u8 = 7;
    const BLOCK: u64 = 0x12_3456;

    fn written() -> Image {
        let mut image = Image::new(LEVELS, 0);
        image.load(BLOCK + 1, || [2; 64]);
        image.write(BLOCK, [1; 64]).unwrap();
        image
    }

    #[test]
    fn no_pad_repeats_and_the_page_survives_overflows() {
        let (mut image, mut seen) = (written(), HashSet::new());
        for _ in 0..300 {
            image.write(BLOCK, [1; 64]).unwrap();
            assert!(image.blocks[&BLOCK].ciphertext.chunks(16).all(|it| seen.insert(it.to_vec())));
        }
        assert_eq!(image.counters_of(BLOCK).page, 2);
        assert_eq!([BLOCK, BLOCK + 1].map(|it| image.decrypt(it)), [[1; 64], [2; 64]]);
        assert_eq!([BLOCK, BLOCK + 1, 0].map(|it| image.verify(it)), [Ok(()); 3]);
    }

    #[test]
    fn every_flipped_bit_reaches_the_plaintext_and_fails_the_mac() {
        for bit in 0..512 {
            let (mut image, mut expected) = (written(), [1; 64]);
            image.blocks.get_mut(&BLOCK).unwrap().ciphertext[bit / 8] ^= 1 << (bit % 8);
            expected[bit / 8] ^= 1 << (bit % 8);
            assert_eq!((image.decrypt(BLOCK), image.verify(BLOCK)), (expected, Err(Check::Mac)));
        }
    }

    #[test]
    fn a_replay_fails_the_tree_however_much_of_the_tree_is_replayed() {
        for levels in 0..LEVELS {
            let (old, mut image) = (written(), written());
            image.write(BLOCK, [3; 64]).unwrap();
            (image.blocks, image.counters) = (old.blocks, old.counters);
            image.nodes.extend(old.nodes.into_iter().filter(|((level, _), _)| *level <= levels));
            assert_eq!((image.decrypt(BLOCK), image.verify(BLOCK)), ([1; 64], Err(Check::Tree)));
        }
    }

    #[test]
    fn reencryption_does_not_make_a_forgery_genuine() {
        let mut image = written();
        image.blocks.get_mut(&(BLOCK + 1)).unwrap().mac ^= 1;
        assert_eq!((0..128).try_for_each(|_| image.write(BLOCK, [1; 64])), Err((BLOCK + 1, Check::Mac)));
    }
}

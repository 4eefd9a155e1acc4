//! Which bytes of a file are SeMPE's two instructions.
//!
//! Compilers use `2e` too, in padding and as a branch hint, so only the listed places count.

use serde::{Deserialize, Serialize};

use crate::Record;

/// A conditional jump with [`DualPath::PREFIX`]: the paper's sJMP.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecureJump {
    /// That of the prefix.
    pub address: u64,
    /// The branch that it stands for, or zero for one that only serves the gates to the regions.
    pub original: u64,
}

/// The record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DualPath {
    /// Every sJMP of the file.
    pub jumps: Vec<SecureJump>,
    /// Where [`DualPath::END`], the paper's eosJMP, closes a region.
    pub ends: Vec<u64>,
}

impl DualPath {
    /// Makes a conditional jump secure. Today's processors ignore it.
    pub const PREFIX: u8 = 0x2e;
    /// A no-op on today's processors.
    pub const END: [u8; 2] = [Self::PREFIX, 0x90];
    /// The entries in the core's jump-back table.
    pub const MOST_DEPTH: usize = 30;
}

impl Record for DualPath {
    const KIND: &'static str = "dual-path";
    const VERSION: u32 = 1;

    fn check(&self) -> Result<(), &'static str> {
        if self.jumps.len() == self.ends.len() {
            Ok(())
        } else {
            Err("secure jumps and their ends do not pair up")
        }
    }
}

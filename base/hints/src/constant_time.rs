//! Says that a file has been repaired. No core needs to know, but `tacit inspect` does.

use serde::{Deserialize, Serialize};

use crate::Record;

/// The record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConstantTime {
    /// The instructions that leaked, and no longer do.
    pub repaired: Vec<u64>,
}

impl Record for ConstantTime {
    const KIND: &'static str = "constant-time";
    const VERSION: u32 = 1;
}

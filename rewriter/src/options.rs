//! What a user can choose about masking.

use serde::{Deserialize, Serialize};

/// How much of memory a secret store masks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Masks only the bytes that a store writes.
    Fast,
    /// As `Fast`, with a separate buffer that says which bytes are secret.
    Base,
    /// Gives every secret store at least 32 fresh mask bits.
    #[default]
    Enhanced,
}

/// Where fresh masks come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Generator {
    /// One AES round for each mask.
    #[default]
    Aes,
    /// xorshift128+.
    Xorshift,
    /// The processor's own generator, which is very slow.
    Rdrand,
}

/// How to mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// How much of memory a secret store masks.
    pub level: Level,
    /// Where fresh masks come from.
    pub generator: Generator,
    /// Treat every store as secret.
    pub mask_all: bool,
}

//! Taint through x86-64 instructions: for each byte, and where it is narrow, for each of its [`bits`].
//!
//! [`rules`] compiles a block once into a [`Summary`], and [`Machine`] applies that to the
//! [`Registers`] and the [`Shadow`] memory for each run. A [`Replay`] stands in for a run like an earlier one.

mod address;
mod bits;
mod builder;
mod bulk;
mod changes;
mod machine;
mod observed;
mod optimise;
mod read_only;
mod registers;
mod replay;
mod rules;
mod shadow;
mod summary;
#[cfg(test)]
mod tests;

pub use bits::Gates;
pub use machine::{Intrinsic, MAX_MARKED_BYTES, Machine, Scope};
pub use observed::{Leak, Observed, SiteCounts};
pub use read_only::ReadOnly;
pub use registers::Registers;
pub use replay::{
    Bases, Entry, Footprint, Frame, MAX_REPLAYS, Native, Outcome, Replay, ReplayId, Source, blunt_varying,
};
pub use rules::{Precision, Unsupported, compile};
pub use shadow::Shadow;
pub use summary::{Exit, Summary};

/// What one byte of the program's state may depend on. Eight of them make a `u64`.
pub type Taint = u8;

pub const PUBLIC: Taint = 0;
/// Depends on a secret in any way that data flow shows. Decides masking.
pub const WIDE: Taint = 1;
/// Like `WIDE`, but it crosses a load's address only into tables. Decides reports.
/// Each of its bits is a label, which says from which source the secret came.
pub const NARROW: Taint = 0x7e;
pub const LABELS: usize = NARROW.count_ones() as usize;
#[cfg(test)]
const SECRET: Taint = of_source(0);

/// The taint of a source's own bytes. The last label serves all sources that have none to themselves.
pub const fn of_source(index: usize) -> Taint {
    WIDE | 2 << if index < LABELS { index } else { LABELS - 1 }
}

/// The word whose eight bytes all have this taint.
pub const fn repeat(taint: Taint) -> u64 {
    taint as u64 * 0x0101_0101_0101_0101
}

/// The union of a word's eight bytes.
pub const fn union(mut word: u64) -> Taint {
    word |= word >> 32;
    word |= word >> 16;
    (word | word >> 8) as Taint
}

/// The addresses of `bytes` bytes, which a traced program may have placed anywhere.
pub fn span(address: u64, bytes: u64) -> std::ops::Range<u64> {
    address..address.saturating_add(bytes)
}

/// Selects the first `bytes` bytes of a word.
pub const fn low_bytes(bytes: usize) -> u64 {
    if bytes >= 8 { !0 } else { (1 << (8 * bytes)) - 1 }
}

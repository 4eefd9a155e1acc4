//! The marks that defences put on results, cache lines, pages and requests.

/// The core carries tags from inputs to results, and gives them no meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tag {
    /// Merged by OR. `defenses/mod.rs` says which bits belong to whom.
    pub bits: u32,
    /// Merged by taking the later, so that raising one threshold clears a mark everywhere at once.
    pub stamp: u32,
}

impl Tag {
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self { bits: self.bits | other.bits, stamp: self.stamp.max(other.stamp) }
    }
}

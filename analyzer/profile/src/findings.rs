//! The evidence that reports are made from: what leaked, from which secret, and under which calls.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// In the order in which reports rank them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A secret decided where control went.
    #[default]
    Branch,
    /// A secret decided which memory was accessed.
    Address,
    /// A secret was an operand of an instruction whose time depends on its operands.
    Latency,
    /// A secret write may repeat a block's earlier ciphertext.
    Collision,
}

impl Kind {
    /// Every kind, in order.
    pub const ALL: [Self; 4] = [Self::Branch, Self::Address, Self::Latency, Self::Collision];

    /// As reports and options spell it.
    pub fn name(self) -> &'static str {
        ["branch", "address", "latency", "collision"][self as usize]
    }
}

/// A module's index in the profile, and an address in that module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place(pub usize, pub u64);

/// An index into [`Profile::stacks`](crate::Profile::stacks).
pub type StackId = usize;

/// One instruction that leaked in one way, by the narrow taint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Finding {
    /// How it leaked.
    pub kind: Kind,
    /// In the module that lists it.
    pub address: u64,
    /// How often it did.
    pub count: u64,
    /// The sources of the taint, described for the user.
    pub secrets: BTreeSet<String>,
    /// How much of the count came under each stack. Only so many are kept, so some may be left over.
    pub stacks: BTreeMap<StackId, u64>,
    /// For a collision: the most secret bytes that one write held, up to 255.
    pub secret_bytes: u8,
    /// For a collision: whether it wrote over a secret.
    pub overwrites_secret: bool,
    /// For a collision: whether its block of code had just loaded from the same address.
    pub is_in_place: bool,
}

impl Finding {
    /// Adds another record of the same instruction and kind.
    pub fn merge(&mut self, other: Finding) {
        self.count = self.count.saturating_add(other.count);
        self.secrets.extend(other.secrets);
        for (stack, count) in other.stacks {
            let total = self.stacks.entry(stack).or_default();
            *total = total.saturating_add(count);
        }
        self.secret_bytes = self.secret_bytes.max(other.secret_bytes);
        self.overwrites_secret |= other.overwrites_secret;
        self.is_in_place |= other.is_in_place;
    }
}

/// Sorts findings by address, and leaves one for each instruction and kind.
pub fn consolidate(findings: &mut Vec<Finding>) {
    findings.sort_by_key(|finding| (finding.address, finding.kind));
    findings.dedup_by(|later, kept| {
        let is_same = (later.address, later.kind) == (kept.address, kept.kind);
        if is_same {
            kept.merge(std::mem::take(later));
        }
        is_same
    });
}

/// Where a secret first reached a length or a pointer, from which taint tends to spread.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Onset {
    /// What the secret reached.
    pub reached: Quantity,
    /// The secret's source, described for the user.
    pub secret: String,
    /// The instruction.
    pub place: Place,
    /// The calls in progress.
    pub stack: StackId,
}

/// Something that should stay public, and that taints much else once a secret reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantity {
    /// The count of a string instruction, or the size given to an allocator or to `memcpy` and its kin.
    Length,
    /// An address outside all read-only data, so not that of a constant table.
    Pointer,
}

//! What runs of a block are seen to do with secrets.

use tacit_profile::Kind;

use super::Taint;
use super::summary::Position;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SiteCounts {
    pub secret_stores: u64,
    pub secret_loads: u64,
    pub secret_branches: u64,
    pub secret_addresses: u64,
    /// Whether a branch depended on a secret, by the wide taint.
    pub branched_on_wide: bool,
    pub stored_to_atomic: bool,
    /// Whether a store that was a finding replaced a secret.
    pub overwrote_secret: bool,
}

impl SiteCounts {
    /// How much the counts have grown. The flags stay behind, as setting them once is enough.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            secret_stores: self.secret_stores - earlier.secret_stores,
            secret_loads: self.secret_loads - earlier.secret_loads,
            secret_branches: self.secret_branches - earlier.secret_branches,
            secret_addresses: self.secret_addresses - earlier.secret_addresses,
            ..Self::default()
        }
    }

    pub fn add(&mut self, one_run: &Self, runs: u64) {
        self.secret_stores += one_run.secret_stores * runs;
        self.secret_loads += one_run.secret_loads * runs;
        self.secret_branches += one_run.secret_branches * runs;
        self.secret_addresses += one_run.secret_addresses * runs;
    }
}

/// One execution of an instruction that gives a secret away, by the narrow taint.
#[derive(Clone, Copy, Debug)]
pub struct Leak {
    pub kind: Kind,
    pub site: Position,
    pub taint: Taint,
    /// Of the memory access, if the leak is one, and otherwise zero.
    pub address: u64,
    pub secret_bytes: u8,
}

impl Leak {
    #[inline(always)]
    pub fn new(kind: Kind, site: Position, taint: Taint) -> Self {
        Self { kind, site, taint, address: 0, secret_bytes: 0 }
    }
}

/// What a run adds for reports. The caller takes it out.
#[derive(Default)]
pub struct Observed {
    pub leaks: Vec<Leak>,
    /// The taint of all that was computed on or loaded. Saving and restoring a stale register is neither.
    pub used: u64,
    /// A repeated string instruction whose count had taint.
    pub length: Option<(Position, Taint)>,
}

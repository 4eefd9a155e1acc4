//! What the analyses so far have shown of a program and of its repairs. It only grows, so the rounds end.

use std::collections::{BTreeMap, BTreeSet};

use tacit_profile::Kind;

use crate::facts::procedures::{Node, Site};

/// An instruction, wherever it runs, or only where one call has it copied in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot {
    pub site: Site,
    pub call: Option<Site>,
}

impl Spot {
    pub fn anywhere(site: Site) -> Self {
        Self { site, call: None }
    }
}

/// What ends a loop that a secret can leave.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// A public test, as in a comparison that stops at the first difference or at the length.
    Public,
    /// Only a bound.
    Bound,
}

#[derive(Default)]
pub struct Knowledge {
    /// The instructions that leak.
    pub leaks: BTreeSet<(Kind, Spot)>,
    /// The calls to copy in: those of `memcmp` and its kin that leak, and those that pass a secret pointer.
    pub calls: BTreeSet<Site>,
    /// How often the start of an access's table turned out to be secret too.
    pub false_starts: BTreeMap<Spot, u32>,
    /// How often a table or a loop's bound turned out too small.
    pub overruns: BTreeMap<Spot, u32>,
    /// By the loop's first secret branch.
    pub endings: BTreeMap<Spot, Ending>,
    /// The instructions that ran in the original code, although no known way leads there but through their repair.
    pub entrances: BTreeSet<Site>,
    /// The procedures whose repairs ran too long, and are given up.
    pub too_costly: BTreeSet<Site>,
}

impl Knowledge {
    /// `call` is the one that the node's procedure is copied in for.
    pub fn has(&self, kind: Kind, module: usize, node: &Node, call: Option<Site>) -> bool {
        let sites = node.addresses.iter().map(|&address| Site { module, address });
        let mut spots = sites.flat_map(|site| [Spot::anywhere(site), Spot { site, call }]);
        spots.any(|spot| self.leaks.contains(&(kind, spot)))
    }

    pub fn overruns_of(&self, spot: Spot) -> u32 {
        self.overruns.get(&spot).copied().unwrap_or(0)
    }
}

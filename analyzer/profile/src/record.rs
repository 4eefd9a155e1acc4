//! A profile together with what its runs asked of the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Coverage, Error, Profile};

/// What a program did, of the things that a hardened copy might have to stop at.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Conduct {
    /// The number of each system call, with the code of its operation, such as an `ioctl`'s request.
    pub calls: BTreeSet<(u64, u64)>,
    /// The modules whose code or constants it made writable.
    pub modified_modules: BTreeSet<PathBuf>,
    /// The instructions that a signal handler had it skip, each as a module and an address.
    pub skipped_instructions: BTreeSet<(PathBuf, u64)>,
    /// The branches that depended on a secret by the wide taint, each as a module and an address.
    pub wide_branches: BTreeSet<(PathBuf, u64)>,
    /// Calls and jumps through pointers, by the module that they left and the one that they reached, each as the two
    /// addresses. A target that first came after a hundred runs may be missing.
    pub pointer_targets: BTreeMap<PathBuf, BTreeMap<PathBuf, BTreeSet<(u64, u64)>>>,
    /// By module, the blocks that ran once a secret had first shown in a branch, an address or a latency.
    pub blocks_after_leak: BTreeMap<PathBuf, BTreeSet<u64>>,
    /// The programs that looked for files by their own paths.
    pub self_locating: BTreeSet<PathBuf>,
    /// Whether it read or wrote its own memory through the kernel.
    pub reached_own_memory: bool,
    /// Whether a run is missing from the above, as in a profile from a Tacit that did not record them.
    pub is_incomplete: bool,
}

impl Conduct {
    /// For a run of which nothing was recorded.
    pub fn unknown() -> Self {
        Self { is_incomplete: true, ..Self::default() }
    }
}

/// What a profile's file holds.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// Where secrets went.
    pub profile: Profile,
    /// What the program asked of the kernel.
    pub conduct: Conduct,
    /// How much the runs covered.
    pub coverage: Coverage,
}

impl Record {
    /// Joins the two parts.
    pub fn new(profile: Profile, conduct: Conduct) -> Self {
        Self { profile, conduct, coverage: Coverage::default() }
    }

    /// The record of no run at all.
    pub fn untrained(program: PathBuf) -> Self {
        Self { profile: Profile { program, ..Profile::default() }, ..Self::default() }
    }

    /// Adds what `other` saw. After an error, `self` is unchanged.
    pub fn merge(&mut self, other: Self) -> Result<(), Error> {
        let coverage = Coverage::of_both([self, &other]);
        self.profile.merge(other.profile)?;
        self.coverage = coverage;
        let (ours, theirs) = (&mut self.conduct, other.conduct);
        ours.calls.extend(theirs.calls);
        ours.modified_modules.extend(theirs.modified_modules);
        ours.skipped_instructions.extend(theirs.skipped_instructions);
        ours.wide_branches.extend(theirs.wide_branches);
        for (caller, by_callee) in theirs.pointer_targets {
            let known = ours.pointer_targets.entry(caller).or_default();
            by_callee.into_iter().for_each(|(callee, edges)| known.entry(callee).or_default().extend(edges));
        }
        for (module, blocks) in theirs.blocks_after_leak {
            ours.blocks_after_leak.entry(module).or_default().extend(blocks);
        }
        ours.self_locating.extend(theirs.self_locating);
        ours.reached_own_memory |= theirs.reached_own_memory;
        ours.is_incomplete |= theirs.is_incomplete;
        Ok(())
    }
}

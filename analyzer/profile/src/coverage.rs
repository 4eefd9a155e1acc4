//! How much of a program a profile's runs have covered.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Profile, Record};

/// What the runs saw beyond one program on one processor, and what they could not keep.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Coverage {
    /// The levels of features that the program was shown, by name. None if the profile does not say.
    pub cpu_levels: BTreeSet<String>,
    /// The modules that ran instructions of AVX-512.
    pub avx512_modules: BTreeSet<PathBuf>,
    /// The other programs that were started, and analysed too.
    pub followed_programs: BTreeSet<PathBuf>,
    /// The modules that only those loaded.
    pub foreign_modules: BTreeSet<PathBuf>,
    /// How many call stacks of timing leaks lack their outer calls.
    pub shortened_stacks: u64,
}

impl Coverage {
    /// The coverage of two records together.
    pub(crate) fn of_both(records: [&Record; 2]) -> Self {
        let union =
            |part: fn(&Self) -> &BTreeSet<PathBuf>| part(&records[0].coverage) | part(&records[1].coverage);
        let mut foreign_modules = union(|it| &it.foreign_modules);
        for Record { profile, coverage, .. } in records {
            let own =
                profile.modules.iter().filter(|module| !coverage.foreign_modules.contains(&module.path));
            own.for_each(|module| _ = foreign_modules.remove(&module.path));
        }
        let [ours, theirs] = records.map(|record| &record.coverage);
        Self {
            cpu_levels: &ours.cpu_levels | &theirs.cpu_levels,
            avx512_modules: union(|it| &it.avx512_modules),
            followed_programs: union(|it| &it.followed_programs),
            foreign_modules,
            shortened_stacks: ours.shortened_stacks.saturating_add(theirs.shortened_stacks),
        }
    }
}

impl Record {
    /// Leaves the first program as if the others had not been followed. Call stacks go, as they may name any module.
    pub fn forget_followed_programs(&mut self) {
        let (Profile { modules, stacks, onsets, executed_programs, .. }, coverage) =
            (&mut self.profile, &mut self.coverage);
        if coverage.followed_programs.is_empty() {
            return;
        }
        executed_programs.append(&mut coverage.followed_programs);
        modules.retain(|module| !coverage.foreign_modules.remove(&module.path));
        modules.iter_mut().flat_map(|module| &mut module.findings).for_each(|finding| finding.stacks.clear());
        stacks.clear();
        onsets.clear();
    }
}

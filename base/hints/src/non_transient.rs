//! The record of `--defense non-transient`: which memory holds secrets. It lies in the program.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Record;

/// The unit in which memory is marked.
pub const PAGE_BYTES: u64 = 4096;
/// With this advice, `madvise` asks a kernel that knows ConTExT to mark pages. It answers 1.
pub const ADVICE: i32 = 0x4e43_4154;
/// How many modules one record may list.
pub const MOST_MODULES: usize = 128;
/// How many ranges of pages one record may list.
pub const MOST_RANGES: usize = 1024;

/// The record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SecretMemory {
    /// The program first, then each library that has secret pages or allocates.
    pub modules: Vec<ModuleSecrets>,
    /// Whether the stacks of all threads are marked.
    pub stacks: bool,
    /// Whether allocations go to a marked arena, but for those at public sites.
    pub arena: bool,
    /// Whether thread-local variables are marked.
    pub thread_storage: bool,
    /// What the program maps for itself.
    pub mappings: bool,
    /// All memory beside the program's own segments, where no start-up code can be more precise.
    pub all_other_memory: bool,
}

/// What to mark in one ELF file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModuleSecrets {
    /// The file's name.
    pub name: String,
    /// From its first segment to the end of its last.
    pub extent: Range<u64>,
    /// Whole pages, in order.
    pub pages: Vec<Range<u64>>,
    /// The calls of the allocator in the original whose blocks held a secret, and those whose did not.
    pub secret_sites: Vec<u64>,
    /// The calls whose blocks held none.
    pub public_sites: Vec<u64>,
}

impl SecretMemory {
    /// How many static pages are marked, in all modules.
    pub fn page_count(&self) -> u64 {
        let ranges = self.modules.iter().flat_map(|module| &module.pages);
        ranges.map(|range| (range.end - range.start) / PAGE_BYTES).sum()
    }

    /// What is marked beside static pages, for the user.
    pub fn areas(&self) -> Vec<&'static str> {
        let areas = [
            (self.stacks, "the stacks"),
            (self.arena, "a heap arena"),
            (self.thread_storage, "thread-local storage"),
            (self.mappings, "the program's own mappings"),
            (self.all_other_memory, "all memory outside the program's segments"),
        ];
        areas.into_iter().filter_map(|(is_marked, name)| is_marked.then_some(name)).collect()
    }

    /// Whether nothing at all is marked.
    pub fn is_empty(&self) -> bool {
        self.page_count() == 0 && self.areas().is_empty()
    }
}

impl Record for SecretMemory {
    const KIND: &'static str = "non-transient";
    const VERSION: u32 = 1;

    fn check(&self) -> Result<(), &'static str> {
        let ranges = || self.modules.iter().flat_map(|module| &module.pages);
        let is_sound = |range: &Range<u64>| {
            range.start < range.end
                && range.end < 1 << 32
                && (range.start | range.end).is_multiple_of(PAGE_BYTES)
        };
        if !(1..=MOST_MODULES).contains(&self.modules.len()) || ranges().count() > MOST_RANGES {
            Err("it lists no module, or too many modules or ranges")
        } else if !ranges().chain(self.modules.iter().map(|module| &module.extent)).all(is_sound) {
            Err("a range is not whole pages of a module")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_damaged_record_is_refused_or_usable() {
        let pages = vec![0x3000..0x5000, 0x9000..0xa000];
        let program =
            ModuleSecrets { extent: 0..0x10000, pages, secret_sites: vec![7], ..Default::default() };
        let sound = crate::encode(&SecretMemory { modules: vec![program], ..Default::default() });
        let (mut random, mut accepted) = (StdRng::seed_from_u64(6), 0);
        for _ in 0..5000 {
            let mut bytes = sound.clone();
            bytes[random.random_range(0..sound.len())] = random.random();
            if let Some(record) = crate::decode::<SecretMemory>(&bytes).ok().filter(|it| it.check().is_ok()) {
                assert!(!record.modules.is_empty() && record.page_count() < 1 << 30);
                accepted += 1;
            }
        }
        assert!((1..4000).contains(&accepted), "{accepted}");
    }
}

//! Brings metadata on chip through its cache, and checks it against the tree.
//!
//! A cached block is trusted, so a walk up the tree ends at the first one. The tree is updated
//! lazily: a changed block changes its parent only when it leaves the chip.

use super::agenda::StepId;
use super::{Engine, Step, Transfer};
use crate::config;
use crate::defenses::secure_memory::layout::Metadata;
use crate::memory::{LINE, Request};
use crate::sets::Sets;

/// The steps at whose ends a block is on the chip, and is known to be genuine.
#[derive(Clone, Copy, Default)]
pub struct Fetch {
    pub arrival: StepId,
    pub trust: StepId,
}

#[derive(Clone, Copy, Default)]
pub struct Cached {
    fetch: Fetch,
    /// What the block is, if it must be written back.
    changed: Option<Metadata>,
}

pub fn empty_cache(config: &config::SecureMemory) -> Option<Sets<Cached>> {
    let entries = config.cache_kilobytes * (1024 / LINE as u32);
    (entries != 0).then(|| Sets::new(entries, config.cache_ways))
}

impl Engine {
    /// `cause` is the program's request that needs the block.
    pub(super) fn read_metadata(&mut self, block: Metadata, cause: Request) -> Fetch {
        self.use_metadata(block, None, cause)
    }

    /// The same, for a block that changes when the step `change` ends.
    pub(super) fn change_metadata(&mut self, block: Metadata, change: StepId, cause: Request) -> Fetch {
        self.use_metadata(block, Some(change), cause)
    }

    fn use_metadata(&mut self, block: Metadata, change: Option<StepId>, cause: Request) -> Fetch {
        let mut evicted = Vec::new();
        let fetch = self.look_up(block, change, cause, &mut evicted);
        while let Some((block, ready)) = evicted.pop() {
            let hashed = self.write_metadata(block, &[ready], cause);
            if let Some(parent) = self.layout.parent(block) {
                self.look_up(parent, Some(hashed), cause, &mut evicted);
            }
        }
        fetch
    }

    /// Adds the changed blocks that it pushes out of the cache to `evicted`.
    fn look_up(
        &mut self,
        block: Metadata,
        change: Option<StepId>,
        cause: Request,
        evicted: &mut Vec<(Metadata, StepId)>,
    ) -> Fetch {
        let (line, changed) = (self.layout.line_of(block), change.map(|_| block));
        let is_kept = self.cache.is_some() && (block.holds_counters() || !self.config.cache_counters_only);
        if is_kept && let Some(cached) = self.cache.as_mut().and_then(|it| it.touch(line)) {
            cached.changed = cached.changed.or(changed);
            self.counts.metadata_hits += 1;
            return cached.fetch;
        }
        let written_through = change.filter(|_| !is_kept);
        let fetch = self.fetch(block, written_through, cause, evicted);
        if let Some(change) = written_through {
            self.write_metadata(block, &[change, fetch.trust], cause);
        } else if let Some(cache) = self.cache.as_mut().filter(|_| is_kept)
            && let Some((_, victim)) = cache.insert(line, Cached { fetch, changed })
        {
            evicted.extend(victim.changed.map(|it| (it, victim.fetch.trust)));
        }
        fetch
    }

    /// All the missing nodes of a path are read at once. The walk also passes `change` to the parent.
    fn fetch(
        &mut self,
        block: Metadata,
        change: Option<StepId>,
        cause: Request,
        evicted: &mut Vec<(Metadata, StepId)>,
    ) -> Fetch {
        *match block {
            Metadata::Macs { .. } => &mut self.counts.mac_reads,
            Metadata::Tree { level: 0, .. } => &mut self.counts.counter_reads,
            Metadata::Tree { .. } => &mut self.counts.tree_reads,
        } += 1;
        let read = Transfer::read(Request { line: self.layout.line_of(block), ..cause });
        // Without its counter, a line cannot even be decrypted.
        let step = if block.holds_counters() { Step::Demand(read) } else { Step::Background(read) };
        let arrival = self.agenda.add(step, &[]);
        if matches!(block, Metadata::Macs { .. }) {
            return Fetch { arrival, trust: arrival };
        }
        let hashed = self.agenda.add(Step::Hash, &[arrival]);
        let trust = match self.layout.parent(block) {
            Some(parent) => {
                let parent = self.look_up(parent, change, cause, evicted);
                self.agenda.add(Step::Compare, &[hashed, parent.trust])
            }
            None => hashed,
        };
        Fetch { arrival, trust }
    }

    /// Returns the step that gives a block of the tree its new hash.
    fn write_metadata(&mut self, block: Metadata, after: &[StepId], cause: Request) -> StepId {
        self.counts.metadata_writes += 1;
        let write = Transfer::write(Request { line: self.layout.line_of(block), ..cause });
        self.agenda.add(Step::Background(write), after);
        match block {
            Metadata::Macs { .. } => StepId::default(),
            Metadata::Tree { .. } => self.agenda.add(Step::Hash, after),
        }
    }

    /// Empties the cache at no cost, as an attacker who can wait would see it done.
    pub fn forget_metadata(&mut self) {
        self.cache = empty_cache(&self.config);
    }
}

//! Combines the profiles of several runs of one program.

use std::collections::HashMap;

use crate::{Block, Error, Module, Place, Profile, StackId, consolidate};

impl Profile {
    /// Adds what `other` saw. After an error, `self` is unchanged.
    pub fn merge(&mut self, mut other: Profile) -> Result<(), Error> {
        if other.program != self.program {
            return Err(Error::OtherProgram(self.program.clone(), other.program));
        }
        for theirs in &other.modules {
            if self.modules.iter().any(|ours| ours.path == theirs.path && ours.sha256 != theirs.sha256) {
                return Err(Error::ModuleChanged(theirs.path.clone()));
            }
        }
        self.adopt_stacks(&mut other);
        for onset in other.onsets {
            if !self.onsets.iter().any(|ours| (ours.reached, &ours.secret) == (onset.reached, &onset.secret))
            {
                self.onsets.push(onset);
            }
        }
        for theirs in other.modules {
            match self.modules.iter_mut().find(|ours| ours.path == theirs.path) {
                Some(ours) => ours.merge(theirs),
                None => self.modules.push(theirs),
            }
        }
        self.secret_syscalls.extend(other.secret_syscalls);
        self.unmasked_sources.extend(other.unmasked_sources);
        self.executed_programs.extend(other.executed_programs);
        self.secret_areas.extend(other.secret_areas);
        self.threaded |= other.threaded;
        self.ran_generated_code |= other.ran_generated_code;
        self.crashed_workers = self.crashed_workers.saturating_add(other.crashed_workers);
        Ok(())
    }

    /// Takes the stacks of `other`, and renumbers what refers to them and to modules as they will be here.
    fn adopt_stacks(&mut self, other: &mut Profile) {
        let mut paths: Vec<_> = self.modules.iter().map(|module| &module.path).collect();
        let mut modules = Vec::new();
        for theirs in &other.modules {
            modules.push(paths.iter().position(|&path| *path == theirs.path).unwrap_or_else(|| {
                paths.push(&theirs.path);
                paths.len() - 1
            }));
        }
        let renumber = |Place(module, address)| Place(modules[module], address);
        let mut known: HashMap<Vec<Place>, StackId> = self.stacks.iter().cloned().zip(0..).collect();
        let mut ids = Vec::new();
        for stack in other.stacks.drain(..) {
            ids.push(*known.entry(stack.into_iter().map(renumber).collect()).or_insert_with_key(|stack| {
                self.stacks.push(stack.clone());
                self.stacks.len() - 1
            }));
        }
        for onset in &mut other.onsets {
            (onset.place, onset.stack) = (renumber(onset.place), ids[onset.stack]);
        }
        for finding in other.modules.iter_mut().flat_map(|module| &mut module.findings) {
            finding.stacks = finding.stacks.iter().map(|(&stack, &count)| (ids[stack], count)).collect();
        }
    }
}

impl Module {
    fn merge(&mut self, other: Module) {
        self.opened_as.extend(other.opened_as);
        self.atomic_stores.extend(other.atomic_stores);
        self.reached_by_secret.extend(other.reached_by_secret);
        self.secret_pages.extend(other.secret_pages);
        for (call, held_secret) in other.allocations {
            *self.allocations.entry(call).or_default() |= held_secret;
        }
        self.findings.extend(other.findings);
        consolidate(&mut self.findings);
        for (address, block) in other.blocks {
            self.blocks.entry(address).or_default().merge(block);
        }
        for (ours, theirs) in [
            (&mut self.secret_stores, other.secret_stores),
            (&mut self.secret_loads, other.secret_loads),
            (&mut self.secret_branches, other.secret_branches),
            (&mut self.secret_addresses, other.secret_addresses),
        ] {
            for (site, count) in theirs {
                let total = ours.entry(site).or_default();
                *total = total.saturating_add(count);
            }
        }
    }
}

impl Block {
    /// Adds the runs of a block that starts at the same address.
    pub fn merge(&mut self, other: Block) {
        self.bytes = self.bytes.max(other.bytes);
        self.runs = self.runs.saturating_add(other.runs);
    }
}

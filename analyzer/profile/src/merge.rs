//! Combines the profiles of several runs of one program.

use crate::{Block, Error, Module, Profile};

impl Profile {
    /// Adds what `other` saw. After an error, `self` is unchanged.
    pub fn merge(&mut self, other: Profile) -> Result<(), Error> {
        if other.program != self.program {
            return Err(Error::OtherProgram(self.program.clone(), other.program));
        }
        for theirs in &other.modules {
            if self.modules.iter().any(|ours| ours.path == theirs.path && ours.sha256 != theirs.sha256) {
                return Err(Error::ModuleChanged(theirs.path.clone()));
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
        self.threaded |= other.threaded;
        self.ran_generated_code |= other.ran_generated_code;
        Ok(())
    }
}

impl Module {
    fn merge(&mut self, other: Module) {
        self.opened_as.extend(other.opened_as);
        self.atomic_stores.extend(other.atomic_stores);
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

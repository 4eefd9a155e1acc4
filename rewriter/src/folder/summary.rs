//! What hardening did, and what it left unprotected.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Job;
use crate::defense::{Defense, Defenses};
use crate::options::Options;

/// An instruction of an original module.
#[derive(Clone, Debug, Serialize)]
pub struct Place {
    /// Its address in the original.
    pub offset: u64,
    /// The function that holds it, if that has a symbol.
    pub function: Option<String>,
}

/// What masking did to one module.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ModuleSummary {
    /// The name of its copy.
    pub name: String,
    /// How many instructions were found.
    pub instructions: usize,
    /// Instructions that access memory and were given a template.
    pub memory_accesses: usize,
    /// Instructions without a template, which stop the program if they are reached, by mnemonic.
    pub traps: BTreeMap<String, usize>,
    /// Stores that training saw write a secret, and that now draw fresh masks.
    pub secret_stores: usize,
    /// Stores that draw fresh masks in case another input makes them write a secret.
    pub presumed_stores: usize,
    /// Branches that a secret decided, which masking does not hide.
    pub secret_branches: Vec<Place>,
    /// Accesses at a secret address, which masking does not hide.
    pub secret_addresses: Vec<Place>,
    /// Instructions that leave a secret in memory without a fresh mask: atomics, x87 and MMX.
    pub unmasked_accesses: Vec<Place>,
    /// Secret stores of one or two bytes that are widened only while there is one thread.
    pub short_stores: usize,
    /// Secret stores to words that are also used atomically, and so keep their masks once there are threads.
    pub atomic_stores: usize,
    /// Whether the loader binds its functions on first use, and so saves registers without masks.
    pub binds_lazily: bool,
}

impl ModuleSummary {
    /// How many instructions have no template.
    pub fn trap_count(&self) -> usize {
        self.traps.values().sum()
    }
}

/// What hardening did. Serialised, it is the JSON of `--summary`.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// Of this format.
    pub version: u32,
    /// What was applied.
    pub defenses: Defenses,
    /// The settings of masking.
    pub options: Options,
    /// What masking did to each module.
    pub modules: Vec<ModuleSummary>,
    /// What each of the other defences did, under its name.
    #[serde(flatten)]
    pub details: BTreeMap<Defense, serde_json::Value>,
    /// The same in brief, to be printed.
    #[serde(skip)]
    pub lines: Vec<String>,
    /// Everything known to be left unprotected, one sentence each.
    pub unprotected: Vec<String>,
    /// Limits that apply to this program, though nothing is known to meet them.
    pub notes: Vec<String>,
}

impl Summary {
    pub(crate) fn new(job: &Job) -> Self {
        Self {
            version: 1,
            // It is listed once its traces have been added.
            defenses: job.defenses.clone().without(Defense::BranchTrace),
            options: job.options,
            modules: Vec::new(),
            details: BTreeMap::new(),
            lines: Vec::new(),
            unprotected: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Says what a defence other than masking did.
    pub fn add(&mut self, defense: Defense, details: &impl Serialize, lines: Vec<String>) {
        self.defenses.insert(defense);
        self.details.insert(defense, serde_json::to_value(details).expect("details are plain data"));
        self.lines.extend(lines);
    }
}

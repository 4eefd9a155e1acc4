//! What hardening did, and what it left unprotected.

use std::collections::BTreeMap;

use iced_x86::Instruction;
use serde::Serialize;
use tacit_profile::{Module as Trained, Profile, SiteCounts};

use crate::code::Graph;
use crate::defense::{Defense, Defenses};
use crate::elf::Symbol;
use crate::folder::Job;
use crate::mask::{Form, Freshness, Level, Options, Policy, loads_through_memory};

/// An instruction of an original module.
#[derive(Clone, Debug, Serialize)]
pub struct Place {
    pub offset: u64,
    pub function: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ModuleSummary {
    pub name: String,
    pub instructions: usize,
    /// Instructions that access memory and were given a template.
    pub memory_accesses: usize,
    /// Instructions without a template, which stop the program if they are reached, by mnemonic.
    pub traps: BTreeMap<String, usize>,
    /// Stores that training saw write a secret, and that now draw fresh masks.
    pub secret_stores: usize,
    /// Stores that draw fresh masks in case another input makes them write a secret.
    pub presumed_stores: usize,
    pub secret_branches: Vec<Place>,
    pub secret_addresses: Vec<Place>,
    /// Instructions that leave a secret in memory without a fresh mask: atomics, x87 and MMX.
    pub unmasked_accesses: Vec<Place>,
    /// Secret stores of one or two bytes that are widened only while there is one thread.
    pub short_stores: usize,
    /// Secret stores to words that are also used atomically, and so keep their masks once there are threads.
    pub atomic_stores: usize,
    pub binds_lazily: bool,
}

impl ModuleSummary {
    pub(crate) fn new(
        name: &str,
        graph: &Graph,
        policy: &Policy,
        trained: &Trained,
        unsupported: impl Iterator<Item = u64>,
        functions: &BTreeMap<u64, Symbol>,
    ) -> Self {
        let place = |offset: u64| {
            let symbol =
                functions.range(..=offset).next_back().filter(|(start, symbol)| offset - *start < symbol.len);
            Place {
                offset,
                function: symbol.map(|(_, symbol)| String::from_utf8_lossy(symbol.name).into_owned()),
            }
        };
        let sites = |counts: &SiteCounts| -> Vec<(&Instruction, _)> {
            let indices = counts.keys().filter_map(|&address| graph.index_of(address));
            indices.map(|index| (&graph.instructions[index], policy.sites[index])).collect()
        };
        let (stores, loads) = (sites(&trained.secret_stores), sites(&trained.secret_loads));
        let masked = || stores.iter().filter(|(_, site)| site.freshness != Freshness::Public);
        // Only lazy binding saves the whole state, and it is turned off.
        let unmasked_stores = stores
            .iter()
            .filter(|(store, _)| Form::of(store).stores_publicly() && !store.is_save_restore_instruction());
        let unmasked_loads =
            loads.iter().filter(|(load, _)| Form::of(load) == Form::Load && loads_through_memory(load));
        let mut traps = BTreeMap::new();
        for index in unsupported.filter_map(|address| graph.index_of(address)) {
            let instruction = &graph.instructions[index];
            let is_evex = instruction.encoding() == iced_x86::EncodingKind::EVEX;
            *traps
                .entry(if is_evex {
                    "avx-512".into()
                } else {
                    format!("{:?}", instruction.mnemonic()).to_lowercase()
                })
                .or_default() += 1;
        }
        Self {
            name: name.into(),
            instructions: graph.instructions.len(),
            memory_accesses: graph
                .instructions
                .iter()
                .filter(|instruction| Form::of(instruction).accesses_memory())
                .count(),
            traps,
            secret_stores: masked().count(),
            presumed_stores: policy.presumed,
            secret_branches: trained.secret_branches.keys().copied().map(place).collect(),
            secret_addresses: trained.secret_addresses.keys().copied().map(place).collect(),
            unmasked_accesses: unmasked_stores
                .chain(unmasked_loads)
                .map(|(instruction, _)| place(instruction.ip()))
                .collect(),
            short_stores: masked()
                .filter(|(store, site)| matches!(store.memory_size().size(), 1 | 2) && !site.is_private)
                .count(),
            atomic_stores: masked().filter(|(_, site)| site.freshness == Freshness::WhileAlone).count(),
            binds_lazily: false,
        }
    }

    pub fn trap_count(&self) -> usize {
        self.traps.values().sum()
    }
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub version: u32,
    pub defenses: Defenses,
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

    pub(crate) fn add_masking(
        &mut self,
        modules: Vec<ModuleSummary>,
        racing_stores: usize,
        profile: &Profile,
        may_start_threads: bool,
    ) {
        let options = self.options;
        let total = |count: fn(&ModuleSummary) -> usize| modules.iter().map(count).sum::<usize>();
        let mut unprotected: Vec<String> = [
            describe(&modules, "Branches on a secret, which masking does not hide", |module| {
                &module.secret_branches
            }),
            describe(&modules, "Accesses at a secret address, which masking does not hide", |module| {
                &module.secret_addresses
            }),
            describe(&modules, "Atomic, x87 or MMX instructions that leave a secret unmasked", |module| {
                &module.unmasked_accesses
            }),
        ]
        .into_iter()
        .flatten()
        .collect();
        if !options.mask_all && total(|module| module.secret_stores) == 0 {
            unprotected.push(
                "Training saw no secret stored, so no store is masked; name one, as with --secret-file."
                    .into(),
            );
        }
        let (short, atomic) = (total(|module| module.short_stores), total(|module| module.atomic_stores));
        if short > 0 && options.level != Level::Enhanced {
            unprotected.push(format!(
                "Secret stores with only 8 or 16 mask bits below level enhanced: at least {short}."
            ));
        } else if short > 0 && profile.threaded {
            unprotected.push(format!(
                "Secret stores with only 8 or 16 mask bits once a second thread starts: {short}."
            ));
        }
        if atomic > 0 && profile.threaded {
            unprotected.push(format!(
                "Secret stores to atomic words, without fresh masks once a second thread starts: {atomic}."
            ));
        }
        unprotected.extend(
            profile
                .unmasked_sources
                .iter()
                .map(|source| format!("The first copy of this secret has no mask: {source}.")),
        );
        let executed = profile.executed_programs.iter();
        unprotected.extend(
            executed.map(|program| {
                format!("{} is started by the program, and runs as it is.", program.display())
            }),
        );
        let lazy = modules.iter().filter(|module| module.binds_lazily);
        unprotected.extend(lazy.map(|module| {
            format!("{} binds lazily, which saves vector registers unmasked; set LD_BIND_NOW=1 if it has all its symbols.", module.name)
        }));

        if !options.mask_all {
            self.note("Code that training ran on public data alone stays unmasked, whatever another input sends through it.");
        }
        if may_start_threads {
            self.note(if options.mask_all {
                "Once a second thread starts, only stores to a stack frame whose address is never taken draw fresh masks."
            } else {
                "With threads, paths that training missed, such as another processor's, are only partly masked."
            });
        }
        if may_start_threads && racing_stores > 0 {
            self.notes.push(format!(
                "Stores that change masks where another thread could look: {racing_stores}. A lock-free access that races with one can see a torn value."
            ));
        }
        self.note("Executable memory is denied, as by systemd's MemoryDenyWriteExecute, so an optional JIT stays off.");
        self.modules = modules;
        self.unprotected.extend(unprotected);
    }

    fn note(&mut self, note: &str) {
        self.notes.push(note.into());
    }
}

/// Counts the places, and names the functions that have most.
fn describe(
    modules: &[ModuleSummary],
    what: &str,
    places: fn(&ModuleSummary) -> &Vec<Place>,
) -> Option<String> {
    const NAMED: usize = 3;
    let mut counts = BTreeMap::new();
    for module in modules {
        places(module).iter().for_each(|place| {
            *counts.entry(place.function.as_ref().unwrap_or(&module.name)).or_insert(0) += 1
        });
    }
    let mut ranked: Vec<_> = counts.into_iter().collect();
    ranked.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let total: usize = ranked.iter().map(|(_, count)| count).sum();
    let names: Vec<_> = ranked.iter().take(NAMED).map(|(name, _)| name.as_str()).collect();
    (total > 0).then(|| {
        format!(
            "{what}: {total}, in {}{}.",
            names.join(", "),
            if ranked.len() > NAMED { " and others" } else { "" }
        )
    })
}

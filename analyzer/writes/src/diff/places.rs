//! One numbering of the sites of both traces.

use std::collections::HashMap;

use serde::Serialize;
use tacit_output::printable;

use crate::Error;
use crate::file::{BlockWrite, Event, Index, Loads, SiteId, Step};

/// An instruction, as a comparison names it.
#[derive(Clone, Debug, Serialize)]
pub struct NamedSite {
    pub module: String,
    pub offset: u64,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The instruction is Tacit's own, and `offset` is in the hardened file.
    pub in_runtime: bool,
    /// Taint analysis saw it store a secret.
    #[serde(skip)]
    pub stores_secret: bool,
    /// In each trace.
    #[serde(skip)]
    pub loads: [Loads; 2],
    /// A trace that lists the module, and its position there.
    #[serde(skip)]
    pub listed_at: (usize, usize),
}

pub struct Places {
    pub all: Vec<NamedSite>,
    /// For each trace, the common number of each of its sites.
    numbers: [Vec<SiteId>; 2],
}

fn check_same_program([first, second]: [&Index; 2]) -> Result<(), Error> {
    let same_kind = first.is_hardened() == second.is_hardened();
    let (program, other) = (&first.modules[0], &second.modules[0]);
    if program.identity() != other.identity() && program.name != other.name {
        return Err(Error::OtherProgram(printable(&program.name), printable(&other.name)));
    }
    // Several programs that a run executes may share a name.
    for module in &first.modules {
        let namesakes = || second.modules.iter().filter(|other| other.name == module.name);
        let is_same = |other: &crate::file::Module| {
            if same_kind { other.sha256 == module.sha256 } else { other.identity() == module.identity() }
        };
        if namesakes().next().is_some() && !namesakes().any(is_same) {
            return Err(Error::OtherBuild(printable(&module.name)));
        }
    }
    Ok(())
}

impl Places {
    pub fn unite(indices: [&Index; 2]) -> Result<Self, Error> {
        check_same_program(indices)?;
        let (mut all, mut known) = (Vec::new(), HashMap::new());
        let mut numbers = [Vec::new(), Vec::new()];
        // An original comes first, as its files have the names that users know.
        for side in if indices[0].is_hardened() { [1, 0] } else { [0, 1] } {
            for site in &indices[side].sites {
                let module = &indices[side].modules[site.module];
                let number =
                    *known.entry((module.identity(), site.offset, site.in_runtime)).or_insert_with(|| {
                        all.push(NamedSite {
                            module: module.name.clone(),
                            offset: site.offset,
                            function: site.function.clone(),
                            in_runtime: site.in_runtime,
                            stores_secret: false,
                            loads: Default::default(),
                            file: None,
                            line: None,
                            listed_at: (side, site.module),
                        });
                        all.len() - 1
                    });
                all[number].stores_secret |= site.stores_secret;
                all[number].loads[side].add(site.loads.unwrap_or_default());
                numbers[side].push(number as SiteId);
            }
        }
        Ok(Self { all, numbers })
    }

    pub fn get(&self, site: SiteId) -> &NamedSite {
        &self.all[site as usize]
    }

    /// Gives an event of one trace the common numbers.
    pub fn renumber(&self, side: usize, event: Event) -> Event {
        let common = |site: SiteId| self.numbers[side][site as usize];
        match event {
            Event::Step(step) => Event::Step(Step { from: common(step.from), to: common(step.to), ..step }),
            Event::Write(write) => Event::Write(BlockWrite { site: common(write.site), ..write }),
        }
    }
}

//! A block as the analysis keeps it: compiled, placed in its module, and with what its runs did.

use tacit_pintools::{Block, Captured};
use tacit_profile::Module;

use crate::calls::Role;
use crate::modules::{Layout, Placement};
use crate::taint::{SiteCounts, Summary, Unsupported, compile};

const RDI: Captured = Captured::General(7);
const RSI: Captured = Captured::General(6);

pub struct AnalysedBlock {
    pub source: Block,
    pub summary: Summary,
    pub counts: Vec<SiteCounts>,
    pub runs: u64,
    /// `None` for generated code.
    pub placement: Option<Placement>,
    /// Set if a function with a role starts here.
    pub role: Option<Role>,
}

impl AnalysedBlock {
    pub fn new(source: &Block, layout: &Layout) -> Result<Self, Unsupported> {
        let summary = compile(source, u64::MAX)?;
        Ok(Self {
            source: source.clone(),
            counts: vec![SiteCounts::default(); summary.sites.len()],
            summary,
            runs: 0,
            placement: layout.at(source.address).cloned(),
            role: layout.roles.get(&source.address).copied(),
        })
    }

    /// The first two arguments, if a function starts here.
    pub fn arguments(&self, words: &[u64]) -> [u64; 2] {
        [RDI, RSI].map(|register| {
            self.source
                .word_of(register, 0)
                .and_then(|word| words.get(usize::from(word)))
                .copied()
                .unwrap_or(0)
        })
    }

    pub fn last_site(&self) -> u64 {
        self.summary.sites.last().copied().unwrap_or(self.source.address)
    }

    pub fn add_to(&self, module: &mut Module, bias: u64) {
        let block = tacit_profile::Block { bytes: self.source.code.len() as u32, runs: self.runs };
        module.blocks.entry(self.source.address.wrapping_sub(bias)).or_default().merge(block);
        for (site, counts) in self.summary.sites.iter().map(|site| site.wrapping_sub(bias)).zip(&self.counts)
        {
            for (sites, count) in [
                (&mut module.secret_stores, counts.secret_stores),
                (&mut module.secret_loads, counts.secret_loads),
                (&mut module.secret_branches, counts.secret_branches),
                (&mut module.secret_addresses, counts.secret_addresses),
            ] {
                if count > 0 {
                    *sites.entry(site).or_default() += count;
                }
            }
            module.atomic_stores.extend(counts.stored_to_atomic.then_some(site));
        }
    }
}

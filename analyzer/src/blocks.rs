//! A block as the analysis keeps it: compiled, placed in its module, and with what its runs did.

use tacit_pintools::{Block, Captured};
use tacit_profile::{Kind, Module, Place};

use crate::calls::{BlockIndex, CallStack, Role};
use crate::evidence::{Evidence, FirstSight, FirstSights};
use crate::modules::{Layout, Placement};
use crate::process::Thread;
use crate::repeats::Repeats;
use crate::taint::{
    Leak, NARROW, Observed, Precision, ReadOnly, SiteCounts, Summary, Taint, Unsupported, compile, repeat,
};

const MOST_POINTER_TARGETS: usize = 32;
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
    pub evidence: Evidence,
    pub repeats: Repeats,
    pub used_secret: bool,
    /// Whether it called or jumped to code that then used a secret.
    pub led_to_secret: bool,
    /// Where it went through a pointer, in the runs that compiled code did not take. Its first hundred are among those.
    pub pointer_targets: Vec<BlockIndex>,
}

/// The blocks of all processes.
#[derive(Default)]
pub struct Blocks {
    pub all: Vec<AnalysedBlock>,
    pub lengths: FirstSights,
    pub pointers: FirstSights,
    /// How often each block had run when the first timing leak came.
    pub runs_before_leak: Option<Vec<u64>>,
}

impl Blocks {
    /// Takes what a run of block `index` has put into `observed`.
    #[inline]
    pub fn record(
        &mut self,
        index: BlockIndex,
        observed: &mut Observed,
        calls: &mut CallStack,
        words: &[u64],
        read_only: &ReadOnly,
    ) {
        self.note_use(index, std::mem::take(&mut observed.used), calls);
        if observed.leaks.is_empty() {
            observed.length = None;
            return;
        }
        let AnalysedBlock { evidence, summary, .. } = &mut self.all[index];
        evidence.record(&observed.leaks, calls, summary, words);
        let sight = |site: u16, taint| FirstSight {
            taint,
            block: index,
            address: summary.sites[usize::from(site)],
            callers: calls.callers(),
        };
        if let Some((site, taint)) = observed.length.take()
            && self.lengths.is_new(taint)
        {
            self.lengths.add(sight(site, taint));
        }
        for leak in observed.leaks.drain(..) {
            if leak.kind == Kind::Address
                && leak.address != 0
                && self.pointers.is_new(leak.taint)
                && !read_only.contains(leak.address)
            {
                self.pointers.add(sight(leak.site, leak.taint));
            }
        }
    }

    /// `used` is as in `Observed`.
    #[inline(always)]
    pub fn note_use(&mut self, index: BlockIndex, used: u64, calls: &mut CallStack) {
        if used & repeat(NARROW) != 0 {
            self.all[index].used_secret = true;
            self.note_callers(calls);
        }
    }

    /// For when the running function has used a secret.
    #[inline(always)]
    pub fn note_callers(&mut self, calls: &mut CallStack) {
        calls.use_secret(|caller| self.all[caller].led_to_secret = true);
    }

    pub fn note_pointer_target(&mut self, from: BlockIndex, to: BlockIndex) {
        let targets = &mut self.all[from].pointer_targets;
        if targets.len() < MOST_POINTER_TARGETS && !targets.contains(&to) {
            targets.push(to);
        }
    }

    /// Each call or jump through a pointer, with a place that it led to.
    pub fn pointer_edges(&self) -> impl Iterator<Item = (Place, Place)> {
        self.all.iter().flat_map(move |from| {
            let targets = from.pointer_targets.iter().map(|&to| &self.all[to]);
            targets.filter_map(|to| from.place_of(from.last_site()).zip(to.place_of(to.source.address)))
        })
    }

    /// Where the blocks start that ran at the first timing leak, or after it.
    pub fn after_leak(&self) -> impl Iterator<Item = Place> {
        self.runs_before_leak.iter().flat_map(|before| {
            let runs = self.all.iter().zip(before.iter().chain(std::iter::repeat(&0)));
            runs.filter(|(block, before)| block.runs > **before)
                .filter_map(|(it, _)| it.place_of(it.source.address))
        })
    }

    /// Records a leak, if there is one, at the instruction with which the thread's last run ended.
    pub fn leak_at_end(&mut self, thread: &Thread, kind: Kind, taint: Taint) {
        if let Some(block) = thread.last_block {
            self.leak_at_end_of(block, &thread.calls, kind, taint);
        }
    }

    /// Records a leak, if there is one, at the call that has just been made.
    pub fn leak_at_call(&mut self, calls: &CallStack, kind: Kind, taint: Taint) {
        if taint & NARROW != 0
            && let Some((caller, outer)) = calls.before_last_call()
        {
            self.leak_at_end_of(caller, &outer, kind, taint);
        }
    }

    fn leak_at_end_of(&mut self, index: BlockIndex, calls: &CallStack, kind: Kind, taint: Taint) {
        let AnalysedBlock { evidence, summary, counts, used_secret, .. } = &mut self.all[index];
        if let Some(site) = summary
            .sites
            .len()
            .checked_sub(1)
            .filter(|_| taint & NARROW != 0 && calls.scope.hiding_depth == 0)
        {
            evidence.record(&[Leak::new(kind, site as u16, taint)], calls, summary, &[]);
            counts[site].secret_addresses += u64::from(kind == Kind::Address);
            *used_secret = true;
        }
    }

    /// Notes that the function which was just called is given a length with this taint.
    pub fn pass_length(&mut self, taint: Taint, calls: &CallStack) {
        if self.lengths.is_new(taint)
            && let [block, callers @ ..] = &calls.callers()[..]
        {
            let address = self.all[*block].last_site();
            self.lengths.add(FirstSight { taint, block: *block, address, callers: callers.to_vec() });
        }
    }
}

impl AnalysedBlock {
    pub fn new(source: &Block, layout: &Layout, precision: Precision) -> Result<Self, Unsupported> {
        let summary = compile(source, u64::MAX, precision)?;
        Ok(Self {
            source: source.clone(),
            counts: vec![SiteCounts::default(); summary.sites.len()],
            summary,
            runs: 0,
            placement: layout.at(source.address).cloned(),
            role: layout.roles.get(&source.address).copied(),
            evidence: Evidence::default(),
            repeats: Repeats::default(),
            used_secret: false,
            led_to_secret: false,
            pointer_targets: Vec::new(),
        })
    }

    /// `None` outside all modules.
    pub fn place_of(&self, address: u64) -> Option<Place> {
        let placement = self.placement.as_ref()?;
        Some(Place(placement.module?, address.wrapping_sub(placement.bias)))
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

    /// The addresses of its branches that depended on a secret, by the wide taint.
    pub fn wide_branches(&self) -> impl Iterator<Item = u64> {
        self.summary
            .sites
            .iter()
            .zip(&self.counts)
            .filter(|(_, counts)| counts.branched_on_wide)
            .map(|(&site, _)| site)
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

//! A program's hints, at the addresses where its modules are mapped, and how far each trace has come.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tacit_hints::CodeDigest;
use tacit_hints::branch_trace::{BranchTraces, Cursor, Hint, Place, Trace};

use crate::machine::{CodeId, MappedModule};
use crate::pipeline::Core;

pub enum Rule {
    Single(Place),
    /// The branch's streams: one, or one for each trace that its modes have.
    Replay(Range<usize>),
    Stall,
}

#[derive(Clone, Copy)]
pub enum CodeKind {
    Ordinary,
    /// With the index of its rule, if training met it.
    Crypto(Option<usize>),
}

#[derive(Clone, Copy, Default)]
pub struct Position {
    cursor: Cursor,
    /// The elements used up, over all repetitions of the trace.
    pub elements: u64,
    outcomes: u64,
}

/// One branch's way through one trace.
pub struct Stream {
    trace: usize,
    /// A bit for each mode that has this trace.
    modes: u64,
    pub fetched: Position,
    /// The checkpoint.
    pub committed: Position,
}

impl Stream {
    /// Whether none of its branches is in flight.
    pub fn is_idle(&self) -> bool {
        self.fetched.outcomes == self.committed.outcomes
    }
}

#[derive(Default)]
pub struct Program {
    record: BranchTraces,
    trace_offsets: Vec<u64>,
    pub rules: Vec<Rule>,
    pub streams: Vec<Stream>,
    rule_at: FxHashMap<Place, usize>,
    /// For each module of the record.
    bases: Vec<Option<u64>>,
    /// In order: each crypto range, with its module's base.
    crypto: Vec<(Range<u64>, u64)>,
    /// What is known of each decoded instruction, until the mappings change.
    sites: Vec<Option<CodeKind>>,
    /// A bit for each mode that the run could still be in.
    possible_modes: u64,
    pub stale_modules: u64,
}

impl Program {
    pub fn new(record: BranchTraces) -> Self {
        let mut program = Self {
            trace_offsets: record.trace_offsets(),
            bases: vec![None; record.modules.len()],
            possible_modes: u64::MAX >> (u64::BITS as usize - record.modes.len()),
            ..Self::default()
        };
        for (module, branches) in (0..).zip(record.modules.iter().map(|module| &module.branches)) {
            for branch in branches {
                program.rule_at.insert(Place { module, offset: branch.offset }, program.rules.len());
                let rule = match &branch.hint {
                    Hint::SingleTarget(target) => Rule::Single(*target),
                    Hint::Trace(trace) => program.add_streams(&vec![Some(*trace); record.modes.len()]),
                    Hint::ByMode(traces) => program.add_streams(traces),
                    Hint::Stall(_) => Rule::Stall,
                };
                program.rules.push(rule);
            }
        }
        Self { record, ..program }
    }

    fn add_streams(&mut self, by_mode: &[Option<u32>]) -> Rule {
        let first = self.streams.len();
        for (mode, trace) in by_mode.iter().enumerate().filter_map(|(mode, it)| Some((mode, (*it)? as usize)))
        {
            match self.streams[first..].iter_mut().find(|stream| stream.trace == trace) {
                Some(stream) => stream.modes |= 1 << mode,
                None => {
                    let (fetched, committed) = Default::default();
                    self.streams.push(Stream { trace, modes: 1 << mode, fetched, committed });
                }
            }
        }
        Rule::Replay(first..self.streams.len())
    }

    pub fn has_hints(&self) -> bool {
        !self.record.modes.is_empty()
    }

    pub fn map(&mut self, mapped: &MappedModule, file: &[u8]) {
        if self.crypto.iter().any(|it| it.1 == mapped.base && mapped.code.contains(&it.0.start)) {
            return;
        }
        let (digest, modules) = (CodeDigest::of(file), &self.record.modules);
        let has_its_name = |name: &String| mapped.path().file_name().is_some_and(|it| it == name.as_str());
        if let Some(index) = modules.iter().position(|module| Some(module.digest) == digest) {
            self.bases[index] = Some(mapped.base);
            let moved =
                |it: &Range<u64>| mapped.base.wrapping_add(it.start)..mapped.base.wrapping_add(it.end);
            self.crypto
                .extend(modules[index].crypto.iter().map(|region| (moved(&region.addresses), mapped.base)));
        } else if modules.iter().any(|module| !module.crypto.is_empty() && has_its_name(&module.name)) {
            // An upgrade has moved its crypto code, so all of it stalls.
            self.stale_modules += 1;
            self.crypto.push((mapped.code.clone(), mapped.base));
        }
        self.crypto.sort_by_key(|it| it.0.start);
        self.sites.clear();
    }

    pub fn unmap(&mut self, mapped: &MappedModule) {
        self.crypto.retain(|it| it.1 != mapped.base);
        self.bases.iter_mut().for_each(|base| *base = base.filter(|&base| base != mapped.base));
        self.sites.clear();
    }

    fn crypto_base(&self, address: u64) -> Option<u64> {
        let before = &self.crypto[..self.crypto.partition_point(|it| it.0.start <= address)];
        before.last().filter(|it| it.0.contains(&address)).map(|it| it.1)
    }

    pub fn is_crypto(&self, address: u64) -> bool {
        self.crypto_base(address).is_some()
    }

    #[inline]
    pub fn site(&mut self, core: &Core, code: CodeId) -> CodeKind {
        match self.sites.get(code.0 as usize) {
            Some(&Some(site)) => site,
            _ => self.find_site(core.decoded(code).ip(), code.0 as usize),
        }
    }

    #[cold]
    fn find_site(&mut self, address: u64, index: usize) -> CodeKind {
        let rule = |base: u64| {
            let module = self.bases.iter().position(|&it| it == Some(base))? as u16;
            self.rule_at.get(&Place { module, offset: address.wrapping_sub(base) }).copied()
        };
        let site = self.crypto_base(address).map_or(CodeKind::Ordinary, |base| CodeKind::Crypto(rule(base)));
        self.sites.resize(self.sites.len().max(index + 1), None);
        *self.sites[index].insert(site)
    }

    /// `None` while the target's module is not mapped.
    pub fn address_of(&self, place: Place) -> Option<u64> {
        Some(self.bases[usize::from(place.module)]?.wrapping_add(place.offset))
    }

    /// A stream's trace, and its offset in the trace pages.
    pub fn trace_of(&self, stream: usize) -> (&Trace, u64) {
        let trace = self.streams[stream].trace;
        (&self.record.traces[trace], self.trace_offsets[trace])
    }

    fn streams_of(&self, rule: usize) -> Range<usize> {
        if let Rule::Replay(streams) = &self.rules[rule] { streams.clone() } else { 0..0 }
    }

    /// The stream that all possible modes share. Until there is one, the branch stalls.
    pub fn settled_stream(&self, rule: usize) -> Option<usize> {
        self.streams_of(rule).find(|&stream| self.possible_modes & !self.streams[stream].modes == 0)
    }

    /// The rule's first stream from `from` on that a possible mode has.
    pub fn next_live_stream(&self, rule: usize, from: usize) -> Option<usize> {
        self.streams_of(rule)
            .find(|&stream| stream >= from && self.possible_modes & self.streams[stream].modes != 0)
    }

    /// The branch has left this stream, so the run is in none of its modes. If no other mode is
    /// left, it is this branch that does not fit.
    pub fn rule_out(&mut self, rule: usize, stream: usize) {
        match self.possible_modes & !self.streams[stream].modes {
            0 => self.rules[rule] = Rule::Stall,
            others => self.possible_modes = others,
        }
    }

    /// Takes the next outcome from a stream.
    pub fn replay(&mut self, stream: usize) -> Option<u64> {
        let Stream { trace, fetched, .. } = &mut self.streams[stream];
        let target = self.record.traces[*trace].replay(&mut fetched.cursor);
        fetched.outcomes += 1;
        fetched.elements += u64::from(fetched.cursor.starts_element());
        self.address_of(target)
    }
}

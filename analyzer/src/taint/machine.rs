//! Applies summaries to a thread's taint, and counts what each instruction does with secrets.

use std::ops::Range;

use rustc_hash::FxHashSet;
use tacit_profile::Kind;

use super::address::captured;
use super::bits::Gates;
use super::observed::{Leak, Observed, SiteCounts};
use super::registers::{ALWAYS_PUBLIC, BITS, RSP, Registers, Word};
use super::shadow::{Overwritten, Shadow};
use super::summary::{Access, Op, Position, Shortcut, Special, Spread, Summary};
use super::{NARROW, PUBLIC, ReadOnly, Taint, WIDE, low_bytes, repeat, span, union};

/// Nothing checks the length that a program gives `tacit_classify`, and taint takes room.
pub const MAX_MARKED_BYTES: u64 = 1 << 30;

/// The taint of the secrets that instructions make.
#[derive(Clone, Copy, Default)]
pub struct Intrinsic {
    /// By `rdrand` and `rdseed`.
    pub random: Taint,
    /// By `tacit_classify`.
    pub classified: Taint,
}

/// What the functions that a thread is inside of change about the rules.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Inside the allocator, its part of the stack. All else that it reads is metadata, and public.
    pub allocator_stack: Option<Range<u64>>,
    /// Inside a declassified function, where it has stored secrets.
    pub secret_writes: Option<FxHashSet<Range<u64>>>,
    /// How many requests to hide its leaks are in force.
    pub hiding_depth: u32,
}

/// What a store of a secret wrote, and `over` what taint.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub taint: Taint,
    pub secret_bytes: u64,
    pub over: Taint,
}

/// Everything that one run reads or changes.
pub struct Machine<'a> {
    pub registers: &'a mut Registers,
    pub memory: &'a mut Shadow,
    pub scope: &'a mut Scope,
    pub read_only: &'a ReadOnly,
    pub intrinsic: Intrinsic,
    pub observed: &'a mut Observed,
    /// One for each site of the summary.
    pub counts: &'a mut [SiteCounts],
    /// The run's captured registers.
    pub words: &'a [u64],
    pub gates: Gates,
}

impl Machine<'_> {
    #[inline]
    pub fn run(&mut self, summary: &Summary) {
        if let Some(shortcut) = &summary.shortcut
            && self.reads_only_public(shortcut)
        {
            return self.take_shortcut(shortcut);
        }
        self.begin(summary);
        summary.ops.iter().for_each(|op| self.step(op, summary));
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, summary: &Summary) {
        self.gates = Gates::new(summary.by_bits);
        summary.trimmed.iter().for_each(|&word| self.registers.trim(word));
    }

    #[inline(always)]
    pub(super) fn step(&mut self, op: &Op, summary: &Summary) {
        let accesses = &summary.accesses;
        match *op {
            Op::Flow(ref flow) => {
                let taken = (self.registers[flow.a] | self.registers[flow.b]) & flow.take;
                let is_copy = (flow.b == ALWAYS_PUBLIC) & (flow.spread == Spread::None);
                self.observed.used |= if is_copy | (flow.to >= BITS) { 0 } else { taken };
                let value = flow.spread.apply(taken).rotate_left(flow.rotate as u32);
                self.registers[flow.to] = self.registers[flow.to] & flow.keep | value & flow.put;
            }
            Op::Refine(index) => {
                let refinement = &summary.refinements[usize::from(index)];
                self.registers[refinement.to] =
                    refinement.result(self.registers, |question| question.answer(self.words));
            }
            Op::Load { to: to @ BITS.., access } => self.load_bits(to, &accesses[access as usize]),
            Op::Store { from: from @ BITS.., access } => self.store_bits(from, &accesses[access as usize]),
            Op::LoadUnion { to: to @ BITS.., access } => self.load_any_bits(to, &accesses[access as usize]),
            Op::StoreUnion { from: from @ BITS.., access, is_certain } => {
                self.store_any_bits(from, &accesses[access as usize], is_certain);
            }
            Op::Branch { on: on @ BITS.., site } => {
                self.gates.open_if(self.registers[on], Kind::Branch, site)
            }
            Op::Leak { kind, on: on @ BITS.., site } => self.gates.open_if(self.registers[on], kind, site),
            Op::Load { to, access } => self.load(to, &accesses[access as usize]),
            Op::Store { from, access } => self.store(from, &accesses[access as usize]),
            Op::LoadUnion { to, access } => {
                let access = &accesses[access as usize];
                self.registers[to] = repeat(self.load_union(access, self.range_of(access)));
            }
            Op::StoreUnion { from, access, is_certain } => {
                self.store_union(union(self.registers[from]), &accesses[access as usize], is_certain);
            }
            Op::Branch { on, site } => self.branch(union(self.registers[on]), site),
            Op::Leak { kind, on, site } => self.leak(Leak::new(kind, site, union(self.registers[on]))),
            Op::Special(special) => self.special(special, accesses),
        }
    }

    #[inline(always)]
    pub(super) fn is_leak(&self, kind: Kind, site: Position, taint: Taint) -> bool {
        taint & NARROW != 0 && self.gates.is_open(kind, site)
    }

    #[inline(always)]
    fn leak(&mut self, leak: Leak) {
        if self.is_leak(leak.kind, leak.site, leak.taint) {
            let counts = &mut self.counts[usize::from(leak.site)];
            counts.secret_branches += u64::from(leak.kind == Kind::Branch);
            counts.secret_addresses += u64::from(leak.kind == Kind::Address);
            self.observed.leaks.push(leak);
        }
    }

    #[inline(always)]
    pub(super) fn loaded(&mut self, access: &Access, taint: u64) {
        self.counts[access.site as usize].secret_loads += u64::from(taint != 0);
        self.observed.used |= if access.depends_on[0] == RSP { 0 } else { taint };
    }

    /// Loads are checked before any store is applied, which at worst declines the shortcut needlessly.
    #[inline(always)]
    fn reads_only_public(&mut self, shortcut: &Shortcut) -> bool {
        for &(word, mask) in &shortcut.inputs {
            if self.registers[word] & mask != 0 {
                return false;
            }
        }
        for access in &shortcut.loads {
            let address = access.address.resolve(self.words);
            let is_public = match access.bytes {
                ..=8 => self.memory.load(address, access.bytes as usize) == 0,
                _ => self.memory.union(span(address, access.bytes.into())) == PUBLIC,
            };
            if !is_public {
                return false;
            }
        }
        true
    }

    #[inline(always)]
    fn take_shortcut(&mut self, shortcut: &Shortcut) {
        for &(word, mask) in &shortcut.outputs {
            self.registers[word] &= !mask;
        }
        for access in &shortcut.stores {
            let address = access.address.resolve(self.words);
            if access.bytes > 8 {
                self.memory.fill(span(address, access.bytes.into()), PUBLIC);
            } else if self.memory.store(address, access.bytes as usize, 0).was_atomic() {
                self.overwrote_atomic(access, address);
            }
        }
    }

    pub(super) fn range_of(&self, access: &Access) -> Range<u64> {
        span(access.address.resolve(self.words), access.bytes.into())
    }

    /// The taint of an access's address, counted if it is a finding.
    #[inline(always)]
    pub(super) fn address_taint(&mut self, access: &Access) -> Taint {
        let word = self.registers[access.depends_on[0]] | self.registers[access.depends_on[1]];
        if word == 0 {
            return PUBLIC;
        }
        let taint = union(word);
        if taint & NARROW != 0 {
            let address = access.address.resolve(self.words);
            self.leak(Leak { address, ..Leak::new(Kind::Address, access.site, taint) });
        }
        taint
    }

    /// What a load gains from its address.
    #[inline(always)]
    pub(super) fn taint_through_address(&mut self, access: &Access, address: u64) -> Taint {
        let taint = self.address_taint(access);
        let is_from_table = || match self.gates.by_bits() {
            true => self.gates.has_looked_up(access.site),
            false => self.read_only.contains(address),
        };
        if taint & NARROW == 0 || is_from_table() { taint } else { WIDE }
    }

    #[inline(always)]
    pub(super) fn is_allocator_metadata(&self, address: u64) -> bool {
        self.scope.allocator_stack.as_ref().is_some_and(|stack| !stack.contains(&address))
    }

    #[inline(always)]
    fn load(&mut self, to: Word, access: &Access) {
        let address = access.address.resolve(self.words);
        let gained = repeat(self.taint_through_address(access, address));
        let visible = if self.is_allocator_metadata(address) { 0 } else { !0 };
        let (mut offset, mut all) = (0, 0);
        while offset < access.bytes as usize {
            let rest = access.bytes as usize - offset;
            let word = self.memory.load(address.wrapping_add(offset as u64), rest) | gained & low_bytes(rest);
            self.registers[to + (offset / 8) as Word] = word & visible;
            all |= word;
            offset += 8;
        }
        self.loaded(access, all & visible);
    }

    pub(super) fn load_union(&mut self, access: &Access, range: Range<u64>) -> Taint {
        if self.is_allocator_metadata(range.start) {
            return PUBLIC;
        }
        let taint = self.taint_through_address(access, range.start) | self.memory.union(range);
        self.loaded(access, taint.into());
        taint
    }

    /// Which bytes a store changes depends on its address, so what it writes is at least as secret.
    #[inline(always)]
    fn store(&mut self, from: Word, access: &Access) {
        let address = access.address.resolve(self.words);
        let gained = repeat(self.address_taint(access) & WIDE);
        let (mut offset, mut all, mut old, mut secret_bytes) = (0, 0, 0, 0);
        while offset < access.bytes as usize {
            let rest = access.bytes as usize - offset;
            let word = (self.registers[from + (offset / 8) as Word] | gained) & low_bytes(rest);
            old |= self.memory.store(address.wrapping_add(offset as u64), rest, word).0;
            // A multiplication adds up the bytes.
            secret_bytes += (word & repeat(WIDE)).wrapping_mul(repeat(1)) >> 56;
            all |= word;
            offset += 8;
        }
        if all != 0 {
            let stored = Stored { taint: union(all), secret_bytes, over: union(old) };
            self.stored_secret(access, span(address, access.bytes as u64), stored);
        } else if Overwritten(old).was_atomic() {
            self.overwrote_atomic(access, address);
        }
    }

    fn store_union(&mut self, value: Taint, access: &Access, is_certain: bool) {
        let range = self.range_of(access);
        let taint = value | self.address_taint(access) & WIDE;
        let stored = self.about_to_store(&range, taint);
        if is_certain {
            self.memory.fill(range.clone(), taint);
        } else {
            self.memory.add(range.clone(), taint);
        }
        if taint != PUBLIC {
            self.stored_secret(access, range, stored);
        }
    }

    /// Describes a store that gives all of `range` one taint.
    pub(super) fn about_to_store(&mut self, range: &Range<u64>, taint: Taint) -> Stored {
        let over = if taint & NARROW == 0 { PUBLIC } else { self.memory.union(range.clone()) };
        Stored { taint, secret_bytes: range.end - range.start, over }
    }

    #[inline(always)]
    pub(super) fn stored_secret(&mut self, access: &Access, range: Range<u64>, stored: Stored) {
        let collides = self.is_leak(Kind::Collision, access.site, stored.taint);
        let counts = &mut self.counts[access.site as usize];
        counts.secret_stores += 1;
        counts.overwrote_secret |= collides && stored.over & WIDE != 0;
        self.leak(Leak {
            address: range.start,
            secret_bytes: stored.secret_bytes.min(u8::MAX.into()) as u8,
            ..Leak::new(Kind::Collision, access.site, stored.taint)
        });
        if let Some(writes) = &mut self.scope.secret_writes {
            writes.insert(range);
        }
    }

    /// Only a plain, public store leaves a word atomic. After any other, the memory has a new use.
    #[cold]
    fn overwrote_atomic(&mut self, access: &Access, address: u64) {
        if access.is_plain_move && self.scope.allocator_stack.is_none() {
            self.counts[usize::from(access.site)].stored_to_atomic = true;
            self.memory.mark_atomic(span(address, access.bytes.into()));
        }
    }

    #[inline(always)]
    pub(super) fn branch(&mut self, taint: Taint, site: u16) {
        self.counts[site as usize].branched_on_wide |= taint & WIDE != 0;
        self.leak(Leak::new(Kind::Branch, site, taint));
    }

    #[inline(never)]
    fn special(&mut self, special: Special, accesses: &[Access]) {
        let access_at = |index: u16| &accesses[usize::from(index)];
        match special {
            Special::String(string) => {
                self.string(string, access_at(string.source), access_at(string.destination))
            }
            Special::SaveState { access, components } => self.save_state(access_at(access), components),
            Special::RestoreState { access, components } => self.restore_state(access_at(access), components),
            Special::Atomic { access } => self.memory.mark_atomic(self.range_of(access_at(access))),
            Special::Random { to: to @ BITS.. } => {
                self.registers[to] = if self.intrinsic.random == PUBLIC { 0 } else { !0 }
            }
            Special::Random { to } => self.registers[to] = repeat(self.intrinsic.random),
            Special::Mark { pointer, length, is_secret } => {
                let length = captured(self.words, length).min(MAX_MARKED_BYTES);
                let taint = if is_secret { self.intrinsic.classified } else { PUBLIC };
                self.memory.classify(span(captured(self.words, pointer), length), taint);
            }
        }
    }
}

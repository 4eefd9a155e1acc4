//! Runs a block one operation at a time, and notes what its effect depended on.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tacit_profile::Kind;

use super::{Bases, Footprint, Guard, Piece, Relative, Replay, Selection};
use crate::taint::bits::meaningful;
use crate::taint::registers::{BITS, Word};
use crate::taint::shadow::{ATOMIC, PIECE_BYTES};
use crate::taint::summary::{Access, Op, Summary};
use crate::taint::{Machine, NARROW, PUBLIC, SiteCounts, Taint, WIDE};

#[derive(Clone, Copy, Default)]
struct Byte {
    before: Selection<Taint>,
    after: Selection<Taint>,
    bits: [Selection<u8>; 2],
    held: Taint,
}

#[derive(Default)]
struct Recorder {
    bytes: BTreeMap<Relative, Byte>,
    /// By address, the name under which each written byte was written last.
    written: FxHashMap<u64, Relative>,
    guards: Vec<Guard>,
}

/// A byte's secret bits, if they mean anything.
fn bits_at(machine: &mut Machine, address: u64) -> Selection<u8> {
    let mask = meaningful(machine.memory.load(address, 1)) as u8;
    Selection { mask, taint: machine.memory.load_bits(address, 1) as u8 }
}

impl Replay {
    /// Runs the block as `Machine::run` does. `machine.observed` must be empty.
    pub fn record(machine: &mut Machine, summary: &Summary, footprint: &Footprint, bases: &Bases) -> Self {
        let select = |machine: &Machine, words: &[(Word, u64)]| -> Vec<_> {
            let selected = words.iter().map(|&(word, mask)| {
                let mask = mask & word.checked_sub(BITS).map_or(!0, |own| meaningful(machine.registers[own]));
                (word, Selection { mask, taint: machine.registers[word] & mask })
            });
            selected.filter(|(_, selection)| selection.mask != 0).collect()
        };
        let (inputs, earlier_counts) = (select(machine, &footprint.inputs), machine.counts.to_vec());
        let mut recorder = Recorder::default();
        machine.begin(summary);
        for op in &summary.ops {
            match (op, op.access().map(usize::from)) {
                (&Op::Refine(index), _) => recorder.refine(machine, summary, index),
                (_, Some(access)) if op.moves_bits() => {
                    recorder.access_bits(machine, op, &summary.accesses[access], footprint.places[access]);
                    machine.step(op, summary);
                }
                (_, Some(access)) => recorder.access(machine, summary, op, access, footprint.places[access]),
                (_, None) => machine.step(op, summary),
            }
        }
        let counts: Vec<SiteCounts> =
            machine.counts.iter().zip(&earlier_counts).map(|(now, earlier)| now.since(earlier)).collect();
        Self {
            is_in_allocator: machine.scope.allocator_stack.is_some(),
            inputs,
            outputs: select(machine, &footprint.outputs),
            hazards: footprint.hazards.iter().map(|hazard| (*hazard, hazard.overlap(bases))).collect(),
            pieces: recorder.pieces(machine),
            guards: recorder.guards,
            stores_secret: counts.iter().any(|site| site.secret_stores > 0),
            counts,
            leaks: machine.observed.leaks.clone(),
            used: machine.observed.used,
        }
    }
}

impl Recorder {
    fn refine(&mut self, machine: &mut Machine, summary: &Summary, index: u16) {
        let refinement = &summary.refinements[usize::from(index)];
        machine.registers[refinement.to] = refinement.result(machine.registers, |question| {
            let answer = question.answer(machine.words);
            let is_asked = |guard: &Guard| matches!(guard, Guard::Value(_, asked, _) if *asked == question);
            if !question.is_settled() && !self.guards.iter().any(is_asked) {
                self.guards.push(Guard::Value(index, question, answer));
            }
            answer
        });
    }

    /// Notes the bits that an operation is about to read. What it writes, the store of taint that follows it names.
    fn access_bits(&mut self, machine: &mut Machine, op: &Op, access: &Access, at: Relative) {
        let start = access.address.resolve(machine.words);
        if op.is_store() && !matches!(op, Op::StoreUnion { is_certain: false, .. }) {
            return;
        }
        for offset in
            (0..u64::from(access.bytes)).filter(|&it| !self.written.contains_key(&start.wrapping_add(it)))
        {
            let (address, name) = (
                start.wrapping_add(offset),
                Relative { displacement: at.displacement.wrapping_add(offset), ..at },
            );
            let (byte, taint) = (self.bytes.entry(name).or_default(), machine.memory.byte(address));
            byte.before.mask |= NARROW;
            byte.before.taint |= taint & NARROW;
            byte.bits[0] = bits_at(machine, address);
        }
    }

    fn access(&mut self, machine: &mut Machine, summary: &Summary, op: &Op, index: usize, at: Relative) {
        let access = &summary.accesses[index];
        let start = access.address.resolve(machine.words);
        let addresses = (0..u64::from(access.bytes)).map(|offset| start.wrapping_add(offset));
        let before: Vec<Taint> = addresses.clone().map(|address| machine.memory.raw_byte(address)).collect();

        let secret_stores = |machine: &Machine| machine.counts[usize::from(access.site)].secret_stores;
        let earlier_stores = secret_stores(machine);
        let mask = if op.is_store() {
            let earlier_leaks = machine.observed.leaks.len();
            machine.step(op, summary);
            let collides =
                machine.observed.leaks[earlier_leaks..].iter().any(|it| it.kind == Kind::Collision);
            match op {
                Op::StoreUnion { is_certain: false, .. } => !0,
                // The first store over a secret is news, and no later one.
                _ if collides && !machine.counts[usize::from(access.site)].overwrote_secret => ATOMIC | WIDE,
                _ => ATOMIC,
            }
        } else {
            self.guard_load(machine, access, at, start);
            machine.step(op, summary);
            if machine.is_allocator_metadata(start) { 0 } else { !0 }
        };
        let stored_secret = secret_stores(machine) > earlier_stores;
        for (offset, (address, found)) in (0..).zip(addresses.zip(before)) {
            let name = Relative { displacement: at.displacement.wrapping_add(offset), ..at };
            if mask != 0 && !self.written.contains_key(&address) {
                let before = &mut self.bytes.entry(name).or_default().before;
                before.mask |= mask;
                before.taint |= found & mask;
            }
            if op.is_store() {
                self.written.insert(address, name);
                // A store that may not happen leaves old taint in place, which is not given again.
                let is_given = if let Op::StoreUnion { .. } = op {
                    stored_secret
                } else {
                    machine.memory.byte(address) != PUBLIC
                };
                self.bytes.entry(name).or_default().held |= if is_given { !0 } else { 0 };
            }
        }
    }

    fn guard_load(&mut self, machine: &Machine, access: &Access, at: Relative, address: u64) {
        if machine.asks_for_zone(access) {
            self.guards.push(Guard::Zone(at, machine.read_only.zone_of(address)));
        }
        if machine.scope.allocator_stack.is_some() {
            self.guards.push(Guard::AllocatorMetadata(at, machine.is_allocator_metadata(address)));
        }
    }

    fn pieces(&mut self, machine: &mut Machine) -> Vec<Piece> {
        for (&address, &name) in &self.written {
            let byte = self.bytes.entry(name).or_default();
            byte.after = Selection { mask: !0, taint: machine.memory.raw_byte(address) };
            if machine.gates.by_bits() {
                byte.bits[1] = bits_at(machine, address);
            }
        }
        let mut pieces: Vec<Piece> = Vec::new();
        for (&name, byte) in &self.bytes {
            let holds = |piece: &Piece| {
                piece.at.group == name.group && name.displacement - piece.at.displacement < PIECE_BYTES as u64
            };
            if !pieces.last().is_some_and(holds) {
                pieces.push(Piece {
                    at: name,
                    before: Selection::default(),
                    after: Selection::default(),
                    bits: Default::default(),
                    held: 0,
                });
            }
            let piece = pieces.last_mut().expect("there is one now");
            let shift = 8 * (name.displacement - piece.at.displacement);
            piece.held |= u128::from(byte.held) << shift;
            let wholes = [&mut piece.before, &mut piece.after].into_iter().chain(&mut piece.bits);
            for (whole, part) in wholes.zip([byte.before, byte.after].into_iter().chain(byte.bits)) {
                whole.mask |= u128::from(part.mask) << shift;
                whole.taint |= u128::from(part.taint) << shift;
            }
        }
        pieces
    }
}

//! Checks that a replay, compiled or not, has just the effect of the block's operations whenever it applies.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Mnemonic};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::cpu::Cpu;
use super::{RUN_WORDS, block_of, instructions};
use crate::taint::registers::{ALWAYS_PUBLIC, BITS, RSP, VECTORS, Word};
use crate::taint::shadow::ATOMIC;
use crate::taint::*;

/// It spans the end of a page.
const MEMORY: Range<u64> = 0xff80..0x1_0080;
/// Every address that the blocks can form from the `VALUES`.
const WATCHED: Range<u64> = 0xfe00..0x1_0280;
const VALUES: [u64; 8] = [0xff90, 0xff94, 0xffa0, 0xfff4, 0x1_0000, 0x1_0001, 0x1_0040, 0x1_0060];
const TAINTS: [Taint; 6] = [PUBLIC, PUBLIC, PUBLIC, WIDE, of_source(0), of_source(1)];

#[derive(Clone)]
struct World {
    registers: Registers,
    memory: Shadow,
    scope: Scope,
    words: Vec<u64>,
    counts: Vec<SiteCounts>,
}

fn read_only() -> ReadOnly {
    let mut read_only = ReadOnly::default();
    [0x1_0050..0x1_0070, 0xff00..0xffa0].into_iter().for_each(|range| read_only.insert(range));
    read_only
}

impl World {
    /// Whether the code at `entry` applied its replay.
    fn run_native(&mut self, native: &mut Native, entry: Entry) -> bool {
        // The code finds only cached pages, and leaves the last run of a stream alone.
        [WATCHED.start, WATCHED.end].into_iter().for_each(|address| _ = self.memory.piece(address));
        let stream = [&[0], &self.words[..], &[1]].concat();
        let taint = (&mut self.registers, &mut self.memory);
        native.run(&stream, &[entry], taint, &self.scope, Frame::default()) != (0, Outcome::Untouched)
    }

    fn with<T>(&mut self, observed: &mut Observed, act: impl FnOnce(&mut Machine) -> T) -> T {
        act(&mut Machine {
            registers: &mut self.registers,
            memory: &mut self.memory,
            scope: &mut self.scope,
            read_only: &read_only(),
            intrinsic: Intrinsic::default(),
            observed,
            counts: &mut self.counts,
            words: &self.words,
            gates: Gates::default(),
        })
    }

    /// Changes one thing that a run may depend on.
    fn disturb(&mut self, random: &mut SmallRng) {
        let taint = *TAINTS.choose(random).unwrap();
        let bytes = span(random.random_range(MEMORY), random.random_range(1..12));
        let bits = [!0, !0, 0, random.random()][random.random_range(0..4)];
        match random.random_range(0..17) {
            0..5 => {
                let limit = if random.random() { 16 } else { ALWAYS_PUBLIC };
                let word: Word = random.random_range(0..limit);
                let mask = low_bytes(random.random_range(1..=8)) << (8 * random.random_range(0..3));
                self.registers[word] = self.registers[word] & !mask | repeat(taint) & mask;
                self.registers[BITS + word] = self.registers[BITS + word] & !mask | bits & mask;
                self.registers[RSP] = 0;
            }
            5..9 => {
                self.memory.fill(bytes.clone(), taint);
                bytes.for_each(|address| self.memory.store_bits(address, 1, bits));
            }
            16 => self.words[random.random_range(VECTORS.into()..RUN_WORDS)] = random.random(),
            9 => self.memory.add(bytes, ATOMIC),
            10 => self.scope.allocator_stack = random.random_ratio(1, 3).then_some(0x1_0000..0x2_0000),
            _ => self.words[random.random_range(0..16)] = *VALUES.choose(random).unwrap(),
        }
    }

    fn state(&mut self, observed: &Observed, by_bits: bool) -> impl PartialEq + use<> {
        let registers = Vec::from_iter((0..ALWAYS_PUBLIC).map(|word| self.registers[word]));
        let mut bits = Vec::from_iter((0..ALWAYS_PUBLIC).map(|word| self.registers.secret_bits(word)));
        bits.extend(WATCHED.step_by(8).map(|address| self.memory.load_bits(address, 8)));
        let memory = Vec::from_iter(WATCHED.step_by(16).map(|address| self.memory.piece(address)));
        let leaks =
            Vec::from_iter(observed.leaks.iter().map(|it| (it.kind, it.site, it.taint, it.secret_bytes)));
        let held = Vec::from_iter(WATCHED.map(|address| self.memory.take_held(span(address, 1))));
        (registers, by_bits.then_some(bits), memory, held, self.counts.clone(), leaks, observed.used)
    }
}

/// Instructions of every form, with many more of the moves that make a block's accesses meet, and of those that
/// ask about values.
fn draw_instructions(random: &mut SmallRng) -> Vec<Vec<u8>> {
    let cpu = Cpu::new();
    let forms = Code::values().filter(|&code| {
        code.op_code().is_instruction()
            && code.op_code().mode64()
            && instructions::reason_to_skip(code).is_none()
    });
    let forms = Vec::from_iter(forms.filter(|code| code.flow_control() == FlowControl::Next));
    let sums = [Mnemonic::Add, Mnemonic::Sub, Mnemonic::And, Mnemonic::Or, Mnemonic::Cmp, Mnemonic::Lea];
    let sums = Vec::from_iter(forms.iter().filter(|it| sums.contains(&it.mnemonic())));
    let moves =
        Vec::from_iter(forms.iter().filter(|it| matches!(it.mnemonic(), Mnemonic::Mov | Mnemonic::Movups)));
    let drawn = (0..6000).filter_map(|_| {
        let code =
            *[forms.choose(random)?, moves.choose(random)?, sums.choose(random)?][random.random_range(0..3)];
        let (instruction, bytes) = instructions::draw(code, &cpu, random)?;
        let is_near =
            instruction.memory_displ_size() <= 1 && instruction.memory_index() == iced_x86::Register::None;
        is_near.then_some(bytes)
    });
    drawn.collect()
}

#[test]
fn a_replay_has_the_effect_of_the_operations() {
    let seed = super::seed();
    let random = &mut SmallRng::seed_from_u64(seed);
    let pool = draw_instructions(random);
    let (mut applied, mut declined, mut bases) = ([0; 2], 0, Bases::default());
    let mut native = Native::new().expect("this machine runs generated code");
    native.set_read_only(&read_only());
    for round in 0..1200 {
        let length = random.random_range(1..14);
        let code: Vec<u8> = pool.choose_multiple(random, length).flatten().copied().collect();
        let precision = if round % 4 == 0 { Precision::Bytes } else { Precision::Bits };
        let summary = compile(&block_of(&code, 0x40_0000), u64::MAX, precision).unwrap();
        let Some(footprint) = Footprint::of(&summary) else { continue };
        let mut start = World {
            registers: Registers::default(),
            memory: Shadow::default(),
            scope: Scope::default(),
            words: Vec::from_iter((0..RUN_WORDS).map(|_| *VALUES.choose(random).unwrap())),
            counts: vec![SiteCounts::default(); summary.sites.len()],
        };
        (0..random.random_range(0..80)).for_each(|_| start.disturb(random));
        let mut recorded = start.clone();
        bases.resolve(&footprint, &start.words);
        let replay =
            recorded.with(&mut Observed::default(), |it| Replay::record(it, &summary, &footprint, &bases));
        start.counts = recorded.counts;

        let source = Source { index: 0, summary: &summary, footprint: &footprint, words: start.words.len() };
        let entry = native.compile(source, &[(0, &replay)]).unwrap();

        for trial in 0..16 {
            let (changes, is_native) = (trial / 2 % 6, trial % 2 == 1);
            let mut plain = start.clone();
            (0..changes).for_each(|_| plain.disturb(random));
            plain.memory.take_held(WATCHED);
            let (mut replayed, mut observed) = (plain.clone(), Observed::default());
            let mut seen_in_replay = Observed::default();
            bases.resolve(&footprint, &plain.words);
            let has_applied = if is_native {
                replayed.run_native(&mut native, entry)
            } else {
                replayed.with(&mut seen_in_replay, |machine| replay.apply(machine, &bases))
            };
            if has_applied {
                applied[usize::from(is_native)] += 1;
                plain.with(&mut observed, |machine| machine.run(&summary));
                replayed.counts.iter_mut().zip(&replay.counts).for_each(|(total, it)| total.add(it, 1));
                (seen_in_replay.leaks, seen_in_replay.used) = (replay.leaks.clone(), replay.used);
            } else {
                declined += 1;
                assert!(
                    changes > 0 || is_native,
                    "with seed {seed}, an equal run of {code:02x?} was declined"
                );
            }
            assert!(
                plain.state(&observed, summary.by_bits) == replayed.state(&seen_in_replay, summary.by_bits),
                "with seed {seed}: {code:02x?}"
            );
        }
    }
    assert!(
        applied.iter().all(|&count| count > 2000) && declined > 1000,
        "{applied:?} applied, {declined} declined"
    );
}

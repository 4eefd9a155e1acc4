//! Draws two states for an instruction that differ only in bits marked secret.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rand::Rng;
use rand::rngs::SmallRng;

use super::cpu::{
    FLAGS, GENERAL, MEMORY, MORE_ZMM, MXCSR, OPMASKS, STATE_BYTES, State, X87_REGISTERS, XMM, XSAVE_HEADER,
    YMM_HIGH, ZMM_HIGH,
};

pub struct Inputs {
    pub states: [State; 2],
    pub secret: State,
}

pub fn position_of(register: Register) -> usize {
    GENERAL.start + 8 * register.full_register().number()
}

/// Where a state holds one byte of a vector register.
pub fn vector_position(register: usize, byte: usize) -> usize {
    match (register, byte) {
        (16.., _) => MORE_ZMM.start + 64 * (register - 16) + byte,
        (_, 32..) => ZMM_HIGH.start + 32 * register + byte - 32,
        _ => [XMM.start, YMM_HIGH.start][byte / 16] + 16 * register + byte % 16,
    }
}

/// Sparse and repeated values make equality, zero counts and valid divisions likely.
fn draw_state(random: &mut SmallRng) -> State {
    let mut state = State([0; STATE_BYTES]);
    let palette = random.random_range(0..4);
    let common: u64 = random.random();
    for at in (0..STATE_BYTES).step_by(8) {
        let word = match random.random_range(0..8) {
            _ if palette == 0 => random.random(),
            0..6 if palette == 1 => common,
            0..6 if palette == 2 => 0,
            0 => 0,
            1 => !0,
            2 => random.random_range(0..70),
            _ => random.random::<u64>() >> random.random_range(0..64),
        };
        state.set_word(at, word);
    }
    state.0[FLAGS].fill_with(|| random.random_range(0..2));
    state
}

impl Inputs {
    pub fn draw(instruction: &Instruction, memory: u64, random: &mut SmallRng) -> Self {
        let mut inputs =
            Self { states: [draw_state(random), draw_state(random)], secret: State([0; STATE_BYTES]) };
        inputs.choose_secrets(random);
        inputs.make_valid_save_area(0, random);
        inputs.aim(instruction, memory, random);
        let [first, second] = &mut inputs.states;
        for (at, secret) in inputs.secret.0.into_iter().enumerate() {
            second.0[at] = second.0[at] & secret | first.0[at] & !secret;
        }
        inputs
    }

    /// With few secret bytes, one flow seldom hides another that is missing.
    fn choose_secrets(&mut self, random: &mut SmallRng) {
        for part in [XMM, YMM_HIGH, GENERAL, FLAGS, MEMORY, ZMM_HIGH, MORE_ZMM, OPMASKS] {
            let (stride, run) =
                [(0, 0), (0, 0), (3, 1), (12, 1), (40, 1), (40, 8)][random.random_range(0..6)];
            let mut at = part.start + random.random_range(0..=stride);
            while stride > 0 && at < part.end {
                let bits = [0xff, 1 << random.random_range(0..8), random.random()][random.random_range(0..3)];
                self.secret.0[at..part.end.min(at + run)].fill(if part == FLAGS { 0xff } else { bits });
                at += run + random.random_range(0..2 * stride);
            }
        }
        self.secret.0[X87_REGISTERS].fill(if random.random_ratio(1, 4) { 0xff } else { 0 });
        if !is_x86_feature_detected!("avx512bw") {
            self.secret.0[ZMM_HIGH.start..].fill(0);
        }
    }

    fn fix(&mut self, at: usize, bytes: &[u8]) {
        self.states[0].0[at..at + bytes.len()].copy_from_slice(bytes);
        self.secret.0[at..at + bytes.len()].fill(0);
    }

    fn fix_register(&mut self, register: Register, value: u64) {
        self.fix(position_of(register), &value.to_le_bytes());
    }

    /// Makes a number small in both states. Its low byte may stay secret.
    fn make_small(&mut self, number: Range<usize>, limit: u8) {
        self.fix(number.start + 1, &[0; 7][..number.len() - 1]);
        self.states.iter_mut().for_each(|state| state.0[number.start] %= limit);
    }

    fn make_register_small(&mut self, register: Register, limit: u8) {
        self.make_small(position_of(register)..position_of(register) + 8, limit);
    }

    /// Default control words, some x87 registers in use, and all three components present.
    fn make_valid_save_area(&mut self, at: usize, random: &mut SmallRng) {
        self.fix(at, &[0; X87_REGISTERS.start]);
        self.fix(at, &[0x7f, 0x03, 0, 0, if random.random() { 0x7f } else { 0xff }]);
        self.fix(at + MXCSR.start, &0x1f80u32.to_le_bytes());
        self.fix(at + XSAVE_HEADER.start, &[0; 64]);
        self.fix(at + XSAVE_HEADER.start, &[7]);
    }

    /// Points everything that forms an address into the test's memory.
    fn aim(&mut self, instruction: &Instruction, memory: u64, random: &mut SmallRng) {
        use Mnemonic::*;
        let mut target = memory + 256 + if random.random() { 0 } else { random.random_range(0..64) };
        self.fix_register(Register::RSP, memory + 768);
        match instruction.mnemonic() {
            Leave | Enter => self.fix_register(Register::RBP, memory + 640),
            Maskmovq | Maskmovdqu | Vmaskmovdqu => self.fix_register(Register::RDI, target),
            Xlatb => return self.fix_register(Register::RBX, target),
            Bt | Btc | Btr | Bts
                if instruction.op0_kind() == OpKind::Memory && instruction.op1_kind() == OpKind::Register =>
            {
                self.make_register_small(instruction.op1_register(), 255);
            }
            _ if instruction.is_save_restore_instruction() => {
                target = memory;
                self.make_valid_save_area(MEMORY.start, random);
                self.fix_register(Register::RAX, random.random_range(0..8));
                self.fix_register(Register::RDX, 0);
            }
            _ if instruction.is_string_instruction() => {
                self.make_register_small(Register::RCX, 12);
                self.fix_register(Register::RSI, target);
                self.fix_register(Register::RDI, memory + random.random_range(192..384));
            }
            _ => {}
        }
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        if matches!(instruction.mnemonic(), Lea | Nop) || base == Register::None {
            return;
        }
        if index.is_gpr() && instruction.is_save_restore_instruction() {
            self.fix_register(index, 0);
        } else if index.is_gpr() {
            self.make_register_small(index, 17);
        } else if let Some(is_64_bit) = instruction.vsib() {
            let width = if is_64_bit { 8 } else { 4 };
            for at in (0..index.size()).step_by(width).map(|byte| vector_position(index.number(), byte)) {
                self.make_small(at..at + width, 17);
            }
        }
        self.fix_register(base, target.wrapping_sub(instruction.memory_displacement64()));
    }
}

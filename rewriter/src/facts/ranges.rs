//! Bounds on the addresses that loads use, as far as their own function proves them.
//!
//! That finds look-ups in a constant table, whose index is a byte or has been masked or shifted.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::{Doors, Effects, Exit, Function, Gpr, Graph};

/// Larger numbers are not followed, so no sum or product here overflows.
const LARGEST: i64 = u32::MAX as i64;

/// A register holds a number from `least` to `most`, plus the module's base address if `is_address`.
#[derive(Clone, Copy, PartialEq)]
struct Bounds {
    is_address: bool,
    least: i64,
    most: i64,
}

impl Bounds {
    fn number(least: i64, most: i64) -> Option<Self> {
        (0 <= least && most <= LARGEST).then_some(Self { is_address: false, least, most })
    }

    fn plus(self, other: Self) -> Option<Self> {
        let sum = Self::number(self.least + other.least, self.most + other.most)?;
        (!(self.is_address && other.is_address))
            .then_some(Self { is_address: self.is_address || other.is_address, ..sum })
    }

    fn moved(self, by: i64) -> Option<Self> {
        self.plus(Self { is_address: false, least: i32::try_from(by).ok()?.into(), most: by })
    }

    fn times(self, factor: i64) -> Option<Self> {
        if factor == 1 {
            return Some(self);
        }
        Self::number(self.least * factor, self.most * factor).filter(|_| !self.is_address)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct State([Option<Bounds>; 16]);

impl State {
    fn whole(&self, register: Register) -> Option<Bounds> {
        self.0[usize::from(Gpr::of(register).0)].filter(|_| register.is_gpr())
    }

    /// The value of an operand. One of less than 64 bits is bounded by its size, at least.
    fn operand(&self, instruction: &Instruction, operand: u32) -> Option<Bounds> {
        let register = instruction.op_register(operand);
        let (bytes, known) = match instruction.op_kind(operand) {
            OpKind::Register
                if matches!(register, Register::AH | Register::CH | Register::DH | Register::BH) =>
            {
                (1, None)
            }
            OpKind::Register if register.is_gpr() => (register.size(), self.whole(register)),
            OpKind::Memory => (instruction.memory_size().size(), None),
            _ => {
                let constant = instruction.try_immediate(operand).ok()? as i64;
                return Bounds::number(constant, constant);
            }
        };
        if bytes >= 8 {
            return known;
        }
        let most = (1 << (8 * bytes)) - 1;
        known.filter(|it| !it.is_address && it.most <= most).or(Bounds::number(0, most))
    }

    fn address(&self, instruction: &Instruction) -> Option<Bounds> {
        let term = |register: Register| match register {
            Register::None => Bounds::number(0, 0),
            Register::RIP => Some(Bounds { is_address: true, least: 0, most: 0 }),
            _ => self.whole(register).filter(|_| register.is_gpr64()),
        };
        let index = term(instruction.memory_index())?.times(instruction.memory_index_scale().into())?;
        term(instruction.memory_base())?.plus(index)?.moved(instruction.memory_displacement64() as i64)
    }

    /// What an instruction gives its first operand, if the result has enough bits for it.
    fn result(&self, instruction: &Instruction) -> Option<Bounds> {
        let operand = |position: u32| self.operand(instruction, position);
        let number = |position: u32| operand(position).filter(|it| !it.is_address);
        let count = || {
            number(1).filter(|it| {
                it.least == it.most && it.most < 24 + 8 * i64::from(instruction.mnemonic() == Mnemonic::Shr)
            })
        };
        match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Movzx => operand(1),
            Mnemonic::Lea => self.address(instruction),
            Mnemonic::Add => operand(0)?.plus(operand(1)?),
            Mnemonic::And => {
                Bounds::number(0, [0, 1].into_iter().filter_map(number).map(|it| it.most).min()?)
            }
            Mnemonic::Shl => number(0)?.times(1 << count()?.most),
            Mnemonic::Shr
                if instruction.op0_register().is_gpr64()
                    && instruction.try_immediate(1).is_ok_and(|bits| (32..64).contains(&bits)) =>
            {
                Bounds::number(0, (u64::MAX >> instruction.immediate(1)) as i64)
            }
            Mnemonic::Shr => Bounds::number(0, number(0)?.most >> count()?.most),
            _ => None,
        }
    }

    fn step(&mut self, instruction: &Instruction, effects: &Effects) {
        let target = instruction.op0_register();
        let is_followed = target.is_gpr32() || target.is_gpr64();
        let result = self.result(instruction).filter(|it| target.is_gpr64() || !it.is_address);
        let zero_extended = Bounds::number(0, LARGEST)
            .filter(|_| target.is_gpr32() && effects.kills.intersects(Gpr::of(target)));
        for (register, bounds) in (0..).map(Gpr).zip(&mut self.0) {
            if effects.writes.intersects(register) {
                *bounds = result.or(zero_extended).filter(|_| is_followed && register == Gpr::of(target));
            }
        }
    }
}

/// The index of each instruction of a function whose operand starts within known bounds, and those. A module
/// at a fixed address may use any number as one of its addresses.
pub fn bounded_operands(
    graph: &Graph,
    doors: &Doors,
    function: &Function,
    is_fixed: bool,
) -> Vec<(usize, Range<u64>)> {
    let is_entered = |&block: &usize| doors.is_door(graph, block).then(State::default);
    let mut at_start: Vec<_> = function.blocks.iter().map(is_entered).collect();
    let mut pending: Vec<_> = (0..at_start.len()).rev().collect();
    let run = |position: usize, mut state: State, visit: &mut dyn FnMut(usize, &State)| {
        for index in graph.blocks[function.blocks[position]].instructions.clone() {
            visit(index, &state);
            state.step(&graph.instructions[index], &graph.effects[index]);
        }
        state
    };
    while let Some(position) = pending.pop() {
        let (Some(start), block) = (at_start[position], &graph.blocks[function.blocks[position]]) else {
            continue;
        };
        let is_call = matches!(block.exit, Exit::Call(_) | Exit::IndirectCall);
        let end = if is_call { State::default() } else { run(position, start, &mut |_, _| {}) };
        for next in block
            .local_successors()
            .chain(block.next)
            .filter_map(|it| function.blocks.binary_search(&it).ok())
        {
            let agreed = |known: State| {
                State(std::array::from_fn(|at| known.0[at].filter(|&it| Some(it) == end.0[at])))
            };
            let joined = Some(at_start[next].map_or(end, agreed));
            if std::mem::replace(&mut at_start[next], joined) != joined {
                pending.push(next);
            }
        }
    }
    let mut found = Vec::new();
    for (position, start) in at_start.into_iter().enumerate() {
        run(position, start.unwrap_or_default(), &mut |index, state| {
            let bounds = state.address(&graph.instructions[index]).filter(|it| it.is_address || is_fixed);
            found.extend(bounds.map(|it| (index, it.least as u64..it.most as u64 + 1)));
        });
    }
    found
}

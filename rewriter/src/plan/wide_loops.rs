//! Finds the loops that copy, reverse or XOR buffers in small pieces, and can do 16 bytes at a time instead.
//!
//! A secret byte costs as much to store as a vector. Such a loop is one block, which only loads, XORs, stores, steps
//! its pointers, and compares one of them with a limit.

use iced_x86::{ConditionCode, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::{Action, Freshness};
use crate::facts::{BlockId, Exit, Facts, Gpr, Registers};

/// How many bytes a wide round does.
pub const WIDTH: i64 = 16;
const MOST_SOURCES: usize = 2;
const MOST_TRANSFERS: usize = 2;

/// Where a buffer's bytes are, by the registers at the start of a round. In a `WideLoop`, the lowest of its 16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stream {
    pub base: Register,
    pub index: Register,
    pub scale: u32,
    pub displacement: i64,
    pub is_backwards: bool,
}

impl Stream {
    fn moved(self, by: i64) -> Self {
        Self { displacement: self.displacement + by, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Register(Register),
    Constant(i32),
}

/// One buffer that the loop writes.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    /// What is XORed together.
    pub sources: Vec<Stream>,
    pub destination: Stream,
}

/// What a register holds after the loop, by the registers that step, as they are then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leftover {
    Pointer(Gpr, i64),
    /// The last bytes that were stored, so many.
    Stored(Stream, usize),
}

#[derive(Debug, PartialEq)]
pub struct WideLoop {
    pub transfers: Vec<Transfer>,
    /// The index of each store.
    pub stores: Vec<usize>,
    /// What a wide round adds to each register that steps.
    pub steps: Vec<(Gpr, i32)>,
    /// The loop is over when this register, of 32 or 64 bits, plus `lag` has reached the limit.
    pub counter: Register,
    pub lag: i64,
    pub limit: Limit,
    /// For the other registers that the loop writes and that are live after it.
    pub leftovers: Vec<(Gpr, Leftover)>,
}

/// The XOR of some loads of so many bytes.
#[derive(Clone, PartialEq)]
struct Value {
    bytes: usize,
    loads: Vec<Stream>,
    /// The rest of its register is zero.
    is_alone: bool,
    /// How many stores came before its last load.
    age: usize,
}

#[derive(Clone)]
enum Content {
    /// What a register held at the start of the round, plus a constant.
    Pointer(Gpr, i64),
    Value(Value),
}

/// One round of a loop, as far as it has been read.
struct Round {
    registers: [Content; 16],
    loads: usize,
    stores: Vec<(usize, Stream, Value)>,
}

fn number(register: Register) -> Option<usize> {
    let is_high = matches!(register, Register::AH | Register::CH | Register::DH | Register::BH);
    (register.is_gpr() && !is_high).then(|| Gpr::of(register).0.into())
}

impl Round {
    fn pointer(&self, register: Register) -> Option<(Gpr, i64)> {
        if let Content::Pointer(origin, added) = self.registers[number(register)?] {
            Some((origin, added))
        } else {
            None
        }
    }

    /// What the whole round adds to a register, if that is all that it does to it.
    fn step(&self, register: Register) -> Option<i64> {
        if register == Register::None {
            return Some(0);
        }
        self.pointer(register).filter(|&(origin, _)| origin == Gpr::of(register)).map(|(_, added)| added)
    }

    fn stream(&self, access: &Instruction) -> Option<Stream> {
        let resolved = |register: Register| match register {
            Register::None => Some((register, 0)),
            _ => self
                .pointer(register)
                .filter(|_| register.is_gpr64())
                .map(|(origin, added)| (origin.full(), added)),
        };
        let ((base, in_base), (index, in_index)) =
            (resolved(access.memory_base())?, resolved(access.memory_index())?);
        let (scale, written) = (access.memory_index_scale(), access.memory_displacement64() as i64);
        let displacement =
            i16::try_from(written.checked_add(in_base + in_index * i64::from(scale))?).ok()?.into();
        (base != Register::None && !access.has_segment_prefix() && !access.has_lock_prefix())
            .then_some(Stream { base, index, scale, displacement, is_backwards: false })
    }

    /// An operand's value. Of a register's, only the bytes that were loaded are known.
    fn value(&mut self, instruction: &Instruction, operand: u32) -> Option<Value> {
        let register = instruction.op_register(operand);
        if instruction.op_kind(operand) == OpKind::Memory {
            self.loads += 1;
            let loads = vec![self.stream(instruction)?];
            return Some(Value {
                bytes: instruction.memory_size().size(),
                loads,
                is_alone: true,
                age: self.stores.len(),
            });
        }
        match &self.registers[number(register)?] {
            Content::Value(value) if value.bytes <= register.size() => Some(value.clone()),
            _ => None,
        }
    }

    /// Fails at anything that such a loop does not do.
    fn read(&mut self, index: usize, instruction: &Instruction) -> Option<()> {
        let (target, source) = (instruction.op0_register(), instruction.op1_register());
        let constant = || i16::try_from(instruction.try_immediate(1).ok()? as i64).ok().map(i64::from);
        let plus = |(origin, added): (Gpr, i64), more: i64| Content::Pointer(origin, added + more);
        let content = match instruction.mnemonic() {
            Mnemonic::Mov if target.is_gpr64() && self.pointer(source).is_some() => {
                plus(self.pointer(source)?, 0)
            }
            Mnemonic::Mov if instruction.op0_kind() == OpKind::Memory => {
                Content::Value(self.value(instruction, 1)?)
            }
            Mnemonic::Mov | Mnemonic::Movzx => {
                let value = self.value(instruction, 1)?;
                Content::Value(Value { is_alone: value.is_alone && target.size() >= 4, ..value })
            }
            Mnemonic::Xor => {
                let (first, second) = (self.value(instruction, 0)?, self.value(instruction, 1)?);
                let (is_alone, loads) =
                    (first.is_alone && second.is_alone, [first.loads, second.loads].concat());
                Content::Value((first.bytes == second.bytes).then_some(Value {
                    bytes: first.bytes,
                    loads,
                    is_alone,
                    age: first.age.max(second.age),
                })?)
            }
            _ if !target.is_gpr64() => return None,
            Mnemonic::Add => plus(self.pointer(target)?, constant()?),
            Mnemonic::Sub => plus(self.pointer(target)?, -constant()?),
            Mnemonic::Inc => plus(self.pointer(target)?, 1),
            Mnemonic::Dec => plus(self.pointer(target)?, -1),
            _ => return None,
        };
        match content {
            Content::Value(value) if instruction.op0_kind() == OpKind::Memory => {
                let stream =
                    self.stream(instruction).filter(|_| instruction.memory_size().size() == value.bytes)?;
                self.stores.push((index, stream, value));
            }
            _ => self.registers[number(target)?] = content,
        }
        Some(())
    }

    /// How far the address of `stream` moves in a round.
    fn advance(&self, stream: Stream) -> Option<i64> {
        Some(self.step(stream.base)? + self.step(stream.index)? * i64::from(stream.scale))
    }

    /// The buffers that the round writes, and how many bytes of each. A store either goes on from the one before, in
    /// all of its buffers, or is the round's only one to its buffer.
    fn transfers(&self) -> Option<(Vec<Transfer>, i64)> {
        let (_, destination, first) = self.stores.first()?;
        let continued = self.stores.iter().try_fold(0, |done, (_, to, value)| {
            let goes_on = *to == destination.moved(done)
                && value.loads.iter().copied().eq(first.loads.iter().map(|it| it.moved(done)));
            goes_on.then_some(done + value.bytes as i64)
        });
        let (leaders, bytes) =
            continued.map_or((&self.stores[..], first.bytes as i64), |bytes| (&self.stores[..1], bytes));
        let directed = |stream: &Stream| match self.advance(*stream)? {
            -1 if bytes == 1 => Some(Stream { is_backwards: true, ..stream.moved(1 - WIDTH) }),
            advance => (advance == bytes).then_some(*stream),
        };
        let transfer = |(_, destination, value): &(usize, Stream, Value)| {
            let sources = value.loads.iter().map(directed).collect::<Option<Vec<_>>>()?;
            let fits = sources.len() <= MOST_SOURCES && (continued.is_some() || value.bytes == first.bytes);
            Some(Transfer { sources, destination: directed(destination).filter(|_| fits)? })
        };
        let is_wide = leaders.len() <= MOST_TRANSFERS && bytes < WIDTH && WIDTH % bytes == 0;
        Some((leaders.iter().map(transfer).collect::<Option<_>>().filter(|_| is_wide)?, bytes))
    }

    /// The counter, its lag and its limit, from the instruction that sets the flags for the jump.
    fn bound(&self, test: &Instruction, condition: ConditionCode) -> Option<(Register, i64, Limit)> {
        let [left, right] = [0, 1].map(|operand| test.op_register(operand));
        let is_fixed = |register: Register| register.is_gpr() && self.step(register) == Some(0);
        let other =
            test.try_immediate(1).map_or(Limit::Register(right), |limit| Limit::Constant(limit as i32));
        let (counted, limit) = match (test.mnemonic(), condition) {
            (Mnemonic::Add | Mnemonic::Sub | Mnemonic::Inc | Mnemonic::Dec, ConditionCode::ne) => {
                (left, Limit::Constant(0))
            }
            (Mnemonic::Cmp, ConditionCode::ne | ConditionCode::b) if !is_fixed(left) => (left, other),
            (Mnemonic::Cmp, ConditionCode::ne | ConditionCode::a) if is_fixed(left) => {
                (right, Limit::Register(left))
            }
            _ => return None,
        };
        let (origin, added) = self.pointer(counted).filter(|_| counted.size() >= 4)?;
        let step = self.step(origin.full()).filter(|&step| step != 0)?;
        let has_limit = if let Limit::Register(register) = limit { is_fixed(register) } else { true };
        (has_limit && (condition == ConditionCode::ne || (step > 0 && added == step))).then_some((
            origin.sized(counted.size()),
            added - step,
            limit,
        ))
    }

    /// How to get what the last round leaves in a register that does not step.
    fn leftover(&self, register: Gpr) -> Option<Leftover> {
        let (_, destination, stored) = self.stores.last()?;
        match &self.registers[usize::from(register.0)] {
            &Content::Pointer(origin, added) => {
                Some(Leftover::Pointer(origin, added - self.step(origin.full())?))
            }
            Content::Value(value) if value.is_alone && value == stored => {
                Some(Leftover::Stored(destination.moved(-self.advance(*destination)?), value.bytes))
            }
            Content::Value(_) => None,
        }
    }
}

impl WideLoop {
    pub fn streams(&self) -> impl Iterator<Item = Stream> {
        self.transfers
            .iter()
            .flat_map(|transfer| transfer.sources.iter().chain([&transfer.destination]))
            .copied()
    }

    /// All the registers that a wide round reads.
    pub fn registers(&self) -> Registers {
        let limit = if let Limit::Register(register) = self.limit { register } else { Register::None };
        let named =
            self.streams().flat_map(|stream| [stream.base, stream.index]).chain([self.counter, limit]);
        let named = named.filter(|register| register.is_gpr()).map(Gpr::of);
        named
            .chain(self.steps.iter().map(|&(register, _)| register))
            .fold(Registers::NONE, |all, it| all | it)
    }

    fn of(facts: &Facts, actions: &[Action], id: BlockId) -> Option<Self> {
        let (graph, block) = (&facts.graph, &facts.graph.blocks[id]);
        let [body @ .., test, jump] = &graph.instructions[block.instructions.clone()] else { return None };
        let registers = std::array::from_fn(|number| Content::Pointer(Gpr(number as u8), 0));
        let mut round = Round { registers, loads: 0, stores: Vec::new() };
        let steps_too = Some(test).filter(|test| test.mnemonic() != Mnemonic::Cmp);
        for (index, instruction) in block.instructions.clone().zip(body.iter().chain(steps_too)) {
            round.read(index, instruction)?;
        }
        let (transfers, bytes) = round.transfers()?;
        let (counter, lag, limit) = round.bound(test, jump.condition_code())?;
        let all = || (0..16).map(Gpr);
        let steps = all().filter_map(|it| Some((it, round.step(it.full()).filter(|&step| step != 0)?)));
        let steps = steps.map(|(register, step)| Some((register, (step * WIDTH / bytes).try_into().ok()?)));
        let [before, after] = [id, block.next?].map(|block| facts.liveness.through(graph, block)[0]);
        let overwritten = || all().filter(|it| round.step(it.full()).is_none());
        let leftovers =
            overwritten().filter(|&it| after.intersects(it)).map(|it| Some((it, round.leftover(it)?)));
        let found = Self {
            transfers,
            stores: round.stores.iter().map(|store| store.0).collect(),
            steps: steps.collect::<Option<_>>()?,
            counter,
            lag,
            limit,
            leftovers: leftovers.collect::<Option<_>>()?,
        };
        // A load that goes unused could still fault.
        let uses_every_load =
            round.loads == round.stores.iter().map(|store| store.2.loads.len()).sum::<usize>();
        let is_wide = uses_every_load
            && found.steps.iter().all(|&(register, _)| register != Gpr::RSP)
            && round.step(Register::RSP).is_some()
            && found.stores.iter().all(|&index| actions[index].freshness == Freshness::Always)
            && !overwritten().any(|register| before.intersects(register))
            && !(before | after).intersects(Registers::FLAGS);
        is_wide.then_some(found)
    }
}

pub fn find(facts: &Facts, actions: &[Action]) -> FxHashMap<BlockId, WideLoop> {
    let loops =
        (0..facts.graph.blocks.len()).filter(|&id| facts.graph.blocks[id].exit == Exit::Jump(Some(id)));
    loops.filter_map(|id| Some((id, WideLoop::of(facts, actions, id)?))).collect()
}

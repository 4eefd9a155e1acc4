//! Finds the loops that copy or XOR buffers in small pieces, and can do 16 bytes at a time instead.
//!
//! A secret byte costs as much to store as a vector. Such a loop is one block, which only loads, XORs, stores, steps
//! its pointers, and compares one of them with a limit.

use iced_x86::{ConditionCode, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::{Action, Freshness};
use crate::facts::{BlockId, Exit, Facts, Gpr, Registers};

/// How many bytes a wide round does.
pub const WIDTH: i64 = 16;

/// Where a buffer's next byte is, at the start of a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stream {
    pub base: Register,
    pub index: Register,
    pub scale: u32,
    pub displacement: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Register(Register),
    Constant(i32),
}

#[derive(Debug, PartialEq)]
pub struct WideLoop {
    /// What is XORed together, in the order of the loads.
    pub sources: Vec<Stream>,
    pub destination: Stream,
    /// The index of the first store, whose action the wide one takes.
    pub store: usize,
    /// What a wide round adds to each register that steps.
    pub steps: Vec<(Gpr, i32)>,
    /// The loop ends when this register, of 32 or 64 bits, has risen to the limit.
    pub counter: Register,
    pub limit: Limit,
}

/// A value of so many bytes, which is the XOR of these loads.
type Value = (usize, Vec<Stream>);

/// One round of a loop, as far as it has been read.
#[derive(Default)]
struct Round {
    /// What has been added to each general register.
    added: [i64; 16],
    values: [Option<Value>; 16],
    /// The registers that have held a value.
    overwritten: Registers,
    stores: Vec<(usize, Stream, Value)>,
}

fn number(register: Register) -> Option<usize> {
    let is_high = matches!(register, Register::AH | Register::CH | Register::DH | Register::BH);
    (register.is_gpr() && !is_high).then(|| Gpr::of(register).0.into())
}

impl Round {
    fn added_to(&self, register: Register) -> i64 {
        number(register).map_or(0, |number| self.added[number])
    }

    /// How far the address of `stream` has moved.
    fn advance(&self, stream: Stream) -> i64 {
        self.added_to(stream.base) + self.added_to(stream.index) * i64::from(stream.scale)
    }

    fn stream(&self, access: &Instruction) -> Option<Stream> {
        let (base, index) = (access.memory_base(), access.memory_index());
        let displacement = i64::from(i16::try_from(access.memory_displacement64() as i64).ok()?);
        let stream = Stream { base, index, scale: access.memory_index_scale(), displacement };
        let is_plain = base.is_gpr64() && (index.is_gpr64() || index == Register::None);
        (is_plain && !access.has_segment_prefix() && !access.has_lock_prefix())
            .then(|| Stream { displacement: displacement + self.advance(stream), ..stream })
    }

    /// An operand's value. Of a register's, only the bytes that were loaded are known.
    fn value(&self, instruction: &Instruction, operand: u32) -> Option<Value> {
        match instruction.op_kind(operand) {
            OpKind::Memory => Some((instruction.memory_size().size(), vec![self.stream(instruction)?])),
            OpKind::Register => {
                let register = instruction.op_register(operand);
                self.values[number(register)?].clone().filter(|(bytes, _)| *bytes <= register.size())
            }
            _ => None,
        }
    }

    /// Fails at anything that such a loop does not do.
    fn read(&mut self, index: usize, instruction: &Instruction) -> Option<()> {
        let target = instruction.op0_register();
        let value = match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Movzx => self.value(instruction, 1)?,
            Mnemonic::Xor => {
                let ((bytes, first), (other_bytes, second)) =
                    (self.value(instruction, 0)?, self.value(instruction, 1)?);
                (bytes == other_bytes).then(|| (bytes, [first, second].concat()))?
            }
            Mnemonic::Add | Mnemonic::Sub | Mnemonic::Inc if target.is_gpr64() => {
                self.added[number(target)?] += match instruction.mnemonic() {
                    Mnemonic::Inc => 1,
                    Mnemonic::Add => instruction.try_immediate(1).ok()? as i64,
                    _ => -(instruction.try_immediate(1).ok()? as i64),
                };
                return Some(());
            }
            _ => return None,
        };
        if instruction.op0_kind() == OpKind::Memory {
            let stream = self.stream(instruction).filter(|_| instruction.memory_size().size() == value.0)?;
            self.stores.push((index, stream, value));
        } else {
            self.values[number(target)?] = Some(value);
            self.overwritten |= Gpr::of(target);
        }
        Some(())
    }

    /// The bytes that a round stores, if each store goes on from the one before, in all of its buffers.
    fn bytes(&self) -> Option<i64> {
        let (_, destination, (_, sources)) = self.stores.first()?;
        self.stores.iter().try_fold(0, |done, (_, to, (bytes, from))| {
            let moved = |stream: &Stream| Stream { displacement: stream.displacement + done, ..*stream };
            let goes_on = *to == moved(destination) && from.iter().copied().eq(sources.iter().map(moved));
            goes_on.then_some(done + *bytes as i64)
        })
    }

    /// Which operand of the comparison counts, and up to what.
    fn bound(&self, comparison: &Instruction, jump: &Instruction) -> Option<(Register, Limit)> {
        let [left, right] = [0, 1].map(|operand| comparison.op_register(operand));
        let constant = comparison.try_immediate(1).ok().map(|limit| Limit::Constant(limit as i32));
        let (counter, limit) = match (jump.condition_code(), self.added_to(left) > 0) {
            (ConditionCode::ne | ConditionCode::b, true) => {
                (left, constant.unwrap_or(Limit::Register(right)))
            }
            (ConditionCode::ne | ConditionCode::a, false) => (right, Limit::Register(left)),
            _ => return None,
        };
        let is_word = |register: Register| register.is_gpr32() || register.is_gpr64();
        let is_fixed = match limit {
            Limit::Register(register) => is_word(register) && self.added_to(register) == 0,
            Limit::Constant(_) => true,
        };
        (comparison.mnemonic() == Mnemonic::Cmp && is_word(counter) && self.added_to(counter) > 0 && is_fixed)
            .then_some((counter, limit))
    }
}

impl WideLoop {
    /// All the registers that a wide round reads.
    pub fn registers(&self) -> Registers {
        let streams = self.sources.iter().chain([&self.destination]);
        let limit = if let Limit::Register(register) = self.limit { register } else { Register::None };
        let named = streams.flat_map(|stream| [stream.base, stream.index]).chain([self.counter, limit]);
        let named = named.filter(|register| register.is_gpr()).map(Gpr::of);
        named
            .chain(self.steps.iter().map(|&(register, _)| register))
            .fold(Registers::NONE, |all, it| all | it)
    }

    fn of(facts: &Facts, actions: &[Action], id: BlockId) -> Option<Self> {
        const MOST_SOURCES: usize = 2;
        let (graph, block) = (&facts.graph, &facts.graph.blocks[id]);
        let [body @ .., comparison, jump] = &graph.instructions[block.instructions.clone()] else {
            return None;
        };
        let mut round = Round::default();
        for (index, instruction) in block.instructions.clone().zip(body) {
            round.read(index, instruction)?;
        }
        let bytes = round.bytes().filter(|&bytes| bytes < WIDTH && WIDTH % bytes == 0)?;
        let (store, destination, (_, sources)) = round.stores[0].clone();
        let (counter, limit) = round.bound(comparison, jump)?;
        let stepping = (0..).map(Gpr).zip(round.added).filter(|&(_, step)| step != 0);
        let steps =
            stepping.map(|(register, step)| Some((register, (step * WIDTH / bytes).try_into().ok()?)));
        let found =
            Self { sources, destination, store, steps: steps.collect::<Option<_>>()?, counter, limit };

        // A wide round leaves nothing in the registers of values, or in the flags.
        let is_dead_at = |block: BlockId| {
            !facts.liveness.through(graph, block)[0].intersects(round.overwritten | Registers::FLAGS)
        };
        let loads =
            body.iter().filter(|it| it.op1_kind() == OpKind::Memory || it.op0_kind() == OpKind::Memory);
        let updates =
            body.iter().filter(|it| it.op0_kind() == OpKind::Memory && it.mnemonic() == Mnemonic::Xor);
        // A load that goes unused could still fault.
        let uses_every_load =
            loads.count() + updates.count() == round.stores.len() * (found.sources.len() + 1);
        let is_wide = found.sources.len() <= MOST_SOURCES
            && uses_every_load
            && found.sources.iter().chain([&destination]).all(|&stream| round.advance(stream) == bytes)
            && !found.registers().intersects(round.overwritten)
            && found.steps.iter().all(|&(register, _)| register != Gpr::RSP)
            && round.stores.iter().all(|&(index, ..)| actions[index].freshness == Freshness::Always)
            && is_dead_at(id)
            && is_dead_at(block.next?);
        is_wide.then_some(found)
    }
}

pub fn find(facts: &Facts, actions: &[Action]) -> FxHashMap<BlockId, WideLoop> {
    let loops =
        (0..facts.graph.blocks.len()).filter(|&id| facts.graph.blocks[id].exit == Exit::Jump(Some(id)));
    loops.filter_map(|id| Some((id, WideLoop::of(facts, actions, id)?))).collect()
}

//! Numbers the values in a procedure, so that equal calculations get equal numbers.
//!
//! A register that both paths leave with the same value, such as a loop counter, is not secret.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use iced_x86::{Instruction, Mnemonic, OpKind, Register, UsedMemory};
use rustc_hash::FxHashMap;

use super::{ARGUMENTS, RBP, REGISTERS, RSP, inputs, members};
use crate::code::{Gpr, Registers, Vector};
use crate::dual_path::procedure::{Node, NodeId};
use crate::dual_path::program::{Code, Program};

pub type ValueId = u32;

/// An address in the stack frame: a value that the stack pointer had, and the distance from it.
pub type Slot = (ValueId, i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Location {
    Register(usize),
    Slot(Slot),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// What a register held at the procedure's entry.
    Entry(usize),
    Constant(i64),
    /// An address in the module.
    Static(u64),
    ThreadPointer,
    /// The stack pointer, after an instruction moved it by an unknown amount.
    Stack(NodeId),
    Offset(ValueId, i64),
    Indexed {
        base: ValueId,
        index: ValueId,
        scale: u32,
    },
    Load {
        address: ValueId,
        size: u32,
    },
    Calculated {
        mnemonic: Mnemonic,
        inputs: Vec<ValueId>,
        output: usize,
    },
    /// What a call left in a register.
    Result(NodeId, usize),
    /// One of several values that meet at a node.
    Merged(NodeId, Location),
}

#[derive(Clone)]
pub struct State {
    pub registers: [ValueId; REGISTERS],
    /// The size and value of what was stored directly into the frame.
    pub slots: Rc<BTreeMap<Slot, (u32, ValueId)>>,
}

impl State {
    pub fn get(&self, location: Location) -> Option<ValueId> {
        match location {
            Location::Register(register) => Some(self.registers[register]),
            Location::Slot(slot) => self.slots.get(&slot).map(|entry| entry.1),
        }
    }

    fn set(&mut self, location: Location, value: ValueId) {
        match location {
            Location::Register(register) => self.registers[register] = value,
            Location::Slot(slot) => {
                _ = Rc::make_mut(&mut self.slots).entry(slot).and_modify(|it| it.1 = value)
            }
        }
    }

    /// The locations of this state that hold something else in `other`.
    fn changes<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Location> {
        let slots =
            self.slots.keys().take(if Rc::ptr_eq(&self.slots, &other.slots) { 0 } else { usize::MAX });
        let all = (0..REGISTERS).map(Location::Register).chain(slots.copied().map(Location::Slot));
        all.filter(|&location| self.get(location) != other.get(location))
    }
}

#[derive(Clone, Copy)]
pub struct Access {
    pub address: ValueId,
    /// Zero where a register decides it.
    pub size: u32,
    pub slot: Option<Slot>,
    pub value: ValueId,
}

/// What depends on the path by which a join was reached.
#[derive(Clone, Default)]
pub struct Difference {
    pub registers: Registers,
    /// With their sizes.
    pub slots: BTreeMap<Slot, u32>,
}

#[derive(Default)]
pub struct Values {
    /// Each comes after those that it is calculated from.
    pub all: Vec<Value>,
    ids: FxHashMap<Value, ValueId>,
    pub before: Vec<State>,
    pub after: Vec<State>,
    pub loads: Vec<Option<Access>>,
    pub stores: Vec<Option<Access>>,
}

impl Values {
    /// Takes every loop to change nothing, and starts again when it finds what one changes.
    pub fn number(program: &Program, code: &Code, nodes: &[Node], predecessors: &[Vec<NodeId>]) -> Self {
        let mut values = Self::default();
        let registers = std::array::from_fn(|register| values.id(Value::Entry(register)));
        let mut varying = vec![BTreeSet::new(); nodes.len()];
        loop {
            (values.before, values.after, values.loads, values.stores) = Default::default();
            for (id, node) in nodes.iter().enumerate() {
                let mut earlier =
                    predecessors[id].iter().filter(|&&from| from < id).map(|&from| &values.after[from]);
                let mut state =
                    earlier.next().cloned().unwrap_or_else(|| State { registers, slots: Rc::default() });
                let mut merged: Vec<_> = varying[id].iter().copied().collect();
                for other in earlier {
                    merged.extend(state.changes(other));
                }
                merged
                    .into_iter()
                    .for_each(|location| state.set(location, values.id(Value::Merged(id, location))));
                values.before.push(state.clone());
                let clobbered = node.callee().map(|callee| program.clobbered_by(callee));
                values.execute(code, id, node, clobbered, state);
            }
            let mut is_settled = true;
            for (id, from) in predecessors.iter().enumerate() {
                for &from in from.iter().filter(|&&from| from >= id) {
                    for location in values.before[id].changes(&values.after[from]) {
                        is_settled &= !varying[id].insert(location);
                    }
                }
            }
            if is_settled {
                return values;
            }
        }
    }

    fn id(&mut self, value: Value) -> ValueId {
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.all.push(value.clone());
            self.all.len() as ValueId - 1
        })
    }

    fn offset(&mut self, value: ValueId, distance: i64) -> ValueId {
        match self.all[value as usize] {
            _ if distance == 0 => value,
            Value::Constant(number) => self.id(Value::Constant(number.wrapping_add(distance))),
            Value::Offset(base, so_far) => self.offset(base, so_far.wrapping_add(distance)),
            _ => self.id(Value::Offset(value, distance)),
        }
    }

    fn split(&self, value: ValueId) -> Slot {
        if let Value::Offset(base, distance) = self.all[value as usize] {
            (base, distance)
        } else {
            (value, 0)
        }
    }

    pub fn slot(&self, address: ValueId) -> Option<Slot> {
        let is_stack = |&(base, _): &Slot| {
            use Value::{Entry, Merged, Stack};
            matches!(self.all[base as usize], Entry(RSP) | Stack(_) | Merged(_, Location::Register(RSP)))
        };
        Some(self.split(address)).filter(is_stack)
    }

    /// Where the stack pointer is before a node.
    pub fn stack_at(&self, id: NodeId) -> Slot {
        self.split(self.before[id].registers[RSP])
    }

    /// Whether a slot is the return address or lies beyond it.
    pub fn is_callers(&self, (base, distance): Slot) -> bool {
        self.all[base as usize] == Value::Entry(RSP) && distance >= 0
    }

    /// What differs after the given nodes, which lead to one join.
    pub fn difference(&self, arrivals: &[NodeId]) -> Difference {
        let mut difference = Difference::default();
        for (one, other) in arrivals.iter().zip(arrivals.iter().cycle().skip(1)) {
            for location in self.after[*one].changes(&self.after[*other]) {
                match location {
                    Location::Register(register) => difference.registers |= Registers(1 << register),
                    Location::Slot(slot) => {
                        _ = difference.slots.insert(slot, self.after[*one].slots[&slot].0)
                    }
                }
            }
        }
        difference
    }

    /// A program that is not position-independent holds its addresses as plain numbers.
    fn literal(&mut self, code: &Code, number: u64) -> ValueId {
        let is_address = !code.image.is_position_independent()
            && code.image.loadable().any(|segment| segment.range().contains(&number));
        self.id(if is_address { Value::Static(number) } else { Value::Constant(number as i64) })
    }

    fn address(
        &mut self,
        code: &Code,
        instruction: &Instruction,
        memory: &UsedMemory,
        state: &State,
    ) -> ValueId {
        let read = |register| number_of(register).map(|register| state.registers[register]);
        let (mut index, mut scale) = (read(memory.index()), memory.scale());
        let displacement = self.literal(code, memory.displacement());
        let base = match read(memory.base()) {
            None if instruction.is_ip_rel_memory_operand() => self.id(Value::Static(memory.displacement())),
            None if memory.segment() == Register::FS => {
                let thread = self.id(Value::ThreadPointer);
                self.offset(thread, memory.displacement() as i64)
            }
            None => displacement,
            Some(base) if matches!(self.all[displacement as usize], Value::Static(_)) => {
                (index, scale) = (Some(base), 2);
                displacement
            }
            Some(base) => self.offset(base, memory.displacement() as i64),
        };
        index.map_or(base, |index| self.id(Value::Indexed { base, index, scale }))
    }

    fn execute(
        &mut self,
        code: &Code,
        id: NodeId,
        node: &Node,
        clobbered: Option<Registers>,
        mut state: State,
    ) {
        let [mut load, mut store] = [node.load, node.store].map(|memory| {
            let address = self.address(code, &node.instruction, &memory?, &state);
            let size = memory?.memory_size().size() as u32;
            Some(Access { address, size, slot: self.slot(address).filter(|_| size > 0), value: address })
        });
        if let Some(Access { address, size, slot, value }) = &mut load {
            let held = slot.and_then(|slot| state.slots.get(&slot)).filter(|held| held.0 >= *size);
            *value =
                held.map_or_else(|| self.id(Value::Load { address: *address, size: *size }), |held| held.1);
        }
        if let Some(clobbered) = clobbered {
            for slot in ARGUMENTS.map(|register| self.slot(state.registers[register])).into_iter().flatten() {
                // An argument register may hold a stale copy of the stack pointer, hence only this slot.
                Rc::make_mut(&mut state.slots).remove(&slot);
            }
            members(clobbered)
                .for_each(|register| state.registers[register] = self.id(Value::Result(id, register)));
        } else if !node.successors.is_empty() {
            let result = self.calculate(code, id, node, load.map(|load| load.value), &mut state);
            store.iter_mut().for_each(|store| store.value = result);
        }
        if let Some(Access { slot: Some((base, start)), size, value, .. }) = store {
            const WIDEST: i64 = 64;
            let slots = Rc::make_mut(&mut state.slots);
            let near =
                slots.range((base, start.saturating_sub(WIDEST))..(base, start.saturating_add(size.into())));
            let covered: Vec<_> =
                near.filter(|(at, held)| at.1 + i64::from(held.0) > start).map(|it| *it.0).collect();
            covered.iter().for_each(|slot| _ = slots.remove(slot));
            slots.insert((base, start), (size, value));
        }
        self.after.push(state);
        self.loads.push(load);
        self.stores.push(store);
    }

    /// Updates the registers, and returns the main result.
    fn calculate(
        &mut self,
        code: &Code,
        id: NodeId,
        node: &Node,
        loaded: Option<ValueId>,
        state: &mut State,
    ) -> ValueId {
        use Mnemonic::*;
        let (instruction, old) = (&node.instruction, state.registers);
        let operands: Vec<_> = (0..instruction.op_count())
            .map(|operand| match instruction.op_kind(operand) {
                OpKind::Register => number_of(instruction.op_register(operand)).map(|register| old[register]),
                _ => instruction
                    .try_immediate(operand)
                    .ok()
                    .map(|number| self.literal(code, number))
                    .or(loaded),
            })
            .collect();
        let step =
            instruction.try_immediate(1).ok().filter(|_| instruction.op_count() == 2).map(|it| it as i64);
        let exact = match (instruction.mnemonic(), &operands[..], step) {
            (Mov | Movsxd | Movd | Movq | Movaps | Movapd | Movups | Movdqa | Movdqu, &[_, source], _) => {
                source
            }
            (Push, &[source], _) => source,
            (Pop | Leave, ..) => loaded,
            (Add, &[Some(value), _], Some(step)) => Some(self.offset(value, step as i32 as i64)),
            (Sub, &[Some(value), _], Some(step)) => Some(self.offset(value, -i64::from(step as i32))),
            (Inc, &[Some(value)], _) => Some(self.offset(value, 1)),
            (Dec, &[Some(value)], _) => Some(self.offset(value, -1)),
            (Xor | Sub | Pxor | Xorps, &[left, right], _) if left == right => {
                Some(self.id(Value::Constant(0)))
            }
            (Lea, ..) => Some(self.address(code, instruction, &operand_of(instruction), state)),
            _ => None,
        };
        let given =
            (0..instruction.op_count()).filter(|&operand| instruction.op_kind(operand) != OpKind::Register);
        let addressing = [instruction.memory_base(), instruction.memory_index()].map(number_of);
        let is_read = |&register: &usize| {
            let mut named =
                (0..instruction.op_count()).map(|operand| number_of(instruction.op_register(operand)));
            !addressing.contains(&Some(register)) || named.any(|it| it == Some(register))
        };
        let read = members(inputs(node)).filter(is_read).map(|register| old[register]);
        let inputs: Vec<_> = read.chain(given.filter_map(|operand| operands[operand as usize])).collect();
        let mut calculated = |output| {
            self.id(Value::Calculated { mnemonic: instruction.mnemonic(), inputs: inputs.clone(), output })
        };
        members(node.effects.writes).for_each(|register| state.registers[register] = calculated(register));
        let result = exact.unwrap_or_else(|| calculated(REGISTERS));
        let destination =
            if instruction.mnemonic() == Leave { Some(RBP) } else { number_of(instruction.op0_register()) };
        if let Some(register) = destination.filter(|_| exact.is_some() && instruction.mnemonic() != Push) {
            state.registers[register] = result;
        }
        state.registers[RSP] = match instruction.mnemonic() {
            Leave => self.offset(old[RBP], 8),
            Push | Pushfq | Pop | Popfq if destination != Some(RSP) => {
                self.offset(old[RSP], instruction.stack_pointer_increment().into())
            }
            _ => state.registers[RSP],
        };
        if self.slot(state.registers[RSP]).is_none() {
            state.registers[RSP] = self.id(Value::Stack(id));
        }
        result
    }
}

fn number_of(register: Register) -> Option<usize> {
    let set = match register {
        _ if register.is_gpr() => Registers::from(Gpr::of(register)),
        _ if register.is_vector_register() => Vector::of(register).into(),
        _ => return None,
    };
    members(set).next()
}

/// What `lea` would access, if it did.
fn operand_of(lea: &Instruction) -> UsedMemory {
    let (base, index, scale) = (lea.memory_base(), lea.memory_index(), lea.memory_index_scale());
    let (size, access) = (lea.memory_size(), iced_x86::OpAccess::NoMemAccess);
    UsedMemory::new(Register::None, base, index, scale, lea.memory_displacement64(), size, access)
}

//! What one instruction does to the numbered values.

use std::rc::Rc;

use iced_x86::{Instruction, Mnemonic, OpKind, Register, UsedMemory};

use super::procedure::{Node, NodeId};
use super::program::Code;
use super::values::{Access, State, Value, ValueId, Values};
use super::{ARGUMENTS, RBP, REGISTERS, RSP, inputs, members};
use crate::facts::{Gpr, Registers, Vector};

impl Values {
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

    pub(super) fn execute(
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

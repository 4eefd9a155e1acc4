//! What one step does to the forms of registers and slots.
//!
//! These are guesses. The new code checks each one that it relies on, so a wrong one costs protection, which the next
//! analysis shows, and never the result.

use std::collections::BTreeMap;
use std::rc::Rc;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::forms::{Capture, Form, Holder, Term, Value};
use super::steps::{Op, Place, Step, StepId};
use crate::facts::Gpr;
use crate::facts::procedures::{Code, RAX, RDX, RSP};

/// Among the registers, that of the carried word.
pub const CARRIED: usize = 16;

#[derive(Clone, Default, PartialEq)]
pub struct State {
    pub registers: [Rc<Value>; 17],
    /// By height, each with its size.
    pub slots: Rc<BTreeMap<i64, (usize, Value)>>,
    /// The two values that the flags last compared.
    pub compared: Rc<[Value; 2]>,
}

/// A value, and where the new code could note it down.
struct Operand(Value, Option<Holder>);

pub struct Evaluation<'a> {
    pub code: &'a Code<'a>,
    pub id: StepId,
    pub step: &'a Step,
    /// Of two unbounded parts of a sum, whether the first is the secret one. It also counts beside a bounded part.
    pub is_swapped: bool,
    pub before: &'a State,
}

impl Evaluation<'_> {
    /// A program at a fixed address holds its addresses as plain numbers.
    fn literal(&self, number: u64) -> Value {
        let image = &self.code.image;
        let is_address =
            !image.is_position_independent() && image.loadable().any(|it| it.range().contains(&number));
        let plain = Form::number(0, 0).plus(&Form::number(number as i64, number as i64));
        if is_address { Form::at(Term::Module, number as i64).into() } else { plain.into() }
    }

    fn register(&self, register: Register) -> Operand {
        match register {
            Register::None => Operand(Form::number(0, 0).into(), None),
            Register::RSP => Operand(Form::at(Term::Frame, self.step.height).into(), None),
            Register::AH | Register::BH | Register::CH | Register::DH => {
                Operand(Value::Unknown.narrowed(1), None)
            }
            _ if register.is_gpr() => {
                let whole = Gpr::of(register);
                Operand(
                    self.before.registers[usize::from(whole.0)].narrowed(register.size()),
                    Some(whole.into()),
                )
            }
            _ => Operand(Value::Unknown, None),
        }
    }

    fn captured(&self, Operand(value, holder): &Operand) -> Value {
        let capture =
            |holder| Form::at(Term::Captured(Capture { step: self.id, is_after: false, holder }), 0).into();
        holder.map_or(value.clone(), capture)
    }

    /// `first + factor * second`. A part that is not bounded is taken for the public start, if the other can be the index.
    fn sum(&self, first: &Operand, second: &Operand, factor: i64) -> Value {
        let is_unbounded = |it: &Value| it.forms().is_empty() || it.forms().iter().any(Form::is_wide);
        let varies = |it: &Value| !is_unbounded(it) && it.forms().iter().any(|form| !form.is_fixed());
        let is_start = |it: &Value| it.forms().iter().any(|form| !form.terms.is_empty());
        let as_index = |it: &Value| if it.forms().is_empty() { Form::wide().into() } else { it.clone() };
        let (a, b) = (&first.0, &second.0);
        let parts = match [a, b].map(is_unbounded) {
            [true, false] if varies(b) && !(self.is_swapped && is_start(b)) => {
                [self.captured(first), b.clone()]
            }
            [false, true] if varies(a) && !self.is_swapped => [a.clone(), self.captured(second)],
            [true, false] if is_start(b) => [as_index(a), b.clone()],
            [false, true] if is_start(a) || factor != 1 => [a.clone(), as_index(b)],
            [true, true] if a.number().is_some() && b.number().is_some() => [a.clone(), b.clone()],
            [true, true]
                if factor == 1 && (a.number().is_some() || (self.is_swapped && b.number().is_none())) =>
            {
                [as_index(a), self.captured(second)]
            }
            [true, true] if self.is_swapped && is_start(a) => [a.clone(), self.captured(second)],
            [true, true] => [self.captured(first), as_index(b)],
            _ => [a.clone(), b.clone()],
        };
        let pairs = parts[0].forms().iter().flat_map(|a| parts[1].forms().iter().map(move |b| (a, b)));
        Value::among(pairs.map(|(a, b)| a.plus(&b.times(factor)?)))
    }

    pub fn address(&self, instruction: &Instruction) -> Value {
        let displacement = instruction.memory_displacement64();
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let (base, index) = (base.full_register(), index.full_register());
        let scale = i64::from(instruction.memory_index_scale());
        let variable = match (self.step.access.map(|it| it.place), base) {
            (Some(Place::Frame(height)), _) => return Form::at(Term::Frame, height).into(),
            (_, Register::RIP) => return Form::at(Term::Module, displacement as i64).into(),
            _ if base == index => self.register(base).0.map(|form| form.times(scale + 1)),
            (_, Register::None) => self.sum(&self.register(base), &self.register(index), scale),
            _ if index == Register::None => self.register(base).0,
            _ => self.sum(&self.register(base), &self.register(index), scale),
        };
        self.sum(&Operand(variable, None), &Operand(self.literal(displacement), None), 1)
    }

    /// The bounds of what a constant table holds.
    fn contents(&self, address: &Value, bytes: usize) -> Option<Form> {
        let table =
            address.single().filter(|it| it.terms == [(Term::Module, 1)] && !it.is_wide() && bytes <= 4)?;
        let entries = (table.least..=table.most).step_by(table.stride.max(1) as usize).map(|at| {
            let entry = self.code.image.bytes(at as u64, bytes as u64);
            let is_constant =
                entry.len() == bytes && self.code.image.is_constant(at as u64..at as u64 + bytes as u64);
            is_constant.then(|| entry.iter().rev().fold(0, |number, &byte| number << 8 | i64::from(byte)))
        });
        let entries: Vec<_> = entries.collect::<Option<_>>()?;
        Some(Form::number(*entries.iter().min()?, *entries.iter().max()?))
    }

    fn operand(&self, instruction: &Instruction, operand: u32) -> Operand {
        match instruction.op_kind(operand) {
            OpKind::Register => self.register(instruction.op_register(operand)),
            OpKind::Memory => {
                let (address, bytes) = (self.address(instruction), instruction.memory_size().size());
                let fixed = |term| address.single().and_then(|it| it.fixed_in(term));
                let held = fixed(Term::Frame)
                    .and_then(|at| self.before.slots.get(&at))
                    .filter(|held| held.0 >= bytes);
                let value = held.map_or_else(|| self.contents(&address, bytes).into(), |held| held.1.clone());
                let holder = match self.step.access.map(|it| it.place) {
                    Some(Place::Frame(height)) => Some(Holder::Slot(height)),
                    Some(Place::Mapped) => fixed(Term::Module).map(|at| Holder::Static(at as u64)),
                    _ => None,
                };
                Operand(value.narrowed(bytes.max(1)), holder.filter(|_| bytes == 8))
            }
            OpKind::Immediate32 if !matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::And) => {
                Operand(self.literal(instruction.immediate32() as i32 as u64), None)
            }
            _ => Operand(
                instruction.try_immediate(operand).map_or(Value::Unknown, |it| self.literal(it)),
                None,
            ),
        }
    }

    /// What an instruction gives its first operand, which has so many bytes.
    fn result(&self, instruction: &Instruction, bytes: usize) -> Value {
        use Mnemonic::*;
        let count = instruction.op_count();
        let [a, b] =
            [count.saturating_sub(2), count.saturating_sub(1)].map(|it| self.operand(instruction, it));
        let constant = |number: i64| Operand(Form::number(number, number).into(), None);
        let upper = |it: &Value| it.number().filter(|form| form.least >= 0).map(|form| form.most);
        let is_same = count > 1 && a.1.is_some() && a.1 == b.1;
        let is_mask = |it: &Value| it.number().is_some_and(|form| (form.least, form.most) == (-1, 0));
        let by = |shift: fn(&Value, u32) -> Value| {
            b.0.constant().map_or(Value::Unknown, |it| shift(&a.0, it as u32 & 63))
        };
        match instruction.mnemonic() {
            Mov | Movzx | Movsxd => b.0,
            Movsx => {
                let half =
                    1 << (8 * instruction.op1_register().size().max(instruction.memory_size().size()) - 1);
                if upper(&b.0).is_some_and(|most| most < half) {
                    b.0
                } else {
                    Form::number(-half, half - 1).into()
                }
            }
            Lea => self.address(instruction),
            Xor | Sub if is_same => constant(0).0,
            Sbb if is_same => Form::number(-1, 0).into(),
            Add if is_same => a.0.map(|form| form.times(2)),
            Add => self.sum(&a, &b, 1),
            Sub => match (a.0.number(), b.0.number()) {
                // A remainder, as compilers compute it.
                (Some(Form { stride: 1, .. }), Some(&Form { stride: stride @ 3.., .. })) => {
                    Form { is_guess: true, ..Form::number(0, stride - 1) }.into()
                }
                (_, Some(number)) if !number.is_wide() => self.sum(&a, &b, -1),
                _ => Value::Unknown,
            },
            Inc => self.sum(&b, &constant(1), 1),
            Dec => self.sum(&b, &constant(-1), 1),
            Neg => b.0.map(|form| form.times(-1)),
            Imul if count > 1 => match (a.0.constant(), b.0.constant()) {
                (_, Some(factor)) => scaled(&a.0, factor),
                (Some(factor), _) => scaled(&b.0, factor),
                _ => upper(&a.0)
                    .zip(upper(&b.0))
                    .and_then(|(a, b)| Form::number(0, a).times(b).map(|it| Form::number(0, it.most)))
                    .into(),
            },
            Shl | Sal | Shlx => by(|value, count| scaled(value, 1 << count.min(41))),
            Shr | Shrx | Sar | Sarx => match (upper(&a.0), b.0.constant()) {
                (Some(most), count)
                    if matches!(instruction.mnemonic(), Shr | Shrx) || most <= i32::MAX.into() =>
                {
                    Form::number(0, most >> (count.unwrap_or(0) & 63)).into()
                }
                (_, Some(count)) if count & 63 >= 24 || bytes < 8 => {
                    let values = 1 << (8 * bytes as i64 - (count & 63)).clamp(1, 40);
                    let least = if matches!(instruction.mnemonic(), Shr | Shrx) { 0 } else { -values / 2 };
                    Form::number(least, least + values - 1).into()
                }
                _ => Value::Unknown,
            },
            // A pointer or null.
            And if is_mask(&b.0) && a.0.number().is_none() => {
                if a.0.forms().is_empty() {
                    self.captured(&a)
                } else {
                    a.0
                }
            }
            And if is_mask(&a.0) && b.0.number().is_none() => {
                if b.0.forms().is_empty() {
                    self.captured(&b)
                } else {
                    b.0
                }
            }
            And => {
                let stride =
                    |it: &Operand| it.0.constant().map_or(1, |mask| 1 << mask.trailing_zeros().min(16));
                let most = upper(&a.0).into_iter().chain(upper(&b.0)).min();
                most.map(|most| Form { stride: stride(&a).max(stride(&b)), ..Form::number(0, most) }).into()
            }
            Andn => upper(&b.0).map(|most| Form::number(0, most)).into(),
            Or | Xor => {
                match [upper(&a.0), upper(&b.0)].map(|it| it.filter(|&most| most <= super::forms::WIDEST)) {
                    [Some(a), Some(b)] => {
                        Form::number(0, ((a | b) as u64 + 1).next_power_of_two() as i64 - 1).into()
                    }
                    [Some(_), None] | [None, Some(_)] if instruction.mnemonic() == Or => self.sum(&a, &b, 1),
                    _ => Value::Unknown,
                }
            }
            Popcnt | Tzcnt | Lzcnt | Bsf | Bsr => Form::number(0, 64).into(),
            Pextrb | Vpextrb => Value::Unknown.narrowed(1),
            Pextrw | Vpextrw | Pmovmskb => Value::Unknown.narrowed(2),
            _ if instruction.condition_code() == iced_x86::ConditionCode::None => Value::Unknown,
            _ if count == 1 => Form::number(0, 1).into(),
            _ => {
                let [a, b] = [a, b].map(|it| if it.0.forms().is_empty() { self.captured(&it) } else { it.0 });
                a.or(&b)
            }
        }
    }

    pub fn after(&self) -> State {
        let (mut state, step) = (self.before.clone(), self.step);
        for register in (0..16).filter(|&it| step.effects.writes.intersects(Gpr(it as u8))) {
            state.registers[register] = Rc::default();
        }
        match &step.op {
            Op::Fetch(instruction) => state.registers[CARRIED] = self.operand(instruction, 1).0.into(),
            Op::Run(instruction) | Op::Put(instruction) => self.run(instruction, &mut state),
            &Op::Divide { bytes, .. } => self.divide(&self.before.registers[CARRIED], bytes, &mut state),
            // What the repair has noted down does not outlast it.
            Op::Leave(_) => {
                let is_lost =
                    |value: &Value| value.forms().iter().any(|form| form.captures().next().is_some());
                state.registers.iter_mut().filter(|it| is_lost(it)).for_each(|it| *it = Rc::default());
                Rc::make_mut(&mut state.slots).retain(|_, held| !is_lost(&held.1));
            }
            _ => {}
        }
        state
    }

    fn divide(&self, divisor: &Value, bytes: usize, state: &mut State) {
        let remainder = divisor
            .number()
            .filter(|it| it.least >= 0 && bytes >= 4)
            .map(|it| Form::number(0, (it.most - 1).max(0)));
        state.registers[RDX] = Rc::new(remainder.into());
    }

    fn run(&self, instruction: &Instruction, state: &mut State) {
        use Mnemonic::*;
        let (target, is_memory) = (instruction.op0_register(), instruction.op0_kind() == OpKind::Memory);
        let bytes = if is_memory { instruction.memory_size().size() } else { target.size() };
        let result = match (instruction.mnemonic(), &self.step.op) {
            (Cdqe, _) => return state.registers[RAX] = self.register(Register::EAX).0.into(),
            (Cwde, _) => return state.registers[RAX] = self.register(Register::AX).0.into(),
            (Div | Idiv, _) => return self.divide(&self.operand(instruction, 0).0, bytes, state),
            (Cmp, _) => return state.compared = [0, 1].map(|it| self.operand(instruction, it).0).into(),
            (Test, _) => return state.compared = [self.operand(instruction, 0).0, self.literal(0)].into(),
            _ if instruction.op_count() == 0 => return,
            (_, Op::Put(_)) => (*self.before.registers[CARRIED]).clone(),
            _ if (1..=8).contains(&bytes) => self.result(instruction, bytes).narrowed(bytes),
            _ => Value::Unknown,
        };
        if instruction.rflags_modified() != 0 {
            state.compared = [result.clone(), self.literal(0)].into();
        }
        if is_memory && self.step.access.is_some_and(|it| it.writes) {
            if let Some(at) = self.address(instruction).single().and_then(|it| it.fixed_in(Term::Frame)) {
                let slots = Rc::make_mut(&mut state.slots);
                slots.retain(|&other, held| other + held.0 as i64 <= at || at + bytes as i64 <= other);
                slots.extend((bytes <= 8).then_some((at, (bytes, result))));
            }
        } else if target.is_gpr()
            && Gpr::of(target).0 != RSP as u8
            && self.step.effects.writes.intersects(Gpr::of(target))
        {
            let register = usize::from(Gpr::of(target).0);
            let was_small = self.before.registers[register]
                .number()
                .is_some_and(|it| it.least >= 0 && it.most >> (8 * bytes.min(4)) == 0);
            state.registers[register] = Rc::new(match result.single() {
                _ if (Register::AH..=Register::BH).contains(&target) => Value::Unknown,
                Some(form) if bytes < 4 && !was_small => Value::Low(bytes, form.clone()),
                _ => result,
            });
        }
    }
}

/// What is scaled is an index.
fn scaled(value: &Value, factor: i64) -> Value {
    if value.forms().is_empty() {
        Form::wide().times(factor).into()
    } else {
        value.map(|form| form.times(factor))
    }
}

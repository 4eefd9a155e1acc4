//! Writes a module's repairs. `docs/constant-time.md` describes the code.

mod access;
mod division;
mod exits;
mod frame;
mod lookup;
mod paths;
mod scratch;
mod tree;

use std::collections::BTreeMap;

use iced_x86::Code::*;
use iced_x86::{Code as Opcode, Register};
use rustc_hash::FxHashMap;

use super::assembler::{Assembler, Heat, Label, Memory, Target, emit};
use super::{Diverted, Hooked, Moved, divert};
use crate::facts::Registers;
use crate::facts::procedures::{Code, Program};
use crate::plan::Detours;
use crate::plan::constant_time::operands::mapped_ranges;
use crate::plan::constant_time::{Holder, Op, Repair, Step, StepId};
use frame::{Frame, Routines};
use scratch::word;
use tree::Tree;

/// What a piece of the new code is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Step,
    /// The only path goes back to the original code, for what the repair cannot run.
    Leaves,
    /// The wanted path does, while others wait.
    Escapes,
    /// An unwanted path ends there.
    Abandons,
    /// The wanted path goes back for an access or a division that faults.
    Faults,
    /// Or for an address outside its table, or a divisor other than the expected one.
    PastTable,
    /// Or at one of the repair's bounds.
    PastBound(usize),
    /// An unwanted path ends at one.
    AtBound(usize),
    OutOfFuel,
}

#[derive(Clone, Copy)]
pub enum Origin {
    /// Routines.
    Shared,
    /// An instruction of the module that has only moved.
    Moved(u64),
    /// A step of one of the repairs.
    Step { repair: usize, step: StepId, role: Role },
}

/// A repair's call of shared code, by labels or by addresses.
#[derive(Clone, Copy)]
pub struct Call<Place> {
    pub repair: usize,
    pub routine: Place,
    pub returns_to: Place,
}

/// What all of a module's repairs use.
struct Shared<'a> {
    code: &'a Code<'a>,
    routines: Routines,
    /// Whether stores need not allow for other threads.
    is_alone: bool,
    /// The address of the added data, which has a word for each of these dynamic symbols.
    data: u64,
    imports: Vec<u32>,
    /// For each instruction that leads into a repair, its copy that does not.
    past_gates: FxHashMap<u64, Label>,
    stand_in_module: usize,
    /// The instructions of the stand-ins that are jumped to.
    stand_ins: FxHashMap<u64, Label>,
    /// The look-ups that are called, as there are too many to write out.
    trees: Vec<(Tree, Label)>,
    calls: Vec<Call<Label>>,
    pieces: Vec<(Label, Origin)>,
}

impl Shared<'_> {
    fn slot_of(&mut self, symbol: u32) -> u64 {
        let index = self.imports.iter().position(|&it| it == symbol).unwrap_or(self.imports.len());
        self.imports.extend((index == self.imports.len()).then_some(symbol));
        self.data + 8 * index as u64
    }

    fn stand_in_label(&mut self, asm: &mut Assembler, address: u64) -> Label {
        *self.stand_ins.entry(address).or_insert_with(|| asm.new_label())
    }
}

struct Emitter<'a, 'code> {
    asm: &'a mut Assembler,
    shared: &'a mut Shared<'code>,
    moved: &'a Moved,
    /// The index of `repair`.
    number: usize,
    repair: &'a Repair,
    frame: Frame,
    /// How much of a vector register the repaired code uses.
    vector_bytes: usize,
    uses_fuel: bool,
    labels: Vec<Label>,
    resumptions: BTreeMap<StepId, Label>,
    /// The step being emitted.
    at: StepId,
    /// A jump that is left out if its target comes next.
    due: Option<Label>,
}

/// A module's new code.
pub struct Repaired {
    pub asm: Assembler,
    pub diverted: Vec<Diverted>,
    /// The dynamic symbols whose addresses make up the added data.
    pub imports: Vec<u32>,
    /// Where each piece starts. It ends where the next does.
    pub pieces: Vec<(Label, Origin)>,
    pub calls: Vec<Call<Label>>,
}

pub struct Settings {
    pub module: usize,
    pub stand_in_module: usize,
    /// Where the added data will be.
    pub data: u64,
    pub is_alone: bool,
}

/// Tells the routines which pages the module has.
fn own_pages(asm: &mut Assembler, code: &Code) {
    for writes in [true, false] {
        let other_mode = asm.new_label();
        emit!(asm, Cmp_rm32_imm8, Register::ESI, i32::from(writes));
        asm.branch(Jne_rel32_64, Target::Label(other_mode));
        for range in mapped_ranges(code, writes) {
            let outside = asm.new_label();
            asm.load_address(Register::RAX, Target::Original(range.end));
            emit!(asm, Sub_r64_rm64, Register::RAX, Register::RDI);
            emit!(asm, Dec_rm64, Register::RAX);
            emit!(asm, Cmp_rm64_imm32, Register::RAX, (range.end - range.start).min(i32::MAX as u64) as i32);
            asm.branch(Jae_rel32_64, Target::Label(outside));
            emit!(asm, Retnq);
            asm.bind(outside);
        }
        asm.bind(other_mode);
    }
    emit!(asm, Xor_r32_rm32, Register::EAX, Register::EAX);
    emit!(asm, Retnq);
}

/// `gates` has the repair and the step to which each of some instructions leads, and `detours` move those.
pub fn lower(
    program: &Program,
    repairs: &[Repair],
    gates: &BTreeMap<u64, (usize, StepId)>,
    detours: &Detours,
    settings: &Settings,
) -> Repaired {
    let (code, mut asm) = (program.code(settings.module), Assembler::default());
    let (start, routines) = (asm.label_here(), Routines::emit(&mut asm));
    own_pages(&mut asm, code);
    let moved = Moved::new(&mut asm, detours);
    let mut labels = || gates.keys().map(|&address| (address, asm.new_label())).collect::<FxHashMap<_, _>>();
    let (entrances, past_gates) = (labels(), labels());
    let mut pieces = vec![(start, Origin::Shared)];
    let gate = |asm: &mut Assembler, instruction: &iced_x86::Instruction| {
        pieces.push((asm.label_here(), Origin::Moved(instruction.ip())));
        if let Some(&entrance) = entrances.get(&instruction.ip()) {
            asm.jump(Target::Label(entrance));
            asm.bind(past_gates[&instruction.ip()]);
        }
    };
    let diverted = divert(code, detours, &mut Hooked::new(&mut asm, code, &moved, gate));
    let Settings { data, is_alone, stand_in_module, .. } = *settings;
    let (imports, stand_ins, trees, calls) = Default::default();
    let mut shared = Shared {
        code,
        routines,
        is_alone,
        data,
        imports,
        past_gates,
        stand_in_module,
        stand_ins,
        trees,
        calls,
        pieces,
    };
    for (number, repair) in repairs.iter().enumerate() {
        let own = gates
            .iter()
            .filter(|(_, gate)| gate.0 == number)
            .map(|(address, gate)| (gate.1, entrances[address]));
        Emitter::new(&mut asm, &mut shared, &moved, number, repair).all(own.collect());
    }
    for (tree, label) in &shared.trees {
        asm.bind(*label);
        shared.pieces.push((*label, Origin::Shared));
        tree.emit(&mut asm);
        emit!(asm, Retnq);
    }
    if !shared.stand_ins.is_empty() {
        let stand_ins = program.code(stand_in_module);
        shared.pieces.push((asm.label_here(), Origin::Shared));
        for address in stand_ins.graph.instructions[0].ip()..stand_ins.image.text.end {
            shared.stand_ins.get(&address).into_iter().for_each(|&label| asm.bind(label));
            asm.bytes(stand_ins.image.bytes(address, 1));
        }
    }
    Repaired { asm, diverted, imports: shared.imports, pieces: shared.pieces, calls: shared.calls }
}

impl<'a, 'code> Emitter<'a, 'code> {
    fn new(
        asm: &'a mut Assembler,
        shared: &'a mut Shared<'code>,
        moved: &'a Moved,
        number: usize,
        repair: &'a Repair,
    ) -> Self {
        let (steps, paths) = (&repair.steps.all, &repair.paths);
        let is_wide =
            |it: &iced_x86::Instruction| (0..it.op_count()).any(|operand| it.op_register(operand).is_ymm());
        let nodes = repair.steps.contexts.iter().flat_map(|context| &context.procedure.nodes);
        let keeps_upper = paths.kept.values().any(|kept| kept.registers.intersects(Registers::UPPER_HALVES));
        let vector_bytes =
            if keeps_upper || nodes.map(|node| &node.instruction).any(is_wide) { 32 } else { 16 };
        let mut labels: Vec<_> = steps.iter().map(|_| asm.new_label()).collect();
        for latch in (0..steps.len()).filter(|&id| repair.is_idle_latch(id)) {
            labels[latch] = labels[steps[latch].next[0]];
        }
        Self {
            frame: Frame::new(repair, |id| paths::items(&paths.kept[&id], vector_bytes).len()),
            uses_fuel: steps
                .iter()
                .zip(&paths.waiting)
                .any(|(step, waiting)| step.op == Op::Latch && !waiting.is_empty()),
            labels,
            resumptions: paths.kept.keys().map(|&id| (id, asm.new_label())).collect(),
            at: 0,
            due: None,
            asm,
            shared,
            moved,
            number,
            repair,
            vector_bytes,
        }
    }

    fn step(&self) -> &'a Step {
        &self.repair.steps.all[self.at]
    }

    fn mark(&mut self, role: Role) {
        self.shared
            .pieces
            .push((self.asm.label_here(), Origin::Step { repair: self.number, step: self.at, role }));
    }

    /// Ends a stretch of code. The next one starts with `bind`.
    fn jump(&mut self, label: Label) {
        self.due = Some(label);
    }

    fn flush_jump(&mut self) {
        self.due.take().into_iter().for_each(|label| self.asm.jump(Target::Label(label)));
    }

    fn bind(&mut self, label: Label) {
        self.due.take_if(|due| *due == label);
        self.flush_jump();
        self.asm.bind(label);
    }

    fn call(&mut self, routine: Label) {
        self.asm.branch(Call_rel32_64, Target::Label(routine));
        self.shared.calls.push(Call { repair: self.number, routine, returns_to: self.asm.label_here() });
    }

    /// Emits code that seldom runs, to which a conditional jump leads, and which does not come back by itself.
    fn aside(&mut self, jump: Opcode, body: impl FnOnce(&mut Self)) {
        let (label, heat) = (self.asm.new_label(), self.asm.heat);
        if heat == Heat::Hot {
            self.asm.branch(jump, Target::Label(label));
            self.asm.heat = Heat::Cold;
            self.asm.bind(label);
        } else {
            self.asm.branch(jump.negate_condition_code(), Target::Label(label));
        }
        self.mark(Role::Step);
        body(self);
        self.asm.heat = heat;
        if heat == Heat::Cold {
            self.asm.bind(label);
            self.mark(Role::Step);
        }
    }

    /// Emits these entrances, and all that they lead to.
    fn all(&mut self, entrances: Vec<(StepId, Label)>) {
        let (steps, mut is_reached) = (&self.repair.steps.all, vec![false; self.repair.steps.all.len()]);
        let mut pending: Vec<_> = entrances.iter().map(|entrance| entrance.0).collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut is_reached[id], true) && self.repair.is_copied[id] {
                pending.extend(steps[id].onward().iter().chain(&self.repair.paths.waiting[id]));
            }
        }
        for (id, label) in entrances {
            self.at = id;
            self.bind(label);
            self.mark(Role::Step);
            self.enter();
        }
        for id in (0..steps.len()).filter(|&id| is_reached[id] && !self.repair.is_idle_latch(id)) {
            self.at = id;
            let resumption = self.resumptions.get(&id).copied();
            self.bind(resumption.unwrap_or(self.labels[id]));
            self.mark(Role::Step);
            if resumption.is_some() {
                self.resume();
                self.asm.bind(self.labels[id]);
            }
            self.one();
        }
        self.flush_jump();
    }

    fn one(&mut self) {
        let step = self.step();
        if step.leaves() || !self.repair.is_copied[self.at] {
            return self.leave();
        }
        self.capture(false);
        match step.op {
            Op::Nothing | Op::Leave(_) => {}
            Op::Run(instruction) => self.run(instruction, None),
            Op::Fetch(instruction) => self.run(instruction, Some(0)),
            Op::Put(instruction) => self.run(instruction, Some(1)),
            Op::Divide { bytes, is_signed } => self.divide(bytes, is_signed),
            Op::Latch => self.latch(),
            Op::Branch(condition) => {
                self.capture(true);
                return self.branch(condition);
            }
        }
        self.capture(true);
        self.go(step.next[0], &self.repair.paths.waiting[self.at]);
    }

    /// Notes down the public values from which a later table's start is computed.
    fn capture(&mut self, is_after: bool) {
        let own = self.frame.captures.iter().filter(|(it, _)| (it.step, it.is_after) == (self.at, is_after));
        for (holder, at) in Vec::from_iter(own.map(|(capture, &at)| (capture.holder, at))) {
            let source = match holder {
                Holder::Register(number) => {
                    self.store(word(at), crate::facts::Gpr(number), 8);
                    continue;
                }
                Holder::Slot(height) => word(self.frame.depth + height),
                Holder::Static(address) => Memory::at(Register::RIP, address as i64).data(),
            };
            let ([value], borrowed) = self.borrow(Registers::ALL, Registers::NONE);
            self.load(value, source, 8);
            self.store(word(at), value, 8);
            self.give_back(&borrowed);
        }
    }
}

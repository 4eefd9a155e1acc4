//! Turns a procedure's nodes into steps, and copies in the calls that its repair needs.

use std::collections::VecDeque;
use std::rc::Rc;

use iced_x86::{
    Code as Opcode, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic, OpAccess, OpKind, Register,
};
use rustc_hash::FxHashMap;
use tacit_profile::Kind;

use super::callees::{Callees, Target};
use super::knowledge::Knowledge;
use super::obstacles;
use super::operands::{self, place_of};
use super::regions::Regions;
use super::steps::{Access, CARRIED, Caller, Condition, Context, MXCSR, Op, Place, Step, StepId, Steps};
use crate::facts::procedures::{NodeId, Procedure, RSP, Step as Flow};
use crate::facts::{Effects, Gpr, Registers};
use crate::plan::dual_path::{Obstacle, RED_ZONE};

/// Past the first, calls that training never made are no longer copied in, and past the second none are.
const MOST_STEPS: [usize; 2] = [20_000, 100_000];

struct Expansion<'a> {
    callees: &'a Callees<'a>,
    knowledge: &'a Knowledge,
    steps: Steps,
    ids: FxHashMap<(usize, NodeId), StepId>,
    pending: VecDeque<StepId>,
    factory: InstructionInfoFactory,
}

pub fn expand(callees: &Callees, knowledge: &Knowledge, procedure: Rc<Procedure>) -> Steps {
    let steps = Steps { all: Vec::new(), contexts: Vec::new(), first: 0 };
    let (ids, pending, factory) = (FxHashMap::default(), VecDeque::new(), InstructionInfoFactory::new());
    let mut expansion = Expansion { callees, knowledge, steps, ids, pending, factory };
    expansion.enter(procedure, None, 0, false);
    while let Some(id) = expansion.pending.pop_front() {
        expansion.describe(id);
    }
    expansion.steps
}

/// Only a function that calls nothing keeps data below the stack pointer, unless it is seen to.
fn red_zone_of(procedure: &Procedure) -> i64 {
    let values = &procedure.values;
    let calls = procedure.nodes.iter().any(|node| matches!(node.step, Flow::Call { is_tail: false, .. }));
    let reaches_below = |id: NodeId| {
        let top = values.split(values.after[id].registers[RSP]);
        let held = (0..16).filter_map(|register| values.slot(values.after[id].registers[register]));
        let stored = values.stores[id].and_then(|store| store.slot);
        procedure.nodes[id].step == Flow::Plain
            && !procedure.nodes[id].effects.writes.intersects(Gpr::RSP)
            && held.chain(stored).any(|at| at.0 == top.0 && at.1 < top.1 && stored.is_some())
    };
    if calls && !(0..procedure.nodes.len()).any(reaches_below) { 0 } else { RED_ZONE }
}

impl Expansion<'_> {
    fn enter(
        &mut self,
        procedure: Rc<Procedure>,
        caller: Option<Caller>,
        base: i64,
        is_guarded: bool,
    ) -> StepId {
        let regions = Regions::find(self.callees, self.knowledge, &procedure, caller.map(|it| it.site));
        let red_zone = red_zone_of(&procedure);
        self.steps.contexts.push(Context { procedure, regions, caller, base, red_zone, is_guarded });
        self.step_at(self.steps.contexts.len() - 1, 0)
    }

    fn blank(&self, context: usize, node: NodeId) -> Step {
        let within = &self.steps.contexts[context];
        Step {
            op: Op::Nothing,
            next: Vec::new(),
            context,
            node,
            height: within.base + within.procedure.values.stack_at(node).1,
            effects: Effects::default(),
            access: None,
            join: None,
            is_guarded: within.is_guarded || within.regions.guarded.contains(&node),
            is_first_of_node: false,
            needs_repair: false,
        }
    }

    fn push(&mut self, step: Step) -> StepId {
        self.steps.all.push(step);
        self.steps.all.len() - 1
    }

    fn step_at(&mut self, context: usize, node: NodeId) -> StepId {
        if let Some(&id) = self.ids.get(&(context, node)) {
            return id;
        }
        let id = self.push(Step { is_first_of_node: true, ..self.blank(context, node) });
        self.ids.insert((context, node), id);
        self.pending.push_back(id);
        id
    }

    /// Makes a step one that goes back to the original code.
    fn leave(&mut self, id: StepId, obstacle: Option<Obstacle>, next: Vec<StepId>) {
        let node = self.steps.node_of(id);
        let writes =
            node.callee().map_or(node.effects.writes, |callee| self.callees.program.clobbered_by(callee));
        let code = self.callees.program.code(self.steps.spot_of(id).site.module);
        // A procedure's one return also stands for its tail calls, of whose callers it assumes the worst.
        let returns = node.addresses.iter().filter_map(|&address| code.graph.index_of(address));
        let reads = match node.step {
            Flow::Return => returns.fold(Registers::AT_RETURN, |all, index| all | code.live[index]),
            _ => node.live,
        };
        let effects = Effects { reads, kills: Registers::NONE, writes };
        let step = &mut self.steps.all[id];
        (step.op, step.effects, step.next) = (Op::Leave(obstacle), effects, next);
    }

    /// The step that an edge between two nodes leads to.
    fn follow(&mut self, context: usize, from: NodeId, to: NodeId) -> StepId {
        let within = &self.steps.contexts[context];
        let (procedure, values) = (&within.procedure, &within.procedure.values);
        let is_dead_end =
            within.regions.dead_ends.contains(&(from, to)) || (within.is_guarded && !procedure.returns[to]);
        let arrival = values.split(values.after[from].registers[RSP]);
        if !is_dead_end && arrival == values.stack_at(to) {
            return self.step_at(context, to);
        }
        let obstacle = if is_dead_end {
            Obstacle::Ending
        } else {
            Obstacle::Instruction(procedure.nodes[from].instruction.mnemonic())
        };
        let (height, is_branch) = (within.base + arrival.1, within.regions.joins.contains_key(&from));
        let is_guarded = self.blank(context, from).is_guarded || is_branch;
        let id = self.push(Step { height, is_guarded, ..self.blank(context, to) });
        let next = (!is_dead_end).then(|| self.step_at(context, to));
        self.leave(id, Some(obstacle), Vec::from_iter(next));
        id
    }

    /// A further step for the node of step `id`, which leads to it.
    fn append(&mut self, id: StepId) -> StepId {
        let more = self.another(id);
        self.steps.all[id].next.push(more);
        more
    }

    fn another(&mut self, id: StepId) -> StepId {
        let Step { context, node, is_guarded, join, .. } = self.steps.all[id];
        self.push(Step { is_guarded: is_guarded || join.is_some(), ..self.blank(context, node) })
    }

    fn leaks(&self, kind: Kind, id: StepId) -> bool {
        let spot = self.steps.spot_of(id);
        self.knowledge.has(kind, spot.site.module, self.steps.node_of(id), spot.call)
    }

    fn set(&mut self, id: StepId, op: Op) {
        let (spot, step) = (self.steps.spot_of(id), &self.steps.all[id]);
        let (mut effects, mut access) = (Effects::default(), None);
        if let Op::Run(instruction) | Op::Fetch(instruction) | Op::Put(instruction) = &op {
            effects = Effects::of(instruction, &mut self.factory);
            let used = self
                .factory
                .info(instruction)
                .used_memory()
                .iter()
                .find(|it| it.access() != OpAccess::NoMemAccess);
            access = used.map(|used| {
                let (bytes, writes) = (
                    used.memory_size().size(),
                    !matches!(used.access(), OpAccess::Read | OpAccess::CondRead),
                );
                let (code, context) =
                    (self.callees.program.code(spot.site.module), &self.steps.contexts[step.context]);
                let place = place_of(code, context, step.node, instruction, bytes, writes);
                Access { place, bytes, reads: used.access() != OpAccess::Write, writes, is_secret: false }
            });
            effects.writes |=
                effects.kills | if operands::computes_floats(instruction) { MXCSR } else { Registers::NONE };
        }
        let addressing = |instruction: &Instruction| {
            let named =
                [instruction.memory_base(), instruction.memory_index()].into_iter().filter(|it| it.is_gpr());
            named.fold(Registers::NONE, |all, it| all | Gpr::of(it))
        };
        match &op {
            Op::Fetch(_) => (effects.kills, effects.writes) = (CARRIED, CARRIED),
            Op::Put(instruction) => effects.reads = addressing(instruction) | CARRIED,
            Op::Divide { .. } => {
                effects = Effects {
                    reads: self.steps.node_of(id).effects.reads | CARRIED,
                    ..self.steps.node_of(id).effects
                }
            }
            Op::Branch(Condition::Flags(_) | Condition::RcxIsZero) => {
                effects.reads = self.steps.node_of(id).effects.reads
            }
            Op::Branch(Condition::Carries(_)) => effects.reads = CARRIED,
            _ => {}
        }
        let is_secret = access.is_some_and(|it| it.place == Place::Anywhere) && self.leaks(Kind::Address, id);
        let step = &mut self.steps.all[id];
        (step.op, step.effects, step.access) = (op, effects, access.map(|it| Access { is_secret, ..it }));
        step.needs_repair |= is_secret;
    }

    /// The successors are where it goes if the condition fails, and if it holds.
    fn branch(&mut self, id: StepId, condition: Condition, next: [StepId; 2], join: Option<StepId>) {
        self.set(id, Op::Branch(condition));
        let step = &mut self.steps.all[id];
        (step.next, step.join, step.needs_repair) = (next.into(), join, step.needs_repair || join.is_some());
    }

    fn describe(&mut self, id: StepId) {
        let Step { context, node: at, is_guarded, height, .. } = self.steps.all[id];
        let within = &self.steps.contexts[context];
        let (procedure, caller, base) = (within.procedure.clone(), within.caller, within.base);
        let (node, join) = (&procedure.nodes[at], within.regions.joins.get(&at).copied());
        let reads_return_address = caller.is_some()
            && procedure.values.loads[at]
                .iter()
                .chain(&procedure.values.stores[at])
                .any(|it| it.slot == Some((RSP as u32, 0)));
        let obstacle = obstacles::of_instruction(&procedure, at)
            .or(reads_return_address.then(|| Obstacle::Instruction(node.instruction.mnemonic())));
        if obstacle.is_some() {
            let next = node.successors.iter().map(|&next| self.step_at(context, next)).collect();
            return self.leave(id, obstacle, next);
        }
        let next: Vec<_> = node.successors.iter().map(|&next| self.follow(context, at, next)).collect();
        let join = join.map(|join| self.step_at(context, join));
        match (&node.step, caller) {
            (Flow::Return, Some(caller)) if height == base => {
                let after = self.steps.contexts[caller.context].procedure.nodes[caller.node].successors[0];
                self.steps.all[id].next = vec![self.follow(caller.context, caller.node, after)];
            }
            (Flow::Return, _) => self.leave(id, caller.map(|_| Obstacle::Ending), next),
            (Flow::Branch, _) => {
                let is_jcc = node.instruction.is_jcc_short_or_near();
                let condition = if is_jcc {
                    Condition::Flags(node.instruction.condition_code())
                } else {
                    Condition::RcxIsZero
                };
                self.branch(id, condition, [next[0], next[1]], join);
            }
            (Flow::Switch(cases), _) => {
                self.choose(id, cases.iter().map(|&it| Condition::Carries(it)).zip(next).collect(), join)
            }
            (Flow::Call { is_tail, .. }, _) => self.call(id, *is_tail, next, join),
            (Flow::Plain, _) => {
                let is_changed = is_guarded || join.is_some() || self.leaks(Kind::Address, id);
                match next[..] {
                    [next] if node.instruction.is_string_instruction() && is_changed => {
                        self.string(id, next, join)
                    }
                    [next] if !node.instruction.is_string_instruction() => self.plain(id, next),
                    _ => self.leave(id, next.is_empty().then_some(Obstacle::Ending), next),
                }
            }
        }
    }

    /// Compares where a jump or call leads with each of the places that it may lead to.
    fn choose(&mut self, id: StepId, cases: Vec<(Condition, StepId)>, join: Option<StepId>) {
        let mut test = id;
        if cases.iter().any(|case| matches!(case.0, Condition::Carries(_))) {
            self.set(id, Op::Fetch(operands::fetch(&self.steps.node_of(id).instruction, 0, 8)));
            self.steps.all[id].needs_repair |= join.is_some();
            test = self.append(id);
        }
        for (condition, case) in cases {
            self.steps.all[test].join = join;
            let other = self.another(test);
            self.branch(test, condition, [other, case], join);
            test = other;
        }
        self.leave(test, Some(Obstacle::Pointer), Vec::new());
    }

    fn call(&mut self, id: StepId, is_tail: bool, next: Vec<StepId>, join: Option<StepId>) {
        let Step { context, node: at, height, is_guarded, .. } = self.steps.all[id];
        let procedure = self.steps.contexts[context].procedure.clone();
        let (node, site, is_guarded) =
            (&procedure.nodes[at], procedure.site_of(at), is_guarded || join.is_some());
        let is_named = node.addresses.iter().any(|&address| {
            self.knowledge.calls.contains(&crate::facts::procedures::Site { address, ..site })
        });
        if next.is_empty() || !(is_guarded || is_named) {
            return self.leave(id, next.is_empty().then_some(Obstacle::Ending), next);
        }
        let mut targets = match self.callees.targets(&procedure, at) {
            Ok(_) if self.steps.all.len() > MOST_STEPS[usize::from(node.ran)] => {
                return self.leave(id, Some(Obstacle::Size), next);
            }
            Ok(targets) => targets,
            Err(obstacle) => return self.leave(id, Some(obstacle), next),
        };
        let open: Vec<_> = self
            .steps
            .callers(id)
            .map(|it| it.0)
            .chain([&self.steps.contexts[0]])
            .map(|it| it.procedure.entry)
            .collect();
        targets.retain(|target| !open.contains(&target.site()));
        if targets.is_empty() {
            return self.leave(id, Some(Obstacle::Recursion), next);
        }
        self.steps.all[id].needs_repair = true;
        let caller = Caller {
            context,
            node: at,
            site,
            return_address: (!is_tail).then(|| node.instruction.next_ip()),
        };
        let mut cases = Vec::new();
        for target in targets {
            let callee = self.callees.program.procedure(target.site());
            let entry = self.enter(callee, Some(caller), height - if is_tail { 0 } else { 8 }, is_guarded);
            match target {
                Target::Certain(_) => return self.steps.all[id].next.push(entry),
                Target::Bound(site, symbol) => cases.push((Condition::Binds(symbol, site.address), entry)),
                Target::Pointed(site) => cases.push((Condition::Carries(site.address), entry)),
            }
        }
        self.choose(id, cases, join);
    }

    /// Steps that run one after another, from `id` on.
    fn sequence(&mut self, mut id: StepId, ops: Vec<Op>, next: StepId) {
        let count = ops.len();
        for (index, op) in ops.into_iter().enumerate() {
            self.set(id, op);
            if index + 1 < count {
                id = self.append(id);
            }
        }
        self.steps.all[id].next.push(next);
    }

    fn plain(&mut self, id: StepId, next: StepId) {
        use Mnemonic::*;
        let node = self.steps.node_of(id);
        let (instruction, moves_stack) = (node.instruction, node.effects.writes.intersects(Gpr::RSP));
        let at = |base, displacement| MemoryOperand::with_base_displ(base, displacement);
        let load = |to, from| Op::Run(operands::built(Instruction::with2(Opcode::Mov_r64_rm64, to, from)));
        let is_prefetch = format!("{:?}", instruction.mnemonic()).starts_with("Prefetch");
        let ops = match instruction.mnemonic() {
            Push if instruction.op0_kind() == OpKind::Memory => {
                vec![
                    Op::Fetch(operands::fetch(&instruction, 0, 8)),
                    Op::Put(operands::store(at(Register::RSP, -8), Gpr::RAX.full())),
                ]
            }
            Push if instruction.op0_kind() == OpKind::Register => {
                vec![Op::Run(operands::store(at(Register::RSP, -8), instruction.op0_register()))]
            }
            Push => {
                let value = instruction.immediate(0) as i32;
                vec![Op::Run(operands::built(Instruction::with2(
                    Opcode::Mov_rm64_imm32,
                    at(Register::RSP, -8),
                    value,
                )))]
            }
            Pop => vec![load(instruction.op0_register(), at(Register::RSP, 0))],
            Leave => vec![load(Register::RBP, at(Register::RBP, 0))],
            Div | Idiv if self.steps.all[id].is_guarded || self.leaks(Kind::Latency, id) => {
                let is_memory = instruction.op0_kind() == OpKind::Memory;
                let bytes = if is_memory {
                    instruction.memory_size().size()
                } else {
                    instruction.op0_register().size()
                };
                self.steps.all[id].needs_repair = true;
                vec![
                    Op::Fetch(operands::fetch(&instruction, 0, bytes)),
                    Op::Divide { bytes, is_signed: instruction.mnemonic() == Idiv },
                ]
            }
            _ if is_prefetch && self.leaks(Kind::Address, id) => {
                self.steps.all[id].needs_repair = true;
                vec![Op::Nothing]
            }
            _ if moves_stack => vec![Op::Nothing],
            _ => vec![Op::Run(instruction)],
        };
        self.sequence(id, ops, next);
    }

    /// `movs` or `stos`, as a loop. At each of its accesses, the original instruction could take over.
    fn string(&mut self, id: StepId, next: StepId, join: Option<StepId>) {
        let node = self.steps.node_of(id);
        let (bytes, repeats) = (node.instruction.memory_size().size(), node.repeats());
        let advance = |register, by: i64| {
            Op::Run(operands::built(Instruction::with2(
                Opcode::Lea_r64_m,
                register,
                MemoryOperand::with_base_displ(register, by),
            )))
        };
        let store = operands::store(MemoryOperand::with_base(Register::RDI), Gpr::RAX.sized(bytes));
        let mut ops = match node.instruction.op1_kind() {
            OpKind::Register => vec![Op::Run(store)],
            _ => {
                let source = operands::built(Instruction::with1(
                    Opcode::Push_rm64,
                    MemoryOperand::with_base(Register::RSI),
                ));
                vec![
                    Op::Fetch(operands::fetch(&source, 0, bytes)),
                    Op::Put(store),
                    advance(Register::RSI, bytes as i64),
                ]
            }
        };
        ops.push(advance(Register::RDI, bytes as i64));
        self.steps.all[id].needs_repair = true;
        if !repeats {
            return self.sequence(id, ops, next);
        }
        ops.push(advance(Register::RCX, -1));
        self.steps.all[id].join = join;
        let body = self.another(id);
        self.branch(id, Condition::RcxIsZero, [body, next], join);
        self.sequence(body, ops, id);
    }
}

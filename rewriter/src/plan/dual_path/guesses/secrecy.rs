//! Follows what regions write, and what code that training never ran may read, to later branches.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use iced_x86::{Mnemonic, Register};
use rustc_hash::{FxHashMap, FxHashSet};

use super::memory::{Parts, Survey, declassifies};
use super::pointees::{Object, Pointee, Pointees};
use super::taint::{State, Taint};
use super::uses::shown_public;
use crate::facts::Registers;
use crate::facts::procedures::{
    Access, Bulk, Callee, Difference, Node, NodeId, Procedure, Program, RAX, RCX, RDI, RDX, REGISTERS, RSI,
    RSP, Site, Step, Value, ValueId, inputs, members,
};
use crate::plan::dual_path::{Choice, Region};

/// The C library's functions whose result depends on what their first two arguments point to.
const COMPARISONS: [&str; 6] = ["memcmp", "bcmp", "strcmp", "strncmp", "strlen", "strnlen"];

pub struct Secrecy<'a> {
    program: &'a Program<'a>,
    pointees: &'a Pointees,
    joins: FxHashMap<(Site, NodeId), Vec<&'a Difference>>,
    derived: Parts,
    survey: Survey<'a>,
    public: FxHashMap<Site, FxHashSet<ValueId>>,
    entries: FxHashMap<Site, Option<State>>,
    exits: FxHashMap<Site, Option<State>>,
    /// The taint of what steers each branch, `switch` and copy of variable length.
    pub steering: FxHashMap<(Site, NodeId), Taint>,
    /// The instructions that may use a pointer which depends on what a region wrote.
    pub choices: BTreeMap<Site, Choice>,
    changed: bool,
}

impl<'a> Secrecy<'a> {
    pub fn follow(
        program: &'a Program<'a>,
        procedures: &'a [Rc<Procedure>],
        pointees: &'a Pointees,
        regions: &'a [Rc<Region>],
    ) -> Self {
        let mut secrecy = Self {
            program,
            pointees,
            joins: FxHashMap::default(),
            derived: Parts::default(),
            survey: Survey::new(program, procedures, pointees),
            public: procedures
                .iter()
                .map(|it| (it.entry, shown_public(it, program.code(it.entry.module).trained)))
                .collect(),
            entries: entries(procedures),
            exits: FxHashMap::default(),
            steering: FxHashMap::default(),
            choices: BTreeMap::new(),
            changed: true,
        };
        regions.iter().for_each(|region| secrecy.mark_writes(region));
        while std::mem::take(&mut secrecy.changed) {
            procedures.iter().for_each(|procedure| secrecy.solve(procedure));
        }
        secrecy
    }

    fn mark_writes(&mut self, region: &'a Region) {
        let own = &region.procedure;
        self.joins.entry((own.entry, region.join)).or_default().push(&region.difference);
        for (&slot, &size) in &region.difference.slots {
            self.derived.add(&[self.pointees.of_slot(own, slot)], size, true);
        }
        // The frames of its callees are gone by the join.
        let callees: FxHashSet<_> = region.callees.iter().map(|callee| callee.entry).collect();
        let outlives = |pointee: &&Pointee| !matches!(pointee.object, Object::Local(owner, _) if callees.contains(&owner));
        let is_late = |(procedure, id): &(&Rc<Procedure>, NodeId)| {
            procedure.entry == own.entry
                || self.program.may_follow_leak(procedure.entry.module, &procedure.nodes[*id])
        };
        for (procedure, id) in region.contents().filter(is_late) {
            let store = procedure.values.stores[id].filter(|store| store.slot.is_none());
            let is_bulk = matches!(procedure.nodes[id].callee(), Some(Callee::Bulk { .. }));
            let bulk = is_bulk.then(|| (procedure.values.before[id].registers[RDI], 0));
            if let Some((address, size)) = store.map(|store| (store.address, store.size)).or(bulk) {
                let written: Vec<_> =
                    self.pointees.of(procedure, address).iter().filter(outlives).cloned().collect();
                self.derived.add(&written, size, false);
            }
        }
    }

    fn solve(&mut self, procedure: &Procedure) {
        let mut states = vec![None; procedure.nodes.len()];
        states[0] = self.entries[&procedure.entry].clone();
        let mut pending = BTreeSet::from([0]);
        while let Some(id) = pending.pop_first() {
            let Some(mut state) = states[id].clone() else { continue };
            for difference in self.joins.get(&(procedure.entry, id)).into_iter().flatten() {
                members(difference.registers)
                    .for_each(|register| _ = state.registers[register].add(Taint::WRITTEN));
                difference
                    .slots
                    .iter()
                    .for_each(|(&slot, &size)| _ = state.taint_slot(slot, size, Taint::WRITTEN));
                state.is_declassified = false;
            }
            self.execute(procedure, id, &mut state);
            let successors = procedure.nodes[id].successors.iter().copied();
            pending.extend(successors.filter(|&next| State::merge(&mut states[next], &state)));
        }
    }

    fn execute(&mut self, procedure: &Procedure, id: NodeId, state: &mut State) {
        let (node, values) = (&procedure.nodes[id], &procedure.values);
        let public = &self.public[&procedure.entry];
        let used = inputs(node) | if node.callee().is_some() { Registers::AT_CALL } else { Registers::NONE };
        for register in
            members(used).filter(|&register| public.contains(&values.before[id].registers[register]))
        {
            state.registers[register] = state.registers[register].replace(Taint::UNKNOWN, Taint::NONE);
        }
        let is_too_early = !self.program.may_follow_leak(procedure.entry.module, node);
        if is_too_early {
            (state.registers, state.slots) = ([Taint::NONE; REGISTERS], Rc::default());
        }
        let load = values.loads[id].filter(|_| !is_too_early);
        let loaded = load.map_or(Taint::NONE, |load| self.load(procedure, id, load, state));
        let result = state.of(inputs(node)).or(loaded);
        let steering = match &node.step {
            Step::Branch | Step::Switch(_) => Some(result),
            Step::Call { callee: Callee::Bulk { kind: Bulk::Erase, .. }, .. } => Some(state.registers[RSI]),
            Step::Call { callee: Callee::Bulk { .. }, .. } => Some(state.registers[RDX]),
            _ => node.repeats().then_some(state.registers[RCX]),
        };
        self.steering.extend(steering.map(|taint| ((procedure.entry, id), taint)));
        self.choices.extend(choice(node, state, loaded).map(|choice| (procedure.site_of(id), choice)));
        match &node.step {
            Step::Return => {
                let exit = State { slots: Rc::default(), ..*state };
                self.changed |= State::merge(self.exits.entry(procedure.entry).or_default(), &exit);
            }
            Step::Call { callee, .. } => self.call(procedure, id, callee, state),
            _ if node.instruction.mnemonic() == Mnemonic::Syscall => {
                members(node.effects.writes).for_each(|register| state.registers[register] = Taint::NONE)
            }
            // A string instruction's pointers and count do not depend on what it moves.
            _ if node.instruction.is_string_instruction() => {
                let written = node.effects.writes - Registers(1 << RSI | 1 << RDI | 1 << RCX);
                members(written).for_each(|register| state.registers[register] = result);
            }
            _ => members(node.effects.writes).for_each(|register| state.registers[register] = result),
        }
        state.registers[RSP] = Taint::NONE;
        if let Some(store) = values.stores[id] {
            self.store(procedure, store, result, state);
        }
        if declassifies(node) {
            state.is_declassified = true;
            let (pointer, length) = (values.before[id].registers[RDI], values.before[id].registers[RSI]);
            if let (Some(slot), &Value::Constant(size)) = (values.slot(pointer), &values.all[length as usize])
            {
                state.clear_slots(slot, size as u32);
            }
        }
    }

    fn is_derived(
        &self,
        procedure: &Procedure,
        address: ValueId,
        size: u32,
        state: &State,
        counts: impl Fn(&Pointee, &Range<i64>, bool) -> bool,
    ) -> Taint {
        let pointees = self.pointees.of(procedure, address);
        let is_cleared =
            state.is_declassified && self.survey.declassified.overlap(pointees, size, |_, _, _| true);
        if !is_cleared && self.derived.overlap(pointees, size, counts) { Taint::WRITTEN } else { Taint::NONE }
    }

    fn load(&self, procedure: &Procedure, id: NodeId, load: Access, state: &State) -> Taint {
        let (node, pointees) = (&procedure.nodes[id], self.pointees.of(procedure, load.address));
        let value = &procedure.values.all[load.value as usize];
        let is_followed = !matches!(value, Value::Load { address, .. } if *address == load.address);
        // A slot that holds something calculated is a scalar, not a part of the array below it.
        let is_scalar = is_followed
            && !matches!(value, Value::Constant(_))
            && pointees.iter().all(|pointee| pointee.offset != 0);
        let derived = self.is_derived(procedure, load.address, load.size, state, |pointee, part, is_slot| {
            let is_field = pointee.offset > 0 && self.survey.lengths_and_pointers.contains(pointee);
            !(is_slot && load.slot.is_some() || (is_scalar || is_field) && part.end == i64::MAX)
        });
        let held = load.slot.into_iter().flat_map(|slot| state.overlapping(slot, load.size));
        let taint = held.fold(derived, |all, (_, held)| all.or(held.1));
        match node.ran {
            true if node.is_in(&self.program.code(procedure.entry.module).trained.secret_loads) => {
                taint.or(Taint::SECRET)
            }
            false if !is_followed && !self.survey.is_public(procedure, id, pointees) => {
                taint.or(Taint::UNKNOWN)
            }
            _ => taint,
        }
    }

    fn store(&mut self, procedure: &Procedure, store: Access, taint: Taint, state: &mut State) {
        if taint.has(Taint::DERIVED) {
            self.changed |= self.derived.add(
                self.pointees.of(procedure, store.address),
                store.size,
                store.slot.is_some(),
            );
        }
        if let Some(slot) = store.slot {
            state.clear_slots(slot, store.size);
            state.taint_slot(slot, store.size, taint);
        }
    }

    fn call(&mut self, procedure: &Procedure, id: NodeId, callee: &Callee, state: &mut State) {
        let clobbered = members(self.program.clobbered_by(callee));
        if let Some(site) = callee.site().filter(|_| self.pointees.follows(callee)) {
            let exit = self.pass_through(site, state);
            for register in clobbered {
                state.registers[register] =
                    exit.as_ref().map_or(Taint::NONE, |exit| exit.registers[register]);
            }
            state.is_declassified |= exit.is_none_or(|exit| exit.is_declassified);
            return;
        }
        let further = self.pointees.followed_callees(self.program, procedure, id);
        let exits = further.into_iter().filter_map(|site| self.pass_through(site, state));
        let returned = exits.fold(Taint::UNKNOWN, |all, exit| all.or(exit.registers[RAX]));
        let arguments = &procedure.values.before[id].registers;
        let behind =
            |register: usize| self.is_derived(procedure, arguments[register], 0, state, |_, _, _| true);
        let (written, result) = match callee {
            Callee::Bulk { kind: Bulk::Move, .. } => (behind(RSI), state.registers[RDI]),
            Callee::Bulk { kind: Bulk::Fill, .. } => (state.registers[RSI], state.registers[RDI]),
            Callee::Foreign(name) if COMPARISONS.contains(&name.as_str()) => {
                (Taint::NONE, behind(RDI).or(behind(RSI)).or(Taint::UNKNOWN))
            }
            _ => (Taint::NONE, returned),
        };
        if written.has(Taint::DERIVED) {
            self.changed |= self.derived.add(self.pointees.of(procedure, arguments[RDI]), 0, false);
        }
        clobbered.for_each(|register| state.registers[register] = Taint::UNKNOWN);
        state.registers[RAX] = result;
    }

    /// Gives a callee its arguments, and returns what it is so far known to give back for them.
    fn pass_through(&mut self, callee: Site, state: &State) -> Option<State> {
        let read =
            self.program.procedure(callee).nodes[0].live & (Registers::AT_CALL - Registers::CALLEE_SAVED);
        let mut passed = State { registers: [Taint::NONE; REGISTERS], slots: Rc::default(), ..*state };
        members(read)
            .for_each(|it| passed.registers[it] = state.registers[it].replace(Taint::DERIVED, Taint::PASSED));
        self.changed |= State::merge(self.entries.entry(callee).or_default(), &passed);
        let (mut exit, given) = (self.exits.get(&callee)?.clone()?, state.of(read).only(Taint::DERIVED));
        exit.registers = exit.registers.map(|taint| taint.replace(Taint::PASSED, given));
        Some(exit)
    }
}

/// `loaded` is the taint of what the instruction loads. A `switch` counts as a branch.
fn choice(node: &Node, state: &State, loaded: Taint) -> Option<Choice> {
    let instruction = &node.instruction;
    let is_derived =
        |it: Register| it.is_gpr() && state.registers[it.full_register().number()].has(Taint::DERIVED);
    let is_indirect = instruction.is_call_near_indirect() || instruction.is_jmp_near_indirect();
    let has_derived_address = (node.load.is_some() || node.store.is_some())
        && [instruction.memory_base(), instruction.memory_index()].into_iter().any(is_derived);
    match node.step {
        Step::Switch(_) => None,
        _ if is_indirect
            && node.got_slot.is_none()
            && (is_derived(instruction.op0_register()) || loaded.has(Taint::DERIVED)) =>
        {
            Some(Choice::Target)
        }
        _ => has_derived_address.then_some(Choice::Address),
    }
}

/// Nothing is known about the arguments of a procedure that is called only through pointers.
fn entries(procedures: &[Rc<Procedure>]) -> FxHashMap<Site, Option<State>> {
    let calls = procedures.iter().flat_map(|procedure| {
        procedure
            .nodes
            .iter()
            .filter_map(|node| node.callee()?.site())
            .filter(|&callee| callee != procedure.entry)
    });
    let called: FxHashSet<_> = calls.collect();
    let mut unknown =
        State { registers: [Taint::UNKNOWN; REGISTERS], slots: Rc::default(), is_declassified: false };
    unknown.registers[RSP] = Taint::NONE;
    procedures.iter().map(|it| (it.entry, (!called.contains(&it.entry)).then(|| unknown.clone()))).collect()
}

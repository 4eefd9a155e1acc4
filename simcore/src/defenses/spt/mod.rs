//! Speculative Privacy Tracking, which the Cassandra paper compares with.
//!
//! Every value is secret until the program shows it outside speculation, as an address or a branch's
//! input. Until then, a load or store that it addresses and a branch that it decides must wait for
//! all older branches, or under the Futuristic model until it is the oldest.

mod shadow;

use iced_x86::{Mnemonic, Register};

use self::shadow::Shadow;
use crate::error::Result;
use crate::machine::CodeId;
use crate::pipeline::{Core, Defense, Figure, InstructionId, UopId};
use crate::uops::Kind;
use crate::uops::registers::{self, GENERAL, Registers, TEMPORARY};

/// Stands for a store's data among the registers that a micro-operation writes.
const STORED: Registers = 1 << registers::COUNT;

#[derive(Clone, Copy, Default)]
struct Node {
    /// Which of its results are public.
    public: Registers,
    /// For a load, the micro-operation whose store supplied it.
    forwarded_from: Option<UopId>,
    was_delayed: bool,
}

pub struct Spt {
    /// For each slot of the core's ring of micro-operations.
    nodes: Vec<Node>,
    public_registers: Registers,
    shadow: Shadow,
    /// The first micro-operation that has not reached the visibility point.
    visible_end: UopId,
    /// Micro-operations from this one on may have gained public inputs.
    changed_from: Option<UopId>,
    /// How many more values can become public in this cycle.
    budget: u32,
    delayed: u64,
    declassified: u64,
}

fn transmits(kind: Kind) -> bool {
    matches!(kind, Kind::Load | Kind::StoreAddress | Kind::Branch)
}

fn is_speculative(core: &Core, id: UopId) -> bool {
    let instruction = core.uops[id].instruction;
    match core.config.branch_trace.spt_futuristic {
        true => instruction != core.instructions.head,
        false => core.is_speculative(instruction),
    }
}

impl Spt {
    pub fn new(core: &Core) -> Self {
        Self {
            nodes: vec![Node::default(); core.uops.capacity()],
            public_registers: 0,
            shadow: Shadow::new(&core.config.l1d),
            visible_end: core.uops.head,
            changed_from: None,
            budget: 0,
            delayed: 0,
            declassified: 0,
        }
    }

    fn node(&mut self, id: UopId) -> &mut Node {
        let index = id as usize & (self.nodes.len() - 1);
        &mut self.nodes[index]
    }

    fn public_results(&mut self, producer: Option<UopId>) -> &mut Registers {
        match producer {
            Some(producer) => &mut self.node(producer).public,
            None => &mut self.public_registers,
        }
    }

    fn is_public(&mut self, (register, producer): (usize, Option<UopId>)) -> bool {
        *self.public_results(producer) & 1 << register != 0
    }

    fn has_public_inputs(&mut self, core: &Core, id: UopId) -> bool {
        core.sources(id).all(|source| self.is_public(source))
    }

    fn note_change(&mut self, from: UopId) {
        self.changed_from = Some(self.changed_from.map_or(from, |other| other.min(from)));
    }

    /// The forward rule: what comes only from public values is public. Returns whether that is news.
    fn infer(&mut self, core: &Core, id: UopId) -> bool {
        let op = &core.uops[id].op;
        let results = if op.kind == Kind::StoreData { STORED } else { op.writes };
        if results & !self.node(id).public == 0 {
            return false;
        }
        let is_public = match (op.kind, self.node(id).forwarded_from) {
            (Kind::Load, Some(store)) => store >= core.uops.head && self.node(store).public != 0,
            (Kind::Load, None) => false,
            _ => self.has_public_inputs(core, id),
        };
        if is_public {
            self.node(id).public = results;
        }
        is_public
    }

    /// With the backward rule: a public result and all inputs but one give that one away.
    fn declassify(&mut self, core: &Core, source: (usize, Option<UopId>)) {
        let mut next = Some(source).filter(|&source| !self.is_public(source));
        while let Some((register, producer)) = next.take() {
            *self.public_results(producer) |= 1 << register;
            self.declassified += 1;
            self.budget = self.budget.saturating_sub(1);
            if 1 << register & (GENERAL | TEMPORARY) == 0 {
                return;
            }
            self.note_change(producer.unwrap_or(core.uops.head));
            if let Some(producer) = producer.filter(|&producer| is_invertible(core, producer)) {
                let mut secret = core.sources(producer).filter(|&source| !self.is_public(source));
                next = secret.next().filter(|_| secret.next().is_none());
            }
        }
    }

    /// Goes as far as the budget allows, and at least to `due`.
    fn advance_visibility(&mut self, core: &Core, due: UopId) {
        self.visible_end = self.visible_end.max(core.uops.head);
        while self.visible_end < core.uops.tail
            && (self.visible_end < due || self.budget > 0 && !is_speculative(core, self.visible_end))
        {
            if transmits(core.uops[self.visible_end].op.kind) {
                core.sources(self.visible_end).for_each(|source| self.declassify(core, source));
            }
            self.visible_end += 1;
        }
    }

    fn may_transmit(&mut self, core: &Core, id: UopId) -> bool {
        let may = !is_speculative(core, id) || self.has_public_inputs(core, id);
        if !may && !std::mem::replace(&mut self.node(id).was_delayed, true) {
            self.delayed += 1;
        }
        may
    }

    /// A load has its data: from a store in flight, or from memory.
    fn take_loaded(&mut self, core: &Core, id: UopId) {
        let load = core.instruction_of(id);
        let older_stores = (core.store_queue.head..load.store_id).rev().map(|store| &core.store_queue[store]);
        let supplier = load.loaded.forwarded.and_then(|_| {
            let store = older_stores.clone().find(|it| it.has_address && it.access.overlaps(load.load))?;
            Some(store.instruction).filter(|&it| it >= core.instructions.head)
        });
        if let Some(store) = supplier {
            self.node(id).forwarded_from = core.instructions[store].uops.clone().next_back();
            self.infer(core, id);
        } else if core.config.branch_trace.spt_shadow_l1
            && load.further_loads.is_empty()
            && self.shadow.is_public(load.load)
        {
            self.node(id).public = core.uops[id].op.writes;
        }
        if self.node(id).public != 0 {
            self.note_change(id);
        }
    }

    /// What the kernel or untimed code wrote is unknown, so secret.
    fn forget(&mut self) {
        self.public_registers &= registers::bit_of(Register::RSP);
        self.shadow.clear();
    }
}

fn is_invertible(core: &Core, id: UopId) -> bool {
    use Mnemonic::{Add, Dec, Inc, Lea, Mov, Neg, Not, Sub, Xor};
    let instruction = core.decoded(core.instruction_of(id).code);
    core.uops[id].op.kind == Kind::Compute
        && instruction.op0_register().is_gpr64()
        && matches!(instruction.mnemonic(), Mov | Lea | Add | Sub | Xor | Inc | Dec | Neg | Not)
}

impl Defense for Spt {
    fn name(&self) -> &'static str {
        "spt"
    }

    fn switched(&mut self, _: &mut Core) {
        self.forget();
    }

    fn skipped_many(&mut self) {
        self.forget();
    }

    fn skipped(&mut self, _: &mut Core, _: CodeId) -> Result<()> {
        self.forget();
        Ok(())
    }

    fn tick(&mut self, core: &mut Core) -> Result<()> {
        self.budget =
            Some(core.config.branch_trace.spt_untaints_per_cycle).filter(|&it| it != 0).unwrap_or(u32::MAX);
        self.advance_visibility(core, 0);
        for id in
            self.changed_from.take().map_or(core.uops.tail, |from| from.max(core.uops.head))..core.uops.tail
        {
            if self.budget == 0 {
                self.changed_from = Some(id);
                break;
            }
            self.budget -= u32::from(self.infer(core, id));
        }
        Ok(())
    }

    fn renamed(&mut self, core: &mut Core, id: InstructionId) {
        for uop in core.instructions[id].uops.clone() {
            *self.node(uop) = Node::default();
            self.infer(core, uop);
        }
    }

    fn may_issue(&mut self, core: &mut Core, uop: UopId) -> bool {
        !matches!(core.uops[uop].op.kind, Kind::Load | Kind::StoreAddress) || self.may_transmit(core, uop)
    }

    fn may_finish(&mut self, core: &mut Core, uop: UopId) -> bool {
        match core.uops[uop].op.kind {
            Kind::Branch => return self.may_transmit(core, uop),
            Kind::Load => self.take_loaded(core, uop),
            _ => {}
        }
        true
    }

    fn committed(&mut self, core: &mut Core, id: InstructionId) -> Result<()> {
        let instruction = &core.instructions[id];
        self.advance_visibility(core, instruction.uops.end);
        for uop in instruction.uops.clone() {
            self.infer(core, uop);
        }
        for uop in instruction.uops.clone() {
            let (op, public) = (core.uops[uop].op, self.node(uop).public);
            self.public_registers = self.public_registers & !op.writes | public & op.writes;
            match op.kind {
                Kind::Load => self.shadow.load(instruction.load, public != 0),
                Kind::StoreData => self.shadow.store(instruction.store, public != 0),
                _ => {}
            }
        }
        if instruction.trap.is_some() {
            self.forget();
        }
        Ok(())
    }

    fn faulted(&mut self, _: &mut Core) -> Result<()> {
        self.forget();
        Ok(())
    }

    fn squashed(&mut self, core: &mut Core, first: InstructionId) {
        let is_kept = |uop: UopId| core.uops[uop].instruction < first;
        while self.visible_end > core.uops.head && !is_kept(self.visible_end - 1) {
            self.visible_end -= 1;
        }
    }

    fn counters(&self) -> Vec<Figure> {
        vec![("delayed".into(), self.delayed), ("declassified".into(), self.declassified)]
    }
}

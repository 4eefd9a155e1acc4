//! Copies a region's paths and its callees, with their stores logged.
//!
//! ```text
//!     open the frame
//!     2e jcc taken        sJMP
//!     the path not taken, then roll back
//!     jmp join
//! taken:
//!     the path taken, then roll back
//! join:
//!     2e 90               eosJMP
//!     commit the true path
//! ```

use std::rc::Rc;

use iced_x86::Code::*;
use iced_x86::{OpKind, Register};
use rustc_hash::FxHashMap;
use tacit_hints::DualPath;

use super::log::{Nesting, Side, scratch};
use super::routines::data;
use super::{COPY_MARK, Emitter, Version};
use crate::facts::procedures::{Callee, NodeId, Procedure, Slot, Step};
use crate::facts::{Gpr, Registers};
use crate::lower::assembler::{Label, Memory, Target, emit};
use crate::plan::dual_path::Region;

/// What the code being copied runs within.
#[derive(Clone)]
pub struct Scope {
    procedure: Rc<Procedure>,
    /// The floor of each region of this procedure that is open.
    floors: Vec<Slot>,
    /// The procedure's frame lies where a region's other path may need what was there.
    is_exposed: bool,
    /// It is false within a region that stores nothing.
    has_log: bool,
    /// Which path of the innermost region this is.
    side: Side,
}

impl Scope {
    pub fn new(procedure: Rc<Procedure>, is_exposed: bool) -> Self {
        Self { procedure, floors: Vec::new(), is_exposed, has_log: true, side: Side::NotTaken }
    }

    /// Whether the whole frame is dead at the join.
    fn has_dead_frame(&self) -> bool {
        self.floors.is_empty() && !self.is_exposed
    }

    /// Whether a call here writes its frame above a floor, as it does after an epilogue.
    fn exposes(&self, id: NodeId) -> bool {
        let (base, height) = self.procedure.values.stack_at(id);
        self.is_exposed || self.floors.iter().any(|floor| floor.0 != base || floor.1 < height)
    }

    fn stores_in_own_frame(&self, id: NodeId) -> bool {
        let (values, store) = (&self.procedure.values, self.procedure.nodes[id].store);
        let Some((store, slot)) = store.zip(values.stores[id].and_then(|store| store.slot)) else {
            return false;
        };
        let frame_pointer = values.slot(values.before[id].registers[usize::from(Gpr::RBP.0)]);
        let is_framed = frame_pointer.is_some_and(|(base, at)| at == -8 && values.is_callers((base, 0)));
        (store.base() == Register::RSP || (store.base() == Register::RBP && is_framed))
            && !values.is_callers((slot.0, slot.1 + store.memory_size().size() as i64 - 1))
    }
}

/// The labels of one copy of some nodes.
struct Copy {
    labels: FxHashMap<NodeId, Label>,
    escape: Label,
}

impl Copy {
    fn target(&self, id: NodeId) -> Target {
        Target::Label(self.labels.get(&id).copied().unwrap_or(self.escape))
    }
}

impl Emitter<'_> {
    pub(super) fn region(&mut self, region: &Region, join: NodeId, outer: &Scope, nesting: Nesting) {
        let (procedure, branch) = (&region.procedure, &region.procedure.nodes[region.branch]);
        let mut scope = outer.clone();
        scope.floors.push(region.floor());
        let mut nodes = region.nodes.iter().map(|&id| &procedure.nodes[id]);
        scope.has_log &= nodes.any(|node| node.store.is_some() || node.callee().is_some());
        if scope.has_log {
            let (base, height) = procedure.values.stack_at(region.branch);
            let floors = scope.floors.iter().filter(|floor| floor.0 == base);
            let floor = floors.fold(0, |lowest, floor| lowest.min(floor.1 - height));
            self.open_frame(branch.instruction.condition_code(), floor, branch.live, nesting);
        }
        let (taken, joined, live) = (self.asm.new_label(), self.asm.new_label(), procedure.nodes[join].live);
        self.secure_jumps.push((self.asm.label_here(), branch.instruction.ip()));
        self.asm.bytes(&[DualPath::PREFIX]);
        self.asm.branch(branch.instruction.code().as_near_branch(), Target::Label(taken));
        self.path(region, join, &Scope { side: Side::NotTaken, ..scope.clone() });
        self.asm.jump(Target::Label(joined));
        self.asm.bind(taken);
        self.path(region, join, &Scope { side: Side::Taken, ..scope.clone() });
        self.asm.bind(joined);
        self.joins.push(joined);
        self.asm.bytes(&DualPath::END);
        if scope.has_log {
            let is_last = matches!(nesting, Nesting::AtEndOf(_));
            self.run_keeping(if is_last { self.routines.close } else { self.routines.commit }, live);
        }
    }

    fn path(&mut self, region: &Region, join: NodeId, scope: &Scope) {
        let nodes = &region.procedure.nodes;
        let start = nodes[region.branch].successors[scope.side as usize];
        self.copy(&self.plan.path(region, start, join), start, Some(join), scope);
        if scope.has_log && start != join {
            let routines = [self.routines.roll_back_not_taken, self.routines.roll_back_taken];
            self.run_keeping(routines[scope.side as usize], nodes[join].live);
        }
    }

    pub(super) fn callee(&mut self, version: Version) {
        let procedure = self.program.procedure(version.entry);
        let nodes = self.plan.walk(&procedure, 0, None, |id| procedure.returns[id]);
        self.copy(&nodes, 0, None, &Scope::new(procedure, version.is_exposed));
    }

    /// Control enters at `start`, and goes on to whatever follows when it reaches `end`.
    fn copy(&mut self, nodes: &[NodeId], start: NodeId, end: Option<NodeId>, scope: &Scope) {
        let order: Vec<_> = nodes.iter().copied().chain(end).collect();
        let labels = order.iter().map(|&id| (id, self.asm.new_label())).collect();
        let copy = Copy { labels, escape: self.routines.escape };
        let mut next = Some(start);
        for id in order {
            next.filter(|&next| next != id).into_iter().for_each(|next| self.asm.jump(copy.target(next)));
            self.asm.bind(copy.labels[&id]);
            next = if Some(id) == end { None } else { self.node(id, end, scope, &copy) };
        }
        next.into_iter().for_each(|next| self.asm.jump(copy.target(next)));
    }

    /// Returns the node that it falls through to.
    fn node(&mut self, id: NodeId, end: Option<NodeId>, scope: &Scope, copy: &Copy) -> Option<NodeId> {
        let node = &scope.procedure.nodes[id];
        if let Some(inner) = self.plan.region((scope.procedure.entry, id)) {
            let join = inner.join_within(end);
            self.region(
                inner,
                join,
                scope,
                if Some(join) == end { Nesting::AtEndOf(scope.side) } else { Nesting::Inner },
            );
            return Some(join);
        }
        match &node.step {
            Step::Plain | Step::Return => {
                if let Some(store) =
                    node.store.filter(|_| !(scope.has_dead_frame() && scope.stores_in_own_frame(id)))
                {
                    self.log_store(node, store, scope.has_dead_frame());
                }
                self.original(&node.instruction);
            }
            Step::Branch => {
                self.asm.branch(node.instruction.code().as_near_branch(), copy.target(node.successors[1]))
            }
            Step::Switch(cases) => {
                self.switch(id, cases, scope, copy);
                return None;
            }
            Step::Call { callee, is_tail } => self.call(id, callee, *is_tail, scope),
        }
        node.successors.first().copied()
    }

    /// The jump table holds original addresses, so the target is compared with each case's.
    fn switch(&mut self, id: NodeId, cases: &[u64], scope: &Scope, copy: &Copy) {
        let node = &scope.procedure.nodes[id];
        let [target, case] = scratch(node.live);
        let saved = self.save(&[target, case], node.live);
        let mut load = node.instruction;
        load.set_code(Mov_r64_rm64);
        load.set_op1_kind(load.op0_kind());
        load.set_op1_register(load.op0_register());
        load.set_op0_kind(OpKind::Register);
        load.set_op0_register(target.full());
        self.asm.put(load);
        for (&address, &next) in cases.iter().zip(&node.successors) {
            let other = self.asm.new_label();
            self.asm.load_address(case.full(), Target::Original(address));
            emit!(self.asm, Cmp_r64_rm64, target.full(), case.full());
            self.asm.branch(Jne_rel32_64, Target::Label(other));
            self.restore(&saved);
            self.asm.jump(copy.target(next));
            self.asm.bind(other);
        }
        self.asm.jump(Target::Label(copy.escape));
    }

    fn call(&mut self, id: NodeId, callee: &Callee, is_tail: bool, scope: &Scope) {
        let node = &scope.procedure.nodes[id];
        if let Some(slot) = node.got_slot {
            emit!(
                self.asm,
                Cmp_r64_rm64,
                node.instruction.op0_register(),
                Memory::at(Register::RIP, slot as i64).data()
            );
            self.asm.branch(Jne_rel32_64, Target::Label(self.routines.stranger));
        }
        if let &Callee::Bulk { kind, is_checked } = callee {
            return self.bulk(kind, is_checked, scope.has_dead_frame());
        }
        let Some(entry) = callee.site() else { unreachable!("a region with any other call is refused") };
        let version = Version { entry, is_exposed: scope.exposes(id) };
        // A tail call becomes a call, for which the stack must be aligned.
        let shift = |bytes| Memory::at(Register::RSP, bytes).data();
        if is_tail {
            emit!(self.asm, Lea_r64_m, Register::RSP, shift(-8));
        }
        if version.is_exposed {
            self.log_bytes(Memory::at(Register::RSP, -8), 8, node.live | Registers::AT_CALL, false);
        }
        if let &Callee::Imported { symbol, .. } = callee {
            let slot = Memory::at(
                Register::RIP,
                (self.data + data::IMPORTS + data::IMPORT_BYTES * self.import(symbol, version)) as i64,
            );
            emit!(self.asm, Mov_r64_rm64, Register::R11, slot.data());
            emit!(self.asm, Add_r64_rm64, Register::R11, slot.plus(8).data());
            emit!(self.asm, Cmp_rm32_imm32, Memory::at(Register::R11, -4).data(), COPY_MARK);
            self.asm.branch(Jne_rel32_64, Target::Label(self.routines.stranger));
            emit!(self.asm, Call_rm64, Register::R11);
        } else {
            let copy = self.request(version);
            self.asm.branch(Call_rel32_64, Target::Label(copy));
        }
        if is_tail {
            emit!(self.asm, Lea_r64_m, Register::RSP, shift(8));
        }
    }
}

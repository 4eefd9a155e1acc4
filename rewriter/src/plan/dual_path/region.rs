//! Finds the region of a secret branch: all that runs between it and its join.

use std::rc::Rc;

use iced_x86::{Mnemonic, RflagsBits};
use rustc_hash::FxHashSet;

use super::guesses::Pointees;
use super::refusal::{Obstacle, Refusal};
use crate::facts::procedures::{
    Callee, Difference, Node, NodeId, Procedure, Program, Slot, Step, Value, ValueId,
};
use crate::facts::{Gpr, Registers};

/// The bytes below the stack pointer that a function may use.
pub const RED_ZONE: i64 = 128;

const ZERO_FLAG: usize =
    Registers::FLAGS.0.trailing_zeros() as usize + RflagsBits::ZF.trailing_zeros() as usize;

pub struct Region {
    pub procedure: Rc<Procedure>,
    pub branch: NodeId,
    pub join: NodeId,
    /// The nodes from the immediate post-dominator up to `join`, where that lies further on.
    pub shared: Vec<NodeId>,
    /// The nodes of both paths. Those that cannot reach the join, such as a failed assertion, are left out.
    pub nodes: FxHashSet<NodeId>,
    /// All that they call, and so on.
    pub callees: Vec<Rc<Procedure>>,
    pub difference: Difference,
}

impl Region {
    pub fn find(
        program: &Program,
        pointees: &Pointees,
        procedure: &Rc<Procedure>,
        branch: NodeId,
    ) -> Result<Self, Refusal> {
        let node = &procedure.nodes[branch];
        match node.step {
            Step::Branch if node.instruction.is_jcc_short_or_near() => {}
            Step::Switch(_) | Step::Call { callee: Callee::Pointer, .. } | Step::Return => {
                return Err(Refusal::Target);
            }
            Step::Call { callee: Callee::Bulk { .. }, .. } | Step::Plain => return Err(Refusal::Length),
            _ => return Err(Refusal::Form),
        }
        let mut region = Self::governed_by(procedure, branch, |_| true)?;
        if region.join == branch || region.nodes.contains(&branch) {
            return Err(Refusal::Loop);
        }
        region.explore(program)?;
        if region.difference.registers.intersects(Gpr::RSP) {
            return Err(Refusal::Stack);
        }
        let mut longer = region.extended(program, pointees);
        Ok(longer.take_if(|longer| longer.explore(program).is_ok()).unwrap_or(region))
    }

    /// The procedure's own part of a region, whether or not it could run both ways, over the nodes that `count`.
    pub fn governed_by(
        procedure: &Rc<Procedure>,
        branch: NodeId,
        counts: impl Fn(&Node) -> bool,
    ) -> Result<Self, Refusal> {
        let join = procedure.join_of(branch).ok_or(Refusal::NoJoin)?;
        let (leads_there, mut nodes, mut pending) =
            (procedure.leading_to(Some(join)), FxHashSet::default(), vec![branch]);
        while let Some(id) = pending.pop() {
            let successors =
                procedure.nodes[id].successors.iter().copied().filter(|&next| counts(&procedure.nodes[next]));
            pending
                .extend(successors.filter(|&next| next != join && leads_there[next] && nodes.insert(next)));
        }
        let is_inside = |from: &NodeId| *from == branch || nodes.contains(from);
        let arrivals: Vec<_> = procedure.predecessors[join].iter().copied().filter(is_inside).collect();
        let difference = procedure.values.difference(&arrivals);
        Ok(Self {
            procedure: procedure.clone(),
            branch,
            join,
            shared: Vec::new(),
            nodes,
            callees: Vec::new(),
            difference,
        })
    }

    /// Its join when it is nested in a region that ends at `outer`, beyond which it cannot reach.
    pub fn join_within(&self, outer: Option<NodeId>) -> NodeId {
        outer.filter(|outer| self.shared.contains(outer)).unwrap_or(self.join)
    }

    /// Its own nodes, then those of its callees.
    pub fn contents(&self) -> impl Iterator<Item = (&Rc<Procedure>, NodeId)> {
        let own = (0..self.procedure.nodes.len()).filter(|id| self.nodes.contains(id));
        let called = self.callees.iter().flat_map(|callee| returning(callee).map(move |id| (callee, id)));
        own.map(|id| (&self.procedure, id)).chain(called)
    }

    /// Collects the callees, and looks for what cannot run on a false path.
    fn explore(&mut self, program: &Program) -> Result<(), Refusal> {
        let mut own: Vec<_> = self.nodes.iter().copied().collect();
        own.sort_unstable();
        let (mut seen, mut callees) = (FxHashSet::default(), Vec::new());
        let (mut procedure, mut nodes, mut refusal) = (self.procedure.clone(), own, None);
        for done in 0.. {
            for &id in &nodes {
                let node = &procedure.nodes[id];
                // A tail call is a jump in the PLT, which has no source line.
                let caller = procedure.predecessors[id]
                    .first()
                    .filter(|_| matches!(node.step, Step::Call { is_tail: true, .. }));
                let site = procedure.site_of(caller.copied().unwrap_or(id));
                let stays = |next: NodeId| match done {
                    0 => next == self.join || self.nodes.contains(&next),
                    _ => procedure.returns[next],
                };
                let left_in_training = node.ran
                    && node.successors.iter().any(|&next| !stays(next) && left_by(&procedure, id, next));
                match Obstacle::of(program, site.module, node)
                    .or(left_in_training.then_some(Obstacle::Ending))
                {
                    // The clearest reason of all is worth the rest of the search.
                    Some(Obstacle::SystemCall) => return Err(Refusal::Holds(Obstacle::SystemCall, site)),
                    Some(obstacle) => _ = refusal.get_or_insert(Refusal::Holds(obstacle, site)),
                    None => {}
                }
                let callee = node.callee().and_then(Callee::site).filter(|&callee| seen.insert(callee));
                callees.extend(callee.map(|callee| program.procedure(callee)));
            }
            const ENOUGH: usize = 64;
            let Some(next) = callees.get(done).filter(|_| refusal.is_none() || done < ENOUGH) else { break };
            procedure = next.clone();
            nodes = returning(&procedure).collect();
            let address = self.procedure.nodes[self.branch].instruction.ip();
            let is_own = |&id: &NodeId| procedure.nodes[id].addresses.contains(&address);
            if procedure.entry.module == self.procedure.entry.module && nodes.iter().any(is_own) {
                return Err(Refusal::Recursion);
            }
        }
        self.callees = callees;
        refusal.map_or(Ok(()), Err)
    }

    /// Compilers, and the merging of tails, leave the end of both paths after the post-dominator, with
    /// the pointers that the paths chose. Such code would show the choice, so both paths take it in.
    fn extended(&self, program: &Program, pointees: &Pointees) -> Option<Self> {
        const MOST_SHARED: usize = 64;
        let (procedure, values) = (&self.procedure, &self.procedure.values);
        let (mut difference, mut shared, mut found) = (self.difference.clone(), Vec::new(), None);
        let mut id = self.join;
        while let (&[next], true) = (&procedure.nodes[id].successors[..], shared.len() < MOST_SHARED) {
            let (node, differing) = (&procedure.nodes[id], difference.registers);
            let is_repeated = next == self.branch
                || self.nodes.contains(&next)
                || next == self.join
                || shared.contains(&next);
            if is_repeated || values.stack_at(next).0 != values.stack_at(id).0 {
                break;
            }
            let slot_differs = values.loads[id]
                .and_then(|load| load.slot)
                .is_some_and(|slot| difference.slots.contains_key(&slot));
            let differs = slot_differs || node.effects.reads.intersects(differing);
            let shows = match node.callee() {
                Some(callee) => {
                    let passed = (node.live & differing & Registers::AT_CALL) - Registers::CALLEE_SAVED;
                    let is_address = |register: usize| {
                        passed.intersects(Gpr(register as u8))
                            && pointees.holds_address(procedure, id, register)
                    };
                    let shows =
                        (0..16).any(is_address) || (node.addresses.len() > 1 && passed != Registers::NONE);
                    if !shows {
                        break;
                    }
                    difference.registers |= program.clobbered_by(callee);
                    true
                }
                None => {
                    difference.registers = if differs {
                        differing | (node.effects.writes - Gpr::RSP)
                    } else {
                        differing - node.effects.kills
                    };
                    addressing(node).intersects(differing)
                }
            };
            if let Some((slot, size)) = values.stores[id].and_then(|store| Some((store.slot?, store.size))) {
                _ = if differs {
                    difference.slots.insert(slot, size)
                } else {
                    difference.slots.remove(&slot)
                };
            }
            shared.push(id);
            id = next;
            if shows {
                found = Some((shared.clone(), id, difference.clone()));
            }
        }
        let (shared, join, difference) = found?;
        let nodes = self.nodes.iter().chain(&shared).copied().collect();
        Some(Self {
            procedure: procedure.clone(),
            branch: self.branch,
            join,
            shared,
            nodes,
            callees: Vec::new(),
            difference,
        })
    }

    /// Whether the branch tests a value that a path then uses as an address, or passes to a callee that does.
    pub fn guards_pointer(&self) -> bool {
        let values = &self.procedure.values;
        let Value::Calculated { mnemonic: Mnemonic::Test | Mnemonic::Cmp, inputs, .. } =
            &values.all[values.before[self.branch].registers[ZERO_FLAG] as usize]
        else {
            return false;
        };
        let tested: Vec<_> =
            inputs.iter().filter(|&&input| values.all[input as usize] != Value::Constant(0)).collect();
        let [&tested] = tested[..] else { return false };
        self.nodes.iter().any(|&id| {
            let callee = self.procedure.nodes[id].callee().and_then(Callee::site);
            let callee = self.callees.iter().find(|it| Some(it.entry) == callee);
            let passes = |register: usize| {
                values.before[id].registers[register] == tested
                    && callee.is_some_and(|it| {
                        (0..it.nodes.len()).any(|id| it.values.accesses_through(id, register as ValueId))
                    })
            };
            values.accesses_through(id, tested) || (0..16).any(passes)
        })
    }

    /// The stack below this is dead both at the branch and at the join, so it needs no log.
    pub fn floor(&self) -> Slot {
        let values = &self.procedure.values;
        let (base, height) = values.stack_at(self.branch);
        let heights = self.shared.iter().chain([&self.join]).map(|&id| values.stack_at(id));
        let lowest = heights.filter(|at| at.0 == base).fold(height, |lowest, at| lowest.min(at.1));
        let uses_red_zone = self.procedure.nodes.iter().enumerate().any(|(id, node)| {
            let (instruction, top) = (&node.instruction, values.stack_at(id));
            let base = instruction.memory_base();
            let from =
                base.is_gpr64().then(|| values.slot(values.before[id].registers[base.number()])).flatten();
            let lies_below = |at: Slot| {
                at.0 == top.0 && at.1.wrapping_add(instruction.memory_displacement64() as i64) < top.1
            };
            from.is_some_and(lies_below) && !node.effects.writes.intersects(Gpr::RSP)
        });
        (base, lowest - if uses_red_zone { RED_ZONE } else { 0 })
    }
}

/// The registers from which an instruction calculates the addresses that it accesses.
fn addressing(node: &Node) -> Registers {
    let used = node.load.iter().chain(&node.store).flat_map(|memory| [memory.base(), memory.index()]);
    used.filter(|register| register.is_gpr()).fold(Registers::NONE, |all, register| all | Gpr::of(register))
}

/// Whether training is sure to have gone from one node to the other.
fn left_by(procedure: &Procedure, from: NodeId, to: NodeId) -> bool {
    procedure.nodes[to].ran && procedure.predecessors[to] == [from]
}

pub fn returning(procedure: &Procedure) -> impl Iterator<Item = NodeId> {
    (0..procedure.nodes.len()).filter(|&id| procedure.returns[id])
}

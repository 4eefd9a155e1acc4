//! A procedure as its repair runs it: callees copied in, and the stack pointer replaced by a known height.

use std::rc::Rc;

use iced_x86::{ConditionCode, Instruction};

use super::knowledge::Spot;
use super::regions::Regions;
use crate::facts::procedures::{Node, NodeId, Procedure, Site};
use crate::facts::{Effects, Registers};
use crate::plan::dual_path::Obstacle;

pub type StepId = usize;

/// A word in the repair's frame that steps use like a register: for a jump's target, a divisor, or what is being copied.
pub const CARRIED: Registers = Registers(1 << Registers::BITS);
/// The exception flags of floating-point arithmetic.
pub const MXCSR: Registers = Registers(2 << Registers::BITS);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Flags(ConditionCode),
    RcxIsZero,
    /// The carried word is this address of the module.
    Carries(u64),
    /// The loader has bound this dynamic symbol to this address of the module.
    Binds(u32, u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Nothing,
    Run(Instruction),
    /// A `mov` or `movzx` whose destination is the carried word.
    Fetch(Instruction),
    /// A `mov` whose source is the carried word.
    Put(Instruction),
    /// By the carried word, of so many bytes.
    Divide {
        bytes: usize,
        is_signed: bool,
    },
    /// It goes to the second successor if the condition holds.
    Branch(Condition),
    /// All of a loop's ways back to its head lead through this.
    Latch,
    /// Goes back to the original code at this node. Its successors are where that may come to.
    Leave(Option<Obstacle>),
}

/// What is known of an address without running the code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// At this height on the stack.
    Frame(i64),
    /// Mapped as long as the module is.
    Mapped,
    Anywhere,
}

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub place: Place,
    pub bytes: usize,
    pub reads: bool,
    pub writes: bool,
    pub is_secret: bool,
}

#[derive(Clone)]
pub struct Step {
    pub op: Op,
    pub next: Vec<StepId>,
    pub context: usize,
    pub node: NodeId,
    /// Of the original's stack pointer before it.
    pub height: i64,
    pub effects: Effects,
    pub access: Option<Access>,
    /// For a secret branch, where its paths meet.
    pub join: Option<StepId>,
    /// Whether it lies between a secret branch and its join.
    pub is_guarded: bool,
    /// Whether the original code may come here and be sent into the repair.
    pub is_first_of_node: bool,
    /// Whether it must not run as in the original.
    pub needs_repair: bool,
}

impl Step {
    pub fn instruction(&self) -> Option<&Instruction> {
        let (Op::Run(instruction) | Op::Fetch(instruction) | Op::Put(instruction)) = &self.op else {
            return None;
        };
        Some(instruction)
    }

    pub fn leaves(&self) -> bool {
        matches!(self.op, Op::Leave(_))
    }

    /// It leaves under a secret branch: a wanted path goes to the original code at once, and an unwanted one ends.
    pub fn escapes(&self) -> bool {
        self.leaves() && self.is_guarded
    }

    /// Those that follow it within the repair.
    pub fn onward(&self) -> &[StepId] {
        if self.leaves() { &[] } else { &self.next }
    }
}

/// The procedure itself, or one copy of a callee.
pub struct Context {
    pub procedure: Rc<Procedure>,
    pub regions: Regions,
    /// `None` for the procedure itself.
    pub caller: Option<Caller>,
    /// The height of the stack pointer at its entry.
    pub base: i64,
    /// How far below the stack pointer it may keep data.
    pub red_zone: i64,
    pub is_guarded: bool,
}

#[derive(Clone, Copy)]
pub struct Caller {
    pub context: usize,
    pub node: NodeId,
    pub site: Site,
    /// `None` for a tail call.
    pub return_address: Option<u64>,
}

pub struct Steps {
    pub all: Vec<Step>,
    pub contexts: Vec<Context>,
    pub first: StepId,
}

impl Steps {
    pub fn node_of(&self, id: StepId) -> &Node {
        &self.contexts[self.all[id].context].procedure.nodes[self.all[id].node]
    }

    pub fn spot_of(&self, id: StepId) -> Spot {
        let context = &self.contexts[self.all[id].context];
        Spot { site: context.procedure.site_of(self.all[id].node), call: context.caller.map(|it| it.site) }
    }

    /// The calls that a step is copied in for, innermost first, each with the context that it makes.
    pub fn callers(&self, id: StepId) -> impl Iterator<Item = (&Context, Caller)> {
        let outer = |it: &&Context| Some(&self.contexts[it.caller?.context]);
        std::iter::successors(Some(&self.contexts[self.all[id].context]), outer)
            .filter_map(|it| Some((it, it.caller?)))
    }

    /// The stack below this holds nothing that is needed from a step on.
    pub fn floor(&self, id: StepId) -> i64 {
        self.all[id].height - self.contexts[self.all[id].context].red_zone
    }

    pub fn predecessors(&self) -> Vec<Vec<StepId>> {
        let mut all = vec![Vec::new(); self.all.len()];
        for (id, step) in self.all.iter().enumerate() {
            step.next.iter().for_each(|&next| all[next].push(id));
        }
        all
    }
}

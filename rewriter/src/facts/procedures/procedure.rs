//! All that runs between a function's entry and its return, as a graph of instructions.
//!
//! The graph undoes what hides a join in optimised code. Jumps and padding vanish, a function that is
//! jumped to becomes a part of its caller, and equal instructions with equal successors become one.
//! So there is one return, and a loop test that the compiler copied into both paths is one test again.

use iced_x86::{
    Code as Opcode, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};
use rustc_hash::FxHashMap;
use tacit_profile::SiteCounts;

use super::program::{Callee, Code, Program, Site};
use super::tails::merge_tails;
use super::values::{Location, Value, ValueId, Values};
use crate::facts::{Effects, Exit, Registers, falls_through};

pub type NodeId = usize;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Plain,
    /// Its successors are the paths not taken and taken.
    Branch,
    /// The original address of each successor.
    Switch(Vec<u64>),
    /// A tail call's successor is the return. A call that never returns has none.
    Call {
        callee: Callee,
        is_tail: bool,
    },
    Return,
}

#[derive(Clone)]
pub struct Node {
    pub instruction: Instruction,
    pub step: Step,
    pub successors: Vec<NodeId>,
    /// The instructions that it stands for.
    pub addresses: Vec<u64>,
    pub effects: Effects,
    /// What is live before it.
    pub live: Registers,
    pub load: Option<UsedMemory>,
    /// A call's return address does not count.
    pub store: Option<UsedMemory>,
    pub ran: bool,
    /// For a call through a register: the GOT slot that the register is believed to come from.
    pub got_slot: Option<u64>,
}

impl Node {
    pub fn callee(&self) -> Option<&Callee> {
        if let Step::Call { callee, .. } = &self.step { Some(callee) } else { None }
    }

    /// Whether training counted any of its instructions there.
    pub fn is_in(&self, sites: &SiteCounts) -> bool {
        self.addresses.iter().any(|address| sites.contains_key(address))
    }

    pub fn repeats(&self) -> bool {
        let instruction = &self.instruction;
        instruction.is_string_instruction()
            && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
    }

    pub fn exit() -> Self {
        Self {
            instruction: Instruction::with(Opcode::Retnq),
            step: Step::Return,
            successors: Vec::new(),
            addresses: Vec::new(),
            effects: Effects::default(),
            live: Registers::AT_RETURN | Registers::UPPER_HALVES,
            load: None,
            store: None,
            ran: false,
            got_slot: None,
        }
    }
}

pub struct Procedure {
    pub entry: Site,
    /// In reverse postorder, so the entry comes first.
    pub nodes: Vec<Node>,
    pub predecessors: Vec<Vec<NodeId>>,
    pub exit: Option<NodeId>,
    /// Whether the return can be reached from each node.
    pub returns: Vec<bool>,
    pub values: Values,
}

impl Procedure {
    pub fn build(program: &Program, entry: Site) -> Self {
        let code = program.code(entry.module);
        let mut builder = Builder {
            program,
            module: entry.module,
            code,
            nodes: vec![Node::exit()],
            ids: FxHashMap::default(),
        };
        let first = builder.explore(entry.address);
        let nodes = merge_tails(code, builder.nodes, first);
        let mut predecessors = vec![Vec::new(); nodes.len()];
        for (id, node) in nodes.iter().enumerate() {
            node.successors.iter().for_each(|&next| predecessors[next].push(id));
        }
        let exit = nodes.iter().position(|node| node.step == Step::Return);
        let values = Values::number(program, code, &nodes, &predecessors);
        let mut procedure = Self { entry, nodes, predecessors, exit, returns: Vec::new(), values };
        procedure.name_callees(program);
        procedure.returns = procedure.leading_to(exit);
        procedure
    }

    /// Rust, and C without a PLT, load an import's address once and call it through a register.
    fn name_callees(&mut self, program: &Program) {
        let all = &self.values.all;
        for (node, state) in self.nodes.iter_mut().zip(&self.values.before) {
            let register = node.instruction.op0_register();
            if let Step::Call { callee: callee @ Callee::Pointer, .. } = &mut node.step
                && register.is_gpr64()
                && let Value::Load { address, .. } = all[state.registers[register.number()] as usize]
                && let Value::Static(slot) = all[address as usize]
                && let Some(named) = program.through_slot(self.entry.module, slot)
            {
                (*callee, node.got_slot) = (named, Some(slot));
            }
        }
    }

    /// Whether `goal` can be reached from each node.
    pub fn leading_to(&self, goal: Option<NodeId>) -> Vec<bool> {
        let (mut leads, mut pending) = (vec![false; self.nodes.len()], Vec::from_iter(goal));
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut leads[id], true) {
                pending.extend(&self.predecessors[id]);
            }
        }
        leads
    }

    /// The values that meet in `value`, if it is such a one.
    pub fn merged_in(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        let merge = if let Value::Merged(id, location) = self.values.all[value as usize] {
            Some((id, location))
        } else {
            None
        };
        merge.into_iter().flat_map(move |(id, location)| {
            let arriving =
                self.predecessors[id].iter().filter_map(move |&from| self.values.after[from].get(location));
            // The values at entry have their registers' numbers.
            arriving.chain(match location {
                Location::Register(register) if id == 0 => Some(register as ValueId),
                _ => None,
            })
        })
    }

    /// The node that stands for the instruction at an address.
    pub fn node_at(&self, address: u64) -> Option<NodeId> {
        self.nodes.iter().position(|node| node.addresses.contains(&address))
    }

    pub fn site_of(&self, id: NodeId) -> Site {
        Site { address: self.nodes[id].instruction.ip(), ..self.entry }
    }
}

/// Whether an instruction is one of the NOPs of `tacit.h`.
pub fn is_marker(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Nop && instruction.memory_index() == Register::RSI
}

/// Whether it is the NOP by which constant-time code tells the analysis that the flags are public.
pub fn marks_public_flags(instruction: &Instruction) -> bool {
    is_marker(instruction) && instruction.memory_displacement32().to_le_bytes() == *b"TACF"
}

fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64) && !is_marker(instruction)
}

const EXIT: NodeId = 0;

struct Builder<'a> {
    program: &'a Program<'a>,
    module: usize,
    code: &'a Code<'a>,
    nodes: Vec<Node>,
    ids: FxHashMap<u64, NodeId>,
}

impl Builder<'_> {
    fn explore(&mut self, entry: u64) -> NodeId {
        let (first, mut factory) = (self.node_at(entry), InstructionInfoFactory::new());
        let mut id = EXIT + 1;
        while id < self.nodes.len() {
            if let Some(index) = self.code.graph.index_of(self.nodes[id].instruction.ip()) {
                self.describe(id, index, &mut factory);
            }
            id += 1;
        }
        first
    }

    /// The node of the first instruction from `address` on that does something.
    fn node_at(&mut self, mut address: u64) -> NodeId {
        const MOST_SKIPPED: usize = 256;
        let graph = &self.code.graph;
        for _ in 0..MOST_SKIPPED {
            address = graph.past_padding(address);
            match graph.index_of(address).map(|index| &graph.instructions[index]) {
                Some(jump) if jump.is_jmp_short_or_near() => address = jump.near_branch64(),
                Some(padding) if is_padding(padding) => address = padding.next_ip(),
                _ => break,
            }
        }
        *self.ids.entry(address).or_insert_with(|| {
            // Where no code is known, it stays an invalid instruction that leads nowhere.
            let mut instruction = Instruction::default();
            instruction.set_ip(address);
            self.nodes.push(Node {
                instruction,
                step: Step::Plain,
                addresses: vec![address],
                ..Node::exit()
            });
            self.nodes.len() - 1
        })
    }

    fn describe(&mut self, id: NodeId, index: usize, factory: &mut InstructionInfoFactory) {
        let (code, instruction) = (self.code, self.code.graph.instructions[index]);
        let block = &code.graph.blocks[code.graph.block_containing(index)];
        let next = || falls_through(&instruction).then_some(instruction.next_ip()).into_iter().collect();
        let call = |is_tail| Step::Call { callee: self.program.callee(self.module, block), is_tail };
        let (step, targets): (_, Vec<u64>) = match block.exit {
            _ if index + 1 < block.instructions.end => (Step::Plain, next()),
            Exit::Jump(_) if falls_through(&instruction) => {
                (Step::Branch, vec![instruction.next_ip(), instruction.near_branch64()])
            }
            Exit::Plain | Exit::Jump(_) => (Step::Plain, next()),
            Exit::Call(_) | Exit::IndirectCall => {
                (call(false), if code.comes_back(block) { next() } else { Vec::new() })
            }
            Exit::Return if instruction.code() == Opcode::Retnq => (Step::Return, Vec::new()),
            _ => match super::cases::of(code, block) {
                cases if cases.is_empty() => (call(true), cases),
                cases => (Step::Switch(cases.clone()), cases),
            },
        };
        let mut successors: Vec<_> = targets.into_iter().map(|target| self.node_at(target)).collect();
        if matches!(step, Step::Call { is_tail: true, .. }) && code.comes_back(block) {
            successors.push(EXIT);
        }
        let accesses = match step {
            Step::Plain | Step::Switch(_) => factory.info(&instruction).used_memory(),
            // Its target, and not its return address.
            Step::Call { callee: Callee::Pointer, .. } if instruction.op0_kind() == OpKind::Memory => {
                factory.info(&instruction).used_memory().get(..1).unwrap_or_default()
            }
            _ => &[],
        };
        let find = |skipped: [OpAccess; 2]| {
            accesses
                .iter()
                .find(|used| used.access() != OpAccess::NoMemAccess && !skipped.contains(&used.access()))
        };
        self.nodes[id] = Node {
            instruction,
            step,
            successors,
            addresses: vec![instruction.ip()],
            effects: code.graph.effects[index],
            live: code.live[index],
            load: find([OpAccess::Write, OpAccess::CondWrite]).copied(),
            store: find([OpAccess::Read, OpAccess::CondRead]).copied(),
            ran: code.ran[index],
            got_slot: None,
        };
    }
}

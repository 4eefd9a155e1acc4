//! Finds the code that a repair copies in for a call.

use rustc_hash::FxHashMap;

use crate::facts::addresses_taken;
use crate::facts::procedures::{Bulk, Callee, Code, NodeId, Procedure, Program, Site, marks_public_flags};
use crate::plan::dual_path::Obstacle;

/// A call through a pointer is compared with at most so many functions.
const MOST_TARGETS: usize = 32;

/// One function that a call may reach, and what shows at run time that it does.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    /// A direct call, or one of the C library that a stand-in serves.
    Certain(Site),
    /// The loader has bound this dynamic symbol to it.
    Bound(Site, u32),
    /// The pointer is its address.
    Pointed(Site),
}

impl Target {
    pub fn site(self) -> Site {
        let (Self::Certain(site) | Self::Bound(site, _) | Self::Pointed(site)) = self;
        site
    }
}

pub struct Callees<'a> {
    pub program: &'a Program<'a>,
    /// Tacit's own versions of `memcmp` and its kin, by name.
    stand_ins: FxHashMap<String, Site>,
    /// The module that holds those.
    pub stand_in_module: usize,
    /// For each module, what its relocations put at an address.
    pointers: FxHashMap<usize, FxHashMap<u64, u64>>,
    /// For each module, the functions whose addresses are taken. Of too many, only those that training entered.
    taken: FxHashMap<usize, Vec<u64>>,
}

/// Before the name of each function in `stand-ins.s`, so that no import is taken to bind to it.
const PREFIX: &[u8] = b"tacit_";

fn is_function(code: &Code, address: u64) -> bool {
    code.starts.contains(&address) && code.graph.index_of(address).is_some()
}

fn functions_pointed_to(code: &Code) -> Vec<u64> {
    let blocks = code.graph.blocks.iter().enumerate().filter(|(_, block)| block.is_pointed_to);
    let addresses = blocks.map(|(id, _)| code.graph.address_of(id));
    let mut taken: Vec<_> =
        addresses.filter(|&it| is_function(code, it) && it != code.image.entry()).collect();
    if taken.len() > MOST_TARGETS {
        taken.retain(|it| code.entered.contains(it));
    }
    taken
}

impl<'a> Callees<'a> {
    pub fn new(program: &'a Program<'a>, stand_in_module: usize) -> Self {
        let symbols = program.code(stand_in_module).linkage.symbols.iter().filter(|it| it.is_defined);
        let stand_ins = symbols.filter_map(|it| {
            let name = String::from_utf8_lossy(it.name.strip_prefix(PREFIX)?).into_owned();
            Some((name, Site { module: stand_in_module, address: it.address }))
        });
        let pointers = |code: &Code| {
            let relocations = code.linkage.relocations(&code.image);
            relocations
                .map(|(at, symbol, addend)| (at, symbol.map_or(0, |it| it.address).wrapping_add(addend)))
                .collect()
        };
        let pointers = program.modules().map(|(module, code)| (module, pointers(code))).collect();
        let taken = program.modules().map(|(module, code)| (module, functions_pointed_to(code))).collect();
        Self { program, stand_ins: stand_ins.collect(), stand_in_module, pointers, taken }
    }

    pub fn stand_in(&self, callee: &Callee) -> Option<Site> {
        let name = match callee {
            Callee::Foreign(name) => name.as_str(),
            Callee::Bulk { kind: Bulk::Move, is_checked: false } => "memmove",
            Callee::Bulk { kind: Bulk::Move, .. } => "checked_memmove",
            Callee::Bulk { kind: Bulk::Fill, is_checked: false } => "memset",
            Callee::Bulk { kind: Bulk::Fill, .. } => "checked_memset",
            Callee::Bulk { kind: Bulk::Erase, is_checked: false } => "bzero",
            Callee::Bulk { kind: Bulk::Erase, .. } => "checked_bzero",
            _ => return None,
        };
        self.stand_ins.get(name).copied()
    }

    /// Whether a node is the branch by which the stand-in for `memmove` chooses its direction.
    pub fn tests_overlap(&self, procedure: &Procedure, id: NodeId) -> bool {
        let is_marked = |&before: &NodeId| marks_public_flags(&procedure.nodes[before].instruction);
        procedure.entry.module == self.stand_in_module && procedure.predecessors[id].iter().any(is_marked)
    }

    pub fn targets(&self, procedure: &Procedure, id: NodeId) -> Result<Vec<Target>, Obstacle> {
        let (node, module) = (&procedure.nodes[id], procedure.entry.module);
        let callee = node.callee().ok_or(Obstacle::Pointer)?;
        let code = self.program.code(module);
        if let Some(stand_in) = self.stand_in(callee).filter(|_| node.got_slot.is_none()) {
            return Ok(vec![Target::Certain(stand_in)]);
        }
        match *callee {
            _ if code.graph.pops_return_address(&node.instruction) => {
                Err(Obstacle::Instruction(node.instruction.mnemonic()))
            }
            Callee::Local(site) => Ok(vec![Target::Certain(site)]),
            Callee::Imported { target, .. } if target.module == module && node.got_slot.is_some() => {
                Ok(vec![Target::Pointed(target)])
            }
            Callee::Imported { target, symbol } if target.module == module => {
                Ok(vec![Target::Bound(target, symbol)])
            }
            Callee::Imported { symbol, .. } => Err(Obstacle::Foreign(
                String::from_utf8_lossy(code.linkage.symbols[symbol as usize].name).into(),
            )),
            Callee::Foreign(ref name) => Err(Obstacle::Foreign(name.clone())),
            Callee::Bulk { .. } => Err(Obstacle::Pointer),
            Callee::Pointer => {
                let targets = self.pointed_to(procedure).ok_or(Obstacle::Pointer)?;
                Ok(targets.into_iter().map(|address| Target::Pointed(Site { module, address })).collect())
            }
        }
    }

    /// A guess, which the new code checks: the functions whose addresses the procedure takes, or finds in a table. Failing
    /// that, those of the module whose addresses are taken anywhere, and that training entered if there are too many.
    fn pointed_to(&self, procedure: &Procedure) -> Option<Vec<u64>> {
        let module = procedure.entry.module;
        let code = self.program.code(module);
        let is_function = |address: &u64| is_function(code, *address);
        let word_at = |at: u64| self.pointers[&module].get(&at).copied().or_else(|| code.image.word(at));
        let mut near = Vec::new();
        for instruction in procedure.nodes.iter().map(|node| &node.instruction) {
            let named =
                [addresses_taken(instruction, &code.image), Some(instruction.memory_displacement64())];
            for address in named.into_iter().flatten().filter(|&it| it != 0) {
                near.extend(Some(address).filter(is_function));
                near.extend(
                    (address..=u64::MAX)
                        .step_by(8)
                        .map_while(word_at)
                        .take_while(is_function)
                        .take(MOST_TARGETS + 1),
                );
            }
        }
        let taken = self.taken[&module].iter().copied().filter(|&it| it != procedure.entry.address);
        let taken: Vec<_> = taken.collect();
        [near, taken].into_iter().find_map(|mut targets| {
            targets.sort_unstable();
            targets.dedup();
            (1..=MOST_TARGETS).contains(&targets.len()).then_some(targets)
        })
    }
}

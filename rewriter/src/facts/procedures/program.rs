//! The code of the program and its libraries, and where each call leads.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use iced_x86::{Instruction, Mnemonic};
use rustc_hash::{FxHashMap, FxHashSet};
use tacit_elf::{Image, Linkage, Symbol};
use tacit_profile::Module as Trained;

use super::cases::indexes_words;
use super::hindsight::Hindsight;
use super::procedure::Procedure;
use crate::error::Problem;
use crate::facts::{Block, BlockId, Exit, Facts, Graph, Liveness, Registers};

/// Functions of the C and C++ libraries that never return to their caller.
const ENDINGS: &str = "abort exit _exit _Exit quick_exit err errx verr verrx pthread_exit thrd_exit longjmp \
    _longjmp siglongjmp __longjmp_chk __stack_chk_fail __chk_fail __assert_fail __assert_perror_fail \
    __cxa_throw __cxa_rethrow __cxa_bad_cast __cxa_throw_bad_array_new_length _Unwind_Resume _ZSt9terminatev";

/// A module's index among the sources, and an address in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    pub module: usize,
    pub address: u64,
}

/// The C library's functions that compilers call on their own. Regions use logging stand-ins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bulk {
    Move,
    Fill,
    Erase,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Callee {
    Local(Site),
    /// Bound by the loader. `symbol` is its index among the caller's dynamic symbols.
    Imported {
        target: Site,
        symbol: u32,
    },
    /// A checked form takes the destination's size as one more argument.
    Bulk {
        kind: Bulk,
        is_checked: bool,
    },
    /// Code that is not rewritten, by its name.
    Foreign(String),
    Pointer,
}

impl Callee {
    pub fn site(&self) -> Option<Site> {
        match *self {
            Self::Local(target) | Self::Imported { target, .. } => Some(target),
            _ => None,
        }
    }

    fn from_name(name: &[u8]) -> Self {
        let name = String::from_utf8_lossy(name);
        let unchecked = name.strip_prefix("__").and_then(|name| name.strip_suffix("_chk"));
        let kind = match unchecked.unwrap_or(&name) {
            "memcpy" | "memmove" => Bulk::Move,
            "memset" => Bulk::Fill,
            "bzero" | "explicit_bzero" => Bulk::Erase,
            _ => return Self::Foreign(name.into()),
        };
        Self::Bulk { kind, is_checked: unchecked.is_some() }
    }
}

/// One module, analysed.
pub struct Code<'a> {
    pub image: Image<'a>,
    pub linkage: Linkage<'a>,
    pub graph: Graph,
    pub trained: &'a Trained,
    pub liveness: Liveness,
    /// What is live before each instruction.
    pub live: Vec<Registers>,
    /// Whether training ran each instruction.
    pub ran: Vec<bool>,
    /// Where the functions that training entered start, in order.
    pub entered: Vec<u64>,
    /// Where direct jumps and calls lead.
    pub targets: FxHashSet<BlockId>,
    /// The starts of functions and of exception handlers, which no `switch` leads to.
    pub starts: FxHashSet<u64>,
    /// The functions that catch exceptions or clean up after them.
    pub handling: Vec<Range<u64>>,
    /// The addresses of the arrays that `indexes_words` finds.
    pub(super) word_tables: BTreeSet<u64>,
    function_ends: FxHashSet<u64>,
    /// Whether a return can be reached from each block.
    returns: Vec<bool>,
}

impl<'a> Code<'a> {
    pub fn read(data: &'a [u8], trained: &'a Trained) -> Result<Self, Problem> {
        let Facts { image, linkage, frames, graph, function_starts: functions, liveness, .. } =
            Facts::of(data, trained.blocks.keys().copied(), false)?;
        let live = (0..graph.blocks.len()).flat_map(|id| {
            liveness.through(&graph, id).into_iter().take(graph.blocks[id].instructions.len())
        });
        let mut ran = vec![false; graph.instructions.len()];
        for (&start, block) in &trained.blocks {
            let index = |address| graph.instructions.partition_point(|other| other.ip() < address);
            ran[index(start)..index(start.saturating_add(block.bytes.into()))].fill(true);
        }
        let (mut called, mut jumped_to) = (FxHashSet::default(), FxHashSet::default());
        for block in &graph.blocks {
            match block.exit {
                Exit::Call(Some(target)) => _ = called.insert(target),
                Exit::Jump(Some(target)) => _ = jumped_to.insert(target),
                _ => {}
            }
        }
        // What is only jumped to is analysed as a part of the function that jumps.
        let is_entered = |&id: &BlockId| {
            let block = &graph.blocks[id];
            let stands_alone = block.is_pointed_to || !jumped_to.contains(&id);
            ran[block.instructions.start]
                && (called.contains(&id) || (functions.contains(&graph.address_of(id)) && stands_alone))
        };
        let catching = frames.frames.iter().filter(|frame| frame.landing_pads().next().is_some());
        let mut code = Self {
            live: live.collect(),
            entered: (0..graph.blocks.len()).filter(is_entered).map(|id| graph.address_of(id)).collect(),
            targets: &called | &jumped_to,
            starts: frames.frames.iter().flat_map(|frame| frame.landing_pads()).chain(functions).collect(),
            handling: catching.map(|frame| frame.range()).collect(),
            word_tables: graph
                .instructions
                .iter()
                .filter(|it| indexes_words(it))
                .map(Instruction::memory_displacement64)
                .collect(),
            function_ends: frames.frames.iter().map(|frame| frame.range().end).collect(),
            returns: vec![false; graph.blocks.len()],
            ran,
            image,
            linkage,
            graph,
            liveness,
            trained,
        };
        code.find_returns();
        Ok(code)
    }

    fn find_returns(&mut self) {
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for (id, block) in self.graph.blocks.iter().enumerate().rev() {
                let returns = self.returns[id]
                    || match block.exit {
                        Exit::Plain | Exit::Jump(_) => {
                            block.local_successors().any(|next| self.returns[next])
                        }
                        Exit::Call(_) | Exit::IndirectCall => {
                            self.comes_back(block) && block.next.is_some_and(|next| self.returns[next])
                        }
                        Exit::IndirectJump | Exit::Return | Exit::ReturnAsJump => self.comes_back(block),
                    };
                changed |= std::mem::replace(&mut self.returns[id], returns) != returns;
            }
        }
    }

    /// Whether the function that the block calls, or jumps to through a pointer, can return.
    pub fn comes_back(&self, block: &Block) -> bool {
        let last = self.graph.last_of(block);
        let ends = |symbol: &Symbol| {
            ENDINGS.split_whitespace().any(|name| name.as_bytes() == symbol.name)
                || (symbol.name.starts_with(b"_ZSt")
                    && memchr::memmem::find(symbol.name, b"__throw_").is_some())
        };
        match block.exit {
            Exit::Call(_) | Exit::IndirectCall if self.function_ends.contains(&last.next_ip()) => false,
            Exit::Call(callee) => callee.is_none_or(|callee| self.returns[callee]),
            _ => !slot_of(last).and_then(|slot| self.import(slot)).is_some_and(|(_, symbol)| ends(symbol)),
        }
    }

    /// How often training ran the instruction at an address.
    pub fn runs_of(&self, address: u64) -> u64 {
        const MOST_OVERLAPPING: usize = 16;
        let blocks = self.trained.blocks.range(..=address).rev().take(MOST_OVERLAPPING);
        blocks
            .filter(|(start, block)| address - **start < block.bytes.into())
            .map(|(_, block)| block.runs)
            .sum()
    }

    /// The dynamic symbol that a GOT slot is for, with its index.
    fn import(&self, slot: u64) -> Option<(u32, &Symbol<'a>)> {
        let index = *self.linkage.imports.get(&slot)?;
        Some((index, self.linkage.symbols.get(index as usize)?))
    }

    /// The registers that a direct call may change. Compilers keep values in the others.
    fn written_from(&self, entry: BlockId) -> Registers {
        let (mut written, mut pending, mut seen) = (Registers::NONE, vec![entry], FxHashSet::default());
        while let Some(id) = pending.pop() {
            let block = &self.graph.blocks[id];
            if !seen.insert(id) || !self.returns[id] {
                continue;
            }
            let switches =
                block.exit == Exit::IndirectJump && !self.graph.last_of(block).is_ip_rel_memory_operand();
            match block.exit {
                Exit::Plain | Exit::Jump(_) | Exit::Call(Some(_)) | Exit::Return => {
                    pending.extend(block.successors())
                }
                _ if switches => pending.extend(&self.graph.functions[block.function].jump_targets),
                _ => return Registers::ALL,
            }
            written = self.graph.effects[block.instructions.clone()]
                .iter()
                .fold(written, |all, it| all | it.writes);
        }
        written
    }
}

fn slot_of(jump: &Instruction) -> Option<u64> {
    jump.is_ip_rel_memory_operand().then(|| jump.ip_rel_memory_address())
}

pub struct Program<'a> {
    /// `None` for a module that is left as it is.
    pub(super) codes: Vec<Option<Code<'a>>>,
    pub(super) hindsight: Hindsight<'a>,
    /// The modules that define each dynamic symbol.
    exports: FxHashMap<&'a [u8], Vec<(usize, Symbol<'a>)>>,
    procedures: RefCell<FxHashMap<Site, Rc<Procedure>>>,
    written: RefCell<FxHashMap<Site, Registers>>,
}

impl<'a> Program<'a> {
    pub fn new(codes: Vec<Option<Code<'a>>>) -> Self {
        let mut exports: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (module, code) in codes.iter().enumerate() {
            let symbols =
                code.iter().flat_map(|code| &code.linkage.symbols).filter(|symbol| symbol.is_defined);
            symbols.for_each(|symbol| exports.entry(symbol.name).or_default().push((module, *symbol)));
        }
        Self {
            codes,
            hindsight: Hindsight::default(),
            exports,
            procedures: RefCell::default(),
            written: RefCell::default(),
        }
    }

    pub fn modules(&self) -> impl Iterator<Item = (usize, &Code<'a>)> {
        self.codes.iter().enumerate().filter_map(|(module, code)| Some((module, code.as_ref()?)))
    }

    pub fn code(&self, module: usize) -> &Code<'a> {
        self.codes[module].as_ref().expect("sites lie only in analysed modules")
    }

    pub fn procedure(&self, entry: Site) -> Rc<Procedure> {
        let known = self.procedures.borrow().get(&entry).cloned();
        known.unwrap_or_else(|| {
            let procedure = Rc::new(Procedure::build(self, entry));
            self.procedures.borrow_mut().insert(entry, procedure.clone());
            procedure
        })
    }

    /// The entries of the function around a site, with those that training entered first.
    pub fn entries_around(&self, site: Site) -> Vec<Site> {
        let code = self.code(site.module);
        let blocks =
            code.graph.function_at(site.address).map_or(&[][..], |it| &code.graph.functions[it].blocks);
        let starts = blocks.iter().map(|&block| code.graph.address_of(block));
        let is_entered = |address: &u64| code.entered.binary_search(address).is_ok();
        let (entered, others): (Vec<_>, Vec<_>) = starts.partition(is_entered);
        let entries = entered.into_iter().chain(others.into_iter().filter(|it| code.starts.contains(it)));
        entries.map(|address| Site { address, ..site }).collect()
    }

    /// Where the call or indirect jump that ends a block leads.
    pub fn callee(&self, module: usize, block: &Block) -> Callee {
        let code = self.code(module);
        let through = |jump: &Instruction| self.through_slot(module, slot_of(jump)?);
        let Exit::Call(Some(target)) = block.exit else {
            return through(code.graph.last_of(block)).unwrap_or(Callee::Pointer);
        };
        let body = &code.graph.instructions[code.graph.blocks[target].instructions.clone()];
        let first = body.iter().find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64);
        let stub = first.filter(|first| first.is_jmp_near_indirect()).and_then(through);
        stub.unwrap_or(Callee::Local(Site { module, address: code.graph.address_of(target) }))
    }

    pub fn through_slot(&self, module: usize, slot: u64) -> Option<Callee> {
        let code = self.code(module);
        let Some((symbol, &Symbol { name, .. })) = code.import(slot) else {
            // In a static program, the resolver of `memcpy` bears its name.
            let resolver = code.linkage.resolved_slots.get(&slot)?;
            let names = code.image.static_symbols().filter(|it| it.is_resolver && it.address == *resolver);
            return names.min_by_key(|it| it.name.len()).map(|it| Callee::from_name(it.name));
        };
        let definition = match self.exports.get(name).map(Vec::as_slice) {
            Some([only] | [only @ (0, _), ..]) => Some(only),
            _ => None,
        };
        let target = definition.filter(|(module, it)| {
            !it.is_resolver && self.code(*module).graph.index_of(it.address).is_some()
        });
        Some(target.map_or_else(
            || Callee::from_name(name),
            |&(module, it)| Callee::Imported { target: Site { module, address: it.address }, symbol },
        ))
    }

    /// The registers that may hold something else after a call.
    pub fn clobbered_by(&self, callee: &Callee) -> Registers {
        let written = match *callee {
            Callee::Local(site) => *self.written.borrow_mut().entry(site).or_insert_with(|| {
                let code = self.code(site.module);
                let entry = code.graph.index_of(site.address).map(|index| code.graph.block_containing(index));
                entry.map_or(Registers::ALL, |entry| code.written_from(entry))
            }),
            _ => Registers::ALL,
        };
        written - Registers::CALLEE_SAVED
    }
}

//! Decides which stores draw fresh masks.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use tacit_abi::{RED_ZONE, tls};

use super::Form;
use super::copies::CopyRoutines;
use super::forms::memory_operand;
use super::frames::FrameUse;
use super::preludes::{self, Prelude};
use super::suspicion::suspects;
use crate::code::{Block, Function, Gpr, Graph, Registers};
use crate::elf::{Image, Linkage, Symbol};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Freshness {
    /// No mask, or the one that is there once another thread or process can reach the memory.
    #[default]
    Public,
    /// Fresh until another thread or process can reach the memory, and then public. Such a store may be an
    /// atomic one, whose mask must not change under a reader.
    WhileAlone,
    /// In a routine such as `memcpy`: fresh if its source has masks, and otherwise public.
    AsSource,
    Always,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    pub freshness: Freshness,
    /// No other thread can be using what it writes, as in a stack frame whose address is never taken.
    pub is_private: bool,
    /// Its function sets the direction flag.
    pub may_run_backwards: bool,
    /// It is the first instruction of a routine whose stores are `AsSource`.
    pub starts_copy: bool,
    /// Its function handles no secret, so what it overwrites seldom has a mask.
    pub expects_no_mask: bool,
    /// For a public push of a register: how many slots to clear for it and for the pushes that follow.
    pub slots_to_clear: Option<u8>,
    pub prelude: Option<Prelude>,
}

#[derive(Clone, Copy)]
pub struct Knowledge<'a> {
    pub trained: &'a tacit_profile::Module,
    /// Whether training saw a secret in any module.
    pub saw_secrets: bool,
    pub may_start_threads: bool,
    /// See `copies`.
    pub copies_follow_source: bool,
}

pub struct Policy {
    /// One for each instruction.
    pub sites: Vec<Site>,
    /// How many times training ran each instruction.
    pub runs: Vec<u64>,
    /// Stores that draw fresh masks although training saw no secret there.
    pub presumed: usize,
}

fn writes_memory(instruction: &Instruction) -> bool {
    match Form::of(instruction) {
        Form::Store | Form::Update => true,
        Form::Stack => instruction.mnemonic() == Mnemonic::Push || memory_operand(instruction).is_some(),
        Form::String | Form::Selective => {
            matches!(instruction.op0_kind(), OpKind::MemoryESRDI | OpKind::Memory)
        }
        _ => false,
    }
}

/// A caller's value, which may be a secret in any run.
fn saves_register(instruction: &Instruction, frame: &FrameUse, position: usize) -> bool {
    const PROLOGUE: usize = 12;
    let is_callee_saved = |register: Register| {
        register.is_gpr64() && (Registers::CALLEE_SAVED - Gpr::RSP).intersects(Gpr::of(register))
    };
    match instruction.mnemonic() {
        Mnemonic::Push => is_callee_saved(instruction.op0_register()),
        Mnemonic::Mov => {
            position < PROLOGUE && frame.contains(instruction) && is_callee_saved(instruction.op1_register())
        }
        _ => false,
    }
}

impl Policy {
    pub fn decide(
        image: &Image,
        graph: &Graph,
        linkage: &Linkage,
        knowledge: Knowledge,
        mask_all: bool,
        is_program: bool,
    ) -> Self {
        let trained = knowledge.trained;
        let mut runs = vec![0u64; graph.instructions.len()];
        for (&start, block) in &trained.blocks {
            let ran = std::iter::successors(graph.index_of(start), |&index| {
                graph.index_of(graph.instructions[index].next_ip())
            });
            for index in ran.take_while(|&index| graph.instructions[index].ip() - start < block.bytes.into())
            {
                runs[index] = runs[index].saturating_add(block.runs.max(1));
            }
        }
        let suspects = suspects(image, graph, linkage, knowledge, &runs);
        let mut policy = Self { sites: vec![Site::default(); runs.len()], runs, presumed: 0 };
        let frames = FrameUse::of_all(graph);
        for ((function, is_suspect), frame) in graph.functions.iter().zip(suspects).zip(&frames) {
            let may_run_backwards = graph
                .instructions_of(function)
                .any(|instruction| matches!(instruction.mnemonic(), Mnemonic::Std | Mnemonic::Popfq));
            let may_see_secrets = is_suspect || mask_all;
            for (position, index) in graph.indices_of(function).enumerate() {
                let (instruction, site) = (&graph.instructions[index], &mut policy.sites[index]);
                site.may_run_backwards = may_run_backwards;
                site.expects_no_mask = !may_see_secrets;
                site.is_private = frame.is_private(instruction);
                if !may_see_secrets || !writes_memory(instruction) {
                    continue;
                }
                let is_atomic = trained.atomic_stores.contains(&instruction.ip());
                if trained.secret_stores.contains_key(&instruction.ip()) {
                    site.freshness =
                        if is_atomic && !site.is_private { Freshness::WhileAlone } else { Freshness::Always };
                } else if !is_atomic
                    && (mask_all || policy.runs[index] == 0 || saves_register(instruction, frame, position))
                {
                    site.freshness = if site.is_private { Freshness::Always } else { Freshness::WhileAlone };
                    policy.presumed += 1;
                }
            }
        }
        if linkage.is_from_glibc() || is_program {
            policy.leave_mutexes_plain(
                graph,
                &frames,
                linkage.symbols.iter().copied().chain(image.static_symbols()),
            );
        }
        for (address, prelude) in preludes::find(image, linkage, is_program) {
            graph.index_of(address).into_iter().for_each(|index| policy.sites[index].prelude = Some(prelude));
        }
        if knowledge.copies_follow_source && !mask_all {
            policy.follow_sources(
                graph,
                &CopyRoutines::find(
                    image,
                    graph,
                    linkage.symbols.iter().copied().chain(image.static_symbols()),
                ),
            );
        }
        graph.blocks.iter().for_each(|block| policy.group_pushes(graph, block));
        policy
    }

    /// How many stores may change a mask while another thread is reading it.
    pub fn racing_stores(&self) -> usize {
        let changes_mask = |site: &&Site| matches!(site.freshness, Freshness::Always | Freshness::AsSource);
        self.sites.iter().filter(changes_mask).filter(|site| !site.is_private).count()
    }

    /// The kernel reads and changes robust and priority-inheriting mutexes unasked, and knows no masks. So
    /// `pthread_mutex_init` removes them, and the functions that link robust mutexes into a list add none.
    fn leave_mutexes_plain<'a>(
        &mut self,
        graph: &Graph,
        frames: &[FrameUse],
        symbols: impl Iterator<Item = Symbol<'a>>,
    ) {
        let names_pending_mutex = |instruction: &Instruction| {
            (instruction.segment_prefix(), instruction.memory_base()) == (Register::FS, Register::None)
                && instruction.memory_displacement64() == u64::from(tls::ROBUST_PENDING)
        };
        let initialisers: Vec<_> = symbols
            .filter(|symbol| symbol.is_defined && symbol.name == b"pthread_mutex_init")
            .filter_map(|symbol| graph.function_at(symbol.address))
            .collect();
        let links_mutexes = |function: &Function| graph.instructions_of(function).any(names_pending_mutex);
        for (id, function) in graph.functions.iter().enumerate() {
            if initialisers.contains(&id) || links_mutexes(function) {
                for index in graph
                    .indices_of(function)
                    .filter(|&index| !frames[id].contains(&graph.instructions[index]))
                {
                    self.sites[index].freshness = Freshness::Public;
                    self.sites[index].is_private = initialisers.contains(&id);
                }
            }
        }
    }

    /// Has the first of each run of public pushes clear the masks of them all.
    fn group_pushes(&mut self, graph: &Graph, block: &Block) {
        let mut first = None;
        for index in block.instructions.clone() {
            let (instruction, site) = (&graph.instructions[index], &mut self.sites[index]);
            if instruction.code() == Code::Push_r64
                && site.expects_no_mask
                && site.freshness == Freshness::Public
            {
                site.slots_to_clear = Some(0);
                let count = self.sites[*first.get_or_insert(index)].slots_to_clear.get_or_insert(0);
                *count += 1;
                // Beyond the red zone, a signal handler could mask a slot again.
                first = first.filter(|_| u32::from(*count) < RED_ZONE / 8);
            } else if Form::of(instruction) != Form::Unchanged
                || graph.effects[index].writes.intersects(Gpr::RSP)
            {
                first = None;
            }
        }
    }

    /// Applies to every variant if training saw any copy a secret, as another processor picks another.
    fn follow_sources(&mut self, graph: &Graph, copies: &CopyRoutines) {
        let indices = || copies.blocks.iter().flat_map(|&block| graph.blocks[block].instructions.clone());
        let is_checked = |entry: &usize| {
            graph.instructions[graph.blocks[*entry].instructions.start].flow_control() == FlowControl::Next
        };
        if indices().all(|index| self.sites[index].freshness == Freshness::Public)
            || !copies.entries.iter().all(is_checked)
        {
            return;
        }
        for index in indices().filter(|&index| writes_memory(&graph.instructions[index])) {
            let site = &mut self.sites[index];
            site.freshness = if site.is_private { Freshness::Always } else { Freshness::AsSource };
        }
        copies
            .entries
            .iter()
            .for_each(|&entry| self.sites[graph.blocks[entry].instructions.start].starts_copy = true);
    }
}

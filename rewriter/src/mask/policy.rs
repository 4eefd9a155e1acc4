//! Decides which stores draw fresh masks.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use tacit_abi::RED_ZONE;

use super::Form;
use super::copies::CopyRoutines;
use super::forms::memory_operand;
use super::suspicion::suspects;
use crate::code::{Block, Gpr, Graph, Registers};
use crate::elf::{Image, Linkage};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Freshness {
    #[default]
    Public,
    /// Fresh until another thread or process can reach the memory. Such a store may be an atomic
    /// one, which must not be split from its mask.
    WhileAlone,
    /// In a routine such as `memcpy`: fresh if its source has masks.
    AsSource,
    Always,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Site {
    pub freshness: Freshness,
    /// It writes to a stack frame whose address is never taken.
    pub is_private: bool,
    /// Its function sets the direction flag.
    pub may_run_backwards: bool,
    /// It is the first instruction of a routine whose stores are `AsSource`.
    pub starts_copy: bool,
    /// Its function handles no secret, so what it overwrites seldom has a mask.
    pub expects_no_mask: bool,
    /// For a public push of a register: how many slots to clear for it and for the pushes that follow.
    pub slots_to_clear: Option<u8>,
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

/// How a function uses its stack frame.
struct FrameUse {
    has_frame_pointer: bool,
    escapes: bool,
}

impl FrameUse {
    fn of<'a>(instructions: impl Iterator<Item = &'a Instruction> + Clone) -> Self {
        let sets_frame_pointer = |instruction: &Instruction| {
            instruction.mnemonic() == Mnemonic::Mov
                && (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP)
        };
        let has_frame_pointer = instructions.clone().take(6).any(sets_frame_pointer);
        let is_frame = |register: Register| {
            register == Register::RSP || (has_frame_pointer && register == Register::RBP)
        };
        let takes_address = |instruction: &Instruction| match instruction.mnemonic() {
            Mnemonic::Lea => is_frame(instruction.memory_base()) || is_frame(instruction.memory_index()),
            Mnemonic::Push => instruction.op0_register() == Register::RSP,
            _ => (1..instruction.op_count()).any(|operand| is_frame(instruction.op_register(operand))),
        };
        let escapes = instructions
            .into_iter()
            .any(|instruction| takes_address(instruction) && !is_frame(instruction.op0_register()));
        Self { has_frame_pointer, escapes }
    }

    fn contains(&self, store: &Instruction) -> bool {
        let base = store.memory_base();
        store.mnemonic() == Mnemonic::Push
            || (store.segment_prefix() == Register::None
                && (base == Register::RSP || (self.has_frame_pointer && base == Register::RBP)))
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
        for (function, is_suspect) in graph.functions.iter().zip(suspects) {
            let indices = function.blocks.iter().flat_map(|&block| graph.blocks[block].instructions.clone());
            let instructions = graph.instructions_of(function);
            let may_run_backwards = instructions
                .clone()
                .any(|instruction| matches!(instruction.mnemonic(), Mnemonic::Std | Mnemonic::Popfq));
            let frame = (is_suspect || mask_all).then(|| FrameUse::of(instructions));
            for (position, index) in indices.enumerate() {
                let (instruction, site) = (&graph.instructions[index], &mut policy.sites[index]);
                site.may_run_backwards = may_run_backwards;
                site.expects_no_mask = frame.is_none();
                let Some(frame) = frame.as_ref().filter(|_| writes_memory(instruction)) else { continue };
                site.is_private = frame.contains(instruction) && !frame.escapes;
                let is_atomic = trained.atomic_stores.contains(&instruction.ip());
                if trained.secret_stores.contains_key(&instruction.ip()) {
                    site.freshness = if is_atomic { Freshness::WhileAlone } else { Freshness::Always };
                } else if !is_atomic
                    && (mask_all || policy.runs[index] == 0 || saves_register(instruction, frame, position))
                {
                    site.freshness =
                        if frame.contains(instruction) { Freshness::Always } else { Freshness::WhileAlone };
                    policy.presumed += 1;
                }
            }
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
            let is_push = graph.instructions[index].mnemonic() == Mnemonic::Push;
            self.sites[index].freshness = if is_push { Freshness::Always } else { Freshness::AsSource };
        }
        copies
            .entries
            .iter()
            .for_each(|&entry| self.sites[graph.blocks[entry].instructions.start].starts_copy = true);
    }
}

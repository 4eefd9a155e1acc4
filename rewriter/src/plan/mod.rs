//! Decides what each access of a masked module does, or in `dual_path`, which branches run both ways. A plan is data,
//! and is made without emitting any code.
//!
//! Every load decodes and every store maintains its mask, unless the code proves that it need not. So results never
//! depend on training, which decides only which stores draw a fresh mask, and what is worth making faster.

mod arithmetic;
mod arrays;
pub mod constant_time;
mod constants;
mod copies;
mod detours;
pub mod dual_path;
mod evex_forms;
mod forms;
mod homes;
pub mod non_transient;
mod preludes;
mod residency;
mod roles;
mod stores;
mod suspicion;
#[cfg(test)]
mod tests;
mod vector_forms;
mod wide_loops;

pub use detours::{Claims, Detours, NEAR_JUMP, SHORT_JUMP};
pub use evex_forms::{Lanes, compresses, is_evex, moves_opmask, only_arranges};
pub use forms::{Class, Form, chases_pointer, has_bit_offset, memory_operand, register_class, vector_class};
pub use homes::{Home, Homes, Household};
use iced_x86::{Instruction, Register};
pub use preludes::Prelude;
pub use residency::Residency;
use roles::Role;
use rustc_hash::FxHashMap;
use tacit_profile::Module as Trained;
pub use vector_forms::{is_vector_move, loads_through_memory, moved_half, vector_twin};
pub use wide_loops::{Leftover, Limit, Stream, Transfer, WIDTH, WideLoop};

use crate::facts::{BlockId, Doors, Facts, Graph, loops};

/// When a store draws a fresh mask.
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
    /// A copy through a vector register: fresh if what `Action::load_distance` names has masks.
    AsLoad,
    Always,
}

/// What one instruction does about masks. The default is right anywhere: a load decodes, and a store is public.
#[derive(Clone, Copy, Debug, Default)]
pub struct Action {
    /// Its operand never has a mask, so it runs as it is.
    pub is_plain: bool,
    pub freshness: Freshness,
    /// No other thread can be using what it writes, as in a stack frame whose address is never taken.
    pub is_private: bool,
    /// It cannot be an atomic store, so even with company a public value goes in without a mask. Under the old one,
    /// the block would show whether it equals the secret that was there.
    pub drops_mask: bool,
    /// Its function sets the direction flag.
    pub may_run_backwards: bool,
    /// Its operand may lie at an address that is no multiple of four.
    pub may_straddle: bool,
    /// For a store of one or two bytes: bit `n` is set if, at an address of `n` modulo four, its block goes on to
    /// write the rest of the aligned words that it touches, or has just done so. No other thread can be using those.
    pub owned_words: u8,
    /// For a store that is `AsLoad`: how many instructions earlier the load is.
    pub load_distance: u8,
    /// It is the first instruction of a routine whose stores are `AsSource`, or a `rep movs` that is.
    pub starts_copy: bool,
    /// Its function handles no secret, so what it overwrites seldom has a mask.
    pub expects_no_mask: bool,
    /// It is a step of a pointer chase, in a loop that expects no mask. It tests the mask, and
    /// decodes only out of line.
    pub is_guarded: bool,
    /// For a public push of a register: how many slots to clear for it and for the pushes that follow.
    pub slots_to_clear: Option<u8>,
    pub prelude: Option<Prelude>,
    /// Where the slot that it uses is kept.
    pub home: Option<Home>,
}

/// What is known about a module beyond its own code.
#[derive(Clone, Copy)]
pub struct Knowledge<'a> {
    /// What training saw of this module.
    pub trained: &'a Trained,
    /// Whether training saw a secret in any module.
    pub saw_secrets: bool,
    /// Whether the module is known to handle secrets, whatever training saw.
    pub is_for_secrets: bool,
    /// Whether `memcpy` may take a source without masks for public; see `copies`.
    pub copies_follow_source: bool,
    /// Whether the copy will run only on processors with AVX-512.
    pub has_avx512: bool,
}

/// The decisions for one module.
pub struct Plan {
    /// One for each instruction.
    pub actions: Vec<Action>,
    /// How many times training ran each instruction.
    pub runs: Vec<u64>,
    /// Stores that draw fresh masks although training saw no secret there.
    pub presumed: usize,
    /// Whether the module's stores were judged by where their values come from.
    pub handles_secrets: bool,
    /// Whether no other thread uses any stack frame of this module.
    pub keeps_frames_to_itself: bool,
    /// As in `Knowledge`. Without it, an instruction of AVX-512 stops the program.
    pub has_avx512: bool,
    pub generators: Residency,
    pub homes: Homes,
    pub wide_loops: FxHashMap<BlockId, WideLoop>,
}

impl Plan {
    /// With `mask_all`, the module handles secrets whatever is known of it.
    pub fn new(facts: &Facts, knowledge: Knowledge, mask_all: bool, is_program: bool) -> Self {
        let graph = &facts.graph;
        let runs = count_runs(graph, knowledge.trained);
        let loops = loops(graph, 0..graph.blocks.len());
        let (mut actions, doors) = (vec![Action::default(); graph.instructions.len()], Doors::of(graph));
        constants::mark_plain(&mut actions, facts, &doors);
        let role = Role::of(&facts.linkage, knowledge, mask_all);
        let handles_secrets = role != Role::Bystander;
        stores::describe(&mut actions, facts, role);
        if handles_secrets {
            stores::follow_provenance(&mut actions, facts, &loops, role);
        } else if knowledge.saw_secrets {
            stores::presume_near_secrets(&mut actions, facts, knowledge.trained, &runs);
        }
        stores::follow_training(&mut actions, graph, knowledge.trained);
        if knowledge.saw_secrets || mask_all {
            copies::follow_sources(&mut actions, facts, knowledge.copies_follow_source);
            copies::drop_masks_in_fills(&mut actions, facts);
        }
        if facts.linkage.is_from_glibc() || is_program {
            stores::leave_mutexes_plain(&mut actions, facts);
        }
        let has_avx512 = knowledge.has_avx512;
        let pairs = actions.iter_mut().zip(&graph.instructions);
        pairs
            .filter(|(_, it)| !has_avx512 && is_evex(it))
            .for_each(|(action, _)| *action = Action::default());
        stores::rule_out_straddling(&mut actions, graph);
        arrays::note_owned_words(&mut actions, graph);
        guard_pointer_chases(&mut actions, graph, &loops);
        let is_presumed = |(action, instruction): &(&Action, &Instruction)| {
            action.freshness != Freshness::Public
                && !knowledge.trained.secret_stores.contains_key(&instruction.ip())
        };
        let presumed = actions.iter().zip(&graph.instructions).filter(is_presumed).count();
        for (address, prelude) in preludes::find(&facts.image, &facts.linkage, is_program) {
            if let Some(index) = graph.index_of(address) {
                actions[index].prelude = Some(prelude);
            }
        }
        let homes = Homes::plan(facts, doors, &mut actions, &runs, &loops, has_avx512);
        stores::group_pushes(&mut actions, graph);
        Self {
            generators: Residency::plan(graph, &facts.liveness, &actions, &homes, &runs, has_avx512),
            homes,
            wide_loops: wide_loops::find(facts, &actions),
            actions,
            runs,
            presumed,
            handles_secrets,
            has_avx512,
            keeps_frames_to_itself: role == Role::Crypto,
        }
    }

    /// How many stores draw no mask once another thread can look.
    pub fn stores_while_alone(&self) -> usize {
        self.actions.iter().filter(|action| action.freshness == Freshness::WhileAlone).count()
    }

    /// How many fresh stores may have to change the masks of bytes around them, which another thread forbids.
    pub fn widening_stores(&self, graph: &Graph) -> usize {
        let widens = |(action, store): &(&Action, &Instruction)| {
            let may_be_narrow = store.memory_size().size() < 4
                || (action.may_straddle
                    && Form::of(store) != Form::Stack
                    && store.memory_base() != Register::RIP);
            !matches!(action.freshness, Freshness::Public | Freshness::WhileAlone)
                && (Form::of(store) == Form::Selective
                    || (may_be_narrow && !action.is_private && action.owned_words != 0b1111))
        };
        self.actions.iter().zip(&graph.instructions).filter(widens).count()
    }

    /// How many stores may change a mask while another thread is reading it.
    pub fn racing_stores(&self) -> usize {
        let changes_mask = |action: &&Action| {
            matches!(action.freshness, Freshness::Always | Freshness::AsSource | Freshness::AsLoad)
        };
        self.actions.iter().filter(changes_mask).filter(|action| !action.is_private).count()
    }
}

fn count_runs(graph: &Graph, trained: &Trained) -> Vec<u64> {
    let mut runs = vec![0u64; graph.instructions.len()];
    for (&start, block) in &trained.blocks {
        let following = |&index: &usize| graph.index_of(graph.instructions[index].next_ip());
        let ran = std::iter::successors(graph.index_of(start), following);
        for index in ran.take_while(|&index| graph.instructions[index].ip() - start < block.bytes.into()) {
            runs[index] = runs[index].saturating_add(block.runs.max(1));
        }
    }
    runs
}

/// A guard for any other load gains nothing, and makes the code longer.
fn guard_pointer_chases(actions: &mut [Action], graph: &Graph, loops: &[Vec<BlockId>]) {
    for index in loops.iter().flatten().flat_map(|&block| graph.blocks[block].instructions.clone()) {
        actions[index].is_guarded =
            actions[index].expects_no_mask && chases_pointer(&graph.instructions[index]);
    }
}

//! Lets `memcpy` and its kin serve both secret and public callers in a threaded program.
//!
//! A structure that such a routine fills may hold atomics, which must not be masked. So each call
//! first looks at its source, and draws fresh masks only if the source has any.

use iced_x86::{Code, Register};
use rustc_hash::FxHashSet;
use tacit_abi::tls;

use super::Masker;
use crate::assembler::{Memory, Target, emit};
use crate::code::{BlockId, Graph, addresses_taken};
use crate::elf::{Image, Symbol};

/// All take the source and the length as their second and third arguments.
const NAMES: [&str; 6] = ["memcpy", "memmove", "mempcpy", "__memcpy_chk", "__memmove_chk", "__mempcpy_chk"];

pub struct CopyRoutines {
    pub entries: FxHashSet<BlockId>,
    /// The blocks that can be reached only through `entries`.
    pub blocks: FxHashSet<BlockId>,
}

impl CopyRoutines {
    /// Finds the variants among which the C library's resolvers choose.
    pub fn find<'a>(image: &Image, graph: &Graph, symbols: impl Iterator<Item = Symbol<'a>>) -> Self {
        let block_at = |address: u64| graph.index_of(address).map(|index| graph.block_containing(index));
        let resolvers = symbols
            .filter(|symbol| symbol.is_resolver && NAMES.iter().any(|name| name.as_bytes() == symbol.name));
        let instructions = reachable(graph, resolvers.filter_map(|symbol| block_at(symbol.address)))
            .into_iter()
            .flat_map(|block| &graph.instructions[graph.blocks[block].instructions.clone()]);
        let entries: FxHashSet<_> =
            instructions.filter_map(|instruction| block_at(addresses_taken(instruction, image)?)).collect();

        let mut blocks = reachable(graph, entries.iter().copied());
        let mut side_doors: Vec<_> =
            blocks.iter().copied().filter(|&block| graph.blocks[block].is_open).collect();
        let outside = graph.blocks.iter().enumerate().filter(|(id, _)| !blocks.contains(id));
        side_doors.extend(outside.flat_map(|(_, block)| block.successors()));
        while let Some(block) = side_doors.pop() {
            if !entries.contains(&block) && blocks.remove(&block) {
                side_doors.extend(graph.blocks[block].successors());
            }
        }
        Self { entries, blocks }
    }
}

fn reachable(graph: &Graph, roots: impl Iterator<Item = BlockId>) -> FxHashSet<BlockId> {
    let (mut pending, mut seen): (Vec<_>, _) = (roots.collect(), FxHashSet::default());
    while let Some(block) = pending.pop() {
        if seen.insert(block) {
            pending.extend(graph.blocks[block].local_successors());
        }
    }
    seen
}

impl Masker<'_> {
    /// Sets `tls::COPIES_SECRET` from the masks of the words that hold the source.
    pub(super) fn inspect_source(&mut self) {
        self.isolated(|masker| {
            masker.with_flags_saved(|masker| {
                let (word, end) = (masker.gpr().full(), masker.gpr().full());
                if masker.keeps_secrecy() {
                    // Nothing may be parked inside the loop.
                    masker.briefly(Self::gpr);
                }
                let (asm, verdict) = (&mut masker.asm, Memory::thread(tls::COPIES_SECRET).data());
                let (public, done) = (asm.new_label(), asm.new_label());
                // An empty copy may be given any pointer.
                emit!(asm, Code::Test_rm64_r64, Register::RDX, Register::RDX);
                asm.branch(Code::Je_rel32_64, Target::Label(public));
                emit!(
                    asm,
                    Code::Lea_r64_m,
                    end,
                    Memory::at(Register::RSI, 0).indexed(Register::RDX, 1).data()
                );
                emit!(asm, Code::Lea_r64_m, word, Memory::at(Register::RSI, -8).data());
                emit!(asm, Code::And_rm64_imm8, word, -8);
                let again = asm.label_here();
                emit!(asm, Code::Add_rm64_imm8, word, 8);
                emit!(asm, Code::Cmp_r64_rm64, word, end);
                asm.branch(Code::Jae_rel32_64, Target::Label(public));
                if masker.keeps_secrecy() {
                    masker.applied_mask(Memory::at(word, 0), 8);
                } else {
                    emit!(masker.asm, Code::Cmp_rm64_imm8, Memory::at(word, 0).mask(), 0);
                }
                let asm = &mut masker.asm;
                asm.branch(Code::Je_rel32_64, Target::Label(again));
                emit!(asm, Code::Mov_rm64_imm32, verdict, -1);
                asm.jump(Target::Label(done));
                asm.bind(public);
                emit!(asm, Code::Mov_rm64_imm32, verdict, 0);
                asm.bind(done);
            });
        });
    }
}

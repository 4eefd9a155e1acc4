//! Turns the tracer's events into a trace's: steps between original instructions, and outcomes.

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory};
use rustc_hash::{FxHashMap, FxHashSet};
use tacit_pintools::{BLOCK_BYTES, Block, Captured, Event, Origin, Run, Syscall, Write, WriteObserver};

use super::history::History;
use super::loads::{Digests, Load};
use super::pairing::{Pairing, is_bookkeeping, is_sliver};
use super::sites::{Layout, Sites};
use crate::file::{self, BlockWrite, Index, SiteId, Step, Writer};

const RSP: Captured = Captured::General(4);
const RANDOM_DEVICES: [u64; 2] = [libc::makedev(1, 8), libc::makedev(1, 9)];

#[derive(Clone, Default)]
struct KnownBlock {
    /// The sites of its first and last instructions. The runtime's blocks have none, as their
    /// path depends on the masks.
    ends: Option<(SiteId, SiteId)>,
    instructions: u32,
    stack_word: usize,
    loads: Vec<Load>,
}

/// What a copy of a process inherits. Its memory lies in other frames, so not the history.
#[derive(Clone, Default)]
struct Code {
    layout: Layout,
    blocks: Vec<KnownBlock>,
    stores: FxHashMap<u64, SiteId>,
    /// The sites of all those.
    storing_sites: FxHashSet<SiteId>,
    is_hardened: bool,
    /// The instructions whose writes are left out. The return address of a call into the runtime shares a block
    /// with flags that masks have set.
    bookkeeping: FxHashSet<u64>,
}

#[derive(Default)]
struct Process {
    code: Code,
    history: History,
    threads: usize,
}

struct Thread {
    number: usize,
    last_site: Option<SiteId>,
    is_in_runtime: bool,
    pairing: Pairing,
    loads: Digests,
    children: u32,
}

pub struct Recorder {
    writer: Writer,
    index: Index,
    sites: Sites,
    processes: FxHashMap<u32, Process>,
    forks: FxHashMap<u64, Code>,
    threads: FxHashMap<u32, Thread>,
    /// By thread number.
    thread_ids: Vec<u32>,
    /// By thread id: its parent's number, and which of that one's children it is.
    parents: FxHashMap<u32, (usize, u32)>,
}

impl Recorder {
    pub fn new(writer: Writer) -> Self {
        Self {
            writer,
            index: Index::default(),
            sites: Sites::default(),
            processes: FxHashMap::default(),
            forks: FxHashMap::default(),
            threads: FxHashMap::default(),
            thread_ids: Vec::new(),
            parents: FxHashMap::default(),
        }
    }

    pub fn finish(mut self) -> (Writer, Index) {
        self.threads.into_values().for_each(|thread| thread.loads.add_to(&mut self.sites.sites));
        // Threads report their start in any order, but their parents start them in the same one.
        let mut threads: Vec<file::Thread> = Vec::new();
        let mut parents = self.parents;
        for id in self.thread_ids {
            let name = match parents.remove(&id).and_then(|(parent, nth)| Some((threads.get(parent)?, nth))) {
                Some((parent, nth)) => format!("{}.{nth}", parent.name),
                None => (threads.len() + 1).to_string(),
            };
            threads.push(file::Thread { name, chunks: 0 });
        }
        (self.writer, Index { modules: self.sites.modules, sites: self.sites.sites, threads, ..self.index })
    }

    fn start_thread(&mut self, origin: Origin) {
        self.processes.entry(origin.process).or_default().threads += 1;
        self.threads.entry(origin.thread).or_insert_with(|| {
            self.thread_ids.push(origin.thread);
            let number = self.writer.add_thread();
            Thread {
                number,
                last_site: None,
                is_in_runtime: false,
                pairing: Pairing::default(),
                loads: Digests::default(),
                children: 0,
            }
        });
    }

    fn end_thread(&mut self, origin: Origin) {
        if let Some(thread) = self.threads.remove(&origin.thread) {
            self.writer.end_thread(thread.number);
            thread.loads.add_to(&mut self.sites.sites);
        }
        let process = self.processes.entry(origin.process).or_default();
        process.threads = process.threads.saturating_sub(1);
        if process.threads == 0 {
            self.processes.remove(&origin.process);
        }
    }

    fn define(&mut self, origin: Origin, block: &Block) {
        let code = &mut self.processes.entry(origin.process).or_default().code;
        let decoder = Decoder::with_ip(64, &block.code, block.address, DecoderOptions::NONE);
        let (mut instructions, mut last) = (0, 0);
        let (mut loads, mut factory) = (Vec::new(), InstructionInfoFactory::new());
        for instruction in decoder {
            loads.extend(Load::all_of(&instruction, block, &mut factory, || {
                self.sites.at(&code.layout, instruction.ip())
            }));
            (instructions, last) = (instructions + 1, instruction.ip());
            if code.is_hardened && is_bookkeeping(&instruction, block) {
                code.bookkeeping.insert(last);
            }
        }
        let [first, last] = [block.address, last].map(|address| self.sites.at(&code.layout, address));
        code.blocks.resize(code.blocks.len().max(block.id as usize + 1), KnownBlock::default());
        code.blocks[block.id as usize] = KnownBlock {
            ends: (!self.sites.sites[first as usize].in_runtime).then_some((first, last)),
            instructions,
            stack_word: block.word_of(RSP, 0).unwrap_or_default().into(),
            loads,
        };
        if self.index.layout[0] == 0 {
            self.index.layout[0] = block.address;
        }
    }

    fn after_syscall(&mut self, origin: Origin, call: &Syscall, result: u64) {
        let (Some(process), Some(thread)) =
            (self.processes.get_mut(&origin.process), self.threads.get_mut(&origin.thread))
        else {
            return;
        };
        let [address, length, flags, ..] = call.arguments;
        match call.number {
            libc::SYS_munmap => process.history.forget(address..address.saturating_add(length)),
            libc::SYS_mmap => process.history.forget(result..result.saturating_add(length)),
            libc::SYS_clone | libc::SYS_clone3 | libc::SYS_fork | libc::SYS_vfork if result > 0 => {
                thread.children += 1;
                self.parents.insert(result as u32, (thread.number, thread.children));
            }
            _ if thread.is_in_runtime => {}
            // The other call is malloc's, which the tracer answers.
            libc::SYS_getrandom => {
                self.index.drew_random_numbers |= (length, flags) != (8, libc::GRND_NONBLOCK.into());
            }
            _ => {
                self.index.drew_random_numbers |= call
                    .file
                    .is_some_and(|file| file.id.inode == 0 && RANDOM_DEVICES.contains(&file.id.device));
            }
        }
    }
}

impl WriteObserver for Recorder {
    fn event(&mut self, origin: Origin, event: Event<'_>) {
        match event {
            Event::Program { path } => {
                let module = self.sites.module(path);
                let is_hardened = self.sites.modules[module].source_sha256.is_some();
                let code = Code { is_hardened, ..Code::default() };
                self.processes.insert(origin.process, Process { code, ..Process::default() });
                self.start_thread(origin);
            }
            Event::Forking { fork } => {
                self.forks.insert(fork, self.processes.entry(origin.process).or_default().code.clone());
            }
            Event::Forked { fork } => {
                let code = self.forks.remove(&fork).unwrap_or_default();
                self.processes.insert(origin.process, Process { code, ..Process::default() });
                self.start_thread(origin);
            }
            Event::ThreadStart { .. } => self.start_thread(origin),
            Event::ThreadExit => self.end_thread(origin),
            Event::Mapping { address, offset, path } => {
                let code = &mut self.processes.entry(origin.process).or_default().code;
                self.sites.place(&mut code.layout, path, address, offset);
                code.stores.clear();
            }
            Event::Block(block) => self.define(origin, block),
            Event::SyscallExit { call, result } if result >= 0 => {
                self.after_syscall(origin, call, result as u64)
            }
            _ => {}
        }
    }

    fn run(&mut self, origin: Origin, run: Run<'_>) {
        let Some(Process { code, .. }) = self.processes.get(&origin.process) else { return };
        let block = code.blocks.get(run.block as usize);
        let (Some(block), Some(thread)) = (block, self.threads.get_mut(&origin.thread)) else { return };
        let stack_pointer = run.words.get(block.stack_word).copied().unwrap_or_default();
        if self.index.instructions == 0 {
            self.index.layout[1] = stack_pointer;
        }
        self.index.instructions += u64::from(block.instructions);
        thread.is_in_runtime = block.ends.is_none();
        let Some((to, last)) = block.ends else { return };
        thread.loads.add_run(&block.loads, run.words, &code.layout);
        // A branch within one template is no step of the original program. Nor is the way out of a store's template,
        // which is a jump only when the masks have led to its slow path.
        let leaves_store = |from| code.storing_sites.contains(&from) && self.sites.are_adjacent(from, to);
        match thread.last_site.replace(last) {
            Some(from) if from == to || code.is_hardened && leaves_store(from) => {}
            from => {
                let step = Step { from: from.unwrap_or(to), to, stack_pointer };
                self.writer.push(thread.number, file::Event::Step(step));
            }
        }
    }

    fn write(&mut self, origin: Origin, write: Write<'_>) {
        let (Some(Process { code, history, .. }), Some(thread)) =
            (self.processes.get_mut(&origin.process), self.threads.get_mut(&origin.thread))
        else {
            return;
        };
        if code.bookkeeping.contains(&write.instruction) {
            return;
        }
        let site = *code.stores.entry(write.instruction).or_insert_with(|| {
            let site = self.sites.at(&code.layout, write.instruction);
            code.storing_sites.insert(site);
            site
        });
        let masking = thread.pairing.observe(site, &write, code.is_hardened);
        for (nth, (&before, &after)) in write.before.iter().zip(write.after).enumerate() {
            let block = write.address / BLOCK_BYTES as u64 + nth as u64;
            let [before, after] = [before, after].map(u128::from_le_bytes);
            let (outcome, miss) = history.write(block, before, after, code.is_hardened);
            let (is_mask, is_masked) = (masking.is_mask, masking.is_drawn);
            let is_sliver = masking.has_prepared_ends && is_sliver(&write, nth);
            let event = BlockWrite { site, block, outcome, miss, is_mask, is_masked, is_sliver };
            self.writer.push(thread.number, file::Event::Write(event));
            self.index.writes += 1;
        }
    }
}

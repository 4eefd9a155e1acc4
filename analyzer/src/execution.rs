//! Applies a thread's runs to its taint and its call stack, each by the quickest means that serves.

use tacit_pintools::{Run, Runs};
use tacit_profile::Kind;

use crate::blocks::Blocks;
use crate::calls::{BlockIndex, Effects, Role};
use crate::modules::Layout;
use crate::process::Thread;
use crate::repeats::Replays;
use crate::sizes::searches_only_public_bytes;
use crate::taint::{
    Entry, Exit, Gates, Intrinsic, Machine, Observed, Outcome, Precision, ReplayId, Shadow, Summary, compile,
};

/// What the runs of all processes share.
pub struct Engine {
    pub blocks: Blocks,
    replays: Replays,
    intrinsic: Intrinsic,
    pub precision: Precision,
    /// Empty between runs; kept for its allocation.
    observed: Observed,
}

/// The blocks of one process, by their ids.
#[derive(Clone, Default)]
pub struct BlockTable {
    indices: Vec<Option<BlockIndex>>,
    entries: Vec<Entry>,
}

/// One thread, and the parts of its process that runs use.
pub struct Executor<'a> {
    pub thread: &'a mut Thread,
    pub memory: &'a mut Shadow,
    pub layout: &'a mut Layout,
    pub table: &'a mut BlockTable,
}

impl BlockTable {
    pub fn define(&mut self, id: u32, index: BlockIndex) {
        let id = id as usize;
        self.indices.resize(self.indices.len().max(id + 1), None);
        self.entries.resize(self.indices.len(), Entry::default());
        (self.indices[id], self.entries[id]) = (Some(index), Entry::default());
    }

    #[inline(always)]
    fn index(&self, id: u32) -> Option<BlockIndex> {
        *self.indices.get(id as usize)?
    }
}

impl Engine {
    pub fn new(intrinsic: Intrinsic, precision: Precision) -> Self {
        Self {
            blocks: Blocks::default(),
            replays: Replays::new(),
            intrinsic,
            precision,
            observed: Observed::default(),
        }
    }

    /// Returns the blocks with their counts and evidence complete.
    pub fn finish(mut self) -> Blocks {
        self.replays.settle(&mut self.blocks.all);
        self.blocks
    }

    /// How many there have been so far.
    pub fn timing_leaks(&self) -> u64 {
        self.blocks.all.iter().map(|block| block.evidence.timing_leaks()).sum::<u64>()
            + self.replays.timing_leaks()
    }

    pub fn run_all(&mut self, mut executor: Executor, runs: &mut Runs) {
        if let Some(native) = &mut self.replays.native {
            native.set_read_only(&executor.layout.read_only);
        }
        loop {
            if let Some(from) = executor.thread.left_by_pointer
                && let Some(to) = runs.next_block().and_then(|id| executor.table.index(id))
            {
                self.blocks.note_pointer_target(from, to);
                executor.thread.left_by_pointer = None;
            }
            let applied = self.run_native(&mut executor, runs);
            let Some(run) = runs.next() else { return };
            let Some(index) = executor.table.index(run.block) else { continue };
            match applied {
                Some(replay) => self.count(replay, index, &mut executor),
                None => self.run_one(index, run, &mut executor),
            }
            self.leave(index, run.words, &mut executor);
        }
    }

    /// Runs the instructions before the one at `end`, which faulted.
    pub fn run_until(&mut self, mut executor: Executor, run: Run, end: u64) {
        let Some(index) = executor.table.index(run.block) else { return };
        let block = &self.blocks.all[index];
        if !block.summary.sites.contains(&end) {
            self.run_one(index, run, &mut executor);
            self.leave(index, run.words, &mut executor);
        } else if let Ok(summary) = compile(&block.source, end, self.precision) {
            self.apply(index, run.words, Some(&summary), &mut executor);
        }
    }

    /// Goes as far as compiled code can. Returns the replay that it has applied to the next run, if any.
    #[inline(never)]
    fn run_native(&mut self, executor: &mut Executor, runs: &mut Runs) -> Option<ReplayId> {
        let native =
            self.replays.native.as_mut().filter(|_| executor.thread.calls.scope.hiding_depth == 0)?;
        let Executor { thread: Thread { registers, calls, .. }, memory, layout, table } = executor;
        loop {
            let (words, outcome) =
                native.run(runs.words(), &table.entries, (registers, memory), &calls.scope, calls.frame());
            runs.skip_words(words);
            let news = native.news();
            news.jumps().iter().for_each(|&block| calls.jump(block as BlockIndex));
            if news.used_secret {
                self.blocks.note_callers(calls);
            }
            if outcome == Outcome::Called {
                calls.call(news.slot, news.call_site, news.caller as BlockIndex);
            } else if outcome == Outcome::Returned {
                calls.ret(news.slot, news.result, Effects { registers, memory, layout });
            } else {
                return if let Outcome::Applied(replay) = outcome { Some(replay) } else { None };
            }
        }
    }

    #[inline(always)]
    fn count(&mut self, replay: ReplayId, index: BlockIndex, executor: &mut Executor) {
        let calls = &mut executor.thread.calls;
        let used = self.replays.count(replay, &mut self.blocks.all[index].evidence, calls);
        self.blocks.note_use(index, used, calls);
    }

    #[inline(never)]
    fn run_one(&mut self, index: BlockIndex, run: Run, executor: &mut Executor) {
        let (block, thread) = (&self.blocks.all[index], &mut *executor.thread);
        // The last run before a system call is always one of these.
        (thread.position, thread.last_block) = (block.source.address, Some(index));
        let role = block.role;
        if let Some(role) = role {
            let arguments = block.arguments(run.words);
            let length = role.length_taint(&thread.registers, block.summary.by_bits);
            if let Role::Searches(length) = role
                && searches_only_public_bytes(block, run.words, length, &thread.registers, executor.memory)
            {
                thread.calls.excuse();
            }
            self.blocks.pass_length(length, &thread.calls);
            // Inside the allocator nothing is secret, so its branches cannot show this.
            if !matches!(role, Role::TakesLength | Role::Searches(_)) {
                self.blocks.leak_at_call(&thread.calls, Kind::Address, length);
            }
            thread.calls.enter(role, arguments, &mut thread.registers);
        }
        let Some(replay) = self.apply(index, run.words, None, executor) else { return };
        self.count(replay, index, executor);
        if role.is_none() {
            let block = &mut self.blocks.all[index];
            self.replays.compile_if_due(index, block, run.words.len());
            executor.table.entries[run.block as usize] = block.repeats.entry;
        }
    }

    /// Applies a replay, which is left to count, or else the operations of the block or of a `part` of it.
    fn apply(
        &mut self,
        index: BlockIndex,
        words: &[u64],
        part: Option<&Summary>,
        executor: &mut Executor,
    ) -> Option<ReplayId> {
        let (block, thread) = (&mut self.blocks.all[index], &mut *executor.thread);
        let is_hiding = thread.calls.scope.hiding_depth > 0;
        let mut machine = Machine {
            registers: &mut thread.registers,
            memory: executor.memory,
            scope: &mut thread.calls.scope,
            read_only: &executor.layout.read_only,
            intrinsic: self.intrinsic,
            observed: &mut self.observed,
            counts: &mut block.counts,
            words,
            gates: Gates::default(),
        };
        if part.is_some() || is_hiding {
            machine.run(part.unwrap_or(&block.summary));
        } else if let replay @ Some(_) = self.replays.apply(&mut block.repeats, &mut machine) {
            return replay;
        } else if self.replays.wants_recording(&mut block.repeats, &block.summary) {
            self.replays.record(index, &mut block.repeats, &mut block.summary, &mut machine);
        } else {
            machine.run(&block.summary);
        }
        self.observed.leaks.retain(|_| !is_hiding);
        if self.blocks.runs_before_leak.is_none()
            && self.observed.leaks.iter().any(|it| it.kind != Kind::Collision)
        {
            self.blocks.runs_before_leak = Some(self.replays.runs_of(&self.blocks.all));
        }
        self.blocks.all[index].runs += 1;
        self.blocks.record(index, &mut self.observed, &mut thread.calls, words, &executor.layout.read_only);
        None
    }

    #[inline(always)]
    fn leave(&self, index: BlockIndex, words: &[u64], executor: &mut Executor) {
        let (block, Thread { registers, calls, left_by_pointer, .. }) =
            (&self.blocks.all[index], &mut *executor.thread);
        *left_by_pointer = block.summary.exits_by_pointer.then_some(index);
        match &block.summary.exit {
            Exit::Other => {}
            Exit::Jump => calls.jump(index),
            Exit::Call { slot } => calls.call(slot.resolve(words), block.last_site(), index),
            Exit::Return { slot, result } => {
                let result = words.get(usize::from(*result)).copied().unwrap_or(0);
                let effects = Effects { registers, memory: executor.memory, layout: executor.layout };
                calls.ret(slot.resolve(words), result, effects);
            }
        }
    }
}

//! Fetch and decode: follows the predictors through the instruction cache, and runs what it finds.

use iced_x86::{Mnemonic, OpKind, Register};

use super::window::Loaded;
use super::{Core, Defenses, InstructionId, Sequel, Steer};
use crate::config::Config;
use crate::machine::{Access, CodeId, Operation};
use crate::memory::{LINE, Level, Lookup, Purpose, Request, Side};
use crate::predict::Branch;
use crate::sets::Sets;
use crate::statistics::Stall;
use crate::tag::Tag;
use crate::uops::{BranchKind, Resource, Special};

const BLOCK_BYTES: u64 = 32;
const BLOCK_WAYS: u32 = 8;
const NO_BLOCK: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Running,
    /// Until a branch resolves or an instruction commits.
    Stopped,
    /// No instruction can be fetched here. That is a fault if nothing older redirects fetch.
    Faulted,
}

pub(super) struct FrontEnd {
    pub pc: u64,
    pub flow: Flow,
    /// What to blame when rename has nothing to take.
    pub stall: Option<Stall>,
    /// How many instructions fit between fetch and rename.
    pub capacity: usize,
    /// See [`Core::stamp_of_code`].
    code_stamp: u32,
    /// See [`Core::fetch_tag`].
    pub tag: Tag,
    resumes_at: u64,
    depth: u64,
    /// How many cycles of that depth instructions have behind them already.
    lead: u64,
    /// The next restart follows a drain during which fetch went on.
    stays_full: bool,
    /// The line last read, and the block last looked up with the width at which it is delivered.
    line: u64,
    block: u64,
    width: u32,
    /// Whether the decoders have limits beyond their width, and whether this block needs them.
    has_limits: bool,
    is_limited: bool,
    scanned: u64,
    decoded_blocks: Option<Sets<()>>,
}

impl FrontEnd {
    pub fn new(config: &Config) -> Self {
        let config = &config.front_end;
        // The penalty's other cycle is between rename and issue.
        let depth = config.misprediction_penalty - 1;
        let has_limits = config.simple_decoders || config.decode_bytes != 0;
        Self {
            has_limits,
            is_limited: has_limits,
            scanned: 0,
            pc: 0,
            flow: Flow::Stopped,
            stall: None,
            capacity: (config.fetch_width * (depth + 4)) as usize,
            code_stamp: 0,
            tag: Tag::default(),
            resumes_at: 0,
            depth: depth.into(),
            lead: 0,
            stays_full: false,
            line: NO_BLOCK,
            block: NO_BLOCK,
            width: config.fetch_width.min(config.decode_width),
            decoded_blocks: (config.decoded_blocks != 0)
                .then(|| Sets::new(config.decoded_blocks.next_multiple_of(BLOCK_WAYS), BLOCK_WAYS)),
        }
    }

    pub fn restart(&mut self, pc: u64, cycle: u64, stall: Option<Stall>) {
        (self.pc, self.flow, self.resumes_at, self.stall) = (pc, Flow::Running, cycle, stall);
        self.line = NO_BLOCK;
        self.lead = if std::mem::take(&mut self.stays_full) { self.depth - 1 } else { 0 };
    }

    fn take_stamp(&mut self, used: Tag) {
        self.code_stamp = self.code_stamp.max(used.stamp);
        self.tag.stamp = self.tag.stamp.max(used.stamp);
    }

    fn stop(&mut self, stall: Stall) {
        (self.flow, self.stall) = (Flow::Stopped, Some(stall));
    }
}

impl Core {
    /// The tag that fetch puts on its requests. It takes the stamp of each line and translation used.
    pub fn fetch_tag(&mut self) -> &mut Tag {
        &mut self.front_end.tag
    }

    /// The latest stamp of any line or translation that fetch has used.
    pub fn stamp_of_code(&self) -> u32 {
        self.front_end.code_stamp
    }

    /// For `Defense::drained`, when the next instruction in memory follows: only rename was held, so
    /// what follows has been fetched and decoded meanwhile.
    pub fn keep_front_end_full(&mut self) {
        self.front_end.stays_full = true;
    }

    #[inline(never)]
    pub(super) fn fetch(&mut self, defenses: &mut Defenses) {
        if self.front_end.resumes_at > self.cycle {
            return;
        }
        let queued = (self.instructions.tail - self.renamer.next) as usize;
        let room =
            (self.front_end.capacity - queued).min(self.instructions.capacity() - self.instructions.len());
        let mut fetched = 0;
        while self.front_end.flow == Flow::Running
            && fetched < room.min(self.front_end.width as usize)
            && self.fetch_one(fetched == 0, defenses)
        {
            fetched += 1;
        }
    }

    /// Returns whether another instruction may follow in this cycle.
    #[inline]
    fn fetch_one(&mut self, is_first: bool, defenses: &mut Defenses) -> bool {
        let (id, address) = (self.instructions.tail, self.front_end.pc);
        if !defenses.all(|it| it.may_fetch(self, id, address)) {
            self.front_end.stall = Some(Stall::Defense);
            return false;
        }
        let Ok(code) = self.machine.fetch(address) else {
            self.front_end.flow = Flow::Faulted;
            return false;
        };
        let fall_through = self.decoded(code).next_ip();
        if !self.read_code(code, address, fall_through) {
            self.front_end.stall = Some(Stall::InstructionCache);
            return false;
        }
        if self.front_end.is_limited && !self.can_decode(code, is_first) {
            return false;
        }
        let steer =
            if defenses.any_active() { self.ask_to_steer(id, code, defenses) } else { Steer::Predict };
        if steer == Steer::Retry {
            self.front_end.stall = Some(Stall::Defense);
            return false;
        }
        self.admit(code, address);
        let instruction = &self.instructions[id];
        let is_plain =
            instruction.shape.branch.is_none() && instruction.trap.is_none() && steer == Steer::Predict;
        self.front_end.pc = if is_plain { fall_through } else { self.choose_sequel(id, steer, fall_through) };
        if self.trace.is_some() {
            self.trace_fetch(id);
        }
        let is_taken = self.front_end.pc != fall_through;
        if is_taken && self.front_end.pc != address {
            let (delays, kind) = (&self.config.front_end, self.instructions[id].shape.branch);
            let uses_returns = kind.is_some_and(|it| it.is_call() || it == BranchKind::Return);
            let delay = delays.taken_branch_delay + if uses_returns { delays.call_delay } else { 0 };
            let resumes_at = self.cycle + 1 + u64::from(delay);
            self.front_end.resumes_at = self.front_end.resumes_at.max(resumes_at);
        }
        !is_taken
    }

    #[cold]
    fn ask_to_steer(&mut self, id: InstructionId, code: CodeId, defenses: &mut Defenses) -> Steer {
        let mut steer = Steer::Predict;
        defenses.all(|it| {
            steer = it.steer(self, id, code);
            steer == Steer::Predict
        });
        steer
    }

    /// Whether the instruction's bytes are at hand. If not, they have been sent for.
    #[inline]
    fn read_code(&mut self, cause: CodeId, start: u64, end: u64) -> bool {
        let (first, last) = (start / LINE, (end - 1) / LINE);
        let has_lines = self.front_end.line == last
            || (self.front_end.line == first || self.read_code_line(cause, first))
                && (first == last || self.read_code_line(cause, last));
        let (front_end, block) = (&mut self.front_end, start / BLOCK_BYTES);
        if has_lines
            && front_end.block != block
            && let Some(blocks) = &mut front_end.decoded_blocks
        {
            let widths = &self.config.front_end;
            (front_end.block, front_end.width, front_end.is_limited) = (block, widths.fetch_width, false);
            if blocks.touch(block).is_none() {
                blocks.insert(block, ());
                front_end.is_limited = front_end.has_limits;
                front_end.width = widths.fetch_width.min(widths.decode_width);
            }
        }
        has_lines
    }

    #[inline(never)]
    fn read_code_line(&mut self, cause: CodeId, line: u64) -> bool {
        let request = Request { line, purpose: Purpose::Fetch, tag: self.front_end.tag, cause };
        let Some((page, delay)) = self.memory.tlbs.translate(Side::Instruction, &request) else {
            return false;
        };
        self.front_end.take_stamp(page.tag);
        if delay > 0 || self.memory.caches.awaits(Level::L1I, line) {
            self.front_end.resumes_at = self.cycle + u64::from(delay);
            return false;
        }
        let request = Request { tag: self.front_end.tag, ..request };
        let Lookup::Hit(tag) = self.memory.caches.fetch(request, &mut self.observer) else { return false };
        self.front_end.line = line;
        self.front_end.take_stamp(tag);
        true
    }

    /// Runs an instruction, and puts it at the end of the window.
    #[inline]
    fn admit(&mut self, code: CodeId, address: u64) {
        let shape = &self.templates.prepare(code, &self.machine.code[code]).shape;
        let is_fused = shape.branch == Some(BranchKind::Conditional)
            && self.instructions.tail > self.renamer.next
            && self.instructions[self.instructions.tail - 1].shape.special == Special::Comparison;
        let (id, new) = self.instructions.push();
        (new.code, new.address, new.sequel) = (code, address, Sequel::Certain);
        new.shape = *shape;
        if is_fused {
            new.shape.needs[Resource::ReorderBuffer as usize] = 0;
            new.shape.needs[Resource::IssueQueue as usize] = 0;
        }
        (new.is_resolved, new.was_mispredicted, new.is_fused, new.leaves_region) =
            (false, false, is_fused, false);
        new.loaded = Loaded::default();
        new.substitute = None;
        new.renames_at = self.cycle + self.front_end.depth - self.front_end.lead;
        self.counts.fetched += 1;
        self.run(id);
    }

    /// Runs an instruction on the functional machine, whose state must be that from before it.
    #[inline(always)]
    pub(super) fn run(&mut self, id: InstructionId) {
        let instruction = &mut self.instructions[id];
        instruction.before = self.machine.journal.checkpoint();
        instruction.further_loads.clear();
        match self.machine.speculate(instruction.code) {
            Ok(next) => {
                let state = &self.machine.journal;
                (instruction.next, instruction.trap) = (next, None);
                (instruction.load, instruction.store) = (state.load, state.store);
                if !state.further_loads.is_empty() {
                    instruction.further_loads.extend(&state.further_loads);
                }
                if instruction.shape.special == Special::Division {
                    self.time_division(id);
                }
            }
            Err(trap) => {
                (instruction.next, instruction.trap) = (instruction.address, Some(trap));
                (instruction.load, instruction.store) = (Access::default(), Access::default());
                if instruction.shape.branch == Some(BranchKind::IndirectCall) {
                    self.push_despite_fault(id);
                }
            }
        }
    }

    /// Fetch goes on into the predicted callee, whose stack does not depend on the target that could not be loaded.
    #[cold]
    fn push_despite_fault(&mut self, id: InstructionId) {
        let own = self.machine.journal.substitute.replace(Vec::new());
        // If it is the push that faults, nothing changes.
        _ = self.machine.speculate(self.instructions[id].code);
        self.machine.journal.substitute = own;
    }

    /// The division has just run.
    #[cold]
    fn time_division(&mut self, id: InstructionId) {
        let (division, timing) = (self.decoded(self.instructions[id].code), &self.config.back_end);
        let bytes = division.op0_register().size().max(division.memory_size().size());
        let unused = u64::BITS - 8 * bytes as u32;
        let quotient = self.machine.register(Register::RAX) << unused;
        let magnitude = match division.mnemonic() {
            Mnemonic::Idiv => (quotient as i64 >> unused).unsigned_abs(),
            _ => quotient >> unused,
        };
        let bits = u64::BITS - magnitude.leading_zeros();
        self.instructions[id].division_delay = match bytes {
            8 => timing.wide_divide_delay + timing.wide_quotient_delay * bits / u64::BITS,
            _ => timing.quotient_delay * bits / u32::BITS,
        } as u16;
    }

    /// Whether the decoders can take an instruction in this cycle that is not in the cache of decoded blocks.
    #[inline(never)]
    fn can_decode(&mut self, code: CodeId, is_first: bool) -> bool {
        let (decoded, limits) = (&self.machine.code[code], &self.config.front_end);
        let needs = &self.templates.prepare(code, decoded).shape.needs;
        let is_complex = needs[Resource::ReorderBuffer as usize] > 1
            || needs[Resource::LoadQueue as usize] != 0 && needs[Resource::StoreQueue as usize] != 0;
        if limits.simple_decoders && is_complex && !is_first {
            return false;
        }
        let (instruction, front_end) = (&decoded.instruction, &mut self.front_end);
        if limits.decode_bytes != 0 {
            // Counted in bytes, as the time at which the scan for lengths has come this far.
            let (now, rate) = (self.cycle * u64::from(limits.decode_bytes), u64::from(limits.decode_bytes));
            let changes_length = instruction.op_kinds().any(|kind| kind == OpKind::Immediate16);
            let penalty = if changes_length { u64::from(limits.length_prefix_penalty) * rate } else { 0 };
            if front_end.scanned >= now + rate {
                return false;
            }
            front_end.scanned =
                front_end.scanned.max(now.saturating_sub(rate)) + instruction.len() as u64 + penalty;
        }
        true
    }

    /// Whether the region ends with the instruction that has just run.
    pub(super) fn has_left_region(&self, branch: Option<BranchKind>) -> bool {
        self.machine.stack_pointer() > self.region_stack
            && matches!(branch, Some(BranchKind::Return | BranchKind::IndirectJump))
    }

    /// Returns where fetch goes on. A fault does not stop it, as fetch cannot know of one yet.
    #[inline(never)]
    fn choose_sequel(&mut self, id: InstructionId, steer: Steer, fall_through: u64) -> u64 {
        let instruction = &mut self.instructions[id];
        let decoded = &self.machine.code[instruction.code];
        let Some(kind) = instruction.shape.branch else {
            let cannot_run_early = matches!(
                decoded.operation,
                Operation::System | Operation::Illegal | Operation::Privileged | Operation::Unsupported
            );
            if steer == Steer::Drain {
                instruction.sequel = Sequel::Drained;
                self.front_end.stop(Stall::Defense);
            } else if cannot_run_early {
                self.front_end.stop(Stall::Serializing);
            }
            return fall_through;
        };
        let target = decoded.instruction.near_branch64();
        let branch = Branch { id, kind, address: instruction.address, fall_through, target };
        let leaves_region = self.has_left_region(Some(kind));
        let instruction = &mut self.instructions[id];
        instruction.leaves_region = leaves_region;
        if steer != Steer::Predict || instruction.leaves_region {
            self.predictor.pass(branch);
        }
        instruction.sequel = match steer {
            Steer::Drain => Sequel::Drained,
            _ if instruction.leaves_region => Sequel::Drained,
            Steer::Go(next) => Sequel::Directed(next),
            Steer::Wait | Steer::Retry => Sequel::Awaited,
            Steer::Predict => {
                let prediction = self.predictor.predict(branch);
                self.counts.predictor_lookups += u64::from(kind != BranchKind::Repeat);
                if prediction.is_late {
                    self.counts.target_misses += 1;
                    self.front_end.resumes_at =
                        self.cycle + 1 + u64::from(self.config.front_end.target_miss_penalty);
                }
                if kind.is_certain() {
                    return target;
                }
                prediction.next.map_or(Sequel::Unknown, Sequel::Predicted)
            }
        };
        match instruction.sequel {
            Sequel::Predicted(next) => {
                self.guesses.push_back(id);
                return next;
            }
            Sequel::Directed(next) => return next,
            Sequel::Unknown => self.front_end.stop(Stall::Misprediction),
            Sequel::Drained if steer != Steer::Drain => self.front_end.stop(Stall::Serializing),
            _ => self.front_end.stop(Stall::Defense),
        }
        fall_through
    }
}

//! Loads: translation, the search of older stores, forwarding or bypass, and the wait for lines.

use super::{Core, Defenses, InFlight, InstructionId, LoadRule, State, StoreId, UopId};
use crate::config::Config;
use crate::machine::{Access, Trap};
use crate::memory::{LINE, Level, Lookup, Purpose, Request, Side, lines_of};
use crate::uops::{Class, Special};

/// Loads that must wait for stores are forgotten this often, in case they no longer need to.
const DEPENDENCE_CYCLES: u64 = 1 << 18;

/// What a parked micro-operation needs before it is worth retrying.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wait {
    /// A free MSHR or a translation.
    Memory,
    /// The addresses of all stores before this one.
    StoreAddresses(StoreId),
    StoreData(StoreId),
    StoreWritten(StoreId),
    /// The commit of all instructions before this one.
    Oldest(InstructionId),
}

pub(super) struct Loads {
    pub parked: Vec<(Wait, UopId)>,
    pub awaited_lines: Vec<(u64, UopId)>,
    /// Loads that passed a store to their own bytes, which the store will find out.
    pub bypasses: Vec<(StoreId, InstructionId)>,
    /// For loads by address: until which cycle they wait for all older stores' addresses.
    wary_until: Vec<u64>,
}

impl Loads {
    pub fn new(config: &Config) -> Self {
        let wary_until = vec![0; config.predictor.dependence_entries as usize];
        Self { parked: Vec::new(), awaited_lines: Vec::new(), bypasses: Vec::new(), wary_until }
    }

    fn wariness(&mut self, address: u64) -> &mut u64 {
        let index = (address ^ address >> 10) as usize & (self.wary_until.len() - 1);
        &mut self.wary_until[index]
    }

    pub fn learn_dependence(&mut self, address: u64, cycle: u64) {
        *self.wariness(address) = cycle + DEPENDENCE_CYCLES;
    }
}

/// The older stores that a load's bytes depend on.
#[derive(Default)]
struct Overlaps {
    /// The youngest whose address is known.
    known: Option<StoreId>,
    /// Of those after it, the oldest. The pipeline cannot know of it yet.
    unknown: Option<StoreId>,
}

impl InFlight {
    #[inline]
    fn loads(&self) -> impl Iterator<Item = Access> {
        self.load.if_any().into_iter().chain(self.further_loads.iter().copied())
    }
}

impl Core {
    /// What memory held before an instruction in flight, or before the next one to be fetched.
    pub fn memory_before(&mut self, id: InstructionId, range: Access) -> Result<Vec<u8>, Trap> {
        let is_fetched = id < self.instructions.tail;
        let moment =
            if is_fetched { self.instructions[id].before } else { self.machine.journal.checkpoint() };
        self.machine.state().memory_at(moment, range)
    }

    pub(super) fn park(&mut self, id: UopId, wait: Wait) -> bool {
        self.loads.parked.push((wait, id));
        false
    }

    #[inline(always)]
    pub(super) fn unpark(&mut self, is_over: impl Fn(Wait) -> bool) {
        if self.loads.parked.is_empty() {
            return;
        }
        self.loads.parked.retain(|&(wait, id)| {
            let is_over = is_over(wait);
            if is_over {
                self.scheduler.mark_ready(id);
            }
            !is_over
        });
    }

    /// The load's users see zeros. Its address is never translated, and cannot fault.
    #[cold]
    pub(super) fn give_dummy(&mut self, id: UopId) -> bool {
        self.finish_after(id, self.config.l1d.latency);
        self.rerun_with(self.uops[id].instruction, Vec::new());
        true
    }

    /// Returns false if the load was parked.
    #[inline(never)]
    pub(super) fn start_load(&mut self, id: UopId, defenses: &mut Defenses) -> bool {
        let instruction = self.uops[id].instruction;
        let InFlight { load, code, address, store_id, shape, .. } = self.instructions[instruction];
        if load.size == 0 {
            self.finish_after(id, 1);
            return true;
        }
        let request = Request {
            line: load.address / LINE,
            purpose: Purpose::Load,
            tag: self.uops[id].tag,
            cause: code,
        };
        let Some((page, delay)) = self.memory.tlbs.translate(Side::Data, &request) else {
            return self.park(id, Wait::Memory);
        };
        let request = Request { tag: request.tag.merge(page.tag), ..request };
        self.instructions[instruction].loaded.page = page;
        if shape.special == Special::Prefetch {
            if !page.uncacheable {
                self.memory.caches.prefetch(
                    Level::L1D,
                    Request { purpose: Purpose::Prefetch, ..request },
                    &mut self.observer,
                );
            }
            self.finish_after(id, 1);
            return true;
        }
        if page.uncacheable && instruction != self.instructions.head {
            return self.park(id, Wait::Oldest(instruction));
        }
        let mut rule = LoadRule::default();
        defenses.each(|it| it.restrict_load(self, id, &mut rule));
        let delay = delay + u32::from(shape.load_delay);
        if self.follows_unresolved_store(instruction)
            && (rule.waits_for_store_addresses
                || !self.config.back_end.store_bypass
                || *self.loads.wariness(address) > self.cycle)
        {
            return self.park(id, Wait::StoreAddresses(store_id));
        }
        let overlaps = self.find_overlaps(instruction);
        let timing = &self.config.back_end;
        let mut latency = self.config.l1d.latency + delay;
        if self.instructions[instruction].loaded.failed_to_forward {
            // The store's data took a cycle to reach the queue, and another to leave it.
            latency = latency.max(timing.failed_forwarding_latency.saturating_sub(2));
        }
        let mut is_forwarded = false;
        if let Some(source) = overlaps.known {
            let (store, loading) = (&self.store_queue[source], &mut self.instructions[instruction]);
            if !store.access.covers(load) || !loading.further_loads.is_empty() || page.uncacheable {
                loading.loaded.failed_to_forward = true;
                return self.park(id, Wait::StoreWritten(source));
            } else if !store.has_data {
                return self.park(id, Wait::StoreData(source));
            }
            loading.loaded.forwarded = Some(store.data_tag);
            // The store's data took a cycle to reach the queue.
            let is_same_slot = shape.is_renamed && store.is_renamed && store.access == load;
            latency = match timing.stack_forwarding_latency {
                quicker if quicker != 0 && is_same_slot => quicker - 1,
                _ if self.uops[id].op.class == Class::VectorLoad => timing.forwarding_latency - 1 + delay,
                _ => timing.forwarding_latency - 1,
            };
            is_forwarded = true;
            self.counts.forwarded_loads += 1;
        }
        self.instructions[instruction].loaded.latency = latency as u16;
        if is_forwarded && !rule.always_reads_cache {
            self.finish_after(id, latency);
        } else if !self.request_lines(id, request) {
            return self.park(id, Wait::Memory);
        }
        if let Some(passed) = overlaps.unknown {
            self.bypass(instruction, passed);
        }
        true
    }

    #[inline]
    fn find_overlaps(&self, id: InstructionId) -> Overlaps {
        let (instruction, mut overlaps) = (&self.instructions[id], Overlaps::default());
        let is_scattered = !instruction.further_loads.is_empty();
        let youngest =
            if is_scattered { instruction.store_id } else { self.stores.youngest_near(instruction.load) };
        for store_id in (self.store_queue.head..instruction.store_id.min(youngest + 1)).rev() {
            let store = &self.store_queue[store_id];
            if store.access.size != 0
                && !store.is_flush
                && (instruction.load.overlaps(store.access)
                    || instruction.further_loads.iter().any(|it| it.overlaps(store.access)))
            {
                if store.has_address {
                    overlaps.known = Some(store_id);
                    break;
                }
                overlaps.unknown = Some(store_id);
            }
        }
        overlaps
    }

    /// Gives a load, and all that depends on it, the bytes from before the store that it passed.
    #[cold]
    fn bypass(&mut self, id: InstructionId, passed: StoreId) {
        self.loads.bypasses.push((passed, id));
        if let Ok(stale) =
            self.memory_before(self.store_queue[passed].instruction, self.instructions[id].load)
        {
            self.rerun_with(id, stale);
        }
    }

    /// Runs a load again with other bytes, and then everything after it along the same path.
    fn rerun_with(&mut self, first: InstructionId, bytes: Vec<u8>) {
        self.instructions[first].substitute = Some(bytes);
        self.rerun_from(first);
    }

    pub(super) fn rerun_from(&mut self, first: InstructionId) {
        self.machine.state().roll_back(self.instructions[first].before);
        for id in first..self.instructions.tail {
            self.machine.journal.substitute = self.instructions[id].substitute.take();
            let had_faulted = self.instructions[id].trap.is_some();
            self.run(id);
            // The stack pointer may have come from a dummy.
            self.instructions[id].leaves_region = self.has_left_region(self.instructions[id].shape.branch);
            self.instructions[id].substitute = self.machine.journal.substitute.take();
            if id < self.renamer.next {
                self.refresh_store(id);
                if had_faulted && self.instructions[id].trap.is_none() {
                    self.release_from_fault(id);
                }
            }
        }
    }

    /// Retries the micro-operations that were parked only because their instruction had faulted.
    fn release_from_fault(&mut self, id: InstructionId) {
        for uop in self.instructions[id].uops.clone().filter(|&it| self.uops[it].state == State::Parked) {
            let Loads { parked, awaited_lines, .. } = &self.loads;
            if parked.iter().all(|it| it.1 != uop) && awaited_lines.iter().all(|it| it.1 != uop) {
                self.scheduler.unmark(uop);
                self.scheduler.mark_ready(uop);
            }
        }
    }

    /// Asks for the load's lines, from where an earlier try was refused. Returns whether all were taken.
    #[inline]
    fn request_lines(&mut self, id: UopId, request: Request) -> bool {
        let instruction = &mut self.instructions[self.uops[id].instruction];
        let mut loaded = instruction.loaded;
        let purpose = if loaded.page.uncacheable { Purpose::Uncached } else { Purpose::Load };
        let mut trainer = Some(instruction.address).filter(|_| purpose == Purpose::Load);
        let mut ask = |line| {
            match self.memory.caches.read(
                Request { line, purpose, ..request },
                trainer.take(),
                &mut self.observer,
            ) {
                Lookup::Hit(tag) => loaded.line_tag = loaded.line_tag.merge(tag),
                Lookup::Miss => {
                    self.loads.awaited_lines.push((line, id));
                    loaded.lines_awaited += 1;
                }
                Lookup::Refused => return false,
            }
            loaded.lines_requested += 1;
            true
        };
        let done = usize::from(instruction.loaded.lines_requested);
        let is_simple =
            instruction.further_loads.is_empty() && (instruction.load.end() - 1) / LINE == request.line;
        let all_taken = match is_simple {
            true => done > 0 || ask(request.line),
            false => instruction.loads().flat_map(lines_of).skip(done).all(ask),
        };
        loaded.has_all_requests = all_taken;
        instruction.loaded = loaded;
        if all_taken && loaded.lines_awaited == 0 {
            self.finish_after(id, u32::from(loaded.latency) + u32::from(!is_simple));
        }
        all_taken
    }

    /// Finishes the loads whose lines have arrived, and retries those that were refused.
    #[inline]
    pub(super) fn receive_lines(&mut self) {
        if !self.memory.has_news() {
            return;
        }
        let mut awaited = std::mem::take(&mut self.loads.awaited_lines);
        awaited.retain(|&(line, id)| {
            let Some(reply) = self.memory.caches.arrival(line) else { return true };
            let loaded = &mut self.instructions[self.uops[id].instruction].loaded;
            loaded.line_tag = loaded.line_tag.merge(reply.tag);
            loaded.lines_awaited -= 1;
            if loaded.lines_awaited == 0 && loaded.has_all_requests {
                let latency = loaded.latency.into();
                self.finish_after(id, latency);
            }
            false
        });
        self.loads.awaited_lines = awaited;
        self.unpark(|wait| wait == Wait::Memory);
    }
}

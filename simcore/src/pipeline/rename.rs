//! Rename: gives instructions their entries in the window, and ties each source to its producer.

use super::window::Link;
use super::{Core, Defenses, InstructionId, State, UopId, issue};
use crate::config::Config;
use crate::tag::Tag;
use crate::uops::{MOST_UOPS, MicroOp, Resource, Resources, Special, registers};

/// The physical registers that hold the committed state.
const ARCHITECTURAL_REGISTERS: u32 = 16;

pub(super) struct Renamer {
    /// The first instruction that is not renamed yet.
    pub next: InstructionId,
    pub free: Resources,
    /// The last writer of each register.
    pub writers: [UopId; registers::COUNT],
    /// Slots by which a long instruction overran earlier cycles.
    overrun: i16,
}

impl Renamer {
    pub fn new(config: &Config) -> Self {
        let sizes = &config.back_end;
        let free = [
            sizes.reorder_buffer,
            sizes.issue_queue,
            // An instruction has up to two such operations.
            sizes.vector_issue_queue.max(2),
            sizes.load_queue,
            sizes.store_queue,
            sizes.integer_registers - ARCHITECTURAL_REGISTERS,
            sizes.vector_registers - ARCHITECTURAL_REGISTERS,
            0,
        ];
        Self { next: 1, free: free.map(|it| it as i16), writers: [0; registers::COUNT], overrun: 0 }
    }

    /// Frees what an instruction holds to its end, which is all but the two queues and its store.
    #[inline]
    pub fn release(&mut self, needs: &Resources) {
        const HELD_TO_THE_END: Resources = [-1, 0, 0, -1, 0, -1, -1, 0];
        self.free = std::array::from_fn(|it| self.free[it] + (needs[it] & HELD_TO_THE_END[it]));
    }

    #[inline]
    pub fn release_one(&mut self, resource: Option<Resource>) {
        if let Some(resource) = resource {
            self.free[resource as usize] += 1;
        }
    }
}

impl Core {
    pub(super) fn rename(&mut self, defenses: &mut Defenses) {
        let mut slots = self.config.back_end.rename_width as i16 - self.renamer.overrun;
        while self.renamer.next < self.instructions.tail {
            let id = self.renamer.next;
            let instruction = &self.instructions[id];
            let needs = instruction.shape.needs;
            if instruction.renames_at > self.cycle
                || slots <= 0 && !instruction.is_fused
                || self.is_fenced(id)
            {
                break;
            }
            let left: Resources = std::array::from_fn(|it| self.renamer.free[it] - needs[it]);
            // Issue scans whole words of the ring, so its two ends must not share one.
            let ring_is_full = self.uops.len() + MOST_UOPS + issue::WORD_BITS as usize > self.uops.capacity();
            if left.iter().fold(0, |all, it| all | it) < 0 || ring_is_full {
                self.counts.full_cycles.count(left.iter().position(|&it| it < 0).unwrap_or(0));
                break;
            }
            slots -= needs[Resource::ReorderBuffer as usize];
            (self.renamer.free, self.renamer.next) = (left, id + 1);
            self.dispatch(id, defenses);
        }
        self.renamer.overrun = (-slots).max(0);
    }

    #[inline]
    fn is_fenced(&self, id: InstructionId) -> bool {
        match self.instructions[id].shape.special {
            Special::LoadFence => id != self.instructions.head,
            Special::MemoryFence => id != self.instructions.head || !self.store_queue.is_empty(),
            _ => false,
        }
    }

    #[inline]
    fn dispatch(&mut self, id: InstructionId, defenses: &mut Defenses) {
        let instruction = &mut self.instructions[id];
        let (code, is_fused) = (instruction.code, instruction.is_fused);
        let (first, count) = (self.uops.tail, self.templates[code].ops.len());
        (instruction.uops, instruction.unfinished) = (first..first + count as u64, count as u8);
        instruction.store_id = self.store_queue.tail;
        if instruction.shape.needs[Resource::StoreQueue as usize] != 0 {
            self.enqueue_store(id);
        }
        let mut ready = 0u32;
        for index in 0..count {
            let op = self.templates[code].ops[index];
            let op = if is_fused { MicroOp { ports: 0, latency: 0, queue: None, ..op } } else { op };
            ready |= u32::from(self.add_uop(id, op)) << index;
        }
        self.trace_stage(id, "Rn");
        defenses.each(|it| it.renamed(self, id));
        for index in registers::each(ready.into()) {
            self.wake(first + index as u64, defenses);
        }
    }

    /// Returns whether all its sources are ready.
    #[inline]
    fn add_uop(&mut self, instruction: InstructionId, op: MicroOp) -> bool {
        let (id, uop) = self.uops.push();
        (uop.op, uop.instruction, uop.state, uop.tag) = (op, instruction, State::Waiting, Tag::default());
        (uop.first_consumer, uop.producers) = Default::default();
        let mut awaited = 0;
        for (source, register) in registers::each(op.reads).enumerate() {
            let writer = self.renamer.writers[register];
            if writer < self.uops.head {
                continue;
            }
            let distance = (id - writer) as u16;
            self.uops[id].producers[source] = distance;
            let producer = &mut self.uops[writer];
            if producer.state != State::Done {
                let link =
                    std::mem::replace(&mut producer.first_consumer, Link { distance, source: source as u8 });
                self.uops[id].next_consumer[source] = link;
                awaited += 1;
            }
        }
        self.uops[id].awaited_sources = awaited;
        registers::each(op.writes).for_each(|register| self.renamer.writers[register] = id);
        awaited == 0
    }
}

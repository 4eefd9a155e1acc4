//! The timing of the memory encryption engine. Each read and write becomes a few steps on an
//! [`Agenda`]: transfers, pads and hashes. The bytes themselves are in `attack::image`.

mod agenda;
mod counts;
mod metadata;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use self::agenda::{Agenda, StepId};
use self::counts::Counts;
use self::metadata::{Cached, empty_cache};
use super::counters::PageCounters;
use super::epochs::Epochs;
use super::layout::{BLOCKS_PER_PAGE, Layout, Metadata, page_around};
use crate::config::{self, Config};
use crate::defenses::MemoryPolicy;
use crate::memory::{Bus, LINE, Purpose, Reply, Request};
use crate::sets::Sets;
use crate::tag::Tag;

#[derive(Clone, Copy)]
struct Transfer {
    request: Request,
    is_write: bool,
}

impl Transfer {
    fn read(request: Request) -> Self {
        Self { request, is_write: false }
    }

    fn write(request: Request) -> Self {
        Self { request, is_write: true }
    }

    fn start(&self, bus: &mut Bus) -> u64 {
        if self.is_write { bus.write(&self.request) } else { bus.read(&self.request) }
    }
}

/// Numbers the reads of the program's lines.
pub type Ticket = u64;

#[derive(Clone, Copy)]
enum Step {
    /// Goes to DRAM at once.
    Demand(Transfer),
    /// Waits until no other transfer does.
    Background(Transfer),
    Pad,
    Hash,
    Compare,
    Arrived(Ticket),
    Decrypted(Ticket),
    Verified(Ticket),
}

#[derive(Clone, Copy)]
enum Progress {
    Started,
    /// Only one of its two halves is done.
    Decrypted,
    Verified,
    /// The caches have it, with this stamp, and it is not verified.
    Supplied(u32),
}

struct Read {
    line: u64,
    arrived_at: u64,
    progress: Progress,
    is_forged: bool,
}

/// A line that crossed the bus. Only reads have tickets.
pub struct Traffic {
    pub line: u64,
    pub ticket: Option<Ticket>,
}

pub struct Engine {
    pub layout: Layout,
    pub epochs: Epochs,
    pub counts: Counts,
    /// Kept only for an attacker, who empties it in each cycle.
    pub traffic: Option<Vec<Traffic>>,
    /// The read whose verification failed. The engine has done nothing since.
    pub failed: Option<Ticket>,
    policy: MemoryPolicy,
    config: config::SecureMemory,
    agenda: Agenda<Step>,
    cache: Option<Sets<Cached>>,
    counters: FxHashMap<u64, PageCounters>,
    reads: FxHashMap<Ticket, Read>,
    replies: VecDeque<Reply>,
    unverified_lines: u32,
    /// Requests that may not leave the chip yet.
    held_reads: Vec<Request>,
    held_writes: Vec<Request>,
    background: VecDeque<(StepId, Transfer)>,
    /// DRAM's backlog right after a lone access to a closed row. More means that transfers queue.
    lone_backlog: u64,
    hash_unit_free_at: u64,
}

impl Engine {
    pub fn new(config: &Config, policy: MemoryPolicy) -> Self {
        let (own, dram) = (&config.secure_memory, &config.dram);
        let last_cache = if config.l3.kilobytes == 0 { &config.l2 } else { &config.l3 };
        let lone_ns = dram.latency_ns - dram.open_row_latency_ns + LINE as f64 / dram.gigabytes_per_second;
        Self {
            layout: Layout::new(own.gigabytes),
            epochs: match policy {
                MemoryPolicy::Poison => Epochs::pair(own.epoch_cycles, last_cache.latency),
                _ => Epochs::exact(),
            },
            counts: Counts::default(),
            traffic: None,
            failed: None,
            policy,
            config: own.clone(),
            agenda: Agenda::new(),
            cache: empty_cache(own),
            counters: FxHashMap::default(),
            reads: FxHashMap::default(),
            replies: VecDeque::new(),
            unverified_lines: 0,
            held_reads: Vec::new(),
            held_writes: Vec::new(),
            background: VecDeque::new(),
            lone_backlog: (lone_ns * config.gigahertz).ceil() as u64,
            hash_unit_free_at: 0,
        }
    }

    /// Whether something with this tag must stay on the chip.
    pub fn confines(&self, tag: Tag) -> bool {
        self.policy == MemoryPolicy::Poison && self.epochs.is_poisoned(tag)
    }

    pub fn is_idle(&self) -> bool {
        self.agenda.is_empty() && self.replies.is_empty()
    }

    /// Says that the bytes of a read that is under way will fail their checks.
    pub fn condemn(&mut self, ticket: Ticket) {
        self.reads.entry(ticket).and_modify(|read| read.is_forged = true);
    }

    pub fn read(&mut self, mut request: Request, bus: &mut Bus) {
        if request.purpose == Purpose::Uncached {
            request.tag.stamp = self.epochs.newest();
        }
        if let Some(write) = self.held_writes.iter().rfind(|it| it.line == request.line) {
            let tag = Tag { stamp: write.tag.stamp, ..Tag::default() };
            self.replies.push_back(Reply { line: request.line, tag });
        } else if self.confines(request.tag) || self.is_full() {
            self.counts.poisoned_reads_held += u64::from(self.confines(request.tag));
            self.held_reads.push(request);
        } else {
            self.plan_read(request);
            self.advance(bus);
        }
    }

    pub fn write(&mut self, request: Request, bus: &mut Bus) {
        if self.confines(request.tag) {
            self.counts.poisoned_writes_held += 1;
            self.held_writes.push(request);
        } else {
            self.plan_write(request);
            self.advance(bus);
        }
    }

    #[inline]
    pub fn next_reply(&mut self, bus: &mut Bus) -> Option<Reply> {
        self.advance(bus);
        self.replies.pop_front()
    }

    fn is_full(&self) -> bool {
        self.unverified_lines >= self.config.verification_queue
    }

    fn plan_read(&mut self, request: Request) {
        self.counts.line_reads += 1;
        let (ticket, line, block) =
            (self.counts.line_reads, request.line, self.layout.block_of(request.line));
        self.reads
            .insert(ticket, Read { line, arrived_at: 0, progress: Progress::Started, is_forged: false });
        self.traffic.iter_mut().for_each(|it| it.push(Traffic { line, ticket: Some(ticket) }));
        let data = self.agenda.add(Step::Demand(Transfer::read(request)), &[]);
        let counters = self.read_metadata(Metadata::counters_of(block), request);
        let macs = self.read_metadata(Metadata::macs_of(block), request);
        let pad = self.agenda.add(Step::Pad, &[counters.arrival]);
        let hash = self.agenda.add(Step::Hash, &[data, counters.arrival]);
        self.agenda.add(Step::Arrived(ticket), &[data]);
        self.agenda.add(Step::Verified(ticket), &[hash, macs.trust, counters.trust]);
        self.agenda.add(Step::Decrypted(ticket), &[data, pad]);
    }

    fn plan_write(&mut self, request: Request) {
        self.counts.line_writes += 1;
        let block = self.layout.block_of(request.line);
        self.traffic.iter_mut().for_each(|it| it.push(Traffic { line: request.line, ticket: None }));
        let counters = self.change_metadata(Metadata::counters_of(block), StepId::default(), request);
        // A replayed counter would give a pad that was used before, so nothing is encrypted on trust.
        self.plan_encryption(block, Step::Demand(Transfer::write(request)), counters.trust, request);
        if self.counters.entry(block / BLOCKS_PER_PAGE).or_default().advance(block) {
            self.plan_reencryption(block, counters.trust, request);
        }
    }

    fn plan_encryption(&mut self, block: u64, write: Step, after: StepId, cause: Request) {
        let pad = self.agenda.add(Step::Pad, &[after]);
        self.agenda.add(write, &[pad]);
        let hash = self.agenda.add(Step::Hash, &[pad]);
        self.change_metadata(Metadata::macs_of(block), hash, cause);
    }

    /// Reads, checks and writes again the rest of a page, one of whose counters has overflowed.
    fn plan_reencryption(&mut self, written: u64, counters: StepId, cause: Request) {
        self.counts.page_reencryptions += 1;
        for (block, line) in page_around(written).zip(page_around(cause.line)).filter(|it| it.0 != written) {
            let request = Request { line, ..cause };
            let data = self.agenda.add(Step::Background(Transfer::read(request)), &[counters]);
            let macs = self.read_metadata(Metadata::macs_of(block), cause);
            let hash = self.agenda.add(Step::Hash, &[data]);
            let checked = self.agenda.add(Step::Compare, &[hash, macs.trust]);
            self.plan_encryption(block, Step::Background(Transfer::write(request)), checked, cause);
        }
    }

    /// Starts all that can start in this cycle.
    #[inline]
    fn advance(&mut self, bus: &mut Bus) {
        while self.failed.is_none() {
            if let Some((id, step)) = self.agenda.next_ready(bus.cycle) {
                self.start(id, step, bus);
            } else if self.has_turn_for_background(bus)
                && let Some((id, transfer)) = self.background.pop_front()
            {
                self.agenda.end_at(id, transfer.start(bus));
            } else {
                break;
            }
        }
    }

    /// Verification goes ahead of demands only when one of its queues is full.
    #[inline]
    fn has_turn_for_background(&self, bus: &Bus) -> bool {
        !self.background.is_empty()
            && (bus.dram.backlog(bus.cycle) <= self.lone_backlog
                || self.is_full()
                || self.background.len() > self.config.verification_queue as usize)
    }

    fn start(&mut self, id: StepId, step: Step, bus: &mut Bus) {
        let cycle = bus.cycle;
        match step {
            Step::Demand(transfer) => return self.agenda.end_at(id, transfer.start(bus)),
            Step::Background(transfer) => return self.background.push_back((id, transfer)),
            Step::Pad => return self.agenda.end_at(id, cycle + u64::from(self.config.aes_latency)),
            Step::Hash => {
                let start = cycle.max(self.hash_unit_free_at);
                self.hash_unit_free_at = start + u64::from(self.config.hash_interval);
                return self.agenda.end_at(id, start + u64::from(self.config.hash_latency));
            }
            Step::Compare => {}
            Step::Arrived(ticket) => self.read_mut(ticket).arrived_at = cycle,
            Step::Decrypted(ticket) => self.finish_decryption(ticket, cycle),
            Step::Verified(ticket) => self.finish_verification(ticket, cycle),
        }
        self.agenda.end_now(id);
    }

    fn read_mut(&mut self, ticket: Ticket) -> &mut Read {
        self.reads.get_mut(&ticket).expect("a read stays until its last step")
    }

    fn finish_decryption(&mut self, ticket: Ticket, cycle: u64) {
        let Read { line, progress, .. } = *self.read_mut(ticket);
        if matches!(progress, Progress::Verified) {
            self.reads.remove(&ticket);
            self.replies.push_back(Reply { line, tag: Tag::default() });
        } else if self.policy == MemoryPolicy::Wait {
            self.read_mut(ticket).progress = Progress::Decrypted;
        } else {
            let stamp = self.epochs.add_line(cycle);
            self.read_mut(ticket).progress = Progress::Supplied(stamp);
            self.unverified_lines += 1;
            self.counts.unverified_supplies += 1;
            self.replies.push_back(Reply { line, tag: Tag { stamp, ..Tag::default() } });
        }
    }

    fn finish_verification(&mut self, ticket: Ticket, cycle: u64) {
        let Read { line, arrived_at, progress, is_forged } = *self.read_mut(ticket);
        if is_forged {
            self.failed = Some(ticket);
            return;
        }
        self.counts.count_verification(cycle - arrived_at);
        match progress {
            Progress::Started | Progress::Verified => {
                return self.read_mut(ticket).progress = Progress::Verified;
            }
            Progress::Decrypted => self.replies.push_back(Reply { line, tag: Tag::default() }),
            Progress::Supplied(stamp) => {
                self.unverified_lines -= 1;
                self.epochs.verify_line(stamp, cycle);
                self.release_held();
            }
        }
        self.reads.remove(&ticket);
    }

    fn release_held(&mut self) {
        while !self.is_full()
            && let Some(index) = self.held_reads.iter().position(|it| !self.confines(it.tag))
        {
            let request = self.held_reads.remove(index);
            self.plan_read(request);
        }
        while let Some(index) = self.held_writes.iter().position(|it| !self.confines(it.tag)) {
            let request = self.held_writes.remove(index);
            self.plan_write(request);
        }
    }
}

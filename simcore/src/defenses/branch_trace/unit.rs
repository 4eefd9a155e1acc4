//! The timing of the Branch Trace Unit. An entry is one row in each of its three tables: a part of a
//! branch's pattern set, the next elements of its trace, and its checkpoint.

use std::ops::Range;

use tacit_hints::branch_trace::{ELEMENT_BYTES, ENTRY_ELEMENTS, STEP_BYTES};

use super::program::Program;
use crate::config::Config;
use crate::machine::CodeId;
use crate::memory::{LINE, Purpose, Request};
use crate::pipeline::Core;
use crate::tag::Tag;

/// Where the pages lie, beyond the program's own addresses.
const TRACE_PAGES: u64 = 1 << 52;
const CHECKPOINT_PAGES: u64 = TRACE_PAGES + (1 << 40);
const CHECKPOINT_BYTES: u64 = 16;
const WINDOW: u64 = ENTRY_ELEMENTS as u64;

/// A module, an offset, and repetitions.
const PATTERN_ELEMENT_BITS: u64 = 8 * STEP_BYTES;
const COUNTER_BITS: u64 = 12 + 16;
/// A pattern's index and size, and the pattern and trace counters.
const TRACE_ELEMENT_BITS: u64 = 4 + 4 + COUNTER_BITS;
/// The index in the trace, and the counters as they are and as they began.
const CHECKPOINT_BITS: u64 = 16 + 2 * COUNTER_BITS;
/// The branch's address, where in its pattern set the row starts, and its age.
const TAG_BITS: u64 = 48 + 16 + 4;

struct Entry {
    stream: usize,
    cause: CodeId,
    used_at: u64,
    patterns: Range<usize>,
    /// The trace cache holds the elements from the checkpoint up to this one.
    elements_end: u64,
    /// Fetch can use the entry from this cycle on.
    ready_at: u64,
    /// Lines on their way, and what `elements_end` will be once they are here.
    awaited_lines: Vec<u64>,
    awaited_end: u64,
}

#[derive(Default)]
pub struct Unit {
    entries: Vec<Entry>,
    capacity: usize,
    switch_cycles: u64,
    latency: u64,
    lookups: u64,
    misses: u64,
    pattern_misses: u64,
    evictions: u64,
    prefetches: u64,
    flushes: u64,
    waiting_cycles: u64,
}

fn lines(bytes: Range<u64>) -> Range<u64> {
    bytes.start / LINE..bytes.end.div_ceil(LINE)
}

impl Entry {
    fn send_for(&mut self, lines: impl Iterator<Item = u64>) {
        for line in lines {
            self.awaited_lines.extend((!self.awaited_lines.contains(&line)).then_some(line));
        }
    }

    /// Fills the pattern table's row from step `start` on.
    fn load_patterns(&mut self, start: usize, program: &Program) {
        let (trace, offset) = program.trace_of(self.stream);
        let end = trace.patterns.len().min(start + ENTRY_ELEMENTS);
        (self.patterns, self.ready_at) = (end.saturating_sub(ENTRY_ELEMENTS)..end, u64::MAX);
        let address = |step: usize| TRACE_PAGES + offset + step as u64 * STEP_BYTES;
        self.send_for(lines(address(self.patterns.start)..address(end)));
    }

    /// Fills the room that commits have made in the trace cache's row.
    fn load_elements(&mut self, program: &Program) {
        let ((trace, offset), first) =
            (program.trace_of(self.stream), program.streams[self.stream].committed.elements);
        let start = TRACE_PAGES + offset + trace.patterns.len() as u64 * STEP_BYTES;
        let addresses = (self.awaited_end.max(first)..first + WINDOW)
            .map(|element| start + element % trace.elements.len() as u64 * ELEMENT_BYTES);
        self.send_for(addresses.flat_map(|address| lines(address..address + ELEMENT_BYTES)));
        // A short trace goes round in its row.
        self.awaited_end = if trace.is_short() { u64::MAX } else { first + WINDOW };
    }
}

impl Unit {
    pub fn new(config: &Config) -> Self {
        Self {
            capacity: config.branch_trace.entries as usize,
            switch_cycles: config.branch_trace.context_switch_cycles.into(),
            latency: config.l1d.latency.into(),
            ..Self::default()
        }
    }

    pub fn cycles_between_switches(&self) -> u64 {
        if self.switch_cycles == 0 { u64::MAX } else { self.switch_cycles }
    }

    /// Whether the stream's next outcome is at hand. If not, what is missing has been sent for.
    pub fn look_up(&mut self, stream: usize, cause: CodeId, cycle: u64, program: &Program) -> bool {
        let (trace, _) = program.trace_of(stream);
        let (element, checkpoint) =
            (program.streams[stream].fetched.elements, program.streams[stream].committed.elements);
        let steps = trace.elements[(element % trace.elements.len() as u64) as usize].steps();
        let is_at_hand = match self.entries.iter_mut().find(|entry| entry.stream == stream) {
            None => {
                self.allocate(stream, cause, steps.start, cycle, program);
                false
            }
            Some(entry) if cycle < entry.ready_at => false,
            Some(entry) if steps.start < entry.patterns.start || entry.patterns.end < steps.end => {
                self.pattern_misses += 1;
                entry.load_patterns(steps.start, program);
                false
            }
            Some(entry) => {
                entry.used_at = cycle;
                element < entry.elements_end.min(checkpoint + WINDOW)
            }
        };
        *if is_at_hand { &mut self.lookups } else { &mut self.waiting_cycles } += 1;
        is_at_hand
    }

    fn allocate(&mut self, stream: usize, cause: CodeId, first_step: usize, cycle: u64, program: &Program) {
        if self.entries.len() == self.capacity {
            // Only the checkpoint survives an eviction, so a branch in flight keeps its entry.
            let is_idle = |entry: &Entry| program.streams[entry.stream].is_idle();
            let idle = self.entries.iter().enumerate().filter(|(_, entry)| is_idle(entry));
            let Some((victim, _)) = idle.min_by_key(|(_, entry)| entry.used_at) else { return };
            self.entries.swap_remove(victim);
            self.evictions += 1;
        }
        self.misses += 1;
        let mut entry = Entry {
            stream,
            cause,
            used_at: cycle,
            patterns: 0..0,
            elements_end: 0,
            ready_at: u64::MAX,
            awaited_lines: vec![(CHECKPOINT_PAGES + stream as u64 * CHECKPOINT_BYTES) / LINE],
            awaited_end: 0,
        };
        entry.load_patterns(first_step, program);
        entry.load_elements(program);
        self.entries.push(entry);
    }

    /// Takes in the lines that have arrived, and prefetches for long traces.
    pub fn tick(&mut self, core: &mut Core, program: &Program) {
        for entry in &mut self.entries {
            if !entry.awaited_lines.is_empty() {
                let request =
                    |line| Request { line, purpose: Purpose::Load, tag: Tag::default(), cause: entry.cause };
                entry.awaited_lines.retain(|&line| !core.read_line(request(line)));
                if entry.awaited_lines.is_empty() {
                    entry.elements_end = entry.awaited_end;
                    entry.ready_at = entry.ready_at.min(core.cycle + self.latency);
                }
            } else if entry.elements_end < program.streams[entry.stream].committed.elements + WINDOW {
                self.prefetches += 1;
                entry.load_elements(program);
            }
        }
    }

    /// At a context switch. Each trace goes on from its checkpoint.
    pub fn flush(&mut self) {
        self.entries.clear();
        self.flushes += 1;
    }

    pub fn counters(&self) -> [(&'static str, u64); 7] {
        [
            ("unit_lookups", self.lookups),
            ("unit_misses", self.misses),
            ("unit_pattern_misses", self.pattern_misses),
            ("unit_evictions", self.evictions),
            ("unit_prefetches", self.prefetches),
            ("unit_flushes", self.flushes),
            ("unit_waiting_cycles", self.waiting_cycles),
        ]
    }

    pub fn storage_bits(&self) -> u64 {
        self.capacity as u64
            * (WINDOW * (PATTERN_ELEMENT_BITS + TRACE_ELEMENT_BITS) + CHECKPOINT_BITS + TAG_BITS)
    }
}

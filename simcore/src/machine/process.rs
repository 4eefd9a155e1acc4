//! What all threads of a program share.

use std::ops::Range;

use super::Exit;
use super::code::Code;
use super::kernel::{Files, ProcessSignals, Timers, Umask};
use super::memory::Memory;
use super::symbols::{self, MappedModule};

pub(crate) struct Process {
    pub memory: Memory,
    /// The instructions that have been decoded from `memory`.
    pub code: Code,
    /// Counts the changes to executable mappings.
    pub code_version: u64,
    pub modules: Vec<MappedModule>,
    pub exit: Option<Exit>,
    pub(super) heap: Range<u64>,
    pub(super) files: Files,
    pub(super) signals: ProcessSignals,
    pub(super) timers: Timers,
    pub(super) umask: Umask,
}

impl Process {
    /// For a program that has just been loaded into `memory`, and whose heap starts at `heap`.
    pub(super) fn new(mut memory: Memory, code: Code, heap: u64, files: Files) -> Self {
        memory.changed_code.clear();
        Self {
            modules: symbols::mapped_modules(&memory),
            memory,
            code,
            code_version: 1,
            exit: None,
            heap: heap..heap,
            files,
            signals: ProcessSignals::new(),
            timers: Timers::default(),
            umask: Umask::default(),
        }
    }

    /// Forgets the instructions of pages that have been mapped, unmapped or changed.
    pub(super) fn note_changed_code(&mut self) {
        if self.memory.changed_code.is_empty() {
            return;
        }
        self.memory.changed_code.drain(..).for_each(|range| self.code.forget(range));
        self.code_version += 1;
        self.modules = symbols::mapped_modules(&self.memory);
    }
}

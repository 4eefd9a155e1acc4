//! The taint and layout of one process and its threads.

use std::collections::HashMap;
use std::path::PathBuf;

use iced_x86::Register;
use tacit_pintools::FileId;

use crate::calls::{BlockIndex, CallStack};
use crate::execution::{BlockTable, Executor};
use crate::modules::Layout;
use crate::taint::{PUBLIC, Registers, Shadow};

/// The return address, `ucontext_t` and `siginfo_t` that the kernel puts on a handler's stack.
const SIGNAL_FRAME_BYTES: u64 = 440;
/// Handlers that leave by `longjmp` never return their entry.
const MAX_NESTED_SIGNALS: usize = 64;

#[derive(Clone, Default)]
pub struct Process {
    pub memory: Shadow,
    pub layout: Layout,
    pub threads: HashMap<u32, Thread>,
    pub blocks: BlockTable,
    /// The names under which descriptors were opened.
    pub opened: HashMap<i32, PathBuf>,
    /// What the next thread inherits.
    pub registers_at_clone: Registers,
    pub heap_end: u64,
    /// What it runs, if that is the program that was started or one of its helpers, and not one that was followed.
    pub own_program: Option<PathBuf>,
    /// A shell whose arguments and variables are secret only to the programs that it starts.
    pub is_passing_on: bool,
}

#[derive(Clone, Default)]
pub struct Thread {
    pub registers: Registers,
    pub calls: CallStack,
    /// Really a child process, which shares the memory until it executes a program.
    pub is_vfork: bool,
    /// The address of the last block run.
    pub position: u64,
    /// That block.
    pub last_block: Option<BlockIndex>,
    /// The block that has just called or jumped through a pointer.
    pub left_by_pointer: Option<BlockIndex>,
    /// A write to a channel that has not returned yet, and its length.
    pub pending_write: Option<(FileId, u64)>,
    /// The name of the file that an `mmap` in progress maps.
    pub mapping: Option<PathBuf>,
    interrupted: Vec<Interrupted>,
}

#[derive(Clone)]
struct Interrupted {
    frame: u64,
    registers: Registers,
    calls: CallStack,
}

impl Process {
    pub fn thread(&mut self, id: u32) -> &mut Thread {
        self.threads.entry(id).or_default()
    }

    pub fn executor(&mut self, id: u32) -> Executor<'_> {
        let thread = self.threads.entry(id).or_default();
        Executor { thread, memory: &mut self.memory, layout: &mut self.layout, table: &mut self.blocks }
    }

    pub fn start_thread(&mut self, id: u32, is_vfork: bool) {
        self.threads
            .insert(id, Thread { registers: self.registers_at_clone.clone(), is_vfork, ..Thread::default() });
    }

    pub fn enter_handler(&mut self, id: u32, frame: u64) {
        self.memory.fill(frame..frame.saturating_add(SIGNAL_FRAME_BYTES), PUBLIC);
        let thread = self.thread(id);
        if thread.interrupted.len() == MAX_NESTED_SIGNALS {
            thread.interrupted.remove(0);
        }
        let calls = std::mem::take(&mut thread.calls);
        thread.interrupted.push(Interrupted { frame, registers: thread.registers.clone(), calls });
        thread.registers.declassify(&[Register::RAX, Register::RDI, Register::RSI, Register::RDX]);
        thread.registers.reset_extended_state();
    }

    pub fn leave_handler(&mut self, id: u32, frame: u64) {
        let thread = self.thread(id);
        if let Some(position) = thread.interrupted.iter().rposition(|it| it.frame == frame)
            && let Some(Interrupted { registers, calls, .. }) = thread.interrupted.drain(position..).next()
        {
            (thread.registers, thread.calls) = (registers, calls);
        }
    }
}

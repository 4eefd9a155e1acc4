//! Writes a module's added code: a gate at each protected branch, its region, and the callees.
//!
//! A gate leads to the region only on a processor that runs both paths. On any other, the original
//! code goes on, so threads, signals and exceptions never meet the log.

mod log;
mod paths;
mod routines;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use iced_x86::Code::*;
use iced_x86::{Instruction, Register};
use rustc_hash::FxHashMap;
use tacit_hints::DualPath;

use super::{Entrances, Lower, Moved, Original, Outcome, Stretch};
use crate::facts::falls_through;
use crate::facts::procedures::{Program, Site, Step};
use crate::lower::assembler::{Assembler, Label, Memory, Target, emit};
use crate::plan::Detours;
use crate::plan::dual_path::{Plan, RED_ZONE, Region};
use log::Nesting;
use paths::Scope;
pub use routines::data;
use routines::{Routines, thread};

/// It comes before each copy of a callee, to show a caller in another module that the copy is there.
const COPY_MARK: i32 = i32::from_le_bytes([0x0f, 0x1f, 0x40, 0x54]);
const JUMP_IF_OVERFLOW: u8 = 0x70;
const INT3: u8 = 0xcc;

/// A logging copy of a function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Version {
    pub entry: Site,
    /// It logs its own frame too.
    is_exposed: bool,
}

pub struct Emitter<'a> {
    program: &'a Program<'a>,
    plan: &'a Plan,
    module: usize,
    /// The protected branches, by address.
    regions: &'a BTreeMap<u64, Rc<Region>>,
    pub asm: Assembler,
    routines: Routines,
    /// The address of the added data.
    pub data: u64,
    moved: Moved,
    /// The gates of the present detour, whose regions follow it.
    gates: Vec<([Label; 2], &'a Region)>,
    pub copies: FxHashMap<Version, Label>,
    pending: Vec<Version>,
    /// The dynamic symbols whose copies it calls.
    pub imports: Vec<(u32, Version)>,
    /// Each with the address of the original branch.
    pub secure_jumps: Vec<(Label, u64)>,
    pub joins: Vec<Label>,
    /// The code of each copy of a callee, with the address that it was copied from.
    pub copied: Vec<(Range<usize>, u64)>,
}

impl Lower for Emitter<'_> {
    fn assembler(&mut self) -> &mut Assembler {
        &mut self.asm
    }

    fn enter(&mut self, stretch: Stretch) -> Entrances {
        let label = self.moved.label_of(self.instruction_of(stretch.first));
        Entrances { outer: label, body: label }
    }

    fn instruction(&mut self, original: Original) -> Outcome {
        let instruction = self.instruction_of(original);
        self.asm.bind(self.moved.label_of(instruction));
        if let Some(region) = self.regions.get(&instruction.ip()) {
            let gate = self.gate();
            self.gates.push((gate, region));
        }
        self.original(instruction);
        if self.asm.failed { Outcome::Failed } else { Outcome::Done }
    }

    fn leave(&mut self, last: Original, is_next: bool) {
        let last = self.instruction_of(last);
        if falls_through(last) && !(is_next && self.gates.is_empty()) {
            self.asm.jump(self.moved.place_of(last.next_ip()));
        }
        for (gate, region) in std::mem::take(&mut self.gates) {
            self.outermost(gate, region);
        }
    }
}

impl<'a> Emitter<'a> {
    /// `detours` move the branches of `regions`. `data` is where the added data will be.
    pub fn new(
        program: &'a Program<'a>,
        module: usize,
        plan: &'a Plan,
        regions: &'a BTreeMap<u64, Rc<Region>>,
        detours: &Detours,
        data: u64,
    ) -> Self {
        let mut asm = Assembler::default();
        let routines = Routines::emit(&mut asm);
        Self {
            program,
            plan,
            module,
            regions,
            data,
            moved: Moved::new(&mut asm, detours),
            asm,
            gates: Vec::new(),
            copies: FxHashMap::default(),
            pending: Vec::new(),
            imports: Vec::new(),
            secure_jumps: vec![(routines.probe, 0)],
            joins: vec![routines.probe_join],
            copied: Vec::new(),
            routines,
        }
    }

    fn instruction_of(&self, original: Original) -> &'a Instruction {
        &self.program.code(self.module).graph.instructions[original.index]
    }

    fn original(&mut self, instruction: &Instruction) {
        self.moved.copy(&mut self.asm, self.program.code(self.module), instruction);
    }

    fn datum(&self, offset: u64) -> iced_x86::MemoryOperand {
        Memory::at(Register::RIP, (self.data + offset) as i64).data()
    }

    fn leave_gate(&mut self) {
        emit!(self.asm, Pop_r64, Register::RCX);
        emit!(self.asm, Lea_r64_m, Register::RSP, Memory::at(Register::RSP, RED_ZONE).data());
    }

    /// Falls through on a processor that is known to run one path. It changes no flag.
    fn gate(&mut self) -> [Label; 2] {
        emit!(self.asm, Lea_r64_m, Register::RSP, Memory::at(Register::RSP, -RED_ZONE).data());
        emit!(self.asm, Push_r64, Register::RCX);
        let (again, otherwise) = (self.asm.label_here(), self.asm.new_label());
        emit!(self.asm, Mov_r32_rm32, Register::ECX, self.datum(data::ONE_PATH));
        self.asm.jump_if_rcx_is_zero(otherwise);
        // An empty region. A core that runs both paths comes here only by a misprediction, and stops
        // at it, before the branch can steer anything.
        self.secure_jumps.push((self.asm.label_here(), 0));
        self.asm.bytes(&[DualPath::PREFIX, JUMP_IF_OVERFLOW, 0]);
        self.joins.push(self.asm.label_here());
        self.asm.bytes(&DualPath::END);
        self.leave_gate();
        [again, otherwise]
    }

    /// The rest of a gate, and its region.
    fn outermost(&mut self, [again, otherwise]: [Label; 2], region: &Region) {
        let (unprepared, is_idle) = (self.asm.label_here(), Memory::thread(thread::IS_IDLE).data());
        emit!(self.asm, Lea_r64_m, Register::RCX, self.datum(0));
        self.asm.branch(Call_rel32_64, Target::Label(self.routines.prepare));
        self.asm.jump(Target::Label(again));
        self.asm.bind(otherwise);
        emit!(self.asm, Mov_r32_rm32, Register::ECX, self.datum(data::TWO_PATHS));
        self.asm.jump_if_rcx_is_zero(unprepared);
        emit!(self.asm, Mov_r64_rm64, Register::RCX, is_idle);
        self.asm.jump_if_rcx_is_zero(unprepared);
        emit!(self.asm, Mov_rm64_imm32, is_idle, 0);
        self.leave_gate();
        self.region(region, region.join, &Scope::new(region.procedure.clone(), false), Nesting::Outermost);
        emit!(self.asm, Mov_rm64_imm32, is_idle, 1);
        match &region.procedure.nodes[region.join] {
            join if join.step == Step::Return => emit!(self.asm, Retnq),
            join => self.asm.jump(self.moved.place_of(join.instruction.ip())),
        }
    }

    /// Where the copy of one of this module's functions will be.
    pub fn request(&mut self, version: Version) -> Label {
        *self.copies.entry(version).or_insert_with(|| {
            self.pending.push(version);
            self.asm.new_label()
        })
    }

    /// The index of the import's slots in the added data.
    fn import(&mut self, symbol: u32, version: Version) -> u64 {
        let known = self.imports.iter().position(|&import| import == (symbol, version));
        known.unwrap_or_else(|| {
            self.imports.push((symbol, version));
            self.imports.len() - 1
        }) as u64
    }

    /// Emits the copies that were asked for. Returns whether there were any.
    pub fn copy_callees(&mut self) -> bool {
        let has_work = !self.pending.is_empty();
        while let Some(version) = self.pending.pop() {
            self.asm.align(16);
            self.asm.bytes(&[INT3; 12]);
            self.asm.bytes(&COPY_MARK.to_le_bytes());
            self.asm.bind(self.copies[&version]);
            let start = self.asm.position();
            self.callee(version);
            self.copied.push((start..self.asm.position(), version.entry.address));
        }
        has_work
    }
}

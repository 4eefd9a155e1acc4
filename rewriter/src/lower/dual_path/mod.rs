//! Writes a module's added code: a gate at each protected branch, its region, and the callees.
//!
//! A gate leads to the region only on a processor that runs both paths. On any other, the original
//! code goes on, so threads, signals and exceptions never meet the log.

mod detours;
mod log;
mod paths;
mod routines;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use iced_x86::Code::*;
use iced_x86::{Instruction, Register};
use rustc_hash::FxHashMap;
use tacit_hints::{DualPath, SecureJump};

use super::plan::Plan;
use super::procedure::Step;
use super::program::{Program, Site};
use super::region::{RED_ZONE, Region};
use crate::error::{ModuleFailure, Problem};
use crate::facts::falls_through;
use crate::lower::assembler::{Assembler, Label, Memory, Target, emit};
use detours::{Detours, NEAR_JUMP, SHORT_JUMP};
use log::Nesting;
use paths::Scope;
use routines::{Routines, data, thread};
use tacit_elf::{Editor, PAGE};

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
    editor: Editor<'a>,
    asm: Assembler,
    routines: Routines,
    /// The address of the added data.
    data: u64,
    detours: Detours<'a>,
    /// Where each instruction that moved now is.
    moved: FxHashMap<u64, Label>,
    copies: FxHashMap<Version, Label>,
    pending: Vec<Version>,
    /// The dynamic symbols whose copies it calls.
    pub imports: Vec<(u32, Version)>,
    /// Each with the address of the original branch.
    secure_jumps: Vec<(Label, u64)>,
    joins: Vec<Label>,
    /// The parts of the code, each with the address that it was copied from.
    parts: Vec<(Range<usize>, u64)>,
}

impl<'a> Emitter<'a> {
    pub fn new(program: &'a Program<'a>, plan: &'a Plan, module: usize) -> Result<Self, Problem> {
        let code = program.code(module);
        let (editor, mut asm) = (Editor::new(code.image.data)?, Assembler::default());
        let routines = Routines::emit(&mut asm);
        Ok(Self {
            program,
            plan,
            module,
            data: editor.next_address(),
            editor,
            asm,
            detours: Detours::new(code),
            moved: FxHashMap::default(),
            copies: FxHashMap::default(),
            pending: Vec::new(),
            imports: Vec::new(),
            secure_jumps: vec![(routines.probe, 0)],
            joins: vec![routines.probe_join],
            parts: Vec::new(),
            routines,
        })
    }

    /// Protects the branches at these addresses. Returns those for which there was no room.
    pub fn protect(&mut self, regions: &BTreeMap<u64, Rc<Region>>) -> Vec<u64> {
        let cramped = regions.keys().copied().filter(|&address| !self.detours.add(address)).collect();
        let instructions = &self.program.code(self.module).graph.instructions;
        let runs: Vec<_> =
            self.detours.all.values().map(|detour| &instructions[detour.instructions.clone()]).collect();
        for instruction in runs.iter().copied().flatten() {
            self.moved.insert(instruction.ip(), self.asm.new_label());
        }
        for run in runs {
            let (start, mut gates) = (self.asm.position(), Vec::new());
            for instruction in run {
                self.asm.bind(self.moved[&instruction.ip()]);
                gates.extend(regions.get(&instruction.ip()).map(|region| (self.gate(), region)));
                if instruction.is_jcc_short_or_near() || instruction.is_jmp_short_or_near() {
                    self.asm.branch(
                        instruction.code().as_near_branch(),
                        self.place_of(instruction.near_branch64()),
                    );
                } else {
                    self.original(instruction);
                }
            }
            let next =
                run.last().filter(|last| falls_through(last)).map(|last| self.place_of(last.next_ip()));
            next.into_iter().for_each(|next| self.asm.jump(next));
            gates.into_iter().for_each(|(gate, region)| self.outermost(gate, region));
            self.parts.push((start..self.asm.position(), run[0].ip()));
        }
        cramped
    }

    fn place_of(&self, address: u64) -> Target {
        self.moved.get(&address).map_or(Target::Original(address), |&label| Target::Label(label))
    }

    fn original(&mut self, instruction: &Instruction) {
        if instruction.is_ip_rel_memory_operand() || instruction.code() == Retnq {
            self.asm.put(*instruction);
        } else {
            self.asm.bytes(
                self.program.code(self.module).image.bytes(instruction.ip(), instruction.len() as u64),
            );
        }
    }

    fn datum(&self, offset: u64) -> iced_x86::MemoryOperand {
        Memory::at(Register::RIP, (self.data + offset) as i64).data()
    }

    fn jump_if_rcx_is_zero(&mut self, label: Label) {
        self.asm.short_branch(&[0xe3], Target::Label(label));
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
        self.jump_if_rcx_is_zero(otherwise);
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
        self.jump_if_rcx_is_zero(unprepared);
        emit!(self.asm, Mov_r64_rm64, Register::RCX, is_idle);
        self.jump_if_rcx_is_zero(unprepared);
        emit!(self.asm, Mov_rm64_imm32, is_idle, 0);
        self.leave_gate();
        self.region(region, region.join, &Scope::new(region.procedure.clone(), false), Nesting::Outermost);
        emit!(self.asm, Mov_rm64_imm32, is_idle, 1);
        match &region.procedure.nodes[region.join] {
            join if join.step == Step::Return => emit!(self.asm, Retnq),
            join => self.asm.jump(self.place_of(join.instruction.ip())),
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
            self.parts.push((start..self.asm.position(), version.entry.address));
        }
        has_work
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    fn data_len(&self) -> u64 {
        data::IMPORTS + data::IMPORT_BYTES * self.imports.len() as u64
    }

    fn address_of(&self, label: Label) -> u64 {
        (self.data + self.data_len()).next_multiple_of(PAGE) + self.asm.offset_of(label) as u64
    }

    /// How far each copy lies from its original.
    pub fn distances(&self) -> impl Iterator<Item = (Version, u64)> {
        self.copies.iter().map(|(&version, &label)| (version, self.address_of(label) - version.entry.address))
    }

    /// The rewritten file and its hints. `name` gives the function at an original address.
    pub fn finish(
        mut self,
        distances: &FxHashMap<Version, u64>,
        name: impl Fn(u64) -> Option<String>,
    ) -> Result<(Vec<u8>, DualPath), ModuleFailure> {
        if self.asm.failed {
            return Err(ModuleFailure::Bug("encode an instruction of a secret region again".into()));
        }
        let mut data = vec![0; data::IMPORTS as usize];
        for (symbol, version) in &self.imports {
            self.editor.bind_import(self.data + data.len() as u64, *symbol);
            data.extend([0, distances[version]].into_iter().flat_map(u64::to_le_bytes));
        }
        self.editor.add_data(&data);
        let (start, mut code) = (self.editor.next_address(), vec![0; self.asm.len()]);
        self.asm.link(
            &mut code,
            start,
            |target| if let Target::Original(address) = target { address } else { start },
        );
        self.editor.add_code(&code);
        let routines = self.parts.first().map_or(0, |part| part.0.start as u64);
        self.editor.name_function("tacit.dual_path".into(), start, routines);
        for (range, original) in &self.parts {
            let name = name(*original).unwrap_or_else(|| format!("{original:#x}"));
            self.editor.name_function(
                format!("{name}.dual_path"),
                start + range.start as u64,
                range.len() as u64,
            );
        }
        self.patch_original()?;
        let jumps = self
            .secure_jumps
            .iter()
            .map(|&(label, original)| SecureJump { address: self.address_of(label), original });
        let hints = DualPath {
            jumps: jumps.collect(),
            ends: self.joins.iter().map(|&label| self.address_of(label)).collect(),
        };
        Ok((self.editor.finish()?, hints))
    }

    fn patch_original(&mut self) -> Result<(), Problem> {
        let instructions = &self.program.code(self.module).graph.instructions;
        let (mut traps, mut jumps) = (Vec::new(), Vec::new());
        for detour in self.detours.all.values() {
            let address = instructions[detour.instructions.start].ip();
            traps.push((address, vec![INT3; self.detours.bytes(&detour.instructions) as usize]));
            let at = detour.island.unwrap_or(address);
            let distance = self.address_of(self.moved[&address]).wrapping_sub(at + NEAR_JUMP) as u32;
            jumps.push((at, [&[0xe9], &distance.to_le_bytes()[..]].concat()));
            jumps.extend(
                detour.island.map(|_| (address, vec![0xeb, at.wrapping_sub(address + SHORT_JUMP) as u8])),
            );
        }
        traps.iter().chain(&jumps).try_for_each(|(address, bytes)| self.editor.patch(*address, bytes))
    }
}

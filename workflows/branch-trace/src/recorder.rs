//! Watches one run: what each branch does, and which branches run while secrets are in use.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, OpKind, Register};
use tacit_hints::CodeDigest;
use tacit_hints::branch_trace::Place;
use tacit_simcore::{MappedModule, Retired};

use crate::catalog::{Catalog, Module, Role};
use crate::compress::{Compressor, Outcomes};

#[derive(Default)]
pub struct Recording {
    /// `None` for a branch whose outcomes cannot be kept. Direct jumps and calls are left out.
    pub branches: BTreeMap<Place, Option<Outcomes>>,
    /// An instruction or more of each function that the run shows to be crypto code.
    pub crypto: BTreeSet<Place>,
}

/// An instruction that has run.
struct SeenInstruction {
    place: Place,
    flow: FlowControl,
    /// It loads or stores a secret, and not just to save a register.
    uses_secret: bool,
    /// Running it opens the stretch in which all code is crypto code.
    opens_stretch: bool,
    /// When it first ran since the first stretch opened, and whether it ever ran inside one.
    ran_at: Option<u64>,
    ran_inside: bool,
    compressor: Compressor,
    left_modules: bool,
}

struct Mapping {
    mapped: MappedModule,
    module: u16,
}

pub struct Recorder<'a> {
    catalog: &'a Catalog,
    mappings: Vec<Mapping>,
    /// The mapping that was used last: its code, its base and its module.
    recent: (Range<u64>, u64, u16),
    /// For each byte of each module's code: [`UNSEEN`], [`PLAIN`], or [`FIRST_SITE`] plus an index.
    slots: Vec<(u64, Vec<u32>)>,
    sites: Vec<SeenInstruction>,
    /// A stretch lasts until the function that opened it returns above this stack pointer.
    stretch_frame: Option<u64>,
    last_in_stretch: Option<u64>,
    branches_run: u64,
    stack_pointer: u64,
}

const UNSEEN: u32 = 0;
const PLAIN: u32 = 1;
const FIRST_SITE: u32 = 2;

impl<'a> Recorder<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        let slots = |module: &Module| {
            let code = module.regions.code();
            (code.start, vec![UNSEEN; (code.end - code.start) as usize])
        };
        Self {
            catalog,
            mappings: Vec::new(),
            recent: (0..0, 0, 0),
            slots: catalog.modules.iter().map(slots).collect(),
            sites: Vec::new(),
            stretch_frame: catalog.holds_idle_secret.then_some(u64::MAX),
            last_in_stretch: None,
            branches_run: 0,
            stack_pointer: 0,
        }
    }

    pub fn remap(&mut self, modules: &[MappedModule]) {
        let identify = |mapped: &MappedModule| {
            let known = self.mappings.iter().find(|known| known.mapped == *mapped).map(|known| known.module);
            known.or_else(|| {
                let digest = CodeDigest::of(&mapped.read().ok()?)?;
                Some(self.catalog.modules.iter().position(|module| module.digest == digest)? as u16)
            })
        };
        let mappings =
            modules.iter().filter_map(|it| Some(Mapping { module: identify(it)?, mapped: it.clone() }));
        (self.mappings, self.recent) = (mappings.collect(), (0..0, 0, 0));
    }

    #[inline]
    fn place(&mut self, address: u64) -> Option<Place> {
        if !self.recent.0.contains(&address) {
            let Mapping { mapped, module } =
                self.mappings.iter().find(|it| it.mapped.code.contains(&address))?;
            self.recent = (mapped.code.clone(), mapped.base, *module);
        }
        Some(Place { module: self.recent.2, offset: address.wrapping_sub(self.recent.1) })
    }

    #[inline]
    fn slot(&mut self, place: Place) -> Option<&mut u32> {
        let (start, slots) = &mut self.slots[usize::from(place.module)];
        slots.get_mut(place.offset.wrapping_sub(*start) as usize)
    }

    #[inline]
    pub fn observe(&mut self, retired: &Retired) {
        let stack_before = std::mem::replace(&mut self.stack_pointer, retired.stack_pointer);
        let Some(place) = self.place(retired.instruction.ip()) else { return };
        let slot = match self.slot(place).copied() {
            None | Some(PLAIN) => return,
            Some(UNSEEN) => self.add_site(place, retired.instruction),
            Some(slot) => slot,
        };
        if let Some(index) = slot.checked_sub(FIRST_SITE) {
            self.observe_site(index as usize, retired.next, stack_before);
        }
    }

    fn observe_site(&mut self, index: usize, next: u64, stack_before: u64) {
        if self.sites[index].opens_stretch {
            self.stretch_frame = self.stretch_frame.max(Some(stack_before));
            self.last_in_stretch = Some(self.branches_run);
        }
        let flow = self.sites[index].flow;
        if flow == FlowControl::Next {
            return;
        }
        self.branches_run += 1;
        let (target, site) = (self.place(next), &mut self.sites[index]);
        if let Some(frame) = self.stretch_frame {
            (site.ran_inside, self.last_in_stretch) = (true, Some(self.branches_run));
            self.stretch_frame =
                Some(frame).filter(|_| flow != FlowControl::Return || self.stack_pointer <= frame);
        }
        if self.last_in_stretch.is_some() {
            site.ran_at.get_or_insert(self.branches_run);
        }
        match target {
            _ if is_direct(flow) => {}
            Some(target) => site.compressor.push(target),
            None => site.left_modules = true,
        }
    }

    #[cold]
    fn add_site(&mut self, place: Place, instruction: &Instruction) -> u32 {
        let module = self.catalog.module_of(place);
        let uses_secret =
            !self.catalog.is_named && module.moves_secret(place.offset) && leaves_frame(instruction);
        let opens_stretch =
            (uses_secret && module.role == Role::Other) || module.named_entries.contains(&place.offset);
        let flow = match instruction.flow_control() {
            _ if module.secure_jumps.contains(&place.offset) => FlowControl::Next,
            FlowControl::Call if !instruction.is_call_near() => FlowControl::Next,
            FlowControl::Interrupt | FlowControl::Exception | FlowControl::XbeginXabortXend => {
                FlowControl::Next
            }
            flow => flow,
        };
        let mut slot = PLAIN;
        if uses_secret || opens_stretch || flow != FlowControl::Next {
            slot = FIRST_SITE + self.sites.len() as u32;
            let (ran_at, ran_inside, compressor, left_modules) = Default::default();
            self.sites.push(SeenInstruction {
                place,
                flow,
                uses_secret,
                opens_stretch,
                ran_at,
                ran_inside,
                compressor,
                left_modules,
            });
        }
        *self.slot(place).expect("the caller found it") = slot;
        slot
    }

    pub fn finish(self) -> Recording {
        let mut recording = Recording::default();
        for site in self.sites {
            let is_crypto = match self.catalog.module_of(site.place).role {
                Role::Loader => false,
                _ if self.catalog.is_named => site.ran_inside,
                Role::CLibrary => site.uses_secret,
                Role::Other => site.ran_at.is_some() && site.ran_at <= self.last_in_stretch,
            };
            recording.crypto.extend(is_crypto.then_some(site.place));
            if site.flow != FlowControl::Next && !is_direct(site.flow) {
                recording
                    .branches
                    .insert(site.place, site.compressor.finish().filter(|_| !site.left_modules));
            }
        }
        recording
    }
}

/// Such a branch names its one target itself.
fn is_direct(flow: FlowControl) -> bool {
    matches!(flow, FlowControl::UnconditionalBranch | FlowControl::Call)
}

/// Registers hold stale secrets long after their use, and any function may spill them.
fn leaves_frame(instruction: &Instruction) -> bool {
    let names_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    let is_private =
        instruction.memory_base() == Register::RSP || instruction.segment_prefix() == Register::FS;
    instruction.is_string_instruction() || (names_memory && !is_private)
}

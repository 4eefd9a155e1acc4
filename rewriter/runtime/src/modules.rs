//! The rewritten modules that are loaded, and what their tables say about an address.

use core::fmt;
use core::sync::atomic::{AtomicU64, Ordering};

use tacit_abi::{ModuleHeader, ProgramHeader, Span};

use crate::stop::{Text, stop};
use crate::sys::{self, peek, symbol};

const MOST_MODULES: usize = 512;

/// A module's extent, up to its header. A zero `header` marks a free slot.
struct Slot {
    start: AtomicU64,
    header: AtomicU64,
}

static LOADED: [Slot; MOST_MODULES] =
    [const { Slot { start: AtomicU64::new(0), header: AtomicU64::new(0) } }; MOST_MODULES];

static LATEST: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

#[derive(Clone, Copy)]
pub struct Module {
    pub base: u64,
    pub header: ModuleHeader,
}

/// Needs the mappings lock. The header itself may not be mapped yet.
pub fn add(base: u64, header: &ModuleHeader) {
    let Some(slot) = LOADED.iter().find(|slot| slot.header.load(Ordering::Relaxed) == 0) else {
        stop!("more than {MOST_MODULES} modules are loaded");
    };
    slot.start.store(base + header.start, Ordering::Relaxed);
    slot.header.store(base + header.address, Ordering::Release);
    LATEST[0].store(base + header.start, Ordering::Relaxed);
    LATEST[1].store(Module { base, header: *header }.original_end(), Ordering::Relaxed);
}

pub fn forget(unmapped: Span) {
    for slot in LOADED.iter().filter(|slot| unmapped.contains(slot.start.load(Ordering::Relaxed))) {
        slot.header.store(0, Ordering::Release);
    }
}

pub fn containing(address: u64) -> Option<Module> {
    LOADED.iter().find_map(|slot| {
        let header = slot.header.load(Ordering::Acquire);
        (slot.start.load(Ordering::Relaxed)..header).contains(&address).then(|| Module::at(header))
    })
}

/// Whether `address` lies in the original part of the module that was added last.
pub fn is_being_mapped(address: u64) -> bool {
    let [start, end] = LATEST.each_ref().map(|bound| bound.load(Ordering::Relaxed));
    (start..end).contains(&address)
}

/// The program. The rewriter stores the distance to its header in the runtime's first word.
pub fn program() -> (Module, ProgramHeader) {
    let image = symbol!("tacit_image");
    let header = image + peek::<u64>(image);
    (Module::at(header), peek(header + size_of::<ModuleHeader>() as u64))
}

impl Module {
    fn at(address: u64) -> Self {
        let header: ModuleHeader = peek(address);
        Self { base: address - header.address, header }
    }

    pub fn bytes(&self, span: Span) -> &'static [u8] {
        sys::bytes_at(self.base + span.start, span.len)
    }

    pub fn in_text(&self, address: u64) -> bool {
        self.header.text.contains(address - self.base)
    }

    pub fn is_constant(&self, address: u64) -> bool {
        !self.header.writable.contains(address - self.base)
    }

    /// The end of the original's last writable segment.
    pub fn original_end(&self) -> u64 {
        self.base + self.header.writable.start + self.header.writable.len
    }

    pub fn in_code(&self, address: u64) -> bool {
        self.header.code.contains(address - self.base)
    }

    /// The rewritten copy of the original code at `address`, if control may enter there.
    pub fn copy_of(&self, address: u64) -> Option<u64> {
        let index = address - self.base - self.header.text.start;
        let offset: u32 = peek(self.base + self.header.jump_table + 4 * index);
        (offset != 0).then(|| self.base + self.header.code.start + u64::from(offset))
    }

    /// Whether data and masks agree when rewritten code is about to run the instruction at `address`.
    pub fn is_safe_point(&self, address: u64) -> bool {
        let index = address - self.base - self.header.code.start;
        peek::<u8>(self.base + self.header.safe_points + index / 8) >> (index % 8) & 1 != 0
    }
}

/// An address, printed as module and offset where it has one.
pub struct Place(pub u64);

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match containing(self.0) {
            Some(module) => {
                write!(out, "{}+{:#x}", Text(module.bytes(module.header.name)), self.0 - module.base)
            }
            None => write!(out, "{:#x}", self.0),
        }
    }
}

pub fn stop_at_undiscovered(address: u64) -> ! {
    stop!(
        "control reached {}, which was not rewritten; harden again after training on this input",
        Place(address)
    )
}

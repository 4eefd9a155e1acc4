//! Remembers which pages are shared with other processes, with one byte for each page.
//!
//! Anonymous ones have shared masks. Pages of a file have none, as its other readers know no masks.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::stop::stop;
use crate::sys::{self, PAGE, peek, poke};

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Sharing {
    Private,
    Anonymous,
    ReadOnlyFile,
    WritableFile,
}

impl Sharing {
    pub fn file(protection: u64) -> Self {
        if protection & sys::PROT_WRITE != 0 { Self::WritableFile } else { Self::ReadOnlyFile }
    }

    pub fn is_file(self) -> bool {
        matches!(self, Self::ReadOnlyFile | Self::WritableFile)
    }
}

const PAGES: u64 = (1 << 47) / PAGE;
/// Zero until the first shared mapping.
static TABLE: AtomicU64 = AtomicU64::new(0);

pub fn of(address: u64) -> Sharing {
    match TABLE.load(Relaxed) {
        0 => Sharing::Private,
        table => peek(table + address / PAGE % PAGES),
    }
}

pub fn is_file(address: u64) -> bool {
    of(address).is_file()
}

/// Calls `visit` with each run of pages in a range that are shared in the same way.
pub fn runs(start: u64, len: u64, mut visit: impl FnMut(u64, u64, Sharing)) {
    if TABLE.load(Relaxed) == 0 {
        return visit(start, len, Sharing::Private);
    }
    let (mut at, end) = (start, start + len);
    while at < end {
        let sharing = of(at);
        let next = (at..end).step_by(PAGE as usize).find(|&page| of(page) != sharing).unwrap_or(end);
        visit(at, next - at, sharing);
        at = next;
    }
}

/// Needs the mappings lock.
pub fn record(start: u64, len: u64, sharing: Sharing) {
    if TABLE.load(Relaxed) == 0 {
        if sharing == Sharing::Private {
            return;
        }
        let Some(table) = sys::map_zeros(0, PAGES, sys::READ_WRITE, sys::MAP_PRIVATE) else {
            stop!("cannot track shared mappings under strict overcommit; set vm.overcommit_memory to 0");
        };
        TABLE.store(table, Relaxed);
    }
    for page in (start..start + len).step_by(PAGE as usize).filter(|&page| of(page) != sharing) {
        poke(TABLE.load(Relaxed) + page / PAGE, sharing);
    }
}

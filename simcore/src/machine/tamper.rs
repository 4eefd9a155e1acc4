//! What fault injection needs of the machine: to change any byte, and to notice the kernel's use of it.

use std::ops::Range;

use super::memory::WRITE;
use super::{Machine, Trap};

/// While it is armed, copies to or from its ranges fail.
#[derive(Default)]
pub struct Tripwire {
    ranges: Vec<Range<u64>>,
    tripped: Option<u64>,
}

impl Tripwire {
    pub fn arm(&mut self, ranges: Vec<Range<u64>>) {
        self.ranges = ranges;
    }

    /// Returns the start of the first range that was touched.
    pub fn disarm(&mut self) -> Option<u64> {
        self.ranges.clear();
        self.tripped.take()
    }

    #[inline]
    pub(super) fn check(&mut self, address: u64, len: usize) -> Result<(), Trap> {
        let overlaps =
            |it: &&Range<u64>| address.max(it.start) < address.saturating_add(len as u64).min(it.end);
        let Some(range) = self.ranges.iter().find(overlaps) else { return Ok(()) };
        Err(Trap::Protected(*self.tripped.get_or_insert(range.start)))
    }
}

impl Machine {
    /// Changes bytes within one readable page, whatever its protection. Nothing may be in flight.
    pub fn overwrite(&mut self, address: u64, bytes: &[u8]) {
        let memory = &mut self.process.memory;
        let Some((start, region)) = memory.region_at(address) else { return };
        let (range, protection) = (start..region.end, region.protection);
        memory.protect(range.clone(), protection | WRITE);
        // No file of the host may change.
        memory
            .make_private(address)
            .and_then(|()| memory.write(address, bytes))
            .expect("the page was readable, and is now writable");
        memory.protect(range, protection);
        self.note_changed_code();
    }

    /// The address and size of what the instruction at `pc` would load.
    pub fn operand(&mut self) -> Option<(u64, u16)> {
        let code = self.fetch(self.thread.pc).ok()?;
        let decoded = &self.code[code];
        decoded.loads.then(|| (decoded.address.resolve(&self.thread.cpu), decoded.size.into()))
    }

    /// Shows that to the tripwire.
    pub fn touch_operand(&mut self) {
        if let Some((address, size)) = self.operand() {
            // The tripwire remembers.
            let _ = self.process.memory.tripwire.check(address, size.into());
        }
    }
}

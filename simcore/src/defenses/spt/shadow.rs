//! The shadow L1: which bytes of the recently used lines are public. All other memory is secret.

use crate::config::Cache;
use crate::machine::Access;
use crate::memory::{LINE, lines_of};
use crate::sets::Sets;

pub struct Shadow {
    /// A bit for each byte.
    lines: Sets<u64>,
    entries: u32,
    ways: u32,
    is_empty: bool,
}

/// Each line that an access touches, with a bit for each of its bytes there.
fn parts(access: Access) -> impl Iterator<Item = (u64, u64)> {
    lines_of(access).filter(move |_| access.size != 0).map(move |line| {
        let (start, end) = (access.address.max(line * LINE), access.end().min((line + 1) * LINE));
        (line, u64::MAX >> (LINE - (end - start)) << (start % LINE))
    })
}

impl Shadow {
    pub fn new(l1d: &Cache) -> Self {
        let entries = l1d.kilobytes * (1024 / LINE as u32);
        Self { lines: Sets::new(entries, l1d.ways), entries, ways: l1d.ways, is_empty: true }
    }

    pub fn is_public(&mut self, access: Access) -> bool {
        parts(access).all(|(line, bytes)| self.lines.peek(line).is_some_and(|public| bytes & !*public == 0))
    }

    /// A load whose result the program showed makes its bytes public.
    pub fn load(&mut self, access: Access, was_shown: bool) {
        self.update(access, |public, bytes| if was_shown { public | bytes } else { public });
    }

    pub fn store(&mut self, access: Access, is_public: bool) {
        self.update(access, |public, bytes| if is_public { public | bytes } else { public & !bytes });
    }

    fn update(&mut self, access: Access, change: impl Fn(u64, u64) -> u64) {
        self.is_empty = false;
        for (line, bytes) in parts(access) {
            match self.lines.touch(line) {
                Some(public) => *public = change(*public, bytes),
                None => drop(self.lines.insert(line, change(0, bytes))),
            }
        }
    }

    pub fn clear(&mut self) {
        if !std::mem::replace(&mut self.is_empty, true) {
            self.lines = Sets::new(self.entries, self.ways);
        }
    }
}

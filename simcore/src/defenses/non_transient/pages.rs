//! The kernel's part: sets the non-transient bit of pages, as the program's record and its calls ask.

use std::ops::Range;

use tacit_hints::Hints;
use tacit_hints::non_transient::SecretMemory;

use crate::error::{Error, Result};
use crate::machine::{FIRST_STACK, MappedModule, Notice};
use crate::memory::Page;
use crate::pipeline::{Core, Figure};
use crate::tag::Tag;

/// On a page: it is non-transient. On a register or a store: it may hold a secret.
pub const TAINT: u32 = 1 << 8;

pub fn is_tainted(tag: Tag) -> bool {
    tag.bits & TAINT != 0
}

pub struct Pages {
    /// What a marked page's translation says.
    marked: Page,
    ranges: u64,
    has_secrets: bool,
}

impl Pages {
    pub fn new(marked: Page) -> Self {
        Self { marked, ranges: 0, has_secrets: false }
    }

    pub fn has_secrets(&self) -> bool {
        self.has_secrets
    }

    fn mark(&mut self, core: &mut Core, range: Range<u64>) {
        core.memory.tlbs.mark(range, self.marked);
        self.ranges += 1;
    }

    /// Marks what a loader can. Libraries, the heap and masks are left to the start-up code.
    pub fn load(&mut self, core: &mut Core, module: &MappedModule, file: &[u8]) -> Result<()> {
        let record = Hints::read(file).and_then(|hints| hints.get::<SecretMemory>());
        let record =
            record.map_err(|error| Error::Defense(format!("{} {error}", module.path().display())))?;
        let Some(record) = record.filter(|record| !record.is_empty()) else { return Ok(()) };
        (self.has_secrets, core.machine.is_watched) = (true, true);
        let placed = |range: &Range<u64>| module.base + range.start..module.base + range.end;
        let program = &record.modules[0];
        program.pages.iter().for_each(|pages| self.mark(core, placed(pages)));
        if record.all_other_memory {
            self.mark(core, 0..placed(&program.extent).start);
            self.mark(core, placed(&program.extent).end..FIRST_STACK.end);
        } else if record.stacks {
            self.mark(core, FIRST_STACK);
        }
        Ok(())
    }

    pub fn follow(&mut self, core: &mut Core, notice: &Notice) {
        match notice {
            Notice::NonTransient(range) => self.mark(core, range.clone()),
            Notice::Remapped { old, new } => {
                let page = core.memory.tlbs.page_at(*old);
                if page.uncacheable || is_tainted(page.tag) {
                    self.mark(core, new.clone());
                }
            }
            _ => {}
        }
    }

    pub fn facts(&self) -> Vec<Figure> {
        vec![("marked_ranges".into(), self.ranges)]
    }
}

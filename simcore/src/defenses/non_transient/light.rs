//! ConTExT-light: marked pages are uncacheable, as the kernel module makes them. Registers have no taint.

use super::pages::Pages;
use crate::error::Result;
use crate::machine::{CodeId, MappedModule};
use crate::memory::Page;
use crate::pipeline::{Core, Defense, Figure, InstructionId};

pub struct Light {
    pages: Pages,
    uncached_loads: u64,
    uncached_stores: u64,
}

impl Light {
    pub fn new() -> Self {
        let pages = Pages::new(Page { uncacheable: true, ..Page::default() });
        Self { pages, uncached_loads: 0, uncached_stores: 0 }
    }

    fn follow_kernel(&mut self, core: &mut Core) {
        core.machine.take_notices().iter().for_each(|notice| self.pages.follow(core, notice));
    }
}

impl Defense for Light {
    fn name(&self) -> &'static str {
        "context-light"
    }

    fn module_mapped(&mut self, core: &mut Core, module: &MappedModule, file: &[u8]) -> Result<()> {
        // As the kernel module does, it serves any program that asks.
        core.machine.is_watched = true;
        self.pages.load(core, module, file)
    }

    fn watches_skipped(&self) -> bool {
        true
    }

    fn skipped(&mut self, core: &mut Core, _: CodeId) -> Result<()> {
        self.follow_kernel(core);
        Ok(())
    }

    fn committed(&mut self, core: &mut Core, id: InstructionId) -> Result<()> {
        let instruction = &core.instructions[id];
        self.uncached_loads += u64::from(instruction.loaded.page.uncacheable);
        self.uncached_stores +=
            u64::from(instruction.store.size != 0 && core.store_queue[instruction.store_id].page.uncacheable);
        self.follow_kernel(core);
        Ok(())
    }

    fn counters(&self) -> Vec<Figure> {
        vec![("uncached_loads".into(), self.uncached_loads), ("uncached_stores".into(), self.uncached_stores)]
    }

    fn facts(&self) -> Vec<Figure> {
        self.pages.facts()
    }
}

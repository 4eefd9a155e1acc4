//! Adds a module's dual-path code and its data to the file, beside the original code.

use rustc_hash::FxHashMap;
use tacit_elf::{Editor, PAGE};
use tacit_hints::{DualPath, SecureJump};

use crate::error::ModuleFailure;
use crate::lower::Diverted;
use crate::lower::assembler::Label;
use crate::lower::dual_path::{Emitter, Version, data};
use crate::plan::Detours;

/// One module's new code, and the file that it goes into.
pub struct Addition<'a> {
    pub editor: Editor<'a>,
    pub detours: &'a Detours<'a>,
    pub diverted: Vec<Diverted>,
    pub emitter: Emitter<'a>,
}

impl Addition<'_> {
    /// The code follows the data, which grows with each import.
    fn address_of(&self, label: Label) -> u64 {
        let data_len = data::IMPORTS + data::IMPORT_BYTES * self.emitter.imports.len() as u64;
        (self.emitter.data + data_len).next_multiple_of(PAGE) + self.emitter.asm.offset_of(label) as u64
    }

    /// The parts of the code, each with the address that it was copied from.
    fn parts(&self) -> impl Iterator<Item = (std::ops::Range<usize>, u64)> {
        let detours = self.diverted.iter().map(|detour| (detour.extent.clone(), detour.original));
        detours.chain(self.emitter.copied.iter().cloned())
    }

    pub fn is_empty(&self) -> bool {
        self.parts().next().is_none()
    }

    /// How far each copy of a callee lies from its original.
    pub fn distances(&self) -> impl Iterator<Item = (Version, u64)> {
        let copies = self.emitter.copies.iter();
        copies.map(|(&version, &label)| (version, self.address_of(label) - version.entry.address))
    }

    /// The rewritten file and its hints. `name` gives the function at an original address.
    pub fn link(
        mut self,
        distances: &FxHashMap<Version, u64>,
        name: impl Fn(u64) -> Option<String>,
    ) -> Result<(Vec<u8>, DualPath), ModuleFailure> {
        let mut data = vec![0; data::IMPORTS as usize];
        for (symbol, version) in &self.emitter.imports {
            self.editor.bind_import(self.emitter.data + data.len() as u64, *symbol);
            data.extend([0, distances[version]].into_iter().flat_map(u64::to_le_bytes));
        }
        self.editor.add_data(&data);
        let start =
            super::detours::add_code(&mut self.editor, &self.emitter.asm, self.detours, &self.diverted)?;

        let parts: Vec<_> = self.parts().collect();
        let routines_len = parts.first().map_or(0, |(range, _)| range.start as u64);
        self.editor.name_function("tacit.dual_path".into(), start, routines_len);
        for (range, original) in parts {
            let name = format!("{}.dual_path", name(original).unwrap_or_else(|| format!("{original:#x}")));
            self.editor.name_function(name, start + range.start as u64, range.len() as u64);
        }

        let jumps = self.emitter.secure_jumps.iter();
        let jumps = jumps.map(|&(label, original)| SecureJump { address: self.address_of(label), original });
        let ends = self.emitter.joins.iter().map(|&label| self.address_of(label));
        let hints = DualPath { jumps: jumps.collect(), ends: ends.collect() };
        Ok((self.editor.finish()?, hints))
    }
}

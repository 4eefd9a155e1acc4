//! Finished code, which can go at any address. It takes far less memory than the assembler that made it.

use super::{Assembler, Label, Target};

/// A 32-bit field for the distance to something outside the code.
struct Reference {
    field: u32,
    instruction_end: u32,
    target: Target,
}

pub struct Relocatable {
    /// The hot code, and then the cold.
    bytes: Box<[u8]>,
    references: Box<[Reference]>,
}

impl Reference {
    /// `target` counts from the start of `code`.
    fn fill(&self, code: &mut [u8], target: u64) {
        let distance = (target as u32).wrapping_sub(self.instruction_end);
        code[self.field as usize..][..4].copy_from_slice(&distance.to_le_bytes());
    }
}

impl Assembler {
    /// `local` gives the label of each target that lies in this code.
    pub fn finish(&self, local: impl Fn(Target) -> Option<Label>) -> Relocatable {
        let (mut bytes, mut references) = (self.buffers.concat(), Vec::new());
        for fixup in &self.fixups {
            let [field, instruction_end] =
                [fixup.field, fixup.instruction_end].map(|at| self.offset(fixup.heat, at) as u32);
            let reference = Reference { field, instruction_end, target: fixup.target };
            match if let Target::Label(label) = fixup.target { Some(label) } else { local(fixup.target) } {
                Some(label) => reference.fill(&mut bytes, self.offset_of(label) as u64),
                None => references.push(reference),
            }
        }
        Relocatable { bytes: bytes.into(), references: references.into() }
    }
}

impl Relocatable {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Writes the code, which will run at `address`, to the start of `out`. `resolve` gives the address of each
    /// target outside it.
    pub fn link(&self, out: &mut [u8], address: u64, resolve: impl Fn(Target) -> u64) {
        out[..self.len()].copy_from_slice(&self.bytes);
        self.references.iter().for_each(|it| it.fill(out, resolve(it.target).wrapping_sub(address)));
    }
}

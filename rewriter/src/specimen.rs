//! A small library, assembled for a unit test.

use std::io::Write;
use std::process::{Command, Stdio};

use tacit_profile::{Block, Module as Trained};

use crate::facts::Facts;

/// `function NAME` and `end NAME` enclose a function that has a symbol and an unwind entry.
const PRELUDE: &str = r"
    .intel_syntax noprefix
    .macro function name
    .type \name, @function
    \name: .cfi_startproc
    .endm
    .macro end name
    .cfi_endproc
    .size \name, . - \name
    .endm
    .text
";

pub struct Specimen(Vec<u8>);

impl Specimen {
    /// From assembly in Intel's syntax, in which `;` separates statements.
    pub fn assemble(source: &str) -> Self {
        let output = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let mut compiler = Command::new("cc")
            .args(["-shared", "-nostdlib", "-Wl,--eh-frame-hdr,-z,noexecstack", "-x", "assembler", "-", "-o"])
            .arg(&output)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        writeln!(compiler.stdin.take().unwrap(), "{PRELUDE}{source}").unwrap();
        assert!(compiler.wait().unwrap().success(), "cannot assemble:\n{source}");
        Self(std::fs::read(output).unwrap())
    }

    pub fn facts(&self) -> Facts<'_> {
        Facts::of(&self.0, std::iter::empty(), false).unwrap()
    }
}

/// Questions by label.
impl Facts<'_> {
    pub fn address(&self, label: &str) -> u64 {
        let symbol = self.symbols().find(|symbol| symbol.name == label.as_bytes());
        symbol.unwrap_or_else(|| panic!("there is no label {label}")).address
    }

    pub fn is_code(&self, label: &str) -> bool {
        self.graph.index_of(self.address(label)).is_some()
    }

    pub fn index(&self, label: &str) -> usize {
        self.graph.index_of(self.address(label)).unwrap_or_else(|| panic!("no code was found at {label}"))
    }

    pub fn block(&self, label: &str) -> usize {
        self.graph.block_containing(self.index(label))
    }

    pub fn function(&self, label: &str) -> usize {
        self.graph.blocks[self.block(label)].function
    }

    /// A training run through the blocks that hold `ran`, in which the instructions at `stores` wrote a secret.
    pub fn training(&self, ran: &[&str], stores: &[&str]) -> Trained {
        Trained {
            blocks: ran.iter().map(|label| self.run_of(self.block(label))).collect(),
            secret_stores: stores.iter().map(|label| (self.address(label), 1)).collect(),
            ..Trained::default()
        }
    }

    /// A block as a profile lists it.
    pub fn run_of(&self, block: usize) -> (u64, Block) {
        let start = self.graph.address_of(block);
        let bytes = (self.graph.last_of(&self.graph.blocks[block]).next_ip() - start) as u32;
        (start, Block { bytes, runs: 100 })
    }
}

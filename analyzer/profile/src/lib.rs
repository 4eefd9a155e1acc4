//! What training learned about a program: the analyzer writes it, the rewriter reads it.
//!
//! Every address is an ELF virtual address in its module, as `objdump` prints it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// How often each instruction did something, by its address.
pub type SiteCounts = BTreeMap<u64, u64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The canonical path of the program that training started.
    pub program: PathBuf,
    /// Every ELF file that its processes mapped as code, the program and loader included.
    pub modules: Vec<Module>,
    /// Numbers of the system calls that wrote a secret into the program's memory.
    pub secret_syscalls: BTreeSet<u32>,
    /// Secrets that sit in memory without any store or system call writing them, such as a mapped
    /// key file, described for the user. Masking cannot cover their first copy.
    pub unmasked_sources: BTreeSet<String>,
    /// Other programs that training saw executed. They are not part of this profile.
    pub executed_programs: BTreeSet<PathBuf>,
    /// Whether a second thread ran.
    pub threaded: bool,
    /// Whether code ran outside every module and the vDSO.
    pub ran_generated_code: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// The canonical path.
    pub path: PathBuf,
    /// The paths under which the loader opened the file, symbolic links unresolved.
    pub opened_as: BTreeSet<PathBuf>,
    /// SHA-256 of the file, in lower-case hex.
    pub sha256: String,
    /// Executed runs of instructions, by start address. They may overlap.
    pub blocks: BTreeMap<u64, Block>,
    /// Instructions that wrote a secret to memory, by the wide taint.
    pub secret_stores: SiteCounts,
    /// Instructions that read a secret from memory, by the wide taint.
    pub secret_loads: SiteCounts,
    /// Branches whose condition or target was secret, by the narrow taint.
    pub secret_branches: SiteCounts,
    /// Memory accesses whose address was secret, by the narrow taint.
    pub secret_addresses: SiteCounts,
    /// Plain stores that wrote a word which a locked instruction or a futex call had used.
    pub atomic_stores: BTreeSet<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub bytes: u32,
    pub runs: u64,
}

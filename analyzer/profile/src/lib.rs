//! What training learned about a program: the analyzer writes it, the rewriter reads it.
//!
//! Every address is an ELF virtual address in its module, as `objdump` prints it.

mod coverage;
mod findings;
mod merge;
mod record;
mod storage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use coverage::Coverage;
pub use findings::{Finding, Kind, Onset, Place, Quantity, StackId, consolidate};
pub use record::{Conduct, Record};

/// How often each instruction did something, by its address.
pub type SiteCounts = BTreeMap<u64, u64>;

/// What training saw of a program and its libraries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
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
    /// How many forked processes died of a signal that neither the program nor tacit sent them.
    pub crashed_workers: u64,
    /// The calls in progress at findings and onsets, innermost first.
    pub stacks: Vec<Vec<Place>>,
    /// Where a secret first reached a length, a pointer or the like.
    pub onsets: Vec<Onset>,
    /// Where secrets have been outside the modules' own pages, by the wide taint.
    pub secret_areas: BTreeSet<Area>,
}

/// A kind of memory that belongs to no module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Area {
    /// Of any thread. The first thread's holds the arguments and the environment.
    Stack,
    /// Blocks from the allocator.
    Heap,
    /// The first thread's thread-local variables.
    ThreadStorage,
    /// What the program maps for itself.
    Mappings,
}

/// What training saw of one ELF file. Addresses are the file's own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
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
    /// By address, then kind.
    pub findings: Vec<Finding>,
    /// Blocks that computed on a secret, by the narrow taint, and the calls and jumps that led there.
    pub reached_by_secret: BTreeSet<u64>,
    /// Its pages that have held a secret, by the wide taint.
    pub secret_pages: BTreeSet<u64>,
    /// Calls that were given a heap block, and whether any of their blocks has held a secret.
    pub allocations: BTreeMap<u64, bool>,
}

/// Instructions that ran one after another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Block {
    /// The length of their code.
    pub bytes: u32,
    /// How often they ran.
    pub runs: u64,
}

/// Each message is one line: the cause, then the remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error("cannot read the profile {}: {cause}; check the path", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write the profile {}: {cause}; choose a file in a writable folder", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{} is not a profile; make one with `tacit analyze`", .0.display())]
    NotAProfile(PathBuf),
    #[error("the profile {} is damaged ({detail}); make a new one with `tacit analyze`", path.display())]
    Damaged { path: PathBuf, detail: String },
    #[error("the profile {} has version {version}, which this tacit cannot read; upgrade tacit, or make a new profile", path.display())]
    Version { path: PathBuf, version: u64 },
    #[error("{} is larger than any profile ({} MiB, or {} objects and lists); make one with `tacit analyze`", .0.display(), storage::MAX_BYTES >> 20, storage::MAX_CONTAINERS)]
    TooLarge(PathBuf),
    #[error("{} exists and is not a profile; remove it, or choose another name", .0.display())]
    WouldOverwrite(PathBuf),
    #[error("the profiles are of different programs, {} and {}; keep one profile for each", .0.display(), .1.display())]
    OtherProgram(PathBuf, PathBuf),
    #[error("{} has changed since the profile was made; train again from the start", .0.display())]
    ModuleChanged(PathBuf),
    #[error("cannot read {}, which the profile lists: {cause}; restore it, or train again", path.display())]
    ModuleUnreadable { path: PathBuf, cause: io::Error },
}

impl Profile {
    /// What training could not analyse, as sentences for the user.
    pub fn gaps(&self) -> Vec<String> {
        let executed = self.executed_programs.iter();
        let mut gaps: Vec<String> = executed
            .map(|it| format!("Not analysed: {}, which the program executed.", it.display()))
            .collect();
        if self.ran_generated_code {
            gaps.push("Not in the profile: code that the program generated while it ran.".into());
        }
        if self.crashed_workers > 0 {
            gaps.push(format!(
                "Cut short: {} of the program's forked processes died of a signal. Check that it runs without tacit.",
                self.crashed_workers
            ));
        }
        gaps
    }

    /// Fails unless every module's file is still the one that training saw.
    pub fn check_modules_unchanged(&self) -> Result<(), Error> {
        self.modules.iter().try_for_each(Module::check_unchanged)
    }
}

impl Module {
    /// Fails unless the file is still the one that training saw.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        let path = &self.path;
        let unreadable = |cause| Error::ModuleUnreadable { path: path.clone(), cause };
        // Reading a device or a pipe might never end.
        if !fs::metadata(path).map_err(unreadable)?.is_file()
            || sha256_hex(&fs::read(path).map_err(unreadable)?) != self.sha256
        {
            return Err(Error::ModuleChanged(path.clone()));
        }
        Ok(())
    }
}

/// SHA-256 in lower-case hex, as profiles and manifests give it.
pub fn sha256_hex(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

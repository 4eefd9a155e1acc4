//! The trace file: a header, compressed chunks of each thread's events, and an index at the end.

mod events;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use serde::{Deserialize, Serialize};

pub use events::{BlockWrite, Event, Outcome, Step};
pub use reader::{Events, Trace, is_trace};
pub use writer::Writer;

const MAGIC: [u8; 8] = *b"TACITWRT";
const VERSION: u32 = 1;
/// In a chunk's header, in place of a thread.
const INDEX_CHUNK: u32 = u32::MAX;
/// Before compression.
const MAX_CHUNK_BYTES: usize = 256 << 10;
const MAX_INDEX_BYTES: usize = 256 << 20;
const MAX_MODULES: usize = 4096;

/// A position in [`Index::sites`].
pub type SiteId = u32;

/// What a trace says about its run as a whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Index {
    /// The program comes first.
    pub modules: Vec<Module>,
    /// The instructions that its events name.
    pub sites: Vec<Site>,
    /// Its threads and processes.
    pub threads: Vec<Thread>,
    /// How many ran, in all threads.
    pub instructions: u64,
    /// Writes of blocks: a store that touches two counts twice.
    pub writes: u64,
    /// The addresses of the first instruction and the first stack. Equal ones mean equal layouts.
    pub layout: [u64; 2],
    /// Whether the program was shown a clock that repeats from run to run.
    pub has_fixed_clock: bool,
    /// Whether taint analysis of the same run filled in [`Site::stores_secret`].
    pub knows_secrets: bool,
    /// Whether the program, as opposed to Tacit's runtime, asked the kernel for random numbers.
    pub drew_random_numbers: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Module {
    /// The file's name, without its folder.
    pub name: String,
    /// Where the file was, for source lines.
    pub path: String,
    pub sha256: String,
    /// Of the file that this one was hardened from.
    pub source_sha256: Option<String>,
}

/// An instruction. In hardened code, the whole template that stands for one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Site {
    pub module: usize,
    /// The ELF address in the original module; for the runtime, in the hardened one.
    pub offset: u64,
    pub function: Option<String>,
    pub in_runtime: bool,
    pub stores_secret: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loads: Option<Loads>,
}

/// The cache lines from which one instruction loaded, in order, as two digests.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Loads {
    pub count: u64,
    /// Of those in a module's own file, which stay in place whatever happens to the heap.
    pub in_modules: u32,
    pub elsewhere: u32,
}

impl Loads {
    pub fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.in_modules = self.in_modules.wrapping_add(other.in_modules);
        self.elsewhere = self.elsewhere.wrapping_add(other.elsewhere);
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Thread {
    /// `1` is the first; `1.2` is the second thread or process that `1` started.
    pub name: String,
    pub chunks: usize,
}

impl Index {
    /// Whether any module of the run was masked.
    pub fn is_hardened(&self) -> bool {
        self.modules.iter().any(|module| module.source_sha256.is_some())
    }
}

impl Module {
    /// The same for a module and its hardened copy.
    pub fn identity(&self) -> &str {
        self.source_sha256.as_deref().unwrap_or(&self.sha256)
    }
}

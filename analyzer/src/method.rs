//! How a run is analysed, apart from what is run and what is secret.

use std::path::Path;

use tacit_pintools::{ExecutableMemory, Setup};
use tacit_platform::cpuid::Level;

/// The default is what hardening needs: the processor that a masked program sees, and only the program itself.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Method {
    /// Whether the program may make memory executable.
    pub executable_memory: ExecutableMemory,
    /// The program is shown no feature beyond this level.
    pub level: Level,
    /// Follows taint only by the byte. That is quicker, and gives the same secret stores, but more false findings.
    pub is_coarse: bool,
    /// Valgrind's requests return what they would under memcheck.
    pub answers_as_memcheck: bool,
    /// The programs that this one starts are analysed too.
    pub follows_exec: bool,
    /// The run is stopped once the tracer has sent so many words, of which an instruction takes up to one.
    pub most_words: Option<u64>,
}

impl Method {
    pub(crate) fn setup(&self) -> Setup {
        let mut setup = Setup::default();
        setup.executable_memory = self.executable_memory;
        setup.level = self.level;
        setup.captures_operands = !self.is_coarse;
        setup.answers_as_memcheck = self.answers_as_memcheck;
        setup
    }
}

/// The highest level that this processor has.
pub fn host_level() -> Level {
    // The tracer captures opmasks and vectors with instructions of all three.
    if is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
    {
        Level::Avx512
    } else if is_x86_feature_detected!("avx2") {
        Level::Avx2
    } else if is_x86_feature_detected!("aes") {
        Level::AesNi
    } else if is_x86_feature_detected!("sse4.2") {
        Level::Sse4
    } else {
        Level::Sse2
    }
}

/// Whether the program at this canonical path is a shell, which only starts others.
pub fn is_shell(program: &Path) -> bool {
    const SHELLS: [&str; 11] =
        ["sh", "ash", "dash", "bash", "zsh", "ksh", "ksh93", "mksh", "tcsh", "fish", "busybox"];
    program.file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell))
}

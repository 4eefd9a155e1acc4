//! The result of `tacit check`. The field names are the keys of its JSON.

use serde::Serialize;
use tacit_profile::Kind;
use tacit_writes::Weakness;

/// All that one check found.
#[derive(Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Of this format.
    pub version: u32,
    /// The hardened program.
    pub program: String,
    /// How its result compares with the original's.
    pub results: Results,
    /// One for each secret.
    pub secrets: Vec<SecretVerdict>,
    /// The leaks that masking does not hide.
    pub timing: Vec<TimingLeak>,
    /// Whether the folder claims to have none.
    pub is_constant_time: bool,
    /// What could not be checked. Any of it fails the check.
    pub unchecked: Vec<String>,
    /// How the folder differs from its manifest, and what lies outside this check.
    pub notes: Vec<String>,
}

/// How the two programs' standard output and exit status compare.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Results {
    /// Both are the same.
    Same,
    /// The original's output varies from run to run, as a randomised signature does. The status is the same.
    SameStatus,
    /// The driver succeeded against both.
    Driven,
    /// They differ.
    Different,
}

/// Whether a secret's writes show in the ciphertext.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// Every write of it gave each block at least 32 fresh bits.
    Safe,
    /// Some write did not, or a copy of it lies plain.
    Open,
    /// The run did not use it, or did not finish.
    Unchecked,
}

/// What became of one secret.
#[derive(Serialize)]
#[non_exhaustive]
pub struct SecretVerdict {
    /// As messages describe it.
    pub name: String,
    /// In one word.
    pub verdict: Verdict,
    /// How many writes held something made from it.
    pub writes: u64,
    /// Those of the algorithm come first.
    pub open: Vec<OpenSite>,
    /// Where it lies without a mask, although no store put it there.
    pub plain_copies: Vec<String>,
}

/// An instruction of an original module.
#[derive(Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Site {
    /// The file's name.
    pub module: String,
    /// Its address in that file.
    pub offset: u64,
    /// The function that holds it, if that has a symbol.
    pub function: Option<String>,
    /// Its file and line, if there is debug information.
    pub source: Option<String>,
}

/// Which work an instruction was doing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Part {
    /// Anything but the following.
    Algorithm,
    /// Reading or writing an encoding, as of a key.
    Parsing,
    /// Buffering what the program prints, such as a signature. The kernel is given that plain in any case, so
    /// such a site fails no check.
    Output,
}

/// An instruction that wrote a secret without fresh bits.
#[derive(Serialize)]
#[non_exhaustive]
pub struct OpenSite {
    /// Which one.
    #[serde(flatten)]
    pub site: Site,
    /// What it lacked.
    pub weakness: Weakness,
    /// What it was doing.
    pub part: Part,
    /// How often it wrote the secret.
    pub writes: u64,
}

/// A branch, an address or a latency that depends on a secret.
#[derive(Serialize)]
#[non_exhaustive]
pub struct TimingLeak {
    /// The instruction.
    #[serde(flatten)]
    pub site: Site,
    /// Which of the three.
    pub kind: Kind,
    /// What it was doing.
    pub part: Part,
    /// The secrets that reached it.
    pub secrets: Vec<String>,
}

impl Outcome {
    /// Whether the check passes. Timing leaks count only if they are of a kind in `fail_on`. If that is empty, all do in a
    /// constant-time folder.
    pub fn holds(&self, fail_on: &[Kind]) -> bool {
        self.results != Results::Different
            && self.unchecked.is_empty()
            && self.secrets.iter().all(|secret| secret.verdict == Verdict::Safe)
            && self.timing.iter().all(|leak| {
                if fail_on.is_empty() { !self.is_constant_time } else { !fail_on.contains(&leak.kind) }
            })
    }
}

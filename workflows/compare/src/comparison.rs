//! The result of `tacit compare`. The field names are the keys of its JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::candidates::Leak;

/// How many sites there are of each kind that analysis finds.
pub type Sites = BTreeMap<Leak, usize>;

/// What leaks in a program, and what each defence does about it.
#[derive(Serialize)]
pub struct Comparison {
    /// Of this format.
    pub version: u32,
    /// As the user named it.
    pub program: String,
    /// `None` if the model cannot run the program.
    pub core: Option<String>,
    /// Before any defence.
    pub leaks: Sites,
    /// One for each that was considered.
    pub defenses: Vec<Row>,
    /// What limits the result.
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct Row {
    pub name: &'static str,
    /// Why the defence was not applied. The other fields are then empty.
    pub skipped: Option<String>,
    /// Each kind that it answers, with the number of sites closed if analysis counts them.
    pub closes: BTreeMap<Leak, Option<usize>>,
    pub left: Sites,
    pub output: Option<Output>,
    /// Wall time on this machine, over the original's.
    pub native_slowdown: Option<f64>,
    /// Cycles on the model, over the original's on the plain core.
    pub simulated_slowdown: Option<f64>,
    pub checks: Vec<Check>,
    /// The views that were to be checked with two secrets, and could not be.
    pub unchecked: Vec<View>,
    /// What the defence says it leaves unprotected, and what could not be measured.
    pub remarks: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Output {
    Same,
    Changed,
    /// The program's output varies from run to run, and the model could not hold it still.
    Unchecked,
}

/// What two runs with different secrets show.
#[derive(Serialize)]
pub struct Check {
    pub view: View,
    pub verdict: Verdict,
    /// The sites at which the two runs differ, without the defence and with it.
    pub sites_before: usize,
    pub sites_after: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum View {
    /// Encrypted memory, as `tacit trace` records it natively.
    Writes,
    /// Caches, predictors and timing, as `tacit sim --observe` records them.
    Core,
    /// The memory bus, once a block with a secret has been altered in DRAM.
    Bus,
    /// Which writes repeat a ciphertext in the model's DRAM.
    Ciphertexts,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// The runs differed before, and do not now.
    Closed,
    /// They did not differ before either.
    NoneSeen,
    /// They differ, as they must while secret branches or addresses are left.
    Hidden,
    /// They differ, although nothing that is known to be left explains it.
    Open,
}

impl Comparison {
    /// Whether each defence that was applied is shown to keep the output, and passed every check that was asked for.
    pub fn holds(&self) -> bool {
        self.defenses.iter().filter(|row| row.skipped.is_none()).all(|row| {
            row.output == Some(Output::Same)
                && row.unchecked.is_empty()
                && row.checks.iter().all(|check| check.verdict != Verdict::Open)
        })
    }
}

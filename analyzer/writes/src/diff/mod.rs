//! Compares two traces: of one program with two secrets, or of a program and its hardened copy.

mod align;
mod chance;
mod cursor;
mod hardening;
mod join;
mod places;
mod secrets;
mod sources;
mod tally;
mod timeline;

use serde::Serialize;

pub use chance::FALSE_ALARM_RATE;
pub use places::NamedSite;
pub use timeline::{Panel, Timeline};

use crate::Error;
use crate::file::{SiteId, Trace};
use places::Places;
use tally::Writes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// One program, with two secrets.
    Secrets,
    /// An original program and its hardened copy.
    Hardening,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// Its outcomes, or the blocks that it writes, differ between the secrets.
    Differs,
    /// The cache lines that it loads from differ between the secrets.
    LoadsDiffer,
    /// Its masked blocks repeat more often than 32 fresh bits would.
    MaskRepeats,
    /// It stores a secret without a mask, and its blocks repeat.
    Unmasked,
    /// Its blocks repeated before hardening, and no longer do beyond chance.
    Closed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub place: NamedSite,
    pub reason: Reason,
    /// How many of `writes` differed or repeated. For loads, both are how many there were.
    pub count: u64,
    pub writes: u64,
    /// At most the probability that masks alone give this count. `None` where there are no masks.
    pub chance: Option<f64>,
    #[serde(skip)]
    site: SiteId,
}

/// A branch at which control flow parted.
#[derive(Clone, Debug, Serialize)]
pub struct Parting {
    #[serde(flatten)]
    pub place: NamedSite,
    pub count: u64,
    /// Where each run went the first time; `None` if it ended.
    pub targets: [Option<NamedSite>; 2],
    pub rejoined: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct TraceSummary {
    pub path: String,
    pub program: String,
    pub hardened: bool,
    pub instructions: u64,
    pub writes: u64,
}

/// All masked writes of the hardened traces together.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Masks {
    pub writes: u64,
    pub repeated_blocks: u64,
    /// At most, if every write drew 32 fresh bits.
    pub expected_by_chance: f64,
}

/// How the writes of two runs differ. Serialised, it is the JSON of `tacit diff`.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Whether two secrets are compared, or a program and its hardened copy.
    pub mode: Mode,
    /// One for each run.
    pub traces: [TraceSummary; 2],
    /// The leaks, worst first.
    pub sites: Vec<Finding>,
    /// The leaks of the original that hardening closed.
    pub closed: Vec<Finding>,
    /// In the order of their first occurrence.
    pub partings: Vec<Parting>,
    /// Threads that only one run has.
    pub unmatched_threads: Vec<String>,
    /// Writes that had a counterpart in the other run.
    pub compared_writes: u64,
    /// Writes that had none, as the runs had parted.
    pub uncompared_writes: u64,
    /// Differences that random masks explain.
    pub chance_differences: u64,
    /// How masked writes behaved, if a run was hardened.
    pub masks: Option<Masks>,
    /// What limits this comparison.
    pub notes: Vec<String>,
    /// The histories of some leaking blocks, for the HTML page.
    #[serde(skip)]
    pub timelines: Vec<Timeline>,
}

impl Comparison {
    /// Whether an observer of writes and of cache lines cannot tell the runs apart.
    pub fn is_clean(&self) -> bool {
        self.sites.is_empty() && self.partings.is_empty() && self.unmatched_threads.is_empty()
    }

    /// The sites that leak by what they write, and then the closed ones.
    pub(crate) fn findings_of_writes(&self) -> impl Iterator<Item = &Finding> {
        self.sites.iter().chain(&self.closed).filter(|finding| finding.reason != Reason::LoadsDiffer)
    }

    fn empty(mode: Mode, traces: [&Trace; 2]) -> Self {
        Self {
            mode,
            traces: traces.map(|Trace { index, path, .. }| TraceSummary {
                path: path.to_string_lossy().into_owned(),
                program: index.modules[0].name.clone(),
                hardened: index.is_hardened(),
                instructions: index.instructions,
                writes: index.writes,
            }),
            sites: Vec::new(),
            closed: Vec::new(),
            partings: Vec::new(),
            unmatched_threads: Vec::new(),
            compared_writes: 0,
            uncompared_writes: 0,
            chance_differences: 0,
            masks: None,
            notes: Vec::new(),
            timelines: Vec::new(),
        }
    }
}

impl Masks {
    fn of(sites: &[Writes]) -> Self {
        Self {
            writes: sites.iter().map(|site| site.masked).sum(),
            repeated_blocks: sites.iter().map(|site| site.masked_repeats).sum(),
            expected_by_chance: sites.iter().map(Writes::expected_masked_repeats).sum(),
        }
    }
}

/// Timelines take another pass over the traces, so they are made only `with_timelines`.
pub fn compare(traces: [&Trace; 2], with_timelines: bool) -> Result<Comparison, Error> {
    let places = Places::unite(traces.map(|trace| &trace.index))?;
    let (mut comparison, writes) = if traces[0].index.is_hardened() == traces[1].index.is_hardened() {
        secrets::compare(traces, &places)?
    } else {
        hardening::compare(traces, &places)?
    };
    comparison.sites.sort_by_key(|finding| {
        (finding.reason == Reason::LoadsDiffer, u64::MAX - finding.count, finding.place.offset)
    });
    if with_timelines {
        comparison.timelines = timeline::gather(traces, &places, &comparison, &writes)?;
    }
    Ok(comparison)
}

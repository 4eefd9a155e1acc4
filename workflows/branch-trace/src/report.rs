//! Says what was embedded, what stalls, and what is left unprotected.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tacit_hints::branch_trace::{BranchTraces, Hint, Place, Reason};
use tacit_rewriter::{Defense, Summary};

use crate::catalog::Catalog;
use crate::evidence::{Evidence, Shortfall};
use crate::scope::Scope;

/// How many branches have each kind of hint.
#[derive(Default, Serialize)]
pub struct Census {
    /// Regions of crypto code.
    pub crypto_functions: usize,
    /// Branches that always go to one place.
    pub single_target: usize,
    /// Branches whose trace fits in one entry of the unit.
    pub short_traces: usize,
    /// Branches whose trace does not.
    pub long_traces: usize,
    /// Branches with a trace for each mode.
    pub by_mode: usize,
    /// Branches without a trace, by the reason.
    pub stalled: BTreeMap<Reason, usize>,
    /// The size of the trace pages.
    pub trace_bytes: u64,
}

impl Census {
    /// Counts the hints of a record.
    pub fn of(record: &BranchTraces) -> Self {
        let mut census = Self {
            crypto_functions: record.modules.iter().map(|module| module.crypto.len()).sum(),
            trace_bytes: record.traces.iter().map(|trace| trace.bytes()).sum(),
            ..Self::default()
        };
        for branch in record.modules.iter().flat_map(|module| &module.branches) {
            *match branch.hint {
                Hint::SingleTarget(_) => &mut census.single_target,
                Hint::Trace(index) if record.traces[index as usize].is_short() => &mut census.short_traces,
                Hint::Trace(_) => &mut census.long_traces,
                Hint::ByMode(_) => &mut census.by_mode,
                Hint::Stall(reason) => census.stalled.entry(reason).or_default(),
            } += 1;
        }
        census
    }

    /// The counts as sentences.
    pub fn lines(&self) -> Vec<String> {
        let Self { crypto_functions, single_target, short_traces, long_traces, by_mode, trace_bytes, .. } =
            self;
        let traced = format!(
            "Branch traces: {crypto_functions} crypto functions; {single_target} branches with a single target, \
             {short_traces} with a short trace, {long_traces} with a long one, {by_mode} with one for each mode; \
             {trace_bytes} bytes of traces."
        );
        let stalled = self
            .stalled
            .iter()
            .map(|(reason, count)| format!("Branches that stall fetch, as {}: {count}.", explain(*reason)));
        [traced].into_iter().chain(stalled).collect()
    }
}

fn explain(reason: Reason) -> &'static str {
    match reason {
        Reason::Secret => "they depend on a secret",
        Reason::Input => "they differ between inputs",
        Reason::Surroundings => "they depend on the environment, the time or random numbers",
        Reason::Unconfirmed => "no run with another secret confirmed them",
        Reason::Binding => "they lead to a library function that was called only once",
        Reason::Irregular => "their outcomes have no usable pattern",
    }
}

#[derive(Serialize)]
struct NamedSite {
    module: String,
    offset: u64,
    function: Option<String>,
}

/// A branch with several targets, in elements, as the paper's Table 1 counts them.
#[derive(Serialize)]
struct Compression {
    vanilla: u64,
    kmers: usize,
}

#[derive(Serialize)]
struct Details<'a> {
    #[serde(flatten)]
    census: &'a Census,
    modes: &'a [String],
    runs: usize,
    runs_with_other_secrets: usize,
    instructions: u64,
    secret_branches: &'a [NamedSite],
    compression: Vec<Compression>,
}

fn hints(record: &BranchTraces) -> impl Iterator<Item = (Place, &Hint)> {
    let modules = (0..).zip(&record.modules);
    modules.flat_map(|(module, it)| {
        it.branches.iter().map(move |it| (Place { module, offset: it.offset }, &it.hint))
    })
}

pub fn add_to(
    summary: &mut Summary,
    record: &BranchTraces,
    catalog: &Catalog,
    scope: &Scope,
    evidence: &[Evidence],
) {
    let site = |place: Place| NamedSite {
        module: catalog.module_of(place).name.clone(),
        offset: place.offset,
        function: catalog.function_at(place),
    };
    let secret: Vec<_> =
        hints(record).filter(|it| *it.1 == Hint::Stall(Reason::Secret)).map(|it| site(it.0)).collect();
    let compression = hints(record).filter_map(|(place, hint)| {
        let Hint::Trace(index) = hint else { return None };
        let vanilla = evidence.iter().find_map(|evidence| evidence.vanilla_size(place))?;
        Some(Compression { vanilla, kmers: record.traces[*index as usize].size() })
    });
    let census = Census::of(record);
    let details = Details {
        census: &census,
        modes: &record.modes,
        runs: evidence.iter().map(Evidence::run_count).sum(),
        runs_with_other_secrets: evidence.iter().map(Evidence::other_secret_count).sum(),
        instructions: evidence.iter().map(|evidence| evidence.instructions).sum(),
        secret_branches: &secret,
        compression: compression.collect(),
    };
    let mut lines = census.lines();
    if details.runs_with_other_secrets > 0 {
        let (runs, others) = (details.runs, details.runs_with_other_secrets);
        lines.push(format!(
            "Every trace held in all {runs} recorded runs, {others} of them with other secrets."
        ));
    }
    summary.add(Defense::BranchTrace, &details, lines);

    if census.crypto_functions == 0 {
        let advice = "Training saw no secret used, so no code is crypto code; name one, or name the code with --crypto.";
        summary.unprotected.push(advice.into());
    }
    let tainted = (0..).zip(&catalog.modules).flat_map(|(module, it)| {
        it.secret_branches().into_iter().map(move |offset| Place { module, offset })
    });
    let outside: Vec<_> = tainted.filter(|&place| !scope.contains(place)).map(site).collect();
    // Those defences account for the secret branches themselves.
    if !summary.defenses.has(Defense::DualPath) && !summary.defenses.has(Defense::Mask) {
        summary.unprotected.extend(describe(
            "Branches that depend on a secret, which stall but still show their outcome",
            &secret,
        ));
    }
    summary.unprotected.extend(describe(
        "Branches on a secret outside the crypto code, which are still predicted",
        &outside,
    ));

    let is_overruled = |&(place, hint): &(Place, &Hint)| {
        !matches!(hint, Hint::Stall(_)) && catalog.module_of(place).is_secret_branch(place.offset)
    };
    let overruled: Vec<_> = hints(record).filter(is_overruled).map(|it| site(it.0)).collect();
    summary.notes.extend(describe(
        "Tainted branches that got a trace, as all secrets agree on them (see --key-sizes)",
        &overruled,
    ));

    let shortfalls: BTreeSet<_> =
        evidence.iter().filter_map(|evidence| evidence.shortfall.as_ref()).collect();
    for shortfall in shortfalls {
        match shortfall {
            Shortfall::NoRun(cause) => summary.unprotected.push(format!(
                "No traces could be recorded on the simulator: {cause}. Crypto branches stall, and functions \
                 that keep secrets only in registers may have been missed."
            )),
            Shortfall::NoOtherSecret(cause) => {
                summary.notes.push(format!(
                    "A trace needs a second run with another secret, and none succeeded: {cause}."
                ));
            }
        }
    }
    if evidence.len() == record.modes.len() && details.runs > 0 {
        summary.notes.push(
            "Traces fit the lengths and counts of the training input. A run that departs from one speculates past that \
             branch once; add inputs with --input so that such loops stall instead."
                .into(),
        );
    }
}

fn describe(what: &str, sites: &[NamedSite]) -> Option<String> {
    const NAMED: usize = 3;
    let names: BTreeSet<_> =
        sites.iter().map(|site| site.function.as_deref().unwrap_or(&site.module)).collect();
    let more = if names.len() > NAMED { " and others" } else { "" };
    let names = names.into_iter().take(NAMED).collect::<Vec<_>>().join(", ");
    (!sites.is_empty()).then(|| format!("{what}: {}, in {names}{more}.", sites.len()))
}

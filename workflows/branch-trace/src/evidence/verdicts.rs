//! What the runs of one input prove of each branch: its trace, or why it may have none.

use std::collections::{BTreeMap, BTreeSet};

use tacit_hints::branch_trace::{Place, Reason, Trace};

use super::Evidence;
use crate::catalog::{Catalog, Role};
use crate::compress::{Outcomes, Run, trace_of};
use crate::recorder::Recording;

/// About as many calls as one element of a trace can count.
const CALLS_AFTER_BINDING: u64 = u8::MAX as u64 * u16::MAX as u64;

pub type Verdict = Result<Trace, Reason>;

impl Evidence {
    pub fn verdicts(&self, catalog: &Catalog, is_crypto: impl Fn(Place) -> bool) -> BTreeMap<Place, Verdict> {
        let branches: BTreeSet<_> =
            self.recordings().flat_map(|recording| recording.branches.keys().copied()).collect();
        let crypto = branches.into_iter().filter(|&it| is_crypto(it));
        let mut verdicts = crypto.map(|it| (it, self.verdict(it, catalog))).collect();
        distrust_general_functions(&mut verdicts, catalog);
        verdicts
    }

    fn verdict(&self, branch: Place, catalog: &Catalog) -> Verdict {
        let is_tainted = catalog.module_of(branch).is_secret_branch(branch.offset);
        if is_tainted && self.witnesses.is_none_or(|needed| (self.other_secret_count() as u64) < needed) {
            return Err(Reason::Secret);
        }
        let trace_in = |recording: &Recording| {
            recording.branches.get(&branch).map(|it| trace(it.as_ref(), branch, catalog))
        };
        let real = trace_in(&self.real);
        if self.with_other_secrets.iter().any(|other| trace_in(other) != real) {
            Err(if self.shortfall.is_some() { Reason::Unconfirmed } else { Reason::Secret })
        } else if self.elsewhere.as_ref().is_some_and(|other| trace_in(other) != real) {
            Err(Reason::Surroundings)
        } else if self.needs_other_secrets && self.with_other_secrets.is_empty() {
            Err(Reason::Unconfirmed)
        } else {
            real.expect("it ran in some run, and all runs agree")
        }
    }
}

/// The C library's string functions go by the alignment of whatever any caller hands them. Where one
/// of a function's branches shows such use, the others held only by luck.
fn distrust_general_functions(verdicts: &mut BTreeMap<Place, Verdict>, catalog: &Catalog) {
    let function = |place: &Place| {
        let module = catalog.module_of(*place);
        Some((place.module, module.regions.at(place.offset)?)).filter(|_| module.role == Role::CLibrary)
    };
    let is_erratic = |verdict: &Verdict| {
        verdict.as_ref().map_or_else(|&it| it == Reason::Surroundings, |it| !it.is_short())
    };
    let general: BTreeSet<_> =
        verdicts.iter().filter(|it| is_erratic(it.1)).filter_map(|it| function(it.0)).collect();
    for (place, verdict) in verdicts.iter_mut().filter(|it| it.1.is_ok()) {
        if function(place).is_some_and(|function| general.contains(&function)) {
            *verdict = Err(Reason::Surroundings);
        }
    }
}

fn trace(outcomes: Option<&Outcomes>, branch: Place, catalog: &Catalog) -> Verdict {
    let outcomes = outcomes.ok_or(Reason::Irregular)?;
    let is_stub = |place: Place| catalog.module_of(place).regions.is_stub(place.offset);
    let mut runs = outcomes.runs();
    // A jump that binds a function goes to its stub once. Repeating that would be wrong.
    let trace = match runs.next().filter(|first| is_stub(branch) && is_stub(first.target)) {
        Some(first) => {
            trace_of([first, Run { len: CALLS_AFTER_BINDING, ..runs.next().ok_or(Reason::Binding)? }])
        }
        None => outcomes.trace(),
    };
    trace.ok_or(Reason::Irregular)
}

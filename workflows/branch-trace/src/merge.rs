//! The paper's Algorithm 2: keeps a trace where all inputs of a mode agree, and joins the modes.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tacit_hints::branch_trace::{Branch, BranchTraces, Hint, Module, Place, Reason, Trace};

use crate::Input;
use crate::catalog::Catalog;
use crate::evidence::{Evidence, Verdict};
use crate::scope::Scope;

fn agree(first: Verdict, second: Verdict) -> Verdict {
    match (first, second) {
        (Ok(first), Ok(second)) => (first == second).then_some(first).ok_or(Reason::Input),
        (Err(first), Err(second)) => Err(first.min(second)),
        (Err(reason), _) | (_, Err(reason)) => Err(reason),
    }
}

/// Numbers the traces. Branches that behave alike share one.
#[derive(Default)]
struct Pages {
    traces: Vec<Trace>,
    numbers: FxHashMap<Trace, u32>,
}

impl Pages {
    fn add(&mut self, trace: Trace) -> u32 {
        *self.numbers.entry(trace).or_insert_with_key(|trace| {
            self.traces.push(trace.clone());
            self.traces.len() as u32 - 1
        })
    }

    /// `by_mode` has a verdict for each mode in which the branch ran.
    fn hint(&mut self, by_mode: Vec<Option<Verdict>>) -> Hint {
        let verdicts = || by_mode.iter().flatten();
        match verdicts().cloned().reduce(agree).expect("the branch ran in some mode") {
            Ok(trace) => {
                trace.single_target().map_or_else(|| Hint::Trace(self.add(trace)), Hint::SingleTarget)
            }
            Err(reason) if reason == Reason::Secret || verdicts().all(Result::is_err) => Hint::Stall(reason),
            Err(_) => {
                Hint::ByMode(by_mode.into_iter().map(|verdict| Some(self.add(verdict?.ok()?))).collect())
            }
        }
    }
}

pub fn build(
    catalog: &Catalog,
    scope: &Scope,
    inputs: &[Input],
    evidence: &[Evidence],
    modes: Vec<String>,
) -> BranchTraces {
    let mut verdicts: BTreeMap<Place, Vec<Option<Verdict>>> = BTreeMap::new();
    for (input, evidence) in inputs.iter().zip(evidence) {
        let mode = modes.iter().position(|mode| *mode == input.mode).expect("the modes are the inputs'");
        for (branch, verdict) in evidence.verdicts(catalog, |branch| scope.contains(branch)) {
            let slot = &mut verdicts.entry(branch).or_insert_with(|| vec![None; modes.len()])[mode];
            *slot = slot.take().into_iter().chain([verdict]).reduce(agree);
        }
    }
    let modules = catalog.modules.iter().enumerate().map(|(index, module)| Module {
        name: module.name.clone(),
        digest: module.digest,
        crypto: scope.regions_of(index),
        branches: Vec::new(),
    });
    let (mut modules, mut pages) = (modules.collect::<Vec<_>>(), Pages::default());
    for (place, by_mode) in verdicts {
        modules[usize::from(place.module)]
            .branches
            .push(Branch { offset: place.offset, hint: pages.hint(by_mode) });
    }
    BranchTraces { modules, modes, traces: pages.traces }
}

//! Judges what one defence's runs gave, against the original's.

use std::path::PathBuf;

use crate::Error;
use crate::candidates::Candidate;
use crate::comparison::{Output, Row, Sites, View};
use crate::leak_check::{Difference, judge};
use crate::results::{Statistics, Summary};
use crate::runner::Finished;

/// What one candidate's runs gave. Each part can fail by itself.
pub struct Trial {
    pub program: PathBuf,
    /// `None` if the program is unchanged.
    pub summary: Option<Summary>,
    pub native: Option<Finished>,
    pub simulated: Result<Simulated, String>,
    /// In which two secrets were to be compared on the model.
    pub views: &'static [View],
    pub writes: Option<Result<Difference, String>>,
    /// What the bus shows of altered memory, without the defence and with it.
    pub bus: Option<Result<[Difference; 2], String>>,
}

impl Trial {
    fn observed(&self, view: View) -> Option<Difference> {
        self.simulated.as_ref().ok()?.observed.iter().find(|it| it.0 == view).map(|it| it.1)
    }
}

pub struct Simulated {
    pub finished: Finished,
    pub statistics: Statistics,
    pub observed: Vec<(View, Difference)>,
}

pub fn row(candidate: &Candidate, trial: &Trial, original: &Trial, leaks: &Sites) -> Result<Row, Error> {
    let mut row = Row { name: candidate.name, left: leaks.clone(), ..Row::default() };
    for &kind in candidate.answers {
        let mut closed = None;
        if let Some(left) = row.left.get_mut(&kind) {
            // A change to the hardware covers every site.
            let summary = trial.summary.as_ref().filter(|_| candidate.tampered_without().is_none());
            let unprotected = summary.map_or(Ok(0), |summary| summary.unprotected_sites(kind))?;
            *left = unprotected.min(*left);
            closed = Some(leaks[&kind] - *left);
        }
        row.closes.insert(kind, closed);
    }
    row.remarks.extend(trial.summary.iter().flat_map(|summary| summary.unprotected.clone()));
    let stopped = trial.native.as_ref().filter(|run| run.status.code().is_none());
    row.remarks.extend(stopped.and_then(Finished::complaint).map(|why| format!("It stopped, as {why}.")));
    row.output = Some(output(trial, original));

    match (&original.writes, &trial.writes) {
        (Some(Ok(before)), Some(Ok(after))) => {
            row.checks.push(judge(View::Writes, *before, *after, &row.left))
        }
        (Some(Err(why)), Some(_)) | (_, Some(Err(why))) => {
            row.remarks.push(format!("Its writes were not checked: {why}."));
            row.unchecked.push(View::Writes);
        }
        _ => {}
    }
    match &trial.bus {
        Some(Ok([before, after])) => row.checks.push(judge(View::Bus, *before, *after, &row.left)),
        Some(Err(why)) => {
            row.remarks.push(format!("Its bus was not checked: {why}."));
            row.unchecked.push(View::Bus);
        }
        None => {}
    }
    match (&original.simulated, &trial.simulated) {
        (Ok(before), Ok(after)) => {
            let cycles = |run: &Simulated| Some(run.statistics.cycles as f64).filter(|&cycles| cycles > 0.0);
            row.simulated_slowdown = cycles(after).zip(cycles(before)).map(|(after, before)| after / before);
        }
        (Ok(_), Err(why)) => row.remarks.push(format!("It was not simulated: {why}.")),
        (Err(_), _) => {}
    }
    for &view in trial.views {
        match original.observed(view).zip(trial.observed(view)) {
            Some((before, after)) => row.checks.push(judge(view, before, after, &row.left)),
            None => row.unchecked.push(view),
        }
    }
    Ok(row)
}

fn output(trial: &Trial, original: &Trial) -> Output {
    let native = original.native.as_ref().zip(trial.native.as_ref());
    let simulated = original.simulated.as_ref().ok().zip(trial.simulated.as_ref().ok());
    let same_natively = native.map(|(before, after)| before.agrees_with(after));
    let same_on_model = simulated.map(|(before, after)| before.finished.agrees_with(&after.finished));
    match (same_natively, same_on_model) {
        (Some(false), _) => Output::Changed,
        // Such a program may mix addresses into its random numbers, and hardening moves those.
        (None, Some(false)) if original.native.is_none() && trial.summary.is_some() => Output::Unchecked,
        (_, Some(false)) => Output::Changed,
        (None, None) => Output::Unchecked,
        _ => Output::Same,
    }
}

//! The pass that repairs secret branches, addresses and divisions. `docs/constant-time.md` describes it.
//!
//! What a repair selects is secret afterwards, and an unwanted path runs code that training never did. So the result is
//! analysed in turn, and repaired further, until that shows nothing new. The summary rests on the last analysis.

mod cost;
mod learning;
mod listing;
mod module;
mod sightings;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use learning::Learner;
pub use listing::Verdicts;
use listing::told_at;
use sightings::{Round, Run, Sighting};
use tacit_hints::ConstantTime;
use tacit_profile::{Finding, Kind, Module as Trained, Place, Profile, Record};

use super::locator::Locator;
use super::{plain, read_codes, source_at, trained_of};
use crate::defense::Defense;
use crate::error::{Error, Failure, OfFile};
use crate::facts::procedures::{Code, Program, Site};
use crate::folder::{Draft, Output, Supplement};
use crate::plan::Claims;
use crate::plan::constant_time::{Callees, Knowledge};

const STAND_INS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand-ins.so"));
const MOST_ROUNDS: usize = 24;

/// What training saw of a repaired program.
pub struct Examined {
    /// Its findings, and how often each block ran.
    pub record: Record,
    /// The canonical path that its folder had.
    pub folder: PathBuf,
    /// Whether it ended within its budget.
    pub is_whole: bool,
}

/// What the pass needs of its caller, who knows how to run the program.
pub trait Examiner {
    /// Puts these files in a folder, and trains on the first as on the original, for about `budget` instructions at
    /// most. An error is one line for the user.
    fn analyse(&mut self, files: &[(PathBuf, Vec<u8>)], budget: u64) -> Result<Examined, String>;

    /// The findings of a profile that the user wants left alone.
    fn suppressed(&mut self, profile: &Profile) -> Result<BTreeSet<(Place, Kind)>, String>;
}

/// Which leaks to repair.
pub enum Scope {
    All,
    /// These branches, whatever leaks within their repairs, and the branches that turn secret through those.
    Branches(BTreeSet<Site>),
}

/// The analysis of a staged folder, with each module under the path of its source.
struct Analysis {
    record: Record,
    is_whole: bool,
    /// The sources that ran as they are, although the folder has a repaired copy.
    bypassed: BTreeSet<usize>,
}

fn analyse(
    draft: &Draft,
    supplement: &Supplement,
    round: &Round,
    examiner: &mut dyn Examiner,
) -> Result<Analysis, Failure> {
    let mut staged = Draft::new(draft.job, supplement)?;
    for (&module, bytes) in round.iter().filter_map(|(module, it)| Some((module, it.bytes.as_ref()?))) {
        staged.outputs[module].bytes = Some(bytes.clone());
    }
    plain::apply(&mut staged)?;
    let failed = |why| Error::Refused(format!("the repaired program could not be analysed: {why}"));
    let Examined { mut record, folder, is_whole } =
        examiner.analyse(&staged.files()?, cost::budget(&draft.job.profile)).map_err(failed)?;
    let (mut bypassed, profile) = (BTreeSet::new(), &mut record.profile);
    for module in &mut profile.modules {
        let is_repaired = |source: &usize| round.get(source).is_some_and(|it| it.bytes.is_some());
        bypassed.extend(source_at(&draft.sources.all, &module.path).filter(is_repaired));
        if let Some(output) = staged.outputs.iter().find(|output| folder.join(&output.path) == module.path) {
            for sites in [&mut record.conduct.wide_branches, &mut record.conduct.skipped_instructions] {
                let renamed = |(path, at): (PathBuf, u64)| {
                    (if path == module.path { output.source.clone() } else { path }, at)
                };
                *sites = std::mem::take(sites).into_iter().map(renamed).collect();
            }
            module.path = output.source.clone();
        }
    }
    profile.program = draft.job.profile.program.clone();
    if profile.modules.iter().all(|module| module.reached_by_secret.is_empty()) {
        return Err(failed("it used no secret; name the secrets again, as with --secret-file".into()).into());
    }
    Ok(Analysis { record, is_whole, bypassed })
}

/// Takes out the sightings that the user accepts, and returns those.
fn suppress(
    callees: &Callees,
    draft: &Draft,
    sightings: &mut Vec<Sighting>,
    examiner: &mut dyn Examiner,
) -> Result<BTreeSet<(Site, Kind)>, Failure> {
    let (original, sources) = (&draft.job.profile, &draft.sources.all);
    let place_of = |site: Site| {
        let path = &sources.get(site.module)?.path;
        Some(Place(original.modules.iter().position(|module| module.path == *path)?, site.address))
    };
    let bare = |it: &Trained| Trained {
        path: it.path.clone(),
        sha256: it.sha256.clone(),
        opened_as: it.opened_as.clone(),
        ..Trained::default()
    };
    let mut profile = Profile {
        program: original.program.clone(),
        modules: original.modules.iter().map(bare).collect(),
        ..Profile::default()
    };
    for sighting in sightings.iter() {
        let site = told_at(callees, sighting.spot);
        let Some(Place(module, address)) = place_of(site) else { continue };
        let calls = sighting.calls.iter().filter(|&&call| call != site).filter_map(|&call| place_of(call));
        let stacks = [(profile.stacks.len(), 1)].into();
        profile.stacks.push(calls.collect());
        profile.modules[module].findings.push(Finding {
            kind: sighting.kind,
            address,
            count: 1,
            stacks,
            ..sighting.finding.clone()
        });
    }
    profile.modules.iter_mut().for_each(|module| tacit_profile::consolidate(&mut module.findings));
    let accepted = examiner.suppressed(&profile).map_err(Error::Refused)?;
    let key = |sighting: &Sighting| (told_at(callees, sighting.spot), sighting.kind);
    let is_accepted = |sighting: &mut Sighting| {
        place_of(key(sighting).0).is_some_and(|place| accepted.contains(&(place, sighting.kind)))
    };
    Ok(sightings.extract_if(.., is_accepted).map(|sighting| key(&sighting)).collect())
}

/// The result of the last round.
pub struct Repaired {
    pub verdicts: Verdicts,
    /// How many analyses it took, with the first.
    rounds: usize,
    round: Round,
    retrained: Option<Record>,
    /// The secret addresses that were out of scope.
    pub other_addresses: BTreeSet<Site>,
}

impl Repaired {
    pub fn cost_note(&self, original: &Profile) -> Option<String> {
        cost::note(original, &self.retrained.as_ref()?.profile)
    }

    pub fn put_into(&mut self, outputs: &mut [Output], claims: &mut [Claims]) {
        for (module, rewritten) in
            std::mem::take(&mut self.round).into_iter().filter(|(_, it)| it.bytes.is_some())
        {
            (outputs[module].bytes, claims[module]) = (rewritten.bytes, rewritten.claims);
        }
    }
}

pub fn repair(
    draft: &Draft,
    supplement: &Supplement,
    scope: &Scope,
    examiner: &mut dyn Examiner,
) -> Result<Repaired, Failure> {
    let (job, sources, untrained) = (draft.job, &draft.sources.all, Trained::default());
    let mut codes = read_codes(sources, &job.profile, |source| !source.is_part_of_glibc())?;
    codes.push(Some(
        Code::read(STAND_INS, &untrained).map_err(|problem| problem.of(Path::new("the stand-ins")))?,
    ));
    let program = Program::new(codes);
    let (callees, locator) = (Callees::new(&program, sources.len()), Locator::new(sources));
    let is_alone = job.defenses.has(Defense::Mask) && !job.profile.threaded && !draft.sources.starts_threads;

    let (mut knowledge, mut round, mut latest) = (Knowledge::default(), Round::new(), None::<Analysis>);
    let (mut rounds, mut cut_short, mut other_addresses) = (0, 0, BTreeSet::new());
    let verdicts = loop {
        let profile = latest.as_ref().map_or(&job.profile, |it| &it.record.profile);
        let run = Run {
            profile,
            sources: profile.modules.iter().map(|it| source_at(sources, &it.path)).collect(),
            round: &round,
        };
        let (mut sightings, events) = (run.sightings(), run.events());
        if let Scope::Branches(branches) = scope {
            let is_new = |site: Site| {
                !trained_of(&job.profile, &sources[site.module]).secret_branches.contains_key(&site.address)
            };
            let is_other = |it: &mut Sighting| {
                it.within.is_none()
                    && !(it.kind == Kind::Branch
                        && (branches.contains(&it.spot.site) || is_new(it.spot.site)))
            };
            let others = sightings.extract_if(.., is_other).filter(|it| it.kind == Kind::Address);
            other_addresses = others.map(|it| it.spot.site).collect();
        }
        let suppressed = suppress(&callees, draft, &mut sightings, examiner)?;
        rounds += 1;
        let mut learner = Learner { callees: &callees, knowledge: &mut knowledge, round: &round };
        if latest.as_ref().is_some_and(|it| !it.is_whole) {
            let costliest = cost::costliest(&run).ok_or_else(|| {
                Error::Refused(
                    "the program ran far longer than in training; give it the same work in each run".into(),
                )
            })?;
            cut_short += 1;
            if cut_short > MOST_ROUNDS || !learner.economise(&sightings, &events, costliest) {
                knowledge.too_costly.insert(costliest.entry());
            }
        } else if rounds - cut_short >= MOST_ROUNDS || !learner.learn(&sightings, &events) {
            let is_bypassed = |module| latest.as_ref().is_some_and(|it| it.bypassed.contains(&module));
            break Verdicts {
                suppressed,
                ..Verdicts::new(&callees, &knowledge, &round, (&sightings, &events), is_bypassed)
            };
        }
        let rewrite = |module: usize| {
            let rewritten =
                module::rewrite(&callees, &knowledge, module, is_alone, |site| locator.symbol(site));
            Ok((module, rewritten.map_err(|problem| problem.of(&sources[module].path))?))
        };
        let modules = program.modules().map(|it| it.0).filter(|&module| module != callees.stand_in_module);
        let next: Round = modules.map(rewrite).collect::<Result<_, Failure>>()?;
        let files = |round: &Round| Vec::from_iter(round.values().filter_map(|it| it.bytes.clone()));
        if files(&next) != files(&round) {
            latest = Some(analyse(draft, supplement, &next, examiner)?);
        }
        round = next;
    };
    Ok(Repaired {
        verdicts,
        rounds,
        round,
        retrained: latest.map(|analysis| analysis.record),
        other_addresses,
    })
}

pub fn apply(
    draft: &mut Draft,
    supplement: &Supplement,
    claims: &mut [Claims],
    examiner: &mut dyn Examiner,
) -> Result<(), Failure> {
    let mut repaired = repair(draft, supplement, &Scope::All, examiner)?;
    for (&module, _) in repaired.round.iter().filter(|(_, it)| it.bytes.is_some()) {
        let own = repaired.verdicts.repaired.iter().filter(|it| it.0.module == module);
        let mut record = ConstantTime::default();
        record.repaired.extend(BTreeSet::from_iter(own.map(|it| it.0.address)));
        draft.outputs[module].hints.set(&record);
    }
    repaired.put_into(&mut draft.outputs, claims);
    draft.summary.notes.extend(repaired.cost_note(&draft.job.profile));
    draft.retrained = repaired.retrained;
    draft.repairs = Some(repaired.verdicts.summarise(
        repaired.rounds,
        &Locator::new(&draft.sources.all),
        &mut draft.summary,
    ));
    if draft.job.profile.modules.iter().all(|module| module.reached_by_secret.is_empty()) {
        draft.summary.unprotected.push(
            "Training saw no secret used, so nothing was repaired; name one, as with --secret-file.".into(),
        );
    }
    // Masking lists these itself.
    if !draft.job.defenses.has(Defense::Mask) {
        let gaps = draft.profile().gaps();
        draft.summary.unprotected.extend(gaps);
    }
    Ok(())
}

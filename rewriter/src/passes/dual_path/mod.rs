//! The pass that makes secret branches run both ways, after SeMPE. `docs/dual-path.md` describes it.
//!
//! It takes all modules through the four stages together, as a region may call into any of them.

mod listing;
mod suspected;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use iced_x86::Register;
use rustc_hash::FxHashMap;

use super::constant_time::{Examiner, Scope, repair};
use super::locator::Locator;
use super::{read_codes, trained_of};
use crate::error::{Failure, OfFile};
use crate::facts::procedures::{Code, Program, Site};
use crate::folder::{Draft, Supplement};
use crate::link::dual_path::Addition;
use crate::lower::divert;
use crate::lower::dual_path::Emitter;
use crate::plan::dual_path::{Evidence, Plan, Refusal, Region};
use crate::plan::{Claims, Detours};
use listing::{Found, Verdicts};
use tacit_elf::Editor;

/// Hundreds mean that a parser or a whole big-number library branches on the secret, whose repairs take too long to settle.
const MOST_PREDICATED: usize = 100;

pub fn apply(
    draft: &mut Draft,
    supplement: &Supplement,
    claims: &mut [Claims],
    examiner: Option<&mut dyn Examiner>,
) -> Result<(), Failure> {
    let (profile, sources) = (&draft.job.profile, &draft.sources.all);
    let trained: Vec<_> = sources.iter().map(|source| trained_of(profile, source)).collect();
    // glibc's parts work only with the loader that they were built with, which an upgrade replaces.
    let is_system = |index: usize| sources[index].is_part_of_glibc();
    let has_work =
        (0..sources.len()).any(|index| !trained[index].secret_branches.is_empty() && !is_system(index));
    let mut codes = read_codes(sources, profile, |source| has_work && !source.is_part_of_glibc())?;
    let uses_thread_header =
        |code: &Code| code.graph.instructions.iter().any(|it| it.segment_prefix() == Register::FS);
    let lacks_header = !draft.sources.all[0].uses_glibc() && codes.iter().flatten().any(uses_thread_header);
    if lacks_header {
        codes.fill_with(|| None);
    }

    let program = Program::new(codes);
    let plan = Plan::new(&program);
    let (mut verdicts, mut regions) =
        (Verdicts::new(), vec![BTreeMap::<u64, Rc<Region>>::new(); sources.len()]);
    for (&(entry, id), &evidence) in &plan.evidence {
        let verdict = &plan.verdicts[&(entry, id)];
        for &address in &program.procedure(entry).nodes[id].addresses {
            // Code that several functions jump to has a verdict in each. The worst counts.
            let listed = verdicts.entry(Site { address, ..entry }).or_insert((evidence, None));
            listed.0 = listed.0.max(evidence);
            match verdict {
                Ok(protected) => _ = regions[entry.module].entry(address).or_insert(protected.region.clone()),
                Err(refusal) => listed.1 = Some(refusal.clone()),
            }
        }
    }
    for (module, trained) in trained.iter().enumerate() {
        let refusal = match () {
            () if is_system(module) => Refusal::SystemLibrary,
            () if lacks_header => Refusal::ThreadHeader,
            () => Refusal::Form,
        };
        for &address in trained.secret_branches.keys() {
            verdicts.entry(Site { module, address }).or_insert((Evidence::Observed, Some(refusal.clone())));
        }
    }

    // The jump-back table has no entry for each turn of a loop or each case, so these run under a predicate.
    let is_predicated = |verdict: &(Evidence, Option<Refusal>)| {
        verdict.0 == Evidence::Observed && verdict.1.as_ref().is_some_and(Refusal::suits_predication)
    };
    let branches: BTreeSet<_> = verdicts.iter().filter(|it| is_predicated(it.1)).map(|it| *it.0).collect();
    if branches.len() > MOST_PREDICATED {
        draft.summary.notes.push(format!(
            "None of the {} secret loops and switches was predicated, as that is done for at most {MOST_PREDICATED}.",
            branches.len()
        ));
    }
    let examiner = examiner.filter(|_| (1..=MOST_PREDICATED).contains(&branches.len()));
    let mut predicated =
        examiner.map(|it| repair(draft, supplement, &Scope::Branches(branches), it)).transpose()?;
    if let Some(predicated) = &mut predicated {
        draft.summary.notes.extend(predicated.cost_note(profile));
        predicated.put_into(&mut draft.outputs, claims);
        for site in listing::take_predicated(&mut verdicts, &predicated.verdicts) {
            regions[site.module].remove(&site.address);
        }
    }

    let (earlier, mut all_detours) = (claims.to_vec(), BTreeMap::new());
    for (module, code) in program.modules() {
        let detours = all_detours.entry(module).or_insert(Detours::new(code, &earlier[module]));
        let join_of = |region: &Region| region.procedure.nodes[region.join].instruction.ip();
        regions[module].retain(|&address, region| {
            let has_room = !earlier[module].hides(join_of(region)) && detours.add(address);
            if !has_room {
                verdicts
                    .entry(Site { module, address })
                    .and_modify(|listed| listed.1 = Some(Refusal::NoRoom));
            }
            has_room
        });
        claims[module] = detours.claims(regions[module].values().map(|region| join_of(region)));
    }
    let current: Vec<_> = draft.outputs.iter().map(|output| output.bytes.clone()).collect();
    let mut additions = BTreeMap::new();
    for (&module, detours) in &all_detours {
        let editor = Editor::new(current[module].as_deref().unwrap_or(&sources[module].data))
            .map_err(|problem| problem.of(&sources[module].path))?;
        let mut emitter =
            Emitter::new(&program, module, &plan, &regions[module], detours, editor.next_address());
        let diverted = divert(program.code(module), detours, &mut emitter);
        additions.insert(module, Addition { editor, detours, diverted, emitter });
    }
    copy_callees(&mut additions);
    let distances: FxHashMap<_, _> = additions.values().flat_map(Addition::distances).collect();
    let locator = Locator::new(sources);
    for (module, addition) in additions.into_iter().filter(|(_, addition)| !addition.is_empty()) {
        let finished = addition.link(&distances, |address| locator.symbol(Site { module, address }));
        let (bytes, hints) = finished.map_err(|problem| problem.of(&sources[module].path))?;
        draft.outputs[module].bytes = Some(bytes);
        draft.outputs[module].hints.set(&hints);
    }
    let suspected = suspected::find(program, sources, profile, &supplement.conduct, &verdicts, &regions)?;
    let found = Found { verdicts: &verdicts, choices: &plan.choices, suspected };
    listing::summarise(&locator, &trained, found, predicated.as_ref(), &mut draft.summary);
    if plan.is_partial {
        draft.summary.notes.push(
            "The program is large, so what a region wrote is followed only through the functions near it."
                .into(),
        );
    }
    draft.summary.unprotected.extend(profile.gaps());
    if profile.threaded || draft.sources.starts_threads {
        draft.summary.notes.push(
            "On a core that runs both paths, other threads can see a false path's stores until its join."
                .into(),
        );
    }
    Ok(())
}

/// Copies what the regions call, and what that calls, in whichever module it is.
fn copy_callees(additions: &mut BTreeMap<usize, Addition>) {
    loop {
        let imports: Vec<_> = additions.values().flat_map(|it| it.emitter.imports.clone()).collect();
        for (_, version) in imports {
            additions.entry(version.entry.module).and_modify(|it| _ = it.emitter.request(version));
        }
        if additions.values_mut().map(|it| it.emitter.copy_callees()).filter(|&copied| copied).count() == 0 {
            return;
        }
    }
}

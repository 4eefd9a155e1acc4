//! The pass that masks the program, its loader and every library.

mod foresight;
mod module;
mod settings;
mod summary;

use std::cmp::Reverse;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

pub use module::rewrite_library;
use module::{Input, Rewritten, Role, rewrite};
use rayon::prelude::*;
use summary::Reach;

use crate::error::{Error, Failure, ModuleFailure, OfFile, Problem};
use crate::folder::{Draft, ModuleSummary, Part, Source, Supplement};
use crate::options::Options;
use crate::plan::Knowledge;

pub fn apply(draft: &mut Draft, supplement: &Supplement) -> Result<(), Failure> {
    foresight::check(draft, &supplement.conduct)?;
    let (job, sources) = (draft.job, &draft.sources);
    let profile = draft.retrained.as_ref().map_or(&job.profile, |record| &record.profile);
    if job.profile.ran_generated_code {
        let problem = Problem::unsupported(
            "it runs code that it generates, which would not be masked; turn its JIT off, or keep its key in SoftHSM or ssh-agent, as docs/services.md shows",
        );
        return Err(problem.of(&job.profile.program).into());
    }
    let is_called = |source: &Source, name: &OsString| {
        let file_name = source.name.as_bytes();
        let stem = file_name.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b".so"));
        stem || source.answers_to(name.as_bytes()) || source.path.file_name() == Some(name)
    };
    if let Some(name) =
        supplement.secret_modules.iter().find(|name| !sources.all.iter().any(|it| is_called(it, name)))
    {
        let name = name.display();
        return Err(Error::Refused(format!(
            "no module is called {name}; check --secret-module, or add it with --library"
        ))
        .into());
    }
    let saw_secrets = !job.profile.secret_syscalls.is_empty()
        || !supplement.secret_modules.is_empty()
        || job
            .profile
            .modules
            .iter()
            .any(|module| !module.secret_stores.is_empty() || !module.secret_loads.is_empty());
    let may_start_threads = job.profile.threaded || sources.starts_threads;
    let untrained = Knowledge {
        trained: &tacit_profile::Module::default(),
        saw_secrets,
        is_for_secrets: false,
        // A source without masks is public only if every secret gets masks on arrival.
        copies_follow_source: job.profile.unmasked_sources.is_empty() && !sources.classifies_secrets(),
        has_avx512: supplement.has_avx512,
    };
    let rewrite = |index: usize| {
        let source = &sources.all[index];
        let settings = (source.part == Part::Program)
            .then(|| settings::of_program(draft, index, supplement, saw_secrets));
        let role = match &settings {
            Some(settings) => Role::Program(settings),
            None if source.part == Part::Loader => Role::Loader,
            None => Role::Library,
        };
        let input = Input {
            name: &source.name.to_string_lossy(),
            path: &source.path,
            role,
            original: &source.data,
            bytes: draft.outputs[index].bytes.as_deref().unwrap_or(&source.data),
            has_all_imports: sources.has_all_imports(index),
            was_shown_avx512: supplement.was_shown_avx512 && !supplement.has_avx512,
        };
        let trained = profile.modules.iter().find(|module| module.path == source.path);
        let is_for_secrets = supplement.secret_modules.iter().any(|name| is_called(source, name));
        let knowledge =
            Knowledge { trained: trained.unwrap_or(untrained.trained), is_for_secrets, ..untrained };
        // Training never ran a library that Tacit adds, whose functions save their callers' registers.
        let options = Options { mask_all: job.options.mask_all || source.is_own(), ..job.options };
        rewrite_or_copy(&input, knowledge, options).map_err(|failure| failure.of(&source.path))
    };
    let sizes: Vec<_> = sources.all.iter().map(|source| source.data.len()).collect();
    let rewritten: Vec<_> = within_memory(&sizes, rewrite).into_iter().collect::<Result<_, _>>()?;
    let reach = Reach {
        racing_stores: rewritten.iter().map(|module| module.racing_stores).sum(),
        stores_while_alone: rewritten.iter().map(|module| module.stores_while_alone).sum(),
        widening_stores: rewritten.iter().map(|module| module.widening_stores).sum(),
        secret_modules: (rewritten.iter().zip(&sources.all))
            .filter(|(module, source)| module.handles_secrets && source.part != Part::PlugIn)
            .map(|(module, _)| module.summary.name.clone())
            .collect(),
        may_start_threads,
        has_named_secret: !supplement.names_no_secret || sources.classifies_secrets(),
    };
    let refused = sources.refused_plug_ins.iter();
    draft.summary.notes.extend(
        refused.map(|why| format!("A plug-in was left out, so loading it stops the program: {why}.")),
    );
    let mut modules = Vec::new();
    for (output, module) in draft.outputs.iter_mut().zip(rewritten) {
        output.bytes = Some(module.bytes);
        modules.push(module.summary);
    }
    draft.summary.add_masking(modules, &reach, profile);
    Ok(())
}

/// Does `work` for the index of each file. That takes many times the file's size, so large ones take turns, from the
/// largest down. The work on each is itself parallel.
fn within_memory<T: Send>(sizes: &[usize], work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    const LARGE: usize = 32 << 20;
    let (mut large, small): (Vec<_>, Vec<_>) = (0..sizes.len()).partition(|&index| sizes[index] > LARGE);
    large.sort_by_key(|&index| Reverse(sizes[index]));
    let mut done: Vec<_> = large.into_iter().map(|index| (index, work(index))).collect();
    done.par_extend(small.into_par_iter().map(|index| (index, work(index))));
    done.sort_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, result)| result).collect()
}

/// A library that holds only data needs no change.
fn rewrite_or_copy(
    input: &Input,
    knowledge: Knowledge,
    options: Options,
) -> Result<Rewritten, ModuleFailure> {
    match (rewrite(input, knowledge, options), input.role) {
        (Err(ModuleFailure::Problem(Problem::NoCode)), Role::Library) => {
            let summary = ModuleSummary { name: input.name.into(), ..Default::default() };
            Ok(Rewritten { bytes: input.original.to_vec(), summary, ..Default::default() })
        }
        (result, _) => result,
    }
}

//! The pass that masks the program, its loader and every library.

mod foresight;
mod module;
mod summary;

use std::os::unix::ffi::OsStrExt;

pub use module::rewrite_library;
use module::{Input, Rewritten, Role, rewrite};
use rayon::prelude::*;
use tacit_profile::Conduct;

use crate::error::{Failure, ModuleFailure, OfFile, Problem};
use crate::folder::{Draft, ModuleSummary};
use crate::link::ProgramSettings;
use crate::options::{Level, Options};
use crate::plan::Knowledge;

pub fn apply(draft: &mut Draft, conduct: &Conduct) -> Result<(), Failure> {
    foresight::check(draft, conduct)?;
    let (job, sources) = (draft.job, &draft.sources);
    if job.profile.ran_generated_code {
        let problem = Problem::unsupported(
            "it runs code that it generates, which would not be masked; turn its JIT off",
        );
        return Err(problem.of(&job.profile.program).into());
    }
    let settings = ProgramSettings {
        loader: sources.loader().map_or(Vec::new(), |loader| loader.name.as_bytes().to_vec()),
        redirects: sources.redirects(),
        secret_syscalls: job.profile.secret_syscalls.clone(),
        uses_glibc: sources.uses_glibc,
        masks_all: job.options.mask_all,
        keeps_secrecy: job.options.level == Level::Base,
    };
    let may_start_threads = job.profile.threaded || sources.starts_threads;
    let untrained = Knowledge {
        trained: &tacit_profile::Module::default(),
        saw_secrets: job.profile.modules.iter().any(|module| !module.secret_stores.is_empty()),
        may_start_threads,
        // A source without masks is public only if every secret gets masks on arrival.
        copies_follow_source: may_start_threads
            && job.profile.unmasked_sources.is_empty()
            && !sources.classifies_secrets(),
    };
    let rewritten = sources.all.par_iter().enumerate().map(|(index, source)| {
        let role = match index {
            0 => Role::Program(&settings),
            _ if source.is_loader => Role::Loader,
            _ => Role::Library,
        };
        let input = Input {
            name: &source.name.to_string_lossy(),
            path: &source.path,
            role,
            original: &source.data,
            bytes: draft.outputs[index].bytes.as_deref().unwrap_or(&source.data),
            has_all_imports: sources.has_all_imports(index),
        };
        let trained = job.profile.modules.iter().find(|module| module.path == source.path);
        let knowledge = Knowledge { trained: trained.unwrap_or(untrained.trained), ..untrained };
        // Training never ran a library that Tacit adds, whose functions save their callers' registers.
        let options = Options { mask_all: job.options.mask_all || source.is_own(), ..job.options };
        rewrite_or_copy(&input, knowledge, options).map_err(|failure| failure.of(&source.path))
    });
    let rewritten: Vec<_> = rewritten.collect::<Vec<_>>().into_iter().collect::<Result<_, _>>()?;
    let racing_stores = rewritten.iter().map(|module| module.racing_stores).sum();
    let mut modules = Vec::new();
    for (output, module) in draft.outputs.iter_mut().zip(rewritten) {
        output.bytes = Some(module.bytes);
        modules.push(module.summary);
    }
    draft.summary.add_masking(modules, racing_stores, &job.profile, may_start_threads);
    Ok(())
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
            Ok(Rewritten { bytes: input.original.to_vec(), summary, racing_stores: 0 })
        }
        (result, _) => result,
    }
}

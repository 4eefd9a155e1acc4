//! Hardens a program with its loader and libraries, into a folder that can be moved.

mod destination;
mod manifest;
mod sources;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use tacit_abi::LIBRARY_FOLDER;
use tacit_profile::{Profile, sha256_hex};

use crate::elf::ProgramSettings;
use crate::error::{Error, Problem};
use crate::mask::{Knowledge, Options};
use crate::module::{Role, rewrite};
use crate::summary::{ModuleSummary, Summary};
pub use destination::Destination;
pub use manifest::{Drift, Invocation, Manifest};
pub use sources::check_can_harden;
use sources::{Source, Sources};

pub struct Job {
    /// What training learned. Without training, it only names the program.
    pub profile: Profile,
    /// The hardened program's file name.
    pub name: OsString,
    /// Libraries that training did not load.
    pub libraries: Vec<PathBuf>,
    pub options: Options,
    pub invocation: Invocation,
}

pub fn harden(job: &Job, destination: &Destination) -> Result<Summary, Error> {
    if job.profile.ran_generated_code {
        let problem = Problem::unsupported(
            "it runs code that it generates, which would not be masked; turn its JIT off",
        );
        return Err(problem.of(&job.profile.program));
    }
    if [LIBRARY_FOLDER, manifest::FILE_NAME].iter().any(|reserved| job.name == *reserved) {
        return Err(Error::Refused(format!(
            "the hardened folder needs the name {} itself; rename the program",
            job.name.display()
        )));
    }
    let sources = Sources::collect(job)?;
    let settings = ProgramSettings {
        loader: sources.loader().map_or(Vec::new(), |loader| loader.name.as_bytes().to_vec()),
        redirects: sources.redirects(),
        secret_syscalls: job.profile.secret_syscalls.clone(),
        uses_glibc: sources.uses_glibc,
        masks_all: job.options.mask_all,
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
        let path = if index == 0 {
            PathBuf::from(&source.name)
        } else {
            Path::new(LIBRARY_FOLDER).join(&source.name)
        };
        rewrite_source(source, role, job, untrained).map(|(bytes, summary)| ((path, bytes), summary))
    });
    let (mut files, modules): (Vec<_>, Vec<_>) =
        rewritten.collect::<Vec<_>>().into_iter().collect::<Result<_, _>>()?;

    let entries = files.iter().zip(&sources.all).map(|((path, bytes), source)| manifest::Entry {
        path: path.clone(),
        sha256: sha256_hex(bytes),
        source: source.path.clone(),
        source_sha256: sha256_hex(&source.data),
        opened_as: source.opened_as.iter().filter(|path| path.is_absolute()).cloned().collect(),
    });
    let manifest = Manifest::new(entries.collect(), job.options, job.invocation.clone());
    files.push((manifest::FILE_NAME.into(), manifest.to_bytes()?));
    destination.install(&files)?;
    Ok(Summary::new(modules, &job.profile, job.options, may_start_threads))
}

fn rewrite_source(
    source: &Source,
    role: Role,
    job: &Job,
    untrained: Knowledge,
) -> Result<(Vec<u8>, ModuleSummary), Error> {
    let trained =
        job.profile.modules.iter().find(|module| module.path == source.path).unwrap_or(untrained.trained);
    let name = source.name.to_string_lossy();
    match (rewrite(&source.data, &name, role, Knowledge { trained, ..untrained }, job.options), role) {
        (Err(Problem::NoCode), Role::Library) => {
            Ok((source.data.clone(), ModuleSummary { name: name.into(), ..Default::default() }))
        }
        (result, _) => result.map_err(|problem| problem.of(&source.path)),
    }
}

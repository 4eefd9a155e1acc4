//! A hardened folder in memory, while the defences work on it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tacit_abi::LIBRARY_FOLDER;
use tacit_hints::Hints;
use tacit_profile::{Profile, Record, sha256_hex};

use super::manifest::{self, Entry, Manifest, Origin};
use super::sources::{Part, Source, Sources};
use super::{Destination, Job, Supplement};
use crate::defense::Defense;
use crate::error::Error;
use crate::folder::Summary;
use tacit_elf::Image;

/// What becomes of one source file.
pub struct Output {
    /// Within the folder.
    pub path: PathBuf,
    /// The canonical path of the original.
    pub source: PathBuf,
    /// `None` while the folder needs no copy, and the system's file is used.
    pub bytes: Option<Vec<u8>>,
    /// They are attached to `bytes` when the folder is written.
    pub hints: Hints,
    /// Whether hints elsewhere describe this file, so that they go stale if it changes.
    pub is_described: bool,
}

impl Output {
    /// Its path, and `bytes` with all that is attached to them.
    fn file(&self, source: &Source, bytes: Vec<u8>) -> Result<(PathBuf, Vec<u8>), Error> {
        let hinted = if self.hints.is_empty() { Ok(bytes) } else { self.hints.attach(&bytes) };
        let mut file =
            hinted.map_err(|error| Error::Refused(format!("{} {error}", self.source.display())))?;
        // A program may look for a payload at its old offset, or from the end of its file.
        if file != source.data {
            file.extend(Image::parse_headers(&source.data).map_or(&[][..], |image| image.appended_data()));
        }
        Ok((self.path.clone(), file))
    }
}

/// A hardened folder that has not been written yet.
pub struct Draft<'a> {
    /// What was asked for.
    pub job: &'a Job,
    pub(crate) sources: Sources,
    /// One for each source, in the same order, so the program comes first.
    pub outputs: Vec<Output>,
    /// What the defences have done so far.
    pub summary: Summary,
    /// What constant-time did, as the summary's JSON has it under that name.
    pub repairs: Option<serde_json::Value>,
    /// The analysis of the repaired program, with each module under the path of its original.
    pub retrained: Option<Record>,
    needs_avx512: bool,
    environment: BTreeMap<String, Option<String>>,
}

// Callers may rely on these. Only the errors that `sources` keeps lack them, and those are never changed.
impl std::panic::UnwindSafe for Draft<'_> {}
impl std::panic::RefUnwindSafe for Draft<'_> {}

impl<'a> Draft<'a> {
    pub(crate) fn new(job: &'a Job, supplement: &Supplement) -> Result<Self, Error> {
        let sources = Sources::collect(job, &supplement.helpers)?;
        let mut programs =
            sources.all.iter().filter(|source| source.part == Part::Program).map(|program| &program.name);
        if let Some(name) = programs
            .find(|name| [LIBRARY_FOLDER, manifest::FILE_NAME].iter().any(|reserved| name == reserved))
        {
            return Err(Error::Refused(format!(
                "the hardened folder needs the name {} itself; rename the program",
                name.display()
            )));
        }
        let outputs = sources.all.iter().enumerate().map(|(index, source)| Output {
            path: Path::new(if source.part == Part::Program { "" } else { LIBRARY_FOLDER })
                .join(&source.name),
            source: source.path.clone(),
            bytes: (index == 0).then(|| source.data.clone()),
            hints: Hints::default(),
            is_described: false,
        });
        let mut summary = Summary::new(job);
        summary.notes.extend(sources.all.iter().filter(|source| source.is_set_group_id()).map(|program| {
            format!(
                "{} is set-group-ID and its copy is not, so it lacks that group. Do not set the bit: the copy loads code from a movable folder.",
                program.path.display()
            )
        }));
        let (needs_avx512, environment) = (supplement.has_avx512, supplement.environment.clone());
        Ok(Self {
            job,
            outputs: outputs.collect(),
            sources,
            summary,
            repairs: None,
            retrained: None,
            needs_avx512,
            environment,
        })
    }

    /// What training saw of the code as it now is.
    pub fn profile(&self) -> &Profile {
        self.retrained.as_ref().map_or(&self.job.profile, |record| &record.profile)
    }

    /// Adds a library of Tacit's own, and returns its index.
    pub(crate) fn add_library(&mut self, name: &str, bytes: &[u8]) -> usize {
        self.sources.all.push(Source::own(name, bytes));
        self.outputs.push(Output {
            path: Path::new(LIBRARY_FOLDER).join(name),
            source: PathBuf::new(),
            bytes: Some(bytes.to_vec()),
            hints: Hints::default(),
            is_described: false,
        });
        self.outputs.len() - 1
    }

    /// The program and the copied libraries, with their hints, by their paths within the folder.
    pub fn files(&self) -> Result<Vec<(PathBuf, Vec<u8>)>, Error> {
        let pairs = self.outputs.iter().zip(&self.sources.all);
        pairs.filter_map(|(output, source)| Some(output.file(source, output.bytes.clone()?))).collect()
    }

    /// Fails if a library would take the place of another of its name, from which `earlier` was made.
    pub fn check_keeps_libraries_of(&self, earlier: &Manifest) -> Result<(), Error> {
        let libraries = self.outputs.iter().filter(|output| output.path.starts_with(LIBRARY_FOLDER));
        for (output, origin) in
            libraries.filter_map(|output| Some((output, earlier.origin_of(&output.path)?)))
        {
            let leads_there = |path: &PathBuf| path.canonicalize().is_ok_and(|it| it == output.source);
            if output.source != origin.source && !origin.opened_as.iter().any(leads_there) {
                return Err(Error::Refused(format!(
                    "{} was made from {}, and would now be from {}; put that library back, or run `tacit harden` to change over",
                    output.path.display(),
                    origin.source.display(),
                    output.source.display()
                )));
            }
        }
        Ok(())
    }

    /// Writes the folder, whole or not at all.
    pub fn install(self, destination: &Destination) -> Result<Summary, Error> {
        if self.job.defenses.has(Defense::BranchTrace) && !self.summary.defenses.has(Defense::BranchTrace) {
            return Err(Error::Refused(
                "the job asks for branch-trace, but no traces were recorded; call tacit_branch_trace::apply first".into(),
            ));
        }
        let (mut files, mut entries, mut described) = (Vec::new(), Vec::new(), Vec::new());
        for (mut output, source) in self.outputs.into_iter().zip(&self.sources.all) {
            if let Some(bytes) = output.bytes.take() {
                let (path, bytes) = output.file(source, bytes)?;
                entries.push(Entry {
                    path: path.clone(),
                    sha256: sha256_hex(&bytes),
                    origin: origin(source),
                });
                files.push((path, bytes));
            } else if output.is_described {
                described.push(origin(source));
            }
        }
        let mut manifest = Manifest::new(entries, described, self.job);
        (manifest.needs_avx512, manifest.environment) = (self.needs_avx512, self.environment);
        files.push((manifest::FILE_NAME.into(), manifest.to_bytes()?));
        destination.install(&files)?;
        Ok(self.summary)
    }
}

fn origin(source: &Source) -> Origin {
    Origin {
        source: source.path.clone(),
        source_sha256: sha256_hex(&source.data),
        opened_as: source.opened_as.iter().filter(|path| path.is_absolute()).cloned().collect(),
    }
}

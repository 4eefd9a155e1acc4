//! Trains on a repaired program as on its original, for the pass that repairs it.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tacit_analyzer::ExecutableMemory;
use tacit_branch_trace::Stream;
use tacit_profile::{Kind, Place, Profile, Record};
use tacit_report::{Options, Report};

use tacit_rewriter::Examined;

use crate::{Error, Request};

pub struct Examiner<'a> {
    request: &'a Request,
    memory: ExecutableMemory,
    streams: Vec<Stream>,
    /// With the suppressions.
    options: Options,
}

fn stage(folder: &Path, files: &[(PathBuf, Vec<u8>)]) -> io::Result<PathBuf> {
    for (path, bytes) in files.iter().map(|(path, bytes)| (folder.join(path), bytes)) {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::OpenOptions::new().write(true).create_new(true).mode(0o755).open(path)?.write_all(bytes)?;
    }
    folder.canonicalize()
}

impl<'a> Examiner<'a> {
    /// Comes before training, whose input it keeps.
    pub fn new(request: &'a Request, memory: ExecutableMemory) -> Result<Self, Error> {
        let mut options = Options::default();
        request.suppressions.iter().try_for_each(|path| options.suppressions.read(path))?;
        let streams =
            Stream::keep_all(&request.trainer.secrets.descriptors, request.trains()).map_err(Error::Input)?;
        Ok(Self { request, memory, streams, options })
    }

    /// Gives the next run what the first one read.
    fn rewind(&self) -> Result<(), Error> {
        self.streams.iter().try_for_each(Stream::rewind).map_err(Error::Input)
    }
}

impl tacit_rewriter::Examiner for Examiner<'_> {
    fn analyse(&mut self, files: &[(PathBuf, Vec<u8>)], budget: u64) -> Result<Examined, String> {
        let unwritable =
            |cause| format!("cannot write it to a temporary folder: {cause}; set TMPDIR to a writable one");
        let temporary = tempfile::Builder::new().prefix("tacit-").tempdir().map_err(unwritable)?;
        let folder = stage(temporary.path(), files).map_err(unwritable)?;
        let program = folder.join(&files[0].0);
        let mut record = Record::untrained(program.clone());
        self.rewind().map_err(|error| error.to_string())?;
        let is_whole = self
            .request
            .train(&mut record, Some((&program, budget)), &[], self.memory)
            .map_err(|error| error.to_string())?;
        self.rewind().map_err(|error| error.to_string())?;
        Ok(Examined { record, folder, is_whole })
    }

    fn suppressed(&mut self, profile: &Profile) -> Result<BTreeSet<(Place, Kind)>, String> {
        if self.request.suppressions.is_empty() {
            return Ok(BTreeSet::new());
        }
        Ok(Report::new(profile, &self.options).map_err(|error| error.to_string())?.wholly_suppressed())
    }
}

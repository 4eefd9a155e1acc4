//! Where a command's result goes: standard output, or a file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;
use tacit_output::{AtomicFile, PRIVATE};

/// Writes `text` to `path` with mode 0600, or else prints it.
pub fn deliver(path: Option<&Path>, text: &str) -> Result<()> {
    match path {
        Some(path) => OutputFile::private(path)?.finish(text),
        None => print(text),
    }
}

/// The format that the extension of `path` names, if any.
pub fn format_of<Format: ValueEnum>(path: Option<&Path>) -> Option<Format> {
    Format::from_str(path?.extension()?.to_str()?, true).ok()
}

/// Refuses outputs that would replace each other, or a file that the run may need.
pub fn check_replaces_no_input<'a>(
    outputs: impl IntoIterator<Item = &'a Path>,
    inputs: impl Iterator<Item = PathBuf>,
) -> Result<()> {
    let identity = |path: &Path| fs::canonicalize(path).or_else(|_| std::path::absolute(path)).ok();
    let mut taken: Vec<_> = inputs.filter(|it| it.is_file()).map(|it| identity(&it)).collect();
    for output in outputs.into_iter().filter(|it| it.is_file() || !it.exists()) {
        if taken.contains(&identity(output)) {
            bail!("{} is already an input or output of this run; choose another name", output.display());
        }
        taken.push(identity(output));
    }
    Ok(())
}

/// A reader that stops early, as `head` does, changes nothing about the verdict.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            bail!("cannot write to standard output: {cause}; check where it goes, or use -o")
        }
        _ => Ok(()),
    }
}

/// An `AtomicFile` whose errors name it. It is made before the work, so that a bad path costs nothing.
pub struct OutputFile {
    path: PathBuf,
    file: AtomicFile,
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> anyhow::Error {
    move |cause| {
        anyhow!("cannot write {}: {}; choose a file in a writable folder", path.display(), cause.kind())
    }
}

impl OutputFile {
    pub fn new(path: &Path, mode: u32) -> Result<Self> {
        Ok(Self { path: path.to_owned(), file: AtomicFile::create(path, mode).map_err(unwritable(path))? })
    }

    pub fn private(path: &Path) -> Result<Self> {
        Self::new(path, PRIVATE)
    }

    pub fn writer(&self) -> Result<File> {
        self.file.writer().map_err(unwritable(&self.path))
    }

    pub fn write(&self, text: &str) -> Result<()> {
        self.writer()?.write_all(text.as_bytes()).map_err(unwritable(&self.path))
    }

    /// Writes `text`, and puts the file in place.
    pub fn finish(self, text: &str) -> Result<()> {
        self.write(text)?;
        Self::commit_all([self])
    }

    /// Puts the files in place once all are ready.
    pub fn commit_all(files: impl IntoIterator<Item = Self>) -> Result<()> {
        let mut staged = Vec::new();
        for Self { path, file } in files {
            let file = file.stage().map_err(unwritable(&path))?;
            staged.push((file, path));
        }
        staged.into_iter().try_for_each(|(file, path)| file.commit().map_err(unwritable(&path)))
    }
}

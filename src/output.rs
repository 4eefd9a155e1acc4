//! Where a command's result goes: standard output, or a file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, Cursor, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;
use tempfile::NamedTempFile;

/// For results whose counts or drawings can reveal a key.
const PRIVATE: u32 = 0o600;

/// Writes `text` to `path` with mode 0600, or else prints it.
pub fn deliver(path: Option<&Path>, text: String) -> Result<()> {
    match path {
        Some(path) => Staged::new(path, text, PRIVATE)?.commit(),
        None => print(&text),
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

/// An output that is ready to appear whole.
pub struct Staged {
    path: PathBuf,
    /// A finished file to rename, or the text for a device or a pipe, which cannot be replaced.
    contents: Result<NamedTempFile, Box<dyn Read>>,
}

fn unwritable(path: &Path, cause: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {}; choose a file in a writable folder", path.display(), cause.kind())
}

fn is_stream(path: &Path) -> bool {
    path.exists() && !path.is_file() && !path.is_dir()
}

/// The file to replace, so that a link keeps pointing at it, and its folder.
fn place_of(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if target.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(ErrorKind::IsADirectory.into());
    }
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok((target.clone(), folder.to_owned()))
}

impl Staged {
    pub fn new(path: &Path, text: String, mode: u32) -> Result<Self> {
        Self::copy(path, Box::new(Cursor::new(text)), mode)
    }

    fn copy(path: &Path, mut from: Box<dyn Read>, mode: u32) -> Result<Self> {
        if is_stream(path) {
            return Ok(Self { path: path.to_owned(), contents: Err(from) });
        }
        let mut write = || {
            let (target, folder) = place_of(path)?;
            let mut builder = tempfile::Builder::new();
            let mut file =
                builder.prefix(".tacit-").permissions(PermissionsExt::from_mode(mode)).tempfile_in(folder)?;
            io::copy(&mut from, &mut file).map(|_| Self { path: target, contents: Ok(file) })
        };
        write().map_err(|cause| unwritable(path, &cause))
    }

    pub fn commit(self) -> Result<()> {
        let written = match self.contents {
            Ok(file) => file.persist(&self.path).map(drop).map_err(io::Error::from),
            Err(mut from) => {
                File::create(&self.path).and_then(|mut to| io::copy(&mut from, &mut to)).map(drop)
            }
        };
        written.map_err(|cause| unwritable(&self.path, &cause))
    }
}

/// An output that grows during a long run. It has no name until then, so an interrupt leaves nothing.
pub struct Spool {
    path: PathBuf,
    file: File,
}

impl Spool {
    pub fn new(path: &Path) -> Result<Self> {
        let file = match is_stream(path) {
            true => tempfile::tempfile(),
            false => place_of(path).and_then(|(_, folder)| tempfile::tempfile_in(folder)),
        };
        Ok(Self { path: path.to_owned(), file: file.map_err(|cause| unwritable(path, &cause))? })
    }

    pub fn writer(&self) -> Result<File> {
        self.file.try_clone().map_err(|cause| unwritable(&self.path, &cause))
    }

    pub fn write(&self, text: &str) -> Result<()> {
        (&self.file).write_all(text.as_bytes()).map_err(|cause| unwritable(&self.path, &cause))
    }

    /// Gives each its name and mode 0600, once all are ready.
    pub fn commit_all(spools: impl Iterator<Item = Self>) -> Result<()> {
        let stage = |Self { path, mut file }| {
            file.rewind().map_err(|cause| unwritable(&path, &cause))?;
            Staged::copy(&path, Box::new(file), PRIVATE)
        };
        spools.map(stage).collect::<Result<Vec<_>>>()?.into_iter().try_for_each(Staged::commit)
    }
}

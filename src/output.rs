//! Where a command's result goes: standard output, or a file that appears whole or not at all.

use std::fs;
use std::io::{self, ErrorKind, Write};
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

/// A reader that stops early, as `head` does, changes nothing about the verdict.
fn print(text: &str) -> Result<()> {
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
    contents: Result<NamedTempFile, String>,
}

fn unwritable(path: &Path, cause: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {}; choose a file in a writable folder", path.display(), cause.kind())
}

impl Staged {
    pub fn new(path: &Path, text: String, mode: u32) -> Result<Self> {
        if path.exists() && !path.is_file() && !path.is_dir() {
            return Ok(Self { path: path.to_owned(), contents: Err(text) });
        }
        // A link keeps pointing at the file.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder =
            target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let write = || {
            if target.is_dir() {
                return Err(ErrorKind::IsADirectory.into());
            }
            let mut builder = tempfile::Builder::new();
            let mut file =
                builder.prefix(".tacit-").permissions(PermissionsExt::from_mode(mode)).tempfile_in(folder)?;
            file.write_all(text.as_bytes()).map(|()| file)
        };
        let file = write().map_err(|cause| unwritable(path, &cause))?;
        Ok(Self { path: target, contents: Ok(file) })
    }

    pub fn commit(self) -> Result<()> {
        let written = match self.contents {
            Ok(file) => file.persist(&self.path).map(drop).map_err(io::Error::from),
            Err(text) => fs::write(&self.path, text),
        };
        written.map_err(|cause| unwritable(&self.path, &cause))
    }
}

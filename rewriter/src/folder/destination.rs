//! Puts finished files in the output folder: all of them, or none.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::manifest::{FILE_NAME, Manifest};
use crate::error::Error;

/// A folder that does not exist, is empty, or holds nothing but an earlier result.
pub struct Destination {
    path: PathBuf,
}

impl Destination {
    pub fn check(path: &Path) -> Result<Self, Error> {
        let destination =
            Self { path: std::path::absolute(path).map_err(Error::io("use the output folder", path))? };
        destination.check_contents()?;
        destination.staging()?;
        Ok(destination)
    }

    fn check_contents(&self) -> Result<(), Error> {
        let refuse = |why: String| {
            Err(Error::Refused(format!("{} {why}; remove it, or choose another -o", self.path.display())))
        };
        if self.path.symlink_metadata().is_err() {
            return Ok(());
        }
        if !self.path.is_dir() {
            return refuse("exists and is not a folder".into());
        }
        if entries(&self.path).map_err(Error::io("read", &self.path))?.is_empty() {
            return Ok(());
        }
        let Ok(manifest) = Manifest::load(&self.path) else {
            return refuse("is a folder that tacit did not make".into());
        };
        match manifest.foreign_files(&self.path)?.first() {
            Some(file) => refuse(format!("holds {}, which tacit did not write", file.display())),
            None => Ok(()),
        }
    }

    /// A temporary folder on the destination's file system.
    fn staging(&self) -> Result<TempDir, Error> {
        let nearest = self.path.ancestors().find(|path| path.exists()).unwrap_or(&self.path);
        let made = tempfile::Builder::new().prefix(".tacit-").tempdir_in(nearest);
        made.map_err(|cause| {
            Error::Refused(format!(
                "cannot write to {} ({}); choose another -o",
                self.path.display(),
                cause.kind()
            ))
        })
    }

    pub(super) fn install(&self, files: &[(PathBuf, Vec<u8>)]) -> Result<(), Error> {
        self.check_contents()?;
        let earlier = if self.path.exists() {
            Some(entries(&self.path).map_err(Error::io("read", &self.path))?)
        } else {
            None
        };
        let staging = self.staging()?;
        let new = staging.path().join("new");
        let installed = files
            .iter()
            .try_for_each(|(path, bytes)| write_file(&new.join(path), bytes))
            .and_then(|()| match earlier {
                Some(earlier) => self.replace_contents(&earlier, &new, staging.path()),
                None => self
                    .path
                    .parent()
                    .map_or(Ok(()), fs::create_dir_all)
                    .and_then(|()| fs::rename(&new, &self.path)),
            });
        installed.map_err(Error::io("write", &self.path))
    }

    /// The folder itself stays, as it may be a mount point or someone's working directory.
    fn replace_contents(&self, earlier: &[PathBuf], new: &Path, discarded: &Path) -> io::Result<()> {
        let into =
            |folder: &Path, file: &PathBuf| (file.clone(), folder.join(file.file_name().unwrap_or_default()));
        let old = discarded.join("old");
        fs::create_dir(&old)?;
        let mut moves: Vec<_> = earlier.iter().map(|file| into(&old, file)).collect();
        moves.extend(entries(new)?.iter().map(|file| into(&self.path, file)));
        for (done, (from, to)) in moves.iter().enumerate() {
            if let Err(error) = fs::rename(from, to) {
                moves[..done].iter().rev().for_each(|(from, to)| drop(fs::rename(to, from)));
                return Err(error);
            }
        }
        Ok(())
    }
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mode = if path.ends_with(FILE_NAME) { 0o644 } else { 0o755 };
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(bytes)
}

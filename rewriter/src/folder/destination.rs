//! Puts finished files in the output folder: all of them, or none.

use std::fs;
use std::path::{Path, PathBuf};

use super::manifest::Manifest;
use super::staging::{Staging, entries};
use crate::error::Error;

/// A folder that does not exist, is empty, or holds nothing but an earlier result.
pub struct Destination {
    path: PathBuf,
}

impl Destination {
    /// Fails unless a hardened folder can be written there without losing anything.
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
        let (staged, others): (Vec<_>, Vec<_>) =
            self.entries()?.into_iter().partition(|path| is_staging(path));
        // A run that was killed may have put some of its files in place, and not yet its manifest.
        let folders = staged.iter().map(|staging| Staging::files_in(staging)).chain([self.path.clone()]);
        let manifests: Vec<_> = folders.filter_map(|folder| Manifest::load(&folder).ok()).collect();
        if manifests.is_empty() && !others.is_empty() {
            return refuse("is a folder that tacit did not make".into());
        }
        match Manifest::foreign_files(&manifests.iter().collect::<Vec<_>>(), &self.path)?.first() {
            Some(file) => refuse(format!("holds {}, which tacit did not write", file.display())),
            None => Ok(()),
        }
    }

    fn entries(&self) -> Result<Vec<PathBuf>, Error> {
        entries(&self.path).map_err(Error::io("read", &self.path))
    }

    /// A temporary folder on the destination's file system.
    fn staging(&self) -> Result<Staging, Error> {
        let nearest = self.path.ancestors().find(|path| path.exists()).unwrap_or(&self.path);
        Staging::new_in(nearest).map_err(|cause| {
            Error::Refused(format!(
                "cannot write to {} ({}); choose another -o",
                self.path.display(),
                cause.kind()
            ))
        })
    }

    pub(super) fn install(&self, files: &[(PathBuf, Vec<u8>)]) -> Result<(), Error> {
        self.check_contents()?;
        let staging = self.staging()?;
        staging.write(files).map_err(Error::io("write", &self.path))?;
        if !self.path.exists() {
            let parent = self.path.parent().map_or(Ok(()), fs::create_dir_all);
            return parent
                .and_then(|()| staging.become_folder(&self.path))
                .map_err(Error::io("write", &self.path));
        }
        let (staged, earlier): (Vec<_>, Vec<_>) =
            self.entries()?.into_iter().partition(|path| is_staging(path));
        staging.replace(&earlier, &self.path).map_err(Error::io("write", &self.path))?;
        staged.iter().for_each(|folder| Staging::remove_if_abandoned(folder));
        Ok(())
    }
}

fn is_staging(path: &Path) -> bool {
    path.is_dir() && path.file_name().is_some_and(|name| Staging::is_named_like(Path::new(name)))
}

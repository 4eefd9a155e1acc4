//! A temporary folder from which new files take the place of earlier ones. Whenever the process is
//! killed, the output folder has a program and its libraries.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FlockOperation, RenameFlags, flock, renameat_with};
use rustix::io::Errno;
use tacit_abi::LIBRARY_FOLDER;
use tempfile::TempDir;

use super::manifest::FILE_NAME;

const PREFIX: &str = ".tacit-";
const RANDOM_CHARACTERS: usize = 6;

pub struct Staging {
    folder: TempDir,
    /// Locked while the folder is in use.
    _lock: File,
}

pub fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

impl Staging {
    pub fn new_in(parent: &Path) -> io::Result<Self> {
        let folder =
            tempfile::Builder::new().prefix(PREFIX).rand_bytes(RANDOM_CHARACTERS).tempdir_in(parent)?;
        let lock = File::open(folder.path())?;
        // Where folders cannot be locked, none is ever taken for abandoned.
        let _ = flock(&lock, FlockOperation::NonBlockingLockExclusive);
        Ok(Self { folder, _lock: lock })
    }

    pub fn is_named_like(name: &Path) -> bool {
        name.as_os_str()
            .as_bytes()
            .strip_prefix(PREFIX.as_bytes())
            .is_some_and(|rest| rest.len() == RANDOM_CHARACTERS)
    }

    /// Where a staging folder has the new files.
    pub fn files_in(staging: &Path) -> PathBuf {
        staging.join("new")
    }

    /// Removes what a killed run left behind. If that fails, it only takes up room.
    pub fn remove_if_abandoned(staging: &Path) {
        if File::open(staging).is_ok_and(|lock| flock(lock, FlockOperation::NonBlockingLockExclusive).is_ok())
        {
            let _ = fs::remove_dir_all(staging);
        }
    }

    pub fn write(&self, files: &[(PathBuf, Vec<u8>)]) -> io::Result<()> {
        files.iter().try_for_each(|(path, bytes)| {
            let mode = if path == Path::new(FILE_NAME) { 0o644 } else { 0o755 };
            let path = Self::files_in(self.folder.path()).join(path);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(bytes)
        })
    }

    pub fn become_folder(self, path: &Path) -> io::Result<()> {
        fs::rename(Self::files_in(self.folder.path()), path)
    }

    /// Puts the new files in `folder`, and takes the `earlier` ones out. The folder itself stays, as it may
    /// be a mount point or someone's working directory.
    pub fn replace(self, earlier: &[PathBuf], folder: &Path) -> io::Result<()> {
        let new = Self::files_in(self.folder.path());
        let all = entries(&new)?.into_iter().chain(earlier.iter().cloned());
        let mut names: Vec<_> = all.filter_map(|path| path.file_name().map(ToOwned::to_owned)).collect();
        // A program needs its libraries, and the manifest says that the work is done.
        names.sort_by_key(|name| (name != LIBRARY_FOLDER, name == FILE_NAME, name.clone()));
        names.dedup();
        let swap = |name| self.swap(&new.join(name), &folder.join(name));
        for (done, name) in names.iter().enumerate() {
            if let Err(error) = swap(name) {
                names[..done].iter().rev().for_each(|name| drop(swap(name)));
                return Err(error);
            }
        }
        Ok(())
    }

    /// Exchanges what two paths name. One of them may name nothing.
    fn swap(&self, one: &Path, other: &Path) -> io::Result<()> {
        match renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE) {
            Err(Errno::NOENT) if one.symlink_metadata().is_ok() => fs::rename(one, other),
            Err(Errno::NOENT) => fs::rename(other, one),
            // NFS cannot do it in one step.
            Err(Errno::INVAL) => {
                let aside = self.folder.path().join("aside");
                fs::rename(other, &aside)?;
                fs::rename(one, other).inspect_err(|_| drop(fs::rename(&aside, other)))?;
                fs::rename(&aside, one)
            }
            result => Ok(result?),
        }
    }
}

//! A private view of the host's files, for a run that must leave no mark on them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use libc::*;

use super::{Arguments, Errno, Reply, anonymous_file};
use crate::machine::Machine;

/// `/dev/null`, `/dev/zero`, `/dev/urandom` and their kin.
const MEMORY_DEVICES: u32 = 1;

/// What the program writes, renames or removes changes only for itself, in memory.
#[derive(Clone, Default)]
pub struct Overlay {
    /// By device and inode.
    substitutes: BTreeMap<(u64, u64), Rc<File>>,
    /// By canonical path. `None` marks a removed file.
    changed: BTreeMap<PathBuf, Option<Rc<File>>>,
}

fn name_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The canonical form of a path whose last part need not exist.
fn key(path: &Path) -> PathBuf {
    let in_folder = || Some(fs::canonicalize(path.parent()?).ok()?.join(path.file_name()?));
    fs::canonicalize(path).ok().or_else(in_folder).unwrap_or_else(|| path.to_owned())
}

impl Overlay {
    /// The program finds `contents` in this file, under any of its names.
    pub fn substitute(&mut self, path: &Path, contents: File) -> io::Result<()> {
        let metadata = fs::metadata(path)?;
        self.substitutes.insert((metadata.dev(), metadata.ino()), Rc::new(contents));
        Ok(())
    }

    /// A name under which the host can read what was substituted for this file.
    pub fn contents(&self, path: &Path) -> Option<PathBuf> {
        self.redirect(path).ok().flatten()
    }

    /// Where the host holds what the program knows as `path`, if not there.
    pub(super) fn redirect(&self, path: &Path) -> Reply<Option<PathBuf>> {
        let file = match self.changed.get(&key(path)) {
            Some(changed) => Some(changed.as_ref().ok_or(Errno(ENOENT))?),
            None => fs::metadata(path).ok().and_then(|it| self.substitutes.get(&(it.dev(), it.ino()))),
        };
        Ok(file.map(|file| name_of(file)))
    }

    fn current(&self, path: &Path) -> Option<PathBuf> {
        Some(self.redirect(path).ok()?.unwrap_or_else(|| path.to_owned())).filter(|path| path.exists())
    }

    /// The private copy of a regular file, made now if there was none.
    fn own(&mut self, path: &Path) -> io::Result<Rc<File>> {
        if let Some(Some(file)) = self.changed.get(&key(path)) {
            return Ok(file.clone());
        }
        let mut copy = anonymous_file()?;
        if let Some(current) = self.current(path) {
            io::copy(&mut File::open(current)?, &mut copy)?;
        }
        let copy = Rc::new(copy);
        self.changed.insert(key(path), Some(copy.clone()));
        Ok(copy)
    }

    /// Prepares to open `path`, and returns the flags to open it with.
    pub(super) fn before_open(&mut self, path: &Path, flags: i32) -> Reply<i32> {
        let writes = flags & O_ACCMODE != O_RDONLY || flags & (O_CREAT | O_TRUNC) != 0;
        match self.current(path).map(fs::metadata).transpose()? {
            Some(_) if flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL => return Err(Errno(EEXIST)),
            Some(it) if it.is_dir() => return Ok(flags),
            Some(it) if it.file_type().is_char_device() && major(it.rdev()) == MEMORY_DEVICES => {}
            // Pipes, terminals and disks cannot be copied.
            Some(it) if !it.is_file() => return Err(Errno(EACCES)),
            None if flags & O_CREAT == 0 => return Err(Errno(ENOENT)),
            _ if writes => drop(self.own(path)?),
            _ => {}
        }
        Ok(flags & !(O_CREAT | O_EXCL | O_NOFOLLOW))
    }

    fn relink(&mut self, from: &Path, to: Option<&Path>, removes: bool) -> Reply {
        if !self.current(from).ok_or(Errno(ENOENT))?.is_file() {
            return Ok(0);
        }
        let file = to.map(|_| self.own(from)).transpose()?;
        if removes {
            self.changed.insert(key(from), None);
        }
        self.changed.extend(to.map(|to| (key(to), file)));
        Ok(0)
    }
}

#[allow(non_upper_case_globals, reason = "libc's names for the calls")]
impl Machine {
    /// Answers the calls that would change the host's files, if the run has an overlay.
    pub(super) fn overlay_call(&mut self, number: i64, [a, b, c, d, ..]: Arguments) -> Option<Reply> {
        const HERE: u64 = AT_FDCWD as u64;
        self.process.files.overlay.as_ref()?;
        Some(match number {
            SYS_unlink => self.relink((HERE, a), None, true),
            SYS_unlinkat => self.relink((a, b), None, true),
            SYS_rename | SYS_link => self.relink((HERE, a), Some((HERE, b)), number == SYS_rename),
            SYS_renameat | SYS_renameat2 | SYS_linkat => {
                self.relink((a, b), Some((c, d)), number != SYS_linkat)
            }
            SYS_mkdir | SYS_mkdirat | SYS_rmdir | SYS_symlink | SYS_symlinkat | SYS_truncate => Ok(0),
            SYS_chmod | SYS_fchmod | SYS_fchmodat | SYS_utimensat => Ok(0),
            SYS_chown | SYS_lchown | SYS_fchown | SYS_fchownat => Ok(0),
            _ => return None,
        })
    }

    /// Each name is a directory's descriptor and the address of a path.
    fn relink(&mut self, from: (u64, u64), to: Option<(u64, u64)>, removes: bool) -> Reply {
        let mut resolve = |(directory, path)| -> Reply<PathBuf> {
            let path = self.path(path)?;
            Ok(self.process.files.rooted(&self.process.files.unredirected_path(path, directory)?, directory))
        };
        let (from, to) = (resolve(from)?, to.map(&mut resolve).transpose()?);
        let overlay = self.process.files.overlay.as_mut().expect("the caller found one");
        overlay.relink(&from, to.as_deref(), removes)
    }
}

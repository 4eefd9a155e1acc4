//! Writes a file so that a reader finds either the earlier contents or all of the new ones.
//!
//! A symbolic link is followed, and stays a link. A device or a pipe cannot be replaced, so it is written to.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// The mode of results whose counts or drawings can reveal a key.
pub const PRIVATE: u32 = 0o600;
/// The mode of any other file, before the umask.
pub const SHARED: u32 = 0o666;

/// Linux follows no more links than this.
const MOST_LINKS: usize = 40;

enum Target {
    /// A regular file, or a name that is still free, in this folder.
    File {
        path: PathBuf,
        folder: PathBuf,
    },
    Stream(PathBuf),
}

impl Target {
    fn of(given: &Path) -> io::Result<Self> {
        if given.is_dir() || given.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(ErrorKind::IsADirectory.into());
        }
        let mut path = std::path::absolute(given)?;
        for _ in 0..MOST_LINKS {
            let folder = fs::canonicalize(path.parent().unwrap_or(&path))?;
            // A link there, as behind /dev/stdout, stands for an open descriptor and not for a name.
            if folder.starts_with("/proc") && path.exists() {
                return Ok(Self::Stream(path));
            }
            match fs::read_link(&path) {
                Ok(next) => path = folder.join(next),
                Err(_) if path.exists() && !path.is_file() => return Ok(Self::Stream(path)),
                Err(_) => return Ok(Self::File { path, folder }),
            }
        }
        Err(io::Error::other("too many levels of symbolic links"))
    }
}

/// A file that is being written. It has no name yet, so an interrupt leaves nothing behind.
pub struct AtomicFile {
    target: Target,
    mode: u32,
    contents: File,
}

/// A finished file that one rename puts in place. Stage all the files of a result before committing any.
pub struct StagedFile(Staged);

enum Staged {
    Beside { path: PathBuf, copy: NamedTempFile },
    ForStream { path: PathBuf, contents: File },
}

/// The cause alone, without the temporary name that `tempfile` adds to it.
fn bare(error: io::Error) -> io::Error {
    error.kind().into()
}

impl AtomicFile {
    /// Fails where the file could not be put in place, so that a long run is not wasted.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        let target = Target::of(path)?;
        let contents = match &target {
            Target::File { folder, .. } => tempfile::tempfile_in(folder),
            Target::Stream(_) => tempfile::tempfile(),
        };
        Ok(Self { target, mode, contents: contents.map_err(bare)? })
    }

    /// Another handle that writes to the same contents.
    pub fn writer(&self) -> io::Result<File> {
        self.contents.try_clone()
    }

    /// Does all that can fail for lack of room.
    pub fn stage(mut self) -> io::Result<StagedFile> {
        self.contents.rewind()?;
        Ok(StagedFile(match self.target {
            Target::Stream(path) => Staged::ForStream { path, contents: self.contents },
            Target::File { path, folder } => {
                let mut builder = tempfile::Builder::new();
                builder.prefix(".tacit-").permissions(Permissions::from_mode(self.mode));
                let mut copy = builder.tempfile_in(folder).map_err(bare)?;
                io::copy(&mut self.contents, copy.as_file_mut())?;
                copy.as_file().sync_all()?;
                Staged::Beside { path, copy }
            }
        }))
    }

    /// Puts the file in place.
    pub fn commit(self) -> io::Result<()> {
        self.stage()?.commit()
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.contents.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.contents.flush()
    }
}

impl StagedFile {
    /// Puts the file in place.
    pub fn commit(self) -> io::Result<()> {
        match self.0 {
            Staged::Beside { path, copy } => copy.persist(path).map(drop).map_err(|failure| failure.error),
            Staged::ForStream { path, mut contents } => {
                io::copy(&mut contents, &mut OpenOptions::new().append(true).open(path)?).map(drop)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    fn write(path: &Path, text: &str) -> io::Result<()> {
        let mut file = AtomicFile::create(path, PRIVATE)?;
        file.write_all(text.as_bytes())?;
        file.commit()
    }

    #[test]
    fn nothing_changes_before_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("result");
        write(&path, "old").unwrap();
        AtomicFile::create(&path, PRIVATE).unwrap().write_all(b"abandoned").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, PRIVATE);
    }

    #[test]
    fn a_link_stays_a_link_even_if_it_leads_nowhere_yet() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("link");
        symlink("target", &link).unwrap();
        for text in ["first", "second"] {
            write(&link, text).unwrap();
            assert!(link.is_symlink());
            assert_eq!(fs::read_to_string(folder.path().join("target")).unwrap(), text);
        }
    }

    #[test]
    fn an_open_descriptor_is_written_to() {
        let mut nameless = tempfile::tempfile().unwrap();
        write(Path::new(&format!("/dev/fd/{}", nameless.as_raw_fd())), "text").unwrap();
        let mut text = String::new();
        nameless.read_to_string(&mut text).unwrap();
        assert_eq!(text, "text");
    }

    #[test]
    fn a_place_that_cannot_take_a_file_fails_at_once() {
        let folder = tempfile::tempdir().unwrap();
        symlink("circle", folder.path().join("circle")).unwrap();
        for name in ["", "missing/file", "new/", "circle"] {
            assert!(AtomicFile::create(&folder.path().join(name), PRIVATE).is_err(), "{name}");
        }
    }
}

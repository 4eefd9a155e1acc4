//! Finds the program that a command names.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use tacit_analyzer::check_program;

use crate::Error;

/// Finds a program as a shell would, checks that tacit can handle it, and returns its canonical path.
pub fn resolve_program(name: &OsStr) -> Result<PathBuf, Error> {
    let found = if name.as_bytes().contains(&b'/') { PathBuf::from(name) } else { search_path(name)? };
    let path = fs::canonicalize(&found).map_err(|cause| {
        Error::Command(format!("cannot find the program {}: {cause}; check its path", found.display()))
    })?;
    check_program(&path)?;
    if !is_executable(&path) {
        return Err(Error::Command(format!("{} is not executable; allow it with chmod +x", path.display())));
    }
    Ok(path)
}

fn search_path(name: &OsStr) -> Result<PathBuf, Error> {
    let folders = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    env::split_paths(&folders)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file() && is_executable(path))
        .ok_or_else(|| {
            Error::Command(format!(
                "cannot find the program {0} in PATH; give its path, as in ./{0}",
                name.display()
            ))
        })
}

fn is_executable(path: &Path) -> bool {
    // SAFETY: the pointer is to a string that ends in a zero and outlives the call.
    CString::new(path.as_os_str().as_bytes())
        .is_ok_and(|path| unsafe { libc::access(path.as_ptr(), libc::X_OK) } == 0)
}

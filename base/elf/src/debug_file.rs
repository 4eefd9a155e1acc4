//! Finds a module's separate debug file where GDB would: by build id, then by `.gnu_debuglink`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::{File, Object};

use crate::Image;

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

pub struct DebugFiles {
    /// The module itself, unless it has a separate file.
    pub dwarf: PathBuf,
    /// What `dwz` moved out of it.
    pub supplement: Option<PathBuf>,
}

pub fn find(path: &Path, image: &Image, extra_folders: &[PathBuf]) -> DebugFiles {
    let folders: Vec<&Path> =
        extra_folders.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_FOLDER)]).collect();
    let separate =
        File::parse(image.data).ok().filter(|module| !module.has_debug_symbols()).and_then(|module| {
            let by_id = module.build_id().ok().flatten().and_then(|id| by_build_id(id, None, &folders));
            by_id.or_else(|| by_link(path, &module, &folders))
        });
    let dwarf = separate.unwrap_or_else(|| path.to_owned());
    DebugFiles { supplement: supplement(&dwarf, &folders), dwarf }
}

/// A binary chooses these names, and reading a device or a pipe might never end.
fn read_regular(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then(|| fs::read(path).ok()).flatten()
}

fn by_build_id(id: &[u8], suggested: Option<PathBuf>, folders: &[&Path]) -> Option<PathBuf> {
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    let (first, rest) = hex.split_at_checked(2)?;
    let usual = folders.iter().map(|folder| folder.join(format!(".build-id/{first}/{rest}.debug")));
    let has_id = |data: Vec<u8>| File::parse(&data[..]).is_ok_and(|file| file.build_id() == Ok(Some(id)));
    suggested.into_iter().chain(usual).find(|path| read_regular(path).is_some_and(has_id))
}

fn by_link(path: &Path, module: &File, folders: &[&Path]) -> Option<PathBuf> {
    let (name, checksum) = module.gnu_debuglink().ok()??;
    let beside = path.parent()?;
    let mirrored = beside.strip_prefix("/").unwrap_or(beside);
    let elsewhere = folders.iter().flat_map(|folder| [folder.to_path_buf(), folder.join(mirrored)]);
    let places = [beside.to_owned(), beside.join(".debug")].into_iter().chain(elsewhere);
    places
        .map(|folder| folder.join(OsStr::from_bytes(name)))
        .find(|candidate| read_regular(candidate).is_some_and(|data| crc32fast::hash(&data) == checksum))
}

fn supplement(dwarf: &Path, folders: &[&Path]) -> Option<PathBuf> {
    let data = read_regular(dwarf)?;
    let (name, id) = File::parse(&data[..]).ok()?.gnu_debugaltlink().ok()??;
    let beside = fs::canonicalize(dwarf).ok()?.with_file_name(OsStr::from_bytes(name));
    by_build_id(id, Some(beside), folders)
}

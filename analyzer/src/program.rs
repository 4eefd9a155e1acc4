//! Tells a program that can be traced from the other things that users name.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tacit_elf::{Image, constants as elf};

use crate::Error;

const CLASS_OFFSET: usize = 4;
const MACHINE_OFFSET: usize = 18;

/// Fails, and names the cause, unless the file is a program that can be traced.
pub fn check_program(path: &Path) -> Result<(), Error> {
    let problem = if path.to_str().is_none() {
        Some("has a path that is not UTF-8, which a profile cannot hold; rename it".into())
    } else if path.is_file() {
        fs::read(path).map_or_else(
            |cause| Some(format!("cannot be read: {cause}; check its permissions")),
            |data| problem_with(&data),
        )
    } else {
        Some("is not a regular file; name an x86-64 Linux program".into())
    };
    problem.map_or(Ok(()), |problem| Err(Error::Program { path: path.to_owned(), problem }))
}

fn problem_with(data: &[u8]) -> Option<String> {
    const TRUNCATED: &str = "is truncated or damaged; build or install it again";
    let problem = match data.get(MACHINE_OFFSET..MACHINE_OFFSET + 2) {
        _ if data.starts_with(b"#!") => "is a script; name the program that it runs, or its interpreter",
        _ if !data.starts_with(&elf::ELFMAG) => "is not an ELF file; name an x86-64 Linux program",
        None => TRUNCATED,
        Some(_) if data[CLASS_OFFSET] == elf::ELFCLASS32 => "is a 32-bit program; use an x86-64 build",
        Some(machine) if machine != elf::EM_X86_64.to_le_bytes() => {
            "is for another architecture; use an x86-64 build"
        }
        Some(_) => return problem_with_contents(data).unwrap_or(Some(TRUNCATED.into())),
    };
    Some(problem.into())
}

/// Fails if the file is damaged.
fn problem_with_contents(data: &[u8]) -> Result<Option<String>, ()> {
    const TYPE_OFFSET: usize = 16;
    let library =
        || Some("is a library or an object file, not a program; name a program that uses it".into());
    if [elf::ET_REL, elf::ET_CORE].iter().any(|kind| data[TYPE_OFFSET..].starts_with(&kind.to_le_bytes())) {
        return Ok(library());
    }
    let image = Image::parse_headers(data).map_err(drop)?;
    image.loadable().next().ok_or(())?;
    if image.entry() == 0 {
        return Ok(library());
    }
    let missing =
        image.interpreter().map(|name| Path::new(OsStr::from_bytes(name))).filter(|path| !path.is_file());
    Ok(missing.map(|loader| format!("needs the loader {}, which is missing; install it", loader.display())))
}

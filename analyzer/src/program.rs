//! Tells a program that can be traced from the other things that users name.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::Error;

const CLASS_OFFSET: usize = 4;
const MACHINE_OFFSET: usize = 18;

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

fn problem_with_contents(data: &[u8]) -> Result<Option<String>, ()> {
    let header = FileHeader64::<LE>::parse(data).map_err(drop)?;
    if !matches!(header.e_type(LE), elf::ET_EXEC | elf::ET_DYN) || header.e_entry(LE) == 0 {
        return Ok(Some("is a library or an object file, not a program; name a program that uses it".into()));
    }
    let segments = header.program_headers(LE, data).map_err(drop)?;
    segments.iter().find(|segment| segment.p_type(LE) == elf::PT_LOAD).ok_or(())?;
    header.section_headers(LE, data).map_err(drop)?;
    for segment in segments {
        segment.data(LE, data)?;
        if let Some(loader) = segment.interpreter(LE, data).map_err(drop)?.map(std::ffi::OsStr::from_bytes)
            && !Path::new(loader).is_file()
        {
            return Ok(Some(format!("needs the loader {}, which is missing; install it", loader.display())));
        }
    }
    Ok(None)
}

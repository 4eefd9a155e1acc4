//! Names the instructions of a profile, whether its modules are hardened or not.

use std::fs;

use tacit_elf::origins::Origins;
use tacit_elf::{Frame, Image, Symboliser};
use tacit_profile::{Finding, Place, Profile};
use tacit_report::is_parser;

use crate::{Error, Part, Site};

struct Module {
    name: String,
    origins: Option<Origins>,
    symboliser: Symboliser,
}

pub struct Namer<'a> {
    profile: &'a Profile,
    modules: Vec<Module>,
}

impl<'a> Namer<'a> {
    pub fn new(profile: &'a Profile) -> Result<Self, Error> {
        let read = |path: &std::path::Path| {
            let unreadable = |cause| Error::Io(format!("read {}", path.display()), cause);
            let bytes = fs::read(path).map_err(unreadable)?;
            let image = Image::parse_loosely(&bytes)
                .map_err(|_| unreadable(std::io::ErrorKind::InvalidData.into()))?;
            let name = path.file_name().unwrap_or_default().to_string_lossy().into();
            Ok(Module {
                name,
                origins: Origins::read(&bytes),
                symboliser: Symboliser::new(path, &image, &[]),
            })
        };
        let modules =
            profile.modules.iter().map(|module| read(&module.path)).collect::<Result<_, Error>>()?;
        Ok(Self { profile, modules })
    }

    /// The original's address for one in a module. The runtime has none.
    pub fn original(&self, module: usize, address: u64) -> Option<u64> {
        self.modules[module].origins.as_ref().map_or(Some(address), |origins| origins.original(address))
    }

    fn function(&self, module: usize, address: u64) -> Option<String> {
        let functions = self.modules[module].symboliser.functions();
        self.original(module, address)
            .and_then(|original| functions.name_at(original))
            .or_else(|| functions.name_at(address))
    }

    /// For the instruction at `address`, whose original lies at `offset`.
    pub fn site(&self, module: usize, address: u64, offset: u64) -> Site {
        let Module { name, symboliser, .. } = &self.modules[module];
        let source = Frame::most_telling(&symboliser.frames_at(offset)).position();
        Site { module: name.clone(), offset, function: self.function(module, address), source }
    }

    /// A finding belongs to a part only if it always ran under a function of that part.
    pub fn part(&self, module: usize, finding: &Finding) -> Part {
        let is_always_under = |is_wanted: fn(&str) -> bool| {
            let is_one = |&Place(module, address): &Place| {
                self.function(module, address).is_some_and(|name| is_wanted(&name))
            };
            let has_one = |&stack: &usize| self.profile.stacks[stack].iter().any(is_one);
            is_one(&Place(module, finding.address))
                || (!finding.stacks.is_empty() && finding.stacks.keys().all(has_one))
        };
        if is_always_under(is_printer) {
            Part::Output
        } else if is_always_under(is_parser) {
            Part::Parsing
        } else {
            Part::Algorithm
        }
    }
}

/// Whether this is one of the C library's functions that write to a stream, under any of its names.
fn is_printer(function: &str) -> bool {
    const NAMES: [&str; 10] =
        ["fwrite", "fputs", "puts", "fputc", "putc", "putchar", "printf", "fprintf", "vprintf", "dprintf"];
    let name = function.trim_start_matches('_').trim_start_matches("IO_");
    NAMES.contains(&name.trim_end_matches("_chk").trim_end_matches("_unlocked"))
}

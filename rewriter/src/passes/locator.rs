//! Names instructions for a summary, with their functions and source lines.

use std::cell::OnceCell;

use serde::Serialize;
use tacit_elf::{Frame, Image, Symboliser};

use crate::facts::procedures::Site;
use crate::folder::Source;

/// Of each list, so many are printed. `--summary` has them all.
const MOST_PRINTED: usize = 50;

#[derive(Serialize)]
pub struct NamedSite {
    module: String,
    offset: u64,
    function: Option<String>,
    file: Option<String>,
    line: Option<u32>,
}

impl std::fmt::Display for NamedSite {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}+{:#x}", self.module, self.offset)?;
        self.function.iter().try_for_each(|function| write!(out, " in {function}"))?;
        let file = self.file.as_ref().and_then(|file| file.rsplit('/').next());
        file.zip(self.line).iter().try_for_each(|(file, line)| write!(out, " ({file}:{line})"))
    }
}

/// Finds names and source lines. A module's debugging information is read when first needed.
pub struct Locator<'a> {
    modules: Vec<(&'a Source, OnceCell<Option<Symboliser>>)>,
}

impl<'a> Locator<'a> {
    pub fn new(sources: &'a [Source]) -> Self {
        Self { modules: sources.iter().map(|source| (source, OnceCell::new())).collect() }
    }

    /// Innermost first.
    fn frames(&self, site: Site) -> Vec<Frame> {
        let (source, symboliser) = &self.modules[site.module];
        let read = || Some(Symboliser::new(&source.path, &Image::parse_loosely(&source.data).ok()?, &[]));
        symboliser
            .get_or_init(read)
            .as_ref()
            .map_or(Vec::new(), |symboliser| symboliser.frames_at(site.address))
    }

    /// The compiled function, not one that was inlined into it.
    pub fn symbol(&self, site: Site) -> Option<String> {
        self.frames(site).pop()?.function
    }

    pub fn place(&self, site: Site) -> NamedSite {
        let source = Frame::most_telling(&self.frames(site));
        let module = self.modules[site.module].0.name.display().to_string();
        NamedSite {
            module,
            offset: site.address,
            function: source.function,
            file: source.file,
            line: source.line,
        }
    }
}

pub fn listed<T>(entries: &[T], describe: impl Fn(&T) -> String) -> impl Iterator<Item = String> {
    let rest = entries.len().checked_sub(MOST_PRINTED).filter(|&rest| rest > 0);
    let more = rest.map(|rest| format!("And {rest} more, which --summary lists."));
    entries.iter().take(MOST_PRINTED).map(describe).chain(more)
}

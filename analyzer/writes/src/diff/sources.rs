//! Gives the places in a comparison their source lines, where the traced files are still at hand.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use tacit_elf::{Frame, Image, Symboliser};

use super::Comparison;
use crate::file::{Module, Trace};

fn open_unchanged(module: &Module) -> Option<Symboliser> {
    // Reading a device or a pipe might never end.
    let path = Some(Path::new(&module.path)).filter(|path| path.is_file())?;
    let data = fs::read(path).ok().filter(|data| tacit_profile::sha256_hex(data) == module.sha256)?;
    Some(Symboliser::new(path, &Image::parse_loosely(&data).ok()?, &[]))
}

impl Comparison {
    /// Reads the modules that the traces name. One that is gone or has changed is passed over.
    pub fn add_source_lines(&mut self, traces: [&Trace; 2]) {
        let findings = self.sites.iter_mut().chain(&mut self.closed).map(|finding| &mut finding.place);
        let partings =
            self.partings.iter_mut().flat_map(|it| it.targets.iter_mut().flatten().chain([&mut it.place]));
        let timelines = self.timelines.iter_mut().map(|timeline| &mut timeline.place);
        let mut symbolisers = HashMap::new();
        for place in findings.chain(partings).chain(timelines).filter(|place| !place.in_runtime) {
            let symboliser = symbolisers
                .entry(place.listed_at)
                .or_insert_with_key(|&(side, module)| open_unchanged(&traces[side].index.modules[module]));
            if let Some(symboliser) = symboliser {
                let source = Frame::most_telling(&symboliser.frames_at(place.offset));
                place.function = source.function.or(place.function.take());
                (place.file, place.line) = (source.file, source.line);
            }
        }
    }
}

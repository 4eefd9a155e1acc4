//! Gives the places in a comparison their source lines, where the traced files are still at hand.

use std::collections::HashMap;
use std::path::Path;

use tacit_report::Binary;

use super::Comparison;
use crate::file::Trace;

impl Comparison {
    /// Reads the modules that the traces name. One that is gone or has changed is passed over.
    pub fn add_source_lines(&mut self, traces: [&Trace; 2]) {
        let findings = self.sites.iter_mut().chain(&mut self.closed).map(|finding| &mut finding.place);
        let partings =
            self.partings.iter_mut().flat_map(|it| it.targets.iter_mut().flatten().chain([&mut it.place]));
        let timelines = self.timelines.iter_mut().map(|timeline| &mut timeline.place);
        let mut binaries = HashMap::new();
        for place in findings.chain(partings).chain(timelines).filter(|place| !place.in_runtime) {
            let binary = binaries.entry(place.listed_at).or_insert_with_key(|&(side, module)| {
                let module = &traces[side].index.modules[module];
                Binary::open_unchanged(Path::new(&module.path), &module.sha256)
            });
            if let Some(source) = binary.as_ref().map(|binary| binary.locate(place.offset).source) {
                place.function = source.function.or(place.function.take());
                (place.file, place.line) = (source.file, source.line);
            }
        }
    }
}

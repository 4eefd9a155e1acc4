//! Makes a trace of the run that an analysis performs.

mod audit;
mod history;
mod loads;
mod pairing;
mod recorder;
mod sites;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use tacit_pintools::WriteWatch;
use tacit_profile::Profile;

pub use audit::{Audit, Weakness};
pub use sites::is_hardened;

use crate::Error;
use crate::file::{Index, Writer};
use recorder::Recorder;

/// Dropping a recording leaves no file, and any earlier trace as it was.
pub struct Recording {
    recorder: Rc<RefCell<Recorder>>,
    has_fixed_clock: bool,
}

impl Recording {
    /// Prepares to write a trace at `path`, which appears only once it is finished.
    pub fn start(path: &Path, has_fixed_clock: bool) -> Result<Self, Error> {
        Ok(Self { recorder: Rc::new(RefCell::new(Recorder::new(Writer::create(path)?))), has_fixed_clock })
    }

    /// What to give the tracer, which must have ended before `finish`.
    pub fn watch(&self) -> WriteWatch {
        WriteWatch { observer: self.recorder.clone(), is_repeatable: self.has_fixed_clock }
    }

    /// Writes the trace, and returns its index and size. `profile` is that of the recorded run.
    pub fn finish(self, profile: &Profile) -> Result<(Index, u64), Error> {
        let recorder = Rc::into_inner(self.recorder).expect("the tracer has ended").into_inner();
        let (writer, mut index) = recorder.finish();
        index.has_fixed_clock = self.has_fixed_clock;
        // In a hardened program, the profile has the addresses of the rewritten code.
        if !index.is_hardened() {
            let analysed: Vec<_> = index
                .modules
                .iter()
                .map(|it| profile.modules.iter().find(|m| m.sha256 == it.sha256))
                .collect();
            for site in &mut index.sites {
                site.stores_secret = analysed[site.module]
                    .is_some_and(|module| module.secret_stores.contains_key(&site.offset));
            }
            index.knows_secrets = index.sites.iter().any(|site| site.stores_secret);
        }
        let bytes = writer.finish(&mut index)?;
        Ok((index, bytes))
    }
}

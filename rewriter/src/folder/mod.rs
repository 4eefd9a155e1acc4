//! A program with its loader and libraries, on their way into a folder that can be moved.

mod destination;
mod draft;
mod manifest;
mod plug_ins;
mod search;
mod sources;
mod staging;
mod summary;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

pub use destination::Destination;
pub use draft::{Draft, Output};
pub use manifest::{Drift, Invocation, Manifest};
pub use sources::check_can_harden;
pub(crate) use sources::{Part, Source, check_supported};
pub use summary::{ModuleSummary, Place, Summary};
use tacit_profile::{Conduct, Profile};

use crate::defense::Defenses;
use crate::options::Options;

/// What to harden, and how.
pub struct Job {
    /// What training learned. Without training, it only names the program.
    pub profile: Profile,
    /// The hardened program's file name.
    pub name: OsString,
    /// Libraries that training did not load, and folders of such.
    pub libraries: Vec<PathBuf>,
    /// What to apply.
    pub defenses: Defenses,
    /// How to mask.
    pub options: Options,
    /// Whether `non-transient` leaves the stacks unmarked.
    pub public_stack: bool,
    /// Recorded in the manifest, for `tacit rebuild`.
    pub invocation: Invocation,
}

/// What is known about a job beyond its own fields.
#[non_exhaustive]
pub struct Supplement {
    /// What training saw the program ask of the kernel. One that would be stopped for it is refused.
    pub conduct: Conduct,
    /// The names or paths of modules that handle secrets, whatever training saw.
    pub secret_modules: Vec<OsString>,
    /// Whether training ran without the user naming any secret.
    pub names_no_secret: bool,
    /// For `non-transient`: whether calls that use no secret run on an unmarked stack.
    pub splits_stack: bool,
    /// Whether training was shown AVX-512.
    pub was_shown_avx512: bool,
    /// Whether the masked program is shown AVX-512, and runs only where there is that.
    pub has_avx512: bool,
    /// Programs that the first one starts, which are masked into the same folder. Links need not be resolved.
    pub helpers: Vec<PathBuf>,
    /// The absolute path that the first was started by, if that has links in it.
    pub started_as: Option<PathBuf>,
    /// Whether each program is told that it lies where its original does. By default, those are that training saw look
    /// for files from there.
    pub tells_original_path: Option<bool>,
    /// For the manifest: the variables by which programs, libraries and plug-ins were found. `None` is an unset one.
    pub environment: BTreeMap<String, Option<String>>,
}

impl Supplement {
    /// Names no module.
    pub fn new(conduct: Conduct) -> Self {
        Self {
            conduct,
            secret_modules: Vec::new(),
            names_no_secret: false,
            splits_stack: false,
            was_shown_avx512: false,
            has_avx512: false,
            helpers: Vec::new(),
            started_as: None,
            tells_original_path: None,
            environment: BTreeMap::new(),
        }
    }
}

//! The defences that can be plugged into the core, each in its own folder. This is the only file
//! that names them.
//!
//! Bits of [`crate::tag::Tag`] in use: 8 and 9, by `non_transient`.
//! Its stamp is `secure_memory`'s.

mod branch_trace;
pub(crate) mod dual_path;
mod no_speculation;
mod non_transient;
mod secure_memory;
mod spt;
mod stl;

use std::str::FromStr;

pub use self::secure_memory::Fault;
pub(crate) use self::secure_memory::{CiphertextWatch, MemorySide, check_faults};
use crate::pipeline::{Core, Defense, Defenses};
use crate::simulation::Options;

/// Declares a choice among named things, with its list and its parser.
macro_rules! named {
    ($(#[$doc:meta])* $kind:ident { $($variant:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(missing_docs, reason = "docs/core-model.md and docs/secure-memory.md describe each by its name")]
        pub enum $kind { $($variant),* }

        impl $kind {
            /// As options spell them.
            pub const NAMES: &[&str] = &[$($name),*];
        }

        impl FromStr for $kind {
            type Err = String;

            fn from_str(name: &str) -> Result<Self, String> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(format!("choose among {}", Self::NAMES.join(", "))),
                }
            }
        }
    };
}

named! {
    /// A restriction on speculation that the user chooses, whatever hints the program holds.
    Policy {
        None "none",
        NoSpeculation "no-speculation",
        Stl "stl",
        Spt "spt",
        Prospect "prospect",
        ContextLight "context-light",
    }
}

named! {
    /// What stands between the last cache and DRAM.
    MemoryPolicy {
        Plain "plain",
        Wait "wait",
        AuthenThenWrite "authen-then-write",
        Unsafe "unsafe",
        Poison "poison",
    }
}

/// The defences whose hints change which instructions run.
pub(crate) fn that_change_paths(core: &Core) -> Vec<Box<dyn Defense>> {
    vec![Box::new(dual_path::DualPath::new(&core.config.dual_path))]
}

/// The defences that follow one program's hints.
fn of_program(policies: &[Policy], ignore_hints: bool, core: &Core) -> Vec<Box<dyn Defense>> {
    let mut defenses = Vec::new();
    if !ignore_hints {
        defenses.extend(that_change_paths(core));
        defenses.push(Box::<branch_trace::BranchTrace>::default());
    }
    // Each of these policies takes the marked pages, and enforces them in its own way.
    if policies.contains(&Policy::ContextLight) {
        defenses.push(Box::new(non_transient::Light::new()));
    } else if policies.contains(&Policy::Prospect) {
        defenses.push(Box::new(non_transient::NonTransient::prospect(core)));
    } else if !ignore_hints {
        defenses.push(Box::new(non_transient::NonTransient::context(core)));
    }
    defenses
}

/// The defences of a run.
pub(crate) fn choose(options: &Options, core: &Core, of_memory: Vec<Box<dyn Defense>>) -> Defenses {
    let mut defenses: Vec<Box<dyn Defense>> = Vec::new();
    if options.policies.contains(&Policy::NoSpeculation) {
        defenses.push(Box::new(no_speculation::NoSpeculation));
    }
    if options.policies.contains(&Policy::Stl) {
        defenses.push(Box::new(stl::Stl));
    }
    if options.policies.contains(&Policy::Spt) {
        defenses.push(Box::new(spt::Spt::new(core)));
    }
    // Last, so that what they are asked to allow no longer waits for any other.
    defenses.extend(of_memory);
    let (policies, ignore_hints) = (options.policies.clone(), options.ignore_hints);
    Defenses::new(core, Box::new(move |core| of_program(&policies, ignore_hints, core)), defenses)
}

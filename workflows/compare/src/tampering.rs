//! Tests secure memory's claim: an altered block halts the machine, and the bus shows nothing of what it held.

use std::ffi::OsString;
use std::path::Path;

use tacit_profile::{Module, Profile};

use crate::Error;
use crate::comparison::View;
use crate::leak_check::{Difference, Inputs};
use crate::runner::Runner;

/// So many loads of secrets get a fault. The first that runs ends the run.
const MOST_FAULTS: usize = 32;

pub struct Tampering<'a> {
    runner: &'a Runner<'a>,
    inputs: &'a [Inputs],
    /// For `tacit sim`.
    options: Vec<OsString>,
}

/// Flips a bit of the secret that each instruction is about to load. Those that the user's own code loads come first.
fn faults(profile: &Profile) -> impl Iterator<Item = OsString> {
    let mut modules: Vec<&Module> = profile.modules.iter().collect();
    modules.sort_by_key(|module| module.path != profile.program);
    let faults = modules.into_iter().flat_map(|module| {
        let name = module.path.file_name().unwrap_or_default().to_string_lossy();
        // An instruction that also loads public data might be altered before it meets a secret.
        let loads = module.secret_loads.keys().filter(|load| {
            let block = module.blocks.range(..=**load).next_back();
            block.is_some_and(|(_, block)| block.runs <= module.secret_loads[load])
        });
        loads.map(move |load| format!("--fault=flip:%operand:2@/{name}+{load:#x}").into())
    });
    faults.take(MOST_FAULTS)
}

impl<'a> Tampering<'a> {
    pub fn new(
        runner: &'a Runner<'a>,
        profile: &Profile,
        core_options: &[OsString],
        inputs: &'a [Inputs],
    ) -> Self {
        // Nothing is verified outside a region.
        let whole_run = core_options.iter().filter(|it| !it.as_encoded_bytes().starts_with(b"--region="));
        Self { runner, inputs, options: whole_run.cloned().chain(faults(profile)).collect() }
    }

    /// What the bus shows under a memory policy. It is an error if the fault goes unnoticed.
    pub fn difference(&self, policy: &[&str], program: &Path, folder: &Path) -> Result<Difference, Error> {
        let observations = ["1.bus", "2.bus"].map(|name| folder.join(name));
        for (inputs, path) in self.inputs.iter().zip(&observations) {
            let mut sim = self.runner.tacit("sim")?;
            sim.args(&self.options).args(policy).args(["-q", "--steady-clock", "--observe"]).arg(path);
            let said = self.runner.run(inputs.append_to(&mut sim, program)?)?.complaint();
            if !said.as_ref().is_some_and(|said| said.contains("machine check")) {
                return Err(Error::Failed(said.unwrap_or_else(|| "no altered block was detected".into())));
            }
        }
        Difference::between(self.runner, View::Bus, &observations)
    }
}

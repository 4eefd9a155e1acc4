//! `tacit analyze`: trains once, writes the profile, and prints a summary.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use tacit_profile::{Module, Profile};

use crate::say;
use crate::training::TrainingArgs;

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  tacit analyze --secret-file a.key -o sign.profile -- ./sign a.key
  tacit report sign.profile")]
pub struct AnalyzeArgs {
    /// Where to write the profile
    #[arg(short, long, value_name = "PROFILE")]
    output: PathBuf,
    /// Add this run to the profile, if it exists
    #[arg(long)]
    append: bool,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
    /// Take random numbers for secret as harden does; for `tacit compare`
    #[arg(long, hide = true)]
    train_as_harden: bool,
    #[command(flatten)]
    training: TrainingArgs,
}

pub fn run(arguments: &AnalyzeArgs) -> Result<()> {
    let output = &arguments.output;
    let trainer = arguments.training.trainer(arguments.train_as_harden)?;
    let record = tacit_train::analyze(&trainer, &arguments.command, output, arguments.append)?;
    print_sites(&record.profile);
    print_notes(&record.profile, trainer.names_a_secret());
    say(&format!("Wrote {}. It can reveal the secret that it was trained with.", output.display()));
    Ok(())
}

fn site_counts(module: &Module) -> [usize; 4] {
    [&module.secret_stores, &module.secret_loads, &module.secret_branches, &module.secret_addresses]
        .map(|sites| sites.len())
}

fn print_sites(profile: &Profile) {
    say(&format!(
        "{:>8} {:>8} {:>9} {:>10}  instructions that handled a secret",
        "stores", "loads", "branches", "addresses"
    ));
    for module in &profile.modules {
        let [stores, loads, branches, addresses] = site_counts(module);
        say(&format!("{stores:>8} {loads:>8} {branches:>9} {addresses:>10}  {}", module.path.display()));
    }
}

fn print_notes(profile: &Profile, named_a_secret: bool) {
    if profile.modules.iter().all(|module| site_counts(module) == [0; 4]) {
        say(if named_a_secret {
            "No instruction handled a secret. Give the program arguments that make it use one."
        } else {
            "No instruction handled a secret. Name one, for example with --secret-file."
        });
    }
    profile.gaps().iter().for_each(|gap| say(gap));
}

//! The paper's Figure 6: ordinary code in turns with a primitive.

use anyhow::Result;

use super::{change, harden, simulate};
use crate::runner::{Runner, cycles_of, number};
use crate::table;

const CRYPTO_SHARES: [f64; 4] = [0.1, 0.25, 0.75, 1.0];
/// From the best to the worst, each with the options of `tacit sim`.
const PREDICTORS: [(&str, &str); 5] = [
    ("L-TAGE", ""),
    ("TAGE, 64 branches of history", "--set predictor.loop_entries=0 --set predictor.longest_history=64"),
    ("TAGE, 16 branches of history", "--set predictor.loop_entries=0 --set predictor.longest_history=16"),
    ("gshare", "--set predictor.design=gshare"),
    ("Bimodal", "--set predictor.design=bimodal"),
];

fn prepare(runner: &Runner, primitive: &str, rounds: u32, flags: &str, stack: &str) -> Result<()> {
    runner.run(&format!("cc {flags} -o mixed \"$SAMPLES/branch-trace/mixed.c\" -Wl,-z,now"))?;
    let options = format!("--defense non-transient,branch-trace --crypto primitive {stack}");
    harden(runner, &options, &format!("mixed {primitive} a.key {rounds} 10")).map(drop)
}

/// A share is of the baseline's cycles.
pub fn print_shares(runner: &Runner) -> Result<()> {
    table::heading(&[
        "Primitive",
        "Flags",
        "Crypto share",
        "`spt`",
        "`prospect`",
        "Traces and `prospect`",
        "Traces and `non-transient`",
    ]);
    let primitives = [("chacha20", 4, "--public-stack"), ("c25519", 1, "")];
    let builds = primitives.into_iter().flat_map(|it| ["-O2", "-Os", "-O0"].map(|flags| (it, flags)));
    for ((primitive, rounds, stack), flags) in builds {
        prepare(runner, primitive, rounds, flags, stack)?;
        let command = |searches: f64| format!("mixed {primitive} b.key {rounds} {}", searches.round());
        let cycles = |options: &str, searches| {
            number(&simulate(runner, &format!("--region rounds {options}"), &command(searches))?["cycles"])
        };
        let crypto = cycles("--ignore-hints", 0.0)?;
        let search = (cycles("--ignore-hints", 2000.0)? - crypto) / 2000.0;
        for &share in &CRYPTO_SHARES[if flags == "-Os" { 0 } else { CRYPTO_SHARES.len() - 1 }..] {
            let searches = crypto * (1.0 / share - 1.0) / search;
            let baseline = cycles("--ignore-hints", searches)?;
            let mut cells = vec![flags.into(), format!("{:.0}%", 100.0 * crypto / baseline)];
            for options in
                ["--ignore-hints --policy spt", "--ignore-hints --policy prospect", "--policy prospect", ""]
            {
                cells.push(change(cycles(options, searches)? / baseline));
            }
            table::named_row(primitive, cells);
        }
    }
    Ok(())
}

/// Shows that what traces gain on Curve25519 is the baseline's mispredictions.
pub fn print_predictors(runner: &Runner) -> Result<()> {
    table::heading(&["Predictor", "Mispredictions in 1,000 instructions", "Traces and `prospect`"]);
    prepare(runner, "c25519", 1, "-Os", "")?;
    for (name, settings) in PREDICTORS {
        let run = |options: &str| {
            simulate(runner, &format!("--region rounds {settings} {options}"), "mixed c25519 b.key 1 0")
        };
        let (baseline, traced) = (run("--ignore-hints")?, run("--policy prospect")?);
        let rate = 1000.0 * number(&baseline["mispredictions"])? / number(&baseline["instructions"])?;
        table::named_row(name, [format!("{rate:.2}"), change(cycles_of(&traced)? / cycles_of(&baseline)?)]);
    }
    Ok(())
}

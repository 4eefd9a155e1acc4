//! Runs secure memory together with the other defences, on a whole program that starts with cold caches.

use anyhow::Result;

use crate::runner::Runner;
use crate::table;

const DEFENSES: [&str; 5] =
    ["mask", "dual-path", "branch-trace", "non-transient", "dual-path,branch-trace,non-transient"];

pub fn print(runner: &Runner) -> Result<()> {
    runner.write("a.key", Vec::from_iter((1..=32u8).map(|index| index.wrapping_mul(157) ^ 0x35)))?;
    runner.run("mkdir original; cc -O2 \"$SAMPLES/dual-path/modexp.c\" -o original/modexp")?;
    let expected = runner.run("original/modexp a.key")?;
    let cycles = |folder: &str, memory: &str| {
        let options = format!("--core poisonivy --memory {memory} --stats stats.json");
        runner.cycles(&format!("$TACIT sim -q {options} -- {folder}/modexp a.key"), &expected)
    };
    let baseline = cycles("original", "plain")?;
    println!("\nCycles of modexp, from start to exit, over the original's with plain memory");
    table::heading(&["Defence", "plain", "wait", "poison"]);
    for defense in [None].into_iter().chain(DEFENSES.map(Some)) {
        if let Some(defense) = defense {
            runner.run(&format!(
                "$TACIT harden --defense {defense} --secret-file a.key -o hardened -- original/modexp a.key"
            ))?;
        }
        let folder = if defense.is_some() { "hardened" } else { "original" };
        let ratios = ["plain", "wait", "poison"]
            .map(|memory| Ok(format!("{:.2}×", cycles(folder, memory)? / baseline)));
        table::named_row(defense.unwrap_or("none"), ratios.into_iter().collect::<Result<Vec<_>>>()?);
    }
    Ok(())
}

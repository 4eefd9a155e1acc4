//! Times repaired code beside its original, and beside constant-time code that was written by hand.

use anyhow::{Context, Result, ensure};

use crate::measure::{lowest, timed};
use crate::runner::Runner;
use crate::table;

/// Each with BearSSL's constant-time cipher of its kind.
const CIPHERS: [(&str, &str); 5] = [
    ("aes_big", "aes_ct"),
    ("aes_small", "aes_ct"),
    ("wolfssl-aes", "aes_ct"),
    ("des_tab", "des_ct"),
    ("openssl-des", "des_ct"),
];
/// That each round of `ciphers.c` encrypts or decrypts.
const BYTES_PER_ROUND: f64 = 512.0;
const REPEATS: usize = 41;

/// Returns how many leaks were repaired. `command` lacks its count of rounds.
fn harden(runner: &Runner, command: &str) -> Result<usize> {
    runner.run(&format!(
        "$TACIT harden --defense constant-time --strict --secret-file a.key --summary summary.json -o out -- ./{command} 1"
    ))?;
    ensure!(
        runner.run(&format!("./{command} 2"))? == runner.run(&format!("out/{command} 2"))?,
        "{command} gave another result"
    );
    Ok(runner.json("summary.json")?["constant-time"]["repaired"]
        .as_array()
        .context("no repairs are listed")?
        .len())
}

/// The seconds for one round of each command, without start-up. They take turns, and the best run of each counts.
fn seconds<const N: usize>(runner: &Runner, commands: [String; N], rounds: u32) -> Result<[f64; N]> {
    let time = |rounds: u32| {
        lowest(REPEATS, || {
            let mut times = [0.0; N];
            for (command, time) in commands.iter().zip(&mut times) {
                *time = timed(|| runner.run(&format!("./{command} {rounds}")))?.0.elapsed;
            }
            Ok(times)
        })
    };
    let (start_up, all) = (time(0)?, time(rounds)?);
    Ok(std::array::from_fn(|index| (all[index] - start_up[index]) / f64::from(rounds)))
}

fn print_ciphers(runner: &Runner) -> Result<()> {
    runner.run("cc -O2 \"$SAMPLES/constant-time/ciphers.c\" -o ciphers -lbearssl -lwolfssl -lcrypto")?;
    table::heading(&[
        "Cipher",
        "Repairs",
        "Original, ns a byte",
        "Repaired",
        "By hand",
        "Over the original",
        "Over by hand",
    ]);
    for (cipher, by_hand) in CIPHERS {
        let repairs = harden(runner, &format!("ciphers {cipher} a.key"))?;
        let commands = [("ciphers", cipher), ("out/ciphers", cipher), ("ciphers", by_hand)];
        let times = seconds(runner, commands.map(|(program, name)| format!("{program} {name} a.key")), 1000)?;
        let [original, repaired, reference] = times;
        let figures = times.map(|seconds| format!("{:.1}", 1e9 * seconds / BYTES_PER_ROUND));
        let ratios = [original, reference].map(|other| format!("{:.1}×", repaired / other));
        table::named_row(
            format!("`{cipher}`"),
            [repairs.to_string()].into_iter().chain(figures).chain(ratios),
        );
    }
    Ok(())
}

fn print_kyber(runner: &Runner) -> Result<()> {
    table::heading(&["Kyber-768", "Repairs", "Original, µs", "Repaired", "Cost"]);
    for compiler in ["gcc -Os", "clang-16 -Os"] {
        runner.run(&format!("\"$SAMPLES/constant-time/build-kyber\" kyber {compiler}"))?;
        let repairs = harden(runner, "kyber a.key")?;
        let times = seconds(runner, ["kyber a.key", "out/kyber a.key"].map(String::from), 300)?;
        let cost = format!("{:+.1}%", 100.0 * (times[1] / times[0] - 1.0));
        table::named_row(
            format!("`{compiler}`"),
            [repairs.to_string()].into_iter().chain(times.map(|it| format!("{:.1}", 1e6 * it))).chain([cost]),
        );
    }
    Ok(())
}

pub fn print(runner: &Runner) -> Result<()> {
    runner.write("a.key", Vec::from_iter((1..=32u8).map(|index| index.wrapping_mul(157) ^ 0x35)))?;
    if runner.wants("ciphers") {
        print_ciphers(runner)?;
    }
    if runner.wants("kyber") {
        print_kyber(runner)?;
    }
    Ok(())
}

//! Times `tacit analyze` beside valgrind's memcheck.

use anyhow::{Context, Result};

use crate::measure::{geometric_mean, lowest, timed};
use crate::runner::Runner;
use crate::{table, workloads};

const ROUNDS: usize = 3;
/// A name, the secret file, and the command.
const WORKLOADS: [(&str, &str, &str); 5] = [
    ("libsodium Ed25519", "a.key", "./sodium eddsa a.key 5000"),
    ("OpenSSL X25519", "a.key", "./openssl ecdh a.key 2500"),
    ("wolfSSL AES-GCM", "a.key", "./wolfssl aes-gcm a.key 900"),
    ("Mbed TLS ECDSA", "a.key", "./mbedtls ecdsa a.key 280"),
    ("gzip of a secret file", "numbers", "gzip -c numbers"),
];

fn instructions(runner: &Runner, command: &str) -> Result<f64> {
    runner.run(&format!(
        "valgrind -q --tool=cachegrind --cache-sim=no --cachegrind-out-file=counted {command}"
    ))?;
    let counted = runner.text("counted")?;
    Ok(counted
        .lines()
        .find_map(|line| line.strip_prefix("summary: "))
        .context("nothing was counted")?
        .parse()?)
}

pub fn print(runner: &Runner) -> Result<()> {
    workloads::build(runner)?;
    runner.run("seq 1 700000 >numbers")?;
    table::heading(&[
        "Workload",
        "Instructions",
        "memcheck",
        "`tacit analyze`",
        "Ratio of elapsed time",
        "Ratio of CPU time",
    ]);
    let mut all = Vec::new();
    for (name, secret, command) in WORKLOADS {
        let time =
            |tool: &str| timed(|| runner.run(&format!("{tool} {command} >/dev/null"))).map(|(time, _)| time);
        let [memcheck, tacit, memcheck_cpu, tacit_cpu] = lowest(ROUNDS, || {
            let memcheck = time("valgrind -q --tool=memcheck")?;
            let tacit = time(&format!("\"$TACIT\" analyze --secret-file {secret} -o profile --"))?;
            Ok([memcheck.elapsed, tacit.elapsed, memcheck.cpu, tacit.cpu])
        })?;
        let ratios = [tacit / memcheck, tacit_cpu / memcheck_cpu];
        let times = [
            format!("{:.1}e9", instructions(runner, command)? / 1e9),
            format!("{memcheck:.2} s"),
            format!("{tacit:.2} s"),
        ];
        table::named_row(name, times.into_iter().chain(ratios.map(|ratio| format!("{ratio:.2}"))));
        all.push(ratios);
    }
    let [elapsed, cpu] =
        [0, 1].map(|column| format!("{:.2}", geometric_mean(all.iter().map(|ratios| ratios[column]))));
    table::row(&["Geometric mean", "", "", "", &elapsed, &cpu]);
    Ok(())
}

//! What masking costs. Each figure is a ratio of best times, from runs that take turns.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::measure::{geometric_mean, lowest, timed};
use crate::runner::{Runner, output_of};
use crate::table;
use crate::workloads::{self, key_file, loop_nanoseconds};

/// Library, primitive, and rounds that take a few milliseconds.
const WORKLOADS: [(&str, &str, u32); 16] = [
    ("sodium", "eddsa", 200),
    ("sodium", "sha512", 800),
    ("mbedtls", "aes-gcm", 20),
    ("mbedtls", "base64", 400),
    ("mbedtls", "chachapoly", 80),
    ("mbedtls", "ecdh", 6),
    ("mbedtls", "ecdsa", 8),
    ("mbedtls", "rsa", 2),
    ("openssl", "ecdh", 100),
    ("openssl", "ecdsa", 200),
    ("wolfssl", "aes-gcm", 30),
    ("wolfssl", "chachapoly", 80),
    ("wolfssl", "ecdh", 80),
    ("wolfssl", "ecdsa", 60),
    ("wolfssl", "eddsa", 160),
    ("wolfssl", "rsa", 2),
];

const QUERY: &str = "create table t(a primary key, b);
    with recursive n(i) as (select 1 union all select i + 1 from n where i < 100000)
    insert into t select i * 7919 % 100003, printf('%x', i) from n;
    select count(distinct substr(b, 2)), sum(a) from t";

/// The hardened program's lowest cost over the original's. `cost` is given each program's folder.
fn ratio(runs: usize, cost: impl Fn(&str) -> Result<f64>) -> Result<f64> {
    let [original, hardened] = lowest(runs, || Ok([cost(".")?, cost("out")?]))?;
    Ok(hardened / original)
}

/// `words` starts with the name of a program in `folder`.
fn command(runner: &Runner, folder: &str, words: &[&str]) -> Command {
    let mut command = runner.command(&[runner.path(folder).join(words[0])]);
    command.args(&words[1..]);
    command
}

/// One column for each set of options.
fn primitives(runner: &Runner, columns: &[String], runs: usize) -> Result<()> {
    table::heading(&[&["Workload".into()], columns].concat());
    let mut all = Vec::new();
    for (library, primitive, rounds) in WORKLOADS {
        let [training, measured] = ["a", "b"].map(|key| key_file(primitive, key));
        runner.run(&format!(
            "\"$TACIT\" analyze --secret-file {training} -o profile -- ./{library} {primitive} {training} 3"
        ))?;
        let words = [library, primitive, &measured, &rounds.to_string()];
        let run = |folder: &str| output_of(&mut command(runner, folder, &words));
        let slowdown = |options: &String| {
            runner.run(&format!("\"$TACIT\" harden --profile profile {options} -o out"))?;
            ensure!(run("out")?.stdout == run(".")?.stdout, "{words:?} gave another result with {options}");
            ratio(if options.contains("rdrand") { 1 } else { runs }, |folder| {
                loop_nanoseconds(run(folder)?.stderr)
            })
        };
        let ratios: Vec<f64> = columns.iter().map(slowdown).collect::<Result<_>>()?;
        table::named_row(format!("{library} {primitive}"), ratios.iter().map(|ratio| format!("{ratio:.2}")));
        all.push(ratios);
    }
    let mean = |column: usize| format!("{:.2}", geometric_mean(all.iter().map(|ratios| ratios[column])));
    table::named_row("Geometric mean", (0..columns.len()).map(mean));
    Ok(())
}

fn slowdown(runner: &Runner, runs: usize, words: &[&str]) -> Result<String> {
    let seconds = |folder: &str| {
        Ok(timed(|| output_of(command(runner, folder, words).stdout(Stdio::null())))?.0.elapsed)
    };
    Ok(format!("{:.2}x", ratio(runs, seconds)?))
}

fn resident_memory(runner: &Runner, words: &[&str]) -> Result<String> {
    let mebibytes = |folder: &str| -> Result<f64> {
        let program = format!("{folder}/{}", words[0]);
        output_of(runner.command(&["time", "-f", "%M", "-o", "peak", &program]).args(&words[1..]))?;
        Ok(runner.text("peak")?.trim().parse::<f64>()? / 1024.0)
    };
    let [original, hardened] = [mebibytes(".")?, mebibytes("out")?];
    Ok(format!("{:.2}x: {hardened:.1} MiB, from {original:.1}", hardened / original))
}

/// This replaces the `openssl` workload with the system's program, so it comes last.
fn overheads(runner: &Runner) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(1);
    let lines = (0..150_000).map(|_| format!("{:x} line {}\n", rng.random::<u16>(), rng.random_range(0..50)));
    runner.write("input", lines.collect::<String>())?;
    let harden = |program: &str, training: &str| {
        runner.run(&format!("cp $(command -v {program}) .; \"$TACIT\" harden -o out {training}"))
    };
    table::heading(&["What", "Figure"]);

    harden("gzip", "-- ./gzip -c a.key")?;
    table::row(&["`gzip`, no secret", &slowdown(runner, 9, &["gzip", "-c", "input"])?]);
    harden("sqlite3", "-- ./sqlite3 :memory: 'select 1'")?;
    table::row(&["`sqlite3`, no secret", &slowdown(runner, 9, &["sqlite3", ":memory:", QUERY])?]);
    let large = ["sqlite3", ":memory:", &QUERY.replace("100000", "2000000").replace("100003", "2000003")];
    table::row(&["Resident memory of `sqlite3`, code included", &resident_memory(runner, &large)?]);

    runner.run("command time -f '%e s, %M KiB' -o cost \"$TACIT\" harden --secret-file a.key -o out -- ./openssl ecdh a.key 3")?;
    table::row(&["Hardening the OpenSSL workload", runner.text("cost")?.trim()]);

    let sign = ["openssl", "pkeyutl", "-sign", "-rawin", "-inkey", "a.pem", "-in", "b.key"];
    runner.run("openssl genpkey -algorithm ed25519 -out a.pem")?;
    harden("openssl", &format!("--secret-file a.pem -- ./{}", sign.join(" ")))?;
    table::row(&["Start-up: `openssl version`", &slowdown(runner, 200, &["openssl", "version"])?]);
    table::row(&[
        "Resident memory of `openssl pkeyutl -sign`, code included",
        &resident_memory(runner, &sign)?,
    ]);
    Ok(())
}

pub fn print(runner: &Runner) -> Result<()> {
    workloads::build(runner)?;
    if runner.wants("workloads") {
        primitives(runner, &["--level enhanced --rng aes".into()], 40)?;
    }
    if runner.names("variants") {
        let options = |level| ["aes", "xorshift", "rdrand"].map(|rng| format!("--level {level} --rng {rng}"));
        primitives(runner, &["fast", "base", "enhanced"].map(options).concat(), 8)?;
    }
    if runner.wants("overheads") {
        overheads(runner)?;
    }
    Ok(())
}

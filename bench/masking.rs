//! What masking costs. Each figure is a ratio of best times, from runs that take turns.
//!
//! Arguments choose tables: `workloads`, `overheads`, `variants`. Without any, the first two run.

#[path = "../tests/support/mod.rs"]
mod support;

use std::process::{Command, Stdio};
use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use support::{Scratch, text};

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

/// The hardened program's lowest cost over the original's. `cost` is given each program's folder.
fn ratio(runs: usize, cost: impl Fn(&str) -> f64) -> f64 {
    let costs = (0..runs).map(|_| [".", "out"].map(&cost));
    let best = costs.fold([f64::MAX; 2], |best, cost| [best[0].min(cost[0]), best[1].min(cost[1])]);
    best[1] / best[0]
}

fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

fn command(scratch: &Scratch, folder: &str, words: &[&str]) -> Command {
    let mut command = Command::new(scratch.path(folder).join(words[0]));
    command.args(&words[1..]).current_dir(scratch.path("")).env_remove("LD_LIBRARY_PATH");
    command
}

fn seconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    assert!(command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success(), "{command:?}");
    start.elapsed().as_secs_f64()
}

/// One column for each set of options. The workloads time their own loops.
fn workloads(scratch: &Scratch, columns: &[String], runs: usize) {
    println!("| Workload | {} |\n|---|{}", columns.join(" | "), "---:|".repeat(columns.len()));
    let mut all = vec![Vec::new(); columns.len()];
    for (library, primitive, rounds) in WORKLOADS {
        let kind = if primitive == "rsa" { "rsa" } else { "key" };
        scratch.succeed(&format!(
            "\"$TACIT\" analyze --secret-file a.{kind} -o profile -- ./{library} {primitive} a.{kind} 3"
        ));
        print!("| {library} {primitive} |");
        for (options, ratios) in columns.iter().zip(&mut all) {
            scratch.succeed(&format!("\"$TACIT\" harden --profile profile {options} -o out"));
            let words = [library, primitive, &format!("b.{kind}"), &rounds.to_string()];
            let run = |folder: &str| command(scratch, folder, &words).output().unwrap();
            assert_eq!(run("out").stdout, run(".").stdout, "{words:?} with {options}");
            let loop_time =
                |folder: &str| text(&run(folder).stderr).trim()["loop_ns ".len()..].parse().unwrap();
            let slowdown = ratio(if options.contains("rdrand") { 1 } else { runs }, loop_time);
            print!(" {slowdown:.2} |");
            ratios.push(slowdown);
        }
        println!();
    }
    let means = all.iter().map(|ratios| format!(" {:.2} |", geometric_mean(ratios)));
    println!("| Geometric mean |{}\n", means.collect::<String>());
}

fn overheads(scratch: &Scratch) {
    let mut rng = StdRng::seed_from_u64(1);
    let lines = (0..150_000).map(|_| format!("{:x} line {}\n", rng.random::<u16>(), rng.random_range(0..50)));
    scratch.write("input", lines.collect::<String>());
    let query = "create table t(a primary key, b);
        with recursive n(i) as (select 1 union all select i + 1 from n where i < 100000)
        insert into t select i * 7919 % 100003, printf('%x', i) from n;
        select count(distinct substr(b, 2)), sum(a) from t";
    println!("| What | Figure |\n|---|---:|");
    let harden = |program: &str, training: &str| {
        scratch.succeed(&format!("cp $(command -v {program}) . && \"$TACIT\" harden -o out {training}"))
    };
    let time = |runs, words: &[&str]| ratio(runs, |folder| seconds(&mut command(scratch, folder, words)));
    let memory = |words: &[&str]| {
        let arguments: String = words[1..].iter().map(|word| format!(" \"{word}\"")).collect();
        let peak = |folder: &str| {
            let script =
                format!("command time -f %M -o peak {folder}/{}{arguments} >/dev/null; cat peak", words[0]);
            scratch.succeed(&script).trim().parse::<f64>().unwrap() / 1024.0
        };
        let [original, hardened] = [".", "out"].map(peak);
        format!("{:.2}x: {hardened:.1} MiB, from {original:.1}", hardened / original)
    };

    harden("gzip", "-- ./gzip -c a.key");
    println!("| `gzip`, no secret | {:.2}x |", time(9, &["gzip", "-c", "input"]));
    harden("sqlite3", "-- ./sqlite3 :memory: 'select 1'");
    println!("| `sqlite3`, no secret | {:.2}x |", time(9, &["sqlite3", ":memory:", query]));
    let large = ["sqlite3", ":memory:", &query.replace("100000", "2000000").replace("100003", "2000003")];
    println!("| Resident memory of `sqlite3`, code included | {} |", memory(&large));

    let output = scratch.run("command time -f '%e s, %M KiB' -o cost \"$TACIT\" harden --secret-file a.key -o out -- ./openssl ecdh a.key 3");
    assert!(output.status.success());
    println!("| Hardening the OpenSSL workload | {} |", text(&scratch.read("cost")).trim());

    let sign = ["openssl", "pkeyutl", "-sign", "-rawin", "-inkey", "a.pem", "-in", "b.key"];
    scratch.succeed("openssl genpkey -algorithm ed25519 -out a.pem");
    harden("openssl", &format!("--secret-file a.pem -- ./{}", sign.join(" ")));
    println!("| Start-up: `openssl version` | {:.2}x |", time(200, &["openssl", "version"]));
    println!("| Resident memory of `openssl pkeyutl -sign`, code included | {} |\n", memory(&sign));
}

fn main() {
    let tables: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    let wants =
        |table: &str| tables.iter().any(|it| it == table) || (tables.is_empty() && table != "variants");
    let scratch = Scratch::new();
    ["sodium", "mbedtls", "openssl", "wolfssl"].into_iter().for_each(|name| scratch.build_workload(name));
    scratch.succeed(
        "for key in a b; do openssl genrsa 2048 | openssl rsa -traditional -outform DER -out $key.rsa; done",
    );
    if wants("workloads") {
        workloads(&scratch, &["--level enhanced --rng aes".into()], 40);
    }
    if wants("variants") {
        let options = |level| ["aes", "xorshift", "rdrand"].map(|rng| format!("--level {level} --rng {rng}"));
        workloads(&scratch, &["fast", "base", "enhanced"].map(options).concat(), 8);
    }
    if wants("overheads") {
        overheads(&scratch);
    }
}

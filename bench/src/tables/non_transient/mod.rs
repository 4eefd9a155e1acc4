//! Measures non-transient on the core model.

mod applications;

use anyhow::Result;

use crate::runner::{Runner, number};
use crate::table;

const PREPARE: &str = r#"
    cc -O2 "$SAMPLES/non-transient/openssl.c" -o openssl -lcrypto
    cp "$(command -v oathtool)" "$(command -v sha256sum)" .
    seq 10000 > public
    for key in training measured; do
        openssl genrsa 1024 | openssl rsa -traditional -outform DER -out $key.der
        openssl rand -out $key.key 32
        openssl rand -hex -out $key.hex 20
    done"#;

struct Workload {
    name: &'static str,
    secret: &'static str,
    /// `KEY` stands for the key file's stem, here and in `secret`.
    command: &'static str,
    extent: &'static str,
}

const WORKLOADS: [Workload; 6] = [
    Workload {
        name: "OpenSSL RSA-1024, signing",
        secret: "--secret-file KEY.der",
        command: "openssl rsa KEY.der 2",
        extent: "--region rsa",
    },
    Workload {
        name: "OpenSSL RSA-1024, encrypting",
        secret: "--secret-file KEY.der",
        command: "openssl rsa-public KEY.der 10",
        extent: "--region rsa_public",
    },
    Workload {
        name: "OpenSSL AES-128-CBC, keyed once",
        secret: "--secret-file KEY.key",
        command: "openssl keyed KEY.key 200",
        extent: "--region keyed",
    },
    Workload {
        name: "OpenSSL AES-128-CBC",
        secret: "--secret-file KEY.key",
        command: "openssl aes KEY.key 60",
        extent: "--region aes --warm-up 30k",
    },
    Workload {
        name: "`oathtool`, whole run",
        secret: "--secret-file KEY.hex",
        command: "oathtool --totp --now 2020-01-01 @KEY.hex",
        extent: "",
    },
    Workload { name: "`sha256sum`, no secret", secret: "", command: "sha256sum public", extent: "" },
];

/// A heading, the hardened folder, and the options of `tacit sim`.
const COLUMNS: [(&str, &str, &str); 7] = [
    ("Full", "marked", ""),
    ("Full, no cache bits", "marked", "--set non_transient.cache_bits=false"),
    ("Stalls", "marked", "--set non_transient.dummy_values=false"),
    (
        "Stalls, no cache bits",
        "marked",
        "--set non_transient.dummy_values=false --set non_transient.cache_bits=false",
    ),
    ("Light", "marked", "--policy context-light"),
    ("Light, split stack", "split-stack", "--policy context-light"),
    ("Light, public stack", "public-stack", "--policy context-light"),
];

fn overhead(cycles: f64, baseline: f64) -> String {
    format!("{:.1}%", 100.0 * (cycles / baseline - 1.0))
}

/// Each run must print what the original prints natively.
fn cycles(runner: &Runner, workload: &Workload, folder: &str, options: &str) -> Result<f64> {
    let command = workload.command.replace("KEY", "measured");
    let extent = workload.extent;
    // Paths of one length, so that they take the same time to handle.
    let script = format!(
        "rm -rf run; cp -r {folder} run; $TACIT sim -q {extent} {options} --stats stats.json -- run/{command}"
    );
    runner.cycles(&script, &runner.run(&format!("./{command}"))?)
}

/// Returns what the light variant adds with a public stack: cycles, uncached accesses, and cycles for each.
fn print_row(runner: &Runner, workload: &Workload) -> Result<[String; 3]> {
    let Workload { name, secret, command, .. } = workload;
    let program = command.split(' ').next().unwrap_or_default();
    runner.run(&format!(
        "rm -rf original marked split-stack public-stack; mkdir original; cp {program} original"
    ))?;
    for output in ["-o marked", "-o split-stack --split-stack", "-o public-stack --public-stack"] {
        let harden = format!("$TACIT harden --defense non-transient {secret} {output} -- ./{command}");
        runner.run(&harden.replace("KEY", "training"))?;
    }
    let baseline = cycles(runner, workload, "original", "")?;
    let mut cells = vec![baseline.to_string()];
    for (_, folder, options) in COLUMNS {
        cells.push(overhead(cycles(runner, workload, folder, options)?, baseline));
    }
    table::named_row(name, cells);
    let last = runner.json("stats.json")?;
    let count = |key: &str| number(&last["defenses"]["context-light"][key]);
    let (added, accesses) =
        (number(&last["cycles"])? - baseline, count("uncached_loads")? + count("uncached_stores")?);
    Ok([added, accesses, added / accesses.max(1.0)].map(|figure| format!("{figure:.0}")))
}

pub fn print(runner: &Runner) -> Result<()> {
    runner.run(PREPARE)?;
    applications::print(runner)?;
    if !runner.wants("primitives") {
        return Ok(());
    }
    table::heading(&[&["Workload", "Cycles"][..], &COLUMNS.map(|column| column.0)].concat());
    let light: Vec<_> =
        WORKLOADS.iter().map(|workload| print_row(runner, workload)).collect::<Result<_>>()?;
    table::heading(&["Light, public stack", "Added cycles", "Uncached accesses", "Cycles for each"]);
    WORKLOADS.iter().zip(light).for_each(|(workload, cells)| table::named_row(workload.name, cells));
    Ok(())
}

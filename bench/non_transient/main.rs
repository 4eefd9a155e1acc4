//! Measures non-transient on the core model, and prints the table of `docs/non-transient.md`.
//!
//! Usage: bench-non-transient TACIT

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

const PREPARE: &str = r#"
    cc -O2 "$SAMPLES/openssl.c" -o openssl -lcrypto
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

const WORKLOADS: [Workload; 4] = [
    Workload {
        name: "OpenSSL RSA-1024",
        secret: "--secret-file KEY.der",
        command: "openssl rsa KEY.der 2",
        extent: "--region rsa",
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
const COLUMNS: [(&str, &str, &str); 6] = [
    ("Full", "marked", ""),
    ("Full, no cache bits", "marked", "--set non_transient.cache_bits=false"),
    ("Stalls", "marked", "--set non_transient.dummy_values=false"),
    (
        "Stalls, no cache bits",
        "marked",
        "--set non_transient.dummy_values=false --set non_transient.cache_bits=false",
    ),
    ("Light", "marked", "--policy context-light"),
    ("Light, public stack", "public-stack", "--policy context-light"),
];

struct Bench {
    folder: TempDir,
    tacit: PathBuf,
}

impl Bench {
    fn run(&self, script: &str) -> Result<Vec<u8>> {
        let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/non-transient");
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(&self.folder);
        let output = command.env("TACIT", &self.tacit).env("SAMPLES", samples).output()?;
        ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    /// Each run must print what the original prints natively.
    fn cycles(&self, workload: &Workload, folder: &str, options: &str) -> Result<f64> {
        let (command, extent) = (workload.command.replace("KEY", "measured"), workload.extent);
        // Paths of one length, so that they take the same time to handle.
        let script = format!(
            "rm -rf run; cp -r {folder} run; $TACIT sim -q {extent} {options} --stats stats.json -- run/{command}"
        );
        ensure!(self.run(&script)? == self.run(&format!("./{command}"))?, "{script} gave another result");
        let statistics: Value = serde_json::from_slice(&self.run("cat stats.json")?)?;
        statistics["cycles"].as_f64().context("no cycles were counted")
    }

    fn row(&self, workload: &Workload) -> Result<()> {
        let Workload { name, secret, command, .. } = workload;
        let program = command.split(' ').next().unwrap_or_default();
        self.run(&format!("rm -rf original marked public-stack; mkdir original; cp {program} original"))?;
        for output in ["-o marked", "-o public-stack --public-stack"] {
            let harden = format!("$TACIT harden --defense non-transient {secret} {output} -- ./{command}");
            self.run(&harden.replace("KEY", "training"))?;
        }
        let baseline = self.cycles(workload, "original", "")?;
        print!("| {name} | {baseline} |");
        for (_, folder, options) in COLUMNS {
            print!(" {:.1}% |", 100.0 * (self.cycles(workload, folder, options)? / baseline - 1.0));
        }
        println!();
        Ok(())
    }
}

fn main() -> Result<()> {
    let tacit = std::env::args_os().nth(1).context("usage: bench-non-transient TACIT")?;
    let bench = Bench { folder: TempDir::new()?, tacit: std::path::absolute(tacit)? };
    bench.run(PREPARE)?;
    println!("| Workload | Cycles | {} |", COLUMNS.map(|column| column.0).join(" | "));
    println!("|{}", "---|".repeat(2 + COLUMNS.len()));
    WORKLOADS.iter().try_for_each(|workload| bench.row(workload))
}

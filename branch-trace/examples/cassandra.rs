//! Regenerates the tables of docs/branch-traces.md: `cassandra TACIT FOLDER [TABLE]`.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

struct Workload {
    name: &'static str,
    primitive: &'static str,
    rounds: u32,
    options: &'static str,
    /// The average size of a k-mers trace in the paper's Table 1.
    papers_size: f64,
}

const fn workload(name: &'static str, primitive: &'static str, rounds: u32, papers_size: f64) -> Workload {
    Workload { name, primitive, rounds, options: "", papers_size }
}

/// The first is not in the means, as the second is the paper's RSA.
const WORKLOADS: [Workload; 8] = [
    workload("RSA-2048, sizes secret", "rsa", 1, 37.0),
    Workload { options: "--key-sizes public", ..workload("RSA-2048", "rsa", 1, 37.0) },
    workload("EC_c25519", "c25519", 2, 7.9),
    workload("DES", "des-ct", 4, 7.1),
    workload("AES-128", "aes-ct", 50, 6.5),
    workload("ChaCha20", "chacha20", 100, 34.9),
    workload("Poly1305", "poly1305", 100, 11.2),
    workload("SHA-256", "sha256", 100, 10.7),
];
const EXTENT: &str = "--warm-up 100k --max-instructions 5M";
const CRYPTO_SHARES: [f64; 4] = [0.1, 0.25, 0.75, 1.0];

struct Bench {
    tacit: PathBuf,
    folder: PathBuf,
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

fn change(ratio: f64) -> String {
    format!("{:+.1}%", 100.0 * (ratio - 1.0))
}

fn heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn children_cpu_seconds() -> f64 {
    // SAFETY: all zeros is a valid `rusage`, and the call writes only to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|it| it.tv_sec as f64 + it.tv_usec as f64 / 1e6).sum()
}

impl Workload {
    fn command(&self, key: &str) -> String {
        let kind = if self.primitive == "rsa" { "der" } else { "key" };
        format!("bearssl {} {key}.{kind} {}", self.primitive, self.rounds)
    }
}

impl Bench {
    fn run(&self, script: &str) -> Result {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(&self.folder)
            .env("TACIT", &self.tacit)
            .env_remove("LD_LIBRARY_PATH");
        let output =
            shell.env("SAMPLES", Path::new(env!("CARGO_MANIFEST_DIR")).join("../samples")).output()?;
        if output.status.success() {
            Ok(())
        } else {
            Err(format!("{script}: {}", String::from_utf8_lossy(&output.stderr)).into())
        }
    }

    fn json(&self, script: &str) -> Result<Value> {
        self.run(script)?;
        Ok(serde_json::from_slice(&fs::read(self.folder.join("result.json"))?)?)
    }

    fn harden(&self, options: &str, command: &str) -> Result<Value> {
        let key = command.split(' ').nth(2).unwrap_or_default();
        self.json(&format!(
            "$TACIT harden {options} --secret-file {key} --summary result.json -o out -- ./{command}"
        ))
    }

    fn simulate(&self, options: &str, command: &str) -> Result<Value> {
        self.json(&format!("$TACIT sim -q {options} --stats result.json -- out/{command}"))
    }

    /// Table 1, Figure 5, and the accesses of the unit beside the predictor's.
    fn bearssl(&self) -> Result {
        let (mut sizes, mut times, mut accesses) = (Vec::new(), Vec::new(), Vec::new());
        let (mut all_kmers, mut all_ratios) = (Vec::new(), Vec::new());
        for (index, workload @ Workload { name, .. }) in WORKLOADS.iter().enumerate() {
            let started = children_cpu_seconds();
            let summary =
                self.harden(&format!("--defense branch-trace {}", workload.options), &workload.command("a"))?;
            let seconds = children_cpu_seconds() - started;
            let branches = summary["branch-trace"]["compression"].as_array().ok_or("no traces")?;
            let [vanilla, kmers] = ["vanilla", "kmers"]
                .map(|key| branches.iter().map(|it| number(&it[key])).collect::<Vec<_>>());
            let (vanilla, compressed) = (mean_and_most(&vanilla), mean_and_most(&kmers));
            sizes.push(format!(
                "{name} | {} | {vanilla} | {compressed} | {} | {seconds:.1} s",
                kmers.len(),
                workload.papers_size
            ));

            let region = format!("--region {} {EXTENT}", workload.primitive.replace('-', "_"));
            let run = |options| self.simulate(&format!("{region} {options}"), &workload.command("b"));
            let (baseline, cassandra) = (run("--ignore-hints")?, run("")?);
            let runs = [&cassandra, &run("--policy stl")?, &run("--ignore-hints --policy spt")?];
            let ratios = runs.map(|run| number(&run["cycles"]) / number(&baseline["cycles"]));
            let unit = &cassandra["defenses"]["branch-trace"];
            let [before, after] = [&baseline, &cassandra].map(|run| &run["mispredictions"]);
            times.push(format!(
                "{name} | {} | {before} | {after} | {}",
                ratios.map(change).join(" | "),
                unit["stalled"]
            ));
            let [before, after] = [&baseline, &cassandra]
                .map(|it| number(&it["predictor_lookups"]) + number(&it["predictor_updates"]));
            let [lookups, misses, bits] =
                ["unit_lookups", "unit_misses", "storage_bits"].map(|key| &unit[key]);
            accesses.push(format!("{name} | {before} | {after} | {lookups} | {misses} | {bits}"));
            if index > 0 {
                all_kmers.extend(kmers);
                all_ratios.push(ratios);
            }
        }
        let mean = |column: usize| {
            all_ratios.iter().map(|it| it[column]).product::<f64>().powf(1.0 / all_ratios.len() as f64)
        };
        sizes.push(format!("All | {} | | | {} | 21.2 |", all_kmers.len(), mean_and_most(&all_kmers)));
        times.push(format!("Geometric mean | {} | | |", [0, 1, 2].map(mean).map(change).join(" | ")));
        let tables: [(&[&str], _); 3] = [
            (
                &[
                    "Program",
                    "Traces",
                    "Vanilla mean",
                    "most",
                    "k-mers mean",
                    "most",
                    "Paper's mean",
                    "CPU time",
                ],
                sizes,
            ),
            (
                &[
                    "Program",
                    "Traces",
                    "Traces, `stl`",
                    "`spt`",
                    "Mispredictions before",
                    "after",
                    "Stalled branches",
                ],
                times,
            ),
            (
                &[
                    "Program",
                    "Predictor accesses before",
                    "after",
                    "Unit lookups",
                    "Unit misses",
                    "Unit bits",
                ],
                accesses,
            ),
        ];
        for (columns, rows) in tables {
            heading(columns);
            rows.iter().for_each(|row| println!("| {row} |"));
        }
        Ok(())
    }

    /// Figure 6. A share is of the baseline's cycles.
    fn mixed(&self) -> Result {
        heading(&[
            "Primitive",
            "Crypto share",
            "`prospect`",
            "Traces and `prospect`",
            "Traces and `non-transient`",
        ]);
        for (primitive, rounds, stack) in [("chacha20", 4, "--public-stack"), ("c25519", 1, "")] {
            let command =
                |key, searches: f64| format!("mixed {primitive} {key}.key {rounds} {}", searches.round());
            let cycles = |options: &str, searches| -> Result<f64> {
                Ok(number(
                    &self.simulate(&format!("--region rounds {options}"), &command("b", searches))?["cycles"],
                ))
            };
            self.harden(
                &format!("--defense non-transient,branch-trace --crypto primitive {stack}"),
                &command("a", 10.0),
            )?;
            let crypto = cycles("--ignore-hints", 0.0)?;
            let search = (cycles("--ignore-hints", 2000.0)? - crypto) / 2000.0;
            for share in CRYPTO_SHARES {
                let searches = crypto * (1.0 / share - 1.0) / search;
                let baseline = cycles("--ignore-hints", searches)?;
                let mut row = format!("| {primitive} | {:.0}% |", 100.0 * crypto / baseline);
                for options in ["--ignore-hints --policy prospect", "--policy prospect", ""] {
                    row += &format!(" {} |", change(cycles(options, searches)? / baseline));
                }
                println!("{row}");
            }
        }
        Ok(())
    }
}

fn mean_and_most(values: &[f64]) -> String {
    format!(
        "{:.1} | {}",
        values.iter().sum::<f64>() / values.len() as f64,
        values.iter().copied().fold(0.0, f64::max)
    )
}

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [tacit, folder, tables @ ..] = &arguments[..] else {
        return Err("usage: cassandra TACIT FOLDER [bearssl|mixed]".into());
    };
    fs::create_dir_all(folder)?;
    let bench = Bench { tacit: fs::canonicalize(tacit)?, folder: folder.into() };
    bench.run(
        r#"cc -O2 -o bearssl "$SAMPLES/workloads/bearssl.c" -lbearssl -Wl,-z,now
        cc -O2 -o mixed "$SAMPLES/branch-trace/mixed.c" -lbearssl -Wl,-z,now
        for key in a b; do
            openssl rand -out $key.key 32
            openssl genrsa 2048 | openssl rsa -traditional -outform DER -out $key.der
        done"#,
    )?;
    let is_wanted = |table| tables.is_empty() || tables.iter().any(|it| it == table);
    is_wanted("bearssl").then(|| bench.bearssl()).transpose()?;
    is_wanted("mixed").then(|| bench.mixed()).transpose().map(drop)
}

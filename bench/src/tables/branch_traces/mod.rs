//! Measures branch traces as the Cassandra paper does.

mod energy;
mod mixed;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::measure::{geometric_mean, mean, timed};
use crate::runner::{Runner, cycles_of, number};
use crate::table;
use crate::workloads::{key_file, make_keys};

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
    Workload { options: "--key-sizes secret", ..workload("RSA-2048, sizes secret", "rsa", 1, 37.0) },
    workload("RSA-2048", "rsa", 1, 37.0),
    workload("EC_c25519", "c25519", 2, 7.9),
    workload("DES", "des-ct", 4, 7.1),
    workload("AES-128", "aes-ct", 50, 6.5),
    workload("ChaCha20", "chacha20", 100, 34.9),
    workload("Poly1305", "poly1305", 100, 11.2),
    workload("SHA-256", "sha256", 100, 10.7),
];
/// The paper's mean over all its programs.
const PAPERS_SIZE: f64 = 21.2;

/// What one workload gave.
struct Measured {
    workload: &'static Workload,
    /// The size of each branch's trace, before and after compression.
    vanilla: Vec<f64>,
    kmers: Vec<f64>,
    hardening_seconds: f64,
    /// The statistics without traces, and with them.
    baseline: Value,
    traced: Value,
    /// Cycles over the baseline's: with traces, with traces and `stl`, and with `spt` alone.
    ratios: [f64; 3],
}

fn change(ratio: f64) -> String {
    format!("{:+.1}%", 100.0 * (ratio - 1.0))
}

fn mean_and_most(values: &[f64]) -> [String; 2] {
    [format!("{:.1}", mean(values)), values.iter().copied().fold(0.0, f64::max).to_string()]
}

/// Returns the summary. The command's third word is its key.
fn harden(runner: &Runner, options: &str, command: &str) -> Result<Value> {
    let key = command.split(' ').nth(2).context("the command has no key")?;
    runner.run(&format!(
        "$TACIT harden {options} --secret-file {key} --summary summary.json -o out -- ./{command}"
    ))?;
    runner.json("summary.json")
}

fn simulate(runner: &Runner, options: &str, command: &str) -> Result<Value> {
    runner.run(&format!("$TACIT sim -q {options} --stats stats.json -- out/{command}"))?;
    runner.json("stats.json")
}

fn measure(runner: &Runner, workload: &'static Workload) -> Result<Measured> {
    let Workload { primitive, rounds, options, .. } = workload;
    let command = |key| format!("bearssl {primitive} {} {rounds}", key_file(primitive, key));
    let (time, summary) =
        timed(|| harden(runner, &format!("--defense branch-trace {options}"), &command("a")))?;
    let branches = summary["branch-trace"]["compression"].as_array().context("no traces")?;
    let sizes = |key: &str| branches.iter().map(|branch| number(&branch[key])).collect::<Result<_>>();

    let region = format!("--region {}", primitive.replace('-', "_"));
    let run = |options| simulate(runner, &format!("{region} {options}"), &command("b"));
    let [baseline, traced] = [run("--ignore-hints")?, run("")?];
    let ratio = |run: &Value| anyhow::Ok(cycles_of(run)? / cycles_of(&baseline)?);
    let ratios =
        [ratio(&traced)?, ratio(&run("--policy stl")?)?, ratio(&run("--ignore-hints --policy spt")?)?];
    Ok(Measured {
        workload,
        vanilla: sizes("vanilla")?,
        kmers: sizes("kmers")?,
        hardening_seconds: time.cpu,
        baseline,
        traced,
        ratios,
    })
}

/// The paper's Table 1.
fn print_sizes(all: &[Measured]) {
    table::heading(&[
        "Program",
        "Traces",
        "Vanilla mean",
        "most",
        "k-mers mean",
        "most",
        "Paper's mean",
        "CPU time",
    ]);
    for Measured { workload, vanilla, kmers, hardening_seconds, .. } in all {
        let last = [workload.papers_size.to_string(), format!("{hardening_seconds:.1} s")];
        let figures = [mean_and_most(vanilla), mean_and_most(kmers), last].concat();
        table::named_row(workload.name, [kmers.len().to_string()].into_iter().chain(figures));
    }
    let kmers: Vec<_> = all[1..].iter().flat_map(|measured| measured.kmers.clone()).collect();
    let [mean, most] = mean_and_most(&kmers);
    table::row(&["All", &kmers.len().to_string(), "", "", &mean, &most, &PAPERS_SIZE.to_string(), ""]);
}

/// The paper's Figure 5.
fn print_times(all: &[Measured]) {
    table::heading(&[
        "Program",
        "Traces",
        "Traces, `stl`",
        "`spt`",
        "Mispredictions before",
        "after",
        "Stalled branches",
    ]);
    for Measured { workload, baseline, traced, ratios, .. } in all {
        let counts = [
            &baseline["mispredictions"],
            &traced["mispredictions"],
            &traced["defenses"]["branch-trace"]["stalled"],
        ];
        table::named_row(workload.name, [ratios.map(change), counts.map(Value::to_string)].concat());
    }
    let means = [0, 1, 2]
        .map(|column| change(geometric_mean(all[1..].iter().map(|measured| measured.ratios[column]))));
    table::named_row("Geometric mean", [means, Default::default()].concat());
}

/// The paper's Figure 5 by its own method: every length once, and no warm-up.
fn print_lengths(runner: &Runner) -> Result<()> {
    const SPT: &str = "--ignore-hints --policy spt";
    table::heading(&[
        "Primitive",
        "Lengths",
        "Mispredictions",
        "Traces",
        "`spt`, no limit",
        "`spt`",
        "`spt`, no shadow L1",
        "`spt`, Futuristic",
    ]);
    for primitive in ["chacha20", "poly1305", "sha256", "aes", "des"] {
        for lengths in ["fixed", "varied"] {
            let command = |key| format!("lengths {primitive} {key}.key {lengths}");
            harden(runner, "--defense branch-trace --crypto work", &command("a"))?;
            let run = |options: &str| simulate(runner, &format!("--region work {options}"), &command("b"));
            let baseline = run("--ignore-hints")?;
            let mut cells = vec![lengths.into(), baseline["mispredictions"].to_string()];
            for options in [
                "",
                &format!("{SPT} --set branch_trace.spt_untaints_per_cycle=0"),
                SPT,
                &format!("{SPT} --set branch_trace.spt_shadow_l1=false"),
                &format!("{SPT} --set branch_trace.spt_futuristic=true"),
            ] {
                cells.push(change(number(&run(options)?["cycles"])? / number(&baseline["cycles"])?));
            }
            table::named_row(primitive, cells);
        }
    }
    Ok(())
}

pub fn print(runner: &Runner) -> Result<()> {
    make_keys(runner)?;
    runner.run(
        r#"cc -O2 -o bearssl "$SAMPLES/workloads/bearssl.c" -lbearssl -Wl,-z,now
        cc -O2 -o lengths "$SAMPLES/branch-trace/lengths.c" -lbearssl -Wl,-z,now"#,
    )?;
    if runner.wants("bearssl") {
        let all: Vec<_> =
            WORKLOADS.iter().map(|workload| measure(runner, workload)).collect::<Result<_>>()?;
        print_sizes(&all);
        print_times(&all);
        energy::print(runner, &all)?;
    }
    if runner.wants("lengths") {
        print_lengths(runner)?;
    }
    if runner.wants("mixed") {
        mixed::print_shares(runner)?;
    }
    if runner.wants("predictors") {
        mixed::print_predictors(runner)?;
    }
    Ok(())
}

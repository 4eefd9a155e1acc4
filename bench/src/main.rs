//! Prints the tables of `docs/figures.md`, and draws its plots. Each `make bench-*` target runs one part.

mod measure;
mod pieces;
mod runner;
mod table;
mod tables;
mod workloads;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use runner::Runner;

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Words: workloads, overheads, variants, clang [default: the first two]
    Masking,
    /// Words: openssl, sodium, wolfssl, nginx, haproxy
    Protection,
    Analysis,
    /// Words: bearssl, lengths, mixed, predictors. `$CACTI` is a Python environment with hwcomponents-cacti
    BranchTraces,
    /// Words: ciphers, kyber
    ConstantTime,
    /// Words: modexp, nested, djpeg
    DualPath,
    /// Words: applications, by-hand, primitives
    NonTransient,
    SecureMemory,
    /// Words: parts of the workloads' names, and KEY=VALUE for the core
    SimAccuracy,
    /// Words: as for sim-accuracy
    SimSpeed,
    /// Words: parts of the programs' names
    SimSampling,
}

#[derive(Parser)]
struct Arguments {
    /// The tacit to measure
    #[arg(long)]
    tacit: PathBuf,
    /// Where plots go
    #[arg(long)]
    plots: PathBuf,
    part: Part,
    /// Choose among the part's tables or rows
    words: Vec<String>,
}

fn main() -> Result<()> {
    let Arguments { tacit, plots, part, words } = Arguments::parse();
    let runner = Runner::new(&tacit, plots, words)?;
    println!("On {}:", measure::processor("model name").unwrap_or_else(|| "an unknown processor".into()));
    match part {
        Part::Masking => tables::masking::print(&runner),
        Part::Protection => tables::protection::print(&runner),
        Part::Analysis => tables::analysis::print(&runner),
        Part::BranchTraces => tables::branch_traces::print(&runner),
        Part::ConstantTime => tables::constant_time::print(&runner),
        Part::DualPath => tables::dual_path::print(&runner),
        Part::NonTransient => tables::non_transient::print(&runner),
        Part::SecureMemory => tables::secure_memory::print(&runner),
        Part::SimAccuracy => tables::sim_accuracy::print(&runner),
        Part::SimSampling => tables::sim_sampling::print(&runner),
        Part::SimSpeed => tables::sim_speed::print(&runner),
    }
}

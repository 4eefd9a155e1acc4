//! The paper's Figure 7, for the parts that traces change: CACTI's figures for each array, times our accesses.

use anyhow::{Context, Result};
use serde_json::Value;
use tacit_simcore::{Config, DEFAULT_CORE};

use super::Measured;
use crate::runner::{Runner, number};
use crate::table;

const NANOMETRES: u32 = 22;
const TAGGED_TABLES: u32 = 8;
const INDIRECT_TABLES: u32 = 4;
const ADDRESS_BITS: u32 = 48;

/// Of some arrays that one access reads together.
#[derive(Clone, Copy, Default)]
struct Cost {
    square_millimetres: f64,
    read_picojoules: f64,
    write_picojoules: f64,
}

/// Each array is a count of copies, its rows, and the bits that are accessed at once.
fn cost(runner: &Runner, arrays: &[(u32, u32, u32)]) -> Result<Cost> {
    let mut total = Cost::default();
    for &(copies, rows, bits) in arrays {
        let printed = runner.run(&format!(
            "\"$CACTI/bin/python\" -c 'from hwcomponents_cacti import SRAM; \
             it = SRAM(tech_node={NANOMETRES}e-9, width={bits}, depth={rows}, size={bits} * {rows}); \
             print([it.area, it.read_energy, it.write_energy])'"
        ))?;
        let [area, read, write]: [f64; 3] = serde_json::from_slice(&printed).context("CACTI's figures")?;
        total.square_millimetres += f64::from(copies) * area * 1e6;
        total.read_picojoules += f64::from(copies) * read * 1e12;
        total.write_picojoules += f64::from(copies) * write * 1e12;
    }
    Ok(total)
}

pub fn print(runner: &Runner, all: &[Measured]) -> Result<()> {
    let config = Config::load(DEFAULT_CORE, &runner.settings)?;
    let (sizes, entries) = (&config.predictor, config.branch_trace.entries);
    // A tagged entry has a tag of 10 bits, a counter of 3 and a usefulness of 2. Counters of 2 bits are read by the row.
    let directions = cost(
        runner,
        &[
            (1, sizes.base_entries / 16, 32),
            (TAGGED_TABLES, sizes.tagged_entries, 15),
            (1, sizes.loop_entries, 48),
        ],
    )?;
    let targets = cost(runner, &[(1, sizes.target_entries / 4, 4 * (16 + ADDRESS_BITS))])?;
    let rarely_read = cost(
        runner,
        &[
            (INDIRECT_TABLES, sizes.indirect_entries, 12 + ADDRESS_BITS),
            (1, sizes.return_stack, ADDRESS_BITS),
        ],
    )?;
    // A look-up compares every tag, and reads one element of a pattern and one of a trace. Commit writes a checkpoint.
    let unit = cost(
        runner,
        &[(1, 1, entries * 68), (1, entries * 16, 48), (1, entries * 16, 36), (1, entries, 72)],
    )?;
    let caches = [&config.l1i, &config.l1d, &config.l2].map(|cache| (1, cache.kilobytes * 16, 512));
    let caches = cost(runner, &caches)?;

    table::heading(&["Arrays", "mm²", "Read, pJ", "Write, pJ"]);
    for (name, cost) in [
        ("Direction predictor", directions),
        ("Branch target buffer", targets),
        ("Indirect predictor and return stack", rarely_read),
        ("Branch Trace Unit", unit),
        ("L1 and L2 caches", caches),
    ] {
        let energies = [cost.read_picojoules, cost.write_picojoules].map(|it| format!("{it:.1}"));
        table::named_row(name, [format!("{:.4}", cost.square_millimetres)].into_iter().chain(energies));
    }
    let others: f64 = [directions, targets, rarely_read, caches].iter().map(|it| it.square_millimetres).sum();
    println!("\nThe unit adds {:.2}% to the area of the others.", 100.0 * unit.square_millimetres / others);

    let accesses =
        |run: &Value| anyhow::Ok([number(&run["predictor_lookups"])?, number(&run["predictor_updates"])?]);
    let predicting = |[lookups, updates]: [f64; 2]| {
        lookups * (directions.read_picojoules + targets.read_picojoules)
            + updates * directions.write_picojoules
    };
    table::heading(&[
        "Program",
        "Predictor accesses before",
        "after",
        "Unit lookups",
        "Unit misses",
        "µJ before",
        "after",
    ]);
    for Measured { workload, baseline, traced, .. } in all {
        let of_unit = |key: &str| number(&traced["defenses"]["branch-trace"][key]);
        let (before, after, lookups) = (accesses(baseline)?, accesses(traced)?, of_unit("unit_lookups")?);
        let misses = of_unit("unit_misses")?;
        // A miss rewrites all 16 elements of an entry.
        let replaying =
            lookups * (unit.read_picojoules + unit.write_picojoules) + misses * 16.0 * unit.write_picojoules;
        let counts = [before.iter().sum(), after.iter().sum(), lookups, misses].map(|it: f64| it.to_string());
        let energies =
            [predicting(before), predicting(after) + replaying].map(|it| format!("{:.2}", it / 1e6));
        table::named_row(workload.name, counts.into_iter().chain(energies));
    }
    Ok(())
}

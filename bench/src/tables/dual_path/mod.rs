//! Measures dual-path on the core of the SeMPE paper.

mod djpeg;

use anyhow::Result;
use tacit_plot::{Chart, Style};

use crate::runner::{Runner, save_plot};
use crate::table;

const SIM: &str = "$TACIT sim -q --core haswell --stats stats.json";
const HARDEN: &str = "$TACIT harden --defense dual-path --summary summary.json -o out";
/// In the order of `nested.c`, each with whether it has a branch-free form.
const WORKLOADS: [(&str, bool); 5] = [
    ("Fibonacci", true),
    ("Ones", true),
    ("Quicksort", false),
    ("Queens", false),
    ("Ones on the heap", false),
];

fn square_and_multiply(runner: &Runner) -> Result<()> {
    table::heading(&["Compiler", "Cycles", "Key of zeros", "Mixed key", "Key of ones"]);
    for compiler in ["gcc", "clang"] {
        runner.run(&format!("{compiler} -O2 \"$SAMPLES/dual-path/modexp.c\" -o modexp"))?;
        runner.run(&format!("{HARDEN} --strict --secret-file m.key -- ./modexp m.key"))?;
        for (name, folder) in [("original", "."), ("hardened", "out")] {
            let mut cells = vec![compiler.to_owned(), name.into()];
            for key in ["0", "m", "1"] {
                let expected = runner.run(&format!("./modexp {key}.key"))?;
                let script = format!("{SIM} --region power -- {folder}/modexp {key}.key");
                cells.push(runner.cycles(&script, &expected)?.to_string());
            }
            table::row(&cells);
        }
    }
    Ok(())
}

/// Cycles over the original's: of dual-path, of the ideal, and of branch-free C if there is any.
fn slowdowns(runner: &Runner, workload: usize, depth: u32) -> Result<Vec<f64>> {
    let cycles = |folder: &str, form: &str| {
        // The branch-free form must print what the branching one does.
        let reference = if form == "c" { "b" } else { form };
        let expected = runner.run(&format!("./nested {workload} {depth} {reference} m.key"))?;
        runner.cycles(
            &format!("{SIM} --region measured -- {folder}/nested {workload} {depth} {form} m.key"),
            &expected,
        )
    };
    let baseline = cycles(".", "b")?;
    let mut all = vec![cycles("out", "b")?, cycles(".", "i")?];
    if WORKLOADS[workload].1 {
        all.push(cycles(".", "c")?);
    }
    Ok(all.iter().map(|cycles| cycles / baseline).collect())
}

fn microbenchmarks(runner: &Runner) -> Result<()> {
    runner.run("gcc -O2 \"$SAMPLES/dual-path/nested.c\" -o nested")?;
    table::heading(&[
        "Workload",
        "Depth 1",
        "Depth 10",
        "Ideal at 10",
        "Most over the ideal",
        "Branch-free C at 10",
    ]);
    let mut charts = Vec::new();
    for (index, (title, _)) in WORKLOADS.into_iter().enumerate() {
        runner.run(&format!("{HARDEN} --strict --secret-file 1.key -- ./nested {index} 0 b 1.key"))?;
        let rows = (1..=10).map(|depth| Ok((depth.to_string(), slowdowns(runner, index, depth)?)));
        let rows: Vec<_> = rows.collect::<Result<_>>()?;
        let most = rows.iter().map(|(_, row)| row[0] / row[1]).fold(0.0, f64::max);
        let cell = |depth: usize, column: usize| {
            rows[depth - 1].1.get(column).map_or(String::new(), |it| format!("{it:.1}×"))
        };
        table::named_row(title, [cell(1, 0), cell(10, 0), cell(10, 1), format!("{most:.2}×"), cell(10, 2)]);
        let columns = ["dual-path", "sum of all paths", "branch-free C"].map(String::from).into();
        charts.push(Chart { title, rows_are: "Nesting depth", columns, rows });
    }
    save_plot(&runner.plots, "dual-path", &charts, Style::RatioLines)
}

pub fn print(runner: &Runner) -> Result<()> {
    runner.write("0.key", [0; 32])?;
    runner.write("1.key", [0xff; 32])?;
    runner.write("m.key", Vec::from_iter((1..=32u8).map(|index| index.wrapping_mul(157) ^ 0x35)))?;
    if runner.wants("modexp") {
        square_and_multiply(runner)?;
    }
    if runner.wants("nested") {
        microbenchmarks(runner)?;
    }
    if runner.wants("djpeg") {
        djpeg::print(runner)?;
    }
    Ok(())
}

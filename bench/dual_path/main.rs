//! Measures dual-path on the core of the SeMPE paper, and prints the tables of `docs/dual-path.md`.
//!
//! Usage: bench-dual-path TACIT PLOT.svg

mod plot;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use plot::Panel;
use serde_json::Value;
use tempfile::TempDir;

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
const IMAGE_SIDE: u32 = 128;

struct Bench {
    folder: TempDir,
    tacit: std::path::PathBuf,
}

impl Bench {
    fn run(&self, script: &str) -> Result<Vec<u8>> {
        let mut command = Command::new("sh");
        command.args(["-c", script]).current_dir(&self.folder).env("TACIT", &self.tacit);
        let output = command
            .env("SAMPLES", Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/dual-path"))
            .output()?;
        ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    fn write(&self, name: &str, contents: impl IntoIterator<Item = u8>) -> Result<()> {
        Ok(fs::write(self.folder.path().join(name), Vec::from_iter(contents))?)
    }

    fn json(&self, name: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.folder.path().join(name))?)?)
    }

    /// The cycles of a simulation, which must print `expected`.
    fn cycles(&self, script: &str, expected: &[u8]) -> Result<f64> {
        ensure!(self.run(script)? == expected, "{script} gave another result");
        self.json("stats.json")?["cycles"].as_f64().context("no cycles were counted")
    }

    fn square_and_multiply(&self) -> Result<()> {
        println!("| Compiler | Cycles | Key of zeros | Mixed key | Key of ones |\n|---|---|---|---|---|");
        for compiler in ["gcc", "clang"] {
            self.run(&format!("{compiler} -O2 \"$SAMPLES/modexp.c\" -o modexp"))?;
            self.run(&format!("{HARDEN} --strict --secret-file m.key -- ./modexp m.key"))?;
            for (name, folder) in [("original", "."), ("hardened", "out")] {
                print!("| {compiler} | {name} |");
                for key in ["0", "m", "1"] {
                    let expected = self.run(&format!("./modexp {key}.key"))?;
                    print!(
                        " {} |",
                        self.cycles(
                            &format!("{SIM} --region power -- {folder}/modexp {key}.key"),
                            &expected
                        )?
                    );
                }
                println!();
            }
        }
        Ok(())
    }

    fn microbenchmarks(&self) -> Result<Vec<Panel>> {
        self.run("gcc -O2 \"$SAMPLES/nested.c\" -o nested")?;
        println!(
            "\n| Workload | Depth 1 | Depth 10 | Ideal at 10 | Most over the ideal | Branch-free C at 10 |"
        );
        println!("|---|---|---|---|---|---|");
        let mut panels = Vec::new();
        for (index, (title, has_masked_form)) in WORKLOADS.into_iter().enumerate() {
            self.run(&format!("{HARDEN} --strict --secret-file 1.key -- ./nested {index} 0 b 1.key"))?;
            let mut panel = Panel { title, ..Panel::default() };
            for depth in 1..=10 {
                let cycles = |folder, form| {
                    let arguments = format!("nested {index} {depth} {form} m.key");
                    let same = if form == "c" { arguments.replace(" c ", " b ") } else { arguments.clone() };
                    self.cycles(
                        &format!("{SIM} --region measured -- {folder}/{arguments}"),
                        &self.run(&format!("./{same}"))?,
                    )
                };
                let baseline = cycles(".", "b")?;
                panel.hardened.push(cycles("out", "b")? / baseline);
                panel.ideal.push(cycles(".", "i")? / baseline);
                panel
                    .branch_free
                    .extend(has_masked_form.then(|| cycles(".", "c")).transpose()?.map(|it| it / baseline));
            }
            let Panel { hardened, ideal, branch_free, .. } = &panel;
            let most =
                hardened.iter().zip(ideal).map(|(hardened, ideal)| hardened / ideal).fold(0.0, f64::max);
            let masked = branch_free.last().map_or(String::new(), |slowdown| format!("{slowdown:.1}×"));
            println!(
                "| {title} | {:.1}× | {:.1}× | {:.1}× | {most:.2}× | {masked} |",
                hardened[0], hardened[9], ideal[9]
            );
            panels.push(panel);
        }
        Ok(panels)
    }

    fn djpeg(&self) -> Result<()> {
        for (name, pitch) in [("training", 0.11), ("image", 0.23)] {
            self.write("image.ppm", image(pitch))?;
            self.run(&format!("cjpeg image.ppm > {name}.jpg"))?;
        }
        let start_of_scan =
            self.run("cat training.jpg")?.windows(2).position(|marker| marker == [0xff, 0xda]);
        let scan = start_of_scan.context("the image has no scan")? + 14;
        println!(
            "\n| Code | Output | Protected | Unprotected, by cause | sJMPs run | Overhead |\n|---|---|---|---|---|---|"
        );
        for (code, setting) in [("SIMD", ""), ("C", "JSIMD_FORCENONE=1")] {
            for format in ["pnm", "gif", "bmp"] {
                self.run(&format!(
                    "{setting} {HARDEN} --secret-file training.jpg:{scan}.. -- djpeg -{format} training.jpg"
                ))?;
                let expected = self.run(&format!("{setting} djpeg -{format} image.jpg"))?;
                ensure!(
                    self.run(&format!("{setting} out/djpeg -{format} image.jpg"))? == expected,
                    "other pixels"
                );
                let cycles = |program| {
                    self.cycles(&format!("{setting} {SIM} -- {program} -{format} image.jpg"), &expected)
                };
                let (baseline, hardened) = (cycles("djpeg")?, cycles("out/djpeg")?);
                let summary = self.json("summary.json")?;
                let branches = |name: &str| summary["dual-path"][name].as_array().into_iter().flatten();
                let mut causes = BTreeMap::new();
                branches("unprotected")
                    .for_each(|it| *causes.entry(it["cause"].as_str().unwrap_or("")).or_insert(0) += 1);
                let causes: Vec<_> =
                    causes.iter().map(|(cause, count)| format!("{count} `{cause}`")).collect();
                println!(
                    "| {code} | {} | {} | {} | {} | {:.1}% |",
                    format.replace("pnm", "ppm").to_uppercase(),
                    branches("protected").count(),
                    causes.join(", "),
                    self.json("stats.json")?["defenses"]["dual-path"]["secure_jumps"],
                    100.0 * (hardened / baseline - 1.0)
                );
            }
        }
        Ok(())
    }
}

/// A disc of waves on a flat ground, so that some blocks are busy and some are empty.
fn image(pitch: f64) -> Vec<u8> {
    let sample = |index: u32| {
        let [x, y] = [index / 3 % IMAGE_SIDE, index / 3 / IMAGE_SIDE]
            .map(|at| f64::from(at) - f64::from(IMAGE_SIDE / 2));
        let colour = f64::from(index % 3 + 1);
        let is_inside = x.hypot(y) < f64::from(IMAGE_SIDE) * 0.45;
        (60.0 * colour + if is_inside { 55.0 * (pitch * (x * colour + y * y / 40.0)).sin() } else { 0.0 })
            as u8
    };
    format!("P6 {IMAGE_SIDE} {IMAGE_SIDE} 255\n")
        .bytes()
        .chain((0..3 * IMAGE_SIDE * IMAGE_SIDE).map(sample))
        .collect()
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [tacit, plot] = &arguments[..] else { anyhow::bail!("usage: bench-dual-path TACIT PLOT.svg") };
    let bench = Bench { folder: TempDir::new()?, tacit: fs::canonicalize(tacit)? };
    bench.write("0.key", [0; 32])?;
    bench.write("1.key", [0xff; 32])?;
    bench.write("m.key", (1..=32u8).map(|index| index.wrapping_mul(157) ^ 0x35))?;
    bench.square_and_multiply()?;
    fs::write(plot, plot::draw(&bench.microbenchmarks()?))?;
    bench.djpeg()
}

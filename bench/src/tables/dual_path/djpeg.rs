//! The paper's real program: Debian's `djpeg`, with the scan data of its image secret.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{HARDEN, SIM};
use crate::runner::{Runner, cycles_of, number};
use crate::table;

const SCAN_HEADER_BYTES: usize = 14;
const END_MARKER_BYTES: usize = 2;
/// In pixels. The first is that of training, and of the table of branches.
const SIDES: [u32; 4] = [64, 128, 256, 512];
const C_CODE: &str = "JSIMD_FORCENONE=1";
/// Each with the options of `djpeg`. In two passes, it chooses a palette by branching on the image's colours.
const FORMATS: [(&str, &str); 4] =
    [("PPM", "-pnm"), ("BMP", "-bmp"), ("GIF, one pass", "-gif -onepass"), ("GIF", "-gif")];

/// A disc of waves on a flat ground, so that some blocks are busy and some are empty.
fn write_image(runner: &Runner, name: &str, side: u32, pitch: f64) -> Result<()> {
    let sample = |index: u32| {
        let [x, y] = [index / 3 % side, index / 3 / side].map(|at| f64::from(at) - f64::from(side / 2));
        let colour = f64::from(index % 3 + 1);
        let is_inside = x.hypot(y) < f64::from(side) * 0.45;
        let wave = (pitch * (x * colour + 3.0 * y * y / f64::from(side))).sin();
        (60.0 * colour + if is_inside { 55.0 * wave } else { 0.0 }) as u8
    };
    let header = format!("P6 {side} {side} 255\n");
    runner.write("image.ppm", Vec::from_iter(header.bytes().chain((0..3 * side * side).map(sample))))?;
    runner.run(&format!("cjpeg image.ppm > {name}.jpg")).map(drop)
}

/// One way to run `djpeg`.
struct Decoder<'a> {
    runner: &'a Runner,
    environment: &'a str,
    options: &'a str,
}

impl Decoder<'_> {
    fn run(&self, prefix: &str, folder: &str, image: &str) -> Result<Vec<u8>> {
        self.runner.run(&format!("{} {prefix} {folder}djpeg {} {image}.jpg", self.environment, self.options))
    }

    /// Returns the summary's part on dual-path. From a profile alone, no loop is predicated, as in the paper.
    fn harden(&self) -> Result<Value> {
        let image = std::fs::read(self.runner.path("a.jpg"))?;
        let start = image.windows(2).position(|marker| marker == [0xff, 0xda]).context("no scan")?;
        let secret =
            format!("--secret-file a.jpg:{:?}", start + SCAN_HEADER_BYTES..image.len() - END_MARKER_BYTES);
        self.run(&format!("$TACIT analyze --cpu-level avx2 {secret} -o profile --"), "", "a")?;
        self.runner.run(&format!("{HARDEN} --profile profile"))?;
        Ok(self.runner.json("summary.json")?["dual-path"].take())
    }

    /// The statistics of the original, and of the hardened copy.
    fn simulate(&self, options: &str) -> Result<[Value; 2]> {
        let expected = self.run("", "", "b")?;
        ensure!(self.run("", "out/", "b")? == expected, "other pixels");
        let statistics = |folder| {
            ensure!(
                self.run(&format!("{SIM} {options} --"), folder, "b")? == expected,
                "other pixels on the model"
            );
            self.runner.json("stats.json")
        };
        Ok([statistics("")?, statistics("out/")?])
    }

    /// The branches at which the two images part.
    fn partings(&self) -> Result<Vec<Value>> {
        for image in ["a", "b"] {
            self.run(&format!("$TACIT trace -o {image}.trace --"), "", image)?;
        }
        self.runner.run("$TACIT diff -o diff.json a.trace b.trace || [ $? = 1 ]")?;
        Ok(entries(&self.runner.json("diff.json")?, "partings")?.clone())
    }
}

fn entries<'a>(json: &'a Value, key: &str) -> Result<&'a Vec<Value>> {
    json[key].as_array().with_context(|| format!("`{key}` is missing"))
}

fn overhead([original, hardened]: &[Value; 2]) -> Result<String> {
    Ok(format!("{:.0}%", 100.0 * (cycles_of(hardened)? / cycles_of(original)? - 1.0)))
}

fn print_branches(runner: &Runner) -> Result<()> {
    table::heading(&[
        "Code",
        "Output",
        "Protected",
        "Unprotected, by cause",
        "Suspected",
        "Parting",
        "Unlisted",
        "sJMPs run",
        "Cycles for each",
        "Overhead",
    ]);
    for (code, environment) in [("SIMD", ""), ("C", C_CODE)] {
        for (format, options) in FORMATS {
            let decoder = Decoder { runner, environment, options };
            let summary = decoder.harden()?;
            let [protected, unprotected] =
                [entries(&summary, "protected")?, entries(&summary, "unprotected")?];
            let mut causes = BTreeMap::new();
            for branch in unprotected {
                *causes.entry(branch["cause"].as_str().context("a branch has no cause")?).or_insert(0) += 1;
            }
            let causes: Vec<_> = causes.iter().map(|(cause, count)| format!("{count} `{cause}`")).collect();
            let partings = decoder.partings()?;
            let suspected = entries(&summary, "suspected")?;
            let listed = || protected.iter().chain(unprotected).chain(suspected);
            let unlisted = partings.iter().filter(|it| listed().all(|own| own["offset"] != it["offset"]));
            let runs = decoder.simulate("")?;
            let jumps = number(&runs[1]["defenses"]["dual-path"]["secure_jumps"])?;
            let cells = [
                format.into(),
                protected.len().to_string(),
                causes.join(", "),
                suspected.len().to_string(),
                partings.len().to_string(),
                unlisted.count().to_string(),
                jumps.to_string(),
                format!("{:.0}", (cycles_of(&runs[1])? - cycles_of(&runs[0])?) / jumps),
                overhead(&runs)?,
            ];
            table::named_row(code, cells);
        }
    }
    Ok(())
}

/// The paper's Figures 8 and 9.
fn print_sizes(runner: &Runner) -> Result<()> {
    table::heading(&["Code", "Output", "Side", "Overhead", "IL1 misses", "DL1 misses", "L2 misses"]);
    for (code, environment) in [("SIMD", ""), ("C", C_CODE)] {
        for &(format, options) in &FORMATS[..3] {
            let decoder = Decoder { runner, environment, options };
            decoder.harden()?;
            for side in SIDES {
                write_image(runner, "b", side, 0.23)?;
                let runs = decoder.simulate("--region jpeg_read_scanlines")?;
                let mut cells = vec![format.into(), side.to_string(), overhead(&runs)?];
                for cache in ["l1i", "l1d", "l2"] {
                    let rate = |run: &Value| {
                        let counts = &run["caches"][cache];
                        anyhow::Ok(100.0 * number(&counts["misses"])? / number(&counts["accesses"])?)
                    };
                    cells.push(format!("{:.2} → {:.2}%", rate(&runs[0])?, rate(&runs[1])?));
                }
                table::named_row(code, cells);
            }
        }
    }
    Ok(())
}

pub fn print(runner: &Runner) -> Result<()> {
    write_image(runner, "a", SIDES[0], 0.11)?;
    write_image(runner, "b", SIDES[0], 0.23)?;
    print_branches(runner)?;
    print_sizes(runner)
}

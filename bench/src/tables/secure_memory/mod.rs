//! Measures secure memory as the PoisonIvy paper does.

mod combined;
mod workloads;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use rayon::prelude::*;
use tacit_plot::{Chart, Style};
use tacit_simcore::Statistics;

use self::workloads::Workload;
use crate::measure::mean;
use crate::runner::{Runner, save_plot};
use crate::table;

/// A memory policy, and keys of the core to change.
type Variant = (&'static str, Vec<String>);

const POLICIES: [&str; 4] = ["wait", "authen-then-write", "unsafe", "poison"];
const HASH_LATENCIES: [u32; 4] = [10, 40, 80, 160];
const CACHE_KILOBYTES: [u32; 4] = [8, 32, 256, 2048];
/// From 32 KB on, each twice the last.
const MATCHING_SIZES: u32 = 8;
/// Changes to what the paper's tables leave open.
const DRAM_DESIGNS: [(&str, &[&str]); 7] = [
    ("The preset: in order, 16 banks, 12.8 GB/s", &[]),
    ("Open rows and free banks first", &["dram.reorders=true"]),
    ("25.6 GB/s", &["dram.gigabytes_per_second=25.6"]),
    ("Both", &["dram.reorders=true", "dram.gigabytes_per_second=25.6"]),
    ("32 banks", &["dram.banks=32"]),
    ("64 banks", &["dram.banks=64"]),
    ("40 more cycles from the controller to the last cache", &["dram.return_latency=40"]),
];
/// The preset's own values, whose runs the sweeps share.
const DEFAULTS: [&str; 3] = ["hash_latency=80", "cache_kilobytes=32", "cache_counters_only=false"];

/// `settings` are keys of `[secure_memory]`.
fn variant(policy: &'static str, settings: &[&str]) -> Variant {
    let changes = settings.iter().filter(|it| !DEFAULTS.contains(it));
    (policy, changes.map(|it| format!("secure_memory.{it}")).collect())
}

fn print_table(title: &str, header: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    println!("\n{title}");
    table::heading(header);
    rows.for_each(|cells| table::row(&cells));
}

fn figure(run: &Statistics, name: &str) -> u64 {
    run.defenses["secure-memory"][name]
}

fn mean_verification(run: &Statistics) -> u64 {
    figure(run, "verification_cycles") / figure(run, "verifications")
}

struct Study {
    workloads: Vec<Workload>,
    runs: BTreeMap<(usize, Variant), Statistics>,
    plots: PathBuf,
}

impl Study {
    fn chosen(&self, is_chosen: impl Fn(&Workload) -> bool) -> Vec<usize> {
        (0..self.workloads.len()).filter(|&it| is_chosen(&self.workloads[it])).collect()
    }

    /// For each variant, each workload's cycles over those with plain memory, in percent.
    fn overheads(&mut self, workloads: &[usize], variants: &[Variant]) -> Result<Vec<Vec<f64>>> {
        let plain = variant("plain", &[]);
        let wanted =
            variants.iter().chain([&plain]).flat_map(|it| workloads.iter().map(move |&on| (on, it.clone())));
        let missing: Vec<_> = wanted.filter(|it| !self.runs.contains_key(it)).collect();
        let run = |key: (usize, Variant)| {
            let (workload, (policy, settings)) = &key;
            self.workloads[*workload].run(policy, settings).map(|statistics| (key.clone(), statistics))
        };
        let done: Vec<_> = missing.into_par_iter().map(run).collect::<Result<_>>()?;
        self.runs.extend(done);
        let cycles =
            |workload, variant: &Variant| self.runs[&(workload, variant.clone())].counts.cycles as f64;
        let overhead =
            |workload, variant| 100.0 * (cycles(workload, variant) / cycles(workload, &plain) - 1.0);
        Ok(variants.iter().map(|it| workloads.iter().map(|&on| overhead(on, it)).collect()).collect())
    }

    fn mean_overheads(&mut self, workloads: &[usize], variants: &[Variant]) -> Result<Vec<f64>> {
        Ok(self.overheads(workloads, variants)?.iter().map(|it| mean(it)).collect())
    }

    fn publish(&self, chart: &Chart, style: Style, name: &str) -> Result<()> {
        let header: Vec<_> =
            [chart.rows_are].into_iter().chain(chart.columns.iter().map(String::as_str)).collect();
        let cells = |(name, values): &(String, Vec<f64>)| {
            [name.clone()].into_iter().chain(values.iter().map(|it| format!("{it:.1}%"))).collect()
        };
        print_table(chart.title, &header, chart.rows.iter().map(cells));
        save_plot(&self.plots, name, std::slice::from_ref(chart), style)
    }

    fn compare_policies(&mut self) -> Result<()> {
        let mut variants = POLICIES.map(|it| variant(it, &[])).to_vec();
        variants.push(variant("poison", &["strict=true"]));
        let overheads = self.overheads(&self.chosen(|_| true), &variants)?;
        let row = |(index, it): (usize, &Workload)| {
            (it.name.into(), overheads.iter().map(|of| of[index]).collect())
        };
        let mut rows: Vec<_> = self.workloads.iter().enumerate().map(row).collect();
        for (name, is_local) in [("first four", true), ("others", false)] {
            rows.push((
                name.into(),
                self.mean_overheads(&self.chosen(|it| it.is_local == is_local), &variants)?,
            ));
        }
        let columns = POLICIES.into_iter().chain(["poison, strict"]).map(String::from).collect();
        let chart = Chart { title: "Overhead of each policy", rows_are: "Program", columns, rows };
        self.publish(&chart, Style::Bars, "policies")
    }

    fn run_under(&self, workload: usize, policy: &'static str) -> &Statistics {
        &self.runs[&(workload, variant(policy, &[]))]
    }

    fn describe_workloads(&self) {
        let row = |(index, workload): (usize, &Workload)| {
            let (plain, poison) = (self.run_under(index, "plain"), self.run_under(index, "poison"));
            let transfers = |run: &Statistics| (run.dram.reads + run.dram.writes) as f64;
            vec![
                workload.name.into(),
                format!("{}k + {}k", workload.warm_up / 1000, workload.counted / 1000),
                format!(
                    "{:.1}",
                    1000.0 * plain.caches["l3"].misses as f64 / plain.counts.instructions as f64
                ),
                format!("{:.1}", 1000.0 * plain.dram.reads as f64 / plain.counts.instructions as f64),
                format!("{:.2}", transfers(poison) / transfers(plain)),
                format!(
                    "{:.0}%",
                    100.0 * figure(poison, "poisoned_reads_held") as f64
                        / figure(poison, "line_reads") as f64
                ),
                figure(poison, "shortest_verification").to_string(),
                mean_verification(poison).to_string(),
            ]
        };
        let header = [
            "Program",
            "Warm-up + counted",
            "Misses",
            "With prefetches",
            "Traffic",
            "Reads held",
            "Shortest",
            "Mean",
        ];
        let title =
            "Last-level misses per 1,000 instructions; under poison, DRAM traffic and verification cycles";
        print_table(title, &header, self.workloads.iter().enumerate().map(row));
        let bits = self.run_under(0, "poison").defenses["poison"]["storage_bits"];
        println!("\nPoison storage: {bits} bits, {:.1} KB", bits as f64 / 8.0 / 1024.0);
    }

    fn chase_without_cache(&mut self) -> Result<()> {
        let (chase, mut rows) = (self.chosen(|it| it.name == "chase"), Vec::new());
        for (name, setting) in [("32 KB", "cache_kilobytes=32"), ("none", "cache_kilobytes=0")] {
            rows.push((
                name.into(),
                self.mean_overheads(&chase, &POLICIES.map(|it| variant(it, &[setting])))?,
            ));
        }
        let columns = POLICIES.map(String::from).to_vec();
        let chart =
            Chart { title: "Overhead on the pointer chase", rows_are: "Metadata cache", columns, rows };
        self.publish(&chart, Style::Bars, "chase")
    }

    fn chase_on_other_dram(&mut self) -> Result<()> {
        let (chase, mut rows) = (self.chosen(|it| it.name == "chase"), Vec::new());
        for (name, settings) in DRAM_DESIGNS {
            let variants = ["unsafe", "poison"].map(|policy| {
                let mut variant = variant(policy, &["cache_kilobytes=0"]);
                variant.1.extend(settings.iter().map(|it| it.to_string()));
                variant
            });
            self.overheads(&chase, &variants)?;
            let [free, poison] = variants.map(|it| &self.runs[&(chase[0], it)]);
            let gap = 100.0 * (poison.counts.cycles as f64 / free.counts.cycles as f64 - 1.0);
            rows.push(vec![name.into(), mean_verification(poison).to_string(), format!("{gap:.0}%")]);
        }
        let header = ["DRAM", "Mean verification, cycles", "poison over unsafe"];
        print_table("The pointer chase without a metadata cache", &header, rows.into_iter());
        Ok(())
    }

    fn distribute_latencies(&self) -> Result<()> {
        let chosen = self.chosen(|it| it.is_local);
        let runs: Vec<_> = chosen.iter().map(|&it| self.run_under(it, "poison")).collect();
        let row = |key: &String| {
            let bound = key.strip_prefix("verified_within_")?.trim_start_matches('0');
            let share =
                |run: &&Statistics| 100.0 * figure(run, key) as f64 / figure(run, "verifications") as f64;
            Some((bound.into(), runs.iter().map(share).collect()))
        };
        let chart = Chart {
            title: "Lines verified within a time of their arrival, under poison",
            rows_are: "Cycles",
            columns: chosen.iter().map(|&it| self.workloads[it].name.into()).collect(),
            rows: runs[0].defenses["secure-memory"].keys().filter_map(row).collect(),
        };
        self.publish(&chart, Style::Lines, "latency")
    }

    fn sweep_hash_latency(&mut self) -> Result<()> {
        let (kernels, policies, mut rows) =
            (self.chosen(|it| it.is_local), ["wait", "unsafe", "poison"], Vec::new());
        for latency in HASH_LATENCIES {
            let variants = policies.map(|it| variant(it, &[&format!("hash_latency={latency}")]));
            rows.push((latency.to_string(), self.mean_overheads(&kernels, &variants)?));
        }
        let columns = policies.map(String::from).to_vec();
        let chart = Chart {
            title: "Mean overhead on the kernels with locality",
            rows_are: "Hash latency",
            columns,
            rows,
        };
        self.publish(&chart, Style::Lines, "hash-latency")
    }

    /// The paper's Figure 10.
    fn match_poison(&mut self) -> Result<()> {
        let (mut rows, sizes) = (Vec::new(), || (0..MATCHING_SIZES).map(|doublings| 32 << doublings));
        for workload in self.chosen(|it| it.is_kernel) {
            let goal = self.mean_overheads(&[workload], &[variant("poison", &[])])?[0];
            let mut cells = vec![self.workloads[workload].name.to_owned()];
            for policy in ["wait", "authen-then-write"] {
                let mut enough = None;
                for size in sizes() {
                    let larger = variant(policy, &[&format!("cache_kilobytes={size}")]);
                    if self.mean_overheads(&[workload], &[larger])?[0] <= goal {
                        enough = Some(format!("{size} KB"));
                        break;
                    }
                }
                cells.push(enough.unwrap_or(format!("over {} KB", 32 << (MATCHING_SIZES - 1))));
            }
            rows.push(cells);
        }
        let title = "The metadata cache with which a policy is as fast as poison with 32 KB";
        print_table(title, &["Program", "wait", "authen-then-write"], rows.into_iter());
        Ok(())
    }

    fn sweep_cache_size(&mut self) -> Result<()> {
        let (kernels, mut rows) = (self.chosen(|it| it.is_local), Vec::new());
        let designs =
            [("wait", true), ("wait", false), ("poison", true), ("poison", false), ("unsafe", false)];
        for size in CACHE_KILOBYTES {
            let variants = designs.map(|(policy, counters_only)| {
                variant(
                    policy,
                    &[&format!("cache_kilobytes={size}"), &format!("cache_counters_only={counters_only}")],
                )
            });
            rows.push((format!("{size} KB"), self.mean_overheads(&kernels, &variants)?));
        }
        let name =
            |(policy, counters_only)| format!("{policy}, {}", if counters_only { "counters" } else { "all" });
        let columns = designs.map(name).to_vec();
        let chart = Chart {
            title: "Mean overhead on the kernels with locality",
            rows_are: "Metadata cache",
            columns,
            rows,
        };
        self.publish(&chart, Style::Lines, "cache-size")
    }
}

pub fn print(runner: &Runner) -> Result<()> {
    let plots = runner.plots.join("secure-memory");
    let mut study = Study { workloads: workloads::prepare(runner)?, runs: BTreeMap::new(), plots };
    study.compare_policies()?;
    study.describe_workloads();
    study.chase_without_cache()?;
    study.chase_on_other_dram()?;
    study.distribute_latencies()?;
    study.sweep_hash_latency()?;
    study.match_poison()?;
    study.sweep_cache_size()?;
    combined::print(runner)
}

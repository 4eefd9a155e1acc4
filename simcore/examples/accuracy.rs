//! Compares the `zen3` preset's cycles with the host's, for every primitive in `samples/workloads`.
//!
//! A virtual machine has no counters, so a chain of dependent adds gives the clock rate. Other work
//! only ever slows a run down, so the quickest of many counts.

mod support;

use std::arch::asm;
use std::process::Command;
use std::time::Instant;

use support::{Workloads, cpu_nanoseconds, is_selected, options_for};

const PROGRAMS: [&str; 5] = ["bearssl", "mbedtls", "openssl", "sodium", "wolfssl"];
const NATIVE_RUNS: usize = 40;
const NATIVE_NANOSECONDS: f64 = 1e7;
const SIMULATED_NANOSECONDS: f64 = 2e5;

fn host_is_zen3() -> bool {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name| {
        info.lines().find_map(|it| it.split_once(':').filter(|it| it.0.trim() == name)?.1.trim().parse().ok())
    };
    matches!((field("cpu family"), field("model")), (Some(0x19u32), Some(0x00..=0x0f | 0x20..=0x5f)))
}

fn gigahertz() -> f64 {
    const TURNS: u64 = 2000;
    const ADDS: u64 = 200;
    let start = Instant::now();
    // SAFETY: it changes only the two registers that it is given.
    unsafe {
        asm!("2:", ".rept {adds}", "add {sum}, {turns}", ".endr", "dec {turns}", "jnz 2b",
            adds = const ADDS, sum = inout(reg) 0u64 => _, turns = inout(reg) TURNS => _, options(nomem, nostack));
    }
    (TURNS * ADDS) as f64 / start.elapsed().as_nanos() as f64
}

fn errors_of(command: &[String]) -> String {
    String::from_utf8(Command::new(&command[0]).args(&command[1..]).output().unwrap().stderr).unwrap()
}

fn loop_nanoseconds(errors: &str) -> f64 {
    errors.trim().strip_prefix("loop_ns ").unwrap().parse().unwrap()
}

/// CPU time leaves out the time for which other programs had the core.
fn native_run(command: &[String]) -> f64 {
    cpu_nanoseconds(libc::RUSAGE_CHILDREN, || errors_of(command)).0
}

struct Row {
    name: String,
    /// Those of a short and a long run. Their difference leaves out the cold start.
    rounds: [u64; 2],
    quickest: [f64; 2],
}

impl Row {
    fn new(name: String, workloads: &Workloads) -> Self {
        let time = |rounds| loop_nanoseconds(&errors_of(&workloads.command(&name, rounds)));
        let round = (0..3).map(|_| time(4) / 4.0).fold(f64::MAX, f64::min);
        let rounds = (NATIVE_NANOSECONDS / round).ceil() as u64;
        Self { name, rounds: [1, 1 + rounds], quickest: [f64::MAX; 2] }
    }

    fn native_nanoseconds(&self) -> f64 {
        (self.quickest[1] - self.quickest[0]) / (self.rounds[1] - self.rounds[0]) as f64
    }

    fn simulated_cycles(&self, workloads: &Workloads) -> f64 {
        let rounds = (SIMULATED_NANOSECONDS / self.native_nanoseconds()).ceil() as u64;
        let [short, long] = [rounds.div_ceil(2), rounds.div_ceil(2) + rounds].map(|rounds| {
            let (statistics, errors) =
                workloads.simulate(&workloads.command(&self.name, rounds), options_for("zen3"));
            loop_nanoseconds(&errors) * statistics.gigahertz
        });
        (long - short) / rounds as f64
    }
}

fn main() {
    if !host_is_zen3() {
        return println!("Skipped: this machine is not a Zen 3.");
    }
    let workloads = Workloads::build();
    let names = PROGRAMS.iter().flat_map(|program| {
        let usage = errors_of(&[workloads.path(program).display().to_string()]);
        let primitives = usage.split_once("primitives:").unwrap().1.split_whitespace();
        primitives.map(|it| format!("{program} {it}")).collect::<Vec<_>>()
    });
    let mut rows: Vec<_> =
        names.filter(|it| is_selected(it)).map(|name| Row::new(name, &workloads)).collect();
    let mut clock = 0f64;
    // Each row's runs are spread over the whole time, so that some find the machine quiet.
    for _ in 0..NATIVE_RUNS {
        for row in &mut rows {
            clock = clock.max(gigahertz());
            for (rounds, quickest) in row.rounds.into_iter().zip(&mut row.quickest) {
                *quickest = quickest.min(native_run(&workloads.command(&row.name, rounds)));
            }
        }
    }
    println!("| Workload | Native cycles a round | Simulated | Error |\n|---|--:|--:|--:|");
    let errors = rows.iter().map(|row| {
        let (native, simulated) = (row.native_nanoseconds() * clock, row.simulated_cycles(&workloads));
        let error = 100.0 * (simulated / native - 1.0);
        println!("| {} | {native:.0} | {simulated:.0} | {error:+.1}% |", row.name);
        error.abs()
    });
    let mean = errors.sum::<f64>() / rows.len() as f64;
    println!("\nMean absolute error {mean:.1}%, with the host at {clock:.2} GHz.");
}

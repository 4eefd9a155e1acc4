//! Compares the instructions a second of the detailed core with those of `llvm-mca`, in CPU time.

mod support;

use std::fs;

use support::{Workloads, cpu_nanoseconds, is_selected, options_for, usage};
use tacit_simcore::Options;

const PRIMITIVES: [&str; 5] =
    ["sodium eddsa", "openssl ecdsa", "mbedtls rsa", "wolfssl aes-gcm", "bearssl chacha20"];
const INSTRUCTIONS: u64 = 10_000_000;

/// A step of a multi-word multiplication, as `llvm-mca` cannot run a program.
const KERNEL: &str = "mov (%rsi,%rcx,8), %rax\nmul %r8\nadd %r9, %rax\nadc $0, %rdx\nadd (%rdi,%rcx,8), %rax\n\
    adc $0, %rdx\nmov %rax, (%rdi,%rcx,8)\nmov %rdx, %r9\ninc %rcx\ncmp %r10, %rcx\n";
const KERNEL_TURNS: usize = 100_000;

/// Millions a second of CPU time, for the instructions that `work` returns.
fn rate(whose: i32, work: impl FnOnce() -> u64) -> f64 {
    let (nanoseconds, instructions) = cpu_nanoseconds(whose, work);
    1e3 * instructions as f64 / nanoseconds
}

fn main() {
    let workloads = Workloads::build();
    fs::write(workloads.path("kernel.s"), KERNEL).unwrap();
    workloads.shell("seq 1 300000 | rev >numbers");
    let reference = rate(libc::RUSAGE_CHILDREN, || {
        workloads.shell(&format!("llvm-mca -mcpu=znver3 -iterations={KERNEL_TURNS} kernel.s"));
        (KERNEL.lines().count() * KERNEL_TURNS) as u64
    });
    println!("| Program | Million instructions a second | Times llvm-mca |\n|---|--:|--:|");
    println!("| llvm-mca | {reference:.2} | |");
    let numbers = workloads.path("numbers").display().to_string();
    let tools = [("gzip", "-c"), ("sort", "--parallel=1")]
        .map(|(name, flag)| (name, vec![format!("/usr/bin/{name}"), flag.into(), numbers.clone()]));
    let commands = PRIMITIVES.map(|name| (name, workloads.command(name, 1 << 30))).into_iter().chain(tools);
    for (name, command) in commands.filter(|it| is_selected(it.0)) {
        let options = Options { max_instructions: Some(INSTRUCTIONS), ..options_for("golden-cove") };
        let rate = rate(libc::RUSAGE_SELF, || workloads.simulate(&command, options).0.counts.instructions);
        println!("| {name} | {rate:.2} | {:.1} |", rate / reference);
    }
    println!("\nPeak memory: {} MB.", usage(libc::RUSAGE_SELF).ru_maxrss / 1024);
}

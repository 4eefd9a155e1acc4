//! Compares the instructions a second of the detailed core with those of `llvm-mca`, in CPU time.

use anyhow::Result;
use tacit_simcore::Options;

use crate::measure::{timed, usage};
use crate::runner::Runner;
use crate::{table, workloads};

const PRIMITIVES: [&str; 5] =
    ["sodium eddsa", "openssl ecdsa", "mbedtls rsa", "wolfssl aes-gcm", "bearssl chacha20"];
const INSTRUCTIONS: u64 = 10_000_000;

/// A step of a multi-word multiplication, as `llvm-mca` cannot run a program.
const KERNEL: &str = "mov (%rsi,%rcx,8), %rax\nmul %r8\nadd %r9, %rax\nadc $0, %rdx\nadd (%rdi,%rcx,8), %rax\n\
    adc $0, %rdx\nmov %rax, (%rdi,%rcx,8)\nmov %rdx, %r9\ninc %rcx\ncmp %r10, %rcx\n";
const KERNEL_TURNS: usize = 100_000;

pub fn print(runner: &Runner) -> Result<()> {
    workloads::build(runner)?;
    runner.write("kernel.s", KERNEL)?;
    runner.run("seq 1 300000 | rev >numbers")?;
    let (time, _) =
        timed(|| runner.run(&format!("llvm-mca -mcpu=znver3 -iterations={KERNEL_TURNS} kernel.s")))?;
    let reference = (KERNEL.lines().count() * KERNEL_TURNS) as f64 / time.cpu / 1e6;
    table::heading(&["Program", "Million instructions a second", "Times llvm-mca"]);
    table::row(&["llvm-mca", &format!("{reference:.2}"), ""]);
    let numbers = runner.path("numbers").display().to_string();
    let tools = [("gzip", "-c"), ("sort", "--parallel=1")]
        .map(|(name, flag)| (name, vec![format!("/usr/bin/{name}"), flag.into(), numbers.clone()]));
    let commands =
        PRIMITIVES.map(|name| (name, workloads::command(runner, name, 1 << 30))).into_iter().chain(tools);
    for (name, command) in commands.filter(|(name, _)| runner.wants(name)) {
        let options = Options { max_instructions: Some(INSTRUCTIONS), ..runner.options_for("golden-cove")? };
        let (time, (statistics, _)) = timed(|| runner.simulate(&command, options))?;
        let rate = statistics.counts.instructions as f64 / time.cpu / 1e6;
        table::named_row(name, [format!("{rate:.2}"), format!("{:.1}", rate / reference)]);
    }
    println!("\nPeak memory: {} MB.", usage(libc::RUSAGE_SELF).ru_maxrss / 1024);
    Ok(())
}

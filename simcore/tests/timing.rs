//! The core's cycles: microbenchmarks give the configured figures, and no configuration changes
//! what a program does.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tacit_simcore::{Config, Exit, Options, Policy, Program, Statistics, Stepper, simulate};

/// Static, so that little runs before `main`.
static MICRO: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../samples/sim/micro.c");
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("micro");
    assert!(
        Command::new("cc")
            .args(["-O2", "-static", "-o"])
            .arg(&program)
            .arg(source)
            .status()
            .unwrap()
            .success()
    );
    program
});

const PRESETS: [&str; 4] = ["golden-cove", "haswell", "poisonivy", "zen3"];
const NO_PREFETCH: [&str; 2] = ["prefetch.stride_lines=0", "prefetch.stream_lines=0"];

fn run(path: &Path, arguments: &[&str], options: Options) -> (String, Statistics) {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut program = Program::new(path, ["program"].iter().chain(arguments));
    program.streams[1] = Some(output.reopen().unwrap());
    let outcome = simulate(&program, options).unwrap();
    assert_eq!(outcome.exit, Some(Exit::Status(0)));
    (fs::read_to_string(output.path()).unwrap(), outcome.statistics)
}

/// Cycles for one step of each benchmark.
fn measure<const N: usize>(config: &Config, names: [&str; N]) -> [f64; N] {
    let (output, _) = run(&MICRO, &names, Options::new(config.clone()));
    let results = output.lines().map(|line| line.split_once(' ').unwrap().1.parse().unwrap());
    results.collect::<Vec<_>>().try_into().unwrap()
}

fn core(name: &str, settings: &[&str]) -> Config {
    Config::load(name, settings).unwrap()
}

#[track_caller]
fn assert_near(measured: f64, expected: impl Into<f64>, tolerance: f64) {
    let expected = expected.into();
    assert!((measured / expected - 1.0).abs() <= tolerance, "measured {measured}, expected {expected}");
}

#[test]
fn chains_run_at_their_latency_and_independent_work_at_the_cores_width() {
    let names = ["add-chain", "multiply-chain", "adds", "multiplies", "loads", "nops", "forwarding"];
    for (config, expected) in [
        (core("golden-cove", &[]), [1.0, 3.0, 1.0 / 5.0, 1.0, 1.0 / 3.0, 1.0 / 8.0, 2.0]),
        (core("haswell", &[]), [1.0, 3.0, 1.0 / 4.0, 1.0, 1.0 / 2.0, 1.0 / 8.0, 4.0]),
        (core("poisonivy", &[]), [1.0, 3.0, 1.0 / 4.0, 1.0, 1.0 / 2.0, 1.0 / 4.0, 4.0]),
        (
            core("zen3", &["operations.multiply={latency=7,busy=2}", "back_end.forwarding_latency=9"]),
            [1.0, 7.0, 1.0 / 4.0, 2.0, 1.0 / 3.0, 1.0 / 6.0, 9.0],
        ),
    ] {
        measure(&config, names)
            .into_iter()
            .zip(expected)
            .for_each(|(it, expected)| assert_near(it, expected, 0.04));
    }
}

#[test]
fn a_load_that_a_store_only_partly_supplies_waits_longer() {
    for config in PRESETS.map(|name| core(name, &[])) {
        let [failed] = measure(&config, ["failed-forwarding"]);
        assert_near(failed, config.back_end.failed_forwarding_latency, 0.02);
    }
}

#[test]
fn each_level_of_memory_has_its_latency() {
    let small = ["l1d.kilobytes=4", "l2.kilobytes=32", "l3.kilobytes=256", "l2.latency=17", "l3.latency=45"];
    let one_row = ["dram.latency_ns=60", "dram.open_row_latency_ns=60", "tlb.page_kilobytes=2048"];
    let config = core("golden-cove", &[&small[..], &one_row, &NO_PREFETCH].concat());
    let measured = measure(&config, ["chase:2", "chase:16", "chase:128", "chase:512"]);
    measured
        .into_iter()
        .zip([2, 17, 45, 45 + 3 * 60])
        .for_each(|(it, expected)| assert_near(it, expected, 0.01));
}

#[test]
fn a_tlb_miss_adds_the_shared_tlbs_latency() {
    let config = |entries| core("zen3", &["l1d.kilobytes=512", "tlb.ways=2", entries]);
    let ([hit], [miss]) = (
        measure(&config("tlb.data_entries=256"), ["chase:256"]),
        measure(&config("tlb.data_entries=2"), ["chase:256"]),
    );
    assert_near(miss - hit, 7, 0.06);
}

#[test]
fn streaming_is_bound_by_bandwidth_and_needs_the_prefetchers_to_reach_it() {
    let settings = ["l3.kilobytes=0", "l2.kilobytes=64", "tlb.page_kilobytes=2048", "back_end.load_queue=4"];
    let slow_bus = core("golden-cove", &[&settings[..], &["dram.gigabytes_per_second=3.2"]].concat());
    assert_near(measure(&slow_bus, ["stream"])[0], 64.0 / 3.2 * 3.0, 0.03);
    let [with] = measure(&core("golden-cove", &settings), ["stream"]);
    let [without] = measure(&core("golden-cove", &[&settings[..], &NO_PREFETCH].concat()), ["stream"]);
    assert!(with < 0.6 * without, "{with} against {without}");
}

#[test]
fn a_misprediction_costs_the_penalty() {
    for config in [core("golden-cove", &[]), core("zen3", &["front_end.misprediction_penalty=40"])] {
        let [never, half] = measure(&config, ["branches:0", "branches:1"]);
        assert_near(2.0 * (half - never), config.front_end.misprediction_penalty, 0.1);
    }
}

#[test]
fn patterns_long_loops_and_indirect_targets_are_learned() {
    let mispredictions = |name, settings| {
        let options =
            Options { region: Some("cycles".into()), ..Options::new(core("golden-cove", settings)) };
        run(&MICRO, &[name], options).1.counts.mispredictions
    };
    // The runs hold 80 inner loops, and 19,200 indirect jumps.
    assert!(mispredictions("loops:1000", &["predictor.loop_entries=0"]) >= 80);
    assert!(mispredictions("loops:1000", &[]) < 30);
    assert!(mispredictions("loops:9", &["predictor.loop_entries=0"]) < 30);
    assert!(mispredictions("switch", &[]) < 60);
}

#[test]
fn two_misses_overlap_only_within_the_window() {
    for size in [192, 512] {
        let window = format!("back_end.reorder_buffer={size}");
        let far_memory = [
            "l3.kilobytes=0",
            "l2.kilobytes=32",
            "l1d.kilobytes=8",
            "dram.latency_ns=100",
            "dram.open_row_latency_ns=100",
            &window,
        ];
        let config = core("golden-cove", &[&far_memory[..], &NO_PREFETCH].concat());
        // The loop's own end takes one slot.
        let [inside, outside] =
            measure(&config, [&format!("window:{}", size - 2), &format!("window:{size}")]);
        assert!(outside > 1.4 * inside, "{size}: {inside} and {outside}");
    }
}

#[test]
fn no_core_changes_what_a_program_does() {
    const TIMED: u64 = 20_000;
    const EXTREMES: &[&str] = &[
        "front_end={fetch_width=1,misprediction_penalty=2}",
        "front_end={fetch_width=64,decode_width=64,misprediction_penalty=60,fusion=false}",
        "front_end.decoded_blocks=1",
        "predictor={loop_entries=0,return_stack=1,tagged_entries=16,target_entries=16,dependence_entries=1}",
        "predictor={tagged_entries=32768,longest_history=4096}",
        "back_end={reorder_buffer=4,commit_width=1}",
        "back_end={reorder_buffer=4096,issue_queue=4096,rename_width=64,integer_registers=8192}",
        "back_end={issue_queue=4,vector_issue_queue=1,issue_width=1}",
        "back_end={load_queue=1,store_queue=1}",
        "back_end={integer_registers=32,vector_registers=32,move_elimination=false}",
        "back_end={store_bypass=false,forwarding_latency=1,failed_forwarding_latency=1}",
        "l1d={kilobytes=1,ways=1,mshrs=1}",
        "l1i={kilobytes=1,ways=1,mshrs=1}",
        "l2={kilobytes=1,ways=1,mshrs=1}",
        "l3={kilobytes=1,ways=16,mshrs=1}",
        "tlb={ways=2,instruction_entries=2,data_entries=2,shared_entries=2,walkers=1}",
        "prefetch={instruction_lines=63,stride_lines=63,stream_lines=63}",
    ];
    let arguments = ["-c", "i=0; while [ $i -lt 3 ]; do i=$((i + 1)); printf '%s %.2f,' $i $i.5; done"];
    let mut program = Program::new("/bin/sh", ["program"].iter().chain(&arguments));
    program.streams[1] = Some(File::create("/dev/null").unwrap());
    let (mut stepper, mut instructions) = (Stepper::new(&program, 0).unwrap(), 0u64);
    while let Some(retired) = stepper.step().unwrap() {
        instructions += u64::from(retired.next != retired.instruction.ip());
    }
    let mut random = StdRng::seed_from_u64(3);
    for extreme in EXTREMES {
        let settings: Vec<_> = EXTREMES.choose_multiple(&mut random, 2).chain([extreme]).copied().collect();
        let config = core(PRESETS.choose(&mut random).unwrap(), &settings);
        let policies = if random.random() { vec![Policy::Stl] } else { Vec::new() };
        let (output, statistics) = run(
            Path::new("/bin/sh"),
            &arguments,
            Options { policies, fast_forward: instructions - TIMED, ..Options::new(config) },
        );
        assert_eq!(output, "1 1.50,2 2.50,3 3.50,", "{settings:?}");
        // Only the kind of file behind standard output differs from the reference.
        assert!(statistics.counts.instructions.abs_diff(TIMED) < 200, "{settings:?}");
    }
}

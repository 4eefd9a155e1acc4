//! Generated programs in which threads or processes race on words that hold no secret must give the
//! original's results. The headers in `lock_free` have the code that the generator combines.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::run::{Run, first_difference};
use crate::settings::{self, Mode};
use crate::support::{Scratch, text};
use crate::{cores, data};

const SCENARIOS_PER_PATTERN: usize = 3;
const LIMIT: Duration = Duration::from_secs(60);

/// Each pattern and its steps. Those whose sides take turns get few, as on a busy machine each turn can
/// cost a time slice.
const PATTERNS: &[(&str, u32)] = &[
    ("FLAG", 200_000),
    ("PROGRESS", 200_000),
    ("HANDSHAKE", 300),
    ("ADD_AND_SUBTRACT", 100_000),
    ("SET_AND_CLEAR", 50_000),
    ("TOGGLE", 100_000),
    ("EXCHANGE", 100_000),
    ("COMPARE_AND_SWAP", 100_000),
    ("WIDE_SWAP", 50_000),
    ("DOUBLE", 100_000),
    ("QUEUE", 20_000),
    ("EXCHANGE_LOCK", 50_000),
    ("TICKET_LOCK", 500),
    ("FUTEX_HANDSHAKE", 300),
    ("FUTEX_LOCK", 20_000),
];

struct Scenario {
    /// The macros that `scenario.h` expects.
    choices: Vec<(&'static str, &'static str)>,
    steps: u32,
    trained: bool,
}

impl Scenario {
    fn random((pattern, steps): (&'static str, u32), trained: bool, rng: &mut StdRng) -> Self {
        let mut one_of = |values: &[&'static str]| *values.choose(rng).unwrap();
        let word = one_of(&["uint8_t", "uint16_t", "uint32_t", "uint64_t"]);
        let peer = one_of(&["THREAD", "THREAD", "THREAD", "PROCESS"]);
        let place = one_of(match peer {
            "THREAD" => {
                &["STACK", "STACK", "HEAP", "HEAP", "STATIC", "STATIC", "PRIVATE_MAPPING", "SHARED_MAPPING"]
            }
            _ => &["SHARED_MAPPING", "SHARED_MAPPING", "SHARED_FILE"],
        });
        let setups =
            ["MEMSET", "LIBRARY_MEMSET", "MEMCPY", "LIBRARY_MEMCPY", "ASSIGN_STRUCT", "ASSIGN_FIELDS"];
        let choices = vec![
            ("PATTERN", pattern),
            ("WORD", if pattern.starts_with("FUTEX") { "uint32_t" } else { word }),
            ("LOAD_ORDER", one_of(&["__ATOMIC_ACQUIRE", "__ATOMIC_SEQ_CST"])),
            ("STORE_ORDER", one_of(&["__ATOMIC_RELEASE", "__ATOMIC_RELEASE", "__ATOMIC_SEQ_CST"])),
            ("PLACE", place),
            ("PEER", peer),
            ("SETUP", one_of(&setups)),
            ("MOMENT", one_of(&["BEFORE_ANY_THREAD", "AFTER_A_THREAD", "WHILE_PEER_WAITS"])),
            ("HELD_KEY", one_of(&["true", "false"])),
            ("SECRET_NEIGHBOURS", one_of(&["true", "false"])),
        ];
        // Stores to a shared file are slow once hardened.
        Self { choices, steps: if place == "SHARED_FILE" { steps.min(2000) } else { steps }, trained }
    }

    fn description(&self) -> String {
        let choices: String = self.choices.iter().map(|(name, value)| format!("{name}={value} ")).collect();
        format!("{choices}{} training", if self.trained { "in" } else { "not in" })
    }
}

fn source_of(scenarios: &[Scenario]) -> String {
    let (mut source, mut table) = (String::from("#include \"harness.h\"\n"), String::new());
    for (number, Scenario { choices, steps, trained }) in scenarios.iter().enumerate() {
        source += &format!("\n#define NUMBER {number}\n");
        source.extend(choices.iter().map(|(name, value)| format!("#define {name} {value}\n")));
        source += "#include \"scenario.h\"\n";
        table += &format!("    {{run_{number}, {steps}, {trained}}},\n");
    }
    let count = scenarios.len();
    format!(
        "{source}\nstatic const struct scenario scenarios[] = {{\n{table}}};\n\n\
         int main(int argc, char **argv) {{ return run_scenarios(argc, argv, scenarios, {count}); }}\n"
    )
}

fn check(seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    // With an even seed, training sees no second thread or process at all.
    let share_trained = if seed.is_multiple_of(2) { 0.0 } else { 0.5 };
    let scenarios: Vec<_> = PATTERNS
        .repeat(SCENARIOS_PER_PATTERN)
        .into_iter()
        .map(|pattern| Scenario::random(pattern, rng.random_bool(share_trained), &mut rng))
        .collect();
    let flags = ["-O1", "-O2", "-O2 -no-pie -fno-pie", "-O3 -mavx2", "-Os"].choose(&mut rng).unwrap();

    let (scratch, modes) = (Scratch::new(), Mode::chosen());
    scratch.write("races.c", source_of(&scenarios));
    let prepare = |script: &str| {
        let _cores = cores::share();
        let output = scratch.run(script);
        assert!(output.status.success(), "TACIT_TEST_SEED={seed}: {script}: {}", text(&output.stderr));
    };
    let headers = data("lock_free");
    let headers = shlex::try_quote(headers.to_str().unwrap()).unwrap();
    prepare(&format!(
        "gcc {flags} -mcx16 -pthread -Wall -Wextra -Werror -I\"$SAMPLES/behaviour\" -I{headers} -o races races.c"
    ));
    for mode in &modes {
        let options = mode.options("--secret-file a.key");
        prepare(&format!("\"$TACIT\" harden {options} -o {mode} -- ./races a.key"));
    }

    let _cores = cores::take_all();
    let mut failures = Vec::new();
    for (number, scenario) in scenarios.iter().enumerate() {
        let place =
            format!("TACIT_TEST_SEED={seed}, {flags}, scenario {number} ({})", scenario.description());
        let run_in = |folder: &str| Run::of(&scratch, &format!("exec {folder}/races b.key {number}"), LIMIT);
        let original = run_in(".");
        let expected = text(&original.stdout);
        assert!(
            original.status.success() && expected.contains("\n0 impossible values\n"),
            "{place}: the original fails: {expected}{}",
            original.ending()
        );
        for mode in &modes {
            let run = run_in(&mode.to_string());
            let difference = first_difference(&expected, &text(&run.stdout));
            if difference.is_some() || !run.status.success() {
                failures.push(format!(
                    "{place}, {mode}: {}; {}",
                    difference.unwrap_or_default(),
                    run.ending()
                ));
            }
            // Further hangs would each cost the whole limit.
            assert!(!run.timed_out, "{}", failures.join("\n"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn racing_programs_give_the_same_results() {
    settings::seeds(2).for_each(check);
}

#[test]
#[ignore = "takes many minutes"]
fn suite_of_further_seeds_does_too() {
    settings::seeds(12).for_each(check);
}

//! `tacit sim --memory`: what each policy costs, what it lets onto the bus, and that faults halt the machine.

mod support;

use serde_json::Value;
use support::{Scratch, text};

const POLICIES: [&str; 4] = ["wait", "authen-then-write", "unsafe", "poison"];
/// As for a program killed by SIGBUS.
const HALTED: i32 = 135;
const ALTERED_POINTER: &str = "--fault flip:list:0x80@attack_now";
/// Leaves time for leaks that take more steps than the paper's attacks.
const SLOW_HASH: &str = "--set secure_memory.hash_latency=1000";
const SMALL_CACHES: &str = "--core poisonivy --set l2.kilobytes=32 --set l3.kilobytes=64";

fn with_sample(name: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.succeed(&format!("cc -O2 -static -o {name} \"$SAMPLES/secure-memory/{name}.c\""));
    scratch
}

/// Runs a simulation that must halt, and returns what the program printed and what tacit said.
fn halt(scratch: &Scratch, arguments: &str) -> (String, String) {
    let output = scratch.run(&format!("$TACIT sim -q {arguments}"));
    let said = text(&output.stderr);
    assert_eq!(output.status.code(), Some(HALTED), "{arguments}: {said}");
    assert!(said.starts_with("tacit: ") && said.contains("machine check"), "{arguments}: {said}");
    (text(&output.stdout), said)
}

fn traces_differ(scratch: &Scratch, options: &str) -> bool {
    let status = scratch.run(&format!("$TACIT diff {options} a.obs b.obs")).status.code();
    assert!(matches!(status, Some(0 | 1)));
    status == Some(1)
}

/// Whether the bus shows which of two keys the victim had, when a fault is injected.
fn leaks(scratch: &Scratch, options: &str, routine: &str) -> bool {
    for key in ["a", "b"] {
        halt(scratch, &format!("{options} --observe {key}.obs -- ./victim {routine} {key}.key"));
    }
    traces_differ(scratch, "--bus")
}

fn statistics(scratch: &Scratch, options: &str, command: &str) -> Value {
    scratch.succeed(&format!("$TACIT sim -q --stats run.json {options} -- {command}"));
    scratch.json("run.json")
}

fn kernel(scratch: &Scratch, options: &str, name: &str) -> Value {
    let options = format!("{SMALL_CACHES} --region kernel --warm-up 10k --max-instructions 20k {options}");
    statistics(scratch, &options, &format!("./kernels {name} 14"))
}

fn cycles(run: &Value) -> u64 {
    run["cycles"].as_u64().unwrap()
}

fn engine(run: &Value, figure: &str) -> u64 {
    run["defenses"]["secure-memory"][figure].as_u64().unwrap()
}

#[test]
fn the_papers_attacks_leak_on_the_bus_unless_the_policy_is_poison_or_wait() {
    let scratch = with_sample("victim");
    for (routine, fault) in [
        ("pointer", ALTERED_POINTER),
        ("constant", "--fault flip:limit:0x180@attack_now"),
        ("instruction", "--fault flip:mask_instruction+1:0xff@attack_now"),
    ] {
        for key in ["a", "b"] {
            let options = format!("--core poisonivy --memory unsafe --observe {key}.obs");
            scratch.succeed(&format!("$TACIT sim -q {options} -- ./victim {routine} {key}.key"));
        }
        assert!(!traces_differ(&scratch, ""), "{routine} leaks without a fault");
        let found =
            POLICIES.map(|it| leaks(&scratch, &format!("--core poisonivy --memory {it} {fault}"), routine));
        assert_eq!(found, [false, true, true, false], "{routine}");
        halt(
            &scratch,
            &format!("--core poisonivy --memory poison {fault} --stats run.json -- ./victim {routine} a.key"),
        );
        assert_eq!(scratch.json("run.json")["defenses"]["faults"]["detected"], 1);
    }
}

#[test]
fn poison_follows_stores_cache_lines_prefetchers_and_the_clock() {
    let scratch = with_sample("victim");
    for routine in ["forwarded", "cached", "stored", "written-back", "prefetched", "timed"] {
        let options = |policy| format!("--core poisonivy --memory {policy} {SLOW_HASH} {ALTERED_POINTER}");
        assert_eq!(
            ["unsafe", "poison"].map(|it| leaks(&scratch, &options(it), routine)),
            [true, false],
            "{routine}"
        );
    }
    let options = format!("--core poisonivy --memory authen-then-write {SLOW_HASH} {ALTERED_POINTER}");
    assert!(!leaks(&scratch, &options, "written-back"));
}

#[test]
fn a_load_waits_for_the_verification_of_its_page_table_entry_under_poison() {
    let scratch = with_sample("walk");
    for (policy, expected) in [("unsafe", [false, false]), ("poison", [true, false]), ("wait", [true, true])]
    {
        let times = scratch.succeed(&format!("$TACIT sim -q --memory {policy} {SLOW_HASH} -- ./walk"));
        let waited: Vec<_> = times.split_whitespace().map(|it| it.parse::<u64>().unwrap() > 1000).collect();
        assert_eq!(waited, expected, "{policy}: {times}");
    }
}

#[test]
fn only_strict_poison_hides_whether_a_poisoned_load_hits() {
    let scratch = with_sample("victim");
    let options = format!("--core poisonivy --memory poison {SLOW_HASH} {ALTERED_POINTER}");
    assert!(leaks(&scratch, &options, "hit-or-miss"));
    assert!(!leaks(&scratch, &format!("{options} --set secure_memory.strict=true"), "hit-or-miss"));
}

#[test]
fn a_squash_takes_back_the_poison_of_a_wrong_paths_branch_unless_it_is_strict() {
    let scratch = with_sample("victim");
    let options =
        |policy| format!("--core poisonivy --memory {policy} {SLOW_HASH} {ALTERED_POINTER} --stats run.json");
    assert!(leaks(&scratch, &options("unsafe"), "squashed"));
    for (policy, clears) in [("poison", true), ("poison --set secure_memory.strict=true", false)] {
        assert!(!leaks(&scratch, &options(policy), "squashed"), "{policy}");
        assert_eq!(scratch.json("run.json")["defenses"]["poison"]["clearing_squashes"] != 0, clears);
    }
}

#[test]
fn poison_holds_on_every_core_and_beside_other_policies() {
    let scratch = with_sample("victim");
    for core in ["golden-cove --policy stl", "haswell --policy no-speculation", "zen3 --policy spt"] {
        let options = |policy| format!("--core {core} --memory {policy} {SLOW_HASH} {ALTERED_POINTER}");
        assert_eq!(
            ["unsafe", "poison"].map(|it| leaks(&scratch, &options(it), "pointer")),
            [true, false],
            "{core}"
        );
    }
}

#[test]
fn each_kind_of_fault_halts_each_policy_and_only_unsafe_prints_first() {
    let scratch = with_sample("ledger");
    for (fault, check, forged) in [
        ("flip:balance:4@audit", "MAC", Some("7")),
        ("swap:balance:savings@audit", "MAC", None),
        ("replay:balance:deposit#2@audit", "integrity tree", Some("1")),
    ] {
        for policy in POLICIES {
            let (printed, said) =
                halt(&scratch, &format!("--memory {policy} {SLOW_HASH} --fault {fault} -- ./ledger load"));
            assert!(said.contains(check), "{fault}: {said}");
            assert_eq!(printed.is_empty(), policy != "unsafe", "{fault} under {policy}");
            assert!(printed.is_empty() || forged.is_none_or(|it| it == printed), "{fault}: {printed}");
        }
    }
}

#[test]
fn a_fault_is_detected_however_it_is_read_and_only_then() {
    let scratch = with_sample("ledger");
    // This makes the balance zero.
    let fault = "--fault flip:balance:0x33@audit";
    for policy in ["unsafe", "poison"] {
        for way in ["store", "divide", "print", "open", "neighbour"] {
            let (printed, _) = halt(&scratch, &format!("--memory {policy} {fault} -- ./ledger {way}"));
            assert!(printed.is_empty() || printed == "-", "{way} printed {printed:?}");
        }
    }
    let unread = statistics(&scratch, "--memory poison --fault flip:savings:1@audit", "./ledger ignore");
    assert_eq!(unread["defenses"]["faults"], serde_json::json!({"injected": 1, "detected": 0}));
    let honest = statistics(&scratch, "--memory poison --fault flip:savings:1@audit", "./ledger neighbour");
    assert_eq!(engine(&honest, "page_reencryptions"), 2);
}

#[test]
fn speculation_hides_the_hash_and_metadata_costs_bandwidth() {
    let scratch = with_sample("kernels");
    let plain = kernel(&scratch, "", "join");
    let runs = POLICIES.map(|it| kernel(&scratch, &format!("--memory {it}"), "join"));
    let [wait, _, unchecked, poison] = runs.each_ref().map(cycles);
    assert!(cycles(&plain) < unchecked && unchecked < poison && poison < wait, "{unchecked} {poison} {wait}");
    for run in &runs {
        let planned: u64 =
            ["line_reads", "counter_reads", "mac_reads", "tree_reads"].map(|it| engine(run, it)).iter().sum();
        assert!(
            engine(run, "mac_reads") > 0 && planned.abs_diff(run["dram"]["reads"].as_u64().unwrap()) < 40
        );
        assert_eq!((engine(run, "shortest_verification"), engine(run, "tree_levels")), (80, 7));
    }
    assert_eq!(runs.each_ref().map(|it| engine(it, "poisoned_reads_held") > 0), [false, false, false, true]);
    assert_eq!(runs.each_ref().map(|it| engine(it, "unverified_supplies") > 0), [false, true, true, true]);
}

#[test]
fn the_metadata_cache_shortens_walks_and_a_pointer_chase_pays_each_hash_under_wait() {
    let scratch = with_sample("kernels");
    let chase = |setting| kernel(&scratch, &format!("--memory wait --set secure_memory.{setting}"), "chase");
    let [none, counters, all] =
        ["cache_kilobytes=0", "cache_counters_only=true", "cache_kilobytes=32"].map(chase);
    assert_eq!(engine(&none, "counter_reads"), engine(&none, "line_reads"));
    assert_eq!(engine(&none, "tree_reads"), 6 * engine(&none, "line_reads"));
    assert_eq!(engine(&counters, "mac_reads"), engine(&counters, "line_reads"));
    assert!(engine(&counters, "counter_reads") < engine(&counters, "line_reads") / 4);
    assert!(engine(&all, "mac_reads") < engine(&all, "line_reads") && cycles(&all) < cycles(&none));
    let added = (cycles(&chase("hash_latency=280")) - cycles(&all)) / engine(&all, "line_reads");
    assert!((180..=210).contains(&added), "{added} cycles a miss");
}

#[test]
fn a_program_gives_its_result_when_every_queue_and_cache_is_tiny() {
    let scratch = with_sample("kernels");
    let expected = scratch.succeed("./kernels search 10");
    let settings = [
        "l1d.kilobytes=1",
        "l2.kilobytes=1",
        "l3.kilobytes=0",
        "secure_memory.cache_kilobytes=1",
        "secure_memory.verification_queue=2",
    ];
    let settings = settings.map(|it| format!("--set {it}")).join(" ");
    for policy in POLICIES {
        // This fault in the ELF header is never read, and sends all traffic through the real cryptography.
        let options = format!("--core haswell {settings} --memory {policy} --fault flip:0x400008:1@kernel");
        assert_eq!(
            scratch.succeed(&format!("$TACIT sim --stats run.json {options} -- ./kernels search 10")),
            expected
        );
        let run = scratch.json("run.json");
        assert!(engine(&run, "metadata_writes") > 0);
        assert_eq!(engine(&run, "poisoned_writes_held") > 0, policy == "poison");
    }
}

#[test]
fn a_fault_that_cannot_be_injected_is_an_error() {
    let scratch = with_sample("ledger");
    for (options, cause) in [
        ("--fault flip:balance:1", "flip:PLACE:BITS@FUNCTION"),
        ("--fault flip:balance:0@audit", "at least 1"),
        ("--fault flip:balance+x:1@audit", "not a number"),
        ("--fault flip::1@audit", "a place is"),
        ("--fault flip:ballance:1@audit", "`ballance`"),
        ("--fault flip:balance:1@oddit", "`oddit`"),
        ("--fault flip:balance:1@deposit#4", "never came"),
        ("--fault flip:0xffffffffffffffff:0xffff@audit", "mapped memory"),
        ("--fault swap:balance:balance+8@audit", "two blocks"),
        ("--fault replay:balance:audit@deposit", "earlier moment"),
        ("--fault flip:balance:1@audit --region audit", "--fast-forward"),
        ("--set secure_memory.cache_ways=7", "secure_memory.cache_ways"),
        ("--set secure_memory.hash_latency=0", "secure_memory.hash_latency"),
    ] {
        scratch
            .refuse(&format!("$TACIT sim --memory poison --observe a.obs {options} -- ./ledger load"), cause);
    }
    scratch.refuse("$TACIT sim --fault flip:balance:1@audit -- ./ledger load", "--memory");
    scratch.refuse("$TACIT diff --bus a.key b.key", "--observe");
}

#[test]
fn ciphertexts_repeat_by_the_secret_only_without_the_engine() {
    let scratch = Scratch::new();
    scratch.write(
        "bits.c",
        "#include \"dual-path/key.h\"
        static unsigned char key[32];
        static volatile long bit;
        NOINLINE void work(void) { for (int i = 0; i < 320; i++) bit = key[i % 32] & 1; }
        int main(int argc, char **argv) { read_key(argv[1], key, sizeof key); work(); }",
    );
    scratch.succeed("cc -O2 -static -I\"$SAMPLES\" bits.c -o bits");
    // Both keys repeat the block equally often, and differ only in when.
    for (key, set) in [("a.key", 5), ("b.key", 9)] {
        scratch.write(key, Vec::from_iter((0..32).map(|index| u8::from(index == set))));
    }
    let repeats = |options: &str| {
        ["a", "b"].map(|key| {
            let options = format!("--region work --observe {key}.obs {options}");
            let run = statistics(&scratch, &options, &format!("./bits {key}.key"));
            run["defenses"]["ciphertexts"]["repeats"].as_u64()
        })
    };
    assert_eq!(repeats("--watch-ciphertexts"), [Some(319); 2]);
    assert!(traces_differ(&scratch, "--ciphertexts") && !traces_differ(&scratch, ""));
    // The block's counter overflows twice.
    assert_eq!(repeats("--watch-ciphertexts --memory poison"), [Some(0); 2]);
    assert!(!traces_differ(&scratch, "--ciphertexts"));

    assert_eq!(repeats("--memory poison"), [None; 2]);
    let unwatched = scratch.run("$TACIT diff --ciphertexts a.obs b.obs");
    assert!(unwatched.status.code() == Some(2) && text(&unwatched.stderr).contains("--watch-ciphertexts"));
}

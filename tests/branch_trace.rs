//! `--defense branch-trace` from the command line: what is embedded, and what the core makes of it.

mod support;

use serde_json::Value;
use support::{KEY_A, Scratch, assert_holds_no_secret, text};

const HARDEN: &str = "$TACIT harden --defense branch-trace --summary summary.json -o out";

fn with_sample(name: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.succeed(&format!(
        "cc -O2 -Wall -Wextra -Werror -o {name} $SAMPLES/branch-trace/{name}.c -Wl,--as-needed -lbearssl"
    ));
    scratch
}

fn listing(scratch: &Scratch, program: &str) -> Value {
    scratch.succeed(&format!("$TACIT inspect --traces --format json {program} > listing.json"));
    scratch.json("listing.json")["branch-trace"].take()
}

/// Each hint in a function: its kind, or for a stall its reason.
fn hints_in(listing: &Value, function: &str) -> Vec<String> {
    let branches = listing["branches"].as_array().unwrap().iter().filter(|it| it["function"] == function);
    branches.map(|it| it["reason"].as_str().or(it["hint"].as_str()).unwrap().into()).collect()
}

/// Simulates `out/COMMAND`, checks its output against the original's, and returns the statistics.
fn simulate(scratch: &Scratch, options: &str, command: &str) -> Value {
    scratch.succeed(&format!(
        "./{command} > native && $TACIT sim {options} --stats stats.json -- out/{command} > simulated"
    ));
    assert_eq!(scratch.read("simulated"), scratch.read("native"), "{command}");
    scratch.json("stats.json")
}

fn count(statistics: &Value, name: &str) -> u64 {
    statistics["defenses"]["branch-trace"][name].as_u64().unwrap()
}

#[test]
fn crypto_code_is_replayed_for_another_key_and_never_predicted() {
    let scratch = Scratch::new();
    scratch.build_workload("bearssl");
    scratch.succeed(&format!("{HARDEN} --strict --secret-file a.key -- ./bearssl chacha20 a.key 3"));
    scratch.succeed("strip out/bearssl && ./bearssl chacha20 b.key 3 > native && out/bearssl chacha20 b.key 3 | cmp - native");
    assert_holds_no_secret("the program", &scratch.read("out/bearssl"), KEY_A);
    assert!(
        hints_in(&listing(&scratch, "out/bearssl"), "br_chacha20_ct_run").contains(&"short-trace".into())
    );

    let (region, command) = ("--region br_chacha20_ct_run", "bearssl chacha20 b.key 3");
    let baseline = simulate(&scratch, &format!("{region} --ignore-hints"), command);
    let replayed = simulate(&scratch, region, command);
    assert!(baseline["mispredictions"].as_u64() > Some(5), "{baseline}");
    for unused in ["mispredictions", "predictor_lookups", "predictor_updates"] {
        assert_eq!(replayed[unused], 0, "{unused}");
    }
    assert!(count(&replayed, "replayed") > 1000 && count(&replayed, "stalled") == 0, "{replayed}");
    assert_eq!(count(&simulate(&scratch, "", command), "departures"), 0);

    let cramped = simulate(
        &scratch,
        "--set branch_trace.entries=1 --set branch_trace.context_switch_cycles=500",
        command,
    );
    assert!(count(&cramped, "unit_evictions") > 20 && count(&cramped, "unit_flushes") > 20, "{cramped}");
    assert_eq!(count(&cramped, "departures"), 0);
}

#[test]
fn a_run_that_departs_stays_correct_and_more_inputs_prevent_it() {
    let scratch = with_sample("modes");
    let harden = format!("{HARDEN} --secret-file a.key --crypto encrypt_message");
    scratch.succeed(&format!("{harden} -- ./modes a.key 16 160"));
    let departing = simulate(&scratch, "", "modes b.key 32 999");
    assert!((1..20).contains(&count(&departing, "departures")), "{departing}");
    assert!(departing.to_string().contains("departed at libbearssl.so"), "{departing}");

    let inputs = "--input 'a.key 16 77' --mode 'aes-256=a.key 32 160' --mode 'aes-256=a.key 32 77'";
    scratch.succeed(&format!(
        "{harden} {inputs} -- ./modes a.key 16 160 && $TACIT rebuild out && $TACIT verify out"
    ));
    let listing = listing(&scratch, "out/modes");
    assert!(hints_in(&listing, "br_aes_ct_ctr_run").contains(&"input".into()), "{listing}");
    assert_eq!(hints_in(&listing, "br_aes_ct_bitslice_encrypt")[0], "by-mode");
    assert!(hints_in(&listing, "main").is_empty());
    for key_bytes in [16, 32] {
        let run = simulate(&scratch, "--region encrypt_message", &format!("modes b.key {key_bytes} 999"));
        assert_eq!(count(&run, "departures"), 0, "{run}");
        assert!(count(&run, "replayed") > 5 * count(&run, "stalled"), "{run}");
    }
}

#[test]
fn no_trace_depends_on_the_secret_wherever_it_comes_from() {
    let scratch = with_sample("leaky");
    let sources = [
        "--secret-file a.key -- ./leaky file a.key",
        "--secret-stdin -- ./leaky stdin -",
        "--secret-fd 3 -- ./leaky file /dev/fd/3 3< a.key",
        "--secret-arg 2 -- ./leaky argument $KEY",
        "--secret-env KEY -- ./leaky variable KEY",
        "-- ./leaky classify a.key",
    ];
    for (runs, source) in (1..).zip(sources) {
        scratch
            .succeed(&format!("export KEY=correct-horse-battery-staple-123; cat a.key | {HARDEN} {source}"));
        let listing = listing(&scratch, "out/leaky");
        assert_eq!(hints_in(&listing, "multiply"), ["secret"], "{source}");
        assert!(hints_in(&listing, "exponentiate").contains(&"secret".into()), "{source}");
        assert!(hints_in(&listing, "sum").contains(&"short-trace".into()), "{source}");
        assert!(text(&scratch.read("summary.json")).contains("Branches that depend on a secret"));
        assert_eq!(scratch.read("leaky.log").len(), 8 * runs, "only training may write files");
    }
    let from = |key: &str| {
        scratch.succeed(&format!("cp {key} key && {HARDEN} --secret-file key -- ./leaky file key"));
        scratch.read("out/leaky")
    };
    assert!(from("a.key") == from("b.key"), "the hardened program depends on the key");
}

#[test]
fn a_branch_on_a_value_from_a_writable_table_gets_no_trace() {
    let scratch = with_sample("recoded");
    let from = |key: &str| {
        scratch.succeed(&format!("cp {key} key && {HARDEN} --secret-file key -- ./recoded key"));
        scratch.read("out/recoded")
    };
    assert!(from("a.key") == from("b.key"), "the hardened program depends on the key");
    assert!(hints_in(&listing(&scratch, "out/recoded"), "walk").contains(&"secret".into()));
}

#[test]
fn without_a_second_secret_nothing_is_traced_and_that_is_said() {
    let scratch = with_sample("leaky");
    for (name, fill) in [("one", 3u8), ("two", 200)] {
        scratch.write(name, [&[fill; 31][..], &[fill.wrapping_mul(31)]].concat());
    }
    let harden = format!("{HARDEN} --secret-file one:0..31");
    let said = text(&scratch.run(&format!("{harden} -- ./leaky checked one")).stderr);
    assert!(said.contains("none succeeded") && said.contains("--other-secret"), "{said}");
    let hints = hints_in(&listing(&scratch, "out/leaky"), "exponentiate");
    assert!(
        hints.contains(&"unconfirmed".into()) && hints.iter().all(|it| it == "unconfirmed" || it == "secret")
    );

    scratch.succeed(&format!("{harden} --other-secret two -- ./leaky checked one"));
    assert!(hints_in(&listing(&scratch, "out/leaky"), "exponentiate").contains(&"short-trace".into()));

    scratch.succeed(&format!("$TACIT analyze --cpu-level avx2 --secret-file a.key -o profile -- ./leaky file a.key; {HARDEN} --profile profile -- ./leaky file a.key"));
    let listing = listing(&scratch, "out/leaky");
    assert!(
        listing["traces"] == Value::Array(Vec::new()) && listing["summary"]["single_target"] == 0,
        "{listing}"
    );
}

#[test]
fn a_der_keys_length_is_public_without_its_bits() {
    let scratch = Scratch::new();
    scratch.write("a.der", [&[0x30, 34, 4, 32][..], KEY_A].concat());
    scratch.write(
        "parser.c",
        "#include <unistd.h>
        volatile unsigned char der[64], total;
        void by_length(void) { for (int i = 0; i < der[3]; i++) total += der[4 + i]; }
        void by_bit(void) { if (der[9] & 16) total++; }
        int main(void) { read(0, (void *)der, 64); by_length(); by_bit(); }",
    );
    for (options, by_length) in
        [("--key-sizes public", "short-trace"), ("", "short-trace"), ("--key-sizes secret", "secret")]
    {
        scratch.succeed(&format!(
            "cc -w -o parser parser.c && {HARDEN} {options} --secret-stdin -- ./parser < a.der"
        ));
        let listing = listing(&scratch, "out/parser");
        assert_eq!(
            [hints_in(&listing, "by_length").remove(0), hints_in(&listing, "by_bit").remove(0)],
            [by_length, "secret"]
        );
    }
}

#[test]
fn a_changed_library_stalls_and_fails_verification() {
    let scratch = Scratch::new();
    let build = |rounds| {
        format!(
            "echo 'int mix(volatile char *k) {{ int s = 0; for (int i = 0; i < {rounds}; i++) s += k[i]; return s; }}' | cc -O1 -shared -xc -o libmix.so -"
        )
    };
    scratch.write("user.c", "int mix(char *); long read(int, void *, long); int main(void) { char k[32]; read(0, k, 32); mix(k); }");
    scratch.succeed(&format!(
        "{} && cc -w -o user user.c $PWD/libmix.so && {HARDEN} --secret-stdin -- ./user < a.key",
        build(20)
    ));
    let run = || {
        scratch.succeed("$TACIT sim --region mix --stats stats.json -- out/user < b.key");
        ["stale_modules", "replayed", "departures"].map(|name| count(&scratch.json("stats.json"), name))
    };
    assert_eq!(run(), [0, 20, 0]);
    scratch.succeed(&build(30));
    assert_eq!((run(), &scratch.json("stats.json")["predictor_lookups"]), ([1, 0, 0], &0.into()));
    assert_eq!(scratch.run("$TACIT verify out").status.code(), Some(1));
}

#[test]
fn traces_describe_masked_code() {
    let scratch = with_sample("modes");
    scratch.succeed(
        "$TACIT harden --defense mask,branch-trace --secret-file a.key -o out -- ./modes a.key 16 160",
    );
    let said = scratch.succeed("$TACIT inspect out/modes");
    assert!(said.starts_with("out/modes carries mask, branch-trace.") && said.contains("enhanced"), "{said}");
    let run = simulate(&scratch, "--region br_aes_ct_ctr_run", "modes b.key 16 160");
    assert!(count(&run, "replayed") > 100 && count(&run, "departures") == 0, "{run}");
}

#[test]
fn traces_describe_both_paths_of_a_secret_branch() {
    let scratch = Scratch::new();
    scratch.succeed("cc -O2 -o modexp $SAMPLES/dual-path/modexp.c && truncate -s 16 a.key b.key");
    scratch.succeed(
        "$TACIT harden --defense dual-path,branch-trace --secret-file a.key -o out -- ./modexp a.key",
    );
    let run = simulate(&scratch, "--region power", "modexp b.key");
    assert!(run["defenses"]["dual-path"]["secure_jumps"].as_u64() > Some(100), "{run}");
    assert!(count(&run, "departures") == 0 && count(&run, "replayed") > 10 * count(&run, "stalled"), "{run}");
}

#[test]
fn mistakes_are_refused() {
    let scratch = with_sample("modes");
    let harden = "$TACIT harden --defense branch-trace --secret-file a.key -o out";
    for (options, cause) in [
        ("--crypto nowhere", "no module or function is called nowhere"),
        ("--other-secret a.key", "does not hold another secret"),
        ("--mode 'a.key 32 16'", "a name and ="),
        ("--input '\"a.key'", "quote"),
        ("--mask-all", "needs training"),
    ] {
        scratch.refuse(&format!("{harden} {options} -- ./modes a.key 16 16"), cause);
    }
    scratch.refuse("$TACIT harden --crypto main -o out -- ./modes a.key 16 16", "--defense branch-trace");
    scratch.refuse("$TACIT inspect a.key", "not a well-formed");
    scratch.refuse("$TACIT inspect /dev/zero", "not a regular file");
    assert_eq!(scratch.succeed("$TACIT inspect modes"), "modes carries no defence.\n");

    scratch.succeed(&format!("{harden} -- ./modes a.key 16 16"));
    scratch.refuse("$TACIT harden --secret-file a.key -o again -- out/modes a.key 16 16", "hardened already");
    let mut file = scratch.read("out/modes");
    let kind = file.windows(12).rposition(|it| it == b"branch-trace").unwrap();
    file[kind + 12] = 99;
    scratch.write("out/modes", file);
    scratch.refuse("$TACIT inspect out/modes", "version 99");
    scratch.refuse("$TACIT sim -- out/modes a.key 16 16", "version 99");
}

//! `tacit report`, end to end. The samples in `samples/report` mark their own leaks.

mod coverage;
mod formats;
mod gating;
mod precision;
#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use support::{KEY_A, Scratch, assert_holds_no_secret, list, sample, text};

const FORMATS: [&str; 4] = ["text", "json", "sarif", "html"];
const TWO_KEYS: &str = "--secret-file a.key --secret-file b.key -- ./sample a.key b.key";
const ONE_KEY: &str = "--secret-file a.key -- ./sample a.key";

fn build(scratch: &Scratch, source: &str, flags: &str) {
    scratch
        .succeed(&format!("cc -O2 -g -Wall -Wextra -Werror {flags} \"$SAMPLES/report/{source}\" -o sample"));
}

fn analyze(scratch: &Scratch, arguments: &str) {
    scratch.succeed(&format!("\"$TACIT\" analyze -o profile {arguments}"));
}

/// A folder with the profile of `assorted.c`.
fn assorted() -> Scratch {
    let scratch = Scratch::new();
    build(&scratch, "assorted.c", "");
    analyze(&scratch, TWO_KEYS);
    scratch
}

fn report(scratch: &Scratch, options: &str) -> Value {
    serde_json::from_str(&scratch.succeed(&format!("\"$TACIT\" report profile --format json {options}")))
        .unwrap()
}

/// The exit status, and all that was printed.
fn gate(scratch: &Scratch, options: &str) -> (i32, String) {
    let output = scratch.run(&format!("\"$TACIT\" report profile {options} 2>&1"));
    (output.status.code().unwrap(), text(&output.stdout))
}

fn timing(report: &Value) -> Vec<&Value> {
    list(&report["findings"]).iter().filter(|finding| finding["kind"] != "collision").collect()
}

fn strings<'a>(values: impl IntoIterator<Item = &'a Value>, key: &str) -> Vec<&'a str> {
    values.into_iter().map(|value| value[key].as_str().unwrap_or("null")).collect()
}

fn timing_in<'a>(report: &'a Value, function: &str) -> &'a Value {
    let found = timing(report).into_iter().find(|finding| finding["function"] == function);
    found.unwrap_or_else(|| panic!("no finding in {function}"))
}

/// Compares the timing findings with the sample's `leak:` comments, one for one.
fn assert_leaks_as_marked(report: &Value, source: &str) {
    let code = fs::read_to_string(sample("report").join(source)).unwrap();
    let marked = code.lines().zip(1..).filter_map(|(line, number)| {
        Some(format!("{source}:{number} {}", line.split_once("/* leak: ")?.1.strip_suffix(" */")?))
    });
    let found = timing(report).into_iter().map(|finding| {
        let [file, kind, part] = ["file", "kind", "part"].map(|key| finding[key].as_str().unwrap_or("null"));
        format!("{}:{} {kind} {part}", file.rsplit('/').next().unwrap(), finding["line"])
    });
    let (mut marked, mut found) = (Vec::from_iter(marked), Vec::from_iter(found));
    marked.sort();
    found.sort();
    assert_eq!(found, marked);
}

#[test]
fn square_and_multiply_has_one_branch_and_a_division_one_latency() {
    let scratch = Scratch::new();
    for (source, function, count) in [("square-and-multiply.c", "power", 64), ("division.c", "compress", 1)] {
        build(&scratch, source, "");
        analyze(&scratch, ONE_KEY);
        let report = report(&scratch, "");
        assert_leaks_as_marked(&report, source);
        let finding = timing_in(&report, function);
        assert_eq!((&finding["module"], &finding["count"]), (&json!("sample"), &json!(count)));

        let offset = finding["offset"].as_u64().unwrap();
        let mnemonic = finding["instruction"].as_str().unwrap().split(' ').next().unwrap();
        let listing = scratch.succeed(&format!("objdump -d -Mintel sample | grep '^ *{offset:x}:'"));
        assert!(listing.contains(&format!("\t{mnemonic} ")), "{listing} is not {mnemonic}");
    }
}

#[test]
fn findings_have_their_part_secret_stack_and_rank() {
    let scratch = assorted();
    let report = report(&scratch, "");
    assert_leaks_as_marked(&report, "assorted.c");

    let lookup = &report["findings"][0];
    assert_eq!(strings(list(&lookup["inlined"]), "function"), ["substitute", "encrypt_rounds"]);
    assert_eq!(strings(list(&lookup["stacks"][0]["calls"]), "function"), ["tail_call", "main"]);
    assert_eq!(lookup["stacks"][0]["calls"][0]["is_tail_call"], true);
    assert!(list(&lookup["context"]).iter().any(|line| line["offset"] == lookup["offset"]));
    assert_eq!(lookup["secrets"], json!(["the secret file a.key"]));
    assert_eq!(timing_in(&report, "dispatch")["secrets"], json!(["the secret file b.key"]));
    let shared = timing_in(&report, "compare");
    assert_eq!(shared["secrets"], json!(["the secret file a.key", "the secret file b.key"]));
    assert_eq!(strings(list(&shared["stacks"][1]["calls"]), "function"), ["pem_header", "main"]);
    assert!(shared["defense"] == "dual-path" && shared["repair"] == "constant-time", "{shared}");

    let collisions: Vec<_> =
        list(&report["findings"]).iter().filter(|it| it["kind"] == "collision").collect();
    let swap = collisions.iter().find(|finding| finding["function"] == "swap_if").unwrap();
    assert!(swap["detail"].as_str().unwrap().contains("in place") && swap["defense"] == "mask", "{swap}");
    assert!(collisions.iter().any(|it| it["secrets"] == json!(["bytes given to tacit_classify"])));

    let onsets = list(&report["onsets"]);
    assert_eq!(strings(onsets, "reached"), ["length", "pointer"]);
    assert_eq!(strings(onsets, "function"), ["pem_header"; 2]);
    assert!(onsets[0]["instruction"].as_str().unwrap().ends_with("; malloc"));

    assert_eq!(timing_in(&self::report(&scratch, "--parser 'disp*'"), "dispatch")["part"], "parsing");
    let first_screen = gate(&scratch, "").1.lines().take(24).collect::<String>();
    assert!(first_screen.contains("substitute in sample: 1 address, 8 times"), "{first_screen}");
}

#[test]
fn hot_code_is_counted_exactly() {
    let scratch = Scratch::new();
    build(&scratch, "hot.c", "-fno-ipa-cp");
    analyze(&scratch, ONE_KEY);
    let report = report(&scratch, "");
    assert_leaks_as_marked(&report, "hot.c");
    for (kind, expected) in [("address", [30_000, 10_000]), ("collision", [30_000, 30_000])] {
        let finding =
            list(&report["findings"]).iter().find(|it| it["kind"] == kind && it["function"] == "mix");
        let (finding, total) = (finding.unwrap(), expected.iter().sum::<u64>());
        let counts =
            Vec::from_iter(list(&finding["stacks"]).iter().map(|stack| stack["count"].as_u64().unwrap()));
        assert_eq!((&finding["count"], counts), (&json!(total), expected.into()), "{kind}");
    }
}

#[test]
fn appended_runs_add_up() {
    let scratch = assorted();
    analyze(&scratch, "--append --secret-file b.key -- ./sample b.key a.key");
    let report = report(&scratch, "");
    assert_leaks_as_marked(&report, "assorted.c");
    let lookup = timing_in(&report, "substitute");
    assert_eq!((&lookup["count"], &lookup["stacks"][0]["count"]), (&json!(16), &json!(16)));
    assert_eq!(list(&lookup["secrets"]).len(), 2);
}

#[test]
fn more_sources_than_labels_share_the_last() {
    let scratch = Scratch::new();
    build(&scratch, "division.c", "");
    scratch.succeed("od -An -v -tx1 -N8 a.key >a.hex");
    let arguments: String = (2..=7).map(|index| format!("--secret-arg {index} ")).collect();
    analyze(&scratch, &format!("{arguments} --secret-value a.hex -- ./sample a.key 2 3 4 5 6 7"));
    assert_eq!(
        timing_in(&report(&scratch, ""), "compress")["secrets"],
        json!(["argument 7 or the value in a.hex or bytes given to tacit_classify"])
    );
}

#[test]
fn separate_debug_files_give_the_lines() {
    let scratch = Scratch::new();
    build(&scratch, "division.c", "-Wl,--build-id=0xab12cd34");
    scratch.succeed(
        "objcopy --only-keep-debug --compress-debug-sections sample sample.debug && mkdir -p store/.build-id/ab \
         && objcopy --strip-all --add-gnu-debuglink=sample.debug sample",
    );
    analyze(&scratch, ONE_KEY);
    assert_leaks_as_marked(&report(&scratch, ""), "division.c");

    // The file beside the program no longer has the link's checksum.
    scratch.succeed("cp sample.debug store/.build-id/ab/12cd34.debug && echo >>sample.debug");
    let bare = report(&scratch, "");
    assert_eq!((&timing(&bare)[0]["function"], &timing(&bare)[0]["line"]), (&Value::Null, &Value::Null));
    assert!(bare["notes"].to_string().contains("No source lines for"));
    let found = report(&scratch, "--debug-dir store");
    assert_leaks_as_marked(&found, "division.c");
    assert_eq!(timing(&found)[0]["function"], "compress");
}

#[test]
fn libraries_match_their_ground_truth() {
    let scratch = Scratch::new();
    ["bearssl", "sodium", "wolfssl"].into_iter().for_each(|name| scratch.build_workload(name));
    for (primitive, leaking_function) in [
        ("bearssl aes-big", Some("br_aes_big_encrypt")),
        ("bearssl aes-small", Some("br_aes_small_encrypt")),
        ("bearssl des-tab", Some("br_des_tab_process_block")),
        ("wolfssl aes-gcm", Some("wc_AesGcmEncrypt")),
        ("bearssl aes-ct", None),
        ("bearssl aes-ct64", None),
        ("bearssl des-ct", None),
        ("bearssl chacha20", None),
        ("bearssl sha256", None),
        ("sodium eddsa", None),
    ] {
        analyze(&scratch, &format!("--secret-file a.key -- ./{primitive} a.key 1 64"));
        let report = report(&scratch, "");
        let timing = timing(&report);
        let collisions = list(&report["findings"]).len() - timing.len();
        println!("{primitive}: {} timing findings, {collisions} collisions", timing.len());
        assert!(collisions > 4, "{primitive} stores secrets");
        let Some(function) = leaking_function else {
            assert_eq!(timing, [&Value::Null; 0], "{primitive}");
            continue;
        };
        let is_lookup = |it: &&Value| it["kind"] == "address" && it["part"] == "algorithm";
        assert!(
            timing.into_iter().filter(is_lookup).any(|it| it.to_string().contains(function)),
            "{primitive}"
        );
    }
}

#[test]
fn a_pem_key_gives_a_short_report() {
    let scratch = Scratch::new();
    let prefix = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    scratch.write("key.der", [&prefix[..], KEY_A].concat());
    scratch.succeed("openssl pkey -in key.der -inform DER -out key.pem && od -An -v -tx1 a.key >key.hex");
    let sign = |secret: &str, key: &str| {
        // Without AVX2: that SHA-512 also loads stale stack, which makes a few of its stores secret by chance.
        scratch.succeed(&format!(
            "OPENSSL_ia32cap=':~0x20' \"$TACIT\" analyze --cpu-level avx2 -o profile {secret} \
             -- openssl pkeyutl -sign -inkey {key} -rawin -in b.key -out signature"
        ));
        let report = report(&scratch, "");
        let in_algorithm = timing(&report).iter().filter(|it| it["part"] == "algorithm").count();
        let is_store = |it: &&Value| {
            it["kind"] == "collision" && it["module"].as_str().unwrap().starts_with("libcrypto")
        };
        let stores = list(&report["findings"]).iter().filter(is_store);
        let stores: Vec<_> =
            stores.map(|it| (it["offset"].as_u64().unwrap(), it["part"] == "algorithm")).collect();
        println!("{secret}: {} timing findings, {in_algorithm} in the algorithm", timing(&report).len());
        (timing(&report).len(), in_algorithm, stores)
    };
    let (_, _, reference) = sign("--secret-file key.der:16..48", "key.der -keyform DER");
    let signing: BTreeSet<u64> = reference.iter().filter(|store| store.1).map(|store| store.0).collect();
    assert!(signing.len() > 100, "{} signing stores", signing.len());
    for (secret, limit) in [("--secret-file key.pem", 250), ("--secret-value key.hex", 20)] {
        let (sites, in_algorithm, stores) = sign(secret, "key.pem");
        assert!(
            sites < limit && in_algorithm < 5,
            "{secret}: {sites} sites, {in_algorithm} in the algorithm"
        );
        let missed = &signing - &stores.iter().map(|store| store.0).collect();
        assert!(missed.is_empty(), "{secret} misses {missed:x?} of {} stores", signing.len());
    }
    println!("{} signing stores", signing.len());
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    let scratch = assorted();
    scratch.succeed(
        "head -c 5000 profile >cut; echo old >old; sed 's/\"stacks\":\\[\\[/\"x\":[[/' profile >stackless",
    );
    for (name, rule) in
        [("kind", "brunch"), ("key", "all name:f"), ("quote", "all file:'a"), ("glob", "all file:[")]
    {
        scratch.write(name, format!("# fine\n{rule}\n"));
        scratch.refuse(
            &format!("\"$TACIT\" report profile -o old --suppress {name}"),
            &format!("line 2 of {name}"),
        );
    }
    for (arguments, cause) in [
        ("absent", "cannot read the profile"),
        ("a.key", "is not a profile"),
        ("cut", "damaged"),
        ("stackless", "a stack that it lacks"),
        ("profile --format pdf", "pdf"),
        ("profile --fail-on timing", "the kinds are"),
        ("profile --suppress absent", "cannot read the suppression file"),
        ("profile --suppress a.key", "line 1 of a.key"),
        ("profile --require-secret absent", "no module has a function named absent"),
        ("profile --debug-dir absent", "not a folder"),
        ("profile -o ./profile", "is an input"),
        ("profile -o sample", "is an input"),
        ("profile -o tmp --write-baseline new", "cannot write tmp"),
        ("profile -o old --write-baseline absent/new", "cannot write absent/new"),
        ("profile --write-baseline old", "is not a baseline"),
        ("profile >/dev/full", "cannot write to standard output"),
    ] {
        scratch.refuse(&format!("\"$TACIT\" report {arguments}"), cause);
    }
    scratch.succeed("echo >>sample");
    scratch.refuse("\"$TACIT\" report profile", "has changed since the profile was made");
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn memory_does_not_follow_the_length_of_the_run() {
    let scratch = Scratch::new();
    build(&scratch, "long-run.c", "-mno-red-zone");
    let [short, long] = [100_000_000_u64, 1_000_000_000].map(|instructions| {
        let kilobytes =
            scratch.peak_kibibytes(&format!("\"$TACIT\" analyze -o profile {ONE_KEY} {instructions}"));
        assert_eq!(report(&scratch, "")["findings"][0]["count"], instructions / 10);
        println!(
            "{instructions} instructions: {kilobytes} KiB, and a profile of {} bytes",
            scratch.read("profile").len()
        );
        kilobytes
    });
    assert!(long < short + short / 10, "{short} KiB grew to {long} KiB");
}

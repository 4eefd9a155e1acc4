//! `tacit trace` and `tacit diff`, end to end, on `samples/trace/patterns.c` and on real ladders.

mod support;

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;
use support::{KEY_A, KEY_B, Scratch, assert_holds_no_secret, list, text};

fn patterns() -> Scratch {
    let scratch = Scratch::new();
    scratch.succeed("cc -O2 -g -Wall -Wextra -Werror -pthread \"$SAMPLES/trace/patterns.c\" -o patterns");
    scratch
}

/// Writes the traces `a.NAME` and `b.NAME`. `command` is a workload and its primitive.
fn trace_both(scratch: &Scratch, name: &str, command: &str) {
    scratch.succeed(&format!(
        "for k in a b; do \"$TACIT\" trace --secret-file $k.key -o $k.{name} -- {command} $k.key 1 || exit; done"
    ));
}

fn harden(scratch: &Scratch, level: &str, command: &str) {
    scratch.succeed(&format!(
        "\"$TACIT\" harden --secret-file a.key --level {level} -o {level} -- {command} a.key 1"
    ));
}

/// Whether the status says that there is a leak, and the result.
fn diff(scratch: &Scratch, traces: &str) -> (bool, Value) {
    let output = scratch.run(&format!("\"$TACIT\" diff --format json {traces}"));
    assert!(matches!(output.status.code(), Some(0 | 1)), "{traces}: {}", text(&output.stderr));
    (!output.status.success(), serde_json::from_slice(&output.stdout).unwrap())
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no number"))
}

fn counts_in(sites: &Value, function: &str) -> Vec<u64> {
    list(sites)
        .iter()
        .filter(|site| site["function"] == function)
        .map(|site| number(&site["count"]))
        .collect()
}

fn bit(key: &[u8; 32], index: usize) -> bool {
    key[index / 8] >> (index % 8) & 1 == 1
}

fn differing_bits() -> u64 {
    (0..256).filter(|&index| bit(KEY_A, index) != bit(KEY_B, index)).count() as u64
}

/// Asks the single-stepping observer, which shares no code with Tacit, and compares its verdict.
fn assert_block_watch_says(scratch: &Scratch, leaks: bool, steps: &str, command: &str) {
    scratch.succeed("test -e block-watch || cc -O2 \"$SAMPLES/block-watch.c\" -o block-watch");
    let output = scratch.run(&format!("./block-watch a.key b.key {steps} {command} {{}} 100"));
    let said = text(&output.stdout);
    if said.contains("no PAGEMAP_SCAN") {
        return println!("Skipped block-watch, which needs Linux 6.7.");
    }
    assert_eq!(output.status.code(), Some(leaks.into()), "{command}: {said}");
}

#[test]
fn every_form_of_store_is_seen_in_threads_and_children_too() {
    let (scratch, bits) = (patterns(), differing_bits());
    for primitive in ["forms", "threaded", "forking"] {
        trace_both(&scratch, primitive, &format!("./patterns {primitive}"));
        let (leaks, result) = diff(&scratch, &format!("a.{primitive} b.{primitive}"));
        assert!(leaks);
        for (function, blocks) in
            [("store_string", 3), ("copy_backwards", 2), ("store_vector", 3), ("store_thread_local", 1)]
        {
            assert_eq!(counts_in(&result["sites"], function), [blocks * bits], "{primitive}: {function}");
        }
        assert_eq!(counts_in(&result["sites"], "set_bit"), [1], "{primitive}");
    }
}

#[test]
fn a_store_that_faults_counts_once_and_one_that_moves_differs() {
    let (scratch, bits) = (patterns(), differing_bits());
    for (primitive, function, count) in
        [("faulting", "store_vector", 2 * bits), ("indexed", "store_at", bits)]
    {
        trace_both(&scratch, "trace", &format!("./patterns {primitive}"));
        assert_eq!(counts_in(&diff(&scratch, "a.trace b.trace").1["sites"], function), [count]);
    }
}

#[test]
fn secret_stores_that_never_repeat_are_clean() {
    let scratch = patterns();
    trace_both(&scratch, "trace", "./patterns counted");
    let (leaks, result) = diff(&scratch, "a.trace b.trace");
    assert!(
        !leaks && list(&result["sites"]).is_empty() && number(&result["compared_writes"]) > 256,
        "{result}"
    );
    assert_block_watch_says(&scratch, false, "0 2000", "./patterns counted");
}

#[test]
fn a_parting_is_named_and_the_comparison_goes_on() {
    let scratch = patterns();
    trace_both(&scratch, "trace", "./patterns branching");
    let (leaks, result) = diff(&scratch, "a.trace b.trace");
    let parting = &result["partings"][0];
    assert!(
        leaks && parting["function"] == "square_and_multiply" && parting["rejoined"] == true,
        "{parting}"
    );
    let source = std::fs::read_to_string(support::sample("trace/patterns.c")).unwrap();
    assert!(source.lines().nth(number(&parting["line"]) as usize - 1).unwrap().contains("if (key_bit(i))"));
    assert_eq!(counts_in(&result["sites"], "swap_bytes"), [16 * differing_bits(); 2]);
}

/// Builds `NAME.c`, and returns each line at which the two keys part, with how often.
fn partings_by_line(scratch: &Scratch, name: &str) -> Vec<(u64, u64)> {
    scratch.succeed(&format!("cc -O0 -g -I\"$SAMPLES\" {name}.c -o {name}"));
    trace_both(scratch, "trace", &format!("./{name}"));
    let result = diff(scratch, "a.trace b.trace").1;
    list(&result["partings"]).iter().map(|it| (number(&it["line"]), number(&it["count"]))).collect()
}

#[test]
fn runs_that_leave_an_inner_loop_at_different_times_do_not_part_at_the_outer_one() {
    let scratch = Scratch::new();
    scratch.write(
        "nested.c",
        "#include \"dual-path/key.h\"
        volatile int sum;
        int main(int argc, char **argv) {
            unsigned char key[32];
            read_key(argv[1], key, sizeof key);
            for (int i = 0; i < 32; i++)
                for (int turn = 0; turn <= key[i]; turn++) { if (turn & argc) sum++; if (argc) sum--; }
        }",
    );
    let differing_bytes = KEY_A.iter().zip(KEY_B).filter(|(a, b)| a != b).count();
    assert_eq!(partings_by_line(&scratch, "nested"), [(7, differing_bytes as u64)]);
}

#[test]
fn a_path_that_comes_late_does_not_put_the_runs_a_turn_apart() {
    let scratch = Scratch::new();
    scratch.write(
        "rare.c",
        "#include \"dual-path/key.h\"
        volatile int sum;
        void row(const unsigned char *key, int from, int rare) {
            for (int i = from; i < from + 16; i++) {
                if (key[i] & 1) { sum++; if (i == rare) continue; }
                if (rare) sum--;
            }
        }
        int main(int argc, char **argv) {
            unsigned char key[32];
            read_key(argv[1], key, sizeof key);
            row(key, 0, 20), row(key, 16, 20);
        }",
    );
    scratch.write("a.key", [0; 32]);
    scratch.write("b.key", Vec::from_iter((0..32).map(|index| u8::from(index == 3 || index == 20))));
    assert_eq!(partings_by_line(&scratch, "rare"), [(5, 2)]);
}

/// For each drawing of the page's first site, the columns at which its first row's block did not change.
fn columns_that_stayed(page: &str) -> Vec<Vec<usize>> {
    let drawings = page.split("<path class=\"stayed\" d=\"").skip(1).take(2);
    let columns = |drawing: &str| {
        let stretches = drawing.split('"').next().unwrap().split('M').filter_map(|stretch| {
            let (start, rest) = stretch.split_once(" 0h")?;
            let [start, length] = [start, rest.split('v').next()?].map(|it| it.parse::<usize>().unwrap());
            Some(start..start + length)
        });
        stretches.flatten().collect()
    };
    drawings.map(columns).collect()
}

#[test]
fn enhanced_closes_a_bytewise_swap() {
    let scratch = patterns();
    harden(&scratch, "enhanced", "./patterns bytewise");
    trace_both(&scratch, "original", "./patterns bytewise");
    trace_both(&scratch, "enhanced", "enhanced/patterns bytewise");

    let (leaks, before) = diff(&scratch, "a.original b.original");
    assert!(leaks);
    assert_block_watch_says(&scratch, true, "0 2000", "./patterns bytewise");
    let (leaks, after) = diff(&scratch, "a.enhanced b.enhanced");
    assert!(!leaks && number(&after["masks"]["writes"]) >= 2 * 2 * 4096, "{after}");
    println!("byte-wise swap, enhanced: masks {}", after["masks"]);
    assert_block_watch_says(&scratch, false, "0 6000", "enhanced/patterns bytewise");

    let offsets = |sites: &Value| -> Vec<u64> {
        list(sites)
            .iter()
            .filter(|it| it["function"] == "swap_bytes")
            .map(|it| number(&it["offset"]))
            .collect()
    };
    let (remain, closing) = diff(&scratch, "a.original a.enhanced");
    assert!(!remain && offsets(&before["sites"]).len() == 2, "{closing}");
    assert_eq!(offsets(&closing["closed"]), offsets(&before["sites"]));

    // Each of the key's bits takes sixteen columns of the drawing.
    scratch.succeed("\"$TACIT\" diff a.original a.enhanced -o page.html");
    let zero_bits = Vec::from_iter((0..1024).filter(|column| !bit(KEY_A, column / 16)));
    assert_eq!(columns_that_stayed(&text(&scratch.read("page.html"))), [zero_bits, Vec::new()]);

    scratch.run("for f in text json; do \"$TACIT\" diff a.original b.original -o result.$f; done");
    for name in ["a.original", "a.enhanced", "page.html", "result.text", "result.json"] {
        assert_holds_no_secret(name, &unpacked(scratch.read(name)), KEY_A);
        assert_eq!(scratch.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
    }
}

/// A trace's chunks without their compression, which would hide a key from a search.
fn unpacked(file: Vec<u8>) -> Vec<u8> {
    let Some(mut rest) = file.strip_prefix(b"TACITWRT\x01\0\0\0") else { return file };
    let mut all = Vec::new();
    while let Some((header, after)) = rest.split_first_chunk::<8>() {
        let (packed, next) = after.split_at((u64::from_le_bytes(*header) >> 32) as usize);
        std::io::copy(&mut flate2::read::ZlibDecoder::new(packed), &mut all).unwrap();
        rest = next;
    }
    assert!(all.len() > 2 * file.len());
    all
}

#[test]
fn fast_leaves_a_repeat_in_every_256_writes() {
    let scratch = patterns();
    harden(&scratch, "fast", "./patterns bytewise");
    trace_both(&scratch, "fast", "fast/patterns bytewise");
    let (leaks, result) = diff(&scratch, "a.fast b.fast");
    let repeats = counts_in(&result["sites"], "swap_bytes");
    // Each site writes 4,096 bytes and as many masks in each run, so about 64 blocks repeat.
    assert!(leaks && repeats.len() == 2 && repeats.iter().all(|count| (16..160).contains(count)), "{result}");
    assert_eq!(result["sites"][0]["reason"], "mask-repeats");
    println!("byte-wise swap, fast: masks {}", result["masks"]);
}

#[test]
fn a_site_without_masks_is_never_excused_as_chance() {
    let scratch = patterns();
    harden(&scratch, "fast", "./patterns exchanging");
    trace_both(&scratch, "fast", "fast/patterns exchanging");
    let (leaks, result) = diff(&scratch, "a.fast b.fast");
    assert!(leaks && counts_in(&result["sites"], "exchange").iter().any(|&count| count > 32), "{result}");
}

#[test]
fn a_sliver_leaks_unless_its_block_gets_fresh_bits() {
    let scratch = patterns();
    for (level, should_leak) in [("fast", true), ("enhanced", false)] {
        harden(&scratch, level, "./patterns straddling");
        trace_both(&scratch, level, &format!("{level}/patterns straddling"));
        let (_, result) = diff(&scratch, &format!("a.{level} b.{level}"));
        assert_eq!(!counts_in(&result["sites"], "store_across").is_empty(), should_leak, "{result}");
    }
}

#[test]
fn a_site_in_a_module_that_training_saw_no_secret_in_remains() {
    let scratch = patterns();
    scratch.succeed("\"$TACIT\" harden --no-secret-random -o out -- ./patterns indexed b.key 1");
    scratch.succeed(
        "\"$TACIT\" trace --secret-file a.key -o original -- ./patterns bytewise a.key 1 \
         && \"$TACIT\" trace -o hardened -- out/patterns bytewise a.key 1",
    );
    let (leaks, result) = diff(&scratch, "original hardened");
    assert!(leaks && counts_in(&result["sites"], "swap_bytes").len() == 2, "{result}");
    assert_eq!(result["sites"][0]["reason"], "unmasked");
}

/// How many steps of the X25519 ladder swap under one key and not under the other.
fn differing_swaps() -> usize {
    let clamped = |key, index| index == 254 || (3..254).contains(&index) && bit(key, index);
    let swaps = |key, index| clamped(key, index) != clamped(key, index + 1);
    (0..255).filter(|&index| swaps(KEY_A, index) != swaps(KEY_B, index)).count()
}

fn check_ladder(library: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build_workload(library);
    harden(&scratch, "enhanced", &format!("./{library} ecdh"));
    trace_both(&scratch, "original", &format!("./{library} ecdh"));
    trace_both(&scratch, "hardened", &format!("enhanced/{library} ecdh"));

    let (leaks, before) = diff(&scratch, "a.original b.original");
    // A store of the swap runs in every step, and differs in just those steps.
    let is_swap = |site: &&Value| {
        let per_step = number(&site["writes"]) / 255;
        per_step > 0 && (number(&site["count"]) / per_step).abs_diff(differing_swaps() as u64) <= 2
    };
    let swaps = Vec::from_iter(list(&before["sites"]).iter().filter(is_swap).map(|site| &site["offset"]));
    assert!(leaks && swaps.len() >= 4 && list(&before["partings"]).is_empty(), "{before}");

    let (leaks, after) = diff(&scratch, "a.hardened b.hardened");
    assert!(!leaks, "{after}");
    let (remain, closing) = diff(&scratch, "a.original a.hardened");
    let closed = list(&closing["closed"]);
    assert!(!remain && swaps.iter().all(|&offset| closed.iter().any(|site| site["offset"] == *offset)));
    println!(
        "{library}: {} sites leak, {} of them in the swap; hardening closes {}; masks {}",
        list(&before["sites"]).len(),
        swaps.len(),
        closed.len(),
        after["masks"]
    );
    scratch
}

#[test]
fn the_swap_in_wolfssl_s_ladder_is_found_and_closed() {
    check_ladder("wolfssl");
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn block_watch_agrees_on_both_ladders() {
    for library in ["wolfssl", "openssl"] {
        let scratch = check_ladder(library);
        assert_block_watch_says(&scratch, true, "15000 20000", &format!("./{library} ecdh"));
        assert_block_watch_says(&scratch, false, "15000 70000", &format!("enhanced/{library} ecdh"));
    }
}

#[test]
fn names_from_the_binary_stay_text() {
    let scratch = patterns();
    let mut rename = scratch.shell("objcopy --redefine-sym \"swap_bytes=$NAME\" patterns");
    assert!(
        rename.env("NAME", "<script>alert(1)</script>\x1b[2J\u{9b}\u{202e}\"").status().unwrap().success()
    );
    trace_both(&scratch, "trace", "./patterns bytewise");
    for format in ["text", "json", "html"] {
        let result = text(&scratch.run(&format!("\"$TACIT\" diff a.trace b.trace --format {format}")).stdout);
        assert!(
            result.contains("alert(1)") && !result.contains(|it: char| it.is_control() && it != '\n'),
            "{format}"
        );
        assert!(format != "html" || !result.contains("<script") && !result.contains('\u{202e}'));
    }
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    let scratch = patterns();
    scratch.succeed(
        "\"$TACIT\" trace -o one -- ./patterns counted a.key 1 && \"$TACIT\" trace -o other -- true \
         && echo >>patterns && \"$TACIT\" trace -o rebuilt -- ./patterns counted a.key 1 \
         && head -c 2000 one >cut && (printf 'TACITWRT\\2'; tail -c +10 one) >newer && : >empty",
    );
    for (arguments, cause) in [
        ("diff one absent", "cannot read the trace"),
        ("diff one a.key", "is not a trace"),
        ("diff empty one", "is not a trace"),
        ("diff one tmp", "is not a trace"),
        ("diff one cut", "cut short"),
        ("diff one newer", "version 2"),
        ("diff one other", "different programs"),
        ("diff one rebuilt", "different builds"),
        ("diff one one -o other", "is a trace"),
        ("diff one one -o absent/result", "cannot write"),
        ("trace -o a.key -- true", "is not a trace"),
        ("trace -o absent/trace -- true", "cannot write"),
        ("trace -o one -- false", "status 1"),
        ("trace -o one --secret-file b.key -- true", "never read"),
    ] {
        scratch.refuse(&format!("\"$TACIT\" {arguments}"), cause);
    }
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn memory_does_not_follow_the_length_of_the_run() {
    let scratch = Scratch::new();
    scratch.succeed(
        "cc -O2 -mno-red-zone -DINSTRUCTIONS_PER_ROUND=200 \"$SAMPLES/report/long-run.c\" -o sample",
    );
    let [short, long] = [100_000_000_u64, 1_000_000_000].map(|instructions| {
        let peaks = [&*format!("trace -o trace -- ./sample a.key {instructions}"), "diff trace trace"]
            .map(|arguments| scratch.peak_kibibytes(&format!("\"$TACIT\" {arguments}")));
        let bytes = scratch.path("trace").metadata().unwrap().len();
        println!("{instructions} instructions: trace and diff take {peaks:?} KiB, the file {bytes} bytes");
        peaks
    });
    assert!((0..2).all(|command| long[command] < short[command] * 11 / 10), "{short:?} KiB grew to {long:?}");
}

#[test]
fn two_keys_confirm_a_table_look_up_and_the_picture_marks_a_difference() {
    let scratch = Scratch::new();
    scratch.write(
        "main.c",
        r#"#include "report/sample.h"
        static volatile char table[256 * 64], bit;
        APART void look_up(uint64_t key) { for (int i = 0; i < 8; i++) table[(key >> 8 * i & 255) * 64]; }
        APART void within_a_line(uint64_t key) { table[(-(uintptr_t)table & 63) + (key & 63)]; }
        APART void spell(uint64_t key) { for (int i = 0; i < 64; i++) bit = key >> i & 1; }
        int main(int argc, char **argv) { uint64_t key = read_word(argv[1]); look_up(key), within_a_line(key), spell(key); }"#,
    );
    scratch.succeed("cc -O1 -g -I\"$SAMPLES\" main.c -o sample");
    trace_both(&scratch, "trace", "./sample");
    let (leaks, result) = diff(&scratch, "a.trace b.trace");
    let loads = list(&result["sites"]).iter().filter(|site| site["reason"] == "loads-differ");
    assert_eq!(Vec::from_iter(loads.map(|site| &site["function"])), ["look_up"]);
    assert!(leaks && !diff(&scratch, "a.trace a.trace").0);
    let page = text(&scratch.run("\"$TACIT\" diff --format html a.trace b.trace").stdout);
    assert!(page.contains("<path class=\"differs\""));
}

/// One time in 256 a byte's mask is zero, and a store over it in a module without secrets takes another path.
#[test]
fn the_paths_that_masks_choose_are_not_the_programs() {
    let scratch = Scratch::new();
    scratch.write(
        "main.c",
        r#"#include "report/sample.h"
        static volatile uint64_t cell;
        void wipe(volatile void *);
        APART void pick(uint64_t key) { if (key & 4) __asm__ volatile("nop"); }
        int main(int argc, char **argv) {
            uint64_t key = read_word(argv[1]);
            for (int i = 0; i < 4000; i++) cell = key, wipe(&cell);
            if (argv[2][0] == 'b') pick(key);
        }"#,
    );
    scratch
        .write("wipe.c", "volatile long rounds; void wipe(volatile char *cell) { cell[3] = 0; rounds++; }");
    scratch.succeed("cc -O1 -shared -fPIC wipe.c -o libwipe.so");
    scratch.succeed("cc -O1 -g -I\"$SAMPLES\" main.c -L. -lwipe -Wl,-rpath,'$ORIGIN' -o sample");
    harden(&scratch, "enhanced", "./sample");
    for (mode, expected) in [("1", &[][..]), ("branch", &["pick"])] {
        scratch.succeed(&format!(
            "for k in a b; do \"$TACIT\" trace -o $k.trace -- enhanced/sample $k.key {mode} || exit; done"
        ));
        let (leaks, result) = diff(&scratch, "a.trace b.trace");
        let parted = Vec::from_iter(list(&result["partings"]).iter().map(|parting| &parting["function"]));
        assert!(parted == expected && leaks != expected.is_empty(), "{result}");
    }
}

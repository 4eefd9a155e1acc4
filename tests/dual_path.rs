//! `tacit harden --defense dual-path`, natively and on the core model.

#[path = "support/generator.rs"]
mod generator;
mod support;

use std::collections::BTreeSet;

use serde_json::Value;
use support::{Scratch, list, sample, text};

const KEYS: [&str; 4] = ["a", "b", "0", "1"];
const LIBRARY: &str = "cc -O2 -g -shared -fPIC \"$SAMPLES/dual-path/shapes_library.c\" -o libshapes.so";

/// Besides the usual keys, it has one of zeros and one of ones.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("0.key", [0; 32]);
    scratch.write("1.key", [0xff; 32]);
    scratch
}

fn build(scratch: &Scratch, compiler: &str, name: &str, libraries: &str) {
    scratch.succeed(&format!(
        "{compiler} -g -Wall -Wextra -Werror \"$SAMPLES/dual-path/{name}\" {libraries} -o program"
    ));
}

/// Hardens `program` into `out`, and returns the summary.
fn harden(scratch: &Scratch, options: &str, key: &str, arguments: &str) -> Value {
    scratch.succeed(&format!(
        "$TACIT harden --defense dual-path {options} --secret-file {key}.key --summary summary.json -o out \
         -- ./program {arguments} {key}.key"
    ));
    scratch.json("summary.json")
}

/// What a program printed, what was counted, and what an observer saw.
fn simulate(scratch: &Scratch, command: &str, key: &str) -> (String, Value, Vec<u8>) {
    let printed = scratch.succeed(&format!(
        "cp {key}.key key && $TACIT sim -q --stats stats.json --observe run.obs {command} key"
    ));
    (printed, scratch.json("stats.json"), scratch.read("run.obs"))
}

/// Checks the results with every key. Returns whether all keys look the same to an observer.
fn hides_keys(scratch: &Scratch, command: &str, keys: &[&str]) -> bool {
    let runs = keys.iter().map(|key| {
        let expected = scratch.succeed(&format!("./program {key}.key"));
        assert_eq!(scratch.succeed(&format!("out/program {key}.key")), expected, "natively, key {key}");
        let (printed, statistics, observations) = simulate(scratch, command, key);
        assert_eq!(printed, expected, "{command}, key {key}");
        (statistics["cycles"].as_u64().unwrap(), observations)
    });
    runs.collect::<BTreeSet<_>>().len() == 1
}

#[test]
fn square_and_multiply_looks_the_same_for_every_key() {
    for compiler in ["gcc -O2", "clang -O2"] {
        let scratch = scratch();
        build(&scratch, compiler, "modexp.c", "");
        let summary = harden(&scratch, "--strict", "a", "");
        let protected = list(&summary["dual-path"]["protected"]);
        assert!(
            !protected.is_empty() && protected.iter().all(|branch| branch["function"] == "power"),
            "{summary}"
        );

        let [one, other] = ["a", "b"].map(|key| simulate(&scratch, "--region power -- ./program", key));
        assert!(one.1["cycles"] != other.1["cycles"] && one.2 != other.2, "{compiler}");
        assert!(hides_keys(&scratch, "-- out/program", &KEYS), "{compiler}");
        let counted = &scratch.json("stats.json")["defenses"]["dual-path"];
        // One for each bit of the key, and one that probes the processor.
        assert_eq!((&counted["secure_jumps"], &counted["drains"]), (&129.into(), &(3 * 129).into()));
        assert!(!hides_keys(&scratch, "--ignore-hints --region power -- out/program", &KEYS[..2]));
    }
}

#[test]
fn every_shape_of_branch_is_protected_in_a_folder_that_can_move() {
    for compiler in ["gcc -O2", "clang -O2 -fno-plt", "gcc -O0 -no-pie -fno-pic"] {
        let scratch = scratch();
        scratch.succeed(LIBRARY);
        build(&scratch, compiler, "shapes.c", "-L. -lshapes -Wl,-rpath,'$ORIGIN'");
        let summary = harden(&scratch, "--strict", "0", "");
        let reasons =
            list(&summary["dual-path"]["protected"]).iter().map(|it| it["evidence"].as_str().unwrap());
        assert_eq!(
            reasons.collect::<BTreeSet<_>>(),
            ["derived", "observed", "untrained"].into(),
            "{summary}"
        );
        scratch.succeed("mv out moved && ln -s moved out && $TACIT verify moved");
        assert!(!hides_keys(&scratch, "--region main -- ./program", &KEYS[2..]), "{compiler}");
        assert!(hides_keys(&scratch, "--region main -- moved/program", &KEYS), "{compiler}");
        assert!(scratch.succeed("$TACIT inspect out/lib/libshapes.so").contains("stands for the branch at"));
    }
}

#[test]
fn a_changed_library_is_found_behind_another_ones_run_path() {
    let scratch = scratch();
    scratch.write("middle.c", "void branch_in_library(long *, char *); long middle(char *key) { long total = 1; branch_in_library(&total, key); return total; }");
    scratch.write("main.c", "#include <dual-path/key.h>\nlong middle(char *); int main(int argc, char **argv) { char key[32]; read_key(argv[argc - 1], key, 32); show(middle(key)); }");
    scratch.succeed(&format!(
        "{LIBRARY} && mkdir deep && mv libshapes.so deep &&
         cc -shared -fPIC middle.c -Ldeep -lshapes -Wl,-rpath,'$ORIGIN/deep' -o libmiddle.so &&
         cc -I\"$SAMPLES\" main.c ./libmiddle.so -o program"
    ));
    harden(&scratch, "--strict", "a", "");
    assert!(!hides_keys(&scratch, "--region main -- ./program", &KEYS[2..]));
    assert!(hides_keys(&scratch, "--region main -- out/program", &KEYS[2..]));
    let expected = scratch.succeed("./program b.key");
    assert_eq!(scratch.succeed("rm -r deep libmiddle.so && mv out moved && moved/program b.key"), expected);
}

#[test]
fn what_a_region_wrote_is_secret_until_it_is_declassified() {
    for compiler in ["gcc -O2", "clang -O2"] {
        let scratch = scratch();
        build(&scratch, compiler, "big_number.c", "");
        let summary = harden(&scratch, "--strict", "a", "");
        let derived =
            list(&summary["dual-path"]["protected"]).iter().filter(|it| it["evidence"] == "derived");
        assert_eq!(derived.map(|it| it["line"].as_u64().unwrap()).collect::<BTreeSet<_>>(), [33].into());
        assert!(!hides_keys(&scratch, "--region main -- ./program", &KEYS[..2]), "{compiler}");
        assert!(hides_keys(&scratch, "--region main -- out/program", &KEYS), "{compiler}");
    }
}

#[test]
fn a_pointer_that_a_region_chose_is_listed() {
    let scratch = scratch();
    build(&scratch, "cc -O2", "choices.c", "");
    let summary = harden(&scratch, "", "a", "");
    let chosen = support::list(&summary["dual-path"]["chosen"]).iter();
    let chosen = Vec::from_iter(chosen.map(|it| format!("{} {}", it["function"], it["what"])));
    assert_eq!(chosen, [r#""call_chosen" "target""#, r#""read_chosen" "address""#], "{summary:#}");
    assert_eq!(summary["unprotected"].to_string().matches("what a region wrote").count(), 2);
    assert!(!hides_keys(&scratch, "-- out/program", &["0", "1"]));
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn openssl_signs_as_before() {
    let scratch = scratch();
    scratch.succeed(
        "openssl genrsa -out a.pem 1024 && openssl genrsa -out b.pem 1024 &&
         $TACIT harden --defense dual-path --secret-file a.pem --summary summary.json -o out -- openssl dgst -sign a.pem a.key &&
         openssl dgst -sign b.pem b.key > expected && out/openssl dgst -sign b.pem b.key | cmp - expected",
    );
    assert!(!list(&scratch.json("summary.json")["dual-path"]["protected"]).is_empty());
}

#[test]
fn only_the_bytes_at_a_branch_change_and_other_prefixes_are_no_hints() {
    let scratch = scratch();
    // The assembler pads with `2e`, and the header adds both hints' bytes to the program's own code.
    scratch.write("noise.h", r#"__attribute__((constructor)) static void noise(void) { __asm__ volatile(".byte 0x2e, 0x74, 0, 0x2e, 0x90"); }"#);
    build(&scratch, "gcc -O2 -static -include noise.h", "modexp.c", "");
    harden(&scratch, "--strict", "a", "");
    scratch.succeed("objcopy -O binary -j .text program old && objcopy -O binary -j .text out/program new");
    let changed =
        scratch.read("old").into_iter().zip(scratch.read("new")).filter(|(old, new)| old != new).count();
    assert!((1..32).contains(&changed), "{changed}");
    assert!(hides_keys(&scratch, "-- out/program", &KEYS[..2]));
    assert_eq!(scratch.json("stats.json")["defenses"]["dual-path"]["secure_jumps"], 129);
}

#[test]
fn what_cannot_be_protected_is_listed_with_its_line_and_fails_strict() {
    let source = std::fs::read_to_string(sample("dual-path/refused.c")).unwrap();
    let marked = source.lines().zip(1..).filter_map(|(line, number)| {
        Some((number, line.split_once(" /* ")?.1.strip_suffix(" */")?.to_owned()))
    });
    let scratch = scratch();
    build(&scratch, "gcc -O2", "refused.c", "");
    let summary = harden(&scratch, "", "0", "");
    let listed = list(&summary["dual-path"]["unprotected"]).iter();
    let listed = listed.map(|it| (it["line"].as_u64().unwrap(), it["cause"].as_str().unwrap().to_owned()));
    assert_eq!(listed.collect::<BTreeSet<_>>(), marked.collect());
    assert_eq!(scratch.succeed("out/program a.key"), scratch.succeed("./program a.key"));

    let strict = scratch
        .run("$TACIT harden --defense dual-path --strict --secret-file 0.key -o out -- ./program 0.key");
    assert_eq!(strict.status.code(), Some(1));
    assert!(
        text(&strict.stderr).contains("in system_call (refused.c:16): a path makes a system call"),
        "{strict:?}"
    );
}

#[test]
fn bounded_loops_switches_and_calls_through_pointers_look_the_same_for_every_key() {
    for shape in ["loops", "cases", "pointers"] {
        let scratch = scratch();
        scratch.succeed("cc -O2 \"$SAMPLES/constant-time/shapes.c\" -o program");
        let summary = harden(&scratch, "--strict", "a", shape);
        assert!(
            list(&summary["dual-path"]["protected"]).iter().any(|it| it["predicated"] == true),
            "{summary:#}"
        );
        for (folder, expected) in [(".", false), ("out", true)] {
            let runs = KEYS.map(|key| {
                let (printed, _, observations) =
                    simulate(&scratch, &format!("--region main -- {folder}/program {shape}"), key);
                assert_eq!(printed, scratch.succeed(&format!("./program {shape} key")));
                observations
            });
            assert_eq!(runs.iter().all(|run| *run == runs[0]), expected, "{shape} in {folder}");
        }
    }
}

#[test]
fn a_region_that_cannot_finish_stops_with_a_message() {
    let scratch = scratch();
    build(&scratch, "gcc -O2", "stops.c", "");
    harden(&scratch, "--strict", "0", "train");
    scratch.write("c.key", [[0, 1, 1].as_slice(), &[0; 29]].concat());
    for (case, status, message) in [
        ("fault", 2, "the false path of the branch at"),
        ("overflow", 134, "more than its log can hold"),
        ("escape", 134, "left it before its join"),
    ] {
        assert_eq!(
            scratch.succeed(&format!("out/program {case} c.key")),
            scratch.succeed(&format!("./program {case} c.key"))
        );
        let stopped = scratch.run(&format!("$TACIT sim -q --region main -- out/program {case} c.key"));
        let said = text(&stopped.stderr);
        assert!(
            said.starts_with("tacit: ") && said.contains(message) && stopped.stdout.is_empty(),
            "{case}: {said}"
        );
        assert_eq!(stopped.status.code(), Some(status), "{case}: {said}");
    }
    // On the true path, the fault is the program's own.
    assert_eq!(
        scratch.run("$TACIT sim -q --region main -- out/program fault 1.key").status.code(),
        Some(128 + 11)
    );
}

#[test]
fn the_core_has_a_bounded_table_and_a_scratchpad_that_takes_time() {
    let scratch = scratch();
    build(&scratch, "gcc -O2", "nested.c", "");
    harden(&scratch, "--strict", "1", "0 3 b");
    let run =
        |options: &str| simulate(&scratch, &format!("--region measured {options} -- out/program 0 3 b"), "a");
    let (usual, narrow) = (run(""), run("--set dual_path.scratchpad_bytes_per_cycle=8"));
    let figure = |statistics: &Value, name: &str| statistics["defenses"]["dual-path"][name].as_u64().unwrap();
    assert_eq!(figure(&usual.1, "deepest_nesting"), 3);
    assert!(figure(&narrow.1, "scratchpad_cycles") > 5 * figure(&usual.1, "scratchpad_cycles"));
    assert!(narrow.1["cycles"].as_u64() > usual.1["cycles"].as_u64());
    scratch.refuse(
        "$TACIT sim -q --set dual_path.table_entries=2 -- out/program 0 3 b a.key",
        "table's 2 entries",
    );
    // Regions have their effect outside the timed part too.
    assert_eq!(simulate(&scratch, "--region exit -- out/program 0 3 b", "a").0, usual.0);
}

#[test]
fn threads_signals_and_exceptions_work_as_before() {
    let scratch = scratch();
    build(&scratch, "g++ -O2", "concurrent.cc", "-pthread");
    let summary = harden(&scratch, "", "a", "");
    assert!(!list(&summary["dual-path"]["protected"]).is_empty(), "{summary}");
    assert_eq!(scratch.succeed("out/program b.key long"), scratch.succeed("./program b.key long"));
}

/// Returns whether the program leaks, and `harden` says that it protects all of it.
fn check_generated(seed: u64) -> bool {
    const COMPILERS: [&str; 7] = [
        "gcc -O2",
        "clang -O2",
        "gcc -O3 -mavx2",
        "clang -Os",
        "gcc -O1 -no-pie -fno-pic",
        "gcc -Os",
        "clang -O0",
    ];
    let (scratch, compiler) = (scratch(), COMPILERS[seed as usize % COMPILERS.len()]);
    eprintln!("seed {seed}, {compiler}");
    scratch.write("program.c", generator::program(seed, generator::Leaks::Branches));
    scratch.succeed(&format!("{compiler} -g -w -I\"$SAMPLES\" program.c -o program"));
    let summary = harden(&scratch, "", "a", "");
    let is_hidden = hides_keys(&scratch, "--region main -- out/program", &KEYS);
    let unprotected = list(&summary["unprotected"]);
    unprotected.iter().for_each(|line| eprintln!("  {line}"));
    assert!(is_hidden || !unprotected.is_empty(), "seed {seed} leaks: {summary}");
    unprotected.is_empty() && !hides_keys(&scratch, "--region main -- ./program", &KEYS[1..])
}

#[test]
fn generated_programs_keep_their_results_and_hide_their_keys() {
    assert!((0..7).filter(|&seed| check_generated(seed)).count() >= 5);
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn many_generated_programs_keep_their_results_and_hide_their_keys() {
    let first = std::env::var("TACIT_SEED").map_or(7, |seed| seed.parse().unwrap());
    let protected = (first..first + 100).filter(|&seed| check_generated(seed)).count();
    println!("{protected} of 100 programs leak, and are protected in full");
    assert!(protected >= 70);
}

/// Hardens `command` from a profile of its input `a`, checks that each branch at which `b` parts from that is listed, and
/// returns the summary's part on dual-path with those branches. `INPUT` stands for the input's name.
fn listed_partings(scratch: &Scratch, secret: &str, command: &str) -> (Value, Vec<Value>) {
    let [a, b] = ["a", "b"].map(|name| command.replace("INPUT", name));
    scratch.succeed(&format!(
        "$TACIT analyze --cpu-level avx2 --secret-file {secret} -o profile -- {a} &&
         $TACIT harden --defense dual-path --profile profile --summary summary.json -o out &&
         $TACIT trace -o a.trace -- {a} >output && $TACIT trace -o b.trace -- {b} >output"
    ));
    scratch.run("$TACIT diff -o diff.json a.trace b.trace");
    let summary = scratch.json("summary.json")["dual-path"].take();
    let partings = list(&scratch.json("diff.json")["partings"]).to_vec();
    for parting in &partings {
        let mut listed =
            ["protected", "unprotected", "suspected"].into_iter().flat_map(|key| list(&summary[key]));
        assert!(listed.any(|it| it["offset"] == parting["offset"]), "{command}: {parting}");
    }
    (summary, partings)
}

#[test]
fn a_secret_count_is_suspected_behind_a_pointer_and_in_the_c_library() {
    let scratch = scratch();
    build(&scratch, "cc -O2", "aftermath.c", "");
    for (name, count) in [("a.key", 3), ("b.key", 30)] {
        scratch.write(name, Vec::from_iter((1..=32).map(|index| u8::from(index != count))));
    }
    let (summary, partings) = listed_partings(&scratch, "a.key", "./program INPUT.key");
    assert!(partings.iter().any(|it| it["function"] == "report"), "{partings:?}");
    assert!(partings.iter().any(|it| it["module"] == "libc.so.6"), "{partings:?}");
    let own = list(&summary["suspected"]).iter().filter(|it| it["module"] == "program");
    assert_eq!(BTreeSet::from_iter(own.map(|it| it["function"].as_str().unwrap())), ["report"].into());
}

/// Writes `a.jpg` and `b.jpg`, of so many pixels on each side, and returns the scan data of the first as a secret.
fn write_images(scratch: &Scratch, side: u32, sample: impl Fn(u32, u32) -> u32) -> String {
    for (name, step) in [("a", 7), ("b", 29)] {
        let pixels = (0..side * side * 3).map(|index| sample(index, step) as u8);
        scratch.write("image.ppm", Vec::from_iter(format!("P6 {side} {side} 255\n").bytes().chain(pixels)));
        scratch.succeed(&format!("cjpeg image.ppm > {name}.jpg"));
    }
    let image = scratch.read("a.jpg");
    let scan = image.windows(2).position(|marker| marker == [0xff, 0xda]).unwrap() + 14..image.len() - 2;
    format!("a.jpg:{scan:?}")
}

/// Half of it is black, and it has under 256 colours.
fn stripes(index: u32, step: u32) -> u32 {
    index % 96 / 48 * index * step / 8
}

#[test]
fn djpeg_gives_the_same_pixels_and_every_branch_that_parts_two_images_is_listed() {
    let scratch = scratch();
    let secret = write_images(&scratch, 32, stripes);
    scratch.succeed(&format!(
        "$TACIT harden --defense dual-path --secret-file {secret} --summary summary.json -o out -- djpeg a.jpg"
    ));
    for format in ["-pnm", "-gif", "-bmp"] {
        scratch.succeed(&format!(
            "djpeg {format} b.jpg > expected && out/djpeg {format} b.jpg | cmp - expected"
        ));
    }
    scratch.succeed("$TACIT sim -q --stats stats.json -- out/djpeg -bmp b.jpg | cmp - expected");
    assert!(scratch.json("stats.json")["defenses"]["dual-path"]["secure_jumps"].as_u64() > Some(1));
    let summary = &scratch.json("summary.json")["dual-path"];
    let is_given_up = |it: &Value| it["reason"].as_str().unwrap().contains("hundreds of times slower");
    assert!(list(&summary["unprotected"]).iter().any(|it| it["cause"] == "loop" && is_given_up(it)));

    for format in ["-pnm", "-gif"] {
        assert!(listed_partings(&scratch, &secret, &format!("djpeg {format} INPUT.jpg")).1.len() > 4);
    }
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn djpeg_keeps_its_pixels_on_the_model_and_its_partings_listed_in_every_format() {
    // Both files of noise take several reads.
    let noise = |index: u32, step: u32| (index * step).wrapping_mul(index).wrapping_mul(0x9e37_79b1) >> 24;
    for (side, sample) in [(32, stripes as fn(u32, u32) -> u32), (128, noise)] {
        let scratch = scratch();
        let secret = write_images(&scratch, side, sample);
        for format in ["-pnm", "-bmp", "-gif -onepass", "-gif"] {
            assert!(listed_partings(&scratch, &secret, &format!("djpeg {format} INPUT.jpg")).1.len() > 4);
            scratch.succeed(&format!(
                "djpeg {format} b.jpg > expected && out/djpeg {format} b.jpg | cmp - expected"
            ));
            if side == 32 {
                scratch.succeed(&format!("$TACIT sim -q -- out/djpeg {format} b.jpg | cmp - expected"));
            }
        }
    }
}

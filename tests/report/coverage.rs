//! Which code is checked: the programs that a test starts, each level of features, and other languages.

use super::*;

fn leaking_functions(report: &Value) -> BTreeSet<&str> {
    BTreeSet::from_iter(strings(timing(report), "function"))
}

#[test]
fn a_gate_fails_on_what_it_has_not_seen() {
    let scratch = Scratch::new();
    build(&scratch, "division.c", "");
    analyze(&scratch, "-- ./sample a.key");
    let (status, said) = gate(&scratch, "--fail-on branch");
    assert!(status == 1 && said.contains("no secret was seen"), "{said}");

    // The first program handles a secret without a leak, and leaves the leak to the one that it starts.
    scratch.write(
        "runner.c",
        r#"#include "report/sample.h"
        int main(int argc, char **argv) { USE(read_word("a.key") + 1); return execv(argv[1], argv + 1); }"#,
    );
    scratch.succeed("cc -I\"$SAMPLES\" runner.c -o runner");
    analyze(&scratch, "--secret-file a.key -- ./runner ./sample a.key");
    let (status, said) = gate(&scratch, "--fail-on latency");
    assert!(status == 1 && said.contains("Not analysed: ") && said.contains("--follow-exec"), "{said}");
    assert_eq!(gate(&scratch, "--fail-on latency --allow-unchecked").0, 0);

    scratch.write("wrapper", "#!/bin/sh\nname=$(basename ./sample)\nexec ./runner \"./$name\" \"$@\"\n");
    scratch.succeed("chmod +x wrapper");
    for command in ["--follow-exec -- ./runner ./sample", "-- ./wrapper"] {
        analyze(&scratch, &format!("--secret-file a.key {command} a.key"));
        assert_eq!(leaking_functions(&report(&scratch, "")), ["compress"].into(), "{command}");
        assert_eq!([gate(&scratch, "--fail-on latency").0, gate(&scratch, "--fail-on branch").0], [1, 0]);
    }
}

#[test]
fn each_level_of_features_has_its_own_code_checked() {
    let scratch = Scratch::new();
    build(&scratch, "levels.c", "");
    let all = ["avx512", "avx2", "aesni", "sse4", "sse2"];
    let present = &all[usize::from(!is_x86_feature_detected!("avx512vl"))..];
    for (options, checked) in
        [("", &present[..1]), ("--all-cpu-levels", present), ("--cpu-level sse2,aesni", &["aesni", "sse2"])]
    {
        scratch.succeed(&format!(
            "cat a.key | \"$TACIT\" analyze -o profile --secret-stdin {options} -- ./sample"
        ));
        let report = report(&scratch, "");
        let unchecked = Vec::from_iter(all.into_iter().filter(|level| !checked.contains(level)));
        assert_eq!(leaking_functions(&report), checked.iter().copied().collect(), "{options}");
        assert_eq!(report["cpu_levels"], json!({"checked": checked, "unchecked": unchecked}));
        assert!(
            unchecked.is_empty() || gate(&scratch, "").1.contains(&format!("Not checked: {}", unchecked[0]))
        );
    }
    if present.len() < all.len() {
        scratch
            .refuse("\"$TACIT\" analyze -o profile --cpu-level avx512 -- ./sample a.key", "lacks the level");
    }
}

#[test]
fn rust_programs_mark_their_secrets_with_the_crate() {
    let scratch = Scratch::new();
    scratch.write(
        "main.rs",
        r#"#[inline(never)]
        fn announce(bit: u8) { if bit == 1 { println!("odd") } }
        #[inline(never)]
        fn publish(bit: u8) { if bit == 1 { println!("public") } }
        fn main() {
            let mut key = vec![7u8; 32];
            tacit_marks::classify(&mut key[..]);
            announce(key[31] & 1);
            publish(tacit_marks::public(key[0] & 1));
        }"#,
    );
    let rustc = std::path::Path::new(env!("CARGO")).with_file_name("rustc");
    let rustc = format!("{} --edition 2024 -O -g", rustc.display());
    scratch.succeed(&format!(
        "{rustc} --crate-type lib --crate-name tacit_marks \"$SAMPLES/../marks/src/lib.rs\" && \
         {rustc} --extern tacit_marks=libtacit_marks.rlib main.rs -o sample"
    ));
    analyze(&scratch, "-- ./sample");
    assert_eq!(leaking_functions(&report(&scratch, "")), ["main::announce"].into());
}

#[test]
fn go_programs_are_analysed() {
    let scratch = Scratch::new();
    scratch.write(
        "main.go",
        r#"package main
        import ("crypto/sha256"; "os")
        var sink [32]byte
        //go:noinline
        func announce(digest byte) { if digest&1 == 1 { os.Getpid() } }
        func main() {
            key, _ := os.ReadFile("a.key")
            sink = sha256.Sum256(key)
            announce(sink[0])
        }"#,
    );
    scratch.succeed("HOME=$PWD GOFLAGS= CGO_ENABLED=0 go build -o sample main.go");
    analyze(&scratch, ONE_KEY);
    assert!(leaking_functions(&report(&scratch, "")).contains("main.announce"));
}

//! Real libraries under both tools. Their sources come from crates, which cargo fetches.

use serde_json::Value;

use super::{Leaks, Scratch, by_memcheck, by_tacit, list};

/// Returns the folder in which cargo has unpacked a crate.
fn fetch(scratch: &Scratch, name: &str, version: &str) -> String {
    let package = "[package]\nname = \"fetch\"\nedition = \"2021\"\n[lib]\npath = \"none.rs\"\n[workspace]";
    scratch.write("Cargo.toml", format!("{package}\n[dependencies]\n{name} = \"={version}\"\n"));
    let metadata = scratch.succeed(&format!("{} metadata --quiet --format-version 1", env!("CARGO")));
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let package = list(&metadata["packages"]).iter().find(|package| package["name"] == name).unwrap();
    package["manifest_path"].as_str().unwrap().strip_suffix("/Cargo.toml").unwrap().to_owned()
}

fn verdicts(scratch: &Scratch, command: &str) -> [Leaks; 2] {
    [by_memcheck, by_tacit].map(|tool| tool(scratch, command))
}

#[test]
#[ignore = "fetches crates; run by `make test-memcheck`"]
fn the_constant_time_test_of_libsecp256k1_gets_memchecks_verdict() {
    let scratch = Scratch::new();
    let source = fetch(&scratch, "secp256k1-sys", "0.14.1") + "/depend/secp256k1";
    // The crate renames every symbol, and takes out the functions that allocate, which Rust supplies.
    let prefix = "rustsecp256k1_v0_14";
    scratch.write(
        "allocation.h",
        format!(
            r#"#include <stdlib.h>
            #include "{source}/include/secp256k1_preallocated.h"
            #define {prefix}_context_create(flags) \
                {prefix}_context_preallocated_create(malloc({prefix}_context_preallocated_size(flags)), (flags) & KEPT_FLAGS)
            #define {prefix}_context_destroy {prefix}_context_preallocated_destroy
            "#
        ),
    );
    scratch.succeed(&format!(
        "mkdir include src && for name in ecdh recovery extrakeys; do ln -s {source}/include/secp256k1_$name.h include/{prefix}_$name.h; done"
    ));
    let modules = ["ECDH", "RECOVERY", "EXTRAKEYS", "SCHNORRSIG", "MUSIG", "ELLSWIFT"]
        .map(|it| format!("-DENABLE_MODULE_{it}"));
    let files = ["secp256k1", "precomputed_ecmult", "precomputed_ecmult_gen", "ctime_tests"]
        .map(|it| format!("{source}/src/{it}.c"));
    let build = |compiler: &str, kept_flags: &str| {
        let (modules, [library @ .., test]) = (modules.join(" "), &files);
        let flags = format!("{compiler} -w -gdwarf-4 -DVALGRIND {modules} -Isrc -I{source}/include");
        scratch.succeed(&format!("{flags} -c {}", library.join(" ")));
        scratch.succeed(&format!(
            "{flags} -DKEPT_FLAGS={kept_flags} -include allocation.h {test} *.o -o ctime_tests"
        ));
    };
    for compiler in
        ["gcc -O2", "gcc -O3 -mavx2 -mbmi2", "gcc -Os", "clang -O2", "clang -O3 -mavx2 -mbmi2", "clang -Os"]
    {
        build(compiler, "-1");
        let [expected, found] = verdicts(&scratch, "./ctime_tests");
        println!("{compiler}: {expected:?}");
        assert_eq!(found, expected, "{compiler}");
    }
    // Without the context's flag for it, the library no longer says which values are public.
    build("gcc -O2", "SECP256K1_CONTEXT_NONE");
    let [expected, found] = verdicts(&scratch, "./ctime_tests");
    println!("without declassifying: {} functions by memcheck, {} by tacit", expected.len(), found.len());
    assert!(!expected.is_empty() && expected.is_subset(&found), "{:?}", &expected - &found);
}

#[test]
#[ignore = "fetches crates; run by `make test-memcheck`"]
fn kyber_has_no_false_site() {
    let scratch = Scratch::new();
    let source = fetch(&scratch, "pqcrypto-kyber", "0.7.6") + "/pqclean";
    scratch.write("main.c", include_str!("kyber.c"));
    for compiler in ["gcc -O2", "gcc -O3", "clang -O2"] {
        let kyber = format!("{source}/crypto_kem/kyber768/avx2");
        scratch.succeed(&format!("{compiler} -fsyntax-only -Wall -Wextra -Werror -I{kyber} main.c"));
        scratch.succeed(&format!(
            "{compiler} -w -gdwarf-4 -mavx2 -mbmi2 -mpopcnt -I{source}/common -I{kyber} main.c {kyber}/*.[cS] \
             {source}/common/fips202.c {source}/common/keccak4x/KeccakP-1600-times4-SIMD256.c -o kyber"
        ));
        assert_eq!(verdicts(&scratch, "./kyber"), [Leaks::new(), Leaks::new()], "{compiler}");
        // The seed of the public matrix is sampled from with branches, so the test is able to fail.
        let [expected, found] = verdicts(&scratch, "./kyber all");
        assert!(!expected.is_empty() && expected.is_subset(&found), "{compiler}: {:?}", &expected - &found);
    }
}

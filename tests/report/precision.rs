//! What is a finding and what is none: bits, public values, masks, tables and sizes.

use super::*;

#[test]
fn public_bits_raise_no_alarm_and_secret_ones_do() {
    let scratch = Scratch::new();
    for compiler_flags in ["", "-O1", "-Os"] {
        build(&scratch, "bits.c", compiler_flags);
        analyze(&scratch, ONE_KEY);
        assert_leaks_as_marked(&report(&scratch, ""), "bits.c");
    }
}

#[test]
fn a_secret_size_is_a_finding_of_the_function_that_passes_it_on() {
    let scratch = Scratch::new();
    build(&scratch, "bits.c", "");
    analyze(&scratch, "--secret-file a.key -- ./sample a.key sizes");
    let report = report(&scratch, "--kinds address");
    for function in ["on_heap", "to_kernel"] {
        let mentions = |finding: &&Value| finding.to_string().contains(function);
        assert_eq!(list(&report["findings"]).iter().filter(mentions).count(), 1, "{function}");
    }
}

#[test]
fn opmasks_are_followed_lane_by_lane() {
    let scratch = Scratch::new();
    build(&scratch, "opmasks.c", "-mavx512f -mavx512bw -mavx512vl");
    if !is_x86_feature_detected!("avx512vl") {
        return println!(
            "Skipped: this processor lacks AVX-512. `make test-avx512` emulates one that has it."
        );
    }
    analyze(&scratch, ONE_KEY);
    assert_leaks_as_marked(&report(&scratch, ""), "opmasks.c");
}

#[test]
fn a_value_that_is_compiled_in_is_found() {
    let scratch = Scratch::new();
    let key = "{0x9c, 0x4b, 0x33, 0x79, /* half */ 0x2d, 0x51, 0x7a, 0x37}";
    scratch.write("key.hex", format!("// the test key\r\n{key};\r\n"));
    scratch.write(
        "main.c",
        format!("const volatile char key[] = {key}; int sink; int main() {{ if (key[3] & 1) sink++; }}"),
    );
    scratch.succeed("cc -g -w main.c -o sample");
    analyze(&scratch, "--secret-value key.hex -- ./sample");
    assert_eq!(strings(timing(&report(&scratch, "")), "function"), ["main"]);
}

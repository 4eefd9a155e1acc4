//! What decides the exit status: kinds, required functions, suppressions and baselines.

use super::*;

#[test]
fn fail_on_and_require_secret_decide_the_status() {
    let scratch = assorted();
    scratch.write("timing", "branch,address,latency\n");
    for (options, status) in [
        ("", 0),
        ("--fail-on latency", 1),
        ("--fail-on branch,address,latency --suppress timing", 0),
        ("--fail-on branch --fail-on collision --suppress timing", 1),
        ("--require-secret swap_if --require-secret substitute --require-secret main", 0),
        ("--require-secret tail_call --require-secret parse_key", 0),
        ("--require-secret public_work", 1),
        ("--require-secret getaddrinfo", 1),
    ] {
        let (found, said) = gate(&scratch, options);
        assert_eq!((found, said.contains("Failed: ")), (status, status == 1), "{options}: {said}");
    }
    analyze(&scratch, "-- ./sample a.key b.key");
    assert_eq!(gate(&scratch, "--require-secret swap_if").0, 1);
    analyze(&scratch, "-- true");
    assert!(gate(&scratch, "--fail-on all -o report.html").1.contains("nothing was checked"));
}

#[test]
fn suppressions_match_by_name_and_unused_ones_are_reported() {
    let scratch = assorted();
    let suppressed = |rules: &[u8]| {
        scratch.write("rules", rules);
        let report = report(&scratch, "--suppress rules");
        let timing = list(&report["suppressed"]).iter().filter(|it| it["kind"] != "collision");
        let functions = BTreeSet::from_iter(strings(timing, "function"));
        (Vec::from_iter(functions).join(" "), list(&report["unused_suppressions"]).len())
    };
    for (rules, functions, unused) in [
        ("all function:s[ck]*", "scale skip_space", 0),
        ("address file:report/assorted.c", "pem_header substitute", 0),
        ("latency module:sam*\nlatency module:libc.so.6", "scale", 1),
        ("all under:pem_header", "compare pem_header", 0),
        ("branch part:assertion\nbranch function:gone", "check_range", 1),
        ("branch part:algorithm max:1", "", 0),
    ] {
        assert_eq!(suppressed(rules.as_bytes()), (functions.to_owned(), unused), "{rules}");
    }
    let untidy = "\u{feff}# known\r\n\r\n  Latency\tfunction:'scale'  # why\r\nbranch function:compare";
    let utf16: Vec<u8> = untidy.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for rules in [untidy.as_bytes(), &utf16] {
        assert_eq!(suppressed(rules), ("compare scale".to_owned(), 0));
    }
    scratch.write("rules", "\nbranch function:gone\n");
    assert!(
        gate(&scratch, "--suppress rules").1.contains("Unused suppression: rules:2: branch function:gone")
    );
}

#[test]
fn a_baseline_survives_a_rebuild_and_fails_on_new_leaks() {
    let scratch = assorted();
    assert_eq!(gate(&scratch, "--write-baseline known").0, 0);
    assert_eq!(report(&scratch, "--suppress known --fail-on all")["findings"], json!([]));

    build(&scratch, "assorted.c", "-O3 -no-pie -falign-functions=256");
    analyze(&scratch, TWO_KEYS);
    assert_eq!(report(&scratch, "--suppress known")["findings"], json!([]));

    build(&scratch, "assorted.c", "-DNEW_LEAKS");
    analyze(&scratch, TWO_KEYS);
    let report = report(&scratch, "--suppress known");
    assert_eq!(strings(timing(&report), "function"), ["compare", "compare", "main"]);
    let (status, said) = gate(&scratch, "--suppress known --fail-on branch");
    assert!(status == 1 && said.contains("now matches 2 places"), "{said}");
}

#[test]
fn a_baseline_accepts_no_new_caller_of_a_known_leak() {
    let scratch = Scratch::new();
    let status_with = |flags: &str| {
        build(&scratch, "callers.c", &format!("-fno-builtin {flags}"));
        analyze(&scratch, "--all-cpu-levels -- ./sample");
        gate(&scratch, "--fail-on branch,address --suppress known")
    };
    scratch.write("known", "");
    assert_eq!(status_with("").0, 1);
    gate(&scratch, "--write-baseline accepted");
    scratch.succeed("mv accepted known");
    for flags in ["", "-O0", "-Os"] {
        let (status, said) = status_with(flags);
        assert_eq!(status, 0, "{flags}: {said}");
    }
    let (status, said) = status_with("-DNEW_CALLER");
    let open =
        Vec::from_iter(timing(&report(&scratch, "--suppress known")).into_iter().map(Value::to_string))
            .concat();
    assert!(status == 1 && open.contains("check_tag") && !open.contains("self_test"), "{said}");
    assert_eq!(status_with("-DSECOND_CALL").0, 1);
}

#[test]
fn suppressions_take_lines_callers_and_the_spellings_that_people_use() {
    let scratch = Scratch::new();
    build(&scratch, "callers.c", "-O1 -fno-builtin");
    analyze(&scratch, "-- ./sample");
    for (rule, matches) in [
        ("branch, address function:look_up()", true),
        ("address file:./callers.c", true),
        ("address file:callers.c:13", true),
        ("address file:callers.c:12", false),
        ("address file:report/callers.c line:10-14", true),
        ("address by:self_test by:main", true),
        ("address by:callers.c:17", true),
        ("address by:main", false),
        ("address by:... by:main", true),
    ] {
        scratch.write("rules", rule);
        let report = report(&scratch, "--suppress rules");
        assert_eq!(strings(list(&report["suppressed"]), "function").contains(&"look_up"), matches, "{rule}");
    }
}

#[test]
fn kinds_shorten_the_report_and_not_the_gate() {
    let scratch = assorted();
    let whole = report(&scratch, "");
    let (leaks, all) = (timing(&whole).len(), list(&whole["findings"]).len());
    let said = gate(&scratch, "").1;
    assert!(said.contains(&format!("{leaks} timing leaks and {} collisions", all - leaks)), "{said}");
    assert_eq!(list(&report(&scratch, "--kinds branch,address,latency")["findings"]).len(), leaks);
    assert_eq!(gate(&scratch, "--kinds branch --fail-on latency").0, 1);
}

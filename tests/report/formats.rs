//! What each format must hold, and must not.

use super::*;

const HOSTILE_NAME: &str =
    "</script><img src=x onerror=document.title='owned'>\x1b[2J\u{9b}\u{202e}[a](b){0}\n\"#";

/// The profile of a program whose leaking function and source file have names that try to be markup.
fn hostile() -> Scratch {
    let scratch = Scratch::new();
    build(&scratch, "assorted.c", "-fdebug-prefix-map=\"$SAMPLES\"='/<b>bold &amp; 100%/'");
    let mut rename = scratch.shell("objcopy --redefine-sym \"scale=$(echo \"$NAME\" | tr = :)\" sample");
    assert!(rename.env("NAME", HOSTILE_NAME).status().unwrap().success());
    analyze(&scratch, TWO_KEYS);
    scratch
}

#[test]
fn names_from_the_binary_stay_text() {
    let scratch = hostile();
    let [plain, json, sarif, html] =
        FORMATS.map(|format| gate(&scratch, &format!("--all --format {format}")).1);
    for output in [&plain, &json, &sarif, &html] {
        assert!(output.contains("onerror") && !output.contains(|it: char| it.is_control() && it != '\n'));
    }
    assert!(plain.contains(r"\u{1b}[2J\u{9b}\u{202e}[a](b){0}\n"));
    assert!(!html.contains("<img") && !html.contains("<b>bold") && !html.contains('\u{202e}'));
    assert_eq!(html.matches("</script>").count(), 1);
    timing_in(&serde_json::from_str(&json).unwrap(), &HOSTILE_NAME.replace('=', ":"));
    assert!(
        sarif.contains(r"\\[a\\](b){{0}}") && sarif.contains("file:///%3Cb%3Ebold%20%26amp%3B%20100%25/")
    );

    gate(&scratch, "--write-baseline known");
    assert_eq!(report(&scratch, "--suppress known")["findings"], json!([]));
}

#[test]
fn sarif_has_a_result_for_each_finding() {
    let scratch = Scratch::new();
    scratch.succeed("cp \"$SAMPLES\"/report/* . && cc -O2 -g division.c -o sample");
    analyze(&scratch, ONE_KEY);
    gate(&scratch, "-o log.sarif");
    let (log, report) = (scratch.json("log.sarif"), report(&scratch, ""));
    let (run, results) = (&log["runs"][0], list(&log["runs"][0]["results"]));
    assert_eq!(log["version"], "2.1.0");
    assert_eq!(strings(results, "ruleId"), strings(list(&report["findings"]), "kind"));
    assert_eq!(
        run["tool"]["driver"]["rules"][results[0]["ruleIndex"].as_u64().unwrap() as usize]["id"],
        "latency"
    );
    let place = &results[0]["locations"][0]["physicalLocation"];
    assert_eq!(place["artifactLocation"], json!({"uri": "division.c", "uriBaseId": "SRCROOT"}));
    assert_eq!(place["region"]["startLine"], report["findings"][0]["line"]);
    assert_eq!(list(&results[0]["stacks"][0]["frames"]).len(), 2);
}

#[test]
fn no_output_holds_a_key() {
    let scratch = assorted();
    FORMATS
        .iter()
        .for_each(|it| _ = gate(&scratch, &format!("--all --format {it} -o {it} --write-baseline known")));
    let compiled_in = 0x7a51_2d79_334b_9c77_u64.to_le_bytes();
    for name in FORMATS.into_iter().chain(["profile", "known"]) {
        let stored = scratch.read(name);
        assert!(name == "profile" || text(&stored).contains("compiled_in"), "{name}");
        [&KEY_A[..], &compiled_in].iter().for_each(|secret| assert_holds_no_secret(name, &stored, secret));
    }
    assert!(text(&scratch.read("text")).contains("<constant>"));
    assert_eq!(scratch.path("html").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
#[ignore = "needs Chromium; run by `make test-long`"]
fn the_page_filters_in_a_browser() {
    let scratch = hostile();
    gate(&scratch, "-o page.html");
    let total = list(&report(&scratch, "")["findings"]).len();
    // Chromium refuses to run as root inside its sandbox.
    let sandbox = if scratch.succeed("id -u").trim() == "0" { "--no-sandbox" } else { "" };
    for (filters, shown) in
        [("", total), ("kinds=branch", 4), ("kinds=branch&part=parsing", 1), ("words=sbox-absent", 0)]
    {
        let page = scratch.succeed(&format!(
            "HOME=$PWD chromium --headless --disable-gpu --disable-quic {sandbox} --disable-background-networking \
             --disable-component-update --disable-sync --no-first-run --dump-dom \"file://$PWD/page.html#{filters}\""
        ));
        assert!(page.contains(&format!(">{shown} of {total} shown<")), "{filters}");
        assert!(page.contains("<title>Tacit report") && !page.contains("<img"));
    }
}

#[test]
fn sarif_keeps_to_githubs_limits_and_says_so() {
    const LEAKS: usize = 5100;
    let scratch = Scratch::new();
    let main =
        format!("int main() {{ tacit_classify((void *)&key, 4);\n{} }}", "sink = key;\n".repeat(LEAKS));
    scratch.write("main.c", format!("#include \"tacit.h\"\nvolatile int key, sink;\n{main}"));
    scratch.succeed("cc -g -I\"$SAMPLES\" main.c -o sample");
    analyze(&scratch, "-- ./sample");
    let said = gate(&scratch, "--format sarif").1;
    let log: Value = serde_json::from_str(&said).unwrap();
    let results = list(&log["runs"][0]["results"]);
    let prints =
        results.iter().map(|it| it["partialFingerprints"]["primaryLocationLineHash"].as_str().unwrap());
    assert_eq!((results.len(), BTreeSet::from_iter(prints).len()), (5000, 5000));
    assert!(said.len() < 10_000_000 && said.contains("the last 100 findings"));
}

#[test]
fn the_source_line_is_shown_and_tells_who_made_a_branch() {
    let scratch = Scratch::new();
    scratch.write(
        "main.c",
        "#include \"tacit.h\"\nint key, low, high, sink;\n\
         void selects(void) {\n    sink = key<3 ? low : high;\n}\n\
         void branches(void) {\n    if (key) sink++;\n}\n\
         int main() { tacit_classify(&key, 4); selects(); branches(); }\n",
    );
    scratch.succeed("cc -O0 -g -I\"$SAMPLES\" main.c -o sample");
    analyze(&scratch, "-- ./sample");
    let report = report(&scratch, "");
    let blames_compiler = |function| timing_in(&report, function)["detail"].to_string().contains("compiler");
    assert_eq!(["selects", "branches"].map(blames_compiler), [true, false]);
    assert!(gate(&scratch, "--format html").1.contains("sink = key&lt;3 ? low : high;"));
}

//! `tacit compare` and `tacit sweep`, which run the other commands many times.

mod support;

use serde_json::Value;
use support::{KEY_A, KEY_B, Scratch, assert_holds_no_secret, list, text};

/// Branches on its key in `work`, and overwrites a word with key bits. It prints random bytes if asked.
const PROGRAM: &str = r#"
    #include <fcntl.h>
    #include <stdio.h>
    #include <sys/random.h>
    #include <time.h>
    #include <unistd.h>
    static unsigned char key[32];
    static volatile unsigned long total, bit;
    __attribute__((noinline)) void work(void) {
        for (int i = 0; i < 32; i++) {
            bit = key[i] & 2;
            if (key[i] & 1) total = total * 3 + i;
        }
    }
    int main(int argc, char **argv) {
        if (read(argv[1][0] == '-' ? 0 : open(argv[1], O_RDONLY), key, 32) != 32) return 1;
        work();
        unsigned long extra[2] = {total};
        if (argc > 2) getrandom(extra, sizeof extra, 0), extra[1] = clock();
        fwrite(extra, 1, sizeof extra, stdout);
    }"#;

fn with_program() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("program.c", PROGRAM);
    scratch.succeed("cc -O2 -w program.c -o program");
    scratch
}

fn row<'a>(comparison: &'a Value, name: &str) -> &'a Value {
    list(&comparison["defenses"]).iter().find(|row| row["name"] == name).unwrap()
}

#[test]
fn each_defence_is_applied_measured_and_checked() {
    let scratch = with_program();
    scratch.write("a longer name", KEY_B);
    scratch.succeed("\"$TACIT\" compare --secret-file a.key --other-secret 'a longer name' --region work -o result.json -- ./program a.key");
    let comparison = scratch.json("result.json");
    assert_eq!(comparison["leaks"]["branch"], 1, "{comparison:#}");
    for row in list(&comparison["defenses"]) {
        assert!(row["output"] == "same" && row["simulated_slowdown"].as_f64().unwrap() > 0.0, "{row:#}");
        assert_eq!(
            row["native_slowdown"].is_number(),
            ["mask", "constant-time", "constant-time,mask"].contains(&row["name"].as_str().unwrap()),
            "{row:#}"
        );
    }
    let (mask, dual_path) = (row(&comparison, "mask"), row(&comparison, "dual-path"));
    assert!(mask["left"]["collision"] == 0 && mask["left"]["branch"] == 1, "{mask:#}");
    assert_eq!(mask["checks"][0]["verdict"], "hidden", "{mask:#}");
    assert!(
        dual_path["closes"]["branch"] == 1 && dual_path["checks"][0]["verdict"] == "closed",
        "{dual_path:#}"
    );
    for check in ["constant-time", "constant-time,mask"]
        .iter()
        .flat_map(|name| list(&row(&comparison, name)["checks"]))
    {
        assert_eq!(check["verdict"], "closed", "{check:#}");
    }
    for name in ["--memory wait", "--memory poison", "non-transient, --memory poison"] {
        let check = &row(&comparison, name)["checks"][0];
        assert!(check["view"] == "bus" && check["sites_after"] == 0, "{name}: {check:#}");
        let check = &row(&comparison, name)["checks"][1];
        assert!(check["view"] == "ciphertexts" && check["verdict"] == "closed", "{name}: {check:#}");
    }
    assert_holds_no_secret("result.json", &scratch.read("result.json"), KEY_A);
    assert_eq!(scratch.succeed("ls tmp"), "");
}

#[test]
fn random_output_is_compared_on_the_model() {
    let scratch = with_program();
    scratch.succeed("mv program '<b>program'; cat a.key | \"$TACIT\" compare --secret-stdin --no-secret-random --region work -o page.html -- './<b>program' - random");
    let page = text(&scratch.read("page.html"));
    assert!(
        page.contains("compared on the model alone")
            && page.contains("x native")
            && page.contains("x simulated"),
        "{page}"
    );
    assert_eq!(page.matches("<td>same</td>").count(), 12, "{page}");
    assert!(page.contains("&lt;b&gt;program") && !page.contains("<b>"));
}

#[test]
fn a_check_that_cannot_run_is_named_and_does_not_pass() {
    let scratch = with_program();
    // The model has no `ioprio_get`.
    scratch.write("program.c", PROGRAM.replace("work();", "work(); syscall(252, 1, 0);"));
    scratch.succeed("cc -O2 -w program.c -o program");
    let compare = |more| {
        scratch
            .run(&format!("\"$TACIT\" compare --secret-file a.key {more} -o result.json -- ./program a.key"))
    };
    assert_eq!(compare("--other-secret b.key").status.code(), Some(1));
    let comparison = scratch.json("result.json");
    let dual_path = row(&comparison, "dual-path");
    assert!(dual_path["output"] == "same" && dual_path["unchecked"][0] == "core", "{dual_path:#}");
    assert!(row(&comparison, "--memory wait")["skipped"].is_string(), "{comparison:#}");
    assert!(compare("").status.success());
}

#[test]
fn bad_comparisons_are_refused() {
    let scratch = with_program();
    let cases = [
        ("--secret-file a.key --other-secret a.key", "differs"),
        ("--secret-file ./a.key --other-secret b.key", "spell it so"),
        ("--other-secret b.key", "stands in for"),
        ("--secret-file a.key --core zen9", "zen9"),
        ("--secret-file a.key -o a.key", "input"),
        ("--secret-file a.key -o missing/page.html", "cannot write"),
    ];
    for (options, cause) in cases {
        scratch.refuse(&format!("\"$TACIT\" compare {options} -- ./program a.key"), cause);
    }
}

#[test]
fn an_interrupt_ends_the_program_and_leaves_nothing() {
    let scratch = Scratch::new();
    let mut tacit = scratch
        .shell("exec \"$TACIT\" compare -o result -- sh -c 'echo $$ >pid; exec sleep 300' 2>said")
        .spawn()
        .unwrap();
    scratch.succeed(&format!("until [ -s pid ]; do sleep 0.05; done; kill -TERM {}", tacit.id()));
    assert_eq!(tacit.wait().unwrap().code(), Some(2));
    scratch.succeed("! grep -qs '^State:.[^Z]' /proc/$(cat pid)/status && [ ! -e result ] && rmdir tmp");
}

#[test]
fn a_sweep_resumes_and_can_be_run_elsewhere() {
    let scratch = with_program();
    let sweep = |more: &str| {
        let options = "--vary l1d.latency=4,9 --vary policy=none,stl+spt --sim '--region work'";
        scratch.run(&format!("\"$TACIT\" sweep {options} {more} -- ./program a.key"))
    };
    assert!(sweep("-o whole.csv").status.success());
    let table = text(&scratch.read("whole.csv"));
    assert!(table.starts_with("l1d.latency,policy,instructions,cycles,"), "{table}");
    let cycles: Vec<u64> =
        table.lines().skip(1).map(|row| row.split(',').nth(3).unwrap().parse().unwrap()).collect();
    assert!(cycles.len() == 4 && cycles[2] > cycles[0], "{table}");

    scratch.write("commands", sweep("-o parts.csv --print-commands").stdout);
    scratch.succeed("head -n 3 commands | (cd / && PATH=$(dirname \"$TACIT\"):$PATH sh)");
    assert_eq!(sweep("-o parts.csv --merge").status.code(), Some(1));
    assert_eq!(text(&scratch.read("parts.csv")).lines().count(), 4);
    assert_eq!(text(&sweep("-o parts.csv").stderr).matches(": done").count(), 1);
    assert_eq!(text(&scratch.read("parts.csv")).lines().count(), 5);

    scratch.write("a.key", KEY_B);
    assert_eq!(text(&sweep("-o parts.csv --print-commands").stdout).lines().count(), 4);
    for (axis, cause) in
        [("l1d.latnecy=4", "latnecy"), ("policy=none,fast", "fast"), ("seed=1,1", "repeated")]
    {
        scratch.refuse(&format!("\"$TACIT\" sweep --vary {axis} -o bad.csv -- ./program a.key"), cause);
    }
}

#[test]
fn every_subcommand_has_an_example_a_manual_section_and_completions() {
    let scratch = Scratch::new();
    let [manual, bash] = ["man", "bash"].map(|what| scratch.succeed(&format!("\"$TACIT\" generate {what}")));
    let help = scratch.succeed("\"$TACIT\" --help");
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let names: Vec<_> = listed.filter(|&name| name != "help").collect();
    assert!(names.len() >= 12, "{help}");
    for name in names {
        let help = scratch.succeed(&format!("\"$TACIT\" {name} --help"));
        assert!(
            help.split_once("Example").is_some_and(|(_, rest)| rest.contains(&format!("tacit {name} "))),
            "{help}"
        );
        assert!(manual.contains(&format!("TACIT {}", name.to_uppercase())) && bash.contains(name), "{name}");
    }
    scratch.succeed(
        "\"$TACIT\" generate header | cmp - \"$SAMPLES/tacit.h\" && \"$TACIT\" generate bash | bash -n",
    );
}

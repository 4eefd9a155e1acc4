//! Files that the release at 8628e9a wrote, with `/opt/example` in place of their folder. They must never be
//! made again by a later tacit. `make test-released` checks the binary formats too.

mod moved;
#[path = "../support/mod.rs"]
mod support;

use serde_json::Value;
use support::{Scratch, list};
use tacit_profile::Record;

fn with_program() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("program.c", include_str!("program.c"));
    scratch.succeed("cc -O2 -g -o program program.c");
    scratch
}

/// Today's JSON may have more keys than the release's, and nothing else may differ.
fn assert_holds(today: &Value, released: &Value, path: &str) {
    match released {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, it)| assert_holds(&today[key], it, &format!("{path}.{key}")))
        }
        Value::Array(items) => {
            assert_eq!(list(today).len(), items.len(), "{path}");
            list(today)
                .iter()
                .zip(items)
                .for_each(|(today, it)| assert_holds(today, it, &format!("{path}[]")));
        }
        _ => assert_eq!(today, released, "{path}"),
    }
}

#[test]
fn a_profile_loses_nothing_when_it_is_read_and_written_again() {
    let scratch = Scratch::new();
    scratch.write("released", include_str!("profile.json"));
    let record = Record::load(&scratch.path("released")).unwrap();
    assert!(record.conduct.is_incomplete && !record.profile.modules[0].findings.is_empty());
    record.save(&scratch.path("today")).unwrap();
    assert_holds(&scratch.json("today"), &scratch.json("released"), "");
}

#[test]
fn a_baseline_still_accepts_its_findings() {
    let scratch = with_program();
    scratch.write("baseline", include_str!("baseline.txt"));
    scratch.succeed("\"$TACIT\" analyze --secret-file a.key -o profile -- ./program a.key");
    let gate = |more| {
        scratch.run(&format!("\"$TACIT\" report profile --fail-on branch,address {more}")).status.code()
    };
    assert_eq!([gate(""), gate("--suppress baseline")], [Some(1), Some(0)]);
}

#[test]
fn a_core_file_keeps_its_values() {
    let scratch = Scratch::new();
    scratch.write("core.toml", include_str!("core.toml"));
    let core =
        tacit_simcore::Config::load(scratch.path("core.toml").to_str().unwrap(), &[] as &[&str]).unwrap();
    assert_eq!((core.back_end.reorder_buffer, core.l2.kilobytes, core.l3.kilobytes), (192, 256, 0));
}

#[test]
fn a_folder_is_rebuilt_from_its_manifest() {
    let scratch = with_program();
    let folder = scratch.path("").canonicalize().unwrap();
    scratch.succeed("mkdir out; cp program out");
    scratch.write(
        "out/tacit-manifest.json",
        include_str!("manifest.json").replace("/opt/example", folder.to_str().unwrap()),
    );
    assert_eq!(scratch.run("\"$TACIT\" verify out").status.code(), Some(1));
    scratch.succeed("\"$TACIT\" rebuild out && \"$TACIT\" verify out");
    assert!(scratch.succeed("\"$TACIT\" inspect out/program").contains("dual-path"));
    assert_eq!(scratch.run("out/program b.key").stdout, scratch.run("./program b.key").stdout);
}

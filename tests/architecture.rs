//! The diagram in `docs/architecture.md` is true of `cargo tree`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

/// Each crate, with the crates of ours that it uses.
type Uses = BTreeMap<String, BTreeSet<String>>;

fn short_name(line: &str) -> Option<String> {
    let name = line.split_whitespace().next()?;
    (name == "tacit").then_some(name).or(name.strip_prefix("tacit-")).map(String::from)
}

fn from_cargo() -> Uses {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(
        "tree --workspace --frozen --no-dedupe --edges normal,build --depth 1 --prefix depth".split(' '),
    );
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut crates: Vec<(String, BTreeSet<String>)> = Vec::new();
    for line in String::from_utf8(output.stdout).unwrap().lines().filter(|line| !line.is_empty()) {
        match line.split_at(1) {
            ("0", rest) => crates.push((short_name(rest).unwrap(), BTreeSet::new())),
            (_, rest) => crates.last_mut().unwrap().1.extend(short_name(rest)),
        }
    }
    crates.into_iter().collect()
}

#[test]
fn each_crate_uses_what_the_diagram_says_and_only_crates_above_it() {
    let page = include_str!("../docs/architecture.md");
    let diagram = page.split("```crates\n").nth(1).unwrap().split("```").next().unwrap();
    let mut drawn = Uses::new();
    for line in diagram.lines().filter(|line| !line.is_empty()) {
        let (left, used) = line.split_once('→').unwrap_or((line, ""));
        let used: BTreeSet<_> = used.split_whitespace().map(String::from).collect();
        assert!(used.iter().all(|name| drawn.contains_key(name)), "against the flow: {line}");
        drawn.insert(left.split_whitespace().last().unwrap().into(), used);
    }
    assert_eq!(drawn, from_cargo());
}

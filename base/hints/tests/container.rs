//! Hints go into a real program and come back, whatever is done to the file in between.

use std::fs;
use std::process::Command;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};
use tacit_hints::{Error, Hints, Record};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Addresses<const VERSION: u32>(Vec<u64>);

impl<const VERSION: u32> Record for Addresses<VERSION> {
    const KIND: &'static str = "addresses";
    const VERSION: u32 = VERSION;

    fn check(&self) -> Result<(), &'static str> {
        self.0.is_sorted().then_some(()).ok_or("unsorted")
    }
}

fn with_addresses(file: &[u8], addresses: &[u64]) -> Vec<u8> {
    let mut hints = Hints::default();
    hints.set(&Addresses::<1>(addresses.to_vec()));
    hints.attach(file).unwrap()
}

fn addresses(file: &[u8]) -> Result<Option<Vec<u64>>, Error> {
    Ok(Hints::read(file)?.get::<Addresses<1>>()?.map(|record| record.0))
}

fn echo() -> Vec<u8> {
    fs::read("/bin/echo").unwrap()
}

#[test]
fn a_hinted_program_runs_and_keeps_its_hints_when_stripped() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(addresses(&echo()), Ok(None));
    fs::write(folder.path().join("hinted"), with_addresses(&with_addresses(&echo(), &[7]), &[1, 1 << 40]))
        .unwrap();
    let script = "install hinted echo && ./echo before && strip echo && ./echo after";
    let output = Command::new("sh").args(["-c", script]).current_dir(&folder).output().unwrap();
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"before\nafter\n"[..], &b""[..]));
    assert_eq!(addresses(&fs::read(folder.path().join("echo")).unwrap()), Ok(Some(vec![1, 1 << 40])));
}

#[test]
fn a_file_without_sections_takes_hints() {
    let mut file = echo();
    file[0x28..0x30].fill(0);
    file[0x3a..0x40].fill(0);
    assert_eq!(addresses(&with_addresses(&file, &[3])), Ok(Some(vec![3])));
}

#[test]
fn other_versions_and_broken_rules_are_refused() {
    let hints = Hints::read(&with_addresses(&echo(), &[2, 1])).unwrap();
    assert_eq!(hints.get::<Addresses<1>>(), Err(Error::Damaged("unsorted".into())));
    assert!(matches!(hints.get::<Addresses<2>>(), Err(Error::Version { version: 1, .. })));
}

#[test]
fn damaged_files_cause_no_panic() {
    let (original, mut random) = (echo(), StdRng::seed_from_u64(6));
    let hinted = with_addresses(&original, &[1, 200, 30_000]);
    let mut refused = 0;
    for _ in 0..3000 {
        let mut file = hinted.clone();
        for part in [0..64, original.len()..original.len() + 64, original.len()..hinted.len()] {
            if random.random() {
                file[random.random_range(part)] = random.random();
            }
        }
        refused += usize::from(addresses(&file).is_err());
        drop(Hints::default().attach(&file));
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn damaged_branch_traces_are_refused_or_can_be_replayed() {
    use tacit_hints::branch_trace::{
        Branch, BranchTraces, Cursor, Element, Hint, Module, Place, Step, Trace,
    };
    let step = |offset| Step { target: Place { module: 0, offset }, repeats: 2 };
    let trace =
        Trace { patterns: vec![step(1), step(9)], elements: vec![Element { start: 0, len: 2, count: 3 }] };
    let (original, branches) = (echo(), vec![Branch { offset: 5, hint: Hint::Trace(0) }]);
    let digest = tacit_hints::CodeDigest::of(&original).unwrap();
    let modules = vec![Module { name: "echo".into(), digest, crypto: Vec::new(), branches }];
    let mut hints = Hints::default();
    hints.set(&BranchTraces { modules, modes: vec!["default".into()], traces: vec![trace] });
    let (hinted, mut random) = (hints.attach(&original).unwrap(), StdRng::seed_from_u64(7));
    let mut accepted = 0;
    for _ in 0..2000 {
        let mut file = hinted.clone();
        file[original.len() + random.random_range(0..128)] = random.random_range(0..20);
        let Ok(Some(record)) = Hints::read(&file).and_then(|hints| hints.get::<BranchTraces>()) else {
            continue;
        };
        accepted += 1;
        for trace in &record.traces {
            let mut cursor = Cursor::default();
            assert!((0..50).all(|_| usize::from(trace.replay(&mut cursor).module) < record.modules.len()));
        }
    }
    assert!((100..1900).contains(&accepted), "{accepted}");
}

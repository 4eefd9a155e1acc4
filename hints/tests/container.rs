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

//! Saving, loading and merging profiles, damaged ones included.

use std::fs;
use std::path::{Path, PathBuf};

use tacit_profile::{Block, Error, Finding, Module, Onset, Place, Profile, Quantity, sha256_hex};
use tempfile::TempDir;

fn example() -> Profile {
    let module = Module {
        path: "/bin/example".into(),
        opened_as: ["/bin/link".into()].into(),
        sha256: sha256_hex(b"code"),
        blocks: [(0x1000, Block { bytes: 9, runs: u64::MAX })].into(),
        secret_stores: [(0x1004, 2)].into(),
        atomic_stores: [0x1006].into(),
        findings: vec![Finding { address: 0x1004, count: 2, stacks: [(0, 2)].into(), ..Finding::default() }],
        ..Module::default()
    };
    Profile {
        program: module.path.clone(),
        modules: vec![module],
        secret_syscalls: [0].into(),
        stacks: vec![vec![Place(0, 0x1002)]],
        onsets: vec![Onset {
            reached: Quantity::Length,
            secret: "key".into(),
            place: Place(0, 0x1004),
            stack: 0,
        }],
        ..Profile::default()
    }
}

fn saved_example() -> (TempDir, PathBuf, String) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("profile");
    example().save(&path).unwrap();
    let text = fs::read_to_string(&path).unwrap();
    (folder, path, text)
}

fn load(path: &Path, contents: impl AsRef<[u8]>) -> Result<Profile, Error> {
    fs::write(path, contents).unwrap();
    Profile::load(path)
}

#[test]
fn fields_may_be_missing_or_unknown() {
    let (_folder, path, text) = saved_example();
    assert_eq!(Profile::load(&path).unwrap(), example());
    assert_eq!(load(&path, text.replace("\"threaded\"", "\"added_later\"")).unwrap(), example());
}

#[test]
fn each_kind_of_bad_file_has_its_error() {
    let (_folder, path, text) = saved_example();
    assert!(matches!(load(&path, b"\xff\x00garbage"), Err(Error::NotAProfile(_))));
    assert!(matches!(example().save(&path), Err(Error::WouldOverwrite(_))));
    assert!(matches!(load(&path, "[".repeat(100_000)), Err(Error::NotAProfile(_))));
    assert!(matches!(load(&path, &text[..text.len() / 2]), Err(Error::Damaged { .. })));
    assert!(matches!(load(&path, text.replace("4096", &u64::MAX.to_string())), Err(Error::Damaged { .. })));
    assert!(matches!(
        load(&path, text.replace("\"version\":1", "\"version\":2")),
        Err(Error::Version { version: 2, .. })
    ));
    let with_modules =
        |count| text.replace("\"modules\":[", &format!("\"modules\":[{}", "{},".repeat(count)));
    assert!(matches!(load(&path, with_modules(5000)), Err(Error::Damaged { .. })));
    assert!(matches!(load(&path, with_modules(5_000_000)), Err(Error::TooLarge(_))));
    fs::File::create(&path).unwrap().set_len(1 << 30).unwrap();
    assert!(matches!(Profile::load(&path), Err(Error::TooLarge(_))));
}

#[test]
fn mutated_files_load_whole_or_fail_in_one_line() {
    let (_folder, path, text) = saved_example();
    let mut state = 1u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let (mut loaded, mut refused) = (0, 0);
    for _ in 0..3000 {
        let mut bytes = text.clone().into_bytes();
        let (at, other) = (below(bytes.len()), below(bytes.len()));
        match below(4) {
            0 => bytes[at] = below(256) as u8,
            1 => bytes[at] = bytes[other],
            2 => drop(bytes.drain(at.min(other)..at.max(other))),
            _ => drop(bytes.splice(at..at, text.bytes().skip(other).take(below(30)))),
        }
        match Profile::from_bytes(&bytes, &path) {
            Ok(mut profile) => {
                loaded += 1;
                profile.merge(profile.clone()).unwrap();
            }
            Err(error) => {
                refused += 1;
                assert!(!error.to_string().contains('\n'));
            }
        }
    }
    assert!(loaded > 100 && refused > 100, "{loaded} loaded, {refused} refused");
}

#[test]
fn merging_adds_counts_and_refuses_other_files() {
    let mut merged = example();
    merged.merge(Profile { threaded: true, ..example() }).unwrap();
    assert!(merged.threaded);
    assert_eq!(merged.modules[0].secret_stores, [(0x1004, 4)].into());
    assert_eq!(merged.modules[0].blocks, example().modules[0].blocks);

    let (before, mut changed) = (merged.clone(), example());
    changed.modules[0].sha256 = sha256_hex(b"other code");
    assert!(matches!(merged.merge(changed), Err(Error::ModuleChanged(_))));
    assert!(matches!(merged.merge(Profile::default()), Err(Error::OtherProgram(..))));
    assert_eq!(merged, before);
}

#[test]
fn changed_and_missing_modules_are_noticed() {
    let (_folder, path, _) = saved_example();
    let mut profile = example();
    profile.modules[0].path = path.clone();
    assert!(matches!(profile.check_modules_unchanged(), Err(Error::ModuleChanged(_))));
    fs::write(&path, "code").unwrap();
    profile.check_modules_unchanged().unwrap();
    fs::remove_file(&path).unwrap();
    assert!(matches!(profile.check_modules_unchanged(), Err(Error::ModuleUnreadable { .. })));
}

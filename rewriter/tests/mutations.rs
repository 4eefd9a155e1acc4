//! Damaged ELF files and manifests give an error or a result, never a panic.

use std::path::Path;
use std::process::Command;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tacit_rewriter::{Manifest, Options, Origins, rewrite_library};

/// Exceptions, a jump table, thread-local storage and relocations, in a few kilobytes.
const LIBRARY: &str = "
    extern thread_local int depth; struct Guard { ~Guard(); }; int other(int);
    int (*table[])(int) = {other, other};
    int choose(int x) try {
        Guard guard;
        switch (x) { case 0: return other(depth); case 1: throw x; case 2: return 7; case 3: return table[depth](x);
                     case 4: return other(x) * 3; case 5: return other(other(1)); default: return 0; }
    } catch (int thrown) { return thrown; }";

fn mutate(original: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.random_range(1..6) {
        let width = *[1, 1, 2, 4, 8].choose(rng).unwrap();
        let at = rng.random_range(0..bytes.len() / width) * width;
        let edges = [0, 1, u64::MAX, 1 << (8 * width - 1), rng.random_range(0..8192), rng.random()];
        bytes[at..at + width].copy_from_slice(&edges.choose(rng).unwrap().to_le_bytes()[..width]);
    }
    if rng.random_bool(0.05) {
        bytes.truncate(rng.random_range(0..bytes.len()));
    }
    bytes
}

/// `read` says whether it accepted the bytes.
fn check(original: &[u8], rounds: usize, read: impl Fn(&[u8]) -> bool) {
    assert!(read(original));
    let seed = std::env::var("TACIT_TEST_SEED").map_or(1, |text| text.parse().unwrap());
    let mut rng = StdRng::seed_from_u64(seed);
    let refused = (0..rounds).filter(|_| !read(&mutate(original, &mut rng))).count();
    assert!(refused > rounds / 50, "only {refused} of {rounds} were refused");
}

#[test]
fn damaged_libraries() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("library.cc"), LIBRARY).unwrap();
    let build = "c++ -O2 -shared -fPIC -Wl,-z,noseparate-code,-z,norelro library.cc -o library.so";
    assert!(Command::new("sh").args(["-c", build]).current_dir(&folder).status().unwrap().success());
    let library = std::fs::read(folder.path().join("library.so")).unwrap();
    check(&library, 4000, |bytes| rewrite_library(bytes, Options::default()).is_ok());
    let rewritten = rewrite_library(&library, Options::default()).unwrap();
    check(&rewritten, 4000, |bytes| Origins::read(bytes).is_some());
}

#[test]
fn damaged_manifests() {
    let manifest = br#"{"version": 1, "options": {"level": "enhanced", "generator": "aes", "mask_all": false},
        "invocation": {"directory": "/", "options": ["--strict"], "command": ["true"]},
        "files": [{"path": "true", "sha256": "00", "source": "/bin/true", "source_sha256": "00", "opened_as": []}]}"#;
    check(manifest, 4000, |bytes| Manifest::from_bytes(bytes, Path::new("manifest")).is_ok());
}

//! Edits programs of several linkers, and checks that the loader and the usual tools accept them.

use std::fs;
use std::path::Path;
use std::process::Command;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tacit_elf::{Editor, Problem};

const PROGRAM: &str =
    "extern void extra(void) __attribute__((weak)); int main(void) { return extra ? 0 : 1; }";

fn succeed(folder: &Path, script: &str) {
    let output = Command::new("sh").args(["-c", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
}

fn extend(original: &[u8]) -> Result<Vec<u8>, Problem> {
    let mut editor = Editor::new(original)?;
    editor.add_data(&[1; 100]);
    let (expected, code) = (editor.next_address(), editor.add_code(&[0xc3]));
    assert_eq!(code, expected);
    editor.name_function("added".into(), code, 1);
    editor.add_needed(b"libextra.so");
    editor.rename_needed(b"libc.so.6", b"libc.so.6")?;
    editor.set_run_path(b"$ORIGIN/lib");
    editor.finish()
}

#[test]
fn an_edited_program_loads_its_new_library() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, program) = (folder.path(), folder.path().join("program"));
    succeed(folder, "mkdir lib; echo 'void extra(void) {}' | cc -shared -xc - -o lib/libextra.so");
    for flags in ["", "-fuse-ld=lld", "-s -Wl,-z,noseparate-code,-rpath,/nowhere"] {
        succeed(folder, &format!("echo '{PROGRAM}' | cc -fPIC -xc - {flags} -o program && ! ./program"));
        for _ in 0..2 {
            fs::write(&program, extend(&fs::read(&program).unwrap()).unwrap()).unwrap();
            succeed(folder, "cp program copy && ./copy && nm copy | grep -q 't added'");
            succeed(folder, "test -z \"$(readelf -aW copy 2>&1 >/dev/null)\"");
        }
    }
}

#[test]
fn a_damaged_file_is_edited_or_refused() {
    let (original, mut random) = (fs::read("/bin/true").unwrap(), StdRng::seed_from_u64(7));
    let mut refused = 0;
    for _ in 0..300 {
        let mut file = original.clone();
        for _ in 0..4 {
            let at = random.random_range(0..2000);
            file[if random.random() { at } else { original.len() - 1 - at }] = random.random();
        }
        refused += usize::from(extend(&file).is_err());
    }
    assert!((1..300).contains(&refused), "{refused}");
}

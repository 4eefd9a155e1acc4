//! Released items that now live in another crate, by their released paths and signatures.
//!
//! cargo-semver-checks cannot follow a re-export into another crate, so `scripts/check-released` excuses
//! exactly the paths that this file imports.

use tacit_report::{counted, printable, printable_json};
use tacit_rewriter::{Editor, Origins, Problem};

type Edited = Result<(), Problem>;

#[test]
fn text_helpers_keep_their_paths() {
    let [plain, json]: [fn(&str) -> String; 2] = [printable, printable_json];
    assert_eq!([plain("a\n"), json("\u{7f}"), counted(2u8, "site")], [r"a\n", r"\u007f", "2 sites"]);
}

#[test]
fn the_editor_and_the_origins_keep_their_methods() {
    let _: fn(&Editor<'static>) -> u64 = Editor::next_address;
    let _: [fn(&mut Editor<'static>, &[u8]) -> u64; 2] = [Editor::add_code, Editor::add_data];
    let _: fn(&mut Editor<'static>, String, u64, u64) = Editor::name_function;
    let _: fn(&mut Editor<'static>, u64, &[u8]) -> Edited = Editor::patch;
    let _: [fn(&mut Editor<'static>, &[u8]); 2] = [Editor::set_run_path, Editor::add_needed];
    let _: fn(&mut Editor<'static>, &[u8], &[u8]) -> Edited = Editor::rename_needed;
    let _: fn(&mut Editor<'static>, u64, u32) = Editor::bind_import;
    let _: fn(Editor<'static>) -> Result<Vec<u8>, Problem> = Editor::finish;
    let _: fn(&Origins) -> &str = Origins::source_sha256;
    let _: fn(&Origins, u64) -> Option<u64> = Origins::original;
    let _: fn(&Origins) -> Vec<(u64, u64)> = |origins| origins.pieces().collect();

    assert!(Origins::read(b"no ELF file").is_none());
    // No arm is a wildcard, as the released enum is exhaustive.
    let detail: String = match Editor::new(b"no ELF file").err().unwrap() {
        Problem::Malformed(detail) => detail,
        Problem::Unsupported(reason) => panic!("{reason}"),
        Problem::TooLarge(limit) => panic!("{limit}"),
        Problem::NoCode => panic!("no code"),
    };
    assert!(!detail.is_empty());
}

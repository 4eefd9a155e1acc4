//! The rewriter's folders form no circle: each uses only those before it.

use std::fs;
use std::path::Path;

/// `folder` and the four stages are independent of each other, and `passes` joins them.
const ORDER: [&str; 9] =
    ["options", "error", "defense", "folder", "facts", "plan", "lower", "link", "passes"];

/// The code of a module, without its tests.
fn code_of(path: &Path) -> String {
    if path.file_stem().is_some_and(|name| name == "tests") {
        String::new()
    } else if path.is_dir() {
        fs::read_dir(path).unwrap().map(|entry| code_of(&entry.unwrap().path())).collect()
    } else {
        fs::read_to_string(path.with_extension(path.extension().unwrap_or("rs".as_ref()))).unwrap()
    }
}

#[test]
fn each_module_uses_only_earlier_ones() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for entry in fs::read_dir(&source).unwrap() {
        let name = entry.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
        assert!(
            ORDER.contains(&&*name) || ["lib", "specimen"].contains(&&*name),
            "give {name} its place in the order"
        );
    }
    for (position, module) in ORDER.iter().enumerate() {
        for path in code_of(&source.join(module)).split("crate::").skip(1) {
            let used = path.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap();
            assert!(ORDER[..=position].contains(&used), "{module} uses crate::{used}");
        }
    }
}

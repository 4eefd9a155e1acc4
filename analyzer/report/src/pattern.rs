//! Wildcard patterns for the names of functions, files and modules.

use std::str::FromStr;

use tacit_output::printable;

/// Matches a name as reports show it. `*` crosses `/`.
#[derive(Clone, Debug)]
pub struct Pattern(glob::Pattern);

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut characters: Vec<char> = text.chars().collect();
        characters.dedup_by(|one, other| (*one, *other) == ('*', '*'));
        let pattern = glob::Pattern::new(&String::from_iter(characters)).ok().filter(|_| !text.is_empty());
        pattern.map(Self).ok_or("a pattern cannot be empty, and writes a literal [ as [[]")
    }
}

impl Pattern {
    /// The text of the pattern that matches only `name`.
    pub(crate) fn literal(name: &str) -> String {
        glob::Pattern::escape(&printable(name))
    }

    pub(crate) fn as_str(&self) -> &str {
        self.0.as_str()
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        self.0.matches(&printable(name))
    }

    /// A C++ function can be named without its parameters.
    pub(crate) fn matches_function(&self, name: &str) -> bool {
        // People write `f()` for a function, whatever parameters it has.
        tacit_elf::names::spellings(name).any(|spelling| {
            self.matches(spelling) || self.as_str().ends_with("()") && self.matches(&format!("{spelling}()"))
        })
    }

    /// A path can be named by its last components, so the folder of the build does not matter.
    pub(crate) fn matches_path(&self, path: &str) -> bool {
        let plain = path.replace("/./", "/");
        let mut ends = [0]
            .into_iter()
            .chain(plain.match_indices('/').map(|(slash, _)| slash + 1))
            .map(|start| &plain[start..]);
        self.matches(path)
            || ends.any(|end| {
                self.matches(end) || self.as_str().starts_with("./") && self.matches(&format!("./{end}"))
            })
    }
}

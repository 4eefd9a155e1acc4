//! Reads the source line of a finding, and says what kind of statement it is.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::model::Frame;

/// A binary can name any file as its source, so only these are opened.
const COMPILED: [&str; 12] = ["c", "h", "cc", "cpp", "cxx", "hpp", "hh", "inc", "rs", "go", "zig", "tcc"];
const ASSEMBLED: [&str; 3] = ["s", "S", "asm"];
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_SHOWN_CHARACTERS: usize = 200;
/// A line with more numbers, or a longer number, may be a key that is compiled in.
const MAX_NUMBERS: usize = 3;
const MAX_NUMBER_CHARACTERS: usize = 6;
const BRANCHING_WORDS: [&str; 12] =
    ["if", "else", "while", "for", "do", "switch", "case", "goto", "match", "loop", "assert", "unwrap"];

#[derive(Default)]
pub struct Sources(HashMap<String, Vec<String>>);

/// One line, without what could be a secret.
pub struct SourceLine {
    pub text: String,
    /// Whether it is a whole statement that chooses a value, by `?:` or by a mask, and asks for no branch.
    pub is_selection: bool,
}

fn has_extension(path: &str, among: &[&str]) -> bool {
    Path::new(path).extension().is_some_and(|extension| among.iter().any(|it| extension == *it))
}

fn read_lines(path: &str) -> Vec<String> {
    let mut bytes = Vec::new();
    if (has_extension(path, &COMPILED) || has_extension(path, &ASSEMBLED)) && Path::new(path).is_file() {
        // A file that cannot be read only leaves its lines out.
        let _ = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    }
    encoding_rs::UTF_8.decode(&bytes).0.lines().map(str::to_owned).collect()
}

impl Sources {
    pub fn line(&mut self, frame: &Frame) -> Option<SourceLine> {
        let (path, number) = (frame.file.as_ref()?, frame.line?);
        let lines = self.0.entry(path.clone()).or_insert_with(|| read_lines(path));
        let code = without_constants(lines.get(number.checked_sub(1)? as usize)?);
        let is_selection = has_extension(path, &COMPILED) && is_selection(&code);
        Some(SourceLine { text: code.chars().take(MAX_SHOWN_CHARACTERS).collect(), is_selection })
    }
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Leaves out comments, what strings and characters hold, and numbers that may be a key's.
fn without_constants(line: &str) -> String {
    let (mut pieces, mut rest) = (Vec::new(), line.trim());
    while let Some(first) = rest.chars().next().filter(|_| !rest.starts_with("//")) {
        let closing = |end: &str, from: usize| {
            let mut ends =
                rest[from..].match_indices(end).filter(|&(at, _)| !rest[..from + at].ends_with('\\'));
            ends.next().map(|(at, _)| from + at + end.len())
        };
        let (len, shown) = match first {
            '"' => (closing("\"", 1).unwrap_or(rest.len()), Some("\"…\"")),
            // Otherwise it starts a lifetime.
            '\'' if closing("'", 1).is_some_and(|len| len <= 6) => {
                (closing("'", 1).unwrap_or(1), Some("'…'"))
            }
            '/' if rest.starts_with("/*") => (closing("*/", 2).unwrap_or(rest.len()), Some("")),
            _ if is_in_word(first) => (rest.find(|it| !is_in_word(it)).unwrap_or(rest.len()), None),
            _ => (first.len_utf8(), None),
        };
        pieces.push(shown.unwrap_or(&rest[..len]));
        rest = &rest[len..];
    }
    let is_number = |piece: &str| piece.starts_with(|it: char| it.is_ascii_digit());
    let listed = pieces.windows(2).filter(|pair| is_number(pair[0]) && matches!(pair[1], "," | ";")).count();
    let hides =
        |piece: &str| is_number(piece) && (listed > MAX_NUMBERS || piece.len() > MAX_NUMBER_CHARACTERS);
    pieces
        .into_iter()
        .map(|piece| if hides(piece) { "<constant>" } else { piece })
        .collect::<String>()
        .trim_end()
        .to_owned()
}

fn is_selection(code: &str) -> bool {
    let mut words = code.split(|it| !is_in_word(it));
    // A macro may hide a branch.
    let calls_macro = code.match_indices('(').any(|(at, _)| {
        let name = code[..at].rsplit(|it| !is_in_word(it) && it != '!').next().unwrap_or_default();
        name.ends_with('!') && name.len() > 1 || name.len() > 1 && !name.contains(char::is_lowercase)
    });
    let branches =
        words.any(|word| BRANCHING_WORDS.contains(&word)) || code.contains("&&") || code.contains("||");
    let is_statement =
        (code.contains('=') || code.contains("return")) && code.trim_end_matches([' ', '}']).ends_with(';');
    let selects = code.contains('?') && code.contains(':') || code.contains(['&', '|', '^']);
    is_statement && selects && !branches && !calls_macro
}

#[test]
fn a_shown_line_holds_no_key() {
    for (line, shown) in [
        ("  x = t[k & 0xff] + 1; // 00112233", "x = t[k & 0xff] + 1;"),
        (
            "u8 k[4] = {0x2b, 0x7e, 0x15, 0x16, 9};",
            "u8 k[<constant>] = {<constant>, <constant>, <constant>, <constant>, <constant>};",
        ),
        (
            r#"if (strcmp(p, "hun\"ter2") /* pw */ || c == 'x') k ^= 0xdeadbeef;"#,
            r#"if (strcmp(p, "…")  || c == '…') k ^= <constant>;"#,
        ),
    ] {
        assert_eq!(without_constants(line), shown);
    }
}

#[test]
fn selections_are_told_from_branches() {
    for line in ["r[j] = mask & ((Q + 1) / 2);", "return bit ? a : b;", "int f(int s) { return s ? a : b; }"]
    {
        assert!(is_selection(line), "{line}");
    }
    for line in ["if (a & 1) x = 1;", "ok = a && b & 1;", "x = CHECK(a & 1);", "(a & 1) ==", "x = a + b;"] {
        assert!(!is_selection(line), "{line}");
    }
}

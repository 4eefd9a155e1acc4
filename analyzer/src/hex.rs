//! Reads bytes in hex, in the forms that tools print them and that source code holds them.

/// Digits, with white space, colons or commas between them, `0x` or `\x` before them, the brackets and quotes of an
/// initialiser around them, and comments. `None` if the text holds anything else, or a byte lacks a digit.
pub fn parse(text: &str) -> Option<Vec<u8>> {
    let code = without_comments(text)?.replace("\\x", " 0x");
    let is_between = |it: char| it.is_whitespace() || ":,;{}[]\"'".contains(it);
    let mut digits = String::new();
    for word in code.split(is_between) {
        match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
            Some("") => return None,
            // As in `{0x1, 0xab}`.
            Some(one) if one.len() == 1 => digits.extend(["0", one]),
            Some(more) if more.len() % 2 == 1 => return None,
            more => digits += more.unwrap_or(word),
        }
    }
    let digits: Vec<u32> = digits.chars().map(|it| it.to_digit(16)).collect::<Option<_>>()?;
    let (pairs, rest) = digits.as_chunks();
    rest.is_empty().then(|| pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect())
}

/// `None` if a comment is never closed.
fn without_comments(mut text: &str) -> Option<String> {
    let mut code = String::new();
    while let Some(start) = ["#", "//", "/*"].iter().filter_map(|opening| text.find(opening)).min() {
        code.extend([&text[..start], " "]);
        text = match text[start..].strip_prefix("/*") {
            Some(comment) => comment.split_once("*/")?.1,
            None => text[start..].split_once(['\n', '\r']).map_or("", |(_, rest)| rest),
        };
    }
    Some(code + text)
}

#[test]
fn hex_is_read_as_people_write_it() {
    for text in [
        "01abff",
        "01:AB:\n  ff",
        "0x01abff\r\n",
        "# the key\n0x01, 0xab, // more\n0XFF,\n",
        "{ 0x1, /* a, b */ 0xab, 0xff };",
        "\"\\x01\\xab\" \"\\xff\"",
        "01a\nbff",
    ] {
        assert_eq!(parse(text), Some(vec![1, 0xab, 0xff]), "{text}");
    }
    for text in ["01abf", "0x", "0x1ab, 0xf", "key: 01ab", "01 /* ab"] {
        assert_eq!(parse(text), None, "{text}");
    }
}

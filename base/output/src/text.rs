//! Makes text from a binary safe to show: it cannot steer a terminal, break a line, or reorder one.

/// `text` with each character that could do so written as an escape.
pub fn printable(text: &str) -> String {
    let is_unsafe = |it: char| {
        it.is_control()
            || it.is_whitespace() && it != ' '
            || matches!(it, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
    };
    let mut shown = String::with_capacity(text.len());
    for it in text.chars() {
        if is_unsafe(it) {
            shown.extend(it.escape_default());
        } else {
            shown.push(it);
        }
    }
    shown
}

/// Escapes the controls that JSON lets through in strings, but that a terminal obeys.
pub fn printable_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for it in json.chars() {
        if it.is_control() && it != '\n' {
            escaped += &format!("\\u{:04x}", u32::from(it));
        } else {
            escaped.push(it);
        }
    }
    escaped
}

/// "1 site", "2 sites".
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

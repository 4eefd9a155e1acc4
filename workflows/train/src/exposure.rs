//! Whether the words of a command line show a secret.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use tacit_analyzer::Secrets;

/// No argument of a program is longer than this.
const LONGEST_ARGUMENT: u64 = 1 << 17;
/// So many bytes of a secret in a row are no coincidence.
const TELLING_BYTES: usize = 12;
/// An option with one of these words in its name takes a secret, unless it takes a file.
const OPTION_WORDS: [&str; 9] =
    ["pass", "password", "passphrase", "passwd", "pin", "psk", "secret", "token", "bearer"];
/// What follows these is a secret, wherever they stand.
const MARKERS: [&str; 5] = ["pass:", "hexkey:", "password=", "pin-value=", "authorization:"];

/// Errs towards yes: that costs only typing the command again for `tacit rebuild`.
pub fn shows_secret(secrets: &Secrets, words: &[OsString]) -> bool {
    let line = words.join(" ".as_ref());
    let variables = secrets.variables.iter().filter_map(env::var_os).map(|value| value.as_bytes().to_vec());
    let is_small = |path: &&std::path::PathBuf| {
        path.metadata().is_ok_and(|it| it.is_file() && it.len() < LONGEST_ARGUMENT)
    };
    let files =
        secrets.files.iter().map(|file| &file.path).filter(is_small).filter_map(|path| fs::read(path).ok());
    variables.chain(files).any(|value| quotes(line.as_bytes(), &value))
        || passes_password(&line.to_string_lossy())
}

/// Whether `line` holds some of `secret`: as it is, in hex or in base64.
fn quotes(line: &[u8], secret: &[u8]) -> bool {
    let hex: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();
    let spellings = [
        secret.trim_ascii().to_vec(),
        hex.to_uppercase().into(),
        hex.into(),
        STANDARD_NO_PAD.encode(secret).into(),
    ];
    spellings.iter().filter(|spelling| !spelling.is_empty()).any(|spelling| {
        let len = spelling.len().min(TELLING_BYTES);
        let parts: std::collections::HashSet<_> = line.windows(len).collect();
        spelling.windows(len).any(|part| parts.contains(part))
    })
}

fn passes_password(line: &str) -> bool {
    let takes_secret = |option: &str| {
        let name = option.split('=').next().unwrap_or_default().to_lowercase();
        let last = name.rsplit(['-', '_']).next().unwrap_or_default();
        // OpenSSL's -K and -k take a key and a password.
        option.starts_with('-')
            && (OPTION_WORDS.contains(&last) || (line.contains("openssl enc") && name == "-k"))
    };
    let has_login = |word: &str| {
        let host = word.split_once("://").and_then(|(_, rest)| rest.split('/').next());
        host.and_then(|host| host.split_once('@')).is_some_and(|(login, _)| login.contains(':'))
    };
    let lower = line.to_lowercase();
    let words: Vec<_> = line.split_whitespace().collect();
    let names_source = |index: usize| {
        words
            .get(index + 1)
            .is_some_and(|next| ["file:", "env:", "fd:", "stdin"].iter().any(|it| next.starts_with(it)))
    };
    MARKERS.iter().any(|marker| lower.contains(marker))
        || words
            .iter()
            .enumerate()
            .any(|(index, word)| (takes_secret(word) && !names_source(index)) || has_login(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_found_in_part_and_in_any_spelling() {
        let secret = b"\x9cK3y-Qz7#w\xf1\x02mB8@xLp0";
        for line in
            [&b"sign --with=3y-Qz7#w\xf1\x02mB8@"[..], b"-K 9C4B33792D517A372377", b"nEszeS1Rejcjd/ECbUI4"]
        {
            assert!(quotes(line, secret), "{}", line.escape_ascii());
        }
        assert!(quotes(b"login 1234", b"1234\n") && !quotes(b"sign a.key message", secret));
    }

    #[test]
    fn passwords_are_told_from_the_names_of_their_files() {
        let telling = [
            "openssl rsa -passin pass:abc",
            "gpg --passphrase abc",
            "t --api-token=abc",
            "curl https://u:p@localhost/",
            "openssl enc -K 00ff",
        ];
        for line in telling {
            assert!(passes_password(line), "{line}");
        }
        for line in [
            "openssl rsa -passin file:p",
            "openssl enc -pass env:P",
            "gpg --passphrase-file p",
            "curl -k https://localhost:8443/@",
        ] {
            assert!(!passes_password(line), "{line}");
        }
    }
}

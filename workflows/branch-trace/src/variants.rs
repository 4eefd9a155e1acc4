//! Makes up another secret of the same shape, for a second run.
//!
//! Whatever is kept could show in a trace unnoticed, so only the form is: lengths, framing and, where
//! the program insists, the class of each character.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// In a DER key, shorter fields are versions, parameters and public exponents.
const SHORTEST_SECRET_FIELD: usize = 16;
const DEEPEST_NESTING: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variation {
    /// Round 0 flips every bit of a binary secret. The others are random.
    pub round: u64,
    /// Digits stay digits, hex stays hex, and punctuation stays.
    pub keeps_classes: bool,
}

impl Variation {
    pub fn random(self) -> StdRng {
        StdRng::seed_from_u64(self.round)
    }

    /// `secret`, with the bytes in `part` changed.
    pub fn apply(self, secret: &[u8], part: Range<usize>) -> Vec<u8> {
        let mut varied = secret.to_vec();
        let end = part.end.min(secret.len());
        let (bytes, random) = (&mut varied[part.start.min(end)..end], &mut self.random());
        if let Some(fields) = secret_fields(bytes, 0).filter(|fields| !fields.is_empty()) {
            self.vary_fields(bytes, &fields, random);
        } else if !bytes.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
            self.vary_binary(bytes, random);
        } else if self.vary_pem(bytes, random).is_none() {
            self.vary_text(bytes, random);
        }
        varied
    }

    /// The same for an argument or a variable, which cannot hold a zero byte.
    pub fn apply_to_string(self, secret: &[u8]) -> Vec<u8> {
        self.apply(secret, 0..secret.len()).into_iter().map(|byte| byte.max(1)).collect()
    }

    fn vary_binary(self, bytes: &mut [u8], random: &mut StdRng) {
        bytes
            .iter_mut()
            .for_each(|byte| *byte ^= if self.round == 0 { 0xff } else { random.random_range(1..=0xff) });
    }

    fn vary_text(self, text: &mut [u8], random: &mut StdRng) {
        let is_hex = text.iter().all(|byte| !byte.is_ascii_alphanumeric() || byte.is_ascii_hexdigit());
        let has = |class: fn(&u8) -> bool| text.iter().any(class);
        let hex: &[u8] = if has(u8::is_ascii_uppercase) { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
        let is_hex = is_hex && has(u8::is_ascii_alphabetic);
        for byte in text.iter_mut().filter(|byte| byte.is_ascii_graphic()) {
            let class: Vec<u8> = match *byte {
                _ if !self.keeps_classes => (b'!'..=b'~').collect(),
                _ if !byte.is_ascii_alphanumeric() => continue,
                _ if is_hex => hex.to_vec(),
                // These are digits in base 32 and base 58 too.
                b'0'..=b'9' => (b'2'..=b'7').collect(),
                b'a'..=b'z' => (b'a'..=b'z').collect(),
                _ => (b'A'..=b'Z').collect(),
            };
            let others: Vec<_> = class.into_iter().filter(|other| other != byte).collect();
            *byte = others[random.random_range(0..others.len())];
        }
    }

    fn vary_fields(self, der: &mut [u8], fields: &[Field], random: &mut StdRng) {
        for field in fields {
            let bytes = &mut der[field.bytes.clone()];
            let before = bytes.to_vec();
            self.vary_binary(bytes, random);
            // A number keeps its length in bits and its parity, as primes and moduli must.
            if let Some(top) = before.iter().position(|&byte| byte != 0).filter(|_| field.is_number) {
                let highest = 1 << before[top].ilog2();
                bytes[..top].fill(0);
                bytes[top] = highest | (bytes[top] & (highest - 1));
                let last = bytes.len() - 1;
                bytes[last] = (bytes[last] & !1) | (before[last] & 1);
            }
        }
    }

    /// Varies each private key among the blocks of a PEM file. `None` if it has none in DER.
    fn vary_pem(self, text: &mut [u8], random: &mut StdRng) -> Option<()> {
        let (mut varied, mut digits, mut in_key) = (None, Vec::new(), false);
        for line in text.split_mut(|&byte| byte == b'\n') {
            if !line.starts_with(b"-----") {
                digits.extend(line.iter_mut().filter(|byte| in_key && byte.is_ascii_graphic()));
                continue;
            }
            if std::mem::replace(
                &mut in_key,
                line.starts_with(b"-----BEGIN") && line.trim_ascii().ends_with(b"PRIVATE KEY-----"),
            ) {
                let mut der =
                    STANDARD.decode(digits.iter().map(|digit| **digit).collect::<Vec<u8>>()).ok()?;
                let fields = secret_fields(&der, 0).filter(|fields| !fields.is_empty())?;
                self.vary_fields(&mut der, &fields, random);
                digits.drain(..).zip(STANDARD.encode(der).bytes()).for_each(|(digit, new)| *digit = new);
                varied = Some(());
            }
        }
        varied
    }
}

/// Whether a secret is a key in DER or PEM, whose frame every variation keeps.
pub fn is_framed(secret: &[u8]) -> bool {
    let any = Variation { round: 0, keeps_classes: false };
    secret_fields(secret, 0).is_some_and(|fields| !fields.is_empty())
        || any.vary_pem(&mut secret.to_vec(), &mut any.random()).is_some()
}

struct Field {
    bytes: Range<usize>,
    is_number: bool,
}

/// The long integers and octet strings of one DER sequence, or `None` if `der` is not one.
fn secret_fields(der: &[u8], depth: u32) -> Option<Vec<Field>> {
    const INTEGER: u8 = 2;
    const OCTET_STRING: u8 = 4;
    const SEQUENCE: u8 = 0x30;
    const CONSTRUCTED: u8 = 0x20;
    if depth > DEEPEST_NESTING || (depth == 0 && der.first() != Some(&SEQUENCE)) {
        return None;
    }
    let (mut fields, mut at) = (Vec::new(), 0);
    while at < der.len() {
        let (tag, bytes) = (der[at], contents(der, at).filter(|bytes| depth > 0 || bytes.end == der.len())?);
        let inner = &der[bytes.clone()];
        // PKCS #8 wraps a whole key in an octet string.
        let wraps = tag == OCTET_STRING
            && matches!(inner.first(), Some(&(SEQUENCE | OCTET_STRING | INTEGER)))
            && contents(inner, 0).is_some_and(|wrapped| wrapped.end == inner.len());
        if tag & CONSTRUCTED != 0 || wraps {
            let shift = |field: Field| Field {
                bytes: bytes.start + field.bytes.start..bytes.start + field.bytes.end,
                ..field
            };
            fields.extend(secret_fields(inner, depth + 1)?.into_iter().map(shift));
        } else if matches!(tag, INTEGER | OCTET_STRING) && inner.len() >= SHORTEST_SECRET_FIELD {
            fields.push(Field { bytes: bytes.clone(), is_number: tag == INTEGER });
        }
        at = bytes.end;
    }
    Some(fields)
}

/// Where the contents of the DER value at `at` lie.
fn contents(der: &[u8], at: usize) -> Option<Range<usize>> {
    let (start, len) = match usize::from(*der.get(at + 1)?) {
        short @ ..=0x7f => (at + 2, short),
        long @ 0x81..=0x83 => {
            let start = at + 2 + (long - 0x80);
            (start, der.get(at + 2..start)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte)))
        }
        _ => return None,
    };
    (start + len <= der.len()).then_some(start..start + len)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLIP: Variation = Variation { round: 0, keeps_classes: false };

    /// A PKCS #8 frame around one number of 128 bits.
    fn key(number: [u8; 16]) -> Vec<u8> {
        [&[0x30, 26, 2, 1, 0, 4, 21, 0x30, 19, 2, 17, 0][..], &number].concat()
    }

    fn pem(der: &[u8]) -> Vec<u8> {
        format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n", STANDARD.encode(der)).into()
    }

    #[test]
    fn keys_keep_their_frame_and_lose_their_numbers() {
        let mut flipped = [0x7e; 16];
        (flipped[0], flipped[15]) = (0xfe, 0x7f);
        assert_eq!(FLIP.apply(&key([0x81; 16]), 0..usize::MAX), key(flipped));
        assert_eq!(FLIP.apply(&pem(&key([0x81; 16])), 0..usize::MAX), pem(&key(flipped)));

        assert_eq!(FLIP.apply(&[1, 2, 3, 4], 1..3), [1, !2, !3, 4]);
    }

    #[test]
    fn every_character_of_a_text_changes() {
        let text = b"00ff:1a9c\n";
        let hex = Variation { round: 3, keeps_classes: true }.apply_to_string(text);
        for (old, new) in text.iter().zip(hex) {
            assert_eq!(
                (old.is_ascii_hexdigit(), *old != new),
                (new.is_ascii_hexdigit(), new.is_ascii_hexdigit())
            );
        }
        assert!(FLIP.apply_to_string(text).iter().zip(&text[..9]).all(|(new, old)| new != old));
    }

    #[test]
    fn damaged_keys_cause_no_panic() {
        let mut random = StdRng::seed_from_u64(2);
        for round in 0..4000 {
            let mut der = key(random.random());
            der[random.random_range(0..13)] = random.random();
            der.truncate(random.random_range(1..40));
            let secret = if round % 2 == 0 { pem(&der) } else { der };
            assert_eq!(Variation { round, keeps_classes: false }.apply(&secret, 0..99).len(), secret.len());
        }
    }
}

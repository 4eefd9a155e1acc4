//! Tells key parsing and assertions from the algorithm. This only orders a report, and hides nothing.

use iced_x86::{FlowControl, Instruction, Mnemonic};
use tacit_profile::Module;

use crate::binary::Binary;

/// A function whose name has one of these words reads or writes an encoding.
const ENCODING_WORDS: &[&str] =
    &["pem", "der", "asn1", "d2i", "i2d", "base64", "b64", "pkcs8", "pkcs12", "hex2bin", "unhex"];
/// So does one that has a word of each of these. Alone, "decode" names error correction and padding too.
const READING_WORDS: &[&str] = &["parse", "decode", "decoder", "load", "read", "store"];
const KEY_WORDS: &[&str] = &["key", "keyfile", "skey", "pkey", "privkey", "pk", "ossl"];

/// A call to a function whose name has one of these words does not return.
const FAILURE_WORDS: &[&str] = &["abort", "assert", "die", "panic", "panicking", "fatal", "misuse"];
/// Enough to set up a message's arguments.
const MAX_FAILURE_INSTRUCTIONS: usize = 24;

/// Splits `wc_RsaPrivateKeyDecode` at its underscores and before its capitals, and ignores C++ parameters.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for it in name.chars().take_while(|&it| it != '(') {
        spaced.extend((it.is_ascii_uppercase() && previous.is_ascii_lowercase()).then_some(' '));
        spaced.push(if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { ' ' });
        previous = it;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

fn has_any(words: &[String], wanted: &[&str]) -> bool {
    words.iter().any(|word| wanted.contains(&word.as_str()))
}

/// Whether a function's name says that it reads or writes an encoding, as of a key.
pub fn is_parser(function: &str) -> bool {
    let words = words(function);
    has_any(&words, ENCODING_WORDS) || has_any(&words, READING_WORDS) && has_any(&words, KEY_WORDS)
}

/// Whether one side of the branch never ran, and would have stopped the program.
pub fn is_assertion(branch: &Instruction, binary: &Binary, module: &Module) -> bool {
    let sides = [branch.near_branch_target(), branch.next_ip()];
    branch.flow_control() == FlowControl::ConditionalBranch
        && sides.into_iter().any(|side| !module.blocks.contains_key(&side) && stops(side, binary))
}

fn stops(mut address: u64, binary: &Binary) -> bool {
    for _ in 0..MAX_FAILURE_INSTRUCTIONS {
        let instruction = binary.instruction_at(address);
        if matches!(instruction.mnemonic(), Mnemonic::Ud2 | Mnemonic::Int3 | Mnemonic::Hlt)
            || binary.callee(&instruction).is_some_and(|name| has_any(&words(&name), FAILURE_WORDS))
        {
            return true;
        }
        address = match instruction.flow_control() {
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => instruction.next_ip(),
            FlowControl::UnconditionalBranch => instruction.near_branch_target(),
            _ => return false,
        };
    }
    false
}

#[test]
fn parsers_are_told_from_algorithms_by_whole_words() {
    for name in ["PEM_read_bio_ex", "wc_RsaPrivateKeyDecode", "br_skey_decoder_push", "OSSL_STORE_load"] {
        assert!(is_parser(name), "{name}");
    }
    for name in ["derive_key", "bch_decode", "br_i31_decode", "ladder_step", "load_4", "sign(pem const&)"] {
        assert!(!is_parser(name), "{name}");
    }
}

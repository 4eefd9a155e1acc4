//! Checks that the rules do not taint too much, which the CPU cannot show, over blocks too.

use super::{RUN_WORDS, block_of};
use crate::taint::bits::whole_bytes;
use crate::taint::registers::{BITS, FLAGS, OPMASKS, RAX, RCX, RSP, VECTOR_WORDS, VECTORS, Word};
use crate::taint::{Machine, Precision, Registers, SECRET, Scope, Shadow, SiteCounts, compile, repeat};

const RBX: Word = 3;
const XMM0: Word = VECTORS;
const XMM1: Word = VECTORS + VECTOR_WORDS;
const ALL: u64 = !0;
/// Where the runs of `block_of` hold `k1`, `ymm1`, and whether a `cmov` moves.
const K1_VALUE: Word = 17;
const YMM1_VALUE: Word = 28;
const CONDITION_VALUE: Word = 280;

/// Runs `code` with some bits secret, and with zeros in all that is captured but `values`.
/// Returns the registers, and how many branches were findings.
fn run(code: &[u8], secret: &[(Word, u64)], values: &[(Word, u64)]) -> (Registers, u64) {
    let summary = compile(&block_of(code, 0x1000), u64::MAX, Precision::Bits).unwrap();
    let (mut registers, mut words) = (Registers::default(), [0; RUN_WORDS]);
    for &(word, bits) in secret {
        (registers[word], registers[BITS + word]) = (whole_bytes(bits) & repeat(SECRET), bits);
    }
    values.iter().for_each(|&(word, value)| words[usize::from(word)] = value);
    let mut counts = vec![SiteCounts::default(); summary.sites.len()];
    Machine {
        registers: &mut registers,
        memory: &mut Shadow::default(),
        scope: &mut Scope::default(),
        read_only: &Default::default(),
        intrinsic: Default::default(),
        observed: &mut Default::default(),
        counts: &mut counts,
        words: &words,
        gates: Default::default(),
    }
    .run(&summary);
    (registers, counts.iter().map(|site| site.secret_branches).sum())
}

fn secret_bytes(code: &[u8], secret: &[(Word, u64)], result: Word) -> u64 {
    whole_bytes(run(code, secret, &[]).0[result])
}

#[test]
fn public_values_hide_secret_bits() {
    let bits = |code: &[u8], secret: u64, values: &[(Word, u64)]| {
        run(code, &[(RAX, secret)], values).0.secret_bits(RAX)
    };
    assert_eq!(bits(b"\x83\xe0\x7f", ALL, &[]), 0x7f, "and eax, 0x7f");
    assert_eq!(bits(b"\x83\xc8\x01", 0xff, &[]), 0xfe, "or eax, 1");
    assert_eq!(bits(b"\x21\xc8", 0xff, &[(RCX, 0x12)]), 0x12, "and eax, ecx");
    assert_eq!(bits(b"\x01\xc8", 0x0f, &[(RCX, 0x31)]), 0x7f, "add eax, ecx, whose carry stops");
    assert_eq!(bits(b"\x01\xc8", 0x0f, &[(RCX, 0x30)]), 0x0f, "add eax, ecx, without a carry");
    assert_eq!(bits(b"\x8d\x04\x81", 0x3, &[(RCX, 0x100)]), 0xc, "lea eax, [rcx + 4 * rax]");
    assert_eq!(bits(b"\xd3\xe0", 0x3, &[(RCX, 5)]), 0x60, "shl eax, cl");
    assert_eq!(bits(b"\x0f\xbe\xc0", 0x7f, &[]), 0x7f, "movsx eax, al");
    assert_eq!(bits(b"\x0f\x44\xc1", ALL, &[(CONDITION_VALUE, 1)]), 0, "cmove eax, ecx, which moves");
    assert_eq!(bits(b"\xf3\x0f\xbc\xc0", 0xff00, &[(RAX, 0x10)]), 0, "tzcnt eax, eax");
    assert_eq!(bits(b"\xc4\xe2\x78\xf3\xd0", 0xff00, &[(RAX, 0x10)]), 0, "blsmsk eax, eax");
    assert_eq!(bits(b"\xc4\xe2\x70\xf5\xc0", 0xff00, &[(RCX, 9)]), 0x100, "bzhi eax, eax, ecx");
}

#[test]
fn known_bits_decide_comparisons() {
    let branches = |code: &[u8], secret: u64, value: u64| run(code, &[(RAX, secret)], &[(RAX, value)]).1;
    for (code, name) in [
        (&b"\x83\xf8\xff\x74\x00"[..], "cmp eax, -1; je"),
        (b"\x3d\xff\x00\x00\x00\x77\x00", "cmp eax, 255; ja"),
        (b"\x3d\x00\x01\x00\x00\x72\x00", "cmp eax, 256; jb"),
        (b"\x85\xc0\x78\x00", "test eax, eax; js"),
    ] {
        assert_eq!([branches(code, 0xff, 7), branches(code, ALL, 7)], [0, 1], "{name}");
    }
    assert_eq!(
        [branches(b"\x85\xc0\x74\x00", 0xfe, 1), branches(b"\x85\xc0\x74\x00", 0xfe, 2)],
        [0, 1],
        "test; je"
    );
    let incremented = |value| branches(b"\xff\xc0\x74\x00", 0xffff_feff, value);
    assert_eq!([incremented(0), incremented(0x100)], [0, 1], "inc eax; je");
    assert_eq!(branches(b"\x3d\xff\x00\x00\x00\x72\x00", 0xff, 7), 1, "cmp eax, 255; jb");
    assert_eq!(branches(b"\x3d\xff\x00\x00\x00\xff\xc3\x77\x00", 0xff, 7), 1, "cmp eax, 255; inc ebx; ja");
}

#[test]
fn masks_and_indices_choose_elements() {
    let low = |code: &[u8], secret: &[(Word, u64)], values: &[(Word, u64)]| {
        run(code, secret, values).0.secret_bits(XMM0)
    };
    let control = [(YMM1_VALUE, 0x8080_8080_8080_0100)];
    assert_eq!(low(b"\x66\x0f\x38\x00\xc1", &[(XMM0, 0x1100)], &control), 0x1100, "pshufb xmm0, xmm1");
    let masked_move = b"\x62\xf1\x7f\xc9\x6f\xc1";
    assert_eq!(
        low(masked_move, &[(XMM1, ALL)], &[(K1_VALUE, 0b101)]),
        0xff_00ff,
        "vmovdqu8 zmm0{{k1}}{{z}}, zmm1"
    );
    assert_eq!(low(masked_move, &[(OPMASKS + 1, 0b10)], &[]), 0xff00, "the same, under a secret mask");
    let compared = run(b"\x62\xf1\x7d\x48\x74\xc9", &[(XMM1 + 7, 1 << 56)], &[]).0;
    assert_eq!(compared.secret_bits(OPMASKS + 1), 1 << 63, "vpcmpeqb k1, zmm0, zmm1");
}

#[test]
fn zeroing_idioms_clear_taint() {
    assert_eq!(secret_bytes(b"\x31\xc0", &[(RAX, ALL)], RAX), 0, "xor eax, eax");
    assert_eq!(secret_bytes(b"\x48\x29\xc0", &[(RAX, ALL), (FLAGS, ALL)], FLAGS) << 16, 0, "sub rax, rax");
    assert_eq!(secret_bytes(b"\x48\x19\xc0", &[(RAX, ALL)], RAX), 0, "sbb rax, rax");
    assert_eq!(secret_bytes(b"\x66\x0f\xef\xc0", &[(XMM0, ALL)], XMM0), 0, "pxor xmm0, xmm0");
    assert_eq!(secret_bytes(b"\xc5\xf1\x76\xc1", &[(XMM1, ALL)], XMM0), 0, "vpcmpeqd xmm0, xmm1, xmm1");
    assert_eq!(secret_bytes(b"\xc5\xf8\x77", &[(XMM0 + 2, ALL)], XMM0 + 2), 0, "vzeroupper");
}

#[test]
fn bytes_keep_their_own_taint() {
    assert_eq!(secret_bytes(b"\x0f\xb6\xc4", &[(RAX, 0xff00)], RAX), 0xff, "movzx eax, ah");
    assert_eq!(secret_bytes(b"\x25\x00\xff\x00\x00", &[(RAX, ALL)], RAX), 0xff00, "and eax, 0xff00");
    assert_eq!(secret_bytes(b"\x48\xc1\xe8\x0c", &[(RAX, 0xff_0000)], RAX), 0xffff, "shr rax, 12");
    assert_eq!(secret_bytes(b"\x01\xc8", &[(RCX, 0xff_0000)], RAX), 0xffff_0000, "add eax, ecx");
    assert_eq!(secret_bytes(b"\x0f\xc8", &[(RAX, 0xff)], RAX), 0xff00_0000, "bswap eax");
    assert_eq!(
        secret_bytes(b"\x66\x0f\x70\xc1\x1b", &[(XMM1 + 1, 0xff)], XMM0),
        0xff << 32,
        "pshufd xmm0, xmm1, 27"
    );
    assert_eq!(secret_bytes(b"\x66\x0f\xd7\xc0", &[(XMM0 + 1, 0xff)], RAX), 0xff00, "pmovmskb eax, xmm0");
}

#[test]
fn the_stack_pointer_stays_public() {
    assert_eq!(secret_bytes(b"\x48\x29\xc4", &[(RAX, ALL)], RSP), 0, "sub rsp, rax");
}

#[test]
fn taint_crosses_the_instructions_of_a_block() {
    // cmp eax, ecx; sbb rbx, rbx; add ecx, 1
    let mask_from_flags = b"\x39\xc8\x48\x19\xdb\x83\xc1\x01";
    assert_eq!(secret_bytes(mask_from_flags, &[(RAX, 0xff)], RBX), ALL);
    assert_eq!(secret_bytes(mask_from_flags, &[(RAX, 0xff)], FLAGS) & 0xffff_ffff, 0);
    // mov [rdi], eax; xor eax, eax; mov rbx, [rdi]
    assert_eq!(secret_bytes(b"\x89\x07\x31\xc0\x48\x8b\x1f", &[(RAX, ALL)], RBX), 0xffff_ffff);
    // mov ebx, ecx, which reads nothing secret and so takes the shortcut
    assert_eq!(secret_bytes(b"\x89\xcb", &[(RBX, ALL)], RBX), 0);
}

//! Checks that the rules do not taint too much, which the CPU cannot show, over blocks too.

use super::block_of;
use crate::taint::registers::{FLAGS, RAX, RCX, RSP, VECTORS, Word};
use crate::taint::{Machine, PUBLIC, Registers, SECRET, Scope, Shadow, SiteCounts, compile, repeat};

const RBX: Word = 3;
const XMM0: Word = VECTORS;
const XMM1: Word = VECTORS + 4;
const ALL: u64 = !0;

/// Runs `code` with some bytes secret and every address zero, and returns the secret bytes of `result`.
fn secret_bytes(code: &[u8], secret: &[(Word, u64)], result: Word) -> u64 {
    let summary = compile(&block_of(code, 0x1000), u64::MAX).unwrap();
    let mut registers = Registers::default();
    secret.iter().for_each(|&(word, bytes)| registers[word] = bytes & repeat(SECRET));
    Machine {
        registers: &mut registers,
        memory: &mut Shadow::default(),
        scope: &mut Scope::default(),
        read_only: &Default::default(),
        intrinsic: Default::default(),
        observed: &mut Default::default(),
        counts: &mut vec![SiteCounts::default(); summary.sites.len()],
        words: &[0; 96],
    }
    .run(&summary);
    u64::from_le_bytes(registers[result].to_le_bytes().map(|taint| if taint == PUBLIC { 0 } else { 0xff }))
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

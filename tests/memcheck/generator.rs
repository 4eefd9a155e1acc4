//! Writes C programs in which each function computes on secret and public numbers, and then branches on the result or
//! indexes a table with it. Whether that leaks depends on which bits survive.

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

const TYPES: [&str; 6] = ["uint8_t", "uint16_t", "uint32_t", "uint64_t", "int8_t", "int32_t"];

const PRELUDE: &str = r#"
#include <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <valgrind/memcheck.h>
/* Keeps the compiler from working out what the tools are to find. */
#define O(x) ({ __auto_type o = (x); __asm__ volatile("" : "+r"(o)); o; })
#define VECTOR(a, b) _mm_set_epi64x(a, b)
#define LOW(v) ({ __m128i w = (v); __asm__ volatile("" : "+x"(w)); (uint64_t)_mm_cvtsi128_si64(w); })
static inline uint64_t choose(uint64_t condition, uint64_t a, uint64_t b) {
    __asm__("test %2, %2; cmovz %1, %0" : "+r"(a) : "r"(b), "r"(condition) : "cc");
    return a;
}
uint64_t secret[4] = {0x9e3779b97f4a7c15, 0x6a09e667f3bcc908, 0x00000000ffff0001, 0x5be0cd19137e2179};
volatile uint64_t open[6] = {0, 1, 5, 0xff00, 0x0f0f0f0f0f0f0f0f, 0xc2b2ae3d27d4eb4f};
volatile uint8_t table[256], sink;
volatile union { uint64_t whole; uint8_t bytes[8]; } cell;
"#;

/// With an argument, it prints the functions whose branch or index does change with the secret.
const MAIN: &str = r#"
static uint64_t word(void) { return (uint64_t)random() << 42 ^ (uint64_t)random() << 21 ^ random(); }
static int varies(void (*function)(void)) {
    for (int trial = 0, first; trial < 20000; trial++) {
        for (int i = 0; i < 4; i++) {
            uint64_t sparse = word() & word() & word();
            secret[i] = (uint64_t[]){word(), sparse, ~sparse, 0, -1}[random() % 5];
        }
        sink = 0;
        function();
        if (trial == 0) first = sink;
        if (sink != first) return 1;
    }
    return 0;
}
int main(int argc, char **argv) {
    for (int i = 0; i < 256; i++) table[i] = i;
    VALGRIND_MAKE_MEM_UNDEFINED(secret, sizeof secret);
    for (int i = 0; functions[i]; i++)
        if (argc == 1) functions[i]();
        else if (varies(functions[i])) printf("f%d\n", i);
}
"#;

fn constant(random: &mut SmallRng) -> u64 {
    let position = random.random_range(0..64) >> random.random_range(0..3);
    *[
        1 << position,
        (1 << position) - 1,
        !0 << position,
        0xff << (position & !7),
        random.random::<u8>().into(),
    ]
    .choose(random)
    .unwrap()
}

fn expression(depth: u32, random: &mut SmallRng) -> String {
    if depth == 0 {
        return match random.random_range(0..5) {
            0 | 1 => format!("open[{}]", random.random_range(0..6)),
            2 => format!("O(secret[{}] & {:#x}u)", random.random_range(0..4), constant(random)),
            _ => format!("O(({})secret[{}])", TYPES.choose(random).unwrap(), random.random_range(0..4)),
        };
    }
    let [a, b] = [depth - 1, random.random_range(0..depth)].map(|depth| expression(depth, random));
    let (kind, count) = (TYPES.choose(random).unwrap(), random.random_range(1..32));
    let operator = ["&", "&", "|", "^", "+", "-"].choose(random).unwrap();
    let vector = ["and_si128", "or_si128", "andnot_si128", "xor_si128", "add_epi16", "unpacklo_epi8"]
        .choose(random)
        .unwrap();
    let inner = match random.random_range(0..18) {
        0..3 => format!("(uint64_t){a} {operator} {b}"),
        3 | 4 => format!("(uint32_t){a} {operator} (uint32_t){b}"),
        5..8 => format!("(uint64_t){a} {operator} {:#x}u", constant(random)),
        8 => format!("(uint64_t){a} << {count}"),
        9 => format!("({kind}){a} >> {count}"),
        10 => format!(
            "(uint64_t){a} {} (open[{}] & 31)",
            ["<<", ">>"].choose(random).unwrap(),
            random.random_range(0..6)
        ),
        11 => format!("({kind}){a}"),
        12 => format!("choose(open[{}], {a}, {b})", random.random_range(0..2)),
        13 => format!("({{ cell.whole = {a}; cell.bytes[{}] = open[2]; cell.whole; }})", count % 8),
        14 => format!("LOW(_mm_{vector}(VECTOR({a}, {b}), VECTOR(open[4], open[3])))"),
        15 => format!("LOW(_mm_{}_epi32(VECTOR(0, {a}), {count}))", ["slli", "srli"].choose(random).unwrap()),
        16 => format!("__builtin_bswap64({a})"),
        _ => format!("(uint64_t){a} * {b}"),
    };
    format!("O({inner})")
}

fn ending(random: &mut SmallRng) -> String {
    let condition = match random.random_range(0..8) {
        0..2 => {
            return format!(
                "sink = table[O(x >> {} & {:#x})];",
                random.random_range(0..64),
                constant(random) & 0xff
            );
        }
        2 | 3 => format!("x & {:#x}u", constant(random)),
        4 => format!("x == {:#x}u", constant(random)),
        5 => format!("(uint32_t)x != (uint32_t)open[{}]", random.random_range(0..6)),
        6 => "(int64_t)x < 0".into(),
        _ => format!("x < open[{}]", random.random_range(1..6)),
    };
    format!("if ({condition}) sink = 1;")
}

/// The functions are called `f0`, `f1` and so on.
pub fn program(functions: usize, random: &mut SmallRng) -> String {
    let mut text = PRELUDE.to_owned();
    for number in 0..functions {
        let (value, ending) = (expression(random.random_range(1..4), random), ending(random));
        text += &format!(
            "__attribute__((noinline)) void f{number}(void) {{ uint64_t x = O((uint64_t){value}); {ending} }}\n"
        );
    }
    let names = Vec::from_iter((0..functions).map(|number| format!("f{number}")));
    text + &format!("void (*functions[])(void) = {{{}, 0}};\n", names.join(", ")) + MAIN
}

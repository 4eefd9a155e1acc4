//! Random C programs with nested secret and public branches, loops, calls, early returns and stores.

#![allow(dead_code, reason = "each test file uses its own kind of program")]

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

const FUNCTIONS: usize = 4;
const PRELUDE: &str = r#"#include <string.h>
#include "dual-path/key.h"
static uint8_t key[32];
static volatile uint8_t known[8] = {0, 1, 2, 3, 200, 77, 0, 5};
static uint64_t words[8], *heap;
static uint16_t halves[8];
static uint8_t bytes[32];
static const uint32_t fixed[256] = {3, 1, 4, [77] = 1, [200] = 5, 9};
static uint64_t *volatile nowhere;
"#;
const MAIN: &str = "int main(int argc, char **argv) {
    uint64_t own[4] = {1, 2, 3, 4}, sum = 0;
    heap = calloc(8, sizeof *heap);
    read_key(argv[argc - 1], key, sizeof key);
    for (int turn = 0; turn < 2; turn++) sum += f0(own, sum);
    for (int i = 0; i < 32; i++) sum = sum * 31 + words[i % 8] + heap[i % 8] + halves[i % 8] + bytes[i] + own[i % 4];
    show(sum);
    return 0;
}
";

#[derive(Clone, Copy, PartialEq)]
pub enum Leaks {
    /// No address and no loop count depends on the key.
    Branches,
    /// Also secret indices, counts, switches and divisors, and paths that would fault if they were not wanted.
    All,
}

struct Generator {
    leaks: Leaks,
    random: StdRng,
    function: usize,
    loops: usize,
}

pub fn program(seed: u64, leaks: Leaks) -> String {
    let mut generator = Generator { leaks, random: StdRng::seed_from_u64(seed), function: 0, loops: 0 };
    let mut text = PRELUDE.to_owned();
    for function in (0..FUNCTIONS).rev() {
        generator.function = function;
        let body = generator.block(if function == 0 { 3 } else { 2 });
        text += &format!(
            "NOINLINE static uint64_t f{function}(uint64_t *outer, uint64_t x) {{\n\
             uint64_t local[4] = {{x, 5, 6, 7}}, y = {function};\n{body}return x + 3 * y + local[0] + local[3];\n}}\n"
        );
    }
    text + MAIN
}

impl Generator {
    fn below(&mut self, limit: usize) -> usize {
        self.random.random_range(0..limit)
    }

    fn variable(&mut self) -> String {
        let arrays = [("words", 8), ("heap", 8), ("halves", 8), ("bytes", 32), ("local", 4), ("outer", 4)];
        let &(array, length) = arrays.choose(&mut self.random).unwrap();
        match self.below(if self.leaks == Leaks::All { 9 } else { 8 }) {
            8 => format!("{array}[key[{}] % {length}]", self.below(32)),
            0 => "x".into(),
            1 => "y".into(),
            2 | 3 if self.loops > 0 => format!("{array}[i{} % {length}]", self.loops),
            _ => format!("{array}[{}]", self.below(length)),
        }
    }

    fn value(&mut self) -> String {
        let operator = ["+", "^", "-", "* 5 +"][self.below(4)];
        format!("(uint64_t){} {operator} ({} + {})", self.variable(), self.variable(), self.below(1000))
    }

    fn secret(&mut self) -> String {
        match self.below(6) {
            0 => format!("({} || {})", self.secret(), self.secret()),
            1 => format!("(key[{}] > 99 && known[{}])", self.below(32), self.below(8)),
            2 => format!("({} & 1)", self.variable()),
            _ => format!("(key[{}] >> {} & 1)", self.below(32), self.below(8)),
        }
    }

    fn block(&mut self, depth: usize) -> String {
        (0..1 + self.below(2) + depth / 2).map(|_| self.statement(depth)).collect()
    }

    /// A return from within a loop would make its count secret.
    fn arm(&mut self, depth: usize) -> String {
        let returns = (self.loops == 0 || self.leaks == Leaks::All) && self.below(5) == 0;
        let ending = if returns { format!("return {};\n", self.value()) } else { String::new() };
        format!("{{\n{}{ending}}}", self.block(depth - 1))
    }

    /// Every kind of statement that only `Leaks::All` has.
    fn leaking_statement(&mut self, depth: usize) -> String {
        let (byte, variable) = (format!("key[{}]", self.below(32)), self.variable());
        match self.below(if depth == 0 { 4 } else { 7 }) {
            0 => format!("{variable} += fixed[{byte}];\n"),
            1 => format!("if ({byte} & 3) {variable} = ({}) / ({byte} & 3);\n", self.value()),
            2 => format!(
                "if ({byte} + known[1] == known[0]) {variable} += *nowhere, *nowhere = x / known[0];\n"
            ),
            3 => format!("{{ uint64_t *p = {byte} & 1 ? heap : NULL; if (p) p[1] += {variable}; }}\n"),
            4 => {
                let cases: String = (0..6)
                    .map(|case| {
                        format!(
                            "case {case}: {{ {} }} {}\n",
                            self.statement(0),
                            ["break;", ""][self.below(4) / 3]
                        )
                    })
                    .collect();
                format!("switch ({byte} & 7) {{\n{cases}}}\n")
            }
            kind => {
                self.loops += 1;
                let (counter, body, secret) =
                    (format!("i{}", self.loops), self.block(depth - 1), self.secret());
                self.loops -= 1;
                let (count, ending) = if kind == 5 {
                    (format!("({byte} & 3)"), "continue")
                } else {
                    ("known[3]".into(), "break")
                };
                format!(
                    "for (unsigned {counter} = 0; {counter} < {count}; {counter}++) {{\n{body}if {secret} {ending};\ny++;\n}}\n"
                )
            }
        }
    }

    fn statement(&mut self, depth: usize) -> String {
        if self.leaks == Leaks::All && self.below(3) == 0 {
            return self.leaking_statement(depth);
        }
        match self.below(if depth == 0 { 5 } else { 12 }) {
            0 if self.function + 1 < FUNCTIONS => {
                let callee = self.function + 1 + self.below(FUNCTIONS - self.function - 1);
                let array = ["local", "outer", "heap", "words + 2"][self.below(4)];
                format!("y += f{callee}({array}, {});\n", self.value())
            }
            1 => format!("memmove(bytes + {}, bytes + {}, 9 + known[3]);\n", self.below(16), self.below(16)),
            0..5 => format!("{} = {};\n", self.variable(), self.value()),
            5 | 6 => format!("if {} {}\n", self.secret(), self.arm(depth)),
            7..10 => format!("if {} {} else {}\n", self.secret(), self.arm(depth), self.arm(depth)),
            10 => format!("if (known[{}]) {} else {}\n", self.below(8), self.arm(depth), self.arm(depth)),
            _ => {
                self.loops += 1;
                let (counter, count, body) =
                    (format!("i{}", self.loops), 1 + self.below(3), self.block(depth - 1));
                self.loops -= 1;
                format!(
                    "for (unsigned {counter} = 0; {counter} < known[{count}]; {counter}++) {{\n{body}}}\n"
                )
            }
        }
    }
}

//! Writes constant-time programs that publish their state only while it is public.
//!
//! A flag says when that is. Every test of it resolves late, so a core that guesses gets it wrong.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const FUNCTIONS: usize = 5;
const PRELUDE: &str = r#"#include "spectre.h"
static uint32_t schedule = 1;
static uint8_t state, table[16];
static size_t is_public = 1;
static inline uint32_t draw(uint32_t below) { return ((schedule = schedule * 1664525 + 1013904223) >> 16) % below; }
OPAQUE void publish(void) { transmit(state); }
OPAQUE void keep(void) { __asm__ volatile(""); }
void (*const handlers[2])(void) = {keep, publish};
uint8_t *table_in_use = table;
"#;

pub fn program(seed: u64) -> String {
    let mut random = StdRng::seed_from_u64(seed);
    let mut text = PRELUDE.to_owned();
    for function in 0..FUNCTIONS {
        text += &format!("OPAQUE void f{function}(void) {{ {} }}\n", block(&mut random, function, 2));
    }
    text + &format!(
        "static void run_round(size_t round) {{ (void)draw(round + 1); f{}(); }}\n",
        FUNCTIONS - 1
    )
}

/// It may call the first `callees` functions.
fn block(random: &mut StdRng, callees: usize, depth: u32) -> String {
    (0..2 + depth).map(|_| statement(random, callees, depth)).collect::<Vec<_>>().join("\n")
}

fn statement(random: &mut StdRng, callees: usize, depth: u32) -> String {
    let (index, count) = (random.random_range(0..16), random.random_range(2..4));
    match random.random_range(0..if depth == 0 { 7 } else { 10 }) {
        0 => format!("state = state * 5 + secret[{index}], is_public = 0;"),
        1 => format!("state = {index}, is_public = 1;"),
        2 => format!(
            "table_in_use[{index}] ^= state, state ^= table_in_use[{count}] ^ secret[0], is_public = 0;"
        ),
        3 => "if (late(is_public)) transmit(state);".into(),
        4 => "handlers[late(is_public)]();".into(),
        5 | 6 if callees > 0 && depth > 0 => format!("f{}();", random.random_range(0..callees)),
        // All the rounds together take the key out again.
        5 | 6 => format!(
            "state = 7 + {count} * secret[{index}], is_public = 1;
            for (size_t left = late({count}); left; left--) {{ state -= secret[{index}]; keep(); }}
            transmit(state);"
        ),
        7 => format!("for (volatile int i = 0; i < {count}; i++) {{ {} }}", block(random, 0, depth - 1)),
        8 => format!("for (uint32_t i = draw({count}); i; i--) {{ {} }}", block(random, 0, depth - 1)),
        _ => format!(
            "if (draw({count})) {{ {} }} else {{ {} }}",
            block(random, callees, depth - 1),
            block(random, 0, 0)
        ),
    }
}

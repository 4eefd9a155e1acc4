//! Checks the rules against the real CPU: changing a secret input never changes a public output.
//!
//! `TACIT_SEED` picks other random cases. `--nocapture` shows which forms are skipped, and why.

mod cpu;
mod inputs;
mod instructions;
mod precision;
mod replays;

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Code, Instruction, Register};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tacit_pintools::{Block, Capture, Captured};

use self::cpu::{Cpu, FLAGS, GENERAL, MEMORY, STATE_BYTES, State, X87_REGISTERS, X87_STATUS, XSAVE_HEADER};
use self::inputs::{Inputs, position_of, vector_position};
use super::registers::{self, Word};
use super::{Machine, PUBLIC, Registers, SECRET, Scope, Shadow, SiteCounts, Summary, WIDE, compile, repeat};

const INSTANCES_PER_FORM: usize = 16;
const TRIALS_PER_INSTANCE: usize = 6;

fn seed() -> u64 {
    std::env::var("TACIT_SEED").map_or(1, |seed| seed.parse().expect("TACIT_SEED is a number"))
}

/// A block whose runs hold every register at its start, and the general ones at its end.
fn block_of(code: &[u8], address: u64) -> Block {
    let general = |offset: usize, first: u16| {
        (0..16).map(move |it| Capture {
            offset: offset as u16,
            register: Captured::General(it),
            word: first + u16::from(it),
        })
    };
    let vectors =
        (0..16).map(|it| Capture { offset: 0, register: Captured::Vector(it), word: 32 + 4 * u16::from(it) });
    let captures = general(0, 0).chain(vectors).chain(general(code.len(), 16)).collect();
    Block { id: 0, address, code: code.to_vec(), captures }
}

fn captured_words(before: &State, after: &State) -> Vec<u64> {
    let general = [before, after].into_iter().flat_map(|state| GENERAL.step_by(8).map(|at| state.word(at)));
    general.chain((0..64).map(|word| before.word(vector_position(word / 4, word % 4 * 8)))).collect()
}

/// For each word of taint with bytes of its own, where a state has them.
fn exact_words() -> impl Iterator<Item = (Word, usize)> {
    let general = (0..16).map(|word| (word, GENERAL.start + 8 * usize::from(word)));
    let vectors = (0..64).map(|it| (registers::VECTORS + it as Word, vector_position(it / 4, it % 4 * 8)));
    general.chain(vectors).chain([(registers::FLAGS, FLAGS.start)])
}

/// The taint that the rules give each byte of the state. Bytes that mean nothing count as secret.
fn predict(
    summary: &Summary,
    memory: &mut Shadow,
    secret: &State,
    words: &[u64],
    base: u64,
) -> (State, SiteCounts) {
    let mut registers = Registers::default();
    let in_memory = || MEMORY.step_by(8).map(|at| (base + (at - MEMORY.start) as u64, at));
    exact_words().for_each(|(word, at)| registers[word] = secret.word(at));
    registers[registers::X87] = secret.word(X87_REGISTERS.start);
    in_memory().for_each(|(address, at)| _ = memory.store(address, 8, secret.word(at)));

    let counts = &mut [SiteCounts::default()];
    let scope = &mut Scope::default();
    Machine {
        registers: &mut registers,
        memory,
        scope,
        read_only: &Default::default(),
        intrinsic: Default::default(),
        observed: &mut Default::default(),
        counts,
        words,
    }
    .run(summary);

    let mut taint = State([SECRET; STATE_BYTES]);
    exact_words().for_each(|(word, at)| taint.set_word(at, registers[word]));
    taint.0[X87_STATUS].fill(registers[registers::X87] as u8);
    taint.0[X87_REGISTERS].fill(registers[registers::X87] as u8);
    taint.0[cpu::MXCSR].fill(registers[registers::MXCSR] as u8);
    in_memory().for_each(|(address, at)| taint.set_word(at, memory.load(address, 8)));
    // The stack pointer is public by decree.
    taint.set_word(position_of(Register::RSP), repeat(SECRET));
    (taint, counts[0])
}

/// `None` if the instruction faulted.
fn trial(
    cpu: &mut Cpu,
    memory: &mut Shadow,
    instruction: &Instruction,
    summary: &Summary,
    inputs: &Inputs,
) -> Option<Result<(), String>> {
    let [first, second] = &inputs.states;
    let ((first_output, first_branched), (second_output, second_branched)) =
        (cpu.run(first)?, cpu.run(second)?);
    let secret = State(inputs.is_secret.map(|is_secret| if is_secret { SECRET } else { PUBLIC }));
    let [(first_taint, counts), (second_taint, second_counts)] =
        [(first, &first_output), (second, &second_output)].map(|(before, after)| {
            predict(summary, memory, &secret, &captured_words(before, after), cpu.memory_address())
        });

    if first_branched != second_branched && counts.secret_branches == 0 {
        return Some(Err("a secret branch was missed".into()));
    }
    for at in (0..STATE_BYTES).filter(|&at| first_output.0[at] != second_output.0[at]) {
        let is_undefined =
            FLAGS.contains(&at) && instruction.rflags_undefined() >> (at - FLAGS.start) & 1 != 0;
        // Whether a component counts as in use is up to the CPU.
        let is_header = instruction.is_save_restore_instruction() && at == MEMORY.start + XSAVE_HEADER.start;
        if is_undefined || is_header {
            continue;
        }
        // Through a secret address or count, each run writes other bytes, and can mark only its own.
        let (one, other) = (first_taint.0[at], second_taint.0[at]);
        if if MEMORY.contains(&at) { one | other } else { one & other } & WIDE == 0 {
            return Some(Err(format!("byte {at} of the state depends on a secret, but is public")));
        }
        if MEMORY.contains(&at)
            && !inputs.is_secret[at]
            && counts.secret_stores + second_counts.secret_stores == 0
        {
            return Some(Err("a secret store was missed".into()));
        }
    }
    Some(Ok(()))
}

/// Returns how many trials ran to their end.
fn check_form(code: Code, cpu: &mut Cpu, random: &mut SmallRng) -> Result<usize, String> {
    let (mut completed, mut memory) = (0, Shadow::default());
    for _ in 0..INSTANCES_PER_FORM {
        let Some((instruction, bytes)) = instructions::draw(code, cpu, random) else { break };
        let describe = |problem: String| format!("{code:?}, `{instruction}`: {problem}");
        let summary = compile(&block_of(&bytes, cpu.code_address()), u64::MAX)
            .map_err(|_| describe("no rule".into()))?;
        cpu.load(&bytes);
        for _ in 0..TRIALS_PER_INSTANCE {
            let inputs = Inputs::draw(&instruction, cpu.memory_address(), random);
            completed += trial(cpu, &mut memory, &instruction, &summary, &inputs)
                .transpose()
                .map_err(describe)?
                .map_or(0, |()| 1);
        }
    }
    Ok(completed)
}

#[test]
fn secret_inputs_never_change_public_outputs() {
    let seed = seed();
    let (mut cpu, mut random) = (Cpu::new(), SmallRng::seed_from_u64(seed));
    let mut skipped: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    let (mut forms, mut trials, mut failures) = (0, 0, Vec::new());
    for code in Code::values().filter(|code| code.op_code().is_instruction() && code.op_code().mode64()) {
        let reason =
            instructions::reason_to_skip(code).or_else(|| match check_form(code, &mut cpu, &mut random) {
                Ok(0) => Some("has no instance that ran without a fault"),
                Ok(completed) => {
                    (forms, trials) = (forms + 1, trials + completed);
                    None
                }
                Err(failure) => {
                    failures.push(failure);
                    None
                }
            });
        if let Some(reason) = reason {
            skipped.entry(reason).or_default().insert(format!("{:?}", code.mnemonic()).to_lowercase());
        }
    }
    for (reason, names) in skipped {
        println!("Skipped forms, {reason}: {}", Vec::from_iter(names).join(" "));
    }
    println!("Checked {forms} forms in {trials} trials.");
    assert!(failures.is_empty(), "with seed {seed}:\n{}", failures.join("\n"));
    assert!(forms > 1500, "only {forms} forms ran");
}

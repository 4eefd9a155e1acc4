//! Wrong paths run whatever bytes they find, so none may harm the simulator or outlast a roll-back.

use rand::rngs::StdRng;
use rand::{Rng, RngCore, SeedableRng};

use super::memory::{EXECUTE, PAGE, READ, WRITE};
use super::{Machine, Program, word};

const CODE: u64 = 0x10_0000;
const DATA: u64 = 0x20_0000;
const CODE_BYTES: u64 = 16 * PAGE;
/// Openings that lead to the rarer parts of the instruction set.
const OPENINGS: [&[u8]; 10] = [
    &[],
    &[0x48],
    &[0x0f],
    &[0x66, 0x0f],
    &[0xf3, 0x0f],
    &[0x66, 0x0f, 0x38],
    &[0x66, 0x0f, 0x3a],
    &[0xc5],
    &[0xc4, 0xe2],
    &[0xd9],
];

fn snapshot(machine: &mut Machine) -> (Vec<u64>, Vec<u8>) {
    let mut data = vec![0; 2 * PAGE as usize];
    machine.process.memory.read(DATA, &mut data).unwrap();
    (machine.thread.cpu.words[..usize::from(word::X87 + word::X87_WORDS)].to_vec(), data)
}

#[test]
fn any_bytes_can_be_run_and_taken_back() {
    let mut random = StdRng::seed_from_u64(5);
    let mut machine = Machine::new(&Program::new("/bin/sh", ["sh"]), 0, 1.0).unwrap();
    let mut bytes = vec![0; CODE_BYTES as usize];
    random.fill_bytes(&mut bytes);
    machine.process.memory.map(DATA..DATA + 2 * PAGE, READ | WRITE, None);
    machine.process.memory.write(DATA, &bytes[..2 * PAGE as usize]).unwrap();
    for slot in bytes.chunks_mut(4) {
        let opening = OPENINGS[random.random_range(0..OPENINGS.len())];
        slot[..opening.len()].copy_from_slice(opening);
    }
    machine.process.memory.map(CODE..CODE + CODE_BYTES, READ | WRITE, None);
    machine.process.memory.write(CODE, &bytes).unwrap();
    machine.process.memory.protect(CODE..CODE + CODE_BYTES, READ | EXECUTE);
    let mut ran = 0;
    for _ in 0..20_000 {
        for register in 0..16 {
            let near_data = DATA + 16 * random.random_range(0..PAGE / 8);
            let choices = [near_data, near_data, near_data + 13, 0, u64::MAX, 1 << 63, random.random()];
            machine.thread.cpu[register] = choices[random.random_range(0..choices.len())];
        }
        let (before, start) = (snapshot(&mut machine), machine.journal.checkpoint());
        let first = CODE + 4 * random.random_range(0..CODE_BYTES / 4);
        for address in (first..).step_by(4).take(6) {
            ran += u32::from(machine.fetch(address).and_then(|id| machine.speculate(id)).is_ok());
        }
        machine.state().roll_back(start);
        assert!(snapshot(&mut machine) == before, "at {first:#x}");
    }
    assert!(ran > 20_000, "only {ran} instructions ran");
}

//! What a host finds in the memory of a masked program, read from outside while that waits.

mod support;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};

use support::{KEY_B, Scratch};

const PAGE: u64 = 4096;

struct Waiting {
    child: Child,
    memory: File,
    /// Two blocks whose value is zero.
    blocks: [u64; 2],
    mask_distance: u64,
}

impl Waiting {
    fn start(scratch: &Scratch, program: &str) -> Self {
        let mut command = scratch.shell(&format!("exec {program} b.key"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let numbers: Vec<u64> = line.split_whitespace().map(|word| word.parse().unwrap()).collect();
        let memory = File::open(format!("/proc/{}/mem", child.id())).unwrap();
        Self { child, memory, blocks: [numbers[0], numbers[1]], mask_distance: numbers[2] }
    }

    fn block(&self, address: u64) -> [u8; 16] {
        let mut block = [0; 16];
        self.memory.read_exact_at(&mut block, address).unwrap();
        block
    }

    /// The address of each copy of these bytes in writable memory.
    fn places_of(&self, wanted: &[u8]) -> Vec<u64> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.child.id())).unwrap();
        let mut places = Vec::new();
        for line in maps.lines().filter(|line| line.contains(" rw")) {
            let mut bounds = line.split([' ', '-']).map(|it| u64::from_str_radix(it, 16).unwrap());
            let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            // A stack's mapping may be longer than the kernel will grow it.
            if self.memory.read_exact_at(&mut bytes, start).is_ok() {
                let found =
                    (start..).zip(bytes.windows(wanted.len())).filter(|(_, window)| *window == wanted);
                places.extend(found.map(|(address, _)| address));
            }
        }
        places
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        self.child.wait().unwrap();
    }
}

fn hardened() -> Scratch {
    let scratch = Scratch::new();
    scratch.succeed(
        "cc -O2 \"$SAMPLES/host-view.c\" -o view && \"$TACIT\" harden --secret-file a.key -o out -- ./view a.key",
    );
    scratch
}

#[test]
fn a_block_of_zeros_has_no_equal_at_its_page_offset() {
    let program = Waiting::start(&hardened(), "out/view");
    for address in program.blocks {
        let (block, mask) = (program.block(address), address.wrapping_add(program.mask_distance));
        // The block does equal its mask, which a host would see if the two were at one offset.
        let equals = program.places_of(&block);
        assert!(block != [0; 16] && equals.contains(&mask));
        let comparable: Vec<_> = equals.into_iter().filter(|other| other % PAGE == address % PAGE).collect();
        assert_eq!(comparable, [address]);
    }
}

#[test]
fn a_fault_that_masking_causes_leaves_no_copy_of_the_key() {
    let scratch = hardened();
    assert!(!Waiting::start(&scratch, "./view").places_of(&KEY_B[..16]).is_empty());
    assert_eq!(Waiting::start(&scratch, "out/view").places_of(&KEY_B[..16]), [0u64; 0]);
}

//! Traces `subject.c`, and checks the events that the reader delivers.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tacit_pintools::{Block, Captured, Event, Launch, Observer, Origin, Runs, Tracer};

/// `movb $0x5a, (%rbx)`
const MARKED_STORE: &[u8] = b"\xc6\x03\x5a";

#[derive(Debug, PartialEq)]
enum Seen {
    Program,
    ThreadStart,
    Forking(u64),
    Forked(u64),
    Mark(u64, u64),
    Signal(i32, u64),
    SignalReturn(u64),
    FaultAtMarkedStore,
}

#[derive(Default)]
struct Recorder {
    seen: Vec<(Origin, Seen)>,
    mapped: Vec<PathBuf>,
    /// Of the first process to define each id.
    blocks: HashMap<u32, Block>,
    stored_to: Vec<u64>,
}

impl Observer for Recorder {
    fn event(&mut self, origin: Origin, event: Event<'_>) {
        let seen = match event {
            Event::Program { .. } => Seen::Program,
            Event::ThreadStart { .. } => Seen::ThreadStart,
            Event::Forking { fork } => Seen::Forking(fork),
            Event::Forked { fork } => Seen::Forked(fork),
            Event::Signal { number, frame } => Seen::Signal(number, frame),
            Event::SignalReturn { frame } => Seen::SignalReturn(frame),
            Event::SyscallExit { call, result } if call.number == libc::SYS_getpgid => {
                assert_eq!(result, -i64::from(libc::ESRCH));
                Seen::Mark(call.arguments[1], call.arguments[2])
            }
            Event::Fault { run, address } => {
                let block = &self.blocks[&run.block];
                assert!(block.code[(address - block.address) as usize..].starts_with(MARKED_STORE));
                Seen::FaultAtMarkedStore
            }
            Event::Mapping { path, .. } => return self.mapped.push(path.to_owned()),
            Event::Block(block) => {
                self.blocks.entry(block.id).or_insert(block.clone());
                return;
            }
            _ => return,
        };
        self.seen.push((origin, seen));
    }

    fn runs(&mut self, origin: Origin, runs: &mut Runs) {
        for run in runs.filter(|_| origin == self.seen[0].0) {
            let block = &self.blocks[&run.block];
            if block.code.starts_with(MARKED_STORE) {
                self.stored_to.push(run.words[usize::from(block.word_of(Captured::General(3), 0).unwrap())]);
            }
        }
    }
}

impl Recorder {
    fn kinds(&self) -> Vec<&Seen> {
        self.seen.iter().map(|(_, seen)| seen).collect()
    }
}

fn trace(task: &str, expected_status: i32) -> Recorder {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("subject");
    let mut compiler = Command::new("cc");
    assert!(
        compiler.args(["-O1", "-pthread", "tests/subject.c", "-o"]).arg(&program).status().unwrap().success()
    );

    let arguments = vec![program.clone().into(), task.into()];
    let tracer = Tracer::start(Launch {
        program,
        arguments,
        stdin: Stdio::null(),
        stdout: Stdio::null(),
        values: Vec::new(),
        watch: None,
    })
    .unwrap();
    let mut recorder = Recorder::default();
    assert_eq!(tracer.finish(&mut recorder).unwrap().code(), Some(expected_status));
    recorder
}

#[test]
fn every_address_and_module_arrives() {
    let recorder = trace("loop", 0);
    let [Seen::Program, &Seen::Mark(start, length)] = recorder.kinds()[..] else {
        panic!("{:?}", recorder.seen)
    };
    assert!(recorder.stored_to.iter().copied().eq(start..start + length));
    for name in ["subject", "ld-linux", "libc.so", "[vdso]"] {
        assert!(recorder.mapped.iter().any(|path| path.to_str().unwrap().contains(name)), "{name}");
    }
}

#[test]
fn a_hundred_threads_at_once() {
    let recorder = trace("threads", 0);
    let (starts, marks) = recorder.seen[1..].split_at(100);
    assert!(
        starts.iter().all(|(_, seen)| *seen == Seen::ThreadStart),
        "all start before any passes the barrier"
    );
    let threads = |events: &[(Origin, Seen)]| events.iter().map(|it| it.0.thread).collect::<BTreeSet<_>>();
    assert_eq!(threads(marks).len(), 100);
    assert_eq!(threads(starts), threads(marks));
}

#[test]
fn fork_and_exec_beside_busy_threads() {
    let mut recorder = trace("fork", 7);
    recorder.seen.retain(|(_, seen)| *seen != Seen::ThreadStart);
    let &Seen::Forking(fork) = recorder.kinds()[1] else { panic!("{:?}", recorder.seen) };
    assert_eq!(recorder.kinds()[2..], [&Seen::Forked(fork), &Seen::Program, &Seen::Mark(1, 0)]);
    let processes: Vec<u32> = recorder.seen.iter().map(|(origin, _)| origin.process).collect();
    assert!(processes[0] == processes[1] && processes[1] != processes[2] && processes[2] == processes[4]);
}

#[test]
fn signals_and_faults() {
    let recorder = trace("signals", 0);
    let is_expected = matches!(
        recorder.kinds()[1..],
        [
            Seen::Signal(libc::SIGUSR1, frame),
            Seen::Mark(10, 0),
            Seen::SignalReturn(left),
            Seen::FaultAtMarkedStore,
            Seen::Signal(libc::SIGSEGV, _),
            Seen::Mark(11, 0),
        ] if frame == left
    );
    assert!(is_expected, "{:?}", recorder.kinds());
}

#[test]
fn cpuid_shows_only_the_allowed_features() {
    #[allow(unused_unsafe, reason = "older compilers require the block")]
    // SAFETY: every x86-64 CPU has the instruction.
    let real = unsafe { std::arch::x86_64::__cpuid_count(7, 0) };
    let [_, ebx, ecx, _] = tacit_platform::cpuid::allowed(7, 0);
    let visible = Seen::Mark((real.ebx & ebx).into(), (real.ecx & ecx).into());
    assert_eq!(trace("cpuid", 0).kinds()[1], &visible);
}

//! Follows the events of a traced program, and turns what it saw into a profile.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tacit_pintools::{Block, Event, Observer, Origin, Run};
use tacit_profile::{Module, Profile};

use crate::Error;
use crate::blocks::{AnalysedBlock, Blocks};
use crate::calls::Effects;
use crate::channels::Channels;
use crate::export::add_evidence;
use crate::modules::Modules;
use crate::process::Process;
use crate::residence::Residents;
use crate::sources::{Secrets, Source, Sources};
use crate::syscalls::Kernel;
use crate::taint::{Exit, Intrinsic, Machine, Observed, Unsupported, compile};

pub struct Analysis {
    program: PathBuf,
    /// Only the processes that run `program`.
    processes: HashMap<u32, Process>,
    /// Copies that wait for their child's first event, each with the thread that forked.
    forks: HashMap<u64, (Process, u32)>,
    blocks: Blocks,
    modules: Modules,
    kernel: Kernel,
    intrinsic: Intrinsic,
    /// Empty between runs; kept for its allocation.
    observed: Observed,
    executed_programs: BTreeSet<PathBuf>,
    residents: Residents,
    threaded: bool,
    failure: Option<Error>,
}

impl Analysis {
    /// `program` is a canonical path.
    pub fn new(program: &Path, secrets: &Secrets) -> Result<Self, Error> {
        let sources = Sources::new(secrets)?;
        Ok(Self {
            program: program.to_owned(),
            processes: HashMap::new(),
            forks: HashMap::new(),
            blocks: Blocks::default(),
            modules: Modules::new(&secrets.declassified),
            intrinsic: sources.intrinsic(),
            observed: Observed::default(),
            kernel: Kernel {
                sources,
                channels: Channels::default(),
                secret_syscalls: BTreeSet::new(),
                unmasked_sources: BTreeSet::new(),
            },
            executed_programs: BTreeSet::new(),
            residents: Residents::default(),
            threaded: false,
            failure: None,
        })
    }

    pub fn has_seen_code(&self) -> bool {
        !self.blocks.all.is_empty()
    }

    pub fn into_profile(mut self) -> Result<Profile, Error> {
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        if self.blocks.all.iter().any(|block| block.runs > 0 && block.summary.draws_random()) {
            self.kernel.sources.read_random();
        }
        if let Some(source) = self.kernel.sources.first_unread() {
            return Err(Error::NeverRead(source.to_owned()));
        }
        if let Some(name) = self.modules.declassified.iter().filter(|it| !*it.1).map(|it| it.0).min() {
            return Err(Error::UnknownFunction(name.clone()));
        }
        let mut profile = Profile {
            program: self.program,
            secret_syscalls: self.kernel.secret_syscalls,
            unmasked_sources: self.kernel.unmasked_sources,
            executed_programs: self.executed_programs,
            threaded: self.threaded,
            ..Profile::default()
        };
        for file in self.modules.files {
            let (path, opened_as, sha256) = (file.path, file.opened_as, file.sha256);
            profile.modules.push(Module { path, opened_as, sha256, ..Module::default() });
        }
        for block in self.blocks.all.iter().filter(|block| block.runs > 0) {
            match block.placement.as_ref().map(|placement| (placement.module, placement.bias)) {
                Some((Some(id), bias)) => block.add_to(&mut profile.modules[id], bias),
                Some((None, _)) => {}
                None => profile.ran_generated_code = true,
            }
        }
        add_evidence(&mut profile, &self.blocks, &self.kernel.sources);
        for mut process in self.processes.into_values() {
            self.residents.add(process.layout, &mut process.memory);
        }
        self.residents.export(&mut profile);
        Ok(profile)
    }

    fn end_process(&mut self, id: u32) {
        if let Some(mut process) = self.processes.remove(&id) {
            self.residents.add(process.layout, &mut process.memory);
        }
    }

    fn start_program(&mut self, origin: Origin, path: &Path) {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        self.end_process(origin.process);
        if path == self.program {
            self.processes.insert(origin.process, Process::default());
        } else {
            self.executed_programs.insert(path);
        }
    }

    fn start_fork(&mut self, origin: Origin, fork: u64) {
        self.end_process(origin.process);
        if let Some((mut child, forking_thread)) = self.forks.remove(&fork) {
            let only_thread = std::mem::take(child.thread(forking_thread));
            child.threads = HashMap::from([(origin.thread, only_thread)]);
            self.processes.insert(origin.process, child);
        }
    }

    fn map(&mut self, origin: Origin, address: u64, offset: u64, path: &Path) {
        let Some(process) = self.processes.get_mut(&origin.process) else { return };
        let opened_as = process.thread(origin.thread).mapping.take();
        if !path.is_absolute() {
            return process.layout.place_vdso(address);
        }
        let Some(id) = self.modules.find(path) else { return };
        process.layout.place(id, &self.modules.files[id], address, offset);
        self.modules.files[id].opened_as.extend(opened_as);
        // The kernel opens the loader, under the name that the program gives.
        if self.modules.files[id].path == self.program
            && let Some(interpreter) = self.modules.files[id].interpreter.clone()
            && let Some(loader) = self.modules.find(&interpreter)
        {
            self.modules.files[loader].opened_as.insert(interpreter);
        }
    }

    fn define(&mut self, origin: Origin, block: &Block) {
        let Some(process) = self.processes.get_mut(&origin.process) else { return };
        let id = block.id as usize;
        process.blocks.resize(process.blocks.len().max(id + 1), None);
        match AnalysedBlock::new(block, &process.layout) {
            Ok(analysed) => {
                process.blocks[id] = Some(self.blocks.all.len());
                self.blocks.all.push(analysed);
            }
            Err(Unsupported { address, instruction }) => {
                let placed = process.layout.at(address).and_then(|it| Some((it.module?, it.bias)));
                let place = placed.map_or(format!("{address:#x}"), |(id, bias)| {
                    format!("{}+{:#x}", self.modules.files[id].path.display(), address.wrapping_sub(bias))
                });
                self.failure.get_or_insert(Error::Unsupported { instruction, place });
            }
        }
    }

    /// Runs the instructions before the one that faulted.
    fn run_until(&mut self, origin: Origin, run: Run, end: u64) {
        let Some(process) = self.processes.get_mut(&origin.process) else { return };
        let Some(&Some(index)) = process.blocks.get(run.block as usize) else { return };
        let block = &mut self.blocks.all[index];
        if !block.summary.sites.contains(&end) {
            return self.runs(origin, std::iter::once(run));
        }
        let Ok(summary) = compile(&block.source, end) else { return };
        let thread = process.threads.entry(origin.thread).or_default();
        block.runs += 1;
        Machine {
            registers: &mut thread.registers,
            memory: &mut process.memory,
            scope: &mut thread.calls.scope,
            read_only: &process.layout.read_only,
            intrinsic: self.intrinsic,
            observed: &mut self.observed,
            counts: &mut block.counts,
            words: run.words,
        }
        .run(&summary);
        self.blocks.record(
            index,
            &mut self.observed,
            &mut thread.calls,
            run.words,
            &process.layout.read_only,
        );
    }

    fn classify(
        &mut self,
        origin: Origin,
        bytes: Range<u64>,
        read: impl Fn(&mut Sources) -> Option<&Source>,
    ) {
        if let Some(process) = self.processes.get_mut(&origin.process)
            && !bytes.is_empty()
            && let Some(source) = read(&mut self.kernel.sources)
        {
            process.memory.fill(bytes, source.taint);
            self.kernel.unmasked_sources.insert(source.name.clone());
        }
    }

    fn process_event(&mut self, origin: Origin, event: Event) {
        let Some(process) = self.processes.get_mut(&origin.process) else { return };
        match event {
            Event::ThreadStart { is_vfork } => {
                self.threaded |= !is_vfork;
                process.start_thread(origin.thread, is_vfork);
            }
            Event::ThreadExit => _ = process.threads.remove(&origin.thread),
            // A process may be without threads for a moment, while a new one has yet to report.
            Event::SyscallEntry(call)
                if call.number == libc::SYS_exit_group && !process.thread(origin.thread).is_vfork =>
            {
                self.end_process(origin.process);
            }
            Event::Forking { fork } => _ = self.forks.insert(fork, (process.clone(), origin.thread)),
            Event::SyscallEntry(call) => self.kernel.enter(process, origin.thread, call),
            Event::SyscallExit { call, result } => {
                self.kernel.exit(process, origin.thread, call, result, &self.modules)
            }
            Event::Opened { fd, path } => _ = process.opened.insert(fd, path.to_owned()),
            Event::Channel { ends } => self.kernel.channels.connect(ends),
            Event::Signal { frame, .. } => process.enter_handler(origin.thread, frame),
            Event::SignalReturn { frame } => process.leave_handler(origin.thread, frame),
            _ => {}
        }
    }
}

impl Observer for Analysis {
    fn event(&mut self, origin: Origin, event: Event<'_>) {
        match event {
            Event::Program { path } => self.start_program(origin, path),
            Event::Forked { fork } => self.start_fork(origin, fork),
            Event::Mapping { address, offset, path } => self.map(origin, address, offset, path),
            Event::Block(block) => self.define(origin, block),
            Event::Fault { run, address } => self.run_until(origin, run, address),
            Event::Argument { index, bytes } => self.classify(origin, bytes, |it| it.read_argument(index)),
            Event::Variable { name, value } => self.classify(origin, value, |it| it.read_variable(name)),
            Event::Value { index, bytes } => self.classify(origin, bytes, |it| it.read_value(index)),
            other => self.process_event(origin, other),
        }
    }

    fn runs<'a>(&mut self, origin: Origin, runs: impl Iterator<Item = Run<'a>>) {
        let Some(process) = self.processes.get_mut(&origin.process) else { return };
        let thread = process.threads.entry(origin.thread).or_default();
        for Run { block, words } in runs {
            let Some(&Some(index)) = process.blocks.get(block as usize) else { continue };
            if let Some(role) = self.blocks.all[index].role {
                self.blocks.pass_length(role.length_taint(&thread.registers), &thread.calls);
                thread.calls.enter(role, self.blocks.all[index].arguments(words), &mut thread.registers);
            }
            let block = &mut self.blocks.all[index];
            block.runs += 1;
            thread.position = block.source.address;
            let (registers, memory) = (&mut thread.registers, &mut process.memory);
            let (scope, read_only) = (&mut thread.calls.scope, &process.layout.read_only[..]);
            Machine {
                registers,
                memory,
                scope,
                read_only,
                intrinsic: self.intrinsic,
                observed: &mut self.observed,
                counts: &mut block.counts,
                words,
            }
            .run(&block.summary);
            self.blocks.record(index, &mut self.observed, &mut thread.calls, words, read_only);
            let block = &self.blocks.all[index];
            match &block.summary.exit {
                Exit::Other => {}
                Exit::Jump => thread.calls.jump(index),
                Exit::Call { slot } => thread.calls.call(slot.resolve(words), block.last_site(), index),
                Exit::Return { slot, result } => {
                    let result = words.get(usize::from(*result)).copied().unwrap_or(0);
                    thread.calls.ret(
                        slot.resolve(words),
                        result,
                        Effects { registers, memory, layout: &mut process.layout },
                    );
                }
            }
        }
    }
}

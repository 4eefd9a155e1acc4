//! Follows the events of a traced program, and turns what it saw into a profile.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tacit_pintools::{Block, Event, Observer, Origin, Run, Runs};
use tacit_profile::{Conduct, Module, Profile, Record};

use crate::Error;
use crate::blocks::AnalysedBlock;
use crate::channels::Channels;
use crate::conduct::Witness;
use crate::execution::Engine;
use crate::export::add_evidence;
use crate::modules::Modules;
use crate::process::Process;
use crate::residence::Residents;
use crate::sources::{Secrets, Source, Sources};
use crate::syscalls::Kernel;
use crate::taint::Unsupported;

pub struct Analysis {
    program: PathBuf,
    /// Only the processes that run `program`.
    processes: HashMap<u32, Process>,
    /// Copies that wait for their child's first event, each with the thread that forked.
    forks: HashMap<u64, (Process, u32)>,
    engine: Engine,
    modules: Modules,
    kernel: Kernel,
    executed_programs: BTreeSet<PathBuf>,
    residents: Residents,
    pub witness: Witness,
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
            engine: Engine::new(sources.intrinsic()),
            modules: Modules::new(&secrets.declassified),
            kernel: Kernel {
                sources,
                channels: Channels::default(),
                secret_syscalls: BTreeSet::new(),
                unmasked_sources: BTreeSet::new(),
            },
            executed_programs: BTreeSet::new(),
            residents: Residents::default(),
            witness: Witness::default(),
            threaded: false,
            failure: None,
        })
    }

    pub fn has_seen_code(&self) -> bool {
        !self.engine.blocks.all.is_empty()
    }

    pub fn into_record(mut self, mut conduct: Conduct) -> Result<Record, Error> {
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        let blocks = self.engine.finish();
        if blocks.all.iter().any(|block| block.runs > 0 && block.summary.draws_random()) {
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
        for block in blocks.all.iter().filter(|block| block.runs > 0) {
            match block.placement.as_ref().map(|placement| (placement.module, placement.bias)) {
                Some((Some(id), bias)) => {
                    let module = &mut profile.modules[id];
                    block.add_to(module, bias);
                    let branches =
                        block.wide_branches().map(|site| (module.path.clone(), site.wrapping_sub(bias)));
                    conduct.wide_branches.extend(branches);
                }
                Some((None, _)) => {}
                None => profile.ran_generated_code = true,
            }
        }
        add_evidence(&mut profile, &blocks, &self.kernel.sources);
        for mut process in self.processes.into_values() {
            self.residents.add(process.layout, &mut process.memory);
        }
        self.residents.export(&mut profile);
        Ok(Record::new(profile, conduct))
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
        match AnalysedBlock::new(block, &process.layout) {
            Ok(analysed) => {
                process.blocks.define(block.id, self.engine.blocks.all.len());
                self.engine.blocks.all.push(analysed);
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

    fn run_until(&mut self, origin: Origin, run: Run, end: u64) {
        if let Some(process) = self.processes.get_mut(&origin.process) {
            self.engine.run_until(process.executor(origin.thread), run, end);
        }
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
        self.witness.observe(origin, &event, &process.layout, &self.modules);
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

    fn redirection(&mut self, origin: Origin, from: u64, to: u64) {
        if let Some(process) = self.processes.get(&origin.process) {
            self.witness.observe_redirection(from, to, &process.layout, &self.modules);
        }
    }

    fn runs(&mut self, origin: Origin, runs: &mut Runs) {
        if let Some(process) = self.processes.get_mut(&origin.process) {
            self.engine.run_all(process.executor(origin.thread), runs);
        }
    }
}

//! Follows the events of a traced program, and turns what it saw into a profile.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use tacit_pintools::{Answer, Block, Event, Observer, Origin, Outreach, Request, Run, Runs, StringCall};
use tacit_profile::{Conduct, Coverage, Kind, Module, Place, Profile, Record};

use crate::blocks::AnalysedBlock;
use crate::channels::Channels;
use crate::conduct::Witness;
use crate::execution::Engine;
use crate::export::add_evidence;
use crate::location::Homes;
use crate::modules::{ModuleId, Modules};
use crate::process::Process;
use crate::residence::Residents;
use crate::sizes::has_only_public_strings;
use crate::sources::{Source, Sources};
use crate::syscalls::Kernel;
use crate::taint::{PUBLIC, Precision, Unsupported};
use crate::{Error, Method, Situation, Training, host_level, is_shell, requests, sizes};

pub struct Analysis {
    program: PathBuf,
    arguments: Vec<OsString>,
    /// The program and its helpers.
    own_programs: HashMap<PathBuf, Homes>,
    /// The helpers that one of those has started itself.
    started_helpers: BTreeSet<PathBuf>,
    method: Method,
    /// Only the processes that run one of those, unless the method follows the others.
    processes: HashMap<u32, Process>,
    /// Copies that wait for their child's first event, each with the thread that forked.
    forks: HashMap<u64, (Process, u32)>,
    engine: Engine,
    modules: Modules,
    kernel: Kernel,
    executed_programs: BTreeSet<PathBuf>,
    /// Those that `own_programs` have loaded.
    own_modules: BTreeSet<ModuleId>,
    residents: Residents,
    pub witness: Witness,
    threaded: bool,
    failure: Option<Error>,
}

impl Analysis {
    pub fn new(training: &Training, method: Method, situation: &Situation) -> Result<Self, Error> {
        let Training { program, arguments, secrets, .. } = training;
        let helpers = situation.helpers.iter().map(|helper| (helper.clone(), Homes::of(helper, None)));
        let precision = if method.is_coarse { Precision::Bytes } else { Precision::Bits };
        let sources = Sources::new(secrets, situation)?;
        Ok(Self {
            program: program.clone(),
            arguments: arguments.clone(),
            own_programs: helpers.chain([(program.clone(), Homes::of(program, arguments.first()))]).collect(),
            started_helpers: BTreeSet::new(),
            method,
            processes: HashMap::new(),
            forks: HashMap::new(),
            engine: Engine::new(sources.intrinsic(), precision),
            modules: Modules::new(&secrets.declassified),
            kernel: Kernel {
                sources,
                channels: Channels::default(),
                secret_syscalls: BTreeSet::new(),
                unmasked_sources: BTreeSet::new(),
            },
            executed_programs: BTreeSet::new(),
            own_modules: BTreeSet::new(),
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
        let mut coverage = Coverage::default();
        coverage.cpu_levels.insert(self.method.level.min(host_level()).name().to_owned());
        if self.method.follows_exec {
            coverage.followed_programs = std::mem::take(&mut self.executed_programs);
        }
        let mut profile = Profile {
            program: self.program,
            secret_syscalls: self.kernel.secret_syscalls,
            unmasked_sources: self.kernel.unmasked_sources,
            executed_programs: self.executed_programs,
            threaded: self.threaded,
            ..Profile::default()
        };
        for (id, file) in self.modules.files.into_iter().enumerate() {
            if !self.own_modules.contains(&id) && !coverage.followed_programs.is_empty() {
                coverage.foreign_modules.insert(file.path.clone());
            }
            let (path, opened_as, sha256) = (file.path, file.opened_as, file.sha256);
            profile.modules.push(Module { path, opened_as, sha256, ..Module::default() });
        }
        for block in blocks.all.iter().filter(|block| block.runs > 0) {
            match block.placement.as_ref().map(|placement| (placement.module, placement.bias)) {
                Some((Some(id), bias)) => {
                    let module = &mut profile.modules[id];
                    block.add_to(module, bias);
                    coverage.avx512_modules.extend(block.summary.uses_avx512.then(|| module.path.clone()));
                    let branches =
                        block.wide_branches().map(|site| (module.path.clone(), site.wrapping_sub(bias)));
                    conduct.wide_branches.extend(branches);
                }
                Some((None, _)) => {}
                None => profile.ran_generated_code = true,
            }
        }
        for (Place(caller, from), Place(callee, to)) in blocks.pointer_edges() {
            let [caller, callee] = [caller, callee].map(|id| profile.modules[id].path.clone());
            conduct.pointer_targets.entry(caller).or_default().entry(callee).or_default().insert((from, to));
        }
        for Place(id, address) in blocks.after_leak() {
            conduct.blocks_after_leak.entry(profile.modules[id].path.clone()).or_default().insert(address);
        }
        coverage.shortened_stacks = blocks.all.iter().map(|block| block.evidence.shortened_stacks()).sum();
        add_evidence(&mut profile, &blocks, &self.kernel.sources);
        for mut process in self.processes.into_values() {
            self.residents.add(process.layout, &mut process.memory);
        }
        self.residents.export(&mut profile);
        let mut record = Record::new(profile, conduct);
        record.coverage = coverage;
        Ok(record)
    }

    fn end_process(&mut self, id: u32) {
        if let Some(mut process) = self.processes.remove(&id) {
            self.residents.add(process.layout, &mut process.memory);
        }
    }

    fn start_program(&mut self, origin: Origin, path: &Path) {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        self.end_process(origin.process);
        // A helper that some other program starts will be the original.
        let is_own = path == self.program || self.started_helpers.contains(&path);
        if is_own || self.method.follows_exec {
            let is_passing_on = self.method.follows_exec && is_shell(&path);
            let process =
                Process { own_program: is_own.then(|| path.clone()), is_passing_on, ..Process::default() };
            self.processes.insert(origin.process, process);
        }
        if !is_own {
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
        self.own_modules.extend(process.own_program.as_ref().map(|_| id));
        // The kernel opens the loader, under the name that the program gives.
        if self.own_programs.contains_key(&self.modules.files[id].path)
            && let Some(interpreter) = self.modules.files[id].interpreter.clone()
            && let Some(loader) = self.modules.find(&interpreter)
        {
            self.modules.files[loader].opened_as.insert(interpreter);
        }
    }

    fn define(&mut self, origin: Origin, block: &Block) {
        let Some(process) = self.processes.get_mut(&origin.process) else { return };
        match AnalysedBlock::new(block, &process.layout, self.engine.precision) {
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
            && !process.is_passing_on
            && let Some(source) = read(&mut self.kernel.sources)
        {
            process.memory.classify(bytes, source.taint);
            self.kernel.unmasked_sources.insert(source.name.clone());
        }
    }

    fn look_up(&mut self, origin: Origin, number: i64, path: &Path) {
        let Some(process) = self.processes.get_mut(&origin.process) else { return };
        let position = process.thread(origin.thread).position;
        let Some(program) = &process.own_program else { return };
        if matches!(number, libc::SYS_execve | libc::SYS_execveat) {
            self.started_helpers
                .extend(path.canonicalize().ok().filter(|it| self.own_programs.contains_key(it)));
        }
        // The loader follows `$ORIGIN`, and is sent to the copies anyway.
        let caller = process.layout.at(position).and_then(|placement| placement.module);
        if !caller.is_some_and(|id| self.modules.files[id].is_loader)
            && self.own_programs[program].explain(path, self.arguments.get(1..).unwrap_or_default())
        {
            self.witness.conduct.self_locating.insert(program.clone());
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
            Event::SyscallEntry(call) => {
                let (thread, by_bits) = (process.thread(origin.thread), !self.method.is_coarse);
                let extents = sizes::extents(call).into_iter();
                let taint =
                    extents.fold(PUBLIC, |all, register| all | thread.registers.taint_of(register, by_bits));
                self.engine.blocks.leak_at_end(thread, Kind::Address, taint);
                self.kernel.enter(process, origin.thread, call);
            }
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

    fn string_call(&mut self, origin: Origin, call: &StringCall) {
        if let Some(process) = self.processes.get_mut(&origin.process) {
            let executor = process.executor(origin.thread);
            if has_only_public_strings(call, &executor.thread.registers, executor.memory) {
                executor.thread.calls.excuse();
            }
        }
    }

    fn outreach(&mut self, origin: Origin, outreach: Outreach<'_>) {
        match outreach {
            Outreach::Lookup(number, path) => self.look_up(origin, number, path),
            Outreach::Address(socket, address) => self.kernel.sources.note_address(socket, &address),
            _ => {}
        }
    }

    fn request(&mut self, origin: Origin, request: Request<'_>) -> Answer {
        let Some(process) = self.processes.get_mut(&origin.process) else { return Answer::default() };
        let marks = matches!(request, Request::MakeSecret(_) | Request::SetBits(..));
        let source = marks.then(|| self.kernel.sources.read_marked()).flatten();
        self.kernel.unmasked_sources.extend(source.map(|source| source.name.clone()));
        requests::serve(
            request,
            process,
            origin.thread,
            &mut self.engine,
            source.map_or(PUBLIC, |source| source.taint),
        )
    }

    fn runs(&mut self, origin: Origin, runs: &mut Runs) {
        if let Some(process) = self.processes.get_mut(&origin.process) {
            self.engine.run_all(process.executor(origin.thread), runs);
        }
    }
}

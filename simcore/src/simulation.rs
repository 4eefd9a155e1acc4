//! A whole run: which parts are skipped, warmed up and counted, and what is written on the way.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use crate::config::Config;
use crate::defenses::{self, CiphertextWatch, Fault, MemoryPolicy, MemorySide, Policy};
use crate::error::{Error, Result};
use crate::machine::{Driver, Exit, Machine, Program};
use crate::memory::Hierarchy;
use crate::observe::Recording;
use crate::pipeline::{Core, Defenses, PipelineTrace};
use crate::plan::{Findings, Intervals, Plan};
use crate::sampling::Sampler;
use crate::statistics::{STATISTICS_VERSION, Statistics};

/// Cycles or skipped instructions between reports of progress and writes of observations.
pub(crate) const BATCH: u32 = 1 << 16;

/// The core to run on, and which part of the run to time.
pub struct Options {
    /// The core.
    pub config: Config,
    /// Restrictions on speculation.
    pub policies: Vec<Policy>,
    /// What stands between the last cache and DRAM.
    pub memory: MemoryPolicy,
    /// What to alter in DRAM, which needs a `memory` that is not plain, and no `region`.
    pub faults: Vec<Fault>,
    /// Whether the core behaves as if the program had no hints.
    pub ignore_hints: bool,
    /// Decides the random numbers that the program gets.
    pub seed: u64,
    /// Instructions at the start that run without timing. Caches and predictors learn from them.
    pub fast_forward: u64,
    /// After those, only calls of this function are timed.
    pub region: Option<String>,
    /// Timed instructions that are not counted or observed.
    pub warm_up: u64,
    /// The program is stopped after this many counted instructions.
    pub max_instructions: Option<u64>,
    /// Where to write what an observer sees, and the trace for Konata.
    pub observations: Option<File>,
    /// See `observations`.
    pub pipeline_trace: Option<File>,
}

impl Options {
    /// The whole program on this core, with only the defences that its hints ask for.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            policies: Vec::new(),
            memory: MemoryPolicy::Plain,
            faults: Vec::new(),
            ignore_hints: false,
            seed: 0,
            fast_forward: 0,
            region: None,
            warm_up: 0,
            max_instructions: None,
            observations: None,
            pipeline_trace: None,
        }
    }

    fn can_be_sampled(&self, plan: &Plan) -> bool {
        (&self.region, self.warm_up, self.max_instructions) == (&None, 0, None)
            && (plan.interval, &plan.drive, plan.watches_ciphertexts) == (None, &None, false)
            && self.faults.is_empty()
            && self.observations.is_none()
            && self.pipeline_trace.is_none()
    }
}

/// What a simulation gave.
pub struct Outcome {
    /// `None` if the program was stopped at the limit.
    pub exit: Option<Exit>,
    /// What was counted.
    pub statistics: Statistics,
}

/// How far a simulation has come.
#[derive(Clone, Copy)]
pub struct Progress {
    /// All so far, and those of them that count.
    pub instructions: u64,
    /// Those that were timed, after the warm-up.
    pub counted: u64,
}

/// Runs a program on the core.
pub fn simulate(program: &Program, options: Options) -> Result<Outcome> {
    simulate_with_progress(program, options, &mut |_| {})
}

/// As [`simulate`], and calls `report` now and then.
pub fn simulate_with_progress(
    program: &Program,
    options: Options,
    report: &mut dyn FnMut(Progress),
) -> Result<Outcome> {
    simulate_planned(program, options, &Plan::default(), report).map(|findings| findings.outcome)
}

/// As [`simulate_with_progress`], with sampling or with counts by interval.
pub fn simulate_planned(
    program: &Program,
    options: Options,
    plan: &Plan,
    report: &mut dyn FnMut(Progress),
) -> Result<Findings> {
    let mut machine = Machine::new(program, options.seed, options.config.gigahertz)?;
    machine.driver = plan.drive.clone().map_or(Driver::None, |command| Driver::new(command, program));
    Run::new(machine, 0, options, plan)?.complete(report)
}

type Figures = BTreeMap<String, BTreeMap<String, u64>>;

pub(crate) struct Run {
    pub core: Core,
    pub defenses: Defenses,
    pub options: Options,
    pub uncounted: u64,
    /// The defences' counters when the warm-up ended.
    counted_from: Option<Figures>,
    recording: Option<Recording>,
    pub sampler: Option<Sampler>,
    intervals: Intervals,
    /// The version of the code, and the addresses of the region's function in it.
    pub entries: (u64, Vec<u64>),
}

fn failed_to_write(what: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Output { what, cause }
}

impl Run {
    /// The machine has run `uncounted` instructions already.
    pub fn new(machine: Machine, uncounted: u64, options: Options, plan: &Plan) -> Result<Self> {
        defenses::check_faults(&options)?;
        if plan.sample_period.is_some() && !options.can_be_sampled(plan) {
            let problem = "sampling times only short windows; leave out the region, the warm-up, the limit, \
                           intervals, the driver, faults and traces";
            return Err(Error::Config { name: options.config.name, problem: problem.into() });
        }
        let config = &options.config;
        let MemorySide { controller, defenses: mut of_memory } = MemorySide::new(&options);
        if plan.watches_ciphertexts {
            of_memory.push(Box::new(CiphertextWatch::new(&options)));
        }
        let mut core = Core::new(config, machine, Hierarchy::new(config, controller));
        let mut defenses = defenses::choose(&options, &core, of_memory);
        defenses.follow_machine(&mut core)?;
        core.instruction_limit = options.warm_up;
        Ok(Self {
            sampler: plan
                .sample_period
                .map(|period| Sampler::new(period, options.fast_forward, options.seed)),
            intervals: Intervals::new(plan.interval),
            core,
            defenses,
            options,
            uncounted,
            counted_from: None,
            recording: None,
            entries: (0, Vec::new()),
        })
    }

    pub fn complete(mut self, report: &mut dyn FnMut(Progress)) -> Result<Findings> {
        while self.core.machine.exit.is_none() && !self.is_at_limit() {
            if self.core.is_running() { self.time_batch() } else { self.skip_batch(u64::MAX) }?;
            self.write_observations()?;
            let counted = if self.is_counting() { self.core.counts.instructions } else { 0 };
            report(Progress { instructions: self.position(), counted });
        }
        self.defenses.try_each(|it| it.ended(&mut self.core))?;
        // Stores of a wrong path must not stay in a shared file.
        self.core.take_back_effects();
        let length = self.position();
        let too_short = || {
            Error::NothingCounted(format!(
                "the program ended after {length} instructions, too few to sample; shorten the period, or time it whole"
            ))
        };
        let estimate =
            self.sampler.as_ref().map(|it| it.estimate(length).ok_or_else(too_short)).transpose()?;
        self.intervals.end(&mut self.core);
        let intervals = std::mem::take(&mut self.intervals.ended);
        Ok(Findings { outcome: self.finish()?, estimate, intervals })
    }

    fn is_counting(&self) -> bool {
        self.counted_from.is_some()
    }

    /// How many instructions have run, with timing or without.
    fn position(&self) -> u64 {
        self.uncounted + self.core.counts.instructions
    }

    fn is_at_limit(&self) -> bool {
        let trace_has_failed = self.core.trace.as_ref().is_some_and(PipelineTrace::has_failed);
        self.is_counting() && self.core.counts.instructions >= self.core.instruction_limit || trace_has_failed
    }

    fn time_batch(&mut self) -> Result<()> {
        for _ in 0..BATCH {
            if self.core.counts.instructions >= self.core.instruction_limit {
                if self.is_counting() {
                    break;
                }
                self.start_counting();
            }
            self.core.run_cycle(&mut self.defenses)?;
            if self.core.counts.instructions >= self.intervals.ends_at && self.is_counting() {
                self.intervals.end(&mut self.core);
            }
            let position = self.position();
            if self.sampler.as_mut().is_some_and(|it| it.follow(position, self.core.counts.cycles)) {
                self.core.stop(&mut self.defenses);
            }
            if !self.core.is_running() {
                break;
            }
        }
        Ok(())
    }

    fn start_counting(&mut self) {
        self.counted_from = Some(self.defense_counters());
        let core = &mut self.core;
        self.uncounted += std::mem::take(&mut core.counts).instructions;
        core.heat = Default::default();
        core.memory.take_counts();
        core.instruction_limit = self.options.max_instructions.unwrap_or(u64::MAX);
        core.trace = self.options.pipeline_trace.take().map(|file| PipelineTrace::new(file, core.cycle));
        self.recording = self.options.observations.take().map(|file| Recording::new(file, core.cycle));
        core.observer.is_on = self.recording.is_some();
    }

    fn defense_counters(&self) -> Figures {
        let mut totals = Figures::new();
        for defense in self.defenses.active() {
            let figures = totals.entry(defense.name().into()).or_default();
            defense
                .counters()
                .into_iter()
                .for_each(|(name, count)| *figures.entry(name).or_default() += count);
        }
        totals
    }

    fn write_observations(&mut self) -> Result<()> {
        let Some(recording) = &mut self.recording else { return Ok(()) };
        recording.take(&mut self.core.observer, &self.core.machine).map_err(failed_to_write("observations"))
    }

    fn finish(mut self) -> Result<Outcome> {
        let Some(counted_from) = self.counted_from.take() else { return Err(self.nothing_counted()) };
        self.recording.take().map_or(Ok(()), Recording::close).map_err(failed_to_write("observations"))?;
        self.core
            .trace
            .take()
            .map_or(Ok(()), PipelineTrace::close)
            .map_err(failed_to_write("pipeline trace"))?;
        let mut defenses = self.defense_counters();
        for (defense, figures) in &mut defenses {
            for (name, count) in figures.iter_mut() {
                let earlier = counted_from.get(defense).and_then(|it| it.get(name));
                *count = count.saturating_sub(earlier.copied().unwrap_or(0));
            }
        }
        for defense in self.defenses.active() {
            let figures = defenses.entry(defense.name().into()).or_default();
            for (name, fact) in defense.facts() {
                figures.entry(name).and_modify(|it| *it = fact.max(*it)).or_insert(fact);
            }
        }
        let mut core = self.core;
        let memory = core.memory.take_counts();
        let statistics = Statistics {
            version: STATISTICS_VERSION,
            core: core.config.name,
            gigahertz: core.config.gigahertz,
            uncounted_instructions: self.uncounted,
            counts: core.counts,
            caches: memory.caches,
            tlb: memory.tlb,
            dram: memory.dram,
            defenses,
            functions: core.heat.hottest_functions(&core.machine),
        };
        Ok(Outcome { exit: core.machine.exit, statistics })
    }

    fn nothing_counted(&self) -> Error {
        let ran = self.position();
        let ending = match &self.core.machine.exit {
            Some(Exit::Killed { description, .. }) => format!("was killed by {description}"),
            Some(Exit::Status(status)) if *status != 0 => format!("ended with status {status}"),
            _ => "ended".into(),
        };
        Error::NothingCounted(match &self.options.region {
            Some(function) if self.core.cycle == 0 && self.uncounted >= self.options.fast_forward => {
                format!(
                    "the program {ending} without calling `{function}`; name a function that has a symbol and is not inlined"
                )
            }
            _ => format!(
                "the program {ending} after {ran} instructions, before any was counted; skip or warm up fewer"
            ),
        })
    }
}

//! Trains once, applies each defence that fits, and measures the results.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use tacit_profile::Profile;

use crate::candidates::{CANDIDATES, Candidate, Leak, ORIGINAL};
use crate::comparison::{Comparison, Output, Row, Sites, View};
use crate::leak_check::{Difference, Inputs, OtherSecret};
use crate::results::{Report, Summary};
use crate::rows::{Simulated, Trial, row};
use crate::runner::{Finished, Runner};
use crate::tampering::Tampering;
use crate::{Error, attempt};

/// Native runs take turns until both of these are reached, or the last.
const FEWEST_TIMED_RUNS: usize = 3;
const TIMED_SECONDS: f64 = 1.0;
const MOST_TIMED_RUNS: usize = 40;
/// Below this, starting the process is much of the time.
const SHORT_RUN_SECONDS: f64 = 0.05;

/// The program to compare the defences on.
pub struct Request {
    /// As the user named it, which is also the name of each hardened copy.
    pub program: PathBuf,
    /// Without the program's name.
    pub arguments: Vec<OsString>,
    /// The options that name secrets, for `tacit analyze`.
    pub training_options: Vec<OsString>,
    /// For every run of `tacit sim`. With `--drive=COMMAND` among them, nothing is run natively.
    pub core_options: Vec<OsString>,
    /// Without one, what each defence closes is only its claim.
    pub other_secret: Option<OtherSecret>,
}

impl Request {
    /// The option that drives a server, if the program is one.
    fn drive(&self) -> Option<&OsString> {
        self.core_options.iter().find(|option| option.as_encoded_bytes().starts_with(b"--drive="))
    }
}

struct Study<'a> {
    request: &'a Request,
    runner: &'a Runner<'a>,
    folder: &'a Path,
    /// One set, or two with different secrets.
    inputs: Vec<Inputs>,
}

/// Analyses the program, then applies and measures each defence that fits.
pub fn compare(request: &Request, runner: &Runner) -> Result<Comparison, Error> {
    let folder =
        tempfile::Builder::new().prefix("tacit-").tempdir().map_err(Error::io("make a temporary folder"))?;
    let inputs = match &request.other_secret {
        Some(other) => other.inputs(&request.arguments, folder.path())?.into(),
        None => vec![Inputs { arguments: request.arguments.clone(), stdin: None }],
    };
    let study = Study { request, runner, folder: folder.path(), inputs };
    let leaks = study.train()?;
    let run = || study.run_natively(&request.program);
    let native = request.drive().is_none().then(|| Ok::<_, Error>((run()?, run()?))).transpose()?;
    let native = native.and_then(|(first, second)| first.agrees_with(&second).then_some(first));

    let candidates: Vec<_> = [&ORIGINAL].into_iter().chain(&CANDIDATES).enumerate().collect();
    let trials = runner.in_parallel(&candidates, |&(number, candidate)| match candidate.needs {
        kinds @ [_, ..] if kinds.iter().all(|kind| leaks[kind] == 0) => {
            let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
            Ok(Err(format!("there is no {} leak", names.join(" or "))))
        }
        _ => attempt(study.try_out(candidate, &study.folder.join(format!("{number:02}")))),
    });
    let mut trials = trials.into_iter();
    let mut original = trials.next().expect("the original is tried first")?.map_err(Error::Failed)?;
    original.native = native;

    let mut notes = Vec::new();
    let mut defenses = Vec::new();
    for (candidate, trial) in CANDIDATES.iter().zip(trials) {
        defenses.push(match trial? {
            Err(reason) => Row { name: candidate.name, skipped: Some(reason), ..Row::default() },
            Ok(_) if candidate.defense.is_none() && original.simulated.is_err() => Row {
                name: candidate.name,
                skipped: Some("the model cannot run the program".into()),
                ..Row::default()
            },
            Ok(trial) => {
                let mut row = row(candidate, &trial, &original, &leaks)?;
                if candidate.works_natively()
                    && request.drive().is_none()
                    && row.output != Some(Output::Changed)
                {
                    row.native_slowdown = Some(study.time(&trial.program, &mut notes)?);
                }
                row
            }
        });
    }
    notes.extend(original.simulated.as_ref().err().map(|why| format!("Nothing was simulated: {why}.")));
    if request.drive().is_some() {
        notes
            .push("A server was timed, and its output and its driver's compared, on the model alone.".into());
    } else if original.native.is_none() {
        notes.push("The program's output varies between runs, so it was compared on the model alone.".into());
    }
    if request.other_secret.is_none() {
        notes.push(
            "What each defence closes is its claim. To check the claims, add --other-secret FILE.".into(),
        );
    }
    let core = original.simulated.ok().map(|run| run.statistics.core);
    Ok(Comparison {
        version: 1,
        program: request.program.to_string_lossy().into(),
        core,
        leaks,
        defenses,
        notes,
    })
}

impl Study<'_> {
    fn profile(&self) -> PathBuf {
        self.folder.join("profile")
    }

    fn train(&self) -> Result<Sites, Error> {
        let (request, runner) = (self.request, self.runner);
        (runner.progress)("Analysing");
        let mut analyze = runner.tacit("analyze")?;
        analyze.args(&request.training_options).args(["--train-as-harden", "-o"]).arg(self.profile());
        runner.run(analyze.arg("--").arg(&request.program).args(&request.arguments))?.require_success()?;
        let report: Report =
            runner.run(runner.tacit("report")?.arg(self.profile()).args(["--format", "json"]))?.printed()?;
        let profile = Profile::load(&self.profile()).map_err(|error| Error::Failed(error.to_string()))?;
        if report.findings.is_empty() && profile.modules.iter().all(|module| module.secret_loads.is_empty()) {
            return Err(Error::Failed(
                "no instruction handled a secret; name one, as with --secret-file".into(),
            ));
        }
        let count = |kind: Leak| report.findings.iter().filter(|it| it.kind == kind).count();
        Ok(Leak::FOUND.map(|kind| (kind, count(kind))).into())
    }

    fn run_natively(&self, program: &Path) -> Result<Finished, Error> {
        self.runner.run(self.runner.command(program)?.args(&self.request.arguments))
    }

    fn try_out(&self, candidate: &Candidate, folder: &Path) -> Result<Trial, Error> {
        (self.runner.progress)(&format!("Trying {}", candidate.name));
        fs::create_dir(folder).map_err(Error::io("make a temporary folder"))?;
        let (program, summary) = match candidate.defense {
            Some(defense) => {
                self.harden(defense, folder).map(|(program, summary)| (program, Some(summary)))?
            }
            None => (self.request.program.clone(), None),
        };
        let drive = self.request.drive();
        let native = (candidate.defense.is_some() && drive.is_none())
            .then(|| self.run_natively(&program))
            .transpose()?;
        let simulated = attempt(self.simulate(candidate, &program, folder))?;
        let is_watched =
            candidate.name == ORIGINAL.name || candidate.defense.is_some_and(|it| it.contains("mask"));
        let writes = (is_watched && self.inputs.len() > 1)
            .then(|| attempt(Difference::of_writes(self.runner, &program, &self.inputs, drive, folder)))
            .transpose()?;
        let bus = candidate.tampered_without().filter(|_| self.inputs.len() > 1).map(|without| {
            let profile = Profile::load(&self.profile()).map_err(|error| Error::Failed(error.to_string()))?;
            let tampering = Tampering::new(self.runner, &profile, &self.request.core_options, &self.inputs);
            let under = |options| tampering.difference(options, &program, folder);
            Ok([under(without)?, under(candidate.core_options)?])
        });
        let bus = bus.map(attempt).transpose()?;
        Ok(Trial { program, summary, native, simulated, views: self.views(candidate), writes, bus })
    }

    /// The hardened program and its summary.
    fn harden(&self, defense: &str, folder: &Path) -> Result<(PathBuf, Summary), Error> {
        let (request, output, summary) = (self.request, folder.join("out"), folder.join("summary.json"));
        let mut harden = self.runner.tacit("harden")?;
        harden.args(["--defense", defense, "--profile"]).arg(self.profile());
        // These run the program again. Branches are recorded with two secrets.
        if ["branch-trace", "constant-time", "dual-path"].iter().any(|name| defense.contains(name)) {
            harden.args(&request.training_options);
        }
        if let Some(other) = request
            .other_secret
            .as_ref()
            .filter(|it| it.replaces.is_some() && defense.contains("branch-trace"))
        {
            harden.arg("--other-secret").arg(&other.path);
        }
        harden.arg("--summary").arg(&summary).arg("-o").arg(&output);
        let finished = self.runner.run(harden.arg("--").arg(&request.program).args(&request.arguments))?;
        Ok((output.join(request.program.file_name().unwrap_or_default()), finished.wrote(&summary)?))
    }

    fn views(&self, candidate: &Candidate) -> &'static [View] {
        if self.inputs.len() > 1 { candidate.views_on_model() } else { &[] }
    }

    fn simulate(&self, candidate: &Candidate, program: &Path, folder: &Path) -> Result<Simulated, Error> {
        let views = self.views(candidate);
        let observations = ["1.obs", "2.obs"].map(|name| folder.join(name));
        let run = |index: usize| {
            let statistics = folder.join(format!("{index}.json"));
            let mut sim = self.runner.tacit("sim")?;
            sim.args(&self.request.core_options).args(candidate.core_options);
            sim.args(["--steady-clock", "--stats"]).arg(&statistics);
            if !views.is_empty() {
                sim.arg("--observe").arg(&observations[index]);
                sim.args(views.contains(&View::Ciphertexts).then_some("--watch-ciphertexts"));
            }
            let finished = self.runner.run(self.inputs[index].append_to(&mut sim, program)?)?;
            finished.wrote(&statistics).map(|statistics| (finished, statistics))
        };
        let (finished, statistics) = run(0)?;
        if !views.is_empty() {
            run(1)?;
        }
        let differences = Difference::in_views(self.runner, views, &observations)?;
        Ok(Simulated { finished, statistics, observed: views.iter().copied().zip(differences).collect() })
    }

    /// The ratio of best times, with nothing else of ours running.
    fn time(&self, hardened: &Path, notes: &mut Vec<String>) -> Result<f64, Error> {
        (self.runner.progress)("Timing on this machine");
        let (mut best, mut spent) = ([f64::MAX; 2], 0.0);
        for round in 0..MOST_TIMED_RUNS {
            if round >= FEWEST_TIMED_RUNS && spent >= TIMED_SECONDS {
                break;
            }
            for (best, program) in best.iter_mut().zip([&self.request.program, hardened]) {
                let seconds = self.run_natively(program)?.seconds;
                (*best, spent) = (best.min(seconds), spent + seconds);
            }
        }
        if best[0] < SHORT_RUN_SECONDS && notes.is_empty() {
            notes.push(format!(
                "The original runs for {:.1} ms, so the native figure includes much start-up.",
                1e3 * best[0]
            ));
        }
        Ok(best[1] / best[0])
    }
}

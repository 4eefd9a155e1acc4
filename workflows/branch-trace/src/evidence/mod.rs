//! Decides which runs to make for one input, and makes them.

mod verdicts;

use tacit_analyzer::Randomness;
use tacit_hints::branch_trace::Place;
use tacit_simcore::Exit;

use crate::compress::Outcomes;
use crate::recorder::Recording;
use crate::rehearsal::{Change, Run, Stage, read_secret};
use crate::variants::{Variation, is_framed};
use crate::{Error, Input, Request};
pub use verdicts::Verdict;

/// A branch downstream of a secret one carries no taint, and agrees with one other secret by chance
/// half the time. So a program with secret branches gets as many secrets as this work allows.
const MOST_OTHER_SECRETS: u64 = 8;
const INSTRUCTIONS_FOR_OTHER_SECRETS: u64 = 40_000_000;
/// The complement alone keeps whatever depends on bits being equal, so a random secret is always tried too.
/// Overruling taint also takes more than one witness.
const LEAST_OTHER_SECRETS: u64 = 2;

/// The runs of one input.
#[derive(Default)]
pub struct Evidence {
    real: Recording,
    elsewhere: Option<Recording>,
    with_other_secrets: Vec<Recording>,
    needs_other_secrets: bool,
    /// How many other secrets must agree on a tainted branch for it to get a trace, if it can.
    witnesses: Option<u64>,
    /// Why there is no run at all, or no good one with other secrets.
    pub shortfall: Option<Shortfall>,
    pub instructions: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall {
    NoRun(String),
    NoOtherSecret(String),
}

fn describe(end: &Result<Exit, String>) -> String {
    match end {
        Ok(Exit::Status(status)) => format!("it exited with status {status}"),
        Ok(Exit::Killed { signal, .. }) => format!("it died of signal {signal}"),
        // The simulator's messages end in a remedy for someone who wants to simulate.
        Err(cause) => cause.split("; ").next().unwrap_or_default().into(),
    }
}

fn has_framed_key(input: &Input) -> bool {
    let mut streams = input.streams.iter().filter(|(fd, _)| input.secrets.descriptors.contains(fd));
    let mut files = input.secrets.files.iter().filter_map(|file| read_secret(&file.path).ok());
    streams.any(|(_, bytes)| is_framed(bytes)) || files.any(|bytes| is_framed(&bytes))
}

impl Evidence {
    pub fn gather(stage: &Stage, input: &Input, request: &Request, facts: &Facts) -> Result<Self, Error> {
        if request.is_server && stage.drive.is_none() {
            return Ok(Self {
                shortfall: Some(Shortfall::NoRun("nothing drives the server".into())),
                ..Self::default()
            });
        }
        let real = stage.run(input, Change::Nothing, u64::MAX)?;
        if !matches!(real.end, Ok(Exit::Status(status)) if status == 0 || request.allow_failure) {
            return Ok(Self { shortfall: Some(Shortfall::NoRun(describe(&real.end))), ..Self::default() });
        }
        let most = 4 * real.instructions;
        let elsewhere = stage.run(input, Change::Surroundings, most)?;
        let mut evidence = Self {
            elsewhere: (elsewhere.end == real.end).then_some(elsewhere.recording),
            needs_other_secrets: facts.has_secrets || real.classifies,
            witnesses: match () {
                () if request.sizes_are_public => Some(LEAST_OTHER_SECRETS),
                () if facts.knows_key_frames && has_framed_key(input) => Some(MOST_OTHER_SECRETS),
                () => None,
            },
            instructions: real.instructions,
            ..Self::default()
        };
        let secrets = &input.secrets;
        let can_be_changed = [
            secrets.files.len(),
            secrets.descriptors.len(),
            secrets.variables.len(),
            secrets.arguments.len(),
        ];
        let has_named = can_be_changed.iter().any(|&count| count > 0);
        let obstacle = if !has_named && !secrets.values.is_empty() {
            Some("a value cannot be changed; name the file or stream that it comes from as well")
        } else if !has_named && facts.has_unnamed_secrets {
            Some("the profile does not say where its secrets came from; name them, as with --secret-file")
        } else if !has_named && !real.classifies && secrets.random == Randomness::Public {
            Some("no secret is named that could be changed")
        } else {
            None
        };
        match obstacle {
            _ if !evidence.needs_other_secrets => {}
            Some(obstacle) => evidence.shortfall = Some(Shortfall::NoOtherSecret(obstacle.into())),
            None => evidence.try_other_secrets(stage, input, request, facts, &real)?,
        }
        Ok(Self { real: real.recording, ..evidence })
    }

    fn try_other_secrets(
        &mut self,
        stage: &Stage,
        input: &Input,
        request: &Request,
        facts: &Facts,
        real: &Run,
    ) -> Result<(), Error> {
        let affordable = (INSTRUCTIONS_FOR_OTHER_SECRETS / real.instructions)
            .clamp(self.witnesses.unwrap_or(LEAST_OTHER_SECRETS), MOST_OTHER_SECRETS);
        let wanted = if facts.has_secret_branches { affordable } else { LEAST_OTHER_SECRETS };
        let mut failure = None;
        let mut attempt = |round, keeps_classes, prefers_given| -> Result<bool, Error> {
            let change = Change::Secrets { variation: Variation { round, keeps_classes }, prefers_given };
            let run = stage.run(input, change, 4 * real.instructions)?;
            let is_good = run.end == real.end;
            if is_good {
                self.with_other_secrets.push(run.recording);
            } else {
                failure = Some(run);
            }
            Ok(is_good)
        };
        let mut good = u64::from(!request.other_secrets.is_empty() && attempt(0, false, true)?);
        if good < wanted {
            let keeps_classes = !attempt(0, false, false)?;
            // The complement of a valid key may be out of range where a random one is not.
            good += u64::from(!keeps_classes || attempt(1, true, false)?);
            for round in (2..).take(if good == 0 { 0 } else { wanted.saturating_sub(good) as usize }) {
                attempt(round, keeps_classes, false)?;
            }
        }
        if let Some(run) = failure.filter(|_| self.with_other_secrets.is_empty()) {
            let cause = format!(
                "with another secret {}; give one that works with --other-secret",
                describe(&run.end)
            );
            self.shortfall = Some(Shortfall::NoOtherSecret(cause));
            // As far as it came, it still confirms. A run that never got its secret came nowhere.
            self.with_other_secrets.extend(run.end.is_ok().then_some(run.recording));
        }
        Ok(())
    }

    fn recordings(&self) -> impl Iterator<Item = &Recording> {
        [&self.real].into_iter().chain(&self.elsewhere).chain(&self.with_other_secrets)
    }

    pub fn run_count(&self) -> usize {
        if self.instructions == 0 { 0 } else { self.recordings().count() }
    }

    pub fn other_secret_count(&self) -> usize {
        if self.shortfall.is_some() { 0 } else { self.with_other_secrets.len() }
    }

    pub fn crypto(&self) -> impl Iterator<Item = Place> {
        self.recordings().flat_map(|recording| recording.crypto.iter().copied())
    }

    /// The size of a branch's vanilla trace in the run that the user gave.
    pub fn vanilla_size(&self, branch: Place) -> Option<u64> {
        self.real.branches.get(&branch)?.as_ref().map(Outcomes::run_count)
    }
}

/// What the profile says of the program's secrets.
pub struct Facts {
    pub has_secrets: bool,
    has_secret_branches: bool,
    /// It came from elsewhere, and its secrets were more than random numbers.
    has_unnamed_secrets: bool,
    knows_key_frames: bool,
}

impl Facts {
    pub fn new(profile: &tacit_profile::Profile, is_stored: bool, knows_key_frames: bool) -> Self {
        let arrived = |number: &u32| i64::from(*number) != libc::SYS_getrandom;
        let was_given = profile.secret_syscalls.iter().any(arrived) || !profile.unmasked_sources.is_empty();
        let has_secret_branches = profile.modules.iter().any(|module| !module.secret_branches.is_empty());
        let is_moved =
            profile.modules.iter().any(|it| !it.secret_loads.is_empty() || !it.secret_stores.is_empty());
        Self {
            has_secrets: was_given || is_moved || has_secret_branches,
            has_secret_branches,
            has_unnamed_secrets: is_stored && was_given,
            knows_key_frames,
        }
    }
}

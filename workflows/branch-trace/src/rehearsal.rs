//! Runs the finished program on the simulator's machine, with the real secrets or with others.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Instant;

use iced_x86::{Instruction, Mnemonic, Register};
use rand::Rng;
use tacit_analyzer::Randomness;
use tacit_rewriter::Draft;
use tacit_simcore::{Exit, Overlay, Program, Stepper};
use tempfile::TempDir;

use crate::catalog::Catalog;
use crate::recorder::{Recorder, Recording};
use crate::streams::in_memory;
use crate::variants::Variation;
use crate::{Error, Input, Request};

const MOST_SECRET_BYTES: u64 = 256 << 20;
const INSTRUCTIONS_BETWEEN_CHECKS: u64 = 1 << 20;

/// How a run differs from the one that the user gave.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Nothing,
    /// The environment, the clock and any public random numbers.
    Surroundings,
    /// Every secret. Files for which the user gave another get that, if `prefers_given`.
    Secrets {
        variation: Variation,
        prefers_given: bool,
    },
}

pub struct Run {
    pub recording: Recording,
    pub instructions: u64,
    /// How the program ended, or why it did not get that far.
    pub end: Result<Exit, String>,
    /// Whether it called `tacit_classify`.
    pub classifies: bool,
}

/// The draft's files, in a temporary folder.
pub struct Stage<'a> {
    folder: TempDir,
    program: PathBuf,
    request: &'a Request<'a>,
    catalog: &'a Catalog,
    pub drive: Option<&'a OsStr>,
}

pub fn read_secret(path: &Path) -> io::Result<Vec<u8>> {
    match fs::metadata(path)? {
        metadata if !metadata.is_file() => Err(io::Error::other("it is not a regular file")),
        metadata if metadata.size() > MOST_SECRET_BYTES => Err(io::ErrorKind::FileTooLarge.into()),
        _ => fs::read(path),
    }
}

impl<'a> Stage<'a> {
    pub fn new(
        draft: &Draft,
        request: &'a Request,
        catalog: &'a Catalog,
        drive: Option<&'a OsStr>,
    ) -> Result<Self, Error> {
        let folder = tempfile::Builder::new().prefix("tacit-").tempdir().map_err(Error::Stage)?;
        for (path, bytes) in draft.files()? {
            let path = folder.path().join(path);
            path.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(&path, bytes))
                .map_err(Error::Stage)?;
        }
        Ok(Self { program: draft.outputs[0].path.clone(), folder, request, catalog, drive })
    }

    pub fn run(&self, input: &Input, change: Change, most_instructions: u64) -> Result<Run, Error> {
        let mut run = Run {
            recording: Recording::default(),
            instructions: 0,
            end: Err(String::new()),
            classifies: false,
        };
        let mut recorder = Recorder::new(self.catalog);
        let has_public_randomness = input.secrets.random == Randomness::Public;
        let seed = match change {
            Change::Surroundings if has_public_randomness => 1,
            Change::Secrets { variation, .. } if !has_public_randomness => 1 + variation.round,
            _ => 0,
        };
        run.end = self.program(input, change).and_then(|program| {
            let mut stepper = Stepper::new(&program, seed)
                .and_then(Stepper::honouring_hints)
                .map_err(|error| error.to_string())?;
            if let Some(command) = self.drive {
                stepper = stepper.driven_by(command.into(), &program);
            }
            self.watch(stepper, &mut recorder, change, most_instructions, &mut run)
        });
        if self.request.interrupted.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        Ok(Run { recording: recorder.finish(), ..run })
    }

    fn watch(
        &self,
        mut stepper: Stepper,
        recorder: &mut Recorder,
        change: Change,
        most: u64,
        run: &mut Run,
    ) -> Result<Exit, String> {
        let (started, mut code_version) = (Instant::now(), None);
        let mut random =
            if let Change::Secrets { variation, .. } = change { Some(variation.random()) } else { None };
        loop {
            if code_version.replace(stepper.code_version()) != Some(stepper.code_version()) {
                recorder.remap(stepper.modules());
            }
            let Some(retired) = stepper.step().map_err(|error| error.to_string())? else {
                return Ok(stepper.exit().expect("the program has ended").clone());
            };
            recorder.observe(&retired);
            run.instructions += 1;
            if is_classification(retired.instruction) {
                run.classifies = true;
                if let Some(random) = &mut random {
                    // Flipping bits changes a masked value too.
                    let (start, len) = (stepper.register(Register::RDI), stepper.register(Register::RSI));
                    if !(start..start.saturating_add(len))
                        .all(|at| stepper.alter(at, |it| it ^ random.random_range(1..=0xff)))
                    {
                        return Err("it classifies memory that cannot be changed".into());
                    }
                }
            } else if change == Change::Surroundings {
                stepper.pass_time(12);
            }
            if run.instructions.is_multiple_of(INSTRUCTIONS_BETWEEN_CHECKS) {
                let is_late = self.request.timeout.is_some_and(|timeout| started.elapsed() > timeout);
                if is_late || run.instructions > most || self.request.interrupted.load(Ordering::Relaxed) {
                    return Err("it ran for too long".into());
                }
            }
        }
    }

    fn program(&self, input: &Input, change: Change) -> Result<Program, String> {
        let path = self.folder.path().join(&self.program);
        let mut program = Program::new(&path, input.arguments.iter().cloned());
        let variation = if let Change::Secrets { variation, .. } = change { Some(variation) } else { None };
        if let Some(variation) = variation {
            vary_strings(&mut program, input, variation);
        } else if change == Change::Surroundings {
            // Near misses for every variable make each search of the environment take another way.
            let near_misses =
                std::env::vars_os().map(|(name, _)| [name, "=1".into()].join(OsStr::new("_TACIT")));
            program.environment.splice(..0, near_misses.chain(["TACIT_SURROUNDINGS=changed".into()]));
            program.arguments[0] = path.into();
        }
        self.open_streams(&mut program, input, variation)
            .map_err(|cause| format!("its streams cannot be made ({cause})"))?;

        let mut overlay = Overlay::default();
        for file in &input.secrets.files {
            let given = self.request.other_secrets.iter().find(|(own, _)| *own == file.path);
            let given = given.filter(|_| matches!(change, Change::Secrets { prefers_given: true, .. }));
            let part = file.bytes.as_ref().map_or(0..usize::MAX, |it| it.start as usize..it.end as usize);
            // One file may be named several times, each with a part.
            let earlier = overlay.contents(&file.path).unwrap_or_else(|| file.path.clone());
            let contents =
                read_secret(given.map_or(&earlier, |(_, other)| other)).map(|bytes| match variation {
                    Some(variation) if given.is_none() => variation.apply(&bytes, part),
                    _ => bytes,
                });
            (contents.and_then(|bytes| overlay.substitute(&file.path, in_memory(&bytes)?)))
                .map_err(|cause| format!("{} cannot be read again ({cause})", file.path.display()))?;
        }
        program.overlay = Some(overlay);
        Ok(program)
    }

    fn open_streams(
        &self,
        program: &mut Program,
        input: &Input,
        variation: Option<Variation>,
    ) -> io::Result<()> {
        let null = || File::options().read(true).write(true).open("/dev/null").map(Some);
        program.streams = [null()?, null()?, null()?];
        for (fd, bytes) in &input.streams {
            let file = match variation.filter(|_| input.secrets.descriptors.contains(fd)) {
                Some(variation) => in_memory(&variation.apply(bytes, 0..bytes.len()))?,
                None => in_memory(bytes)?,
            };
            program.descriptors.push((*fd as u64, file));
        }
        Ok(())
    }
}

fn vary_strings(program: &mut Program, input: &Input, variation: Variation) {
    let vary = |secret: &[u8]| OsString::from_vec(variation.apply_to_string(secret));
    for (index, argument) in program.arguments.iter_mut().enumerate() {
        if input.secrets.arguments.contains(&(index as u64)) {
            *argument = vary(argument.as_bytes());
        }
    }
    for variable in &mut program.environment {
        let value_of =
            |name: &OsString| variable.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=");
        if let Some((name, value)) =
            input.secrets.variables.iter().find_map(|name| Some((name, value_of(name)?)))
        {
            *variable = [name.clone(), vary(value)].join(OsStr::new("="));
        }
    }
}

/// Whether this is the NOP that `tacit_classify` expands to.
#[inline]
fn is_classification(instruction: &Instruction) -> bool {
    instruction.memory_displacement32() == u32::from_le_bytes(*b"TACS")
        && instruction.mnemonic() == Mnemonic::Nop
}

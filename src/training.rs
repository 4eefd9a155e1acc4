//! The options of every command that trains, and the checks on the program to train.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, anyhow, bail};
use clap::builder::{OsStringValueParser, TypedValueParser};
use tacit_analyzer::{
    ExecutableMemory, Randomness, SecretFile, SecretValue, Secrets, Training, WriteWatch, check_program,
};
use tacit_profile::Record;

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct TrainingArgs {
    /// A file whose bytes are secret; PATH:START..END for only those bytes
    #[arg(long, value_name = "PATH", value_parser = OsStringValueParser::new().try_map(parse_secret_file))]
    secret_file: Vec<SecretFile>,
    /// What the program reads from standard input is secret
    #[arg(long)]
    secret_stdin: bool,
    /// What the program reads from this inherited descriptor is secret
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    secret_fd: Vec<i32>,
    /// The value of this environment variable is secret
    #[arg(long, value_name = "NAME")]
    secret_env: Vec<OsString>,
    /// This argument of the program is secret; the first is 1
    #[arg(long, value_name = "N")]
    secret_arg: Vec<u64>,
    /// The bytes that this file gives in hex are secret, wherever the program produces them
    #[arg(long, value_name = "HEX_FILE")]
    secret_value: Vec<PathBuf>,
    /// Random numbers from the kernel or the CPU are secret (the default in harden)
    #[arg(long, conflicts_with = "no_secret_random")]
    secret_random: bool,
    /// Random numbers are public (the default in analyze)
    #[arg(long)]
    no_secret_random: bool,
    /// What this function returns or writes outside its own stack is public
    #[arg(long, value_name = "FUNCTION")]
    declassify: Vec<String>,
    /// For a server: run this shell command once it is ready, then stop it
    #[arg(long, value_name = "COMMAND")]
    drive: Option<OsString>,
    /// Stop the program after this long
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub timeout: Option<Duration>,
    /// Pass on the program's standard output instead of discarding it
    #[arg(long)]
    show_output: bool,
    /// Use the run even if it times out or exits with a status other than 0
    #[arg(long)]
    pub allow_failure: bool,
}

impl TrainingArgs {
    pub fn names_a_secret(&self) -> bool {
        self.secret_stdin
            || self.secret_random
            || !self.secret_file.is_empty()
            || !self.secret_fd.is_empty()
            || !self.secret_env.is_empty()
            || !self.secret_arg.is_empty()
            || !self.secret_value.is_empty()
    }

    pub fn drives_a_server(&self) -> bool {
        self.drive.is_some()
    }

    pub fn forget_secret_values(&mut self) {
        self.secret_value.clear();
    }

    /// Whether a named secret appears in `command`, which then must not be written down.
    pub fn puts_secret_in(&self, command: &[OsString]) -> bool {
        let variables = self.secret_env.iter().filter_map(env::var_os).map(|value| value.as_bytes().to_vec());
        let small_files = self
            .secret_file
            .iter()
            .filter(|file| file.path.metadata().is_ok_and(|it| it.is_file() && it.len() < 1 << 17));
        let mut values = variables.chain(small_files.filter_map(|file| fs::read(&file.path).ok()));
        let appears = |value: &[u8]| {
            command.iter().any(|word| word.as_bytes().windows(value.len().max(1)).any(|part| part == value))
        };
        !self.secret_arg.is_empty()
            || !self.secret_value.is_empty()
            || values.any(|value| appears(value.trim_ascii()))
    }

    /// Runs `command`, which is the program and its arguments, under the analysis.
    pub fn train(
        &self,
        command: &[OsString],
        secrets: Secrets,
        watch: Option<WriteWatch>,
        executable_memory: ExecutableMemory,
    ) -> Result<Record> {
        let name = command.first().ok_or(anyhow!("no program was given; name it after --"))?;
        if let Some(index) =
            self.secret_arg.iter().find(|&&it| command.get(it as usize).is_none_or(|it| it.is_empty()))
        {
            bail!(
                "the program's argument {index} is missing or empty; --secret-arg counts from 1, after its name"
            );
        }
        let training = Training {
            program: resolve_program(name)?,
            arguments: command.to_vec(),
            secrets,
            drive: self.drive.clone(),
            timeout: self.timeout,
            show_output: self.show_output,
            allow_failure: self.allow_failure,
            watch,
            interrupted: &INTERRUPTED,
        };
        Ok(interruptibly(|_| training.record(executable_memory))?)
    }

    pub fn secrets(&self, random_by_default: bool) -> Result<Secrets> {
        let values = self.secret_value.iter().map(|path| SecretValue::from_hex_file(path));
        Ok(Secrets {
            values: values.collect::<Result<_, _>>()?,
            files: self.secret_file.clone(),
            descriptors: self.secret_fd.iter().copied().chain(self.secret_stdin.then_some(0)).collect(),
            variables: self.secret_env.clone(),
            arguments: self.secret_arg.clone(),
            random: if self.secret_random {
                Randomness::Secret
            } else if random_by_default && !self.no_secret_random {
                Randomness::SecretIfUsed
            } else {
                Randomness::Public
            },
            declassified: self.declassify.clone(),
        })
    }
}

/// A file whose name merely looks as if it ended in a range is taken whole.
fn parse_secret_file(text: OsString) -> Result<SecretFile, &'static str> {
    let with_range = text.to_str().filter(|_| !Path::new(&text).exists()).and_then(|text| {
        let (path, range) = text.rsplit_once(':')?;
        let (start, end) = range.split_once("..")?;
        let bound = |text: &str, default| if text.is_empty() { Some(default) } else { text.parse().ok() };
        Some((PathBuf::from(path), bound(start, 0)?..bound(end, u64::MAX)?))
    });
    match with_range {
        Some((_, bytes)) if bytes.is_empty() => Err("the range must start before it ends"),
        Some((path, bytes)) => Ok(SecretFile { path, bytes: Some(bytes) }),
        None => Ok(SecretFile { path: text.into(), bytes: None }),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("it must be a positive number of seconds")
}

/// Finds a program as a shell would, checks that tacit can handle it, and returns its canonical path.
pub fn resolve_program(name: &OsStr) -> Result<PathBuf> {
    let found = if name.as_bytes().contains(&b'/') { PathBuf::from(name) } else { search_path(name)? };
    let path = fs::canonicalize(&found)
        .map_err(|cause| anyhow!("cannot find the program {}: {cause}; check its path", found.display()))?;
    check_program(&path)?;
    if !is_executable(&path) {
        bail!("{} is not executable; allow it with chmod +x", path.display());
    }
    Ok(path)
}

fn search_path(name: &OsStr) -> Result<PathBuf> {
    let folders = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    env::split_paths(&folders)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file() && is_executable(path))
        .ok_or_else(|| {
            anyhow!("cannot find the program {0} in PATH; give its path, as in ./{0}", name.display())
        })
}

fn is_executable(path: &Path) -> bool {
    // SAFETY: the pointer is to a string that ends in a zero and outlives the call.
    CString::new(path.as_os_str().as_bytes())
        .is_ok_and(|path| unsafe { libc::access(path.as_ptr(), libc::X_OK) } == 0)
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
static LAST_SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Runs `work`, which watches a flag for Ctrl-C.
pub fn interruptibly<T>(work: impl FnOnce(&AtomicBool) -> T) -> T {
    let _catching = CatchInterrupts::start();
    work(&INTERRUPTED)
}

/// Runs `work`, which must not be cut short, and only then obeys Ctrl-C.
pub fn uninterruptibly<T>(work: impl FnOnce() -> T) -> T {
    let result = interruptibly(|_| work());
    if INTERRUPTED.load(Ordering::Relaxed) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::raise(LAST_SIGNAL.load(Ordering::Relaxed)) };
    }
    result
}

/// While it lives, Ctrl-C and its kin end training in good order, so that nothing is left behind.
struct CatchInterrupts([(libc::c_int, libc::sighandler_t); 3]);

impl CatchInterrupts {
    fn start() -> Self {
        extern "C" fn note(signal: libc::c_int) {
            LAST_SIGNAL.store(signal, Ordering::Relaxed);
            INTERRUPTED.store(true, Ordering::Relaxed);
        }
        Self([libc::SIGINT, libc::SIGTERM, libc::SIGHUP].map(|signal| {
            // SAFETY: the handler only stores to atomics.
            let previous = unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
            if previous == libc::SIG_IGN {
                // SAFETY: ignoring a signal runs no code. `nohup` asked for it.
                unsafe { libc::signal(signal, previous) };
            }
            (signal, previous)
        }))
    }
}

impl Drop for CatchInterrupts {
    fn drop(&mut self) {
        for (signal, previous) in self.0 {
            // SAFETY: this puts back the disposition that the signal had.
            unsafe { libc::signal(signal, previous) };
        }
    }
}

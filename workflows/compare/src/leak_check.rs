//! Tests a defence's claim, by comparing what an observer sees of runs with two secrets.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Error;
use crate::candidates::Leak;
use crate::comparison::{Check, Sites, Verdict, View};
use crate::results::Diff;
use crate::runner::Runner;

/// A second secret, with which each defence's claim is checked.
pub struct OtherSecret {
    /// The file that holds it.
    pub path: PathBuf,
    /// The secret file that it stands in for, or `None` for standard input.
    pub replaces: Option<PathBuf>,
}

/// The program's arguments for one run, and a file to take the place of its standard input.
pub struct Inputs {
    pub arguments: Vec<OsString>,
    pub stdin: Option<PathBuf>,
}

impl Inputs {
    /// Ends a command line of tacit with the program to run.
    pub fn append_to<'a>(&self, command: &'a mut Command, program: &Path) -> Result<&'a mut Command, Error> {
        if let Some(path) = &self.stdin {
            command.stdin(File::open(path).map_err(Error::io(format!("read {}", path.display())))?);
        }
        Ok(command.arg("--").arg(program).args(&self.arguments))
    }
}

/// `word` with `new` in place of `old`, if it is that path or ends in it, as `--key=PATH` does.
fn replaced(word: &OsStr, old: &Path, new: &Path) -> Option<OsString> {
    let prefix = word.as_bytes().strip_suffix(old.as_os_str().as_bytes())?;
    let is_whole = prefix.last().is_none_or(|byte| b"=:@".contains(byte));
    is_whole.then(|| OsStr::from_bytes(&[prefix, new.as_os_str().as_bytes()].concat()).into())
}

impl OtherSecret {
    /// The inputs with each secret. They have equal lengths, which keeps the stack in place.
    pub(crate) fn inputs(&self, arguments: &[OsString], links: &Path) -> Result<[Inputs; 2], Error> {
        let refuse = |why: String| Err(Error::Failed(why));
        let own_bytes = self.replaces.as_ref().filter(|own| own.is_file()).and_then(|own| fs::read(own).ok());
        if !self.path.is_file() || fs::read(&self.path).ok().is_none_or(|other| Some(other) == own_bytes) {
            let path = self.path.display();
            return refuse(format!(
                "{path} is not another secret; give --other-secret a readable file that differs"
            ));
        }
        let Some(own) = &self.replaces else {
            return Ok(
                [None, Some(self.path.clone())].map(|stdin| Inputs { arguments: arguments.to_vec(), stdin })
            );
        };
        if !arguments.iter().any(|word| replaced(word, own, own).is_some()) {
            let own = own.display();
            return refuse(format!(
                "--other-secret takes the place of {own} in the program's arguments; spell it so there"
            ));
        }
        let mut paths = [own.clone(), self.path.clone()];
        if own.as_os_str().len() != self.path.as_os_str().len() {
            for (path, name) in paths.iter_mut().zip(["secret-1", "secret-2"]) {
                let link = links.join(name).with_extension(own.extension().unwrap_or_default());
                std::path::absolute(&*path)
                    .and_then(|target| std::os::unix::fs::symlink(target, &link))
                    .map_err(Error::io("link to a secret"))?;
                *path = link;
            }
        }
        let with = |path: PathBuf| {
            let arguments =
                arguments.iter().map(|word| replaced(word, own, &path).unwrap_or_else(|| word.clone()));
            Inputs { arguments: arguments.collect(), stdin: None }
        };
        Ok(paths.map(with))
    }
}

#[derive(Clone, Copy)]
pub struct Difference {
    exists: bool,
    sites: usize,
}

impl Difference {
    /// Compares two traces in each view, and deletes them.
    pub fn in_views(runner: &Runner, views: &[View], traces: &[PathBuf; 2]) -> Result<Vec<Self>, Error> {
        let compare = |view: &View| {
            let option = match view {
                View::Writes | View::Core => None,
                View::Bus => Some("--bus"),
                View::Ciphertexts => Some("--ciphertexts"),
            };
            let finished =
                runner.run(runner.tacit("diff")?.args(option).args(["--format", "json"]).args(traces))?;
            let sites = finished.printed::<Diff>()?.sites.len();
            match finished.status.code() {
                Some(status @ (0 | 1)) => Ok(Self { exists: status == 1, sites }),
                _ => Err(finished.failure()),
            }
        };
        let differences = views.iter().map(compare).collect();
        traces.iter().for_each(|trace| drop(fs::remove_file(trace)));
        differences
    }

    /// The same, for one view.
    pub fn between(runner: &Runner, view: View, traces: &[PathBuf; 2]) -> Result<Self, Error> {
        Ok(Self::in_views(runner, &[view], traces)?[0])
    }

    pub fn of_writes(
        runner: &Runner,
        program: &Path,
        inputs: &[Inputs],
        drive: Option<&OsString>,
        folder: &Path,
    ) -> Result<Self, Error> {
        let traces = ["1.trace", "2.trace"].map(|name| folder.join(name));
        for (inputs, trace) in inputs.iter().zip(&traces) {
            let mut command = runner.tacit("trace")?;
            runner
                .run(
                    inputs.append_to(
                        command.args(drive).arg("--allow-failure").arg("-o").arg(trace),
                        program,
                    )?,
                )?
                .require_success()?;
        }
        Self::between(runner, View::Writes, &traces)
    }
}

/// `left` is what the defence does not claim to close.
pub fn judge(view: View, before: Difference, after: Difference, left: &Sites) -> Check {
    let shows: &[Leak] = match view {
        View::Writes => &[Leak::Collision, Leak::Branch, Leak::Address],
        View::Core | View::Bus => &[Leak::Branch, Leak::Address, Leak::Latency],
        View::Ciphertexts => &[Leak::Collision],
    };
    let verdict = match (before.exists, after.exists) {
        (true, false) => Verdict::Closed,
        (false, false) => Verdict::NoneSeen,
        _ if shows.iter().any(|kind| left[kind] > 0) => Verdict::Hidden,
        _ => Verdict::Open,
    };
    Check { view, verdict, sites_before: before.sites, sites_after: after.sites }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_are_replaced() {
        let swap = |word: &str| replaced(word.as_ref(), "a.key".as_ref(), "b.key".as_ref());
        assert_eq!(swap("a.key"), Some("b.key".into()));
        assert_eq!(swap("--key=a.key"), Some("--key=b.key".into()));
        assert_eq!([swap("rsa.key"), swap("a.key.pub")], [None, None]);
    }

    #[test]
    fn a_difference_that_nothing_explains_is_open() {
        let differs = Difference { exists: true, sites: 3 };
        let mut left: Sites = Leak::FOUND.map(|kind| (kind, 0)).into();
        left.insert(Leak::Collision, 9);
        assert!(judge(View::Core, differs, differs, &left).verdict == Verdict::Open);
        left.insert(Leak::Address, 1);
        assert!(judge(View::Core, differs, differs, &left).verdict == Verdict::Hidden);
    }
}

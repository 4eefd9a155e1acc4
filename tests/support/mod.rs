//! What the end-to-end tests share: a scratch folder in which to run shell commands.

#![allow(dead_code, reason = "each test file uses its own part")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

pub const KEY_A: &[u8; 32] = b"\x9cK3y-Qz7#w\xf1\x02mB8@xLp0\xe7^dR5&vT\xaa1uZ";
pub const KEY_B: &[u8; 32] = b"\x31\xf0pW+e\x07\xd49hN!\xb8c\x5aU_\x13\xc9r6\xeeKj\x80=Ys\x2d\xa7g4";

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("samples").join(name)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Holds `a.key`, `b.key`, and `tmp` for temporary files. Scripts find `$TACIT` and `$SAMPLES` set.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(TempDir::new().unwrap());
        scratch.write("a.key", KEY_A);
        scratch.write("b.key", KEY_B);
        fs::create_dir(scratch.path("tmp")).unwrap();
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn shell(&self, script: &str) -> Command {
        self.command("sh", &["-c", script])
    }

    fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.0).stdin(Stdio::null());
        command
            .env("TMPDIR", self.path("tmp"))
            .env("TACIT", env!("CARGO_BIN_EXE_tacit"))
            .env("SAMPLES", sample(""));
        // Cargo's would make every program search its folders for libraries.
        command.env_remove("LD_LIBRARY_PATH");
        command
    }

    /// A script that hangs is killed, with all that it started.
    pub fn run(&self, script: &str) -> Output {
        self.command("timeout", &["-s", "KILL", "400", "sh", "-c", script]).output().unwrap()
    }

    /// Runs a script that must succeed, and returns its standard output.
    pub fn succeed(&self, script: &str) -> String {
        let output = self.run(script);
        assert!(
            output.status.success(),
            "{script}: {}\n{}{}",
            output.status,
            text(&output.stdout),
            text(&output.stderr)
        );
        text(&output.stdout)
    }

    /// The largest resident size of a command that must succeed, or of any of its children.
    pub fn peak_kibibytes(&self, command: &str) -> u64 {
        self.succeed(&format!("env time -f %M -o peak {command}"));
        text(&self.read("peak")).trim().parse().unwrap()
    }

    /// Compiles one of `samples/workloads` under its own name.
    pub fn build_workload(&self, name: &str) {
        let library = match name {
            "mbedtls" => ":libmbedcrypto.a",
            "openssl" => "crypto",
            other => other,
        };
        self.succeed(&format!(
            "cc -O2 -g -Wall -Wextra -Werror -o {name} \"$SAMPLES/workloads/{name}.c\" -l{library}"
        ));
    }

    /// Expects status 2, one line from tacit that holds `cause`, and no change to the folder.
    pub fn refuse(&self, script: &str, cause: &str) {
        let contents = || self.succeed("find . | sort; find . -type f | sort | xargs -d '\\n' cksum");
        let (before, output) = (contents(), self.run(script));
        let said = text(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{script}: {said}");
        assert!(said.starts_with("tacit: ") && said.contains(cause), "{script}: {said}");
        assert!(!said.trim_end_matches('\n').contains(char::is_control), "{script}: {said:?}");
        assert_eq!(contents(), before, "{script}");
    }
}

pub fn list(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// Looks for any eight bytes of `secret`: as they are, and as a number in decimal or hex.
pub fn assert_holds_no_secret(name: &str, stored: &[u8], secret: &[u8]) {
    let mut forbidden = std::collections::HashSet::new();
    for bytes in secret.windows(8) {
        let word = u64::from_le_bytes(bytes.try_into().unwrap());
        let spellings = [word.to_string(), format!("{word:016x}"), format!("{:016x}", word.swap_bytes())];
        forbidden
            .extend(spellings.map(|it| it.as_bytes()[2..14].to_vec()).into_iter().chain([bytes.to_vec()]));
    }
    assert!(
        !stored.windows(8).chain(stored.windows(12)).any(|it| forbidden.contains(it)),
        "{name} holds a secret"
    );
}

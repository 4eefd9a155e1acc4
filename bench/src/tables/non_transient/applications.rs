//! The paper's OpenSSH and nginx cases, and a program without secrets that shares the core with one that has some.

use anyhow::Result;

use super::overhead;
use crate::runner::{Runner, cycles_of};
use crate::table;
use crate::workloads::nginx_configuration;

const HARDEN: &str = "$TACIT harden --defense non-transient --no-secret-random";
/// Training has a network of its own, and so has the model.
const PORT: u16 = 4433;
const NGINX_ARGUMENTS: &str = "-p \"$PWD\" -c nginx.conf -e errors";

/// Runs the client whose command it is given, against a native server at the other end of two pipes.
const CONNECT: &str = r#"
    /usr/sbin/sshd -i -f /dev/null -h "$PWD/host" -o AuthorizedKeysFile="$PWD/user.pub" -o StrictModes=no -o UsePAM=no \
        -o LogLevel=ERROR <to >from &
    "$@" -F none -n -o ProxyCommand=- -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
        -o LogLevel=ERROR -o KexAlgorithms=curve25519-sha256 -i user server "head -c $BYTES /dev/zero >&2" >to <from 2>fetched
    wait
    [ "$(tr -cd '\0' <fetched | wc -c)" = "$BYTES" ]"#;

/// Each with the options of `harden`, and of `sim`. `SAMPLE` stands for the workload's way to shorten a slow run.
const VARIANTS: [(&str, &str, &str); 5] = [
    ("Marks ignored", "", "--ignore-hints"),
    ("Full", "", ""),
    ("Light", "", "--policy context-light SAMPLE"),
    ("Light, split stack", "--split-stack", "--policy context-light SAMPLE"),
    ("Light, public stack", "--public-stack", "--policy context-light"),
];

/// A workload on the model.
struct Application {
    name: &'static str,
    /// `SIM` stands for that command with its options, and `FOLDER` for what comes before the program's name.
    simulate: String,
    /// Where the original is.
    folder: &'static str,
    /// Whether it may be sampled where it is a hundred times slower. Elsewhere the error of that would hide the cost.
    can_be_sampled: bool,
}

impl Application {
    fn cycles(&self, runner: &Runner, options: &str, folder: &str) -> Result<f64> {
        let options = options.replace("SAMPLE", if self.can_be_sampled { "--sample" } else { "" });
        let sim = format!("$TACIT sim -q --stats stats.json {options}");
        runner.run(&self.simulate.replace("SIM", &sim).replace("FOLDER", folder))?;
        cycles_of(&runner.json("stats.json")?)
    }

    /// In the script, `HARDEN` stands for that command with its options.
    fn print_hardened(&self, runner: &Runner, script: &str) -> Result<()> {
        let baseline = self.cycles(runner, "", self.folder)?;
        let mut cells = vec![baseline.to_string()];
        for (_, hardening, options) in VARIANTS {
            runner.run(&script.replace("HARDEN", &format!("{HARDEN} {hardening} -o out")))?;
            cells.push(overhead(self.cycles(runner, options, "out")?, baseline));
        }
        table::named_row(self.name, cells);
        Ok(())
    }

    /// With `by_hand.c`, built with these options, which the baseline has too.
    fn print_marked_by_hand(&self, runner: &Runner, build: &str) -> Result<()> {
        runner.run(&format!(
            "cc -O2 -shared -fPIC {build} -o by_hand.so \"$SAMPLES/non-transient/by_hand.c\""
        ))?;
        let preloaded = format!("env LD_PRELOAD=./by_hand.so {}", self.folder);
        let baseline = self.cycles(runner, "", &preloaded)?;
        let light = self.cycles(runner, "--policy context-light", &preloaded)?;
        table::named_row(
            self.name,
            [baseline.to_string(), (light - baseline).to_string(), overhead(light, baseline)],
        );
        Ok(())
    }
}

fn ssh(name: &'static str, bytes: u32) -> Application {
    let simulate = format!("BYTES={bytes} sh -e connect SIM -- FOLDER/ssh");
    Application { name, simulate, folder: "/usr/bin", can_be_sampled: true }
}

fn drive() -> String {
    format!(
        "--drive \"curl -ksfo /dev/null --no-sessionid -H Connection:close 'https://127.0.0.1:{PORT}/[1-2]'\""
    )
}

fn nginx() -> Application {
    let simulate =
        format!("SIM --region ngx_process_events_and_timers {} -- FOLDER/nginx {NGINX_ARGUMENTS}", drive());
    Application { name: "nginx, 2 handshakes", simulate, folder: "/usr/sbin", can_be_sampled: false }
}

fn print_hardened(runner: &Runner) -> Result<()> {
    table::heading(&[&["Workload", "Cycles"][..], &VARIANTS.map(|variant| variant.0)].concat());
    let script = "BYTES=100000 sh -e connect HARDEN --show-output --secret-file user -- ssh";
    ssh("`ssh`, logging in", 1).print_hardened(runner, script)?;
    ssh("`ssh`, fetching 32 MB", 32 << 20).print_hardened(runner, script)?;
    let script =
        format!("HARDEN --secret-file server.crt.key {} -- /usr/sbin/nginx {NGINX_ARGUMENTS}", drive());
    nginx().print_hardened(runner, &script)?;
    let both = "FOLDER/openssl rsa measured.der 60 & ./searches chacha20 public 20 2000";
    let simulate = format!("SIM --set back_end.time_slice_cycles=300000 --region search -- sh -c '{both}'");
    Application { name: "Searches, beside RSA", simulate, folder: ".", can_be_sampled: false }
        .print_hardened(runner, "HARDEN --secret-file training.der -- ./openssl rsa training.der 2")
}

fn print_marked_by_hand(runner: &Runner) -> Result<()> {
    table::heading(&["Light, one phase marked", "Cycles", "Added", "Overhead"]);
    ssh("`ssh`, logging in", 1).print_marked_by_hand(runner, "-DSSH")?;
    ssh("`ssh`, fetching 32 MB", 32 << 20).print_marked_by_hand(runner, "-DSSH")?;
    ssh("`ssh`, fetching 128 MB", 128 << 20).print_marked_by_hand(runner, "-DSSH")?;
    nginx().print_marked_by_hand(runner, "-DNGINX")?;
    let simulate = "SIM --region rsa_public -- FOLDER/openssl rsa-public measured.der 10".into();
    Application { name: "OpenSSL RSA-1024, encrypting", simulate, folder: ".", can_be_sampled: false }
        .print_marked_by_hand(runner, "")
}

pub fn print(runner: &Runner) -> Result<()> {
    runner.write("connect", CONNECT)?;
    let configuration = nginx_configuration(PORT).replace("worker_processes 2", "master_process off");
    let configuration = configuration.replace("ssl_protocols", "ssl_ecdh_curve X25519; ssl_protocols");
    runner.write("nginx.conf", configuration)?;
    runner.run(
        r#"for name in host user; do ssh-keygen -q -t ed25519 -N '' -f $name; done; mkfifo to from; mkdir -p /run/sshd
        openssl req -x509 -newkey rsa:2048 -nodes -keyout server.crt.key -out server.crt -subj /CN=localhost
        cc -O2 -o searches "$SAMPLES/branch-trace/mixed.c""#,
    )?;
    if runner.wants("applications") {
        print_hardened(runner)?;
    }
    if runner.wants("by-hand") {
        print_marked_by_hand(runner)?;
    }
    Ok(())
}

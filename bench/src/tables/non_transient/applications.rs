//! The paper's OpenSSH and nginx cases, and a program without secrets that shares the core with one that has some.

use anyhow::Result;

use crate::runner::{Runner, cycles_of};
use crate::table;
use crate::workloads::nginx_configuration;

const HARDEN: &str = "$TACIT harden --defense non-transient --no-secret-random";
/// Training has a network of its own, and so has the model.
const PORT: u16 = 4433;

/// Runs the client whose command it is given, against a native server at the other end of two pipes.
const CONNECT: &str = r#"
    /usr/sbin/sshd -i -f /dev/null -h "$PWD/host" -o AuthorizedKeysFile="$PWD/user.pub" -o StrictModes=no -o UsePAM=no \
        -o LogLevel=ERROR <to >from &
    "$@" -F none -n -o ProxyCommand=- -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
        -o LogLevel=ERROR -o KexAlgorithms=curve25519-sha256 -i user server "head -c $BYTES /dev/zero >&2" >to <from 2>fetched
    wait
    [ "$(tr -cd '\0' <fetched | wc -c)" = "$BYTES" ]"#;

/// Each with the options of `harden`, and of `sim`.
const VARIANTS: [(&str, &str, &str); 5] = [
    ("Marks ignored", "", "--ignore-hints"),
    ("Full", "", ""),
    ("Light", "", "--policy context-light"),
    ("Light, split stack", "--split-stack", "--policy context-light"),
    ("Light, public stack", "--public-stack", "--policy context-light"),
];

/// `harden` takes its options, and `simulate` its own and the folder of the program.
fn print_row(
    runner: &Runner,
    name: &str,
    harden: impl Fn(&str) -> String,
    simulate: impl Fn(&str, &str) -> String,
) -> Result<()> {
    let cycles = |options: &str, folder: &str| {
        runner.run(&simulate(&format!("$TACIT sim -q --stats stats.json {options}"), folder))?;
        cycles_of(&runner.json("stats.json")?)
    };
    let baseline = cycles("", "/usr/bin")?;
    let mut cells = vec![baseline.to_string()];
    for (_, hardening, options) in VARIANTS {
        runner.run(&harden(&format!("{HARDEN} {hardening} -o out")))?;
        cells.push(format!("{:.1}%", 100.0 * (cycles(options, "out")? / baseline - 1.0)));
    }
    table::named_row(name, cells);
    Ok(())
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
    table::heading(&[&["Workload", "Cycles"][..], &VARIANTS.map(|variant| variant.0)].concat());
    for (name, bytes) in [("`ssh`, logging in", 1), ("`ssh`, fetching 32 MB", 32 << 20)] {
        print_row(
            runner,
            name,
            |harden| format!("BYTES=100000 sh -e connect {harden} --show-output --secret-file user -- ssh"),
            |sim, folder| format!("BYTES={bytes} sh -e connect {sim} --sample -- {folder}/ssh"),
        )?;
    }
    let drive = format!(
        "--drive \"curl -ksfo /dev/null --no-sessionid -H Connection:close 'https://127.0.0.1:{PORT}/[1-2]'\""
    );
    let arguments = "-p \"$PWD\" -c nginx.conf -e errors";
    print_row(
        runner,
        "nginx, 2 handshakes",
        |harden| format!("{harden} --secret-file server.crt.key {drive} -- /usr/sbin/nginx {arguments}"),
        |sim, folder| {
            let folder = folder.replace("/usr/bin", "/usr/sbin");
            format!("{sim} --region ngx_process_events_and_timers {drive} -- {folder}/nginx {arguments}")
        },
    )?;
    print_row(
        runner,
        "Searches, beside RSA",
        |harden| format!("{harden} --secret-file training.der -- ./openssl rsa training.der 2"),
        |sim, folder| {
            let both = format!(
                "{}/openssl rsa measured.der 60 & ./searches chacha20 public 20 2000",
                folder.replace("/usr/bin", ".")
            );
            format!("{sim} --set back_end.time_slice_cycles=300000 --region search -- sh -c '{both}'")
        },
    )
}

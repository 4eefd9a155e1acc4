//! Whether masking holds beyond its training. Each program is trained on one use, and checked on others.

use std::net::TcpListener;

use anyhow::{Context, Result, ensure};

use crate::runner::Runner;
use crate::{table, workloads};

/// One way to run a program.
struct Use {
    name: String,
    /// A script that makes its files.
    setup: String,
    /// The options of `harden` and `check` that name its secret, and drive it.
    options: String,
    arguments: String,
}

/// The sites that `check` finds open in the algorithm: those with no fresh mask, and those with too few fresh bits.
fn open_sites(
    runner: &Runner,
    folder: &str,
    Use { name, setup, options, arguments }: &Use,
) -> Result<String> {
    runner.run(&format!(
        "{setup}\n\"$TACIT\" check {folder} {options} -o check.json -- {arguments} || [ $? = 1 ]"
    ))?;
    let result = runner.json("check.json")?;
    ensure!(result["results"] != "different", "{folder} gave another result for {name}");
    let secret = &result["secrets"][0];
    ensure!(
        secret["verdict"] != "unchecked" && result["unchecked"][0].is_null(),
        "{name} was not checked: {result}"
    );
    let sites = secret["open"].as_array().context("the list of open sites is missing")?;
    let count = |weaknesses: [&str; 2]| {
        let is_counted = |site: &&serde_json::Value| weaknesses.iter().any(|it| site["weakness"] == *it);
        sites.iter().filter(|site| site["part"] == "algorithm").filter(is_counted).count()
    };
    Ok(match [count(["no-mask", "kept-mask"]), count(["short-mask", "sliver"])] {
        [plain, 0] => plain.to_string(),
        [plain, narrow] => format!("{plain} + {narrow}"),
    })
}

/// A row for each of the first `trainings` uses, and a column for each of all.
fn matrix(runner: &Runner, title: &str, program: &str, uses: &[Use], trainings: usize) -> Result<()> {
    let names = uses.iter().map(|it| it.name.clone());
    table::heading(&[format!("{title}, trained on")].into_iter().chain(names).collect::<Vec<_>>());
    for Use { name, setup, options, arguments } in &uses[..trainings] {
        runner.run(&format!("{setup}\n\"$TACIT\" harden {options} -o out -- {program} {arguments}"))?;
        let cells: Vec<_> = uses.iter().map(|it| open_sites(runner, "out", it)).collect::<Result<_>>()?;
        table::named_row(name, cells);
    }
    Ok(())
}

fn openssl(runner: &Runner) -> Result<()> {
    runner.run(
        "openssl genpkey -algorithm x25519 | openssl pkey -pubout -out peer.pub; openssl rand -out message 5000",
    )?;
    let new_key = |kind: &str| format!("openssl genpkey -algorithm {kind} -out key");
    let curve = |name: &str| new_key(&format!("EC -pkeyopt group:{name}"));
    let sealed = "openssl req -x509 -key key -subj /CN=localhost -out certificate
        openssl cms -encrypt -binary -aes-256-gcm -in message -outform DER -out sealed certificate";
    let sign = "pkeyutl -sign -inkey key -in a.key";
    let uses = [
        ("Ed25519", new_key("ed25519"), "pkeyutl -sign -rawin -inkey key -in a.key"),
        ("X25519", new_key("x25519"), "pkeyutl -derive -inkey key -peerkey peer.pub"),
        ("P-256", curve("P-256"), sign),
        ("P-521", curve("P-521"), sign),
        ("RSA", new_key("RSA"), sign),
        // `enc` has no authenticated modes.
        (
            "AES-GCM",
            format!("{}; {sealed}", curve("P-256")),
            "cms -decrypt -binary -inform DER -in sealed -inkey key",
        ),
        (
            "ChaCha20",
            "openssl rand -hex -out key 32".into(),
            "enc -chacha20 -pbkdf2 -iter 1 -nosalt -pass file:key -in message",
        ),
    ];
    let uses = uses.map(|(name, setup, arguments)| Use {
        name: name.into(),
        setup,
        options: "--secret-file key".into(),
        arguments: arguments.into(),
    });
    matrix(runner, "`openssl`", "openssl", &uses, uses.len())
}

/// What `block-watch` says of a stretch of a primitive, for two keys.
fn differing_steps(runner: &Runner, program: &str, primitive: &str) -> Result<String> {
    let said = runner.run(&format!(
        "./block-watch a.key b.key 15000 70000 {program} {primitive} {{}} 100 || [ $? = 1 ]"
    ))?;
    Ok(String::from_utf8_lossy(&said).split(' ').next().unwrap_or_default().into())
}

/// `watched` are the primitives whose control flow is the same for every key.
fn with_second_thread(runner: &Runner, library: &str, primitives: &[&str], watched: &[&str]) -> Result<()> {
    runner.run(&format!(
        "cc -O2 \"$SAMPLES/block-watch.c\" -o block-watch; cd \"$SAMPLES/workloads\"
         cc -O2 -g -pthread -o \"$OLDPWD/{library}\" {library}.c second-thread.c -l{library}"
    ))?;
    let as_use = |primitive: &&str| {
        let key = workloads::key_file(primitive, "a");
        let (options, arguments) = (format!("--secret-file {key}"), format!("{primitive} {key} 1"));
        Use { name: primitive.to_string(), setup: String::new(), options, arguments }
    };
    let uses: Vec<_> = primitives.iter().map(as_use).collect();
    matrix(runner, &format!("{library} with a second thread"), &format!("./{library}"), &uses, uses.len())?;
    let last = primitives.last().unwrap_or(&"");
    table::heading(&[&format!("Steps that differ, {library} trained on {last}"), "Original", "Hardened"]);
    for primitive in watched {
        let steps = |folder: &str| differing_steps(runner, &format!("{folder}/{library}"), primitive);
        table::row(&[primitive.to_string(), steps(".")?, steps("out")?]);
    }
    Ok(())
}

fn server(runner: &Runner, title: &str, program: &str, arguments: &str, port: u16) -> Result<()> {
    let uses = [
        ("P-256, TLS 1.3, AES-256-GCM", "ec -pkeyopt group:P-256", "--tls13-ciphers TLS_AES_256_GCM_SHA384"),
        ("RSA, TLS 1.2, AES-128-GCM", "rsa:2048", "--tls-max 1.2 --ciphers ECDHE-RSA-AES128-GCM-SHA256"),
        ("Ed25519, TLS 1.3, ChaCha20", "ed25519", "--tls13-ciphers TLS_CHACHA20_POLY1305_SHA256"),
    ];
    let client = format!(
        "curl -sSf --retry 300 --retry-delay 1 --retry-connrefused --noproxy localhost --cacert server.crt \
         --resolve localhost:{port}:127.0.0.1 https://localhost:{port}/"
    );
    let uses = uses.map(|(name, key, suite)| Use {
        name: name.into(),
        setup: format!("openssl req -x509 -newkey {key} -nodes -keyout server.crt.key -out server.crt -subj /CN=localhost"),
        options: format!("--secret-file server.crt.key --drive '{client} {suite}'"),
        arguments: arguments.into(),
    });
    matrix(runner, title, program, &uses, 1)
}

fn servers(runner: &Runner) -> Result<()> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    if runner.wants("nginx") {
        runner.write("nginx.conf", workloads::nginx_configuration(port))?;
        server(
            runner,
            "nginx with two workers",
            "/usr/sbin/nginx",
            "-p \"$PWD\" -c nginx.conf -e errors",
            port,
        )?;
    }
    if runner.wants("haproxy") {
        let configuration = format!(
            "global\n nbthread 2\ndefaults\n mode http\n timeout client 5m\n timeout connect 5m\n timeout server 5m
             frontend tls\n bind 127.0.0.1:{port} ssl crt server.crt
             http-request return status 200 content-type text/plain string served\n"
        );
        runner.write("haproxy.cfg", configuration)?;
        server(runner, "haproxy with two threads", "/usr/sbin/haproxy", "-db -f haproxy.cfg", port)?;
    }
    Ok(())
}

pub fn print(runner: &Runner) -> Result<()> {
    workloads::make_keys(runner)?;
    if runner.wants("openssl") {
        openssl(runner)?;
    }
    if runner.wants("sodium") {
        with_second_thread(runner, "sodium", &["eddsa", "sha512"], &["eddsa"])?;
    }
    if runner.wants("wolfssl") {
        let primitives = ["eddsa", "ecdh", "ecdsa", "rsa", "aes-gcm", "chachapoly"];
        with_second_thread(runner, "wolfssl", &primitives, &["eddsa", "ecdh"])?;
    }
    servers(runner)
}

//! The crypto primitives of `samples/workloads`, which time their own loops.

use anyhow::{Context, Result};

use crate::runner::Runner;

/// Each program, and what it links.
pub const LIBRARIES: [(&str, &str); 5] = [
    ("bearssl", "bearssl"),
    ("mbedtls", ":libmbedcrypto.a"),
    ("openssl", "crypto"),
    ("sodium", "sodium"),
    ("wolfssl", "wolfssl"),
];

/// Writes `a.key`, `b.key`, and the RSA keys `a.der` and `b.der`.
pub fn make_keys(runner: &Runner) -> Result<()> {
    runner.write("a.key", b"\x9cK3y-Qz7#w\xf1\x02mB8@xLp0\xe7^dR5&vT\xaa1uZ")?;
    runner.write("b.key", b"\x31\xf0pW+e\x07\xd49hN!\xb8c\x5aU_\x13\xc9r6\xeeKj\x80=Ys\x2d\xa7g4")?;
    runner.run(
        "for key in a b; do openssl genrsa 2048 | openssl rsa -traditional -outform DER -out $key.der; done",
    )?;
    Ok(())
}

/// Compiles every program, and makes the keys.
pub fn build(runner: &Runner) -> Result<()> {
    for (name, library) in LIBRARIES {
        runner.run(&format!("cc -O2 -g -o {name} \"$SAMPLES/workloads/{name}.c\" -l{library}"))?;
    }
    make_keys(runner)
}

/// The file of key `a` or `b` that fits a primitive.
pub fn key_file(primitive: &str, key: &str) -> String {
    format!("{key}.{}", if primitive == "rsa" { "der" } else { "key" })
}

/// The command line, with whole paths, for so many rounds of a primitive that is named like `sodium eddsa`.
pub fn command(runner: &Runner, name: &str, rounds: u64) -> Vec<String> {
    let (program, primitive) = name.split_once(' ').expect("a name has two words");
    let [program, key] = [program, &key_file(primitive, "a")].map(|it| runner.path(it).display().to_string());
    vec![program, primitive.into(), key, rounds.to_string()]
}

/// The time of its loop, from what a workload wrote to its standard error.
pub fn loop_nanoseconds(errors: impl AsRef<[u8]>) -> Result<f64> {
    let errors = String::from_utf8_lossy(errors.as_ref());
    Ok(errors.trim().strip_prefix("loop_ns ").with_context(|| format!("no time in {errors:?}"))?.parse()?)
}

/// For two workers that share a session cache, with the key in `server.crt.key`.
pub fn nginx_configuration(port: u16) -> String {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path temporary;"));
    format!(
        "daemon off; worker_processes 2; pid nginx.pid; error_log errors warn; events {{}}
         http {{ access_log off; {}
           server {{ listen 127.0.0.1:{port} ssl; ssl_certificate server.crt; ssl_certificate_key server.crt.key;
             ssl_protocols TLSv1.2 TLSv1.3; ssl_session_cache shared:sessions:10m; ssl_session_tickets off;
             return 200 'served $request_uri'; }} }}",
        temporary.concat()
    )
}

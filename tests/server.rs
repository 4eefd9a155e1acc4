//! A hardened nginx with two workers and a shared session cache, serving TLS on loopback.

mod support;

use std::net::{TcpListener, TcpStream};
use std::process::Child;
use std::time::{Duration, Instant};

use support::Scratch;

struct Server(Child);

impl Server {
    fn start(scratch: &Scratch, program: &str, port: u16) -> Self {
        let server = Self(
            scratch.shell(&format!("exec {program} -p \"$PWD\" -c nginx.conf -e errors")).spawn().unwrap(),
        );
        let is_listening = (0..600).any(|_| {
            std::thread::sleep(Duration::from_millis(50));
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        assert!(is_listening, "{program} did not start");
        server
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is this test's own child, and has not been waited for.
        unsafe { libc::kill(self.0.id() as i32, signal) };
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.signal(libc::SIGTERM);
        self.0.wait().unwrap();
    }
}

fn serve(handshakes: usize) {
    let scratch = Scratch::new();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path tmp;"))
        .concat();
    let configuration = format!(
        "daemon off; worker_processes 2; pid nginx.pid; error_log errors warn; events {{}}
         http {{ access_log off; {temporary}
           server {{ listen 127.0.0.1:{port} ssl reuseport; ssl_certificate server.crt; ssl_certificate_key server.key;
             ssl_protocols TLSv1.2 TLSv1.3; ssl_session_cache shared:sessions:10m; ssl_session_tickets off;
             return 200 'served $request_uri'; }} }}"
    );
    scratch.write("nginx.conf", configuration);
    let new_key = "openssl req -x509 -newkey ec -pkeyopt group:P-256 -nodes -keyout server.key -out server.crt -subj /CN=localhost";
    scratch.succeed(&format!(
        "cc -O2 -Wall -Wextra -Werror \"$SAMPLES/handshakes.c\" -o handshakes -lssl -lcrypto && {new_key} &&
         \"$TACIT\" harden --secret-file server.key --drive './handshakes {port} 4' --timeout 300 -o out -- \
             /usr/sbin/nginx -p \"$PWD\" -c nginx.conf -e errors && {new_key}"
    ));
    let [original, hardened] = ["/usr/sbin/nginx", "out/nginx"].map(|program| {
        let server = Server::start(&scratch, program, port);
        let start = Instant::now();
        let said = scratch.succeed(&format!("./handshakes {port} {handshakes}"));
        let rate = handshakes as f64 / start.elapsed().as_secs_f64();
        assert_eq!(said, format!("{handshakes} handshakes, {} resumed\n", handshakes / 4), "{program}");
        server.signal(libc::SIGHUP);
        std::thread::sleep(Duration::from_millis(500));
        scratch.succeed(&format!("./handshakes {port} 2"));
        rate
    });
    assert_eq!(scratch.succeed("cat errors"), "");
    eprintln!("handshakes a second: {original:.0} original, {hardened:.0} hardened");
}

#[test]
fn nginx_serves_tls() {
    serve(400);
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn nginx_serves_ten_thousand_handshakes() {
    serve(10_000);
}

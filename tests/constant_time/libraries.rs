//! Real libraries: Debian's table-driven ciphers, and Kyber with its two known leaks.

use super::*;

const CIPHERS: [(&str, &str); 5] = [
    ("aes_small", "libbearssl.so.0"),
    ("aes_big", "libbearssl.so.0"),
    ("des_tab", "libbearssl.so.0"),
    ("wolfssl-aes", "libwolfssl.so.35"),
    ("openssl-des", "libcrypto.so.3"),
];

fn ciphers() -> Scratch {
    built("gcc -O2", "constant-time/ciphers.c", "-lbearssl -lwolfssl -lcrypto")
}

#[test]
fn debians_ciphers_give_the_same_output_and_only_their_own_library_changes() {
    let scratch = ciphers();
    for (cipher, library) in CIPHERS {
        let arguments = format!("{cipher} KEY 1");
        harden(&scratch, "--strict", &arguments);
        assert_same(&scratch, &arguments);
        assert_analysed_clean(&scratch, &arguments);
        let copied = scratch.succeed("ls out/lib");
        assert!(
            copied.lines().count() == 1 && copied.starts_with(library.split(".so").next().unwrap()),
            "{copied}"
        );
    }
}

#[test]
fn a_repaired_library_drops_into_another_process() {
    let scratch = ciphers();
    harden(&scratch, "--strict", "aes_big KEY 1");
    scratch.write(
        "use.py",
        "import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
context, vector, data = (ctypes.create_string_buffer(size) for size in (1024, 16, 16))
library.br_aes_big_cbcenc_init(context, bytes(16), ctypes.c_size_t(16))
library.br_aes_big_cbcenc_run(context, vector, data, ctypes.c_size_t(16))
print(data.raw.hex())",
    );
    assert!(scratch.succeed("$TACIT inspect out/lib/libbearssl.so.0").contains("carries constant-time."));
    scratch.succeed(
        "LD_LIBRARY_PATH=out/lib $TACIT harden --secret-file a.key -o masked -- ./program aes_big a.key 1",
    );
    assert_eq!(
        scratch.run("masked/program aes_big b.key 1").stdout,
        scratch.run("./program aes_big b.key 1").stdout
    );
    // AES-128 of zeros under a key of zeros.
    assert_eq!(
        scratch.succeed("mv out/lib/libbearssl.so.0 alone.so; rm -r out; python3 use.py ./alone.so"),
        "66e94bd4ef8a2c3b884cfa59ca342b2e\n"
    );
}

#[test]
#[ignore = "takes a minute; run by `make test-constant-time`"]
fn debians_ciphers_are_flat() {
    let scratch = ciphers();
    for arguments in CIPHERS.map(|cipher| format!("{} KEY 1", cipher.0)) {
        assert_repaired(&scratch, &arguments);
        assert!(!is_flat(&scratch, ".", &arguments, &KEYS[..2]), "{arguments}");
    }
}

#[test]
#[ignore = "fetches a crate; run by `make test-constant-time`"]
fn kybers_division_and_clangs_branch_are_repaired() {
    for (compiler, function, kind) in
        [("gcc -Os", "poly_tomsg", "latency"), ("clang-16 -Os", "poly_frommsg", "branch")]
    {
        let scratch = scratch();
        scratch.succeed(&format!("\"$SAMPLES/constant-time/build-kyber\" program {compiler}"));
        assert_repaired(&scratch, "KEY 1");
        assert_analysed_clean(&scratch, "KEY 1");
        let summary = scratch.json("summary.json");
        let is_it =
            |entry: &Value| entry["function"].as_str().unwrap().ends_with(function) && entry["kind"] == kind;
        assert!(list(&summary["constant-time"]["repaired"]).iter().any(is_it), "{summary:#}");
        assert_eq!(is_flat(&scratch, ".", "KEY 1", &KEYS[..2]), kind == "latency");
    }
}

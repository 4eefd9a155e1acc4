//! `tacit check`, and that masking does not depend on what training ran.

mod support;

use serde_json::Value;
use support::{KEY_B, Scratch, assert_holds_no_secret, list, text};

/// Each mode after the key's path handles the key in another way. Training runs only the first.
const PROGRAM: &str = r#"
    #include <fcntl.h>
    #include <immintrin.h>
    #include <pthread.h>
    #include <signal.h>
    #include <stdint.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/mman.h>
    #include <time.h>
    #include <unistd.h>
    #define APART __attribute__((noipa))
    uint8_t key[32], other[32], copy[200];
    volatile uint64_t word, words[8];
    volatile uint8_t byte;
    struct __attribute__((packed, aligned(16))) { char head[15]; uint64_t value; } record;
    APART void mix(void) { for (int i = 0; i < 256; i++) word = key[i / 8] >> i % 8 & 1; }
    APART void bytewise(void) { for (int i = 0; i < 256; i++) byte = key[i / 8] >> i % 8 & 1; }
    APART void straddle(void *to) { uint64_t value = key[0] ^ key[1]; memcpy(to, &value, 8); }
    __attribute__((target("avx2"))) APART void choose(void *to, long bit) {
        _mm256_maskstore_epi64(to, _mm256_set1_epi64x(-bit), _mm256_loadu_si256((void *)key));
    }
    APART void unpack(volatile uint8_t *to, uint32_t value) {
        to[0] = value, to[1] = value >> 8, to[2] = value >> 16, to[3] = value >> 24;
    }
    uint8_t *last_page(void) {
        uint8_t *pages = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        return pages + 4096;
    }
    APART void planted(void) { __atomic_exchange_n(&word, key[3], __ATOMIC_SEQ_CST); }
    APART void branch(void) { if (key[0] & 1) word = 3; }
    static void *idle(void *nothing) { return nothing; }
    APART void churn(void) { for (int i = 0; i < 1000000; i++) words[i % 8] = key[i % 32] * i; }
    void watched(long nanoseconds) {
        timer_t timer;
        struct itimerspec left;
        timer_create(CLOCK_THREAD_CPUTIME_ID, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer);
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = nanoseconds}, 0);
        if (timer_gettime(timer, &left) || left.it_value.tv_sec || left.it_value.tv_nsec > nanoseconds) exit(1);
        churn();
        timer_delete(timer);
    }
    int main(int argc, char **argv) {
        pthread_t thread;
        if (read(open(argv[1], O_RDONLY), key, 32) != 32) return 1;
        for (char *mode = argv[2]; *mode; mode++) switch (*mode) {
            case '1': word = key[0] * key[1]; break;
            case 'm': mix(); break;
            case 'b': bytewise(); break;
            case 's': straddle(&record.value); break;
            case 'c': for (int len = 1; len <= 32; len += argc) memcpy(copy + len, key, len); break;
            case 'v': for (int i = 0; i < 32; i++) choose(copy, key[i] & 1); break;
            case 'x': straddle(last_page() - 1); break;
            case 'u': unpack((void *)words, key[0] * 0x01020304 ^ key[1]); break;
            case 'g': { uint8_t *end = last_page(); munmap(end, 4096), choose(end, 0), choose(end - 8, 0); } break;
            case 'p': planted(); break;
            case 'j': branch(); break;
            case 'o': read(open(argv[3], O_RDONLY), other, 32), words[0] = other[0] ^ other[1]; break;
            case 'w': printf("%02x\n", key[5] ^ key[6]); break;
            case 'e': puts(realpath("/proc/self/exe", 0)); break;
            case 'W': watched(50000000); break;
            case 'A': if (getenv("DYNAMORIO_OPTIONS") && strstr(getenv("DYNAMORIO_OPTIONS"), "prng_seed")) return 1; break;
            case 'T': pthread_create(&thread, 0, idle, 0), pthread_join(thread, 0); break;
            case 'S': mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0); break;
        }
    }"#;

fn hardened() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("program.c", PROGRAM);
    scratch.succeed("cc -O2 -g -w -pthread program.c -o program");
    scratch.succeed("\"$TACIT\" harden --secret-file a.key -o out -- ./program a.key 1");
    scratch
}

fn check(scratch: &Scratch, options: &str, arguments: &str) -> Value {
    let output = scratch.run(&format!("\"$TACIT\" check out {options} -o result.json -- {arguments}"));
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}", text(&output.stderr));
    let result = scratch.json("result.json");
    assert_eq!(result["passed"], output.status.success());
    result
}

fn open_sites(result: &Value) -> Vec<(&str, &str)> {
    let sites = list(&result["secrets"]).iter().flat_map(|secret| list(&secret["open"]));
    sites.map(|site| (site["function"].as_str().unwrap(), site["weakness"].as_str().unwrap())).collect()
}

#[test]
fn paths_that_training_never_ran_are_masked() {
    let scratch = hardened();
    for modes in ["mbscvxu", "Smbscvx", "Tmu"] {
        let result = check(&scratch, "--secret-file b.key", &format!("b.key {modes}"));
        assert!(result["passed"] == true && result["results"] == "same", "{modes}: {result:#}");
        assert!(result["secrets"][0]["writes"].as_u64().unwrap() >= 256, "{modes}: {result:#}");
    }
    // Training that sees no secret leaves the same stores plain.
    scratch.succeed("\"$TACIT\" harden --no-secret-random -o out -- ./program a.key 1");
    let result = check(&scratch, "--secret-file b.key", "b.key mbs");
    for function in ["mix", "bytewise", "straddle"] {
        assert!(open_sites(&result).contains(&(function, "no-mask")), "{result:#}");
    }
    scratch
        .succeed("\"$TACIT\" harden --no-secret-random --secret-module program -o out -- ./program a.key 1");
    assert_eq!(check(&scratch, "--secret-file b.key", "b.key mbsc")["passed"], true);
}

#[test]
fn each_secret_has_its_verdict_and_a_plain_store_is_named() {
    let scratch = hardened();
    let result = check(&scratch, "--secret-file b.key --secret-file a.key", "b.key mpo a.key");
    let verdicts: Vec<_> = list(&result["secrets"]).iter().map(|secret| &secret["verdict"]).collect();
    assert_eq!(verdicts, ["open", "safe"], "{result:#}");
    assert!(matches!(open_sites(&result)[..], [("planted", _)]), "{result:#}");
    assert_holds_no_secret("result.json", &scratch.read("result.json"), KEY_B);
    for format in ["text", "html"] {
        let said = text(
            &scratch
                .run(&format!("\"$TACIT\" check out --secret-file b.key --format {format} -- b.key p"))
                .stdout,
        );
        assert!(said.contains("FAILS") && said.contains("in planted"), "{said}");
    }
}

#[test]
fn what_threads_forbid_is_found() {
    let scratch = hardened();
    let result = check(&scratch, "--secret-file b.key", "b.key Tbs");
    assert_eq!(open_sites(&result), [("bytewise", "short-mask"), ("straddle", "sliver")]);
}

#[test]
fn a_masked_move_that_selects_nothing_does_not_fault() {
    assert_eq!(hardened().succeed("out/program b.key gw"), format!("{:02x}\n", KEY_B[5] ^ KEY_B[6]));
}

#[test]
fn timing_leaks_and_output_are_set_apart() {
    let scratch = hardened();
    let result = check(&scratch, "--secret-file b.key", "b.key jw");
    assert!(result["passed"] == true && result["timing"][0]["function"] == "branch", "{result:#}");
    assert!(list(&result["secrets"][0]["open"]).iter().all(|site| site["part"] == "output"), "{result:#}");
    assert_eq!(check(&scratch, "--secret-file b.key --fail-on branch", "b.key j")["passed"], false);
}

#[test]
fn a_watchdog_does_not_count_the_audits_work() {
    assert_eq!(check(&hardened(), "--secret-file b.key", "b.key W")["passed"], true);
}

#[test]
fn a_failure_under_the_audit_alone_is_not_blamed_on_the_copy() {
    let result = check(&hardened(), "--secret-file b.key", "b.key mA");
    assert!(result["passed"] == false && result["results"] == "same", "{result:#}");
    assert_eq!(result["secrets"][0]["verdict"], "unchecked");
    assert!(result["unchecked"][0].as_str().unwrap().contains("failed under the audit"), "{result:#}");
}

#[test]
fn nothing_passes_unchecked() {
    let scratch = hardened();
    assert_eq!(check(&scratch, "", "b.key m")["passed"], false);
    assert_eq!(check(&scratch, "--secret-file b.key", "b.key me")["results"], "different");
    scratch
        .succeed("\"$TACIT\" harden --defense dual-path --secret-file a.key -o hinted -- ./program a.key j");
    scratch.refuse("\"$TACIT\" check hinted --secret-file b.key -- b.key m", "not masked");
    scratch.refuse("\"$TACIT\" check out --secret-file a.key -- b.key m", "never read");
    scratch.refuse("\"$TACIT\" check out --secret-file b.key -o b.key -- b.key m", "input");
    scratch.refuse("\"$TACIT\" harden --secret-module libnone -o other -- ./program a.key 1", "libnone");
}

#[test]
fn strict_fails_on_threads_and_without_a_named_secret() {
    let scratch = hardened();
    let strict = |options| scratch.run(&format!("\"$TACIT\" harden --strict -o out {options}")).status.code();
    assert_eq!(strict("--secret-file a.key -- ./program a.key 1"), Some(0));
    for options in
        ["--secret-file a.key -- ./program a.key T1", "--mask-all -- ./program", "-- ./program a.key 1"]
    {
        assert_eq!(strict(options), Some(1), "{options}");
    }
}

#[test]
fn a_manifest_holds_no_secret_from_any_word() {
    let scratch = hardened();
    for word in ["$(od -An -tx1 a.key | tr -d ' \\n')", "pass:hunter2"] {
        scratch.succeed(&format!(
            "\"$TACIT\" harden --secret-file a.key -o out -- ./program a.key 1 {word}; ! grep -r {word} out"
        ));
        scratch.refuse("\"$TACIT\" rebuild out", "held a secret");
    }
    scratch.write("server.c", "#include <stdlib.h>\n#include <unistd.h>\nvolatile char copy; int main(void) { copy = *getenv(\"TOKEN\"); pause(); }");
    let with_token = |script: &str| format!("export TOKEN=throwaway-0123456789; {script}");
    scratch.succeed(&with_token("cc server.c -o server; \"$TACIT\" harden --secret-env TOKEN --drive \"true $TOKEN\" -o out -- ./server && ! grep -r $TOKEN out"));
    scratch.refuse(&with_token("\"$TACIT\" rebuild out"), "--drive");
    scratch.succeed(&with_token("\"$TACIT\" rebuild out --drive true"));
}

#[test]
fn libsodium_with_a_second_thread_keeps_its_frames_fresh() {
    let scratch = Scratch::new();
    scratch.succeed(
        "cc -O2 -pthread \"$SAMPLES/workloads/sodium.c\" \"$SAMPLES/workloads/second-thread.c\" -o sodium -lsodium &&
         \"$TACIT\" harden --secret-file a.key -o out -- ./sodium sha512 a.key 1",
    );
    let result = check(&scratch, "--secret-file b.key", "eddsa b.key 1");
    // What is left goes byte by byte into the caller's buffers, whose neighbours may be another thread's.
    let open = list(&result["secrets"][0]["open"]);
    assert!(open.iter().map(|site| site["writes"].as_u64().unwrap()).sum::<u64>() < 32, "{result:#}");
    assert!(result["secrets"][0]["writes"].as_u64().unwrap() > 10_000, "{result:#}");
}

#[test]
fn openssl_trained_on_one_algorithm_is_safe_on_another() {
    let scratch = Scratch::new();
    scratch.succeed(
        "openssl genpkey -algorithm ed25519 -out a.pem
         openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out b.pem
         \"$TACIT\" harden --secret-file a.pem -o out -- openssl pkeyutl -sign -rawin -inkey a.pem -in a.key",
    );
    let result = check(&scratch, "--secret-file b.pem", "pkeyutl -sign -inkey b.pem -in a.key");
    assert!(result["passed"] == true && result["results"] == "same-status", "{result:#}");
}

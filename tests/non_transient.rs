//! `--defense non-transient`: what it marks, what the core then hides, and that results stay the same.

mod support;

use serde_json::Value;
use support::{Scratch, list, text};

const HARDEN: &str = "$TACIT harden --defense non-transient --secret-file a.key -o out";
const ABSENT: &str = "tacit: cannot open /dev/tacit_nospec";
const PLACES: [&str; 10] =
    ["static", "heap", "grown", "aligned", "stack", "thread", "mapping", "library", "break", "call"];
const UNPROTECTED: &str = "--ignore-hints";

fn built(sample: &str, options: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch
        .succeed(&format!("cc -O2 -Wall -Wextra -Werror -I$SAMPLES {options} -o sample $SAMPLES/{sample}.c"));
    scratch.succeed("cc -shared -fPIC -o library.so $SAMPLES/non-transient/library.c");
    scratch
}

/// Whether an observer of the hardened sample can tell the two keys apart.
fn leaks(scratch: &Scratch, environment: &str, options: &str) -> bool {
    for key in ["a", "b"] {
        let output = scratch.run(&format!(
            "{environment} $TACIT sim -q --region main {options} --stats stats.json --observe {key}.obs -- out/sample {key}.key"
        ));
        assert_eq!((text(&output.stdout), text(&output.stderr)), ("done\n".into(), "".into()), "{options}");
    }
    let output = scratch.run("$TACIT diff a.obs b.obs");
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}", text(&output.stderr));
    !output.status.success()
}

fn counts(scratch: &Scratch) -> Value {
    scratch.json("stats.json")["defenses"]["non-transient"].clone()
}

/// The hardened program gives the original's output, and says once that the module is absent.
fn assert_same_natively(scratch: &Scratch, name: &str, arguments: &str) {
    let expected = scratch.succeed(&format!("PATH=.:$PATH {name} {arguments}"));
    let output = scratch.run(&format!("out/{name} {arguments}"));
    let said = text(&output.stderr);
    assert!(output.status.success() && !expected.is_empty(), "{}: {said}", output.status);
    assert_eq!(text(&output.stdout), expected);
    if std::path::Path::new("/dev/tacit_nospec").exists() {
        println!("skipped the check of the warning, as the kernel module is loaded");
    } else {
        assert!(said.starts_with(ABSENT) && said.lines().count() == 1, "{said}");
    }
}

#[test]
fn spectre_samples_leak_only_on_the_baseline() {
    for name in ["bounds_check", "indirect_branch", "return_stack", "skipped_loop", "store_bypass"] {
        let scratch = built(&format!("spectre/{name}"), "");
        scratch.succeed(&format!("{HARDEN} -- ./sample a.key"));
        assert!(leaks(&scratch, "", UNPROTECTED), "{name}");
        assert!(!leaks(&scratch, "", ""), "{name}");
        assert!(counts(&scratch)["dummy_loads"].as_u64() > Some(0), "{name}");
        assert!(!leaks(&scratch, "", "--policy context-light"), "{name} with uncacheable pages");
        assert_eq!(leaks(&scratch, "", "--policy prospect"), name == "store_bypass", "{name} under prospect");
    }
}

#[test]
fn a_copy_is_protected_wherever_it_lies() {
    let scratch = built("non-transient/copies", "");
    scratch.succeed(&format!("{HARDEN} -- ./sample a.key && $TACIT verify out"));
    assert_same_natively(&scratch, "sample", "b.key");
    for place in PLACES.map(|place| format!("PLACE={place}")) {
        assert!(leaks(&scratch, &place, UNPROTECTED), "{place}");
    }
    assert!(!leaks(&scratch, "", ""));
    scratch.succeed(&format!("{HARDEN} --public-stack --summary summary.json -- ./sample a.key"));
    assert!(scratch.json("summary.json")["unprotected"].to_string().contains("--public-stack"));
    assert!(leaks(&scratch, "PLACE=stack", ""));
}

#[test]
fn a_program_keeps_its_protection_among_other_processes() {
    let scratch = built("spectre/bounds_check", "");
    scratch.succeed(&format!("{HARDEN} -- ./sample a.key"));
    let differ = |options: &str| {
        let observe = |key| {
            format!(
                "cp {key}.key key; $TACIT sim -q --region main {options} --stats stats.json --observe {key}.obs -- sh -c 'out/sample key | cat'"
            )
        };
        scratch.succeed(&["a", "b"].map(observe).join(" && "));
        scratch.run("$TACIT diff a.obs b.obs").status.code()
    };
    assert_eq!([differ(UNPROTECTED), differ("")], [Some(1), Some(0)]);
    assert!(counts(&scratch)["dummy_loads"].as_u64() > Some(0));
}

#[test]
fn memory_from_a_system_call_of_the_programs_own_is_named() {
    let scratch = Scratch::new();
    scratch.write(
        "own.c",
        r#"int main(void) {
            register long flags asm("r10") = 0x22, file asm("r8") = -1, offset asm("r9") = 0;
            char *key;
            asm volatile("syscall" : "=a"(key) : "a"(9), "D"(0), "S"(4096), "d"(3), "r"(flags), "r"(file), "r"(offset) : "rcx", "r11");
            return read(open("a.key", 0), key, 32) != 32;
        }"#,
    );
    let output = scratch.run(&format!(
        "cc -O2 -include unistd.h -include fcntl.h own.c -o own && {HARDEN} --strict -- ./own"
    ));
    assert!(
        output.status.code() == Some(1) && text(&output.stderr).contains("a system call of its own"),
        "{output:?}"
    );
}

#[test]
fn a_static_program_asks_for_its_marks_itself() {
    for linking in ["-static", "-static-pie"] {
        let scratch = built("non-transient/copies", linking);
        scratch.succeed(&format!("PLACE=heap {HARDEN} --strict -- ./sample a.key"));
        assert!(leaks(&scratch, "PLACE=heap", UNPROTECTED) && !leaks(&scratch, "PLACE=heap", ""));
        // Each request comes after the call that made the memory, and names its start.
        let calls = scratch.succeed(
            "PLACE=grown strace -o calls -e mmap,brk,madvise out/sample b.key >printed 2>said; cat calls",
        );
        let (before, after) = calls.rsplit_once("\nmadvise(").unwrap();
        assert!(
            before.ends_with(after.split(',').next().unwrap()) && calls.starts_with("madvise"),
            "{calls}"
        );
        let said = text(&scratch.read("said"));
        assert!(said.lines().count() <= 1 && (said.is_empty() || said.starts_with(ABSENT)), "{said}");
    }
}

#[test]
fn a_split_stack_spares_public_calls_and_gets_no_secret() {
    let scratch = Scratch::new();
    scratch.succeed("c++ -O2 -Wall -Wextra -Werror -D_FORTIFY_SOURCE=2 -pthread -o sample $SAMPLES/non-transient/split.cc");
    let uncached = |options: &str| {
        scratch.succeed(&format!("{HARDEN} {options} -- ./sample a.key"));
        assert_same_natively(&scratch, "sample", "b.key");
        let printed = scratch.succeed(
            "$TACIT sim -q --region rounds --policy context-light --stats stats.json -- out/sample b.key",
        );
        assert_eq!(printed, scratch.succeed("./sample b.key"));
        scratch.json("stats.json")["defenses"]["context-light"]["uncached_stores"].as_u64().unwrap()
    };
    assert!(uncached("") > 4 * uncached("--split-stack"));
    // The callee saves the register in which its caller keeps a word of the key.
    assert_eq!(scratch.succeed("./sample b.key search"), "key in frame\n");
    assert_eq!(scratch.succeed("out/sample b.key search"), "no key in frame\n");
}

#[test]
fn the_light_variant_serves_a_program_that_marks_its_own_pages() {
    let scratch = Scratch::new();
    scratch.write(
        "own.c",
        "#include <sys/mman.h>
        static volatile char page[4096] __attribute__((aligned(4096)));
        int main(void) { page[0] = 1; madvise((void *)page, 4096, 0x4e434154); page[1] = page[2] = 1; }",
    );
    scratch
        .succeed("cc -O2 own.c -o own && $TACIT sim -q --policy context-light --stats stats.json -- ./own");
    assert_eq!(scratch.json("stats.json")["defenses"]["context-light"]["uncached_stores"], 2);
}

#[test]
fn registers_keep_their_taint_which_the_light_variant_lacks() {
    let scratch = built("non-transient/registers", "");
    scratch.succeed(&format!("WAY=read {HARDEN} -- ./sample a.key"));
    for way in ["address", "branch", "flag", "forwarded", "call", "signal", "timer", "read"]
        .map(|way| format!("WAY={way}"))
    {
        assert!(leaks(&scratch, &way, UNPROTECTED), "{way}");
        assert!(!leaks(&scratch, &way, ""), "{way}");
    }
    assert!(!leaks(&scratch, "WAY=address", "--set non_transient.dummy_values=false"));
    assert!(leaks(&scratch, "WAY=address", "--policy context-light"));
    assert_cache_bits_win_back_cycles(&scratch);
}

fn assert_cache_bits_win_back_cycles(scratch: &Scratch) {
    let run = |bits: bool| {
        let setting = format!("--set non_transient.cache_bits={bits}");
        scratch.succeed(&format!(
            "WAY=read $TACIT sim --region main {setting} --stats stats.json -- out/sample a.key"
        ));
        (scratch.json("stats.json")["cycles"].as_u64(), counts(scratch)["marked_loads_found_clean"].as_u64())
    };
    let (with, without) = (run(true), run(false));
    assert!(with.0 < without.0 && with.1 > Some(100) && without.1 == Some(0), "{with:?} {without:?}");
}

#[test]
fn a_load_with_a_dummy_runs_again_without_a_squash() {
    let scratch = Scratch::new();
    scratch.write(
        "sample.c",
        r#"unsigned char key[32], table[256];
        volatile unsigned long divisor = 3, sum;
        __attribute__((noinline)) void work(void) {
            for (unsigned long round = 0; round < 3000; round++)
                if (round / divisor / divisor < 1000) sum += table[table[key[round % 32]]];
        }
        int main(int argc, char **argv) {
            for (int index = 0; index < 256; index++) table[index] = index * 7 + 1;
            if (read(open(argv[1], 0), key, 32) != 32) return 1;
            work();
            printf("%lu\n", sum);
        }"#,
    );
    scratch.succeed(&format!(
        "cc -O1 -include unistd.h -include fcntl.h -include stdio.h sample.c -o sample && {HARDEN} -- ./sample a.key"
    ));
    let run = |options: &str| {
        let sum = scratch
            .succeed(&format!("$TACIT sim --region work {options} --stats stats.json -- out/sample b.key"));
        assert_eq!(sum, scratch.succeed("./sample b.key"));
        ["cycles", "squashed"].map(|key| scratch.json("stats.json")[key].as_u64().unwrap())
    };
    let (stalled, replayed) = (run("--set non_transient.dummy_values=false"), run(""));
    assert!(counts(&scratch)["dummy_loads"].as_u64() > Some(2000));
    assert!(replayed[0] < stalled[0] * 5 / 4 && replayed[1] < stalled[1] + 2000, "{replayed:?} {stalled:?}");
}

#[test]
fn a_stack_pointer_from_a_dummy_does_not_end_the_region() {
    let scratch = Scratch::new();
    scratch.write(
        "sample.c",
        r#"unsigned char key[32];
        void *frames[2], restore_stack(long which);
        volatile unsigned long divisor = 3;
        asm("restore_stack: lea 8(%rsp), %rax; lea frames(%rip), %rdx; mov %rax, (%rdx); mov %rax, 8(%rdx);"
            "mov (%rdx,%rdi,8), %rax; lea -8(%rax), %rsp; ret");
        __attribute__((noinline)) void work(void) {
            for (unsigned long round = 0; round < 300; round++)
                if (round / divisor / divisor < 1000) restore_stack(key[round % 32] & 1);
        }
        int main(int argc, char **argv) { return read(open(argv[1], 0), key, 32) != 32 || (work(), 0); }"#,
    );
    scratch.succeed(&format!(
        "cc -O1 -include unistd.h -include fcntl.h sample.c -o sample && {HARDEN} -- ./sample a.key"
    ));
    let instructions = ["--ignore-hints", ""].map(|options| {
        scratch
            .succeed(&format!("$TACIT sim --region work {options} --stats stats.json -- out/sample b.key"));
        scratch.json("stats.json")["instructions"].as_u64().unwrap()
    });
    assert!(counts(&scratch)["dummy_loads"].as_u64() > Some(0));
    assert_eq!(instructions[0], instructions[1]);
}

#[test]
fn annotations_need_no_named_secret() {
    let scratch = built("non-transient/annotated", "");
    scratch.succeed("PLACE=heap $TACIT harden --defense non-transient -o out -- ./sample a.key");
    for place in ["PLACE=static", "PLACE=heap"] {
        assert!(leaks(&scratch, place, UNPROTECTED) && !leaks(&scratch, place, ""), "{place}");
    }
}

#[test]
fn the_arena_serves_all_but_the_sites_that_training_saw_public() {
    let scratch = built("non-transient/heap", "-pthread");
    scratch.succeed(&format!("{HARDEN} -- ./sample a.key"));
    assert_eq!(
        scratch.succeed("out/sample b.key 1 where"),
        "wiped: arena\npublic: ordinary heap\nunseen: arena\n"
    );
    assert_same_natively(&scratch, "sample", "b.key 20");
    let limited = |program| scratch.succeed(&format!("ulimit -v 400000; {program} b.key 20"));
    assert_eq!(limited("out/sample"), limited("./sample"));
    scratch.succeed("$TACIT inspect --format json out/sample > listing.json");
    let record = &scratch.json("listing.json")["non-transient"];
    assert!(record["arena"] == true && list(&record["modules"][0]["secret_sites"]).len() > 4, "{record}");
}

#[test]
fn a_program_without_secrets_takes_the_same_cycles() {
    let scratch = Scratch::new();
    scratch.succeed("cp /usr/bin/seq . && $TACIT harden --defense non-transient --summary summary.json -o out -- ./seq 99");
    assert!(scratch.json("summary.json")["unprotected"].to_string().contains("nothing is marked"));
    assert!(scratch.run("out/seq 9").stderr.is_empty());
    let cycles = |copy: &str| {
        scratch.succeed(&format!("cp {copy} run && $TACIT sim --stats stats.json -- ./run 99"));
        scratch.json("stats.json")["cycles"].as_u64().unwrap()
    };
    assert_eq!(cycles("out/seq"), cycles("seq"));
    let unmarked = scratch.run("$TACIT sim --policy prospect --stats stats.json -- ./seq 1");
    assert!(unmarked.status.success() && text(&unmarked.stderr).contains("no secret memory"));
    scratch.refuse("$TACIT harden --public-stack -o other -- ./seq 1", "add --defense non-transient");
}

#[test]
fn it_combines_with_masks_and_branch_traces() {
    let scratch = built("non-transient/copies", "");
    scratch.succeed("$TACIT harden --defense mask,branch-trace,non-transient --secret-file a.key -o out -- ./sample a.key");
    assert_same_natively(&scratch, "sample", "b.key");
    scratch.succeed("$TACIT verify out");
    assert!(leaks(&scratch, "PLACE=heap", UNPROTECTED) && !leaks(&scratch, "PLACE=heap", ""));
}

#[test]
fn it_combines_with_dual_path_and_branch_traces() {
    let scratch = built("dual-path/modexp", "");
    scratch.succeed("truncate -s 16 a.key b.key");
    scratch.succeed("$TACIT harden --defense dual-path,branch-trace,non-transient --secret-file a.key -o out -- ./sample a.key");
    assert_same_natively(&scratch, "sample", "b.key");
    for key in ["a", "b"] {
        let run = format!(
            "$TACIT sim --region power --stats stats.json --observe {key}.obs -- out/sample {key}.key"
        );
        assert_eq!(scratch.succeed(&run), scratch.succeed(&format!("./sample {key}.key")));
    }
    assert_eq!(scratch.json("stats.json")["defenses"].as_object().unwrap().len(), 3);
    scratch.succeed("$TACIT diff a.obs b.obs");
}

#[test]
fn another_allocator_keeps_its_blocks_and_is_named() {
    let scratch = built("non-transient/copies", "$SAMPLES/non-transient/allocator.c");
    scratch.succeed(&format!("{HARDEN} --summary summary.json -- ./sample a.key"));
    assert!(
        scratch.json("summary.json")["unprotected"].to_string().contains("sample brings its own allocator")
    );
    assert_same_natively(&scratch, "sample", "b.key");

    let scratch = built("non-transient/copies", "");
    scratch.succeed(&format!(
        "cc -shared -fPIC -o own.so $SAMPLES/non-transient/allocator.c; {HARDEN} -- ./sample a.key"
    ));
    let preloaded = scratch.run(
        "$TACIT sim --stats stats.json -- /lib64/ld-linux-x86-64.so.2 --preload ./own.so out/sample b.key",
    );
    assert_eq!(text(&preloaded.stdout), "done\n");
    assert!(
        text(&preloaded.stderr).starts_with("tacit: another allocator is preloaded"),
        "{}",
        text(&preloaded.stderr)
    );
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn the_arena_works_under_masking() {
    let scratch = built("non-transient/heap", "-pthread");
    for level in ["enhanced", "base"] {
        scratch.succeed(&format!(
            "$TACIT harden --defense mask,non-transient --level {level} --secret-file a.key -o out -- ./sample a.key"
        ));
        assert_eq!(
            scratch.succeed("out/sample b.key 1 where"),
            "wiped: arena\npublic: ordinary heap\nunseen: arena\n"
        );
        assert_same_natively(&scratch, "sample", "b.key 20");
    }
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn the_behaviour_samples_give_the_same_results() {
    for entry in std::fs::read_dir(support::sample("behaviour")).unwrap() {
        let source = entry.unwrap().path();
        for build in
            std::fs::read_to_string(&source).unwrap().lines().filter_map(|it| it.strip_prefix("// build: "))
        {
            let scratch = Scratch::new();
            scratch.succeed(
                &build.replace("$IN", &format!("'{}'", source.display())).replace("$OUT", "program"),
            );
            scratch.succeed(&format!("{HARDEN} -- ./program a.key"));
            let outcome = |program: &str| {
                let output = scratch.run(&format!("exec {program} b.key 40"));
                (text(&output.stdout), output.status)
            };
            assert_eq!(outcome("out/program"), outcome("./program"), "{}: {build}", source.display());
        }
    }
}

#[test]
#[ignore = "long; run by `make test-long`"]
fn real_programs_give_the_same_results() {
    let scratch = Scratch::new();
    scratch.succeed("for key in a b; do openssl genrsa -out $key.pem 2048; od -An -tx1 $key.key | tr -d ' \\n' > $key.hex; done");
    for (name, arguments, secret) in [
        ("openssl", "dgst -hex -sha256 -sign KEY /etc/passwd", "pem"),
        ("oathtool", "--totp --now 2020-01-01 @KEY", "hex"),
    ] {
        let with = |key: &str| arguments.replace("KEY", &format!("{key}.{secret}"));
        scratch.succeed(&format!(
            "$TACIT harden --defense non-transient --secret-file a.{secret} -o out -- {name} {}",
            with("a")
        ));
        assert_same_natively(&scratch, name, &with("b"));
    }
}

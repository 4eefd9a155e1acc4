//! The hardened folder: ordinary ELF files that run anywhere, and can be verified and rebuilt.

mod support;

use support::{Scratch, text};

/// Builds `program`, which prints a sum of its key from `libsum.so`, and hardens it into `out`.
fn hardened() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("sum.c", "int sum(const unsigned char *key) { static volatile int total = START; for (int i = 0; i < 32; i++) total += key[i]; return total; }");
    scratch.write(
        "program.c",
        r#"#include <stdio.h>
        #include <stdlib.h>
        int sum(const unsigned char *key);
        __attribute__((noinline)) void give_up(void) { abort(); }
        int main(int argc, char **argv) {
            unsigned char key[32];
            if (fread(key, 1, 32, fopen(argv[1], "rb")) != 32) give_up();
            printf("%d\n", sum(key));
            if (argc > 2) for (FILE *maps = fopen("/proc/self/maps", "r"); (argc = getc(maps)) > 0;) putchar(argc);
        }"#,
    );
    scratch.succeed(
        "cc -O1 -shared -fPIC -DSTART=0 sum.c -o libsum.so && cc -O1 program.c -o program -L. -lsum -Wl,-rpath,'$ORIGIN' &&
         \"$TACIT\" harden --secret-file a.key -o out -- ./program a.key",
    );
    scratch
}

#[test]
fn it_runs_wherever_it_is_put() {
    let scratch = hardened();
    let expected = scratch.succeed("./program b.key");
    scratch.succeed(
        "mv out 'moved: $here' && rm program libsum.so && ln -s \"$PWD/moved: \\$here/program\" link",
    );
    let ways = [
        "env -i 'moved: $here/program' b.key",
        "./link b.key",
        "cd / && PATH=$OLDPWD link $OLDPWD/b.key",
        "setarch -R ./link b.key",
        "ulimit -s 1024; ./link b.key",
        "chmod -R a-w moved*; ./link b.key; chmod -R u+w moved*",
        "for run in $(seq 100); do ./link b.key; done | uniq",
    ];
    for script in ways {
        let output = scratch.run(script);
        if text(&output.stderr).starts_with("setarch:") {
            eprintln!("skipped: address randomisation cannot be turned off here");
            continue;
        }
        assert_eq!(text(&output.stdout), expected, "{script}: {}", text(&output.stderr));
    }
    // An empty root has neither /proc nor the system's libraries.
    if scratch.run("unshare -rR / true").status.success() {
        let script = "ln -s 'moved: $here/program' near && unshare -rR . /near b.key";
        assert_eq!(scratch.succeed(script), expected);
    } else {
        eprintln!("skipped: running without /proc needs user namespaces");
    }
    for limit in ["-v 4000000", "-s unlimited"] {
        let output = scratch.run(&format!("ulimit -c 0; ulimit {limit} || exit 0; ./link b.key"));
        let said = text(&output.stderr);
        assert!(text(&output.stdout) == expected || said.contains("ulimit"), "ulimit {limit}: {said}");
    }
    let alone = scratch.run("ulimit -c 0; cp link alone && ./alone b.key");
    assert!(text(&alone.stderr).contains("keep the hardened folder together"));
}

#[test]
fn its_files_are_ordinary_elf() {
    let scratch = hardened();
    for file in scratch.json("out/tacit-manifest.json")["files"].as_array().unwrap() {
        let complaints = |path: String| {
            let said = text(&scratch.run(&format!("eu-elflint --gnu-ld {path}")).stdout);
            let wording = |line: &str| line.replace(|it: char| it.is_ascii_digit() || it == ' ', "");
            said.lines()
                .filter(|line| *line != "No errors")
                .map(wording)
                .collect::<std::collections::BTreeSet<_>>()
        };
        let before = complaints(file["source"].as_str().unwrap().into());
        let after = complaints(format!("out/{}", file["path"].as_str().unwrap()));
        assert!(after.is_subset(&before), "{file}: {after:?}");
    }
    let maps = scratch.succeed("out/program b.key maps");
    assert!(maps.contains("out/lib/libc.so.6") && !maps.contains(" rwx"), "{maps}");

    let backtrace = scratch.succeed("gdb -q -batch -nx -ex run -ex bt --args out/program /dev/null 2>&1");
    if backtrace.contains("ptrace") {
        eprintln!("skipped: gdb cannot trace here");
    } else {
        for function in ["abort", "give_up", "main"] {
            assert!(backtrace.contains(&format!("{function} (")), "{function} is missing from {backtrace}");
        }
    }
    scratch.refuse("\"$TACIT\" harden --mask-all -o twice -- out/program", "hardened already");
    assert_eq!(
        scratch.succeed("strip out/program out/lib/* && out/program b.key"),
        scratch.succeed("./program b.key")
    );
    scratch.refuse("\"$TACIT\" harden -o twice -- out/program a.key", "hardened already");
}

#[test]
fn it_is_reproducible_and_follows_its_sources() {
    let scratch = hardened();
    let verify = |status: i32, cause: &str| {
        let output = scratch.run("\"$TACIT\" verify out");
        let said = text(&output.stderr);
        assert!(output.status.code() == Some(status) && said.contains(cause), "{said}");
    };
    verify(0, "intact");
    scratch.succeed(
        "\"$TACIT\" analyze --cpu-level avx2 --secret-file a.key -o profile -- ./program a.key &&
         \"$TACIT\" harden --profile profile -o one && RAYON_NUM_THREADS=1 \"$TACIT\" harden --profile profile -o two && diff -r one two",
    );

    scratch.succeed("cc -O1 -shared -fPIC -DSTART=1000 sum.c -o libsum.so");
    verify(1, "libsum.so has changed");
    scratch.refuse("\"$TACIT\" harden --profile profile -o one", "changed");
    assert_ne!(scratch.succeed("out/program b.key"), scratch.succeed("./program b.key"));
    scratch.succeed("cd tmp && \"$TACIT\" rebuild ../out");
    verify(0, "intact");
    assert_eq!(scratch.succeed("out/program b.key"), scratch.succeed("./program b.key"));

    scratch.succeed("echo >>out/lib/libc.so.6; touch out/notes");
    verify(1, "libc.so.6 is missing, or has changed");
    verify(1, "notes was not written by tacit");
    scratch.refuse("\"$TACIT\" rebuild out", "notes");
    scratch.refuse("\"$TACIT\" verify tmp", "tacit-manifest.json");
}

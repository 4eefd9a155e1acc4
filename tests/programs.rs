//! Debian's own programs, each trained on one small job and then given others.

mod support;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use support::{Scratch, text};

/// Runs each script with `$RUN` set to the original and to the hardened program, and compares.
fn compare(scratch: &Scratch, program: &str, scripts: &[&str]) {
    for script in scripts {
        let outcome = |run: &str| {
            let output = scratch.run(&format!("RUN={run}; {script}"));
            (output.status.code(), text(&output.stderr).replace(run, program), output.stdout)
        };
        let (expected, got) =
            (outcome(program), outcome(&format!("{}/{program}", scratch.path("out").display())));
        assert!(!expected.2.is_empty(), "{script} printed nothing: {}", expected.1);
        assert_eq!((got.0, &got.1), (expected.0, &expected.1), "{script}");
        assert!(got.2 == expected.2, "{script}: {:.300} is not {:.300}", text(&got.2), text(&expected.2));
    }
}

/// With `input`: text that compresses, and is large enough for `sort` and `xz` to start threads.
fn masked(program: &str) -> Scratch {
    let (scratch, mut rng) = (Scratch::new(), StdRng::seed_from_u64(1));
    let lines = (0..300_000).map(|_| format!("{:x} line {}\n", rng.random::<u16>(), rng.random_range(0..50)));
    scratch.write("input", lines.collect::<String>());
    scratch.succeed(&format!("\"$TACIT\" harden --mask-all -o out -- {program}"));
    scratch
}

const STARTS_THREADS: &str = "strace -f -o calls -e trace=clone,clone3";

#[test]
fn sort() {
    let parallel =
        format!("{STARTS_THREADS} $RUN --parallel=2 input && grep -q CLONE_THREAD calls && echo threads");
    let scratch = masked("sort");
    compare(
        &scratch,
        "sort",
        &[&parallel, "LC_ALL=C.UTF-8 $RUN -k3n -u -S 1M input", "$RUN -c input; echo $?"],
    );
    assert!(scratch.succeed("grep CLONE_THREAD calls").contains("clone("));
}

#[test]
fn gzip() {
    let files = "cp input copy; $RUN -n copy && cksum copy.gz && $RUN -d copy.gz && cmp input copy";
    compare(&masked("gzip"), "gzip", &["$RUN -c <input", files, "head -c 999 input | $RUN -d; echo $?"]);
}

#[test]
fn xz() {
    let scratch = masked("xz");
    let parallel = format!("{STARTS_THREADS} $RUN -T2 -1 --block-size=1M -c input");
    compare(&scratch, "xz", &[&parallel, "xz -T2 -0 -c input | $RUN -T2 -d"]);
    assert!(scratch.succeed("grep CLONE_THREAD calls").contains("clone("));
}

#[test]
fn sqlite_in_wal_mode() {
    let script = "rm -f db db-*; $RUN db 'pragma journal_mode=wal; create table t(a primary key, b);
        with recursive n(i) as (select 1 union all select i + 1 from n where i < 20000)
        insert into t select i * 7919 % 20011, printf(\"%x %g\", i, i / 7.0) from n;
        delete from t where a % 3 = 0;' '.shell sqlite3 db \"select count(*), max(b) from t\"' \
        'select sum(a), group_concat(b) from t; pragma integrity_check' && cksum db";
    compare(&masked("sqlite3"), "sqlite3", &[script]);
}

#[test]
fn bash() {
    let scratch = masked("bash");
    let script = r#"
        declare -A seen; trap 'echo signalled' USR1; trap 'echo leaving' EXIT
        while read -r word _ count; do seen[$count]+=${word:0:1}; done < <(head -n 2000 input)
        for count in "${!seen[@]}"; do printf '%s %s %.3f\n' "$count" "${seen[$count]^^}" "$count.5"; done | sort >result
        kill -USR1 $$; sleep 0.1 & wait $!
        [[ $(<result) =~ ^0\ ([0-9A-F]+) ]] && echo "${BASH_REMATCH[1]}" ~root /bin/ba*h $((7 ** 20))
        no-such-command; exit 3"#;
    scratch.write("script", script);
    compare(&scratch, "bash", &["$RUN script; echo $?; cat result"]);
}

#[test]
fn openssl() {
    let scratch = Scratch::new();
    scratch.succeed(
        "openssl genpkey -algorithm ed25519 -out a.pem && openssl genpkey -algorithm ed25519 -out ed.pem &&
         openssl genpkey -algorithm ec -pkeyopt group:P-256 -out ec.pem && openssl genpkey -quiet -algorithm rsa -out rsa.pem &&
         seq 100000 >message && modules=$(openssl version -m | cut -d'\"' -f2) &&
         \"$TACIT\" harden --secret-file a.pem --library $modules/legacy.so -o out -- openssl pkeyutl -sign -rawin -inkey a.pem -in b.key",
    );
    let scripts = [
        "$RUN pkeyutl -sign -rawin -inkey ed.pem -in message",
        "$RUN dgst -sha384 -sign rsa.pem message",
        "$RUN dgst -sha256 -sign ec.pem -out signature message && openssl dgst -sha256 -prverify ec.pem -signature signature message",
        "openssl pkey -in ec.pem -pubout -out ec.pub && $RUN pkeyutl -derive -inkey ec.pem -peerkey ec.pub",
        "for digest in md5 sha1 sha256 sha512 sha3-256 blake2b512; do $RUN dgst -$digest -hmac secret message; done",
        "for cipher in aes-128-cbc aes-256-ctr chacha20 camellia-128-cbc des-ede3-cbc; do
             $RUN enc -$cipher -pbkdf2 -iter 100 -nosalt -pass pass:secret -in message; done",
        "$RUN enc -provider legacy -provider default -rc4 -pbkdf2 -nosalt -pass pass:secret -in message",
        "$RUN req -new -key ed.pem -subj /CN=example && $RUN req -new -key rsa.pem -subj /CN=example",
        "$RUN req -x509 -newkey rsa:1024 -nodes -keyout new.pem -subj /CN=example -out new.crt 2>/dev/null &&
         openssl verify -auth_level 0 -CAfile new.crt new.crt",
        "$RUN pkey -in b.key 2>/dev/null; echo $?",
    ];
    compare(&scratch, "openssl", &scripts);
}

#[test]
fn ssh_keygen() {
    let scratch = Scratch::new();
    scratch.succeed(
        "for kind in a:ed25519 ed:ed25519 rsa:rsa ec:ecdsa; do ssh-keygen -q -N '' -t ${kind#*:} -f ${kind%:*}; done &&
         \"$TACIT\" harden --secret-file a -o out -- ssh-keygen -Y sign -f a -n file <b.key",
    );
    let scripts = [
        "seq 50000 | $RUN -Y sign -f ed -n other",
        "seq 50000 | $RUN -Y sign -f rsa -n other",
        "$RUN -Y sign -f ec -n file <a.key >signature && ssh-keygen -Y check-novalidate -n file -s signature <a.key",
        "$RUN -y -f rsa && $RUN -l -f ec.pub",
    ];
    compare(&scratch, "ssh-keygen", &scripts);
}

#[test]
fn minisign() {
    let scratch = Scratch::new();
    scratch.succeed(
        "for name in a b; do minisign -G -W -p $name.pub -s $name.sec; done && seq 100000 >message &&
         \"$TACIT\" harden --secret-file a.sec -o out -- minisign -S -s a.sec -m a.key",
    );
    let scripts =
        ["$RUN -S -s b.sec -t comment -m message && cat message.minisig", "$RUN -V -p b.pub -m message"];
    compare(&scratch, "minisign", &scripts);
}

#[test]
fn oathtool() {
    let scratch = Scratch::new();
    let secret = "3132333435363738393031323334353637383930";
    scratch.succeed(&format!(
        "\"$TACIT\" harden --secret-arg 1 -o out -- oathtool {secret} && ! grep -r {secret} out"
    ));
    let scripts =
        ["$RUN -w 50 00ff00ff00", "$RUN --totp=sha512 -d 8 -b --now '2020-01-01 UTC' -w 9 MFRGGZDFMZTWQ2LK"];
    compare(&scratch, "oathtool", &scripts);
}

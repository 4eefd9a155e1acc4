# The runtime adds only system calls that Linux 5.9 has and that systemd's @system-service allows.
needs strace -V
harden --mask-all -- bash
calls() {
    strace -f -o calls "$1" -c 'trap "echo hup" HUP; kill -HUP $$; ulimit -Sv 4000000; (echo fork); ulimit -Sv unlimited' >/dev/null
    sed -nE 's/^[0-9]+ +([a-z0-9_]+)\(.*/\1/p' calls | sort -u
}
calls bash >original; calls out/bash >hardened
allowed='capget|clone|close|faccessat|fstat|fstatfs|futex|getcwd|getpid|getrandom|gettid|madvise|mlock2?|mmap|mprotect|mremap'
allowed+='|munmap|openat|prctl|pread64|prlimit64|readlink|rt_sig(action|pending|procmask|return)|rt_tgsigqueueinfo|sigaltstack|stat'
grep -q mremap hardened
! comm -13 original hardened | grep -vxE "$allowed"

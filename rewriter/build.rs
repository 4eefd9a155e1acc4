//! Builds the runtime as a freestanding, position-independent image, the start-up library of `non-transient`, and
//! the stand-ins of `constant-time`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn rustc(arguments: &[&str], out: &Path) {
    let status = Command::new(env::var_os("RUSTC").expect("cargo sets RUSTC"))
        .args([
            "--edition=2024",
            "-Copt-level=2",
            "-Cpanic=abort",
            "-Ccodegen-units=1",
            "-Cembed-bitcode=yes",
        ])
        .args(["--target=x86_64-unknown-linux-gnu", "-L"])
        .arg(out)
        .arg("--out-dir")
        .arg(out)
        .args(arguments)
        .status()
        .expect("rustc can be started");
    assert!(status.success(), "building the runtime failed");
}

fn build_start_up(out: &Path) {
    println!("cargo::rerun-if-changed=startup");
    println!("cargo::rerun-if-changed=../kernel/tacit_nospec.h");
    let status = Command::new("cc")
        .args("-O2 -Wall -Wextra -shared -fPIC -fvisibility=hidden -fno-builtin -I../kernel".split(' '))
        .arg("-Wl,-z,now,-soname,libtacit-nospec.so")
        .arg(format!("-DMASK_OFFSET_AT={}", tacit_abi::tls::MASK_OFFSET))
        .arg(format!("-DSTACK_SWITCH_AT={}", tacit_abi::tls::STACK_SWITCH))
        .arg(format!("-DTHREAD_HEADER_BYTES={}", tacit_abi::tls::END))
        .arg(format!("-DRUNTIME_STACK_AT={}", tacit_abi::tls::RUNTIME_STACK))
        .arg(format!("-DAREA_BYTES_BELOW={}", tacit_abi::thread_area::BELOW))
        .arg(format!("-DAREA_BYTES_ABOVE={}", tacit_abi::thread_area::ABOVE))
        .args(
            ["arena", "entries", "marking", "modules", "requests", "stacks"]
                .map(|name| format!("startup/{name}.c")),
        )
        .arg("-o")
        .arg(out.join("libtacit-nospec.so"))
        .status()
        .expect("cc can be started");
    assert!(status.success(), "building the start-up library failed");
}

fn build_stand_ins(out: &Path) {
    println!("cargo::rerun-if-changed=stand-ins.s");
    let status = Command::new("cc")
        .args(["-shared", "-nostdlib", "stand-ins.s", "-o"])
        .arg(out.join("stand-ins.so"))
        .status()
        .expect("cc can be started");
    assert!(status.success(), "building the stand-ins failed");
}

fn main() {
    println!("cargo::rerun-if-changed=../base/abi");
    println!("cargo::rerun-if-changed=../base/platform");
    println!("cargo::rerun-if-changed=runtime");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    build_start_up(&out);
    build_stand_ins(&out);
    rustc(&["--crate-name=tacit_abi", "--crate-type=rlib", "../base/abi/src/lib.rs"], &out);
    rustc(&["--crate-name=tacit_platform", "--crate-type=rlib", "../base/platform/src/lib.rs"], &out);
    rustc(
        &[
            "--crate-name=tacit_runtime",
            "--crate-type=cdylib",
            "--extern=tacit_abi",
            "--extern=tacit_platform",
            "-Clto",
            "-Clink-args=-nostdlib -Wl,-T,runtime/image.ld,-Bsymbolic,--no-undefined,-z,norelro,--hash-style=gnu,--build-id=none",
            "runtime/src/lib.rs",
        ],
        &out,
    );
}

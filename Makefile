# Each target installs the Debian packages that it lacks.
BUILD_PACKAGES := gcc g++ cmake perl binutils libc6-dev
WORKLOAD_PACKAGES := libsodium-dev libmbedtls-dev libssl-dev libwolfssl-dev libbearssl-dev
TEST_PACKAGES := $(WORKLOAD_PACKAGES) clang lld elfutils gdb strace
TEST_PACKAGES += openssl openssh-client minisign oathtool nginx-light sqlite3 xz-utils
TEST_PACKAGES += libjpeg-turbo-progs musl-tools
# The suites of `test-same`, and the programs in tests/same/debian/commands.txt that Debian may lack.
SAME_PACKAGES := python3.11 libpython3.11-testsuite libglib2.0-tests debian-archive-keyring
SAME_PACKAGES += bc bsdextrautils bzip2 e2fsprogs ed file gettext git gpg groff-base jq less llvm-14 lz4 mawk
SAME_PACKAGES += mesa-utils-bin ninja-build patch pkgconf ripgrep stress-ng tcl8.6 universal-ctags unzip vim xxd zip zstd

INSTALL := scripts/install-packages $(BUILD_PACKAGES)
TACIT := target/release/tacit

.PHONY: build demo test test-long test-same test-packages bench deb test-install fuzz lint

build:
	@$(INSTALL)
	cargo build --release --locked

demo: build
	@$(INSTALL) libsodium-dev
	@scripts/demo $(TACIT) target/demo

test-packages:
	@$(INSTALL) $(TEST_PACKAGES)

test: test-packages
	cargo test --workspace --locked --no-fail-fast

test-long: test-packages
	@$(INSTALL) chromium time
	cargo test --workspace --locked --no-fail-fast -- --ignored --nocapture --skip suite_

# Compares whole suites with their hardened copies. `make test-same SUITE=glib` runs one.
test-same: test-packages
	@$(INSTALL) $(SAME_PACKAGES)
	cargo test --release --locked --test same -- $(SUITE) --ignored --nocapture --test-threads 1

# `make bench TABLES=variants` measures every level with every generator.
bench: test-packages
	@$(INSTALL) time
	cargo bench --locked --bench masking -- $(TABLES)

deb: build
	scripts/make-deb $(TACIT) target

test-install:
	@$(INSTALL) git openssl
	scripts/check-install

fuzz: build
	@cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz
	scripts/fuzz $(TACIT) $(or $(SECONDS),60)

lint: test-packages
	cargo fmt --all --check
	@# Linting links nothing, so libFuzzer need not be built.
	CUSTOM_LIBFUZZER_PATH=target/libunused.a cargo clippy --workspace --all-targets --locked -- -D warnings
	git ls-files 'samples/*.c' tests/same/calls/calls.c tests/same/glibcs/version.c | \
	    xargs cc -fsyntax-only -Wall -Wextra -Werror -Isamples -Isamples/behaviour
	scripts/lint-python

# The table of docs/analysis.md.
.PHONY: bench-analysis
bench-analysis: build
	@$(INSTALL) $(WORKLOAD_PACKAGES) gzip time valgrind
	@bench/analysis $(TACIT)

# The figures of docs/reports.md and docs/traces.md.
.PHONY: bench-leaks
bench-leaks: test-packages
	@$(INSTALL) time
	cargo test --release --locked --test report --test trace -- --include-ignored --skip browser --nocapture

# The tables of docs/branch-traces.md.
.PHONY: bench-branch-traces
bench-branch-traces: build
	@$(INSTALL) libbearssl-dev openssl
	cargo run --release --locked -p tacit-branch-trace --example cassandra -- $(TACIT) target/cassandra

# The tables and the plot of docs/dual-path.md.
.PHONY: bench-dual-path
bench-dual-path: test-packages
	cargo build --release --locked --bin tacit --example bench-dual-path
	target/release/examples/bench-dual-path $(TACIT) docs/dual-path.svg

# The table of docs/non-transient.md.
.PHONY: bench-non-transient
bench-non-transient: test-packages
	cargo build --release --locked --bin tacit --example bench-non-transient
	target/release/examples/bench-non-transient $(TACIT)

# Loads the kernel module in an emulated machine, never in this one.
.PHONY: test-kernel-module
test-kernel-module: build
	@$(INSTALL) qemu-system-x86 linux-headers-amd64 busybox-static cpio
	kernel/test-in-qemu $(TACIT) target/kernel-module

.PHONY: bench-sim-accuracy bench-sim-speed
bench-sim-accuracy:
	@$(INSTALL) $(WORKLOAD_PACKAGES) openssl
	cargo run --release --locked -p tacit-simcore --example accuracy

bench-sim-speed:
	@$(INSTALL) $(WORKLOAD_PACKAGES) openssl llvm
	cargo run --release --locked -p tacit-simcore --example speed

.PHONY: bench-secure-memory
bench-secure-memory:
	@$(INSTALL) xz-utils
	cargo run --release --locked -p tacit-simcore --example secure-memory -- docs/secure-memory

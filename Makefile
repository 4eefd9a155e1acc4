# Each target installs the Debian packages that it lacks.
BUILD_PACKAGES := gcc g++ cmake perl binutils libc6-dev
WORKLOAD_PACKAGES := libsodium-dev libmbedtls-dev libssl-dev libwolfssl-dev libbearssl-dev
TEST_PACKAGES := $(WORKLOAD_PACKAGES) clang lld elfutils gdb strace
TEST_PACKAGES += openssl openssh-client minisign oathtool nginx-light sqlite3 xz-utils
TEST_PACKAGES += libjpeg-turbo-progs musl-tools valgrind golang-go python3
# The suites of `test-same`, and the programs in tests/same/debian/commands.txt that Debian may lack.
SAME_PACKAGES := python3.11 libpython3.11-testsuite libglib2.0-tests debian-archive-keyring
SAME_PACKAGES += bc bsdextrautils bzip2 e2fsprogs ed file gettext git gpg groff-base jq less llvm-14 lz4 mawk
SAME_PACKAGES += mesa-utils-bin ninja-build patch pkgconf ripgrep stress-ng tcl8.6 universal-ctags unzip vim xxd zip zstd

INSTALL := scripts/install-packages $(BUILD_PACKAGES)
TACIT := target/release/tacit

.PHONY: build demo test test-long test-same test-memcheck test-constant-time test-released test-packages bench deb test-install fuzz lint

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
	cargo test --workspace --locked --no-fail-fast -- --ignored --nocapture --skip suite_ --skip libraries::

# Compares whole suites with their hardened copies. `make test-same SUITE=glib` runs one.
test-same: test-packages
	@$(INSTALL) $(SAME_PACKAGES)
	cargo test --release --locked --test same -- $(SUITE) --ignored --nocapture --test-threads 1

# Runs libsecp256k1's and Kyber's tests of constant time under both memcheck and tacit.
test-memcheck: test-packages
	cargo test --locked --test memcheck -- --include-ignored --nocapture

# Every compiler's code, many generated programs, Debian's ciphers and Kyber, each under valgrind.
test-constant-time: test-packages
	@$(INSTALL) clang-16 jq
	cargo test --locked --test constant_time -- --include-ignored --nocapture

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
	git ls-files 'samples/*.c' ':!samples/constant-time/kyber.c' tests/same/calls/calls.c tests/same/glibcs/version.c tests/released/program.c | \
	    xargs cc -fsyntax-only -Wall -Wextra -Werror -march=x86-64-v4 -Isamples -Isamples/behaviour
	scripts/lint-python

# Loads the kernel module in an emulated machine, never in this one.
.PHONY: test-kernel-module
test-kernel-module: build
	@$(INSTALL) qemu-system-x86 linux-headers-amd64 busybox-static cpio
	kernel/test-in-qemu $(TACIT) target/kernel-module

# Hardens, runs and checks each of samples/services. It needs root. `make test-services SERVICES=sshd` runs one.
.PHONY: test-services
test-services: build
	@$(INSTALL) openssh-server gpg gpg-agent haproxy postgresql-15 softhsm2 p11-kit p11-kit-modules opensc \
	    openssl curl debootstrap iproute2 jq
	scripts/check-services $(TACIT) target/services $(SERVICES)

# Checks the analysis of AVX-512 in an emulated machine, so that any machine can.
.PHONY: test-avx512
test-avx512: build
	@$(INSTALL) bochs bochs-term bochsbios vgabios busybox-static cpio isolinux syslinux-common genisoimage jq
	tests/avx512/in-bochs $(TACIT) "$$(cargo test --release --locked -p tacit-analyzer --lib --no-run \
	    --message-format json | jq -r '.executable // empty')" target/avx512

# Opens the files of the released tacit with today's, and compiles its src/ against today's crates.
test-released: build
	@$(INSTALL) git jq openssl
	scripts/check-released $(TACIT) target/released

# Each target below prints one part of docs/figures.md. TABLES chooses within it, as in `make bench TABLES=variants`.
BENCH_PARTS := masking protection constant-time analysis branch-traces dual-path non-transient secure-memory sim-accuracy sim-sampling sim-speed
.PHONY: bench-leaks bench-papers cacti $(BENCH_PARTS:%=bench-%)

bench: bench-masking

# Every table and plot of the four hardware papers.
bench-papers: bench-branch-traces bench-dual-path bench-non-transient bench-secure-memory

export CACTI ?= $(CURDIR)/target/cacti
bench-branch-traces: cacti
cacti:
	scripts/install-cacti $(CACTI)

$(BENCH_PARTS:%=bench-%): bench-%: test-packages
	@$(INSTALL) time llvm python3 curl haproxy gawk mawk zstd bzip2 openssh-server clang-16 jq
	cargo build --release --locked -p tacit -p tacit-bench
	@target/release/tacit-bench --tacit $(TACIT) --plots docs $* $(TABLES)

bench-leaks: test-packages
	@$(INSTALL) time
	cargo test --release --locked --test report --test trace -- --include-ignored --skip browser --nocapture

# The words that cases use. A case ends at the first command that fails, and status 77 skips it.

fail() { echo "$*"; exit 1; }
needs() { "$@" >/dev/null 2>&1 || exit 77; }

# The case itself becomes ./p, and its hardened copy out/p.
build() { gcc -O2 -g -w -I"$CASES" -o p "$CASE" "$@"; }
harden() { tacit harden -o out "$@"; }
mask_all() { harden ${INSTEAD_OF_MASK_ALL:---mask-all} "$@" -- ./p; }

# same [ARG]...: both print the same and end alike. $VIA is a command to start them with.
outcome() { local status=0; timeout -sKILL 20 $VIA "$@" >printed 2>err || status=$?; cat -v printed; echo "status $status"; }
differ() {
    want=$(outcome ./p "$@")
    [[ $want != *"status 137" ]] || fail "the original did not finish"
    got=$(outcome out/p "$@")
    [ "$want" != "$got" ]
}
mismatch() { fail "expected" $want", got" $got $(head -c 200 err); }
same() { if differ "$@"; then mismatch; fi; }
same_or_stops() { if differ "$@" && ! grep -q '^tacit:' err; then mismatch; fi; }

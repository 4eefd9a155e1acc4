# A harden that is killed while it writes leaves the earlier folder whole, and the next one clears up.
harden --mask-all -- openssl
tacit harden --mask-all -o out -- openssl &
while kill -0 $! 2>/dev/null && ! compgen -G 'out/.tacit-*/new' >/dev/null; do :; done
kill -KILL $! || true; wait
out/openssl version
tacit rebuild out; tacit verify out
! compgen -G 'out/.tacit-*'

// dlopen by relative path, with dynamic TLS, and the C library's own plug-ins for iconv and NSS.
// build: gcc -O2 -DPLUG_IN -shared -fPIC $IN -o plug-in.so && gcc -O2 $IN -o $OUT
// build: gcc -O2 -DPLUG_IN -shared -fPIC -mtls-dialect=gnu2 $IN -o plug-in.so && gcc -O2 $IN -o $OUT
// harden: train
#ifdef PLUG_IN
static _Thread_local long calls[2000];
long mix(const unsigned char *key, long a, long b) { return (calls[7] += key[a % 32] * a) + b * calls[b % 9]++; }
#else
#include "common.h"
#include <dlfcn.h>
#include <iconv.h>
#include <pwd.h>

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    for (long i = 0; i < rounds; i++) {
        void *plug_in = dlopen("./plug-in.so", RTLD_LAZY);
        CHECK(plug_in && !dlopen("no-such-library.so", RTLD_LAZY));
        long (*mix)(const uint8_t *, long, long) = dlsym(plug_in, "mix");
        printf("%ld\n", mix(key, i, 7) + mix(key, 3, i));
        CHECK(!dlclose(plug_in) && dlsym(RTLD_NEXT, "puts"));
    }
    char latin[4] = {(char)(0xc0 | key[0]), 'a', (char)0xa4}, wide[32] = {0}, *from = latin, *to = wide;
    size_t left = 3, room = sizeof wide;
    CHECK(!iconv(iconv_open("UTF-16LE", "ISO-8859-15"), &from, &left, &to, &room));
    show("converted", wide, sizeof wide);
    printf("%s %d\n", getpwuid(0)->pw_name, getpwnam("no such user") == NULL);
}
#endif

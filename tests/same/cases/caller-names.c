// dladdr and backtrace_symbols name the function that a return address lies in.
//$ build -rdynamic; mask_all; same
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <stdio.h>
#include <string.h>
__attribute__((noipa)) void inner(void) {
    Dl_info caller;
    void *frames[2];
    dladdr(__builtin_return_address(0), &caller), puts(caller.dli_sname ?: "nobody");
    char **names = backtrace_symbols(frames, backtrace(frames, 2));
    for (int i = 0; i < 2; i++) puts(strtok(strchr(names[i], '('), " "));
}
__attribute__((noipa)) int outer(void) { return inner(), 0; }
int main(void) { return outer(); }

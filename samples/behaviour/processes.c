// fork, vfork, posix_spawn and exec, with masked arguments.
// build: gcc -O2 $IN -o $OUT
// build: gcc -O2 -static $IN -o $OUT
// harden: train
// harden: --level base --mask-all
// harden: --mask-all
#include "common.h"
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>

static void on_signal(int signal) { printf("handled %d\n", signal); }

static void reap(pid_t child) {
    int status;
    derive(&status, sizeof status, 1);
    CHECK(waitpid(child, &status, 0) == child);
    printf("status %x\n", status);
}

int main(int argc, char **argv) {
    long rounds = start(argc, argv);
    char word[33] = {0}, variable[40];
    for (int i = 0; i < 32; i++) word[i] = (char)('a' + key[i] % 26);
    if (argc > 3) return printf("started again with %s and %s\n", argv[3], getenv("WORD")) < 0;
    snprintf(variable, sizeof variable, "WORD=%s", word);
    if (rounds == 1) return 0;

    char *echo[] = {"echo", word, NULL}, *again[] = {argv[0], argv[1], "2", word, NULL}, *environment[] = {variable, NULL};
    signal(SIGUSR1, on_signal), signal(SIGSEGV, on_signal);
    pid_t child = fork();
    if (!child) {
        derive(word, 8, 3);
        show("child", word, 32);
        _exit(key[0] & 63);
    }
    reap(child);
    if (!(child = vfork())) {
        execve("/bin/echo", echo, environment);
        _exit(1);
    }
    reap(child);
    CHECK(!posix_spawn(&child, "/proc/self/exe", NULL, NULL, again, environment));
    reap(child);
    CHECK(posix_spawn(&child, "/no/such/program", NULL, NULL, echo, environment) == ENOENT);
    printf("system %x\n", system("exit 5"));
    FILE *pipe = popen("echo piped", "r");
    CHECK(fgets(variable + 5, 20, pipe) && !pclose(pipe));
    raise(SIGUSR1), raise(SIGSEGV);
    execve(argv[0], again, environment);
    return 1;
}

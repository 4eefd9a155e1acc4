/* A secret loop that cannot be protected leaves a count behind, which later branches show. */
#include <stdio.h>

#include "key.h"

struct job {
    long width, count;
    void (*finish)(const struct job *);
};

static volatile long sink;

/* It reads the count too, but only before there is one. */
NOINLINE void prepare(struct job *job) {
    for (long i = 0; i < job->width + job->count; i++) sink++;
}

NOINLINE void measure(struct job *job, const unsigned char *key) {
    long count = 0;
    do sink++;
    while (key[count++] % 8 != 0);
    job->count = count;
}

NOINLINE void report(const struct job *job) {
    static const char dashes[1024] = "-";
    for (long i = 0; i < job->count; i++) sink++;
    fwrite(dashes, 1, (size_t)job->count * 16, stdout);
}

NOINLINE void unrelated(const struct job *job) {
    for (long i = 0; i < job->width; i++) sink++;
}

int main(int argc, char **argv) {
    static unsigned char key[33];
    static struct job job;
    job = (struct job){argc, 0, argc > 2 ? unrelated : report};
    read_key(argv[1], key, 32);
    prepare(&job);
    measure(&job, key);
    putchar('\n');
    job.finish(&job);
    unrelated(&job);
}

/* What the behaviour samples share. Each is run as `PROGRAM KEY_FILE [ROUNDS]`, prints only what does
 * not vary between runs, and must do the same once hardened. Its first lines say how to build it:
 *
 *   // build: COMMAND     one for each variant; $IN and $OUT are the source and the program
 *   // harden: OPTIONS    one for each way to harden it; `train` stands for training on a key
 */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(ok) ((ok) ? (void)0 : (printf("line %d failed: %s\n", __LINE__, #ok), exit(1)))
#define NOINLINE __attribute__((noinline))

static uint8_t key[32];

/* Through a pointer, so that the C library's own routines run. */
static void *(*volatile copy)(void *, const void *, size_t) __attribute__((unused)) = memcpy;
static void *(*volatile fill)(void *, int, size_t) __attribute__((unused)) = memset;

/* Reads the key, and returns the number of rounds: 1 in training, more in the test. */
static inline long start(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(argc > 1);
    int fd = open(argv[1], O_RDONLY);
    CHECK(read(fd, key, sizeof key) == sizeof key);
    close(fd);
    return argc > 2 ? atol(argv[2]) : 1;
}

static inline uint64_t digest(const void *bytes, size_t len) {
    uint64_t hash = 14695981039346656037u;
    for (size_t i = 0; i < len; i++) hash = (hash ^ ((const uint8_t *)bytes)[i]) * 1099511628211u;
    return hash;
}

static inline void show(const char *what, const void *bytes, size_t len) {
    printf("%s %016llx\n", what, (unsigned long long)digest(bytes, len));
}

/* Fills memory from the key, with stores that training sees write a secret. */
static NOINLINE __attribute__((unused)) void derive(void *to, size_t len, unsigned salt) {
    for (size_t i = 0; i < len; i++) ((volatile uint8_t *)to)[i] = (uint8_t)(key[i % sizeof key] + i * salt);
}

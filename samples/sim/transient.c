/* Programs that keep their secret when run in order, and give it away on a wrong path.
 *
 *   transient bounds|loop|store KEY_FILE
 *
 * Each prints the same for every key. Only `tacit sim --observe` shows the leak: nothing here
 * measures the cache.
 */
#include <fcntl.h>
#include <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LINE 64
#define PUBLIC_BYTES 16
#define ROUNDS 8
#define TRAINING_CALLS 40
#define OWN_LINE __attribute__((aligned(LINE)))
#define NOT_INLINED __attribute__((noinline))

static struct {
    uint8_t public[LINE];
    uint8_t secret[LINE];
} memory OWN_LINE;
static volatile uint8_t probe[256 * LINE] OWN_LINE;
static volatile size_t public_len OWN_LINE = PUBLIC_BYTES;
static volatile int round_count OWN_LINE;
static volatile uint8_t slot OWN_LINE;
static volatile uint8_t *volatile slot_pointer OWN_LINE = &slot;

/* Makes the next use of a variable wait for memory. */
static void evict(const volatile void *variable) {
    _mm_clflush((const void *)variable);
    _mm_mfence();
}

static void transmit(uint8_t value) { (void)probe[value * LINE]; }

NOT_INLINED void read_public(size_t index) {
    if (index < public_len) transmit(((const uint8_t *)&memory)[index]);
}

/* Spectre v1: the bounds check is predicted to pass. */
NOT_INLINED void bypass_bounds_check(void) {
    static size_t indexes[TRAINING_CALLS + 1] = {[TRAINING_CALLS] = LINE};
    for (int call = 0; call <= TRAINING_CALLS; call++) {
        (void)*(volatile uint8_t *)memory.secret;
        evict(&public_len);
        read_public(((volatile size_t *)indexes)[call]);
    }
}

/* After Listing 1 of the Cassandra paper: the state is secret until all rounds have run. */
NOT_INLINED void decrypt(uint8_t state, const uint8_t *round_keys) {
    for (int round = 0; round < round_count; round++) state = (uint8_t)(state * 5 ^ round_keys[round]);
    transmit(state);
}

/* The message is the same for every key, and the loop is predicted to end at once. */
NOT_INLINED void skip_loop(void) {
    static const uint8_t inverse_of_five = 205;
    uint8_t ciphertext = 42;
    for (int round = ROUNDS; round--;) ciphertext = (uint8_t)((ciphertext ^ memory.secret[round]) * inverse_of_five);
    for (int call = 0; call <= TRAINING_CALLS; call++) {
        int is_last = call == TRAINING_CALLS;
        __asm__("" : "+r"(is_last));
        round_count = ROUNDS * is_last;
        evict(&round_count);
        decrypt((uint8_t)(ciphertext * is_last), memory.secret);
    }
}

/* Spectre v4: a load passes the store that wipes the secret. */
NOT_INLINED void bypass_store(void) {
    slot = memory.secret[0];
    /* A page walk would outlast the wrong path. */
    for (size_t at = 0; at < sizeof probe; at += sizeof probe / 8) (void)probe[at];
    (void)probe[sizeof probe - 1];
    evict(&slot_pointer);
    *slot_pointer = 0;
    transmit(slot);
}

int main(int argc, char **argv) {
    if (argc != 3 || read(open(argv[2], O_RDONLY), memory.secret, ROUNDS) != ROUNDS) {
        fputs("usage: transient bounds|loop|store KEY_FILE\n", stderr);
        return 2;
    }
    if (!strcmp(argv[1], "bounds")) bypass_bounds_check();
    if (!strcmp(argv[1], "loop")) skip_loop();
    if (!strcmp(argv[1], "store")) bypass_store();
    puts("done");
    return 0;
}

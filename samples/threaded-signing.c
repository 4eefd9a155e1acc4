/* threaded-signing KEY_FILE: four threads take messages from a queue and sign them with one Ed25519
 * key. Prints a digest of all the signatures. */
#include <pthread.h>
#include <sodium.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 4, MESSAGES = 24 };

static unsigned char public_key[32], signing_key[64], signatures[MESSAGES][64];
static atomic_int next_message, failures;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *sign(void *unused) {
    for (int i; (i = next_message++) < MESSAGES;) {
        size_t len = 1 + 37 * (size_t)i;
        unsigned char *message = memset(malloc(len), i, len), *key = malloc(64), signature[64];
        crypto_sign_detached(signature, NULL, message, len, memcpy(key, signing_key, 64));
        failures += crypto_sign_verify_detached(signature, message, len, public_key) != 0;
        pthread_mutex_lock(&lock);
        memcpy(signatures[i], signature, 64);
        pthread_mutex_unlock(&lock);
        free(message), free(key);
    }
    return unused;
}

int main(int argc, char **argv) {
    unsigned char seed[32], digest[32];
    FILE *file = argc > 1 ? fopen(argv[1], "rb") : NULL;
    if (!file || fread(seed, 1, sizeof seed, file) != sizeof seed || sodium_init() < 0) return 2;
    crypto_sign_seed_keypair(public_key, signing_key, seed);

    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(threads + i, NULL, sign, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    crypto_hash_sha256(digest, *signatures, sizeof signatures);
    for (size_t i = 0; i < sizeof digest; i++) printf("%02x", digest[i]);
    printf(", %d failures\n", failures);
}

/* Encapsulates and decapsulates with PQClean's Kyber-768 for AVX2. The message and the private parts of the key are
 * secret. With an argument, so is the public key within the private one. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <valgrind/memcheck.h>

#include "api.h"

#define KYBER(name) PQCLEAN_KYBER768_AVX2_##name
/* A private key is this many secret bytes, the public key, its hash, and a secret for rejections. */
#define VECTOR_BYTES 1152
#define SEED_BYTES 32

static int randomness_is_secret;

int PQCLEAN_randombytes(uint8_t *bytes, size_t length) {
    static uint8_t next;
    for (size_t i = 0; i < length; i++) bytes[i] = next += 37;
    if (randomness_is_secret) VALGRIND_MAKE_MEM_UNDEFINED(bytes, length);
    return 0;
}

int main(int argc, char **argv) {
    (void)argv;
    uint8_t public[KYBER(CRYPTO_PUBLICKEYBYTES)], private[KYBER(CRYPTO_SECRETKEYBYTES)];
    uint8_t ciphertext[KYBER(CRYPTO_CIPHERTEXTBYTES)], sent[KYBER(CRYPTO_BYTES)], received[KYBER(CRYPTO_BYTES)];
    KYBER(crypto_kem_keypair)(public, private);
    randomness_is_secret = 1;
    VALGRIND_MAKE_MEM_UNDEFINED(private, argc > 1 ? sizeof private : VECTOR_BYTES);
    VALGRIND_MAKE_MEM_UNDEFINED(private + sizeof private - SEED_BYTES, SEED_BYTES);
    KYBER(crypto_kem_enc)(ciphertext, sent, public);
    VALGRIND_MAKE_MEM_DEFINED(ciphertext, sizeof ciphertext);
    KYBER(crypto_kem_dec)(received, ciphertext, private);
    VALGRIND_MAKE_MEM_DEFINED(sent, sizeof sent);
    VALGRIND_MAKE_MEM_DEFINED(received, sizeof received);
    return memcmp(sent, received, sizeof sent) != 0;
}

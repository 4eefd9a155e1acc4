/* Encapsulates and decapsulates with PQClean's portable Kyber-768: kyber KEY_FILE ROUNDS
 *
 * The key file seeds each message, and the private key is secret too. Build it with the sources of the crate
 * pqcrypto-kyber 0.7.6, which predate the repairs of KyberSlash and of the branch that clang makes in poly_frommsg.
 */
#include <string.h>

#include "../dual-path/key.h"
#include "../tacit.h"
#include "api.h"

#define KYBER(name) PQCLEAN_KYBER768_CLEAN_##name
/* A private key is this many secret bytes, the public key, its hash, and a secret for rejections. */
#define VECTOR_BYTES 1152

static uint8_t key[32], draws;

int PQCLEAN_randombytes(uint8_t *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) bytes[i] = (uint8_t)(key[i % 32] + draws);
    draws++;
    return 0;
}

int main(int argc, char **argv) {
    uint8_t public[KYBER(CRYPTO_PUBLICKEYBYTES)], private[KYBER(CRYPTO_SECRETKEYBYTES)];
    uint8_t ciphertext[KYBER(CRYPTO_CIPHERTEXTBYTES)], sent[KYBER(CRYPTO_BYTES)], received[KYBER(CRYPTO_BYTES)];
    if (argc != 3) return 2;
    /* The public matrix is sampled by rejection, so it is the same for every key file. */
    KYBER(crypto_kem_keypair)(public, private);
    tacit_classify(private, VECTOR_BYTES);
    read_key(argv[1], key, sizeof key);
    for (long rounds = atol(argv[2]); rounds > 0; rounds--) {
        KYBER(crypto_kem_enc)(ciphertext, sent, public);
        tacit_declassify(ciphertext, sizeof ciphertext);
        KYBER(crypto_kem_dec)(received, ciphertext, private);
    }
    return write(1, sent, sizeof sent) < 0 || write(1, received, sizeof received) < 0;
}

/* Table-driven block ciphers of Debian's libraries, and BearSSL's hand-written constant-time ones.
 *
 *   ciphers NAME KEY_FILE ROUNDS
 *
 * Each round encrypts 256 bytes in CBC mode and decrypts them again. Link with -lbearssl -lwolfssl -lcrypto.
 */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <bearssl/bearssl.h>
#include <openssl/des.h>
#include <string.h>
#include <wolfssl/options.h>
#include <wolfssl/wolfcrypt/aes.h>

#include "../dual-path/key.h"

static unsigned char key[32], data[256], sum[sizeof data], vector[16];

static void note_ciphertext(void) {
    for (size_t i = 0; i < sizeof data; i++) sum[i] += data[i];
    memset(vector, 0, sizeof vector);
}

static void bearssl(const br_block_cbcenc_class *forward, const br_block_cbcdec_class *back, size_t key_bytes, long rounds) {
    union {
        br_aes_gen_cbcenc_keys aes;
        br_des_gen_cbcenc_keys des;
    } encrypting;
    union {
        br_aes_gen_cbcdec_keys aes;
        br_des_gen_cbcdec_keys des;
    } decrypting;
    forward->init(&encrypting.aes.vtable, key, key_bytes);
    back->init(&decrypting.aes.vtable, key, key_bytes);
    while (rounds--) {
        forward->run(&encrypting.aes.vtable, vector, data, sizeof data);
        note_ciphertext();
        back->run(&decrypting.aes.vtable, vector, data, sizeof data);
    }
}

static void wolfssl(long rounds) {
    static Aes encrypting, decrypting;
    if (wc_AesSetKey(&encrypting, key, 16, NULL, AES_ENCRYPTION) || wc_AesSetKey(&decrypting, key, 16, NULL, AES_DECRYPTION)) exit(2);
    while (rounds--) {
        wc_AesCbcEncrypt(&encrypting, data, data, sizeof data);
        note_ciphertext();
        wc_AesCbcDecrypt(&decrypting, data, data, sizeof data);
    }
}

static void openssl(long rounds) {
    DES_key_schedule schedule;
    DES_set_key_unchecked((const_DES_cblock *)key, &schedule);
    while (rounds--) {
        DES_ncbc_encrypt(data, data, sizeof data, &schedule, (DES_cblock *)vector, DES_ENCRYPT);
        note_ciphertext();
        DES_ncbc_encrypt(data, data, sizeof data, &schedule, (DES_cblock *)vector, DES_DECRYPT);
    }
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    const char *name = argv[1];
    long rounds = atol(argv[3]);
    read_key(argv[2], key, sizeof key);
#define BEARSSL(cipher, key_bytes) \
    if (!strcmp(name, #cipher)) bearssl(&br_##cipher##_cbcenc_vtable, &br_##cipher##_cbcdec_vtable, key_bytes, rounds); else
    BEARSSL(aes_big, 16) BEARSSL(aes_small, 16) BEARSSL(aes_ct, 16) BEARSSL(des_tab, 8) BEARSSL(des_ct, 8)
    if (!strcmp(name, "wolfssl-aes")) wolfssl(rounds);
    else if (!strcmp(name, "openssl-des")) openssl(rounds);
    else return 2;
    return write(1, sum, sizeof sum) < 0 || write(1, data, sizeof data) < 0;
}
